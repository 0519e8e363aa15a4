"""The lzop file format, and the index that makes it splittable.

    file   = member+                                       integers are big-endian
    member = magic header check:u32 block* 0:u32
    header = version:u16 library:u16 needs:u16 method:u8 level:u8 flags:u32 mode:u32 time:u64 length:u8 name
    block  = raw_size:u32 size:u32 check:u32* data[size]   stored as it is if the sizes are equal
    index  = offset:u64*                                   of every block, in a file named FILE.lzo.index

The flags say which checks a block has. Nothing marks where a block begins, hence the index. Readers compare it
with the blocks that they meet, so one that is out of date is an error and never a wrong answer.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import BinaryIO, NamedTuple

import numpy as np

from aiomr.codecs.base import CUT_SHORT, PIECE_BYTES, Block, Damaged, read_exactly, sliced
from aiomr.codecs.framing import Lzo
from aiomr.storage.files import File

INDEX_SUFFIX = ".index"

_MAGIC = b"\x89LZO\x00\r\n\x1a\n"
_HEADER = struct.Struct(">HHHBBIIQB")
_OFFSET = np.dtype(">u8")


def _adler32(data: bytes) -> int:
    from isal import isal_zlib

    return isal_zlib.adler32(data)


def _crc32(data: bytes) -> int:
    from isal import isal_zlib

    return isal_zlib.crc32(data)


_Checks = dict[int, Callable[[bytes], int]]  # by flag, in the order in which they are stored
_RAW_CHECKS: _Checks = {0x1: _adler32, 0x100: _crc32}
_PACKED_CHECKS: _Checks = {0x2: _adler32, 0x200: _crc32}
_HEADER_CRC = 0x1000
_UNSUPPORTED = 0x40 | 0x400 | 0x800  # an extra field, several parts, a filter
_UNIX = 0x03000000


class _Frame(NamedTuple):
    """A block as it is stored in the file, before it is unpacked."""

    position: int
    end: int
    raw_size: int
    data: bytes
    flags: int
    checks: dict[int, int]


class Lzop(Lzo):
    name, suffix = "lzo", ".lzo"

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        yield from map(self._unpack_frame, self._frames(file, _read_header(file)))

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        header = _HEADER.pack(0x1010, 0x2060, 0x0940, 1, 5, _UNIX | 0x1, 0o100644, 0, 0)
        file.write(_MAGIC + header + _adler32(header).to_bytes(4))
        for piece in sliced(pieces, PIECE_BYTES):
            data = min(piece, self.pack(piece), key=len)
            file.writelines([struct.pack(">III", len(piece), len(data), _adler32(piece)), data])
        file.write(bytes(4))

    def splittable(self, path: File) -> bool:
        return path.with_suffix(INDEX_SUFFIX).exists()

    def blocks(self, path: File, start: int) -> Iterator[Block]:
        stale = Damaged(f"it does not match its index. If the file was replaced, run: aiomr lzo-index {path}")
        with path.with_suffix(INDEX_SUFFIX).open() as file:
            index = file.read()
        offsets = np.frombuffer(index, _OFFSET, len(index) // _OFFSET.itemsize).tolist()
        if offsets != sorted(offsets):
            raise stale
        first = bisect_left(offsets, start)
        with path.open() as file:
            flags = _read_header(file)
            if first == len(offsets) and start:
                return
            if first:
                file.seek(min(offsets[first], file.seek(0, io.SEEK_END)))
            try:
                for frame, offset in zip_longest(self._frames(file, flags), offsets[first:]):
                    if frame is None or frame.position != offset:
                        raise stale
                    yield Block(self._unpack_frame(frame), frame.position, frame.end)
            except Damaged as error:
                if error is stale or not first:
                    raise
                raise Damaged(f"{error}, or {stale}") from None

    def write_index(self, path: File) -> int:
        """Write a file's index, and return the number of its blocks. The index appears whole or not at all."""
        with path.open() as file:
            flags, offsets = _read_header(file), []
            for frame in self._frames(file, flags):
                if any((frame.flags ^ flags) & flag for flag in _RAW_CHECKS | _PACKED_CHECKS):
                    raise Damaged("it joins members with different kinds of checksum")
                offsets.append(frame.position)
        with path.with_suffix(INDEX_SUFFIX).replacement() as new, new.create() as index:
            index.write(np.array(offsets, _OFFSET).tobytes())
        return len(offsets)

    def _frames(self, file: BinaryIO, flags: int) -> Iterator[_Frame]:
        while True:
            position = file.tell()
            if raw_size := _read_u32(file):
                size = _read_u32(file)
                if not size <= raw_size <= self.largest_chunk:
                    raise Damaged(f"the block at byte {position} claims to unpack {size} bytes to {raw_size}")
                kinds = _RAW_CHECKS | _PACKED_CHECKS if size < raw_size else _RAW_CHECKS
                checks = {flag: _read_u32(file) for flag in kinds if flags & flag}
                data = self.read_chunk(file, size)
                yield _Frame(position, file.tell(), raw_size, data, flags, checks)
            elif file.read(1):
                file.seek(-1, 1)
                flags = _read_header(file)
            else:
                return

    def _unpack_frame(self, frame: _Frame) -> bytes:
        def verify(data: bytes, kinds: _Checks) -> bytes:
            if any(kinds[flag](data) != value for flag, value in frame.checks.items() if flag in kinds):
                raise Damaged(f"the block at byte {frame.position} fails its checksum")
            return data

        data = verify(frame.data, _PACKED_CHECKS)
        if len(data) < frame.raw_size:
            data = self.unpack(data, frame.raw_size)
        if len(data) != frame.raw_size:
            raise Damaged(f"the block at byte {frame.position} does not unpack to the size that it claims")
        return verify(data, _RAW_CHECKS)


def _read_header(file: BinaryIO) -> int:
    """Check the header of a member, and return its flags."""
    position, magic = file.tell(), file.read(len(_MAGIC))
    if magic != _MAGIC:
        raise Damaged(CUT_SHORT if _MAGIC.startswith(magic) else f"there is no lzop header at byte {position}")
    header = read_exactly(file, _HEADER.size)
    version, _, _, method, _, flags, _, _, name_length = _HEADER.unpack(header)
    if version < 0x0940 or method not in (1, 2, 3) or flags & _UNSUPPORTED:
        raise Damaged("its header asks for an lzop feature that is not supported, such as --filter")
    header += read_exactly(file, name_length)
    if _read_u32(file) != (_crc32 if flags & _HEADER_CRC else _adler32)(header):
        raise Damaged("its header fails its checksum")
    return int(flags)


def _read_u32(file: BinaryIO) -> int:
    return int.from_bytes(read_exactly(file, 4))
