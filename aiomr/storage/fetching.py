"""Read a file in a store with few requests, few bytes to spare, and little waiting.

A task says which *window* of a file it expects to read. Requests grow while reading goes straight on, and stop just
past the window's end. The next block is fetched while the last is in use, and so are the small files that come next.
A task holds four blocks at most, and `AHEAD_BYTES` of small files.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, NamedTuple

from aiomr.storage.stores import StoreError

BLOCK = 4 << 20
SMALL = 1 << 20  # a window of this size is fetched whole, before its turn
AHEAD_BYTES = 8 << 20
AHEAD_FILES = 64

_FIRST = 1 << 16  # bytes, for a read outside the window, as of a header
_SLACK = 1 << 14  # beyond the window, for the end of its last record
_GROWTH = 4


class _Block(NamedTuple):
    start: int
    end: int
    data: Future[bytes]


class Blocks:
    """The bytes of one file, of which those fetched last are kept. `fetch` takes a start and an end."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, threads: Executor | None = None) -> None:
        self._fetch, self.size, self._threads = fetch, size, threads
        self._held: list[_Block] = []  # the most recently used is last
        self.window = range(0)
        self.failure: StoreError | None = None  # kept, since a format may catch it and go on

    def fetch_window(self) -> None:
        """Start to fetch the whole window."""
        self._fetch_later(self.window.start, self.window.stop + _SLACK)

    def release(self) -> None:
        """Drop the bytes now. Chunks and readers refer to each other, so this object may wait for the collector."""
        self._held, self.window = [], range(0)

    def at(self, position: int, wanted: int, *, is_exact: bool) -> memoryview:
        """Return some bytes from `position` on. Unless the read `is_exact`, more than is `wanted` may be fetched."""
        try:
            block = next((each for each in self._held if each.start <= position < each.end), None)
            if block is None:
                end = min(max(0 if is_exact else self._end_from(position), position + min(wanted, BLOCK)), self.size)
                block = _Block(position, end, Future())
                block.data.set_result(self._fetch(position, end))
            self._held = [*[each for each in self._held if each is not block][-2:], block]
            # The start of a file may be read only for its header, so the second block is the first to be followed.
            is_followed = block.start > 0 and block.start in self.window and block.end in self.window and not is_exact
            if is_followed and not any(each.start <= block.end < each.end for each in self._held):
                self._fetch_later(block.end, self._end_from(block.end))
            return memoryview(block.data.result())[position - block.start :]
        except StoreError as error:
            self.failure = error
            raise

    def _end_from(self, start: int) -> int:
        grown = _GROWTH * next((each.end - each.start for each in self._held if each.end == start), 0)
        if start in self.window:
            end = start + min(max(grown, SMALL), BLOCK)
            return end if end < self.window.stop else self.window.stop + _SLACK
        # Just past the window, a reader wants only the rest of a record.
        beyond = start - self.window.stop if self.window and start >= self.window.stop else BLOCK
        return start + max(min(grown, beyond, BLOCK), _FIRST)

    def _fetch_later(self, start: int, end: int) -> None:
        if self._threads and start < (end := min(end, self.size)):
            with suppress(RuntimeError):  # the task has ended, and this read is for the number of a line
                self._held.append(_Block(start, end, self._threads.submit(self._fetch, start, end)))


class Download(io.RawIOBase):
    """A stream of `Blocks`. It gives fewer bytes than are asked for only at the end of the file."""

    def __init__(self, name: str, blocks: Blocks, *, is_exact: bool) -> None:
        self.name, self._blocks, self._is_exact, self._position = name, blocks, is_exact, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._blocks.size)[whence]) < 0:
            raise OSError(f"{self.name} has no position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        filled, wanted = 0, min(len(buffer), self._blocks.size - self._position)
        while (left := wanted - filled) > 0:
            data = self._blocks.at(self._position + filled, left, is_exact=self._is_exact)[:left]
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        self._position += filled
        return filled

    def readall(self) -> bytes:
        return self.read(max(self._blocks.size - self._position, 0)) or b""
