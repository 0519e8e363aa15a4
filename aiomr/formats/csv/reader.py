"""Read a span of a CSV file: find its layout and its rows, and have Arrow parse them."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from aiomr.columns import arrays, schemas
from aiomr.columns.arrays import TEXT
from aiomr.errors import InputError, brief
from aiomr.formats.base import BadRecord, Chunk, Span
from aiomr.formats.csv import cells, escapes
from aiomr.formats.csv.header import SAMPLE_ROWS, Layout
from aiomr.formats.csv.options import CsvOptions
from aiomr.formats.csv.quoting import Quoting
from aiomr.formats.csv.rows import NO_QUOTING, Lines, Row, RowFinder, after_last_row, whole_lines
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.sharing import Cutter
from aiomr.formats.tables import rows
from aiomr.formats.tables.folders import FolderColumns
from aiomr.halving import in_halves


class _Head:
    """The first lines of a file. They are read only as far as needed, and can be iterated over many times."""

    def __init__(self, source: StreamFormat, span: Span) -> None:
        self._source = source
        self._blocks = source.lines(span.for_head()).blocks()
        self._read: list[list[bytes]] = []
        self._size = self.end = 0

    def __iter__(self) -> Iterator[str]:
        encoding = "utf-8" if self._source.is_transcoded or self._source.is_utf8 else self._source.encoding
        return (line.decode(encoding, "replace") for line in self.raw())

    def raw(self) -> Iterator[bytes]:
        yield from chain.from_iterable(self._read)
        while self._size <= self._source.max_record_size and (block := next(self._blocks, None)):
            self._read.append(whole_lines(block).splitlines(keepends=True))
            self._size, self.end = self._size + len(block.raw), block.end
            yield from self._read[-1]


def read(source: StreamFormat, options: CsvOptions, span: Span, folders: FolderColumns) -> Iterator[Chunk]:
    """Yield the span's rows. Every span reads the start of the file too, to learn its layout."""
    head = _Head(source, span)
    if not source.is_transcoded and next(head.raw(), b"").startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError("it starts with the byte-order mark of UTF-16, so pass encoding='utf-16'")
    wanted, layout = _layout(head, options, folders)
    if layout is None:
        return
    delimiter = _delimiter(layout, options)
    above = b"".join(islice(head.raw(), layout.lines))
    try:
        source.decode(above)
    except ValueError as error:
        raise InputError(f"in the header, {error}") from None
    escape = options.dialect.escape or ""
    if delimiter and options.dialect.escape is None and escapes.may_be_escaped(_utf8(source, above), delimiter):
        raise _unexpected_escape("the header")
    if Quoting(above, delimiter, False, escape).ends_inside:
        raise InputError(f"a quote in the header is never closed. {NO_QUOTING}")
    if options.dialect.header:
        options = replace(options, columns=folders.to_read(layout.names))
    rows.require_columns(wanted, layout.names)
    parser = _Parser(source, options, span, layout)
    for lines in RowFinder(source, span, delimiter, escape, layout.lines, head.end):
        yield from parser.chunks(lines)


def cutter(source: StreamFormat, options: CsvOptions, span: Span, folders: FolderColumns) -> Cutter:
    """Return the function that finds where a row of this span's file ends."""
    _, layout = _layout(_Head(source, span), options, folders)
    return partial(after_last_row, _delimiter(layout, options) if layout else None, options.dialect.escape or "")


def guess_layout(
    source: StreamFormat, options: CsvOptions, span: Span, folders: FolderColumns, lines: int
) -> Layout | None:
    """Return the layout that the first `lines` of a pipe show, or None if more are needed."""
    try:
        _, layout = _layout(_Head(source, span), options, folders)
    except InputError:
        return None
    if layout is None or lines < 1 + options.dialect.header:
        return None
    # A row of one cell may yet turn out to be a title.
    is_plain = len(layout.names) > 1 or options.dialect.skip_rows is not None or lines > SAMPLE_ROWS
    return layout if is_plain else None


def _layout(head: _Head, options: CsvOptions, folders: FolderColumns) -> tuple[list[str], Layout | None]:
    """Return the columns that the file must have, and its layout. That is None if it has no rows."""
    wanted = folders.others([*(options.columns or ()), *options.types])
    return wanted, options.dialect.layout(head, wanted if options.dialect.header else options.columns or [])


def _delimiter(layout: Layout, options: CsvOptions) -> bytes | None:
    """Return the delimiter as `Quoting` takes it."""
    return (layout.delimiter + " " * layout.is_spaced).encode() if options.dialect.quoting else None


