"""CSV files, as a source and as an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Pairs, PathArgument, Span
from aiomr.formats.csv import reader, writer
from aiomr.formats.csv.header import Dialect
from aiomr.formats.csv.options import CsvOptions
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.tables import rows
from aiomr.storage.files import File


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
        given = types if isinstance(types, Mapping) else {}
        self._options = CsvOptions(
            Dialect(delimiter, quoting, header, skip_rows),
            rows.column_names(columns),
            rows.arrow_types(types),
            {name: kind for name, kind in given.items() if kind is Decimal or kind is datetime},
            decimal,
            raw,
        )

    def read(self, span: Span) -> Iterator[Chunk]:
        return reader.read(self, self._options, span)

    def write(self, path: File, pairs: Pairs) -> None:
        writer.Writer(self, self._options).write(path, pairs)

    def reconcile(self, parts: Sequence[File]) -> None:
        writer.Writer(self, self._options).reconcile(parts)
