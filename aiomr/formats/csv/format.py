"""CSV files, as a source and as an output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from string import punctuation
from typing import Any, Literal, Unpack

import pyarrow as pa

from aiomr.checks import COUNT
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Form, Pairs, PathArgument, Span
from aiomr.formats.csv import reader, writer
from aiomr.formats.csv.header import DELIMITERS, Dialect
from aiomr.formats.csv.options import CsvOptions
from aiomr.formats.lines.format import StreamFormat, StreamOptions
from aiomr.formats.lines.sharing import Cutter
from aiomr.formats.tables import rows
from aiomr.formats.tables.folders import FolderColumns
from aiomr.formats.tables.layout import Layout, Rows
from aiomr.formats.tables.partitioning import TableFormat, partition_columns
from aiomr.storage.files import File

_HEAD_LINES = 1000  # ample for the rows that show a layout, though each may have several lines


class csv(StreamFormat, TableFormat):
    """CSV files, as a source or as an output.

    As a source, each record is a dict from column names to strings, or to the types in `types`. As an output, each
    pair is a row, by default with the columns `key` and `value`.

    Args:
        paths: Files, folders or globs to read, or the one folder to write.
        delimiter: One ASCII character. By default, each input file's own is found among comma, semicolon, tab and
            pipe, and an output has commas.
        header: Whether a file has a row of names. Without one, the columns are `column1`, `column2` and so on.
        skip_rows: The number of rows above the header, empty ones included. By default, a title is found and skipped.
        quoting: Whether `"` encloses fields. With False, it is ordinary text.
        escape: For a source, the character that makes a quote or itself plain text, such as the backslash in Spark's
            files. By default there is none, and a row that seems to use a backslash so is an error. "" accepts it.
        null_values: For a source, the texts that stand for None in any column, such as ["NA", "-"].
        columns: For a source, the columns to read or, with `header=False`, the names of them all. For an output, a
            name for each field of the key and the value, with tuples spread. None leaves a field out, and "*" stands
            for the entries of a dict.
            Of records that are rows already, it picks and orders the columns.
        partition_by: For an output, the columns whose values name `column=value` folders, as in Hive. They are left
            out of the files.
        types: The types of some columns: int, float, bool, date, datetime, Decimal or an Arrow type. In these
            columns, an empty cell is None. For a source, any other callable converts the text of each cell.
        decimal: The decimal mark, "." or ",".
        raw: Whether to write text that looks like a formula as it is. By default it gets a leading ', so that a
            spreadsheet does not run it.
        encoding: Any of Python's text encodings. The default is "utf-8", and it is never guessed.
        errors: What to do with text that does not decode or encode, as for `open`. By default it is an error.
        codec: For an output, its compression, such as "gzip". For a source, it overrides the files' extensions,
            and "none" reads a file as it is.
        level: The codec's compression level, for an output.
        max_record_size: The longest row that may be read. The default is "64MB".
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        job = aiomr.Job(lambda row: [(row["zip"], row["price"])], aiomr.Sum())
        sales = aiomr.csv("sales.csv", types={"price": float})
        aiomr.run_sync(job, sales, output=aiomr.csv("totals", columns=["zip", "total"]))
    """

    extension = ".csv"
    _infers_ints = False

    def __init__(
        self,
        *paths: PathArgument,
        delimiter: str | None = None,
        header: bool = True,
        skip_rows: int | None = None,
        quoting: bool = True,
        escape: str | None = None,
        null_values: str | Iterable[str] = (),
        columns: Iterable[str | None] | None = None,
        partition_by: str | Iterable[str] | None = None,
        types: rows.ColumnTypes | Mapping[str, Callable[[str], Any]] | None = None,
        decimal: Literal[".", ","] = ".",
        raw: bool = False,
        **options: Unpack[StreamOptions],
    ) -> None:
        super().__init__(*paths, **options)
        if delimiter is not None and not (
            isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
        ):
            raise UsageError(f"delimiter= is one ASCII character, such as ';' or '\\t', not {brief(delimiter)}")
        if skip_rows is not None:
            skip_rows = COUNT.check("skip_rows", skip_rows)
        if not isinstance(header, bool):
            raise UsageError("header= is True or False. To pass over rows above it, use skip_rows=")
        if decimal not in (".", ","):
            raise UsageError(f"decimal= is '.' or ',', not {brief(decimal)}")
        if escape not in (None, ""):
            if not (isinstance(escape, str) and len(escape) == 1 and escape in punctuation) or escape in (
                delimiter or DELIMITERS
            ):
                raise UsageError(
                    f"escape= is one punctuation mark other than the delimiter, such as '\\\\', not {brief(escape)}"
                )
            escape = escape.strip('"')  # Spark's way to ask for doubled quotes, which are always understood
            self.searchable(escape)
        is_several = isinstance(null_values, Iterable) and not isinstance(null_values, str)
        markers: list[Any] = list(null_values) if is_several else [null_values]
        if isinstance(null_values, Mapping) or not all(isinstance(marker, str) for marker in markers):
            raise UsageError(f"null_values= is a list of texts, such as ['NA', '-999'], not {brief(null_values)}")
        self._note_types(types)
        self._null_values = markers
        if converters := rows.converters(types):
            types = {**types, **dict.fromkeys(converters, str)}  # type: ignore[dict-item]
        given = types if isinstance(types, Mapping) else {}
        self._options = CsvOptions(
            Dialect(delimiter, quoting, header, skip_rows, escape),
            rows.column_names(columns),
            rows.arrow_types(types),
            {name: kind for name, kind in given.items() if kind is Decimal or kind is datetime},
            decimal,
            raw,
            markers,
            converters,
        )
        self.partition_by = partition_columns(partition_by, self._options.columns)

    def read(self, span: Span) -> Iterator[Chunk]:
        folders = self._folders(span)
        return folders.added_to(reader.read(self, self._options, span, folders))

    def cutter(self, span: Span) -> Cutter:
        return reader.cutter(self, self._options, span, self._folders(span))

    def head_lines(self, form: Form) -> int:
        return _HEAD_LINES + (self._options.dialect.skip_rows or 0)

    def guess_layout(self, span: Span, lines: int) -> object:
        return reader.guess_layout(self, self._options, span, self._folders(span), lines)

    def _folders(self, span: Span) -> FolderColumns:
        # Without a header, `columns` names the file's columns, and selects nothing.
        return self.folder_columns(span, self._options.columns if self._options.dialect.header else None)

    @property
    def _layout(self) -> Layout:
        return Layout(self._options.columns, self.takes_records)

    @property
    def has_fixed_columns(self) -> bool:
        """Whether an output's header is known before its rows are."""
        return not self._layout.is_open

    def _writer(self) -> writer.Writer:
        if self._options.dialect.escape or self._options.null_values or self._options.converters:
            raise UsageError("escape=, null_values= and converters in types= are for reading CSV, not for an output")
        return writer.Writer(self, self._options, self._layout)

    def write(self, path: File, pairs: Pairs) -> None:
        self._writer().write(path, pairs)

    def _encode(self, rows: Rows) -> pa.RecordBatch:
        return self._writer().encode(rows)

    def _write_encoded(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._writer().write_encoded(path, schema.names, batches)

    def reconcile(self, parts: Sequence[File]) -> None:
        self._writer().reconcile(parts)
