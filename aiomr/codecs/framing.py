"""The Snappy, LZ4 and LZO codecs.

These algorithms compress one buffer at a time, so a file needs a framing that says where each buffer ends. Hadoop has
its own framing, whose terms "block" and "chunk" this module uses:

    file  = block*                        integers are big-endian
    block = raw_size:u32 chunk*           as many chunks as unpack to raw_size, which may be 0
    chunk = size:u32 packed[size]

It has no checksum and no end marker. The standard frames of Snappy and LZ4 use the same extensions, and are
told apart by their magic numbers.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, BinaryIO

from aiomr.codecs.base import PIECE_BYTES, Codec, Damaged, gathered, read_exactly, sliced
from aiomr.codecs.members import Members
from aiomr.errors import UsageError

_SNAPPY_MAGIC = b"\xff\x06\x00\x00sNaPpY"
_LZ4_MAGICS = (b"\x04\x22\x4d\x18", *(bytes([kind]) + b"\x2a\x4d\x18" for kind in range(0x50, 0x60)))  # or skippable


class BufferCodec(Codec):
    """A codec that compresses each chunk of a file as a separate buffer."""

    largest_chunk = 16 << 20  # A greater length counts as damage, so that no memory is allocated for it.

    def pack(self, data: bytes) -> bytes:
        raise NotImplementedError

    def unpack(self, chunk: bytes, most: int) -> bytes:
        """Decompress a chunk, which should hold at most `most` bytes."""
        raise NotImplementedError

    def read_chunk(self, file: BinaryIO, size: int) -> bytes:
        if not 0 < size <= self.largest_chunk:
            raise Damaged(f"the chunk at byte {file.tell()} claims to have {size} bytes")
        return read_exactly(file, size)


class HadoopFraming(BufferCodec):
    chunk_bytes = 1 << 17  # Even a chunk that grows when it is packed must fit the buffer of Hadoop's reader.

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        while head := file.read(1):
            left = int.from_bytes(head + read_exactly(file, 3))
            while left:
                chunk = self.read_chunk(file, int.from_bytes(read_exactly(file, 4)))
                piece = self.unpack(chunk, min(left, self.largest_chunk))
                if (left := left - len(piece)) < 0:
                    raise Damaged(f"the block before byte {file.tell()} is longer than it claims to be")
                yield piece

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        chunk = None
        for piece in sliced(pieces, self.chunk_bytes):
            chunk = self.pack(piece)
            file.writelines([len(piece).to_bytes(4), len(chunk).to_bytes(4), chunk])
        if chunk is None:
            file.write(bytes(4))


class HadoopSnappy(HadoopFraming):
    name, suffix = "hadoop-snappy", ".snappy"

    def pack(self, data: bytes) -> bytes:
        return bytes(_snappy().compress_raw(data))

    def unpack(self, chunk: bytes, most: int) -> bytes:
        if (size := _snappy().decompress_raw_len(chunk)) > most:
            raise Damaged(f"a chunk claims to unpack to {size} bytes")
        return bytes(_snappy().decompress_raw(chunk))


class HadoopLz4(HadoopFraming):
    name, suffix = "hadoop-lz4", ".lz4"
    levels = range(1, 13)
    level: int = 1

    def pack(self, data: bytes) -> bytes:
        import lz4.block

        mode = "default" if self.level < 3 else "high_compression"  # as in the lz4 tool
        return bytes(lz4.block.compress(data, mode, compression=self.level, store_size=False))

    def unpack(self, chunk: bytes, most: int) -> bytes:
        import lz4.block

        return bytes(lz4.block.decompress(chunk, uncompressed_size=most))


class Lzo(BufferCodec):
    """The LZO1X algorithm, which both Hadoop's framing and lzop files use."""

    largest_chunk = 1 << 20  # The limit is lower here because the library cannot be told where to stop unpacking.

    def require(self) -> None:
        if not _is_installed("lzallright"):
            raise UsageError("LZO needs the lzo extra. Install it with: pip install 'aiomr[lzo]'")

    def pack(self, data: bytes) -> bytes:
        from lzallright import LZOCompressor

        return LZOCompressor().compress(data)

    def unpack(self, chunk: bytes, most: int) -> bytes:
        from lzallright import LZOCompressor, LZOError

        try:
            return LZOCompressor.decompress(chunk, most)
        except LZOError as error:  # Its later arguments may hold all the data, so they stay out of the message.
            raise Damaged(f"a chunk does not unpack ({error.args[0]})") from None


class HadoopLzo(Lzo, HadoopFraming):
    name, suffix = "hadoop-lzo", ".lzo_deflate"
    chunk_bytes = 48 << 10


class Snappy(Codec):
    """Writes Snappy's standard framing, and reads both that and Hadoop's.

    The standard framing has chunks of at most 64 KiB with a CRC-32C each, and no end marker.
    """

    name, suffix, other_suffixes = "snappy", ".snappy", (".sz",)

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        if _starts_with(file, (_SNAPPY_MAGIC[:4],)):
            for chunks in gathered(self._chunks(file), PIECE_BYTES // 2):
                yield bytes(_snappy().decompress(_SNAPPY_MAGIC + chunks))
        else:
            yield from HadoopSnappy().read(file)

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        while kind := file.read(1):
            size = read_exactly(file, 3)
            yield kind + size + read_exactly(file, int.from_bytes(size, "little"))

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        file.write(_SNAPPY_MAGIC)
        for piece in gathered(pieces, PIECE_BYTES):
            file.write(memoryview(_snappy().compress(piece))[len(_SNAPPY_MAGIC) :])


class Lz4(Members):
    """Writes LZ4's standard frame format, and reads both that and Hadoop's framing."""

    name, suffix = "lz4", ".lz4"
    levels = range(1, 13)
    level: int = 1

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        yield from super().read(file) if _starts_with(file, _LZ4_MAGICS) else HadoopLz4().read(file)

    def decompressor(self) -> Any:
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor()

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        import lz4.frame

        compressor = lz4.frame.LZ4FrameCompressor(compression_level=self.level, content_checksum=True)
        file.write(compressor.begin())
        file.writelines(map(compressor.compress, pieces))
        file.write(compressor.flush())


def _starts_with(file: BinaryIO, magics: tuple[bytes, ...]) -> bool:
    head = file.read(4)
    file.seek(-len(head), 1)
    return head in magics


def _snappy() -> Any:
    import cramjam

    return cramjam.snappy


@cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
