"""Where one attempt writes its share of a job's output."""

from __future__ import annotations

import os

from aiomr.storage.files import File


class OutputFolder(str):
    """The folder in which one attempt writes its files of a job's output."""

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
