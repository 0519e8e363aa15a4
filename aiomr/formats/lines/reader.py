"""Read a span of a file as blocks of whole lines. LF, CRLF and a lone CR each end a line.

A line's position is that of the last byte of the line ending before it, or 0 for the first line. In a compressed
file, a byte's position is that of its block. So a span skips up to its first line ending and reads on past its end
to the next one, and spans that tile a file give every line once.
"""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from aiomr.errors import InputError
from aiomr.formats.base import BadRecord, Chunk, Span
from aiomr.formats.lines.pieces import Piece
from aiomr.halving import in_halves
from aiomr.sizes import format_size

_ENDING = re.compile(rb"\r\n?|\n")


@dataclass
class LineChunk(Chunk):
    """A chunk that can also say where each of its lines starts in the decompressed file."""

    offsets: Callable[[], list[int]] = field(kw_only=True)


class LineReader:
    """Reads the lines of one span, none of which may be over `longest` bytes.

    `pieces` reads a span's bytes. `is_plain` says that those are the file's own, neither decompressed nor transcoded.
    """

    def __init__(self, span: Span, longest: int, pieces: Callable[[Span], Iterator[Piece]], is_plain: bool) -> None:
        self.span, self.is_plain = span, is_plain
        self._longest, self._pieces = longest, pieces

    @cached_property
    def before(self) -> tuple[int, int]:
        """The number of lines, and of bytes, in earlier spans. They must all be read, so ask for this rarely."""
        lines, size = self.span.extract.lines if self.span.extract else 0, 0
        if self.span.start:
            earlier = replace(self.span, start=0, end=self.span.start)
            for block in LineReader(earlier, self._longest, self._pieces, self.is_plain).blocks():
                lines, size = lines + block.count, block.offset + len(block.raw)
        return lines, size

    def chunks(self, parse: Callable[[bytes], Any]) -> Iterator[LineChunk]:
        """Yield the span's records as chunks.

        `parse` takes lines that each end in LF, and returns their records. If it raises ValueError, the lines to
        blame are found and rejected as bad records.
        """
        for block in self.blocks():
            yield from self._parsed(block, parse)

    def _parsed(self, block: LineBlock, parse: Callable[[bytes], Any]) -> Iterator[LineChunk]:
        def chunk(lines: range) -> LineChunk:
            part = block.part(lines)
            positions = block.positions if self.is_plain and part is block else None
            return LineChunk(parse(part.data), block.end, part.place, positions, offsets=part.offsets)

        def reject(line: int, error: Exception) -> None:
            self.span.reject(BadRecord(block.place(line), block.part(range(line, line + 1)).data[:-1], str(error)))

        return in_halves(range(block.count), chunk, reject, ValueError)

    def blocks(self) -> Iterator[LineBlock]:
        """Yield the span's lines, about a piece's worth at a time."""
        span, longest = self.span, self._longest
        held: list[bytes] = []  # the start of a line that has not ended yet
        held_size = lines = 0
        is_skipping, offset = span.start > 0, span.start if self.is_plain else 0

        def block_of(raw: bytes, end: int) -> LineBlock:
            block = LineBlock(raw, offset, min(end, span.end), lines, self)
            if len(raw) > longest and (too_long := np.flatnonzero(block.lengths() > longest)).size:
                raise self._too_long(lines + int(too_long[0]))
            return block

        for data, position, end in self._pieces(span):
            is_past = position >= span.end
            if is_skipping:
                if is_past:
                    return
                skipped = _after_first_ending(data) or len(data)
                is_skipping = not data.endswith((b"\n", b"\r"), 0, skipped)
                offset += skipped if self.is_plain else 0
                data = data[skipped:]
            if cut := _after_first_ending(data) if is_past else after_last_ending(data):
                raw = b"".join([*held, memoryview(data)[:cut]])
                held, held_size = [], 0
                yield (block := block_of(raw, end))
                if is_past:
                    return
                lines, offset = lines + block.count, offset + len(raw)
            held.append(data[cut:])
            if (held_size := held_size + len(data) - cut) > longest + len(BOM_UTF8):
                raise self._too_long(lines)
        raw, held = b"".join(held), []
        if raw and (raw != BOM_UTF8 or offset or span.start or not span.opens_file):
            yield block_of(raw, span.end)

    def _too_long(self, index: int) -> InputError:
        return InputError(
            f"line {self.before[0] + index + 1} is longer than {format_size(self._longest)}. "
            "If the file really has such lines, raise max_record_size="
        )


@dataclass
class LineBlock:
    """Some consecutive whole lines of a span."""

    raw: bytes  # the lines as they stand in the file
    offset: int  # where `raw` starts: in a plain file from the file's start, in any other from the span's first line
    end: int  # as in a Chunk
    index: int  # the number of the span's lines that come before these
    reader: LineReader

    @cached_property
    def data(self) -> bytes:
        """The lines, each ending in LF."""
        data = with_lf(self.raw)
        data = data if data.endswith(b"\n") else data + b"\n"
        return data.removeprefix(BOM_UTF8) if self.opens_file else data

    @property
    def opens_file(self) -> bool:
        """Whether these are the file's first lines."""
        return not (self.offset or self.reader.span.start) and self.reader.span.opens_file

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == 10))

    def lengths(self) -> Any:
        return np.diff(np.flatnonzero(np.frombuffer(self.data, np.uint8) == 10), prepend=-1) - 1

    def place(self, index: int) -> str:
        return f"line {self.reader.before[0] + self.index + index + 1}"

    def offsets(self) -> list[int]:
        """Return the offset of each line in the decompressed file."""
        base = self.offset if self.reader.is_plain else self.offset + self.reader.before[1]
        return [base + start for start in self._bounds[:-1]]

    def positions(self) -> list[int]:
        """Return the position of each line. The file must be plain."""
        return [max(offset - 1, 0) for offset in self.offsets()]

    def part(self, lines: range) -> LineBlock:
        """Return a block of some of these lines."""
        if len(lines) == self.count:
            return self
        start, stop = self._bounds[lines.start], self._bounds[lines.stop]
        return replace(self, raw=self.raw[start:stop], offset=self.offset + start, index=self.index + lines.start)

    @cached_property
    def _bounds(self) -> list[int]:
        """The offset in `raw` at which each line starts, and then the size of `raw`."""
        starts = [0, *(ending.end() for ending in _ENDING.finditer(self.raw))]
        return [*starts[: self.count], len(self.raw)]


def with_lf(data: bytes) -> bytes:
    """Replace each CRLF and each lone CR with LF."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def count_endings(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    is_lf = codes == 10
    lone_crs = np.count_nonzero((codes == 13) & ~np.append(is_lf[1:], False)) if b"\r" in data else 0
    return int(np.count_nonzero(is_lf) + lone_crs)


def _after_first_ending(data: bytes) -> int:
    """Return the offset after the first line ending, or 0. A regular expression is twenty times as slow."""
    lf = data.find(b"\n")
    cr = data.find(b"\r", 0, len(data) if lf < 0 else lf)
    return (lf if cr < 0 or cr + 1 == lf else cr) + 1


def after_last_ending(data: bytes) -> int:
    lf = data.rfind(b"\n")
    return max(lf, data.rfind(b"\r", lf + 1)) + 1
