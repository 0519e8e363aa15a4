"""The folder in which a run keeps its finished tasks, so that another run can reuse them.

It holds a lock file, and an *entry* for each task: a folder with the task's files and its *record*. An entry's name
starts with a key, which stands for all that the task's output depends on. The record is written last, and has the
checksum of every file, so an entry that is cut short or damaged is never taken for a whole one.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32

from aiomr import system
from aiomr.errors import OutputError, UsageError
from aiomr.storage.files import File
from aiomr.storage.output_files import LITTER

Checksums = dict[str, int]  # of each file of an entry, by its name there

_LOCK = "aiomr-checkpoint.lock"
_RECORD = "record"
_ENTRY = re.compile(r"([0-9a-f]{32})-[0-9a-f]{16}")
_READ_BYTES = 1 << 20


class CheckpointFolder:
    """One run's hold on a checkpoint folder, from `open` to `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = os.path.join(path, _LOCK)
        self.entry_of: dict[str, str] = {}  # for each file that a job of this run leaves for the next
        self._held = ExitStack()
        self._entries: dict[str, list[str]] = {}  # those of earlier runs, by key

    def open(self) -> None:
        """Make the folder if need be, and lock it. Raises if it is in use, or holds anything of the user's."""
        with _explained(self.path), ExitStack() as held:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            self._own_entries()
            file = held.enter_context(open(self.lock, "ab"))
            held.enter_context(system.kept_from_forks(file.fileno()))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = os.path.samestat(os.fstat(file.fileno()), os.stat(self.lock))  # a run that ends removes it
            except (BlockingIOError, FileNotFoundError):
                is_free = False
            if not is_free:
                raise UsageError(
                    f"another run is using the checkpoint folder {self.path}. Wait for it, or give each run its own"
                )
            for entry in self._own_entries():
                if os.path.exists(os.path.join(entry, _RECORD)):
                    self._entries.setdefault(os.path.basename(entry)[:32], []).append(entry)
                else:
                    discard(entry)
            self._held = held.pop_all()

    def _own_entries(self) -> list[str]:
        names = sorted(name for name in os.listdir(self.path) if name != _LOCK and not LITTER.fullmatch(name))
        if foreign := next((name for name in names if not _ENTRY.fullmatch(name)), None):
            raise UsageError(
                f"the checkpoint folder {self.path} holds {foreign!r}, which is not aiomr's. Name a new or empty folder"
            )
        return [os.path.join(self.path, name) for name in names]

    def close(self, *, has_succeeded: bool) -> None:
        """Unlock the folder. After a success, first remove all of aiomr's files from it."""
        with self._held, suppress(OSError):
            if has_succeeded:
                for name in filter(_ENTRY.fullmatch, os.listdir(self.path)):
                    discard(os.path.join(self.path, name))
                os.unlink(self.lock)

    def new_entry(self, key: str) -> str:
        return os.path.join(self.path, f"{key[:32]}-{uuid.uuid4().hex[:16]}")

    def records(self, key: str) -> Iterator[Any]:
        """Yield the record of each entry with this key that an earlier run left. A damaged one is removed."""
        for entry in self._entries.get(key[:32], ()):
            with suppress(OSError):
                data = Path(entry, _RECORD).read_bytes()
                if data[:4] == _seal(entry, data[4:]):
                    yield entry, pickle.loads(data[4:])
                    continue
            discard(entry)


def keep(entry: str, files: Mapping[str, File]) -> Checksums:
    """Make an entry, and put files in it under these names."""
    with _explained(os.path.dirname(entry)):
        os.mkdir(entry)
        for number, file in enumerate(files.values()):
            file.copy_to(file_in(entry, number))
        return {name: _checksum(file_in(entry, number)) for number, name in enumerate(files)}


def write_record(entry: str, record: object) -> None:
    """Complete an entry. If that fails, the task is only done again."""
    data = pickle.dumps(record)
    with suppress(OSError):
        Path(entry, _RECORD).write_bytes(_seal(entry, data) + data)


def verified(entry: str, checksums: Checksums) -> dict[str, File] | None:
    """Return an entry's files by name. If any is missing or damaged, remove the entry and return None."""
    with suppress(OSError):
        files = {name: file_in(entry, number) for number, name in enumerate(checksums)}
        if all(_checksum(files[name]) == checksum for name, checksum in checksums.items()):
            return files
    discard(entry)
    return None


def file_in(entry: str, number: int) -> File:
    return File(os.path.join(entry, str(number)))


def discard(entry: str) -> None:
    shutil.rmtree(entry, ignore_errors=True)


def _seal(entry: str, record: bytes) -> bytes:
    """Return a checksum that ties a record to its own entry."""
    return int(crc32(record, crc32(os.path.basename(entry).encode()))).to_bytes(4)


def _checksum(file: File) -> int:
    crc = size = 0
    with file.open() as stream:
        while data := stream.read(_READ_BYTES):
            crc, size = crc32(data, crc), size + len(data)
    return size << 32 | crc


@contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot use the checkpoint folder {folder} ({error}). Mend that, or name another") from None
