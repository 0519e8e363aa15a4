"""Read a span of a file as records of several lines: ended by a delimiter, or begun by a line that matches."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, count, pairwise, takewhile

import numpy as np

from aiomr.columns import arrays
from aiomr.columns.arrays import Vector
from aiomr.errors import InputError
from aiomr.formats.base import Span
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.reader import LineBlock, after_last_ending, count_endings, with_lf
from aiomr.sizes import format_size


@dataclass
class RecordBlock:
    """Some consecutive records that have not been decoded. The other fields are as in a Chunk."""

    records: list[bytes]
    end: int
    place: Callable[[int], str]
    positions: Callable[[], Sequence[int]] | None


def _too_long(place: str, longest: int, option: str) -> InputError:
    return InputError(
        f"the record on {place} is longer than {format_size(longest)}. Check that {option} fits this file. "
        "If it really has such records, raise max_record_size="
    )


def _checked(block: RecordBlock, size: int, longest: int, option: str) -> RecordBlock:
    """Return a block of `size` bytes in all, unless one of its records is too long."""
    for index, record in enumerate(block.records if size > longest else ()):
        if len(record) > longest:
            raise _too_long(block.place(index), longest, option)
    return block


class _Boundary:
    """Finds the first delimiter in a stream that is certain to end a record, whatever came before the stream.

    Of three LFs, only the first two are the delimiter LF LF. So a match is certain only if no other match overlaps
    it from the left, and `context` bytes before it must be in sight to know that.
    """

    def __init__(self, delimiter: bytes) -> None:
        overlaps = [delimiter[:n] + delimiter for n in range(1, len(delimiter)) if delimiter.startswith(delimiter[n:])]
        self.pattern = re.compile(re.escape(delimiter) + b"".join(b"(?<!%s)" % re.escape(each) for each in overlaps))
        self.context = len(overlaps[-1]) - len(delimiter) if overlaps else 0
        self._reach, self._seen = self.context + len(delimiter) - 1, b""
        self._has_begun = False

    def find(self, data: bytes) -> int | None:
        """Take the next bytes of the stream. Returns the offset in them after the delimiter, if it ends there."""
        # At a cut inside a CRLF, one span gets the CR with the LF and the other does not. Both must search alike.
        skipped = not self._has_begun and data.startswith(b"\r\n")
        self._has_begun |= bool(data)
        seen = self._seen + data[skipped:]
        if match := self.pattern.search(seen, self.context):
            return match.end() - len(self._seen) + skipped
        self._seen = seen[max(len(seen) - self._reach, 0) :]
        return None

    @property
    def is_under_way(self) -> bool:
        """Whether it has seen enough to agree from now on with a search that began earlier."""
        return self._has_begun and len(self._seen) == self._reach


class DelimitedReader:
    """Reads the records that `bytes.split` would give for the whole file, without an empty last one.

    A span runs from the first certain delimiter after its start to the first after its end. Neighbours find the same
    one between them, so spans that tile a file give every record once, and none has to look back.

    Unless `is_exact`, line endings become LF first, and the one that ends the file is no part of the last record.
    `option` names the delimiter in errors.
    """

    def __init__(
        self, source: StreamFormat, span: Span, delimiter: bytes, *, is_exact: bool, option: str = "delimiter="
    ) -> None:
        self._source, self._span, self._delimiter = source, span, delimiter
        self._is_exact, self._option = is_exact, option
        self._has_positions = source.has_offsets(span) and not is_exact
        self._lines = 0  # the number of line endings between the span's start and the next record
        self.offset = span.start  # of the next record, while no line ending has changed its length
        self.starts: Callable[[], Vector]  # gives such an offset for each record of the latest block

    def blocks(self) -> Iterator[RecordBlock]:
        delimiter, longest, held = self._delimiter, self._source.max_record_size, bytearray()
        for data, end in self._own_bytes():
            searched = max(len(held) - len(delimiter), 0)
            held += data
            if held.find(delimiter, searched) >= 0:
                whole = bytes(held)
                *records, rest = whole.split(delimiter)
                held = bytearray(rest)
                yield self._block(records, whole[: len(whole) - len(rest)], end)
            if len(held) > longest + len(delimiter) + len(BOM_UTF8):
                raise _too_long(self._place(self._lines), longest, self._option)
        last = bytes(held if self._is_exact else held.removesuffix(b"\n"))
        if last and (self.offset or last != BOM_UTF8 or not self._span.opens_file):
            yield self._block([last], last, self._span.end)

    def _own_bytes(self) -> Iterator[tuple[bytes, int]]:
        """Yield the bytes of the span's records, a piece at a time, each with the `end` for a chunk."""
        span, closing = self._span, _Boundary(self._delimiter)
        opening = _Boundary(self._delimiter) if span.start else None
        for piece in self._source.pieces(span):
            data = piece.data if self._is_exact else with_lf(piece.data)
            self._has_positions &= len(data) == len(piece.data)
            is_past = piece.position >= span.end
            start, stop = 0, closing.find(data) if is_past else None
            if opening:
                found = opening.find(data)
                if found is None and is_past and closing.is_under_way:
                    return
                start, opening = (len(data), opening) if found is None else (found, None)
                self._pass(data[:start])
            yield data[start:stop], min(piece.end, span.end)
            if stop is not None:
                return

    def _pass(self, data: bytes) -> None:
        self._lines += count_endings(data)
        self.offset += len(data)

    def _block(self, records: list[bytes], data: bytes, end: int) -> RecordBlock:
        """Make a block of the records that were cut from `data`."""
        lines, offset, width = self._lines, self.offset, len(self._delimiter)
        mark = len(BOM_UTF8) if not offset and self._span.opens_file and records[0].startswith(BOM_UTF8) else 0
        records[0] = records[0][mark:]
        self._pass(data)

        def starts() -> Vector:
            lengths = np.fromiter(map(len, records), np.int64, len(records)) + width
            lengths[0] += mark
            return arrays.offsets_of(lengths[:-1])

        def place(index: int) -> str:
            return self._place(lines + count_endings(data[: starts()[index]]))

        def positions() -> list[int]:
            # A span can start only at a certain delimiter, so a record after any other shares the position before it.
            boundary, found = _Boundary(self._delimiter), [self._span.start]
            for start in (starts()[1:] - width).tolist():
                is_certain = start >= boundary.context and boundary.pattern.match(data, start)
                found.append(offset + start - boundary.context if is_certain else found[-1])
            return found

        self.starts = lambda: offset + starts()
        block = RecordBlock(records, end, place, positions if self._has_positions else None)
        return _checked(block, len(data), self._source.max_record_size, self._option)

    def _place(self, lines: int) -> str:
        return f"line {self._lines_before + lines + 1}"

    @cached_property
    def _lines_before(self) -> int:
        """The number of line endings before the span. All those bytes must be read, so it waits for an error."""
        start = self._span.start
        pieces = self._source.pieces(replace(self._span, start=0, end=start)) if start else ()
        own = sum(count_endings(piece.data) for piece in takewhile(lambda piece: piece.position < start, pieces))
        return own + (self._span.extract.lines if self._span.extract else 0)


