"""Write the parts of a CSV output, and give them all one header.

Where the columns are the entries of dicts, a part's columns are known only once all its rows have been
seen, and an output's only once all its parts have. Rows are written at once under the columns known so far. If more
turn up, the rows are written again with their fields moved, byte for byte.

A part that has such columns, or no rows, gets a sidecar file that lists the columns of its rows. The host reads
the sidecars, and so need not open any part that is right already.
"""

from __future__ import annotations

import codecs as encodings
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, FLOAT, INT, Column
from aiomr.errors import OutputError, brief
from aiomr.formats.base import Pairs
from aiomr.formats.csv.header import DELIMITERS
from aiomr.formats.csv.options import CsvOptions
from aiomr.formats.lines.fields import column_text
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.tables import writing
from aiomr.formats.tables.layout import Layout, Rows, named_columns
from aiomr.storage.files import File

_FORMULA = r"^(?:[\t\r]|\s*[=+@-]\s*\S)"
_NUMBER = r"^\s*[+-](?:(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?%?|inf|Infinity)\s*$"
_EMPTY_ROW = b'""'  # starts a row whose fields are all empty, which readers would otherwise skip
_SIDECAR = ".columns"
_READ_BYTES = 1 << 18
_MOST_CELLS = 1 << 20  # the limit on the cells of the rows that are joined at once


