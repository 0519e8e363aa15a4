"""A job's staging folder in a store. Any later job that writes beside it can clear it away if its host has died.

    <parent>/<output>/
    <parent>/.aiomr-staging/
        <digest of the output's name>.lock      the id of the job that is publishing that output
        <id>/owner                              the host's machine and process; written first, and only once
             heartbeat                          written again every minute
             <attempt>/...                      an attempt's files
             uploads/<digest>                   the path, from <parent>, of a file that is written in parts
             aside/<number>                     a copy of a file of the earlier output
             undo                               what to put back and what to delete, if publishing stops half way
             after-<id>                         the id of the job that took over the clearing from this other one

A job whose `owner` has gone, or that has been taken over, publishes nothing.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from aiomr.errors import OutputError
from aiomr.storage import objects
from aiomr.storage.objects import concurrently
from aiomr.storage.output_files import SUCCESS
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import Entry, S3Store, Store, StoreError

ROOT = ".aiomr-staging"
HEARTBEAT_SECONDS = 60.0
SILENT_SECONDS = 15 * 60.0  # after which a job is taken for dead

_ID = re.compile(r"[0-9a-f]{16}")
_open: set[str] = set()  # the ids of this process's jobs
_log = logging.getLogger("aiomr")


class StagedFile(RemoteFile):
    """A file in a staging folder. A large upload to it leaves a note, by which it can be aborted."""

    staging: Staging

    @classmethod
    def at(cls, url: str, store: Store, known: Entry | None = None) -> Self:
        parent, _, within = url.rpartition(f"/{ROOT}/")
        file = cls(url, store, known)
        file.staging = Staging(store, parent, within.partition("/")[0])
        return file

    def copy_from(self, local: str) -> None:
        if isinstance(self.store, S3Store) and objects.is_uploaded_in_parts(local):
            self.known = None
            self.staging.note_upload(self)
            objects.upload_in_parts(self.store, local, self)
        else:
            super().copy_from(local)


class Staging:
    """The staging folder of any job, living or dead."""

    has_published = False

    def __init__(self, store: Store, parent: str, job: str) -> None:
        self.store, self.parent, self.id = store, parent, job
        self.root = f"{parent}/{ROOT}"
        self.url = f"{self.root}/{job}"
        self.owner = f"{self.url}/owner"

    def note_upload(self, url: str) -> None:
        """Record a multipart upload before it begins. MinIO lists an unfinished one only when asked for its key."""
        path = url.removeprefix(f"{self.parent}/")
        objects.write_text(self.store, f"{self.url}/uploads/{_digest(path)}", path)

    def copy(self, copies: Sequence[tuple[str, str, int]], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Copy files within the store. Each is given as its URL, the new URL and its size."""
        store = self.store

        def copy_one(copy: tuple[str, str, int]) -> None:
            url, new, size = copy
            if isinstance(store, S3Store) and copy in large:
                self.note_upload(new)
                objects.copy_in_parts(store, url, new, size, meanwhile)
            else:
                store.copy(url, new)

        large = {copy for copy in copies if copy[2] >= 2 * objects.COPY_PART_BYTES}
        concurrently(copy_one, [copy for copy in copies if copy not in large], meanwhile)
        concurrently(copy_one, sorted(large), meanwhile, most=4)  # each makes several requests at once

    def prepare_undo(self, name: str, earlier: Mapping[str, int], parts: list[str], check: Callable[[], None]) -> None:
        """Copy aside the `earlier` files of the output `name`, given with their sizes, before `parts` replace them."""
        aside = enumerate(earlier.items())
        self.copy(
            [(f"{self.parent}/{name}/{path}", f"{self.url}/aside/{at}", size) for at, (path, size) in aside], check
        )
        objects.write_text(self.store, f"{self.url}/undo", json.dumps([name, list(earlier.items()), parts]))

    def undo(self) -> None:
        """If publishing stopped half way, put the output back as it was. This too may stop, and be done again."""
        if (note := objects.read_text(self.store, f"{self.url}/undo")) is None:
            return
        name, earlier, parts = json.loads(note)
        output = f"{self.parent}/{name}"
        if self.store.entry(f"{output}/{SUCCESS}") is None:  # which is removed first, and put back last
            objects.remove(self.store, output, set(parts).difference(dict(earlier)))
            copies = {
                path: (f"{self.url}/aside/{at}", f"{output}/{path}", size) for at, (path, size) in enumerate(earlier)
            }
            last = [copies.pop(SUCCESS)] if SUCCESS in copies else []
            self.copy(list(copies.values()))
            self.copy(last)
            objects.remove_if_empty(self.store, output)

    def clear(self, locks: Sequence[str]) -> None:
        """Undo what is half done, release any of these locks that the job holds, and remove its files."""
        store = self.store
        if "undo" in (files := objects.files_below(store, self.url)) and not self.has_published:
            self.undo()
            files = objects.files_below(store, self.url)  # undoing may have noted more uploads
        concurrently(self._abort, [path for path in files if path.startswith("uploads/")])
        if files.pop("undo", None) is not None:
            objects.remove(store, self.url, ["undo"])  # under the lock, or it might be applied to a later output
        for lock in locks:
            if objects.read_text(store, f"{self.root}/{lock}") == self.id:
                objects.remove(store, self.root, [lock])
        objects.remove(store, self.url, files.keys() - {"owner"})
        # The owner goes last, with anything that a worker was still uploading as it was killed.
        objects.remove(store, self.url, objects.files_below(store, self.url))
        if not isinstance(store, S3Store):
            for name in objects.names_in(store, self.url):
                objects.remove_if_empty(store, f"{self.url}/{name}")
            objects.remove_if_empty(store, self.url)

    def _abort(self, note: str) -> None:
        if path := objects.read_text(self.store, f"{self.url}/{note}"):
            try:
                objects.abort_uploads(self.store, f"{self.parent}/{path}")
            except StoreError as error:  # it takes permissions of its own, and the rest can be cleared without them
                _log.warning("an unfinished upload may be left in the store: %s", error)