def after_last_delimiter(delimiter: bytes, data: bytes, _opens_file: bool) -> int:
    """Return the offset after the last record that ends in `data`, which starts with a record."""
    text = data if b"\r" in delimiter else with_lf(data)
    cut = len(text) - len(text.split(delimiter)[-1])  # a search from the right could find an overlapping match
    if len(text) == len(data):
        return cut
    codes = np.frombuffer(data, np.uint8)
    crlfs = np.flatnonzero((codes[:-1] == 13) & (codes[1:] == 10))
    return cut + int(np.count_nonzero(crlfs - np.arange(len(crlfs)) < cut))


def before_last_start(source: StreamFormat, pattern: re.Pattern[str], data: bytes, _opens_file: bool) -> int:
    """Return the offset of the last whole line in `data` that matches `pattern`, or 0."""
    cut = after_last_ending(data)
    for line in reversed(data[:cut].splitlines(keepends=True)):
        cut -= len(line)
        if pattern.match(source.decode_loosely(line.rstrip(b"\r\n"))):
            break
    return cut


class StartedReader:
    """Reads records that each begin with a line that matches `pattern`, and have that line's position.

    The file's first line begins a record whether it matches or not, so that no line is lost.
    """

    _OPTION = "record_start="

    def __init__(self, source: StreamFormat, span: Span, pattern: re.Pattern[str]) -> None:
        self._source, self._span, self._pattern = source, span, pattern
        self._held: list[bytes] = []  # the lines of a record that may go on
        self._held_size = 0
        self._first: tuple[LineBlock, int] | None = None  # where that record begins

    def blocks(self) -> Iterator[RecordBlock]:
        span = self._span
        for block in self._source.lines(span).blocks():
            lines, starts = self._starts(block)
            if not (span.start or block.index or lines[:1] == [0]):
                lines, starts = [0, *lines], [0, *starts]
            self._hold(block.data[: starts[0]] if starts else block.data)
            if not starts:
                continue
            data, firsts = block.data, [(block, line) for line in lines[:-1]]
            records = [data[start : stop - 1] for start, stop in pairwise(starts)]
            if finished := self._first:
                records, firsts = [b"".join(self._held)[:-1], *records], [finished, *firsts]
            size = self._held_size + len(data)
            self._held, self._held_size, self._first = [], 0, (block, lines[-1])
            if records:
                yield self._block(records, firsts, size, block.end)
            self._hold(data[starts[-1] :])
        if self._first:
            self._read_on()
            yield self._block([b"".join(self._held)[:-1]], [self._first], 0, span.end)

    def _read_on(self) -> None:
        """Read beyond the span to finish the record that began in it."""
        rest = replace(self._span, start=self._span.end, end=self._span.size)
        for block in self._source.lines(rest).blocks() if rest.start < rest.end else ():
            _, starts = self._starts(block)
            self._hold(block.data[: starts[0]] if starts else block.data)
            if starts:
                return

    def _starts(self, block: LineBlock) -> tuple[list[int], list[int]]:
        """Return the index of each line that matches, and its offset in the block's data."""
        lines = self._source.decode_loosely(block.data).split("\n")
        lines.pop()
        matching = list(compress(count(), map(self._pattern.match, lines)))
        offsets = np.append(0, np.flatnonzero(np.frombuffer(block.data, np.uint8) == 10) + 1)
        return matching, offsets[matching].tolist()

    def _hold(self, data: bytes) -> None:
        """Add lines to the open record. If there is none, they belong to a record of an earlier span."""
        if self._first:
            self._held.append(data)
            self._held_size += len(data)
            if self._held_size > (longest := self._source.max_record_size) + 1:
                raise _too_long(LineBlock.place(*self._first), longest, self._OPTION)

    def _block(self, records: list[bytes], firsts: list[tuple[LineBlock, int]], size: int, end: int) -> RecordBlock:
        positions = partial(_positions, firsts) if self._source.has_offsets(self._span) else None
        block = RecordBlock(records, end, lambda index: LineBlock.place(*firsts[index]), positions)
        return _checked(block, size, self._source.max_record_size, self._OPTION)


def _positions(lines: list[tuple[LineBlock, int]]) -> list[int]:
    """Return the positions of some lines, of which only the first may be of another block than the last."""
    (first, line), rest = lines[0], lines[-1][0].positions()
    return [first.positions()[line], *(rest[line] for _, line in lines[1:])]
