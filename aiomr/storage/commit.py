"""Gather a job's parts in a hidden folder beside its output, and then put that folder in place in one step."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from aiomr import system
from aiomr.errors import OutputError, OutputExists
from aiomr.storage import output_files, places, scratch
from aiomr.storage.files import File
from aiomr.storage.output_files import SUCCESS
from aiomr.storage.output_folder import OutputFolder


class Committer:
    """Publishes one output. Call `check`, then `create`, and `publish` once each task has a winning attempt.

    With `overwrite`, a job replaces only the output that was there when it began. Of several jobs that run at once,
    the first to publish therefore wins, and the others get OutputExists. A relative `output` starts from `folder`.
    """

    def __init__(self, output: str, *, overwrite: bool, folder: str = "") -> None:
        self._named, self._overwrite = output, overwrite
        self.final = Path(os.path.realpath(os.path.join(folder, places.local_path(output, "output"))))
        # On the output's own file system, where a rename is one step. Missing parents are made only on success.
        self.path = str(places.nearest_parent(self.final) / f"{scratch.STAGING_MARK}{uuid.uuid4().hex[:12]}")
        self._earlier = self._version()

    def check(self, inputs: Iterable[str] = ()) -> None:
        """Raise an OutputError if the output could not be published as things stand."""
        with self._explained():
            if os.path.lexists(self.final):
                self._check_replaceable(inputs)
            if problem := places.why_not_creatable(self.final):
                raise OutputError(f"cannot write the output {self._named}: {problem}. Choose another")

    def create(self) -> None:
        with self._explained():
            os.mkdir(self.path)

    def folder_for(self, attempt: int | str) -> OutputFolder:
        """Name the folder in which an attempt writes. Nothing in it is published unless the attempt wins."""
        return OutputFolder(os.path.join(self.path, str(attempt)))

    def discard(self, attempt: int) -> None:
        shutil.rmtree(self.folder_for(attempt), ignore_errors=True)

    def publish(self, parts: Sequence[Sequence[File]], suffix: str) -> None:
        """Put the output in place. `parts` lists the files of each winning attempt, in order.

        A file keeps the subfolders that it has within its attempt's folder. One that has been deleted is left out.
        """
        ready, width = Path(self.path, scratch.READY), max(5, len(str(len(parts) - 1)))
        with self._explained():
            ready.mkdir()
            names, made = [], {""}
            for number, files in enumerate(parts):
                for file in filter(File.exists, files):
                    _attempt, *subfolders, _name = Path(file).relative_to(self.path).parts
                    names.append(os.path.join(*subfolders, f"part-{number:0{width}}{suffix}"))
                    for subfolder in accumulate(subfolders, os.path.join):
                        if subfolder not in made:
                            self._make_partition(ready, subfolder)
                            made.add(subfolder)
                    os.rename(file, ready / names[-1])
            output_files.mark_success(ready, names)
            self.final.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._put_in_place(ready, names)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.EWOULDBLOCK):
                    raise
                raise self._lost_race() from None
        scratch.remove_staging(self.path)

    def _make_partition(self, ready: Path, subfolder: str) -> None:
        try:
            (ready / subfolder).mkdir()
        except FileExistsError:
            raise OutputError(
                f"the file system of {self._named} cannot tell the folder {subfolder!r} from another, as when two "
                "values differ only in case. Make such values equal, or write to another file system"
            ) from None

    def _put_in_place(self, ready: Path, parts: list[str]) -> None:
        if not os.path.lexists(self.final):
            system.rename_to_new(ready, self.final)
            return
        with self._locked():
            disposable = self._check_replaceable()  # again, since things may have changed while the job ran
            shutil.copymode(self.final, ready)
            if SUCCESS not in disposable:  # there was nothing to lock, but a rename replaces only an empty folder
                for name in disposable:
                    scratch.remove_entry(self.final / name)
                ready.rename(self.final)
                return
            scratch.note_replacement(self.path, self.final, [*disposable, *parts])
            if not system.exchange(ready, self.final):
                self.final.rename(Path(self.path, scratch.ASIDE))  # `remove_staging` puts it back if need be
                system.rename_to_new(ready, self.final)

    def _check_replaceable(self, inputs: Iterable[str] = ()) -> list[str]:
        """Raise OutputExists unless what is at the output's place may be replaced. Return the paths within it."""
        if not self.final.is_dir():
            raise OutputExists(f"the output {self._named} is a file. An output is a folder; choose another name")
        if problem := places.why_not_movable(self.final):
            raise OutputExists(
                f"the output {self._named} already exists and {problem}, so it cannot be replaced. "
                f"Name a new folder, such as {os.path.join(self._named, 'output')}"
            )
        if not self._overwrite:
            raise OutputExists(
                f"the output {self._named} already exists. Choose another, or replace an earlier job's "
                "output with overwrite=True (--overwrite)"
            )
        if any(self.final in Path(os.path.realpath(path)).parents for path in inputs):
            raise OutputExists(f"the output {self._named} holds an input of this job; choose another")
        try:
            disposable, foreign = output_files.sort_out(self.final)
        finally:  # afterwards, because a listing means nothing if the folder was exchanged while it was made
            if self._version() not in (self._earlier, None):
                raise self._lost_race()
        if foreign:
            found = f"holds {foreign[0]!r}" + f" and has no {SUCCESS}" * (self._version() is None)
            raise OutputExists(
                f"the output {self._named} {found}, so it is not just an earlier job's output. "
                "It will not be overwritten; move that away, or choose another"
            )
        return disposable

    def _version(self) -> tuple[int, int] | None:
        """Return what tells the output that is in place now from any other, or None if there is none."""
        try:
            status = os.lstat(self.final / SUCCESS)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other jobs from replacing the earlier output. Raises BlockingIOError if one is doing so now."""
        success = self.final / SUCCESS
        if self._earlier is None or not success.is_file():
            yield
            return
        with success.open("r+b" if os.access(success, os.W_OK) else "rb") as file:  # NFS locks only for a writer
            if os.fstat(file.fileno()).st_ino != self._earlier[0]:
                raise self._lost_race()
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

    def _lost_race(self) -> OutputExists:
        return OutputExists(
            f"something else wrote the output {self._named} while this job ran, and it has been kept. "
            "Give each job an output of its own, or run this one again with overwrite=True (--overwrite)"
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OutputError:
            raise
        except OSError as error:
            raise OutputError(f"cannot write the output {self._named}: {error}") from None
