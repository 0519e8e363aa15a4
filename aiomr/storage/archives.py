"""The files inside a zip or a tar, which are named as in fsspec: "zip://a.csv::export.zip".

The standard library reads the archive through its `File`, so one in a store is fetched and retried like any other.
"""

from __future__ import annotations

import errno
import os
import posixpath
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

from aiomr.errors import Error, InputError, InputNotFound
from aiomr.storage.files import File
from aiomr.storage.stores import Entry, ReadOnlyStore, StoreError, version_from
from aiomr.storage.urls import Secrets, scheme_of, split_member

_TAR_BLOCK = 512
_READ_BYTES = 1 << 20


class _Member(NamedTuple):
    size: int
    open: Callable[[], IO[bytes] | None]


class Archive(ReadOnlyStore):
    """One archive. Its index is read once, so a job makes a new one. Each member's version is the archive's."""

    has_latency = False

    def __init__(self, url: str, file: File) -> None:
        super().__init__(url, {}, Secrets())
        self._file, self._kind = file, scheme_of(url)
        self._members: dict[str, _Member] | None = None
        self._current: tuple[str, IO[bytes]] | None = None
        self._lock = threading.RLock()  # the members share one stream
        weakref.finalize(self, (stack := ExitStack()).close)
        self._stack = stack

    def path(self, url: str) -> str:
        return _normal(split_member(url)[0].partition("://")[2])

    def entry(self, url: str) -> Entry | None:
        member = self._index().get(self.path(url))
        return member and self._entry_of(member)

    def _entry_of(self, member: _Member) -> Entry:
        return Entry(member.size, self._version, has_ranges=self._kind == "tar")

    def listing(self, folder: str, prefix: str = "", *, is_deep: bool = False) -> Iterator[tuple[str, Entry]]:
        start = posixpath.join(self.path(folder), "")
        for name, member in self._index().items():
            if name.startswith(start + prefix):
                yield name.removeprefix(start), self._entry_of(member)

    def changed_among(self, files: Sequence[tuple[str, Entry]]) -> tuple[str, bool] | None:
        now = self._file.version()
        return None if all(entry.version == version_from(now) for _, entry in files) else (self._file, now is None)

    def change_mark(self, entry: Entry) -> int:
        self._index()
        return self._change_mark

    def read(self, url: str, start: int, end: int) -> bytes:
        with self._lock, self._reading():
            if not self._current or self._current[0] != url:
                member = self._index().get(self.path(url))
                if not (opened := member and member.open()):
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
                self._current = str(url), opened
            if (stream := self._current[1]).tell() != start:
                stream.seek(start)
            if len(data := stream.read(end - start)) < end - start:
                raise EOFError(f"{self.path(url)} is cut short")
            return data

    def _index(self) -> dict[str, _Member]:
        with self._lock, self._reading():
            if self._members is None:
                if (version := self._file.version()) is None or not self._file.exists():
                    raise InputNotFound(f"the archive {self._file} does not exist. After :: comes one file, not a glob")
                self._version, self._change_mark = version_from(version), self._file.change_mark()
                stream = self._stack.enter_context(self._file.open())
                found = _zip_members(stream) if self._kind == "zip" else _tar_members(stream, self._stack)
                self._members = {_normal(name): member for name, member in found}
            return self._members

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"there is no room to unpack {self._file}. Free some space, or move TMPDIR") from None
            raise StoreError(f"{self._file} cannot be read as a {self._kind} archive: {error}") from None


def _normal(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, _Member]]:
    import zipfile

    archive = zipfile.ZipFile(stream)
    for info in archive.infolist():
        if not info.is_dir():
            yield info.filename, _Member(info.file_size, partial(archive.open, info))


def _tar_members(stream: IO[bytes], stack: ExitStack) -> Iterator[tuple[str, _Member]]:
    import tarfile

    try:
        archive = tarfile.open(fileobj=stream)  # noqa: SIM115
    except tarfile.ReadError:
        raise ValueError("it is not a tar, either plain or compressed with gzip, bzip2 or xz") from None
    if (unpacked := archive.fileobj) is not stream:
        # Members are read by name, and each step back in a compressed stream would unpack it from its start.
        unpacked.seek(0)
        stream = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        stream.writelines(iter(partial(unpacked.read, _READ_BYTES), b""))
        stream.seek(0)
        archive = tarfile.TarFile(fileobj=stream)
    infos = archive.getmembers()
    stream.seek(archive.offset)
    if stream.read(_TAR_BLOCK) != bytes(_TAR_BLOCK):  # tarfile takes a broken header for the end
        raise EOFError("it is cut short or damaged")
    for info in infos:
        if info.isfile():
            yield info.name, _Member(info.size, partial(archive.extractfile, info))
        elif info.islnk() and (target := archive.extractfile(info)):
            yield info.name, _Member(target.seek(0, os.SEEK_END), partial(archive.extractfile, info))
