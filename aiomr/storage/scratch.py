"""A private scratch folder that goes away with its owner, even one that is killed.

The owner holds a lock on the folder. The kernel drops the lock when the owner dies, which tells the next pool
that the folder can be removed. A link inside names each staging folder that lies elsewhere.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path

from aiomr.errors import UsageError
from aiomr.storage.output_files import is_partition

_PREFIX = "aiomr-scratch-"
STAGING_MARK = ".aiomr-staging-"
READY = "ready"  # in a staging folder: the new output, or the earlier one once they have been exchanged
ASIDE = "aside"  # in a staging folder: the earlier output, on a file system that cannot exchange two folders
_NOTE = "replacing.json"


class Scratch:
    """The folder of one pool. It lasts until the pool and all its Results have let go, or the program exits."""

    def __init__(self, parent: str | None) -> None:
        parent = parent or tempfile.gettempdir()
        try:
            os.makedirs(parent, exist_ok=True)
            # It takes its real name only once it is locked, or another pool could sweep it away.
            unlocked = tempfile.mkdtemp(prefix="aiomr-new-", dir=parent)
            lock = _lock(unlocked)
            self.path = os.path.join(parent, _PREFIX + os.path.basename(unlocked).removeprefix("aiomr-new-"))
            os.rename(unlocked, self.path)
        except OSError as error:
            raise UsageError(
                f"cannot make a scratch folder in {parent} ({error}); choose another with scratch="
            ) from None
        self._numbers = count()
        self._holders = {0}
        self._remove = weakref.finalize(self, _remove_own, self.path, lock, os.getpid())

    def sweep_neighbours(self) -> None:
        """Remove this user's scratch folders whose owners have died."""
        with suppress(OSError), os.scandir(os.path.dirname(self.path)) as entries:
            for entry in entries:
                with suppress(OSError):  # still locked, or swept by another pool just now
                    if entry.name.startswith(_PREFIX) and entry.stat(follow_symlinks=False).st_uid == os.getuid():
                        _remove_own(entry.path, _lock(entry.path), os.getpid())

    def new_folder(self) -> ScratchFolder:
        number = next(self._numbers) + 1
        self._holders.add(number)
        return ScratchFolder(self, number)

    def release(self, holder: int = 0) -> None:
        self._holders.discard(holder)
        if not self._holders:
            self._remove()


class ScratchFolder:
    """One job's part of the scratch. `remove()` runs at the latest when this object is collected."""

    def __init__(self, scratch: Scratch, number: int) -> None:
        self.path = os.path.join(scratch.path, str(number))
        self.remove = weakref.finalize(self, _remove_folder, self.path, scratch, number, os.getpid())

    def adopt(self, staging: str) -> None:
        """Have `staging` removed with this folder."""
        os.symlink(staging, os.path.join(self.path, "staging"))


def _lock(path: str) -> int:
    handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(handle)
        raise
    return handle


def _remove_own(path: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the finalizer, but not the folder
        with suppress(OSError):
            for name in os.listdir(path):
                _remove_staging(os.path.join(path, name))
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def _remove_folder(path: str, scratch: Scratch, number: int, owner: int) -> None:
    if os.getpid() == owner:
        _remove_staging(path)
        shutil.rmtree(path, ignore_errors=True)
        scratch.release(number)


def _remove_staging(folder: str) -> None:
    with suppress(OSError):
        staging = os.readlink(os.path.join(folder, "staging"))
        if os.path.basename(staging).startswith(STAGING_MARK):
            remove_staging(staging)


def note_replacement(staging: str, output: Path, disposable: list[str]) -> None:
    """Record that the folder `output` is about to be moved into `staging`, and which paths in it may be deleted."""
    draft = Path(staging, f"{_NOTE}.new")
    draft.write_text(json.dumps([str(output), disposable]))
    draft.rename(Path(staging, _NOTE))


def remove_staging(staging: str) -> None:
    """Remove a staging folder, at whatever point its job stopped. If a user's file cannot be saved, it all stays."""
    with suppress(OSError, ValueError):
        if (note := Path(staging, _NOTE)).exists():
            output, disposable = json.loads(note.read_text())
            _rescue(Path(staging), Path(output), set(disposable))
        shutil.rmtree(staging)


def _rescue(staging: Path, output: Path, disposable: set[str]) -> None:
    """Put back an earlier output that nothing has replaced, or else any file that was put in it at the last moment."""
    if (staging / ASIDE).exists() and not os.path.lexists(output):
        (staging / ASIDE).rename(output)
    for folder in filter(Path.exists, (staging / READY, staging / ASIDE)):
        _dissolve(folder, "", output, disposable)


def _dissolve(root: Path, within: str, output: Path, disposable: set[str]) -> None:
    """Remove a folder of an earlier output, but move what is not disposable to the same place in `output`."""
    with os.scandir(root / within) as scan:
        entries = list(scan)
    for entry in entries:
        if (path := within + entry.name) in disposable:
            remove_entry(root / path)
        elif is_partition(entry):
            _dissolve(root, f"{path}/", output, disposable)
        elif not os.path.lexists(output / path):
            (output / within).mkdir(parents=True, exist_ok=True)
            (root / path).rename(output / path)
    (root / within).rmdir()


def remove_entry(path: Path) -> None:
    """Remove a file or a folder, if it is still there."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
