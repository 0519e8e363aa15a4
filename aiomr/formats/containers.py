"""Reads the framing that Avro files and SequenceFiles have in common.

Both put a length before each piece of data, and a damaged file may give any length. Both also repeat a sync marker,
a random string from the file's header, so that a reader can find a place to start in the middle of the file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, TypeVar

from aiomr.codecs import Damaged, TooLarge
from aiomr.errors import InputError
from aiomr.sizes import format_size

_SCAN_BYTES = 1 << 17

T = TypeVar("T")


class Container:
    """An open file of `size` bytes, in which no record or block may be larger than `limit`."""

    def __init__(self, file: BinaryIO, size: int, limit: int) -> None:
        self.file, self.size, self.limit = file, size, limit

    def damaged(self, problem: str, at: int | None = None) -> InputError:
        return InputError(
            f"the file is cut short or damaged at byte {self.file.tell() if at is None else at}: {problem}"
        )

    def too_large(self, at: int | None = None) -> InputError:
        return InputError(
            f"a record or block at byte {self.file.tell() if at is None else at} is larger than "
            f"{format_size(self.limit)}. If that is expected, raise max_record_size="
        )

    def check(self, length: int) -> int:
        """Refuse a length that passes the end of the file or the limit, before any memory is allocated for it."""
        if not 0 <= length <= self.size - self.file.tell():
            raise self.damaged(f"{length:,} more bytes are called for, and {self.size - self.file.tell():,} are left")
        if length > self.limit:
            raise self.too_large()
        return length

    def take(self, length: int) -> bytes:
        return self.file.read(self.check(length))

    def unpack(self, decompress: Callable[[bytes, int], bytes], stored: bytes) -> bytes:
        try:
            return decompress(stored, self.limit)
        except TooLarge:
            raise self.too_large() from None
        except Damaged as error:
            raise self.damaged(f"the data before it does not unpack ({error})") from None

    def expect(self, marker: bytes) -> None:
        at = self.file.tell()
        if self.file.read(len(marker)) != marker:
            raise self.damaged("a sync marker is missing", at)

    def seek_marker(self, marker: bytes, start: int, end: int) -> bool:
        """Seek to the first marker that begins in `range(start, end)`, and return whether there is one."""
        for at in range(start, end, _SCAN_BYTES):
            self.file.seek(at)
            if (found := self.file.read(min(_SCAN_BYTES, end - at) + len(marker) - 1).find(marker)) >= 0:
                self.file.seek(at + found)
                return True
        return False


def grouped(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Yield lists of items whose sizes add up to at least `size`, except for the last. No item is read ahead."""
    held, total = [], 0
    for item in items:
        held.append(item)
        if (total := total + size_of(item)) >= size:
            yield held
            held, total = [], 0
    if held:
        yield held