class OwnStaging(Staging):
    """The staging folder of a job of this process, whose output is `name` in `parent`."""

    def __init__(self, store: Store, parent: str, name: str) -> None:
        super().__init__(store, parent, uuid.uuid4().hex[:16])
        self._lock = f"{_digest(name)}.lock"
        self._may_hold_lock = False
        self._has_ended = threading.Event()
        self._heart: threading.Thread | None = None

    def open(self) -> None:
        """Make the folder, which proves that the store can be written, and clear away those of dead jobs."""
        _open.add(self.id)
        objects.write_text(self.store, self.owner, json.dumps([_machine(), os.getpid()]))
        self._heart = threading.Thread(target=self._beat, name="aiomr-heartbeat", daemon=True)
        self._heart.start()
        self._sweep()

    def close(self) -> None:
        self._has_ended.set()
        try:
            if self._heart:
                self._heart.join()
                self.clear([self._lock] * self._may_hold_lock)
                objects.remove_if_empty(self.store, self.root)
        except (OSError, StoreError) as error:
            chore = "remove it" + ", and put back any earlier output that is half replaced" * self._may_hold_lock
            _log.warning("%s is left. The next job that writes beside it will %s. Cause: %s", self.url, chore, error)
        finally:
            self._heart = None
            _open.discard(self.id)

    def is_locked(self) -> bool:
        return objects.read_text(self.store, f"{self.root}/{self._lock}") is not None

    def lock(self) -> bool:
        """Take the right to publish the output, until `close`. Returns False if a living job has it."""
        self._may_hold_lock = True
        if objects.claim(self.store, f"{self.root}/{self._lock}", self.id) == self.id:
            return True
        self._sweep()
        return objects.claim(self.store, f"{self.root}/{self._lock}", self.id) == self.id

    def require_own(self) -> None:
        """Raise if another job has taken this one for dead."""
        # The other job writes `after-`, removes `owner`, and then removes `after-`. In this order, one of them shows.
        is_taken = objects.read_text(self.store, f"{self.url}/after-{self.id}") is not None
        if is_taken or objects.read_text(self.store, self.owner) is None:
            raise OutputError(
                f"this job's files in {self.url} have been removed, as another job does once this one has been "
                f"silent for {SILENT_SECONDS / 60:.0f} minutes. Run it again"
            )

    def _beat(self) -> None:
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, StoreError):
                objects.write_text(self.store, f"{self.url}/heartbeat", "")

    def _sweep(self) -> None:
        names = objects.names_in(self.store, self.root)
        locks = [name for name in names if name.endswith(".lock")]
        # A lock can outlast its job's folder, as when a user deletes that, and would then block the output for ever.
        holders = [objects.read_text(self.store, f"{self.root}/{self._lock}") or ""] if self._lock in locks else []
        for job in filter(_ID.fullmatch, dict.fromkeys([*names, *holders])):
            try:
                if not self._is_alive(job) and self._take_over(dead := Staging(self.store, self.parent, job)):
                    objects.remove(self.store, dead.url, ["owner"])
                    dead.clear(locks)
            except (OSError, StoreError, ValueError) as error:
                _log.warning("%s/%s, which a job has left, cannot be cleared away: %s", self.root, job, error)

    def _take_over(self, dead: Staging) -> bool:
        """Become the one job that clears a folder. Two could undo each other's output."""
        holder = dead.id
        while (holder := objects.claim(self.store, f"{dead.url}/after-{holder}", self.id)) != self.id:
            if self._is_alive(holder):
                return False
        return True

    def _is_alive(self, job: str) -> bool:
        other = Staging(self.store, self.parent, job)
        if job in _open:
            return True
        if (owner := objects.read_text(self.store, other.owner)) is None:
            return False
        machine, process = json.loads(owner)
        if machine and machine == _machine() and (process == os.getpid() or not _is_running(process)):
            return False
        now = self._last_heard(self)  # by the store's clock, as the other's time is
        try:
            return now - self._last_heard(other) < SILENT_SECONDS
        except FileNotFoundError:  # it has just ended
            return False

    def _last_heard(self, job: Staging) -> float:
        try:
            modified = self.store.ask("modified", f"{job.url}/heartbeat")
        except FileNotFoundError:
            modified = self.store.ask("modified", job.owner)
        return float(modified.timestamp())


@cache
def _machine() -> str:
    """Return a name that two processes share only if they see the same process ids, or "" if there is no telling."""
    try:
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid"))
    except OSError:
        return ""


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
