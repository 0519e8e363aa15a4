"""Publish in a store, which cannot rename: under a lock, copy the parts into place, and write `_SUCCESS` last.

An earlier output is first copied aside, and loses its `_SUCCESS` before any other file. So a folder that has a
`_SUCCESS` always holds one whole output, and a failure at any step can be undone.
"""

from __future__ import annotations

import base64
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from aiomr.errors import OutputError, OutputExists, UsageError
from aiomr.storage import objects, output_files, staging
from aiomr.storage.access import Storage
from aiomr.storage.destination import LostRace
from aiomr.storage.files import File
from aiomr.storage.output_files import SUCCESS
from aiomr.storage.probe import Probe
from aiomr.storage.staging import OwnStaging, StagedFile
from aiomr.storage.stores import Entry, S3Store, StoreError
from aiomr.storage.urls import ARCHIVES, WEB, outermost, scheme_of

_JOB, _PARTS = "aiomr-job", "aiomr-parts"  # in the metadata of `_SUCCESS`
_MOST_METADATA = 1900  # characters; S3 allows 2 KiB in all
_LONGEST_KEY, _ROOM_FOR_NAMES = 1024, 80  # bytes


class InStore:
    """A `Destination` with a URL."""

    def __init__(self, output: str, storage: Storage) -> None:
        if scheme_of(output) in (*WEB, *ARCHIVES):
            raise UsageError(
                f"the output {output} is a URL that can only be read. Name a folder on a disk or in a store"
            )
        if scheme_of(output) == "file":  # fsspec would take the host for a folder
            raise UsageError(f"the output {output} is a URL of another machine. Give a path on this one")
        self._storage, self._store = storage, storage.store(output)
        self.final = output.rstrip("/")
        parent, _, self._name = self.final.rpartition("/")
        if "://" not in parent or self._name in (".", "..", staging.ROOT):
            raise UsageError(
                f"the output {output} is a URL that names no folder of its own. Name one, such as {self.final}/output"
            )
        self._staging = OwnStaging(self._store, parent, self._name)
        self.staging, self._success = self._staging.url, f"{self.final}/{SUCCESS}"
        self.earlier: object = None
        self._sizes: dict[str, int] = {}  # of files, by their URLs, as they were last listed
        self._is_interrupted = threading.Event()

    def open(self) -> None:
        if isinstance(self._store, S3Store) and len(self.final.encode()) + _ROOM_FOR_NAMES > _LONGEST_KEY:
            raise OutputError(f"cannot write the output {self.final}: its path is too long. Choose another")
        try:
            self._staging.open()
        except StoreError as error:
            raise type(error)(f"cannot write the output {self.final}: {error}") from None
        if self._staging.is_locked():
            raise OutputExists(
                f"another job is publishing the output {self.final}. Give each job an output of its own. If that job "
                f"has died, run this one again once it has been silent for {staging.SILENT_SECONDS / 60:.0f} minutes"
            )
        self.earlier = self.version()

    def create(self) -> None:
        pass

    def close(self) -> None:
        self._staging.close()

    def kind(self) -> Literal["file", "folder"] | None:
        entry = self._store.entry(self.final)
        return None if entry is None else "folder" if entry.is_folder else "file"

    def holds(self, path: str) -> bool:
        return _plain(outermost(path)).startswith(f"{_plain(self.final)}/")

    def version(self) -> object:
        try:
            # The job's id is best, since all empty objects have one ETag, and their times are in whole seconds.
            return self._metadata().get(_JOB) or self._store.ask("ukey", self._success)
        except FileNotFoundError:
            return None

    def _metadata(self) -> Mapping[str, str]:
        return self._store.ask("metadata", self._success) if isinstance(self._store, S3Store) else {}

    def sort_out(self) -> tuple[list[str], list[str]]:
        sizes = {path: entry.size for path, entry in objects.files_below(self._store, self.final).items()}
        self._sizes |= {f"{self.final}/{path}": size for path, size in sizes.items()}
        is_output = sizes.get(SUCCESS) == 0
        try:
            listed = base64.b64decode(self._metadata().get(_PARTS, "")) if is_output else None
        except FileNotFoundError:
            raise LostRace from None
        return output_files.sort_out(sizes, is_output=is_output, listed=listed)

    def why_not_creatable(self) -> str | None:
        return None

    def why_not_replaceable(self) -> str | None:
        return None

    def sign(self) -> str:
        return Probe(self._staging.owner, self._storage)

    def files(self, paths: Sequence[str]) -> list[File]:
        staged = self._staged()
        if missing := next((path for path in paths if path not in staged), None):
            self._staging.require_own()
            raise OutputError(
                f"a task wrote {missing}, but it is not there. Check that the workers reach the same store as this "
                "process, and that nothing else removes files from it"
            )
        return [StagedFile.at(path, self._store, staged[path]) for path in paths]

    def remaining(self, files: Sequence[File]) -> set[File]:
        staged = self._staged()
        self._staging.require_own()  # afterwards, or a part that was swept away might pass for one that was dropped
        self._sizes |= {url: entry.size for url, entry in staged.items()}
        return {file for file in files if file in staged}

    def _staged(self) -> dict[str, Entry]:
        """Return the files in the staging folder, by their URLs."""
        found = objects.files_below(self._store, self.staging)
        return {f"{self.staging}/{path}": entry for path, entry in found.items()}

    def discard(self, folder: str) -> None:
        """Leave a loser's files until the end, when they cost no listing of their own."""

    def interrupt(self) -> None:
        self._is_interrupted.set()

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted.is_set():
            raise OutputError(f"the job was cancelled while it published {self.final}")

    def put_in_place(self, parts: Mapping[str, File], check: Callable[[], list[str]]) -> None:
        if not self._staging.lock():
            raise LostRace
        earlier = {path: self._sizes[f"{self.final}/{path}"] for path in (check() if self.kind() else ())}
        self._staging.prepare_undo(self._name, earlier, list(parts), self._raise_if_interrupted)
        self._staging.require_own()  # that may have taken long, and the output may be another job's by now
        self._raise_if_interrupted()
        # From here on, `close` undoes whatever has been done if there is no `_SUCCESS`.
        objects.remove(self._store, self.final, earlier.keys() & {SUCCESS})
        copies = [(file, f"{self.final}/{name}", self._sizes[file]) for name, file in parts.items()]
        self._staging.copy(copies, self._raise_if_interrupted)
        objects.remove(self._store, self.final, earlier.keys() - {SUCCESS, *parts}, self._raise_if_interrupted)
        self._staging.require_own()
        self._raise_if_interrupted()
        self._mark_success(list(parts))
        self._staging.has_published = True

    def _mark_success(self, parts: list[str]) -> None:
        listed = base64.b64encode(output_files.packed(parts)).decode()
        metadata = {_JOB: self._staging.id} | ({_PARTS: listed} if len(listed) <= _MOST_METADATA else {})
        options = {"Metadata": metadata} if isinstance(self._store, S3Store) else {}
        try:
            objects.write_text(self._store, self._success, "", **options)
        except StoreError:
            if self.version() is None:  # otherwise only the answers were lost, and the output is whole
                raise


def _plain(url: str) -> str:
    """Return one spelling for all the URLs of a file."""
    scheme, _, rest = url.partition("://")
    scheme = {"s3a": "s3", "gcs": "gs", "abfs": "az"}.get(scheme.lower(), scheme.lower())
    return f"{scheme}://{re.sub(r'^[*]{3}[0-9]*@', '', rest)}"
