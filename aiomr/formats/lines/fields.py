"""Write pairs and records as text fields, a column at a time. A tuple is spread: each of its items is a field."""

from __future__ import annotations

import enum
import json
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, DATE, FLOAT, INT, NONE, PICKLED, TEXT, Column
from aiomr.columns.schemas import stand_in
from aiomr.errors import OutputError, brief
from aiomr.formats.records import as_column, is_pair


def jsonable(value: Any) -> Any:
    """Convert a value that JSON has no type for. This is the `default` of the JSON encoder."""
    if (plain := stand_in(value)) is not value:
        return plain
    if isinstance(value, bytes | bytearray):
        raise TypeError("JSON has no bytes")
    return value.isoformat() if hasattr(value, "isoformat") else _printed(value)


def _printed(value: Any) -> str:
    if getattr(value, "shape", ()):
        raise TypeError(f"a {type(value).__name__} prints only some of its rows")
    return str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=jsonable).encode


def field_text(value: Any) -> bytes:
    """Return the text of one field: nothing for None, JSON for a container, and otherwise what `str` gives."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    try:
        plain = stand_in(value)
        if isinstance(value, pa.Scalar | np.void):
            return field_text(plain)
        if plain is None:
            return b""
        is_nested = isinstance(value, np.ndarray) or (
            isinstance(plain, dict | list | tuple) and not isinstance(value, enum.Enum)
        )
        return (to_json(plain) if is_nested else _printed(value)).encode(errors="surrogateescape")
    except (TypeError, ValueError) as error:
        raise OutputError(f"{brief(value)} cannot be written as text ({error}). Convert it in the reducer") from None


def spread_value(value: Any) -> list[Any]:
    """Flatten nested tuples into a list of fields. Any other value is one field."""
    return [field for part in value for field in spread_value(part)] if isinstance(value, tuple) else [value]


def spread(column: Column) -> list[Column]:
    """Flatten a column of nested tuples into a column for each field. See also `may_hide_tuples`."""
    cls = objects.class_of(column)
    if cls is not None and issubclass(cls, tuple):
        return [field for part in objects.fields(column) for field in spread(part)]
    return [column]


def column_text(column: Column) -> Column:
    """Return a column that holds the `field_text` of each row."""
    if column.type in (TEXT, BYTES):
        return column.view(BYTES)
    if column.type in (INT, DATE):
        return column.cast(TEXT).view(BYTES)
    if column.type == NONE:
        return objects.constant(b"", len(column))
    if column.type == FLOAT:  # Arrow would write 1.0 as "1"
        return objects.from_scalars(list(map(repr, objects.to_list(column))), str).view(BYTES)
    if isinstance(column, pa.UnionArray):
        return objects.map_variants(column_text, column)
    return arrays.from_bytes(list(map(field_text, objects.to_list(column))))


def tab_separated(keys: Column | None, values: Column) -> Any:
    """Return the bytes of a line for each pair or record. One that would be read back as other fields is refused."""
    fields = spread(records := as_column(keys, values))
    if not any(map(may_hide_tuples, fields)):
        *leading, last = map(column_text, fields)
        data = arrays.spans(arrays.join(*(part for field in leading for part in (field, b"\t")), last, b"\n"))[1]
        stray = np.count_nonzero(data <= 13) - len(records) * len(fields)  # controls other than our tabs and LFs
        if not stray or stray == np.count_nonzero(arrays.spans(last)[1] == ord("\t")):
            return data
    return b"".join(map(_line, objects.to_list(records)))


def may_hide_tuples(column: Column) -> bool:
    """Whether some rows may be tuples that `spread` cannot see, because they are pickled or in a union."""
    variants = objects.fields(column) if isinstance(column, pa.UnionArray) else []
    return column.type == PICKLED or any(each.type == PICKLED or isinstance(each, pa.StructArray) for each in variants)


def _line(record: Any) -> bytes:
    fields = list(map(field_text, spread_value(record)))
    line = b"\t".join(fields)
    if b"\n" in line or b"\r" in line:
        problem = "a line break"
    elif any(b"\t" in field for field in fields[:-1]):
        problem = "a tab before its last field"
    else:
        return line + b"\n"
    raise OutputError(
        f"the {'pair' if is_pair(record) else 'record'} {brief(record)} holds {problem}, so it cannot be written as "
        "text. Use a format that can hold it, such as aiomr.jsonl(...), aiomr.csv(...) or aiomr.parquet(...)"
    )
