"""Hadoop's distributed cache: puts the files and archives of `-files` and `-archives` in each task's folder."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from aiomr.errors import InputError, UsageError, brief
from aiomr.hadoop.paths import local_path
from aiomr.task_context import context

_LARGEST_COPY = 1 << 20
_ZIPS = (".zip", ".jar")
_TARS = (".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class DistributedCache:
    """Each dict maps a name in the task's folder to a path that every worker can read."""

    files: dict[str, str] = field(default_factory=dict)
    archives: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, files: Iterable[str | os.PathLike[str]], archives: Iterable[str | os.PathLike[str]]) -> Self:
        """Check the files and archives. Each is a path, or PATH#NAME to give it another name in the task's folder."""
        cache = cls()
        for listed, named in ((files, cache.files), (archives, cache.archives)):
            for given in [listed] if isinstance(listed, str | os.PathLike) else listed:
                name, path = _name_and_path(os.fspath(given))
                if (other := (cache.files | cache.archives).get(name, path)) != path:
                    raise UsageError(f"{other} and {path} would both be shipped as {name}. Rename one, as in PATH#NAME")
                named[name] = path
        return cache

    def localize(self, program: str) -> str:
        """Fill the running task's folder, and return its path. The task's mapper and combiner share the folder."""
        folder = Path(context().folder, "task")
        folder.mkdir(exist_ok=True)
        for name, path in (self.files | self.archives).items():
            if os.path.lexists(target := folder / name):
                continue
            if name in self.archives and path.lower().endswith(_ZIPS + _TARS):
                target.symlink_to(_unpacked(path))
            elif os.path.isfile(path) and (os.path.getsize(path) <= _LARGEST_COPY or target == folder / program):
                # A copy can be made executable, and a Python script then imports from the task's folder.
                shutil.copyfile(path, target)
                target.chmod(0o755)
            else:
                target.symlink_to(path)
        return str(folder)


def _name_and_path(given: str) -> tuple[str, str]:
    path, _, alias = (given, "", "") if os.path.exists(given) else given.partition("#")
    path = os.path.abspath(local_path(path, UsageError))
    if not os.path.exists(path):
        raise UsageError(f"{brief(given)} cannot be shipped, because {path} does not exist")
    name = alias or os.path.basename(path)
    if os.sep in name or name in ("", os.curdir, os.pardir):
        raise UsageError(f"{brief(given)} cannot be shipped as {brief(name)}. After #, give a name without a slash")
    return name, path


def _unpacked(archive: str) -> Path:
    """Return a folder with the archive's contents. The job's first task on a node unpacks it for all the others."""
    own = Path(context().folder)
    shared = own.with_name("archive-" + hashlib.sha256(os.fsencode(archive)).hexdigest()[:16])
    if shared.exists():
        return shared
    private = Path(tempfile.mkdtemp(dir=own))
    try:
        (_unzip if archive.lower().endswith(_ZIPS) else _untar)(archive, private)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"the archive {archive} cannot be unpacked: {error}") from None
    try:
        return private.rename(shared)
    except OSError:  # another task was quicker
        return private


def _entry_path(name: str) -> PurePosixPath:
    """Check that an archive's entry stays inside the folder that it is unpacked in."""
    path = PurePosixPath(name)
    if path.is_absolute() or os.pardir in path.parts:
        raise ValueError(f"its entry {brief(name)} would land outside the task's folder")
    return path


def _unzip(archive: str, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        for entry in opened.infolist():
            _entry_path(entry.filename)
            os.chmod(opened.extract(entry, folder), 0o755)
            context().keep_alive()


def _untar(archive: str, folder: Path) -> None:
    """Unpack a tar file. Its symbolic links may point anywhere, as a virtual environment's do.

    The links are made last, so that no entry is written through one.
    """
    links: dict[PurePosixPath, str] = {}

    def admit(entry: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        context().keep_alive()
        path = _entry_path(entry.name)
        if entry.issym():
            links[path] = entry.linkname
            return None
        return tarfile.data_filter(entry.replace(mode=entry.mode | stat.S_IXUSR, deep=False), destination)

    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter=admit)
    for path, target in links.items():
        if os.path.lexists(folder / path) or not links.keys().isdisjoint(path.parents):
            raise ValueError(f"it has entries behind the link {brief(str(path))}, maybe outside the task's folder")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(target)
