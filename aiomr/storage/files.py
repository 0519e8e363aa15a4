"""The handle through which formats and codecs read and write bytes."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO, Self

import pyarrow as pa


class File(str):
    """A file that can be opened. As a string it is the file's path, for messages and for users' own formats."""

    __slots__ = ()

    def __new__(cls, path: object) -> Self:
        """A File stays what it is, so one that is in a store does not become a local path."""
        return path if isinstance(path, cls) else super().__new__(cls, path)

    def open(self) -> BinaryIO:
        """Open the file for reading. The stream is buffered, and can seek."""
        return open(self, "rb")

    @contextmanager
    def expecting(self, window: range) -> Iterator[None]:
        """Say that the block reads these bytes, and few others. A store can then be asked for just those."""
        yield

    def create(self) -> BinaryIO:
        return open(self, "wb")

    def open_for_arrow(self) -> pa.NativeFile:
        """Like `open`, but Arrow reads the stream without calling back into Python."""
        return pa.OSFile(str(self))

    def create_for_arrow(self) -> pa.NativeFile:
        return pa.OSFile(str(self), "wb")

    def size(self) -> int:
        return os.path.getsize(self)

    def version(self) -> tuple[int, int] | None:
        """The file's size, and a number that changes when it is written. None if there is no such file."""
        try:
            status = os.stat(self)
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def change_mark(self) -> int:
        """A number that changes when the file is written or replaced, even by a program that keeps its time."""
        return os.stat(self).st_ctime_ns

    def copy_to(self, new: File) -> None:
        """Give another file the same bytes. The two may share them, so neither may then be changed in place."""
        new.copy_from(self)

    def copy_from(self, local: str) -> None:
        """Take the bytes of a file on this machine, as `copy_to` describes."""
        try:
            os.link(local, self)
        except OSError:
            shutil.copyfile(local, self)

    def exists(self) -> bool:
        return os.path.isfile(self)

    def remove(self) -> None:
        os.unlink(self)

    def discard(self) -> None:
        """Remove a scratch file if that can be done. Otherwise it goes with its folder."""
        with suppress(OSError):
            self.remove()

    def with_suffix(self, suffix: str) -> File:
        """The file whose name is this one's followed by `suffix`."""
        return File(self + suffix)

    def temporary(self) -> IO[bytes]:
        """A nameless file for data that waits to be written to this one. It is gone once it is closed."""
        return tempfile.TemporaryFile(dir=os.path.dirname(self))

    @contextmanager
    def replacement(self) -> Iterator[File]:
        """A file to write, which takes this one's place if the block succeeds. A job that lists the folder skips it."""
        folder, name = os.path.split(self)
        new = File(os.path.join(folder, f".{name}.{os.getpid()}"))
        try:
            yield new
            os.replace(new, self)
        finally:
            with suppress(FileNotFoundError):
                new.remove()
