"""CSV files, as a source and as an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow.compute as pc

from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats import csv_reader, rows
from aiomr.formats.base import Chunk, Pairs, PathArgument, Span
from aiomr.formats.csv_header import DELIMITERS, Dialect
from aiomr.formats.fields import column_text
from aiomr.formats.stream import StreamFormat
from aiomr.formats.tables import ENTRIES, named_columns
from aiomr.shuffle import arrays, columns
from aiomr.shuffle.arrays import FLOAT, INT, Column

_FORMULA = r"^(?:[\t\r]|\s*[=+@-]\s*\S)"
_NUMBER = r"^\s*[+-](?:(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?%?|inf|Infinity)\s*$"


class csv(StreamFormat):
    """Rows as dicts of strings, but for the columns in `types`. The options not shown are those of `text`.

    As a source, each file's `delimiter` and any title above its header are found by looking, unless `delimiter`
    and `skip_rows` say. `columns` picks the columns to read or, with `header=False`, names them all.

    As an output, `columns` names the fields. Text that a spreadsheet would run gets a leading ', unless `raw`.
    """

    extension = ".csv"

    def __init__(
        self,
        *paths: PathArgument,
        delimiter: str | None = None,
        header: bool = True,
        skip_rows: int | None = None,
        quoting: bool = True,
        columns: Iterable[str | None] | None = None,
        types: Mapping[str, Any] | None = None,
        decimal: str = ".",
        raw: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*paths, **options)
        if delimiter is not None and not (
            isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
        ):
            raise UsageError(f"delimiter= is one ASCII character, such as ';' or '\\t', not {brief(delimiter)}")
        if skip_rows is not None and (type(skip_rows) is not int or skip_rows < 0):
            raise UsageError(f"skip_rows= is a number of rows, not {brief(skip_rows)}")
        if not isinstance(header, bool):
            raise UsageError("header= is True or False. To pass over rows above it, use skip_rows=")
        if decimal not in (".", ","):
            raise UsageError(f"decimal= is '.' or ',', not {brief(decimal)}")
        self.dialect = Dialect(delimiter, quoting, header, skip_rows)
        self.columns, self.types = rows.column_names(columns), rows.arrow_types(types)
        given = types if isinstance(types, Mapping) else {}
        self.python_types = {name: kind for name, kind in given.items() if kind is Decimal or kind is datetime}
        self.decimal, self.raw = decimal, raw

    def read(self, span: Span) -> Iterator[Chunk]:
        return csv_reader.read(self, span)

    def write(self, path: str, pairs: Pairs) -> None:
        self.write_part(path, self._pieces(pairs))

    def _pieces(self, pairs: Pairs) -> Iterator[Any]:
        names = None
        if ENTRIES not in (self.columns or ()):
            yield self._header(names := list(filter(None, self.columns or ("key", "value"))))
        for keys, values in pairs:
            named = named_columns(keys, values, self.columns)
            if names is None:
                yield self._header(names := list(named))
            if further := [name for name in named if name not in names]:
                raise OutputError(
                    f"a dict has the entry {brief(further[0])}, which the header does not. Give all the same entries"
                )
            yield self._lines([named[name] if name in named else columns.constant("", len(keys)) for name in names])

    def _header(self, names: list[str]) -> Any:
        return self._lines([columns.constant(name, 1) for name in names]) if self.dialect.header else b""

    def _lines(self, fields: list[Column]) -> Any:
        delimiter = self.dialect.delimiter or ","
        texts = [self._field(field, delimiter) for field in fields]
        is_empty = ~np.any([np.diff(arrays.spans(text)[0]) for text in texts], axis=0)
        if is_empty.any() and self.dialect.quoting:  # or it would be taken for an empty row, and passed over
            texts[0] = pc.if_else(arrays.from_numpy(is_empty), arrays.literal(b'""'), texts[0])
        return arrays.spans(arrays.join(arrays.join(*texts, separator=delimiter.encode()), b"\n"))[1]

    def _field(self, column: Column, delimiter: str) -> Column:
        text = column_text(column)
        if column.type == FLOAT and self.decimal != ".":
            text = pc.replace_substring(text, ".", self.decimal)
        data = arrays.spans(text)[1].tobytes()
        if not self.raw and column.type not in (INT, FLOAT) and _holds_any(data, "=+-@\t\r"):
            is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
            text = pc.if_else(is_formula, arrays.join(b"'", text), text)
        # Every usual delimiter is quoted, since a spreadsheet may cut at another than ours and find a formula there.
        special = f'"\r\n{delimiter}{DELIMITERS}' if self.dialect.quoting else f"\r\n{delimiter}"
        if not _holds_any(data, special):
            return text
        needs_quotes = pc.match_substring_regex(text, "[" + "".join(f"\\x{ord(char):02x}" for char in special) + "]")
        if not self.dialect.quoting:
            first = columns.to_list(column.filter(needs_quotes)[:1])[0]
            raise OutputError(f"{brief(first)} holds the delimiter or a line break, so it needs quoting=True")
        return pc.if_else(needs_quotes, arrays.join(b'"', pc.replace_substring(text, '"', '""'), b'"'), text)


def _holds_any(data: bytes, characters: str) -> bool:
    return any(byte in data for byte in characters.encode())