class Writer:
    """Does the work of `csv.write` and `csv.reconcile`."""

    def __init__(self, output: StreamFormat, options: CsvOptions, layout: Layout) -> None:
        self._layout = layout
        self._output, self._options, self._dialect = output, options, options.dialect
        self._delimiter = options.dialect.delimiter or ","

    def write(self, path: File, pairs: Pairs) -> None:
        layout = self._layout
        blocks = (named_columns(layout.rows(keys, values)) for keys, values in pairs)
        block, names = next(blocks, None), list[str]()

        def rows_that_fit() -> Iterator[Any]:
            nonlocal block
            while block is not None and block.keys() <= set(names):
                yield from self._lines({name: self._field(column) for name, column in block.items()}, names)
                block = next(blocks, None)

        # The part itself takes the first rows. Each time that new columns appear, a further file is begun.
        sections: dict[File, list[str]] = {}
        while block is not None:
            names = layout.merged([names, list(block)])
            section = path.with_suffix(f".{len(sections)}") if sections else path
            sections[section] = names
            self._write_file(section, names, rows_that_fit())
        if len(sections) > 1:
            self._rewrite(path, sections, names)
        declared = layout.declared(self._options.types)
        if not sections and self._dialect.header and declared:
            self._write_file(path, declared, ())
        self._note_columns(path, names)

    def encode(self, rows: Rows) -> pa.RecordBatch:
        """Return the finished fields of some rows, for `write_encoded`."""
        named = named_columns(rows)
        return pa.RecordBatch.from_arrays(list(map(self._field, named.values())), list(named))

    def write_encoded(self, path: File, names: list[str], batches: Iterator[pa.RecordBatch]) -> None:
        empty = arrays.literal(b"")
        texts = ([each.fill_null(empty) if each.null_count else each for each in batch.columns] for batch in batches)
        self._write_file(path, names, chain.from_iterable(self._lines(dict(zip(names, each)), names) for each in texts))
        self._note_columns(path, names)

    def _note_columns(self, path: File, names: list[str]) -> None:
        if not names or self._layout.is_open:
            with path.with_suffix(_SIDECAR).create() as file:
                file.write(json.dumps(names).encode())

    def reconcile(self, parts: Sequence[File]) -> None:
        found = {part: own for part, own in writing.for_each(parts, _noted_columns).items() if own is not None}
        writing.drop_empty(parts, lambda part: found.get(part) == [])
        names = self._layout.merged(found.values())
        for part, own in found.items():
            if own and own != names:
                self._rewrite(part, {part: own}, names)

    def _write_file(self, path: File, names: list[str], lines: Iterable[Any]) -> None:
        labels = {name: self._field(objects.constant(name, 1)) for name in names if self._dialect.header}
        self._output.write_part(path, chain(self._lines(labels, names) if labels else (), lines))

    def _lines(self, texts: dict[str, Column], names: list[str]) -> Iterator[Any]:
        """Yield the bytes of some rows. `texts` has the finished fields of the columns that are not empty."""
        count, step = len(next(iter(texts.values()))), _MOST_CELLS // len(names) + 1
        for start in range(0, count, step):
            some = {name: text.slice(start, step) for name, text in texts.items()}
            is_empty = ~np.any([np.diff(arrays.spans(text)[0]) for text in some.values()], axis=0)
            fields = [some.get(name, b"") for name in names]
            if is_empty.any() and self._dialect.quoting:
                first = some.get(names[0], arrays.literal(b""))
                fields[0] = pc.if_else(arrays.from_numpy(is_empty), arrays.literal(_EMPTY_ROW), first)
            yield arrays.spans(arrays.join(arrays.join(*fields, separator=self._delimiter.encode()), b"\n"))[1]

    def _field(self, column: Column) -> Column:
        """Return the text of each cell, with formulas guarded and with quotes where they are needed."""
        text, quoting, delimiter = column_text(column), self._dialect.quoting, self._delimiter
        if column.type == FLOAT and self._options.decimal != ".":
            text = pc.replace_substring(text, ".", self._options.decimal)
        data = arrays.spans(text)[1].tobytes()
        if not self._options.raw and column.type not in (INT, FLOAT) and _holds_any(data, "=+-@\t\r"):
            is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
            text = pc.if_else(is_formula, arrays.join(b"'", text), text)
        # Every usual delimiter is quoted, since a spreadsheet may cut at another than ours and find a formula there.
        special = f'"\r\n{delimiter}{DELIMITERS}' if quoting else f"\r\n{delimiter}"
        if not _holds_any(data, special):
            return text
        needs_quotes = pc.match_substring_regex(text, "[" + "".join(f"\\x{ord(char):02x}" for char in special) + "]")
        if not quoting:
            first = objects.to_list(column.filter(needs_quotes)[:1])[0]
            raise OutputError(f"{brief(first)} holds the delimiter or a line break, so it needs quoting=True")
        return pc.if_else(needs_quotes, arrays.join(b'"', pc.replace_substring(text, '"', '""'), b'"'), text)

    def _rewrite(self, path: File, sections: dict[File, list[str]], names: list[str]) -> None:
        """Replace `path` with the rows of all the sections, under the columns `names`. The sections are deleted."""

        def lines() -> Iterator[Any]:
            for section, own in sections.items():
                for texts in self._read_back(section, own):
                    yield from self._lines(texts, names)
                if section != path:
                    section.remove()

        with path.replacement() as new:
            self._write_file(new, names, lines())

    def _read_back(self, path: File, names: list[str]) -> Iterator[dict[str, Column]]:
        """Yield the fields of a file that this class wrote, with their quotes still on."""
        width, first = len(names), int(self._dialect.header)
        for data in self._whole_rows(path):
            text = np.frombuffer(data, np.uint8)
            ends = np.flatnonzero(((text == ord(self._delimiter)) | (text == ord("\n"))) & ~self._quoted(text))
            if len(ends) % width or (text[ends[width - 1 :: width]] != ord("\n")).any():
                raise OutputError(f"errors={self._output.errors!r} has put a delimiter in a field. Choose another")
            offsets = np.concatenate([[0], ends - np.arange(len(ends))])
            cells = arrays.from_spans(BYTES, offsets, np.delete(text, ends))
            fields = [arrays.take(cells, np.arange(first * width + at, len(cells), width)) for at in range(width)]
            if self._dialect.quoting:
                fields[0] = pc.if_else(pc.equal(fields[0], arrays.literal(_EMPTY_ROW)), arrays.literal(b""), fields[0])
            yield dict(zip(names, fields))
            first = 0

    def _whole_rows(self, path: File) -> Iterator[bytes]:
        """Yield the contents of a file as UTF-8, in pieces that each end with a row."""
        output, held, is_quoted = self._output, list[bytes](), False
        with path.open() as file:
            pieces = output.codec.read(file) if output.codec else iter(partial(file.read, _READ_BYTES), b"")
            if output.encoding != "utf-8":
                texts = encodings.iterdecode(pieces, output.encoding, output.errors)
                pieces = (text.encode(errors="surrogateescape") for text in texts)
            for data in (piece[at : at + _READ_BYTES] for piece in pieces for at in range(0, len(piece), _READ_BYTES)):
                text = np.frombuffer(data, np.uint8)
                quoted = self._quoted(text) ^ is_quoted
                is_quoted = bool(quoted[-1])
                if len(ends := np.flatnonzero((text == ord("\n")) & ~quoted)):
                    yield b"".join([*held, data[: ends[-1] + 1]])
                    held, data = [], data[ends[-1] + 1 :]
                held.append(data)

    def _quoted(self, text: arrays.Vector) -> arrays.Vector:
        """Mark the bytes that lie within quotes."""
        return np.logical_xor.accumulate((text == ord('"')) & self._dialect.quoting)


def _noted_columns(part: File) -> Any:
    try:
        with part.with_suffix(_SIDECAR).open() as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def _holds_any(data: bytes, characters: str) -> bool:
    return any(byte in data for byte in characters.encode())