def _utf8(source: StreamFormat, data: bytes) -> bytes:
    """In some encodings, half of a character can look like a backslash."""
    return data if source.is_utf8 else source.decode_loosely(data).encode(errors="replace")


def _has_0x(text: bytes) -> bool:
    """Whether "0x" or "0X" occurs. In text that is full of zeros, `in` would take as long as the parsing does."""
    codes = np.frombuffer(text, np.uint8)
    return bool(((codes[:-1] == ord("0")) & (codes[1:] | 0x20 == ord("x"))).any())


def _unexpected_escape(place: str) -> InputError:
    """This is not a bad record, which could be skipped: where the next row starts is in doubt too."""
    return InputError(f"{place} has \\\", which can be read in two ways. {escapes.ADVICE}. If not, pass escape=''")


class _Parser:
    """Turns whole rows of a file into chunks of records."""

    def __init__(self, source: StreamFormat, options: CsvOptions, span: Span, layout: Layout) -> None:
        self._source, self._options, self._span, self._layout = source, options, span, layout
        self._width = len(layout.names) + layout.padding
        self._names = options.columns or layout.names
        spaces = "|[ \t]*" * (self._width > 1)
        delimiter = re.escape(layout.delimiter) + " *" * (layout.is_spaced and options.dialect.quoting)
        self._empty = re.compile(f"(?:(?:{delimiter})*{spaces})[\r\n]*".encode())
        self._parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=options.dialect.quoting and '"',
            escape_char=options.dialect.escape or False,
            newlines_in_values=True,
        )
        self._all_columns = self._columns(self._types)

    def chunks(self, lines: Lines) -> Iterator[Chunk]:
        found = cache(partial(lines.rows, self._empty))  # slow, so it waits for an error or a split
        if lines.delimiter and self._options.dialect.escape is None and b"\\" in lines.data and b'\\"' in lines.data:
            for row in found():
                if escapes.may_be_escaped(_utf8(self._source, row.data), lines.delimiter):
                    raise _unexpected_escape(f"the row on {lines.place(row.line)}")
        data = self._at_once(lines)
        if data is None:
            yield from self._without_bad_rows(lines, found())
        elif len(data):
            positions = (lambda: lines.positions(found())) if lines.block.reader.is_plain else None
            yield Chunk(data, lines.end, lambda index: lines.place(found()[index].line), positions)

    def _at_once(self, lines: Lines) -> Any:
        """Parse all the rows in one call. Returns None if some row may be bad or empty."""
        with suppress(ValueError):
            table = self._parse(data := lines.quoting.unpadded())
            if not len(lines.quoting.strays) and not self._may_have_empty_row(data, table):
                return self._convert(table)
        return None

    def _may_have_empty_row(self, data: bytes, table: pa.Table) -> bool:
        """Whether some row may hold only delimiters. The search is slow, so a column with no gaps rules it out."""
        if self._width == 1 or not all(map(_has_gaps, table.columns)):
            return False
        row = self._layout.delimiter.encode() * (self._width - 1)
        return data.startswith(row) or b"\n" + row in data or b"\r" + row in data

    def _without_bad_rows(self, lines: Lines, found: list[Row]) -> Iterator[Chunk]:
        """Yield the good rows among those found, and reject the bad ones."""

        def chunk(indices: range) -> Chunk:
            part = found[indices.start : indices.stop]
            if any(row.has_stray_quote for row in part):
                raise ValueError(
                    f'a field goes on after its closing quote. A quote inside quotes is written "". {NO_QUOTING}'
                )
            return Chunk(self._convert(self._parse(joined(part))), lines.end, lambda at: lines.place(part[at].line))

        def reject(index: int, error: Exception) -> None:
            row = found[index]
            problem = self._diagnose(joined([row])) if isinstance(error, pa.ArrowInvalid) else None
            self._span.reject(BadRecord(lines.place(row.line), row.data.rstrip(b"\r\n"), problem or str(error)))

        def joined(part: list[Row]) -> bytes:
            return Quoting(b"".join(row.data for row in part), lines.delimiter, False, lines.escape).unpadded()

        return in_halves(range(len(found)), chunk, reject, ValueError)

    @cached_property
    def _python_columns(self) -> list[str]:
        """The columns that Python parses itself, so that Decimals keep their digits and datetimes their zone."""
        return (
            [] if self._span.form == "batch" else [name for name in self._names if name in self._options.python_types]
        )

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        """The type of each column that Arrow reads, by its number. Null is for padding, which must be empty."""
        names = self._layout.names
        kinds = [TEXT if name in self._python_columns else self._options.types.get(name, TEXT) for name in self._names]
        padding = {str(at): pa.null() for at in range(len(names), self._width)}
        return {str(names.index(name)): kind for name, kind in zip(self._names, kinds)} | padding

    def _read(self, text: bytes, columns: pyarrow.csv.ConvertOptions, *, any_width: bool = False) -> pa.Table:
        """Have Arrow parse some rows of UTF-8."""
        if text.startswith(BOM_UTF8):  # here it is data, but Arrow would drop it
            text = b"\n" + text
        text = self._options.dialect.for_parser(text, self._layout.delimiter)
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(text) + 1,
            column_names=None if any_width else list(map(str, range(self._width))),
            autogenerate_column_names=any_width,
        )
        return pyarrow.csv.read_csv(pa.BufferReader(text), reading, self._parsing, columns)

    def _columns(self, types: dict[str, pa.DataType]) -> pyarrow.csv.ConvertOptions:
        """Return the options that make Arrow read just these columns, with these types."""
        return pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            null_values=["", *self._options.null_values],
            decimal_point=self._options.decimal,
            include_columns=list(types),
        )

    def _parse(self, data: bytes) -> pa.Table:
        table = self._read(text := self._source.to_utf8(data), self._all_columns)
        integers = [field.name for field in table.schema if pa.types.is_integer(field.type)]
        if integers and _has_0x(text):
            self._refuse_hexadecimal(text, integers)
        return table

    def _refuse_hexadecimal(self, text: bytes, integers: list[str]) -> None:
        """Arrow reads hexadecimal as the bits of an int, so a large number would wrap round to a negative one."""
        for at, column in zip(integers, self._read(text, self._columns(dict.fromkeys(integers, TEXT)))):
            if pc.any(
                pc.match_substring(cells.with_nulls(column, self._options.null_values), "x", ignore_case=True)
            ).as_py():
                name = brief(self._layout.names[int(at)])
                raise ValueError(
                    f"in the column {name}, the value is hexadecimal. Give the converter lambda text: int(text, 16)"
                )

    def _convert(self, table: pa.Table) -> Any:
        found = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        options = self._options
        columns = {name: cells.with_nulls(column, options.null_values) for name, column in zip(self._names, found)}
        converted = {
            name: cells.converted(name, rows.to_values(columns[name]), converter)
            for name, converter in options.converters.items()
            if name in columns
        }
        if self._span.form == "batch":
            columns |= {name: _as_column(name, values) for name, values in converted.items()}
            return pa.RecordBatch.from_arrays(list(columns.values()), self._names)
        values = {name: converted.get(name) or rows.to_values(column) for name, column in columns.items()}
        values |= {name: cells.parsed(name, values[name], options) for name in self._python_columns}
        return rows.to_dicts(self._names, values.values())

    def _diagnose(self, row: bytes) -> str | None:
        """Say why Arrow refused a row. Its own message numbers the columns, and may change from release to release."""
        text, names = self._source.to_utf8(row), self._layout.names
        header = f"the header on line {self._layout.lines}" if self._options.dialect.header else "the table"
        hint = (
            f"If the header or the delimiter {self._layout.delimiter!r} is the wrong one, pass skip_rows= or delimiter="
        )
        if (width := self._read(text, self._columns({}), any_width=True).num_columns) != self._width:
            return f"the row has {width} fields, but {header} has {self._width}. {hint}"
        for at, kind in self._types.items():
            try:
                if kind != TEXT:
                    self._read(text, self._columns({at: kind}))
            except pa.ArrowInvalid:
                if int(at) >= len(names):
                    return f"the row has a value in column {int(at) + 1}, which {header} does not name. {hint}"
                name, value = names[int(at)], self._read(text, self._columns({at: TEXT}))[0][0].as_py()
                cure = cells.cure(name, value, kind, self._options.decimal)
                return f"in the column {brief(name)}, {brief(value)} cannot be read as {kind}. {cure}"
        return None


def _as_column(name: str, values: list[Any]) -> pa.Array:
    """Put a converter's values in a batch. If they clash, no one row is to blame, so it is not a bad record."""
    try:
        return schemas.from_objects(values)
    except ValueError as error:
        raise InputError(f"the converter of {brief(name)} must give values of one type for a batch: {error}") from None


def _has_gaps(column: pa.ChunkedArray) -> bool:
    """Whether some row has nothing in this column."""
    if column.type != TEXT:
        return bool(column.null_count) or not pa.types.is_primitive(column.type)
    return any(not np.diff(arrays.spans(chunk)[0]).all() for chunk in column.chunks)
