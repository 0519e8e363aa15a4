"""Present a compressed file as a file of its unpacked bytes, for code that reads from a file object."""

from __future__ import annotations

import io
import sys
from traceback import walk_tb
from typing import Any, BinaryIO

from aiomr.codecs.base import Codec, Damaged, checked

_LIBRARIES = {"gzip", "zlib", "bz2", "lzma", "compression", "tarfile", "isal", "zlib_ng", "cramjam"}
_LIBRARIES |= {"zstd", "zstandard", "pyzstd", "backports", "lz4", "snappy", "lzo", "brotli"}
_BZ2_REFUSAL = "Invalid data stream"  # bz2 has no exception of its own


class Unpacked(io.RawIOBase):
    """The unpacked bytes of an open file, which is left open. Seeking backwards unpacks it again from its start."""

    mode = "rb"

    def __init__(self, file: BinaryIO, codec: Codec) -> None:
        self._file, self._codec, self.name = file, codec, file.name
        self._damage: Damaged | None = None
        self._rewind()

    def _rewind(self) -> None:
        is_empty = not self._file.seek(0, io.SEEK_END)
        self._file.seek(0)
        if is_empty:
            self._damage = Damaged("it has no bytes at all, not even a header")
        self._pieces = filter(None, checked(self._codec.read(self._file)))
        self._held, self.position = memoryview(b""), 0

    def _take(self, most: int) -> memoryview:
        # The damage is kept, so that a caller who catches it cannot go on to see what looks like the file's end.
        if self._damage:
            raise self._damage
        try:
            self._held = self._held or memoryview(next(self._pieces, b""))
        except Damaged as damage:
            self._damage = damage
            raise
        taken, self._held = self._held[:most], self._held[most:]
        self.position += len(taken)
        return taken

    def _skip_to(self, position: int) -> None:
        while self.position < position and self._take(position - self.position):
            pass

    def verify(self) -> None:
        """Unpack the rest, since a checksum may come only at the end. Raises Damaged for damage anywhere."""
        self._skip_to(sys.maxsize)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        taken = self._take(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self.verify()
        target = offset if whence == io.SEEK_SET else self.position + offset
        if target < 0:
            raise ValueError(f"cannot seek to {target}, which is before the start of the file")
        if target < self.position:
            self._rewind()
        self._skip_to(target)
        return self.position


def is_from_decompressor(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, was raised by a compression library that aiomr did not call."""
    while error and not isinstance(error, Damaged):
        frames = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        packages = {module.partition(".")[0].lstrip("_") for module in (type(error).__module__, *frames)}
        if packages & _LIBRARIES or error.args == (_BZ2_REFUSAL,):
            return True
        error = error.__context__
    return False
