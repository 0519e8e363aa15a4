"""The bzip2 codec, which can start reading a file at any offset.

    file   = stream+
    stream = "BZh" digit block* END:48 crc:32 padding       sizes are in bits, and only a stream starts on a byte
    block  = BLOCK:48 crc:32 data

BLOCK and END are fixed bit patterns, called markers here. Blocks do not depend on each other, so the reader finds two
markers, wraps the bits between them as a stream, and unpacks that. A block's position is the byte in which its marker
begins.

Compressed data may contain a marker's bits by chance. A block that does not unpack is therefore extended to the next
marker and tried again. If the very first marker found starts no valid block, the reader starts again further back.
"""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from aiomr.codecs.base import CUT_SHORT, Block, Damaged
from aiomr.codecs.members import Members
from aiomr.storage.files import File

_BLOCK, _END = 0x314159265359, 0x177245385090
_MARKER_BITS, _CRC_BITS = 48, 32
_STREAM_START = re.compile(b"BZh[1-9](?:%s|%s)" % (re.escape(_BLOCK.to_bytes(6)), re.escape(_END.to_bytes(6))))
_LARGEST_BLOCK = 3 << 20  # 900,000 symbols of 20 bits, and the tables
_MOST_FALSE_MARKERS = 16  # in one block
_SCAN_BYTES = 1 << 18


class Bzip2(Members):
    name, suffix, other_suffixes = "bzip2", ".bz2", (".bzip2",)
    levels = range(1, 10)
    level: int = 9

    def compressor(self) -> Any:
        import bz2

        return bz2.BZ2Compressor(self.level)

    def decompressor(self) -> Any:
        import bz2

        return bz2.BZ2Decompressor()

    def splittable(self, path: File) -> bool:
        return True

    def blocks(self, path: File, start: int) -> Iterator[Block]:
        with path.open() as file:
            bits, origin = _Bits(file), start
            while True:
                try:
                    yield from (block for block in _blocks(bits, origin) if block.position >= start)
                    return
                except _FalseStart:
                    origin = max(origin - _LARGEST_BLOCK, 0)


class _FalseStart(Exception):
    """The first marker found starts a damaged block, or is a chance match. Reading the block before it tells which."""


def _blocks(bits: _Bits, origin: int) -> Iterator[Block]:
    """Yield the blocks from the first marker at or after the byte `origin`, to the end of the file."""
    at = bits.stream_at(0) if origin == 0 else bits.marker_from(origin * 8)
    is_first = origin > 0
    combined = None if is_first else 0  # the stream's CRC so far, if its start was seen
    while at is not None:
        try:
            crc = bits.read(at + _MARKER_BITS, _CRC_BITS)
            if bits.read(at, _MARKER_BITS) == _END:
                if combined not in (None, crc):
                    raise Damaged(f"the stream that ends at byte {at // 8} fails its checksum")
                at, combined = bits.stream_at(-(-(at + _MARKER_BITS + _CRC_BITS) // 8)), 0
            else:
                data, end = _unpack(bits, at, crc)
                yield Block(data, at // 8, end // 8)
                at = end
                combined = None if combined is None else (combined << 1 & 0xFFFFFFFF | combined >> 31) ^ crc
        except Damaged:
            if is_first:
                raise _FalseStart from None
            raise
        is_first = False


def _unpack(bits: _Bits, start: int, crc: int) -> tuple[bytes, int]:
    """Unpack the block whose marker is at the bit `start`. Return its contents, and the bit at which it ends."""
    end = start
    for attempt in range(_MOST_FALSE_MARKERS):
        following = bits.marker_from(end + 1, before=start + _LARGEST_BLOCK * 8)
        if following is None:
            if attempt == 0 and start // 8 + _LARGEST_BLOCK > bits.size:
                raise Damaged(CUT_SHORT)
            break
        end = following
        length = end - start + _MARKER_BITS + _CRC_BITS
        stream = bits.read(start, end - start) << _MARKER_BITS + _CRC_BITS | _END << _CRC_BITS | crc
        if (data := _decoded(b"BZh9" + (stream << -length % 8).to_bytes(-(-length // 8)))) is not None:
            return data, end
    raise Damaged(f"the block at byte {start // 8} does not unpack")


def _decoded(stream: bytes) -> bytes | None:
    """Return the contents of a stream of one block, or None if it is not valid.

    indexed_bzip2 is four times as fast as the standard library, but refuses some valid blocks, such as the
    "randomised" ones that Hadoop writes for repetitive data. So the standard library tries any block that it refuses.
    """
    import bz2

    import indexed_bzip2

    refusals = ValueError, RuntimeError, OSError, EOFError, IndexError
    with suppress(*refusals), indexed_bzip2.IndexedBzip2File(io.BytesIO(stream), parallelization=1) as block:
        return bytes(block.read())
    with suppress(*refusals):
        return bz2.decompress(stream)
    return None


class _Bits:
    """Reads a file, and finds its markers, by offsets in bits."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        self._scanned: tuple[int, list[int]] = (-1, [])  # the number of the latest window, and its markers

    def _bytes(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def read(self, start: int, count: int) -> int:
        first, last = start // 8, -(-(start + count) // 8)
        if last > self.size:
            raise Damaged(CUT_SHORT)
        return int.from_bytes(self._bytes(first, last - first)) >> -(start + count) % 8 & (1 << count) - 1

    def stream_at(self, offset: int) -> int | None:
        """Check that a stream begins at this byte, and return the bit of its first marker. Return None at the end."""
        head = self._bytes(offset, 10)
        if head and not _STREAM_START.fullmatch(head):
            raise Damaged(CUT_SHORT if len(head) < 10 else f"there is no bzip2 header at byte {offset}")
        return (offset + 4) * 8 if head else None

    def marker_from(self, start: int, before: int | None = None) -> int | None:
        """Return the first marker at or after the bit `start`. The search ends with the window that holds `before`."""
        stop = self.size if before is None else min(self.size, before // 8)
        for window in range(start // 8 // _SCAN_BYTES, -(-stop // _SCAN_BYTES)):
            if self._scanned[0] != window:
                offset = window * _SCAN_BYTES
                self._scanned = window, [offset * 8 + at for at in _markers(self._bytes(offset, _SCAN_BYTES + 6))]
            for marker in self._scanned[1]:
                if marker >= start:
                    return marker
        return None


def _markers(data: bytes) -> list[int]:
    """Return the bits at which markers begin.

    Every marker covers a whole aligned 16-bit word. NumPy finds the few words that could be part of one, and only
    those places are compared in full.
    """
    is_candidate, candidates = _words_of_markers()
    words = np.frombuffer(data, "<u2", len(data) // 2)
    found = []
    for index in np.flatnonzero(is_candidate.take(words)).tolist():
        for marker, lead in candidates[int(words[index])]:
            if 0 <= (at := index * 16 - lead) <= len(data) * 8 - _MARKER_BITS:
                seven_bytes = int.from_bytes(data[at // 8 : at // 8 + 7].ljust(7))
                if seven_bytes >> 8 - at % 8 & (1 << _MARKER_BITS) - 1 == marker:
                    found.append(at)
    return sorted(found)


@cache
def _words_of_markers() -> tuple[Any, dict[int, list[tuple[int, int]]]]:
    """Return two tables of the 16-bit words that can be the first whole word in a marker.

    One is a mask over all words. The other gives each such word's markers, and how many of their bits come before it.
    """
    candidates = defaultdict(list)
    for marker in (_BLOCK, _END):
        for lead in range(16):
            word = (marker >> 32 - lead & 0xFFFF).to_bytes(2)
            candidates[int.from_bytes(word, "little")].append((marker, lead))
    is_candidate = np.zeros(1 << 16, bool)
    is_candidate[list(candidates)] = True
    return is_candidate, candidates
