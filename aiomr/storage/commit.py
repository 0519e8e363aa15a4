"""The rules for publishing a job's output, which are the same on a disk and in a store."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from aiomr.errors import OutputError, OutputExists
from aiomr.storage.access import Storage
from aiomr.storage.destination import Destination, LostRace
from aiomr.storage.files import File
from aiomr.storage.in_store import InStore
from aiomr.storage.on_disk import OnDisk
from aiomr.storage.output_files import SUCCESS
from aiomr.storage.output_folder import OutputFolder
from aiomr.storage.urls import is_remote


class Committer:
    """Publishes one output. Call `check`, then `create`, `publish` once each task has a winner, and always `close`.

    With `overwrite`, a job replaces only the output that was there when it began. Of several jobs that run at once,
    the first to publish therefore wins, and the others get OutputExists. A relative `output` starts from `folder`.
    """

    def __init__(self, output: str, *, overwrite: bool, folder: str = "", storage: Storage | None = None) -> None:
        self._named, self._overwrite = output, overwrite
        self._place: Destination = (
            InStore(output, storage or Storage()) if is_remote(output) else OnDisk(output, folder)
        )
        self.final, self.path = self._place.final, self._place.staging

    def check(self, inputs: Iterable[str] = ()) -> None:
        """Raise an OutputError if the output could not be published as things stand."""
        with self._explained():
            self._place.open()
            if self._place.kind():
                self._check_replaceable(inputs)
            if problem := self._place.why_not_creatable():
                raise OutputError(f"cannot write the output {self._named}: {problem}. Choose another")

    def create(self) -> str:
        """Make the staging folder, and return something that a node can see only if it can reach that folder."""
        with self._explained():
            self._place.create()
        return self._place.sign()

    def folder_for(self, attempt: int | str) -> OutputFolder:
        """Name the folder for an attempt's files. Nothing in it is published unless the attempt wins."""
        return OutputFolder(os.path.join(self.path, str(attempt)))

    def staged(self, parts: Sequence[Sequence[str]]) -> list[list[File]]:
        """Return the files at the paths that each winning attempt has reported."""
        with self._explained():
            files = iter(self._place.files([path for paths in parts for path in paths]))
        return [[next(files) for _ in paths] for paths in parts]

    def discard(self, attempt: int) -> None:
        self._place.discard(self.folder_for(attempt))

    def publish(self, parts: Sequence[Sequence[File]], suffix: str) -> None:
        """Put the output in place. `parts` lists the files of each winning attempt, in order.

        A file keeps the subfolders that it has within its attempt's folder. One that has been deleted is left out.
        """
        named, width = {}, max(5, len(str(len(parts) - 1)))
        with self._explained():
            remaining = self._place.remaining([file for files in parts for file in files])
            for number, files in enumerate(parts):
                for file in filter(remaining.__contains__, files):
                    _attempt, *subfolders, _name = os.fspath(file).removeprefix(f"{self.path}/").split("/")
                    named["/".join([*subfolders, f"part-{number:0{width}}{suffix}"])] = file
            self._place.put_in_place(named, self._check_replaceable)

    def interrupt(self) -> None:
        """From another thread, have `publish` undo its work and raise, unless it is as good as done."""
        self._place.interrupt()

    def close(self) -> None:
        self._place.close()

    def _check_replaceable(self, inputs: Iterable[str] = ()) -> list[str]:
        """Raise OutputExists unless what is at the output's place may be replaced. Return the paths within it."""
        if self._place.kind() == "file":
            raise OutputExists(f"the output {self._named} is a file. An output is a folder; choose another name")
        if problem := self._place.why_not_replaceable():
            raise OutputExists(
                f"the output {self._named} already exists and {problem}, so it cannot be replaced. "
                f"Name a new folder, such as {os.path.join(self._named, 'output')}"
            )
        if not self._overwrite:
            raise OutputExists(
                f"the output {self._named} already exists. Choose another, or replace an earlier job's "
                "output with overwrite=True (--overwrite)"
            )
        if any(map(self._place.holds, inputs)):
            raise OutputExists(f"the output {self._named} holds an input of this job; choose another")
        try:
            disposable, foreign = self._place.sort_out()
        finally:  # afterwards, because a listing means nothing if the folder was exchanged while it was made
            if (version := self._place.version()) not in (self._place.earlier, None):
                raise LostRace
        if foreign:
            found = f"holds {foreign[0]!r}" + f" and has no {SUCCESS}" * (version is None)
            raise OutputExists(
                f"the output {self._named} {found}, so it is not just an earlier job's output. "
                "It will not be overwritten; move that away, or choose another"
            )
        return disposable

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LostRace:
            raise OutputExists(
                f"something else wrote the output {self._named} while this job ran, and it has been kept. "
                "Give each job an output of its own, or run this one again with overwrite=True (--overwrite)"
            ) from None
        except OutputError:
            raise
        except OSError as error:
            raise OutputError(f"cannot write the output {self._named}: {error}") from None
