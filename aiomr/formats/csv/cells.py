"""Give CSV cells the values that Arrow's parser cannot, and say what to do about one that does not fit its type."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays
from aiomr.errors import brief
from aiomr.formats.csv.header import MISSING
from aiomr.formats.csv.options import CsvOptions


def with_nulls(column: pa.Array, markers: list[str]) -> pa.Array:
    """Replace the markers in a column of text. Arrow would do so only along with empty cells, which are strings."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if not markers or kind not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return column
    is_marker = pc.is_in(column, value_set=arrays.from_bytes(list(map(str.encode, markers)), arrays.TEXT).cast(kind))
    return pc.if_else(is_marker, pa.nulls(len(column), column.type), column)


def parsed(name: str, cells: list[str | None], options: CsvOptions) -> list[Any]:
    """Parse a column of Decimals or datetimes, so that they keep their digits and their zone."""

    def decimal(text: str) -> Decimal:
        if options.decimal != "." and "." in text:
            raise ValueError("the point may group thousands")
        return Decimal(text.replace(options.decimal, "."))

    kind, text = options.python_types[name], None
    parse = decimal if kind is Decimal else datetime.fromisoformat
    try:
        return [parse(cell.strip()) if (text := cell) and cell else None for cell in cells]
    except (ArithmeticError, ValueError):
        form = f"with decimal={options.decimal!r}" if kind is Decimal else "in ISO 8601"
        raise ValueError(
            f"in the column {brief(name)}, the value is not a {kind.__name__} {form}. "
            + cure(name, text or "", options.types[name], options.decimal)
        ) from None


def converted(name: str, cells: list[str | None], converter: Callable[[str], Any]) -> list[Any]:
    """Call a user's converter on each cell that holds anything. Raises a ValueError if it fails."""
    values: list[Any] = []
    try:
        values.extend(converter(cell) if cell else None for cell in cells)
    except (MemoryError, OSError):
        raise  # the cell is not to blame
    except Exception as error:
        cell = cells[len(values)] or ""
        raise ValueError(
            f"in the column {brief(name)}, the converter failed on {brief(cell)} with {type(error).__name__}: {error}. "
            f"Handle that value in the converter or, if it marks a missing one, pass null_values=[{brief(cell)}]"
        ) from error
    return values


def cure(name: str, cell: str, kind: pa.DataType, decimal: str) -> str:
    """Name the option that would read a cell which does not fit its type."""
    text, converter = cell.strip(), f"give a converter, as in types={{{brief(name)}: function}}"
    is_fraction = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    other = "," if decimal == "." else "."
    if text.lower() in MISSING or text.lower() in ("\\n", "#n/a", "--", "."):
        return f"If it marks a missing value, pass null_values=[{brief(cell)}]"
    if is_fraction and re.fullmatch(rf"[-+]?\d*[{other}]\d+(?:[eE][-+]?\d+)?", text):
        return f"If {other!r} is the decimal mark, pass decimal={other!r}. If it groups thousands, {converter}"
    if pa.types.is_integer(kind) and re.fullmatch(r"[-+]?\d*[.,]\d+", text):
        mark = "" if decimal in text else f" and pass decimal={other!r}"
        return f"If it is a fraction, make the type float{mark}. Otherwise, {converter}"
    return f"To read this form, {converter}. If it marks a missing value, pass null_values=[{brief(cell)}]"
