"""The gzip, deflate, xz and zstd codecs.

Their files consist of one or more members. A member is a compressed stream that marks its own end and has a checksum.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from aiomr.codecs.base import CUT_SHORT, PIECE_BYTES, Codec, Damaged

_READ_BYTES = 1 << 16


class Members(Codec):
    """A codec whose compressor and decompressor behave like those of the standard library's `bz2`."""

    padding = b""  # a byte that may be repeated after a member

    def compressor(self) -> Any:
        raise NotImplementedError

    def decompressor(self) -> Any:
        raise NotImplementedError

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        compressor = self.compressor()
        file.writelines(map(compressor.compress, pieces))
        file.write(compressor.flush())

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        data = file.read(_READ_BYTES)
        while True:
            member = self.decompressor()
            while True:
                yield (piece := member.decompress(data, PIECE_BYTES))
                if member.eof:
                    break
                data = file.read(_READ_BYTES) if member.needs_input else b""
                if member.needs_input and not data and not piece:
                    raise Damaged(CUT_SHORT)
            data = member.unused_data or b""
            while not (data := data.lstrip(self.padding)):
                if not (data := file.read(_READ_BYTES)):
                    return


class Deflate(Members):
    """The zlib format, which Hadoop's DefaultCodec writes."""

    name, suffix = "deflate", ".deflate"
    levels = range(1, 10)
    level: int = 1
    window_bits = 15

    def compressor(self) -> Any:
        import zlib

        from isal import isal_zlib

        # ISA-L is many times faster than zlib, but has no counterpart to the higher levels.
        library: Any = isal_zlib if self.level == 1 else zlib
        return library.compressobj(self.level, zlib.DEFLATED, self.window_bits)

    def decompressor(self) -> Any:
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)


class Gzip(Deflate):
    name, suffix, other_suffixes = "gzip", ".gz", (".gzip", ".bgz")
    window_bits = 31

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        from isal import igzip

        with igzip.open(file, "rb") as members:  # type: ignore[no-untyped-call]
            while piece := members.read1(PIECE_BYTES):
                yield piece


class Xz(Members):
    name, suffix = "xz", ".xz"
    levels = range(10)
    level: int = 6
    padding = b"\0"

    def compressor(self) -> Any:
        import lzma

        return lzma.LZMACompressor(preset=self.level)

    def decompressor(self) -> Any:
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ)


class Zstd(Members):
    name, suffix, other_suffixes = "zstd", ".zst", (".zstd",)
    levels = range(1, 23)
    level: int = 1

    def compressor(self) -> Any:
        parameter = _zstd().CompressionParameter
        return _zstd().ZstdCompressor(options={parameter.compression_level: self.level, parameter.checksum_flag: 1})

    def decompressor(self) -> Any:
        return _zstd().ZstdDecompressor()


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd
