"""Read a span of a file as blocks of whole lines. LF, CRLF and a lone CR each end a line.

A line's position is that of the last byte of the line ending before it, or 0 for the first line. So a span skips
up to its first line ending and reads on past its end to the next one, and spans that tile a file give every line once.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from aiomr.errors import InputError
from aiomr.formats.base import BadRecord, Chunk, Span
from aiomr.sizes import format_size

_ENDING = re.compile(rb"\r\n?|\n")
_READ_BYTES = {"records": 1 << 18, "batch": 1 << 20, "lines": 1 << 20}
_TAIL_BYTES = 1 << 12


@dataclass
class LineBlock:
    raw: bytes  # whole lines, as they stand in the file
    offset: int | None  # of `raw` in the file, if known
    end: int
    lines_before: Callable[[], int]  # in the file

    @cached_property
    def data(self) -> bytes:
        """The lines, each ending in LF."""
        data = self.raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in self.raw else self.raw
        data = data if data.endswith(b"\n") else data + b"\n"
        return data.removeprefix(codecs.BOM_UTF8) if self.offset == 0 else data

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == 10))

    def place(self, index: int) -> str:
        return f"line {self.lines_before() + index + 1}"

    def positions(self) -> list[int]:
        assert self.offset is not None
        endings = [self.offset + ending.end() - 1 for ending in _ENDING.finditer(self.raw)]
        return [max(self.offset - 1, 0), *endings][: self.count]

    def halves(self) -> tuple[LineBlock, LineBlock]:
        data = self.data
        cut = data.rfind(b"\n", 0, len(data) // 2) + 1 or data.index(b"\n") + 1
        first = LineBlock(data[:cut], None, self.end, self.lines_before)
        count, before = first.count, self.lines_before
        return first, LineBlock(data[cut:], None, self.end, lambda: before() + count)


def parse_lines(span: Span, longest: int, parse: Callable[[bytes], Any]) -> Iterator[Chunk]:
    """Chunks made by `parse`, which takes LF-ended lines, gives one record for each, and raises ValueError."""

    def chunks(block: LineBlock) -> Iterator[Chunk]:
        try:
            data = parse(block.data)
        except ValueError as error:
            if block.count == 1:
                span.reject(BadRecord(block.place(0), block.data[:-1], str(error)))
                return
        else:
            yield Chunk(data, block.end, block.place, None if block.offset is None else block.positions)
            return
        for half in block.halves():
            yield from chunks(half)

    for block in line_blocks(span, longest):
        yield from chunks(block)


def line_blocks(span: Span, longest: int) -> Iterator[LineBlock]:
    @cache
    def before_span() -> int:
        return sum(block.count for block in line_blocks(replace(span, start=0, end=span.start), longest))

    def lines_before(within_span: int) -> int:
        return before_span() + within_span

    def next_line() -> int:
        return lines_before(given) + 1

    given = 0
    for raw, offset, end in _whole_lines(span, longest, next_line):
        if offset == 0 and raw == codecs.BOM_UTF8:
            continue
        block = LineBlock(raw, offset, end, partial(lines_before, given))
        yield block
        given += block.count


def _whole_lines(span: Span, longest: int, line_number: Callable[[], int]) -> Iterator[tuple[bytes, int, int]]:
    if span.start >= span.end:
        return
    held: list[bytes] = []  # the start of a line
    held_size, skipping, offset = 0, span.start > 0, span.start
    with open(span.path, "rb") as file:
        file.seek(position := span.start)
        while True:
            is_past = position >= span.end
            data = file.read(_TAIL_BYTES if is_past else min(_READ_BYTES[span.form], span.end - position))
            if not data:
                break
            position += len(data)
            if skipping and is_past:
                return
            if data.endswith(b"\r") and file.peek(1)[:1] == b"\n":
                # Held back, so that CRLF is one ending, whose position is that of the LF.
                head, tail = data[:-1], b"\r"
            else:
                head, tail = data, b""
            if skipping or is_past:
                ending = _ENDING.search(head)
                cut = ending.end() if ending else 0
            if skipping:
                if not cut:
                    continue
                skipping, offset, head = False, position - len(data) + cut, head[cut:]
            if not is_past:
                cut = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
            if cut:
                raw = b"".join([*held, memoryview(head)[:cut]])
                yield raw, offset, min(position, span.end)
                if is_past:
                    return
                held, held_size, offset = [], 0, offset + len(raw)
            held += [head[cut:], tail]
            held_size += len(head) - cut
            if held_size > longest:
                raise InputError(
                    f"line {line_number()} is longer than {format_size(longest)}. If the file really has such "
                    "lines, raise max_record_size="
                )
    if raw := b"".join(held):
        yield raw, offset, span.end
