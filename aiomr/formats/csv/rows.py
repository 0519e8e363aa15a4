"""Cut a span of a CSV file into pieces of whole rows. A row's position is that of its first line."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from aiomr.errors import InputError
from aiomr.formats.base import Span
from aiomr.formats.csv import escapes
from aiomr.formats.csv.quoting import Quoting, starts_inside
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.reader import LineBlock, after_last_ending
from aiomr.sizes import format_size

NO_QUOTING = f"{escapes.ADVICE}. If quotes are just text in this file, pass quoting=False"
_WINDOW_BYTES = 1 << 20


def whole_lines(block: LineBlock) -> bytes:
    """Return a block's lines with their own endings. A byte-order mark is dropped, and a missing last ending added."""
    raw = block.raw.removeprefix(BOM_UTF8) if block.opens_file else block.raw
    return raw if raw.endswith((b"\n", b"\r")) else raw + b"\n"


def after_last_row(delimiter: bytes | None, escape: str, data: bytes, opens_file: bool) -> int:
    """Return the offset after the last row that ends in `data`, which starts with a row."""
    start, cut, inside = len(BOM_UTF8) * (opens_file and data.startswith(BOM_UTF8)), 0, False
    # Quoting takes several times the memory of its input, and a quote that is left open can make `data` very long.
    for end in _line_ends_near(data, _WINDOW_BYTES):
        quoting = Quoting(data[start:end], delimiter, inside, escape)
        if not (inside := quoting.ends_inside):
            cut = end
        elif len(ends := quoting.row_ends()):
            cut = start + int(ends[-1])
        start = end
    return cut


def _line_ends_near(data: bytes, step: int) -> Iterator[int]:
    """Yield offsets after line endings, about `step` bytes apart. The last is that of the last line ending."""
    for at in range(0, len(data), step):
        end = after_last_ending(data[at : at + step])
        if end and data[at + end - 1 : at + end + 1] != b"\r\n":
            yield at + end


class Row(NamedTuple):
    data: bytes
    line: int  # the index of its first line in the Lines that it came from
    has_stray_quote: bool


@dataclass
class Lines:
    """Some whole lines of a CSV file. The first `skipped` lines of `block` come before them."""

    data: bytes
    delimiter: bytes | None  # None if quotes are just text
    escape: str
    inside: bool  # whether they begin within quotes
    block: LineBlock
    end: int  # as in a Chunk
    skipped: int = 0

    @cached_property
    def quoting(self) -> Quoting:
        return Quoting(self.data, self.delimiter, self.inside, self.escape)

    def place(self, line: int = 0) -> str:
        return self.block.place(self.skipped + line)

    def before(self, offset: int) -> Lines:
        return self if offset == len(self.data) else replace(self, data=self.data[:offset])

    def after(self, row_end: int) -> Lines:
        passed = int(self.quoting.line_ends().searchsorted(row_end, "right"))
        return replace(self, data=self.data[row_end:], inside=False, skipped=self.skipped + passed)

    def first_row_end(self) -> int | None:
        return next(iter(self.quoting.row_ends()[:1].tolist()), None)

    def rows(self, empty: re.Pattern[bytes]) -> list[Row]:
        """Cut the lines into rows, and leave out those that match `empty`."""
        ends = self.quoting.row_ends()
        bounds, strays = [0, *ends.tolist()], set(ends.searchsorted(self.quoting.strays, "right").tolist())
        lines = self.quoting.line_ends().searchsorted(bounds, "right").tolist()
        return [
            Row(self.data[start:stop], lines[index], index in strays)
            for index, (start, stop) in enumerate(pairwise(bounds))
            if not empty.fullmatch(self.data, start, stop)
        ]

    def positions(self, rows: list[Row]) -> list[int]:
        """Return the position of each row. The file must be plain."""
        start = self.block.offsets()[self.skipped]
        if not start and self.block.opens_file and self.block.raw.startswith(BOM_UTF8):
            start = len(BOM_UTF8)
        ends = self.quoting.line_ends().tolist()
        return [start + ends[row.line - 1] - 1 if row.line else self.block.positions()[self.skipped] for row in rows]


