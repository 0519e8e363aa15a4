"""A `File` whose bytes are in a store."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, BinaryIO, Self, cast

import pyarrow as pa

from aiomr.storage.fetching import BLOCK, Blocks, Download
from aiomr.storage.files import File
from aiomr.storage.stores import Entry, Store, StoreError
from aiomr.storage.urls import split_member

_BUFFER = 1 << 14


class RemoteFile(File):
    """A file in a store. As a string it is its URL, with no secrets, and it is pickled as that string alone.

    `known` is what a listing said of it. With that, opening it takes no request.
    """

    store: Store
    known: Entry | None
    blocks: Blocks | None = None  # set in a map task, whose streams of the file share them

    def __new__(cls, url: str, store: Store, known: Entry | None = None) -> Self:
        file = str.__new__(cls, url)
        file.store, file.known = store, known
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def new_blocks(self, threads: Executor | None = None) -> Blocks:
        return Blocks(partial(self.store.read, str(self)), self.size(), threads if self.store.has_latency else None)

    def _download(self, *, is_exact: bool) -> Download:
        return Download(str(self), self.blocks or self.new_blocks(), is_exact=is_exact)

    def open(self) -> BinaryIO:
        return io.BufferedReader(self._download(is_exact=False), _BUFFER)

    @contextmanager
    def expecting(self, window: range) -> Iterator[None]:
        blocks = self.blocks or self.new_blocks()
        before, blocks.window = blocks.window, window
        try:
            yield
        finally:
            blocks.window = before

    def create(self) -> BinaryIO:
        """Open the file for writing. It is uploaded when it is closed, unless an exception ends its `with` block."""
        return _Upload(self)

    def open_for_arrow(self) -> pa.NativeFile:
        return pa.PythonFile(self._download(is_exact=True), "r")

    def create_for_arrow(self) -> pa.NativeFile:
        return _ArrowUpload(_Upload(self), "w")

    def _entry(self) -> Entry:
        if (entry := self.known or self.store.entry(self)) is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return entry

    def size(self) -> int:
        return self._entry().size

    def version(self) -> tuple[int, int] | None:
        entry = self.store.entry(self)
        return None if entry is None or entry.is_folder else (entry.size, entry.version)

    def change_mark(self) -> int:
        return self.store.change_mark(self._entry())

    def copy_to(self, new: File) -> None:
        with self.open() as source, new.create() as target:
            shutil.copyfileobj(source, target, BLOCK)

    def copy_from(self, local: str) -> None:
        self.known = None
        self.store.upload(str(local), self)

    def exists(self) -> bool:
        return self.version() is not None

    def remove(self) -> None:
        """Remove the file. Some stores raise nothing if it is missing."""
        self.known = None
        self.store.remove(self)

    def discard(self) -> None:
        with suppress(OSError, StoreError):
            self.remove()

    def with_suffix(self, suffix: str) -> File:
        return RemoteFile(suffix.join(split_member(self)), self.store)

    def temporary(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    @contextmanager
    def replacement(self) -> Iterator[File]:
        with tempfile.TemporaryDirectory(prefix="aiomr-upload-") as folder:
            yield (new := File(os.path.join(folder, os.path.basename(self))))
            self.copy_from(new)


class _Upload(io.BufferedWriter):
    """Gathers a file on the local disk, so that a failed upload can be made again and half of one is never seen."""

    def __init__(self, target: RemoteFile) -> None:
        self._target: RemoteFile | None = target
        self._spool = tempfile.NamedTemporaryFile(prefix="aiomr-upload-", buffering=0)  # noqa: SIM115
        super().__init__(cast(io.RawIOBase, self._spool.file))

    def abandon(self) -> None:
        self._target = None

    def close(self) -> None:
        target, self._target = self._target, None
        with ExitStack() as stack:
            stack.callback(self._spool.close)
            stack.callback(super().close)
            if target is not None:
                self.flush()
                target.copy_from(self._spool.name)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.abandon()
        self.close()

    def __del__(self) -> None:
        self.abandon()
        self.close()


class _ArrowUpload(pa.PythonFile):  # type: ignore[misc]
    """An upload as Arrow wants it. The base class takes its arguments in `__new__`."""

    def __init__(self, upload: _Upload, mode: str) -> None:
        self._upload = upload

    def __exit__(self, kind: object, *_: object) -> None:
        self._upload.__exit__(kind)
