"""Converts between a program's lines of bytes and columns, with no decoding and no Python loop over the lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import TEXT, Column, Vector
from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats.lines.fields import column_text, field_text, may_hide_tuples, spread, spread_value
from aiomr.formats.lines.reader import with_lf
from aiomr.formats.sequencefile import writables
from aiomr.sizes import format_size

LONGEST_RECORD = 1 << 30  # Hadoop takes any line that fits in memory
_SLICE_BYTES = 1 << 18  # enough to hide the cost of each call, and little enough to stay in cache


def separator_bytes(separator: str, what: str = "a separator") -> bytes:
    """Check and encode a separator that the user gave. `what` names it in the error."""
    if not isinstance(separator, str) or not separator or "\n" in separator or "\r" in separator:
        raise UsageError(f"{what} must be one or more characters and no line break, not {brief(separator)}")
    return field_text(separator)


@dataclass(frozen=True)
class RecordLines:
    """A mapper's input bytes, with the number of records. That is not the number of lines if a record holds an LF."""

    data: bytes
    records: int

    def __len__(self) -> int:
        return self.records


class Rows:
    """Rows of fields in one buffer. Row i is `data[starts[i] : ends[i]]`, and a line feed follows it."""

    def __init__(self, data: Vector, ends: Vector, separator: bytes) -> None:
        self.data, self.ends = data, ends
        self.starts = np.zeros_like(ends)
        np.add(ends[:-1], 1, out=self.starts[1:])
        self._width = len(separator)
        if len(separator) == 1:
            found = np.flatnonzero(data == separator[0])
        else:
            found = np.fromiter(map(re.Match.start, re.finditer(re.escape(separator), data.data)), np.int64)
        self._separators = np.append(found, len(data))
        self._firsts = self._first_separators(found)

    @classmethod
    def of_lines(cls, lines: bytes, separator: bytes) -> Rows:
        data = np.frombuffer(lines, np.uint8)
        return cls(data, np.flatnonzero(data == 10), separator)

    @classmethod
    def of_column(cls, column: Column, separator: bytes) -> Rows:
        offsets, data = arrays.spans(arrays.join(column, b"\n"))
        return cls(data, offsets[1:].astype(np.int64) - 1, separator)

    def _first_separators(self, found: Vector) -> Vector:
        """Find each row's first separator in `found`. If all rows have the same number of them, skip the search."""
        each, extra = divmod(len(found), len(self.ends) or 1)
        if each and not extra and (found[::each] >= self.starts).all() and (found[each - 1 :: each] < self.ends).all():
            return np.arange(0, len(found), each)
        return found.searchsorted(self.starts)

    def end_of(self, field: int) -> Vector:
        """The offset at which this field (from 1) ends in each row. A row with fewer fields gives its own end."""
        skipped = min(field - 1, len(self._separators))
        ends: Vector = np.minimum(self._separators.take(self._firsts + skipped, mode="clip"), self.ends)
        return ends

    def start_of(self, field: int) -> Vector:
        """The offset at which this field starts in each row. For a row with fewer fields, it is past the row's end."""
        return self.starts if field == 1 else self.end_of(field - 1) + self._width

    def between(self, starts: Vector, stops: Vector) -> Column:
        """Copy `data[start:stop]` for each row into a column."""
        return writables.pieces(self.data, starts, stops, TEXT)

    def cut(self, key_fields: int) -> tuple[Column, Column]:
        """Cut each row into a key of `key_fields` fields and a value. A row with too few separators is all key."""
        cuts = self.end_of(key_fields)
        return self.between(self.starts, cuts), self.between(np.minimum(cuts + self._width, self.ends), self.ends)


def whole_lines(stream: Iterable[bytes], size: int = _SLICE_BYTES) -> Iterator[bytes]:
    """Regroup a stream into buffers of whole lines. LF, CRLF and a lone CR each end a line, and all become LF.

    A buffer ends with the line that takes it past `size`, so the buffers do not depend on how the bytes arrive.
    """
    held: list[bytes] = []
    room, follows_cr = size, False
    for data in stream:
        if follows_cr:
            data = data.removeprefix(b"\n")
        follows_cr, data = data.endswith(b"\r"), with_lf(data)
        while cut := data.find(b"\n", max(room, 0)) + 1:
            yield b"".join([*held, memoryview(data)[:cut]])
            held, room, data = [], size, data[cut:]
        held.append(data)
        if (room := room - len(data)) < -LONGEST_RECORD:
            raise OutputError(f"the program printed more than {format_size(LONGEST_RECORD)} without ending a line")
    if rest := b"".join(held):
        yield rest if rest.endswith(b"\n") else rest + b"\n"


def slice_bounds(filled: Vector) -> Iterator[tuple[int, int]]:
    """Divide rows into ranges of about `_SLICE_BYTES`. `filled` is the running total of their sizes, from 0."""
    starts = arrays.distinct(filled.searchsorted(np.arange(0, filled[-1], _SLICE_BYTES), "right") - 1).tolist()
    return zip(starts, [*starts[1:], len(filled) - 1])


def as_text(column: Column, separator: bytes = b"\t") -> Column:
    """Convert any column to text, with the fields of tuples joined by `separator`."""
    fields = spread(column)
    if any(map(may_hide_tuples, fields)):
        return arrays.from_bytes([joined(item, separator) for item in objects.iterate(column)])
    return column_text(fields[0]) if len(fields) == 1 else arrays.join(*map(column_text, fields), separator=separator)


def joined(item: object, separator: bytes = b"\t") -> bytes:
    """Convert one Python object to text, as `as_text` does a column."""
    return separator.join(map(field_text, spread_value(item)))


def lines_of(keys: Column, values: Column, separator: bytes) -> memoryview:
    """Write each pair as key, separator, value and LF. The separator is there even if the value is empty."""
    lines = arrays.join(as_text(keys), separator, as_text(values), b"\n")
    return arrays.spans(lines)[1].data