class RowFinder:
    """Iterates over the rows that begin in a span, as Lines that each end with a whole row.

    The first `header_lines` of the file are skipped. Their positions all lie before `header_end`.
    """

    def __init__(
        self, source: StreamFormat, span: Span, delimiter: bytes | None, escape: str, header_lines: int, header_end: int
    ) -> None:
        self._source, self._span, self._delimiter, self._escape = source, span, delimiter, escape
        self._header_lines, self._header_end = header_lines, header_end
        self._held: list[Lines] = []  # the start of a row that has not ended

    def __iter__(self) -> Iterator[Lines]:
        for lines in self._own_lines():
            if not lines.quoting.ends_inside:
                yield self._with_held(lines)
            elif len(ends := lines.quoting.row_ends()):
                yield self._with_held(lines.before(int(ends[-1])))
                self._hold(lines.after(int(ends[-1])))
            else:
                self._hold(lines)
        if self._held and (last := self._last_row()):
            yield last

    def _own_lines(self) -> Iterator[Lines]:
        """Yield the span's lines, without the header or the end of a row that began in an earlier span."""
        span, reader = self._span, self._source.lines(self._span)
        # Only a span that starts near the header pays for counting the lines before it.
        is_near = span.extract.lines < self._header_lines if span.extract else span.start < self._header_end
        above = self._header_lines - reader.before[0] if is_near else 0
        in_earlier_row = inside = self._starts_inside()
        for block in reader.blocks():
            lines = Lines(whole_lines(block), self._delimiter, self._escape, inside, block, block.end)
            inside = lines.quoting.ends_inside
            if block.index < above:
                ends, in_earlier_row = lines.quoting.line_ends(), False
                lines = lines.after(int(ends[min(above - block.index, len(ends)) - 1]))
            elif in_earlier_row:
                if (end := lines.first_row_end()) is None:
                    continue
                lines, in_earlier_row = lines.after(end), False
            if lines.data:
                yield lines

    def _starts_inside(self) -> bool:
        def between(start: int, end: int) -> Iterator[bytes]:
            with self._span.file.expecting(range(start, end)):
                yield from map(whole_lines, self._blocks(start, end))

        longest = self._source.max_record_size
        return self._delimiter is not None and starts_inside(
            self._span.start, between, self._delimiter, longest, self._escape
        )

    def _blocks(self, start: int, end: int) -> Iterator[LineBlock]:
        return self._source.lines(replace(self._span, start=start, end=end)).blocks()

    def _last_row(self) -> Lines | None:
        """Read beyond the span to finish the row that began in it. Returns None if it was still being written."""
        for block in self._blocks(self._span.end, self._span.size):
            lines = Lines(whole_lines(block), self._delimiter, self._escape, True, block, self._span.end)
            if end := lines.first_row_end():
                return self._with_held(lines.before(end))
            self._hold(lines)
        if self._span.log and self._span.log.has_grown():
            return None
        raise InputError(f"a quote in the row on {self._held[0].place()} is never closed. {NO_QUOTING}")

    def _hold(self, lines: Lines) -> None:
        self._held.append(lines)
        if sum(len(each.data) for each in self._held) > self._source.max_record_size:
            raise self._too_long(self._held[0].place())

    def _with_held(self, lines: Lines) -> Lines:
        """Put the held start of a row in front of the lines that finish it, and check the length of each row."""
        held, self._held = self._held, []
        if held:
            lines = replace(held[0], data=b"".join(each.data for each in (*held, lines)), end=lines.end)
        if len(lines.data) > (longest := self._source.max_record_size):
            ends = np.append(0, lines.quoting.row_ends())
            if len(starts := ends[:-1][np.diff(ends) > longest + len(b"\r\n")]):
                raise self._too_long(lines.after(int(starts[0])).place())
        return lines

    def _too_long(self, place: str) -> InputError:
        return InputError(
            f"the row on {place} is longer than {format_size(self._source.max_record_size)}. Is a quote left open? "
            f"{NO_QUOTING}. If it really has such rows, raise max_record_size="
        )
