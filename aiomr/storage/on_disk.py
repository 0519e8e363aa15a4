"""Publish on a file system: gather the parts in a folder, and then rename that folder in one step."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal

from aiomr import system
from aiomr.errors import OutputError
from aiomr.storage import output_files, places, scratch
from aiomr.storage.destination import LostRace
from aiomr.storage.files import File
from aiomr.storage.output_files import SUCCESS
from aiomr.storage.urls import outermost


class OnDisk:
    """A `Destination` with a local path. The job's scratch adopts the staging folder, and so removes it."""

    def __init__(self, output: str, folder: str) -> None:
        self._named = output
        self.final = os.path.realpath(os.path.join(folder, places.local_path(output, "output")))
        self._final = Path(self.final)
        # On the output's own file system, where a rename is one step. Missing parents are made only on success.
        self.staging = str(places.nearest_parent(self._final) / f"{scratch.STAGING_MARK}{uuid.uuid4().hex[:12]}")
        self.earlier = self.version()

    def open(self) -> None:
        pass

    def create(self) -> None:
        os.mkdir(self.staging)

    def close(self) -> None:
        pass

    def kind(self) -> Literal["file", "folder"] | None:
        return None if not os.path.lexists(self.final) else "folder" if self._final.is_dir() else "file"

    def holds(self, path: str) -> bool:
        return self._final in Path(os.path.realpath(outermost(path))).parents

    def version(self) -> tuple[int, int] | None:
        try:
            status = os.lstat(self._final / SUCCESS)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def sort_out(self) -> tuple[list[str], list[str]]:
        return output_files.sort_out_folder(self._final)

    def why_not_creatable(self) -> str | None:
        return places.why_not_creatable(self._final)

    def why_not_replaceable(self) -> str | None:
        return places.why_not_movable(self._final)

    def sign(self) -> str:
        return self.staging

    def files(self, paths: Sequence[str]) -> list[File]:
        return list(map(File, paths))

    def remaining(self, files: Sequence[File]) -> set[File]:
        return set(filter(File.exists, files))

    def discard(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def interrupt(self) -> None:
        pass

    def put_in_place(self, parts: Mapping[str, File], check: Callable[[], list[str]]) -> None:
        ready, made = Path(self.staging, scratch.READY), set[str]()
        ready.mkdir()
        for name, file in parts.items():
            for subfolder in accumulate(name.split("/")[:-1], os.path.join):
                if subfolder not in made:
                    self._make_partition(ready, subfolder)
                    made.add(subfolder)
            os.rename(file, ready / name)
        output_files.mark_success(ready, parts)
        if self.earlier:  # or a loss of power could leave neither the earlier output nor this one
            for name in (*parts, SUCCESS, *made, ""):
                _sync(ready / name)
        self._final.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._rename(ready, list(parts), check)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.EWOULDBLOCK):
                raise
            raise LostRace from None
        scratch.remove_staging(self.staging)

    def _make_partition(self, ready: Path, subfolder: str) -> None:
        try:
            (ready / subfolder).mkdir()
        except FileExistsError:
            raise OutputError(
                f"the file system of {self._named} cannot tell the folder {subfolder!r} from another, as when two "
                "values differ only in case. Make such values equal, or write to another file system"
            ) from None

    def _rename(self, ready: Path, parts: list[str], check: Callable[[], list[str]]) -> None:
        if not os.path.lexists(self._final):
            system.rename_to_new(ready, self._final)
            return
        with self._locked():
            disposable = check()  # again, since things may have changed while the job ran
            shutil.copymode(self._final, ready)
            if SUCCESS not in disposable:  # there was nothing to lock, but a rename replaces only an empty folder
                for name in disposable:
                    scratch.remove_entry(self._final / name)
                ready.rename(self._final)
                return
            scratch.note_replacement(self.staging, self._final, [*disposable, *parts])
            if not system.exchange(ready, self._final):
                self._final.rename(Path(self.staging, scratch.ASIDE))  # `remove_staging` puts it back if need be
                system.rename_to_new(ready, self._final)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other jobs from replacing the earlier output. Raises BlockingIOError if one is doing so now."""
        success = self._final / SUCCESS
        if self.earlier is None or not success.is_file():
            yield
            return
        with success.open("r+b" if os.access(success, os.W_OK) else "rb") as file:  # NFS locks only for a writer
            if os.fstat(file.fileno()).st_ino != self.earlier[0]:
                raise LostRace
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno == errno.EWOULDBLOCK:  # any other error means that the file system has no locks
                    raise
            try:
                yield
            finally:
                with suppress(OSError):  # closing would not release it if the host had forked meanwhile
                    fcntl.flock(file, fcntl.LOCK_UN)


def _sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means that the file system has no such step
            raise
    finally:
        os.close(descriptor)
