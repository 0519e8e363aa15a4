"""The handle through which formats and codecs read and write bytes."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO

import pyarrow as pa


class File(str):
    """A file that can be opened. As a string it is the file's path, for messages and for users' own formats."""

    __slots__ = ()

    def open(self) -> BinaryIO:
        """Open the file for reading. The stream is buffered, and can seek."""
        return open(self, "rb")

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
        try:
            os.link(self, new)
        except OSError:
            shutil.copyfile(self, new)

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


class OutputFolder(str):
    """The folder in which one attempt writes its files of a job's output."""

    __slots__ = ()

    def new_file(self, *subfolders: str) -> File:
        """Name the attempt's file in these subfolders. It keeps them when it is published, and gets a part's name."""
        os.makedirs(folder := os.path.join(self, *subfolders), exist_ok=True)
        return File(os.path.join(folder, "part"))

    def files(self) -> dict[str, File]:
        """Return all the files that have been written here, by their paths from this folder."""
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self) for name in names)
        return {os.path.relpath(path, self): File(path) for path in paths}

    def file(self, name: str) -> File:
        """Name a file by its path from this folder, as `files` does, so that it can be written."""
        os.makedirs(os.path.dirname(path := os.path.join(self, name)), exist_ok=True)
        return File(path)
