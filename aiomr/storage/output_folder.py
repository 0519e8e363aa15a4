"""Where one attempt writes its share of a job's output."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence

from aiomr.storage.access import Storage
from aiomr.storage.files import File
from aiomr.storage.objects import concurrently
from aiomr.storage.staging import StagedFile
from aiomr.storage.urls import is_remote

_SMALL_BYTES = 1 << 20


class OutputFolder(str):
    """The folder in which one attempt writes its files of a job's output. It is always on a file system."""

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


class Draft:
    """An attempt's files on their way to `target`, its folder among the output's staged files.

    On a disk they are written there at once. For a store they are written in `scratch`, and uploaded when they are
    finished. So a format may seek, read back and rename as usual, and an upload that fails can be made again.
    """

    def __init__(self, target: str, scratch: str, storage: Storage) -> None:
        self._target, self._storage = str(target), storage
        self.folder = OutputFolder(os.path.join(scratch, "output") if is_remote(target) else target)

    def hand_in(
        self, paths: Sequence[str], *, alone: bool = False, meanwhile: Callable[[], object] = lambda: None
    ) -> list[str]:
        """Stage these files and, unless `alone`, all others in the folder. Returns where those of `paths` are then."""
        if self.folder == self._target:
            return list(map(str, paths))
        store = self._storage.store(self._target)

        def url_of(path: str) -> str:
            return f"{self._target}/{os.path.relpath(path, self.folder)}"

        def upload(file: File) -> None:
            StagedFile.at(url_of(file), store).copy_from(file)

        sizes = {file: file.size() for file in (map(File, paths) if alone else self.folder.files().values())}
        concurrently(upload, [file for file, size in sizes.items() if size <= _SMALL_BYTES], meanwhile)
        # Each upload holds some of its file in memory, and a large one makes several requests at once by itself.
        concurrently(upload, [file for file, size in sizes.items() if size > _SMALL_BYTES], meanwhile, most=2)
        shutil.rmtree(self.folder, ignore_errors=True)
        return list(map(url_of, paths))
