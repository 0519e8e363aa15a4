"""Decide whether a name is a place where an output can be published."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from aiomr import system
from aiomr.errors import UsageError, brief
from aiomr.storage.urls import from_file_url, shown

_SCHEME = re.compile(r"\s*(?:\w+::)*[a-zA-Z][\w+.-]*:")  # with any that fsspec chains before it
_ROOM_FOR_NAMES = 80  # of a staging folder and a part within it, in bytes


def local_path(given: str, what: str) -> str:
    """Return the path that a user's name stands for. A `file:` URL is converted, and any other URL is refused."""
    given = from_file_url(given)
    # pathlib turns "s3://bucket" into "s3:/bucket", and may then put the working folder in front of it.
    names = given.split("/")
    schemes = [index for index, name in enumerate(names) if _SCHEME.fullmatch(name)]
    if "://" in given or any(index == 0 or not os.path.isdir("/".join(names[: index + 1])) for index in schemes):
        if what == "output":
            raise UsageError(f"the output {shown(given)} is a URL within a local path. Give the URL alone, as a str")
        raise UsageError(f"the {what} {shown(given)} is a URL, but it must be on a file system. Give a local path")
    if not given or "\0" in given:
        raise UsageError(f"the {what} needs a name, and {brief(given)} cannot be one")
    return os.path.expanduser(given)


def nearest_parent(path: Path) -> Path:
    """Return the innermost of the path's parents that exists."""
    return next((parent for parent in path.parents if os.path.lexists(parent)), path)


def why_not_creatable(path: Path) -> str | None:
    """Say why no folder could be renamed to `path`, or return None if one could."""
    home = nearest_parent(path)
    if not os.path.isdir(home):
        return f"{home} is not a folder"
    if not os.access(home, os.W_OK | os.X_OK):
        return f"the folder {home} is read-only"
    longest = max((len(os.fsencode(name)) for name in path.relative_to(home).parts), default=0)
    if 0 < os.pathconf(home, "PC_NAME_MAX") < longest:
        return "its name is too long"
    if 0 < os.pathconf(home, "PC_PATH_MAX") < len(os.fsencode(path)) + _ROOM_FOR_NAMES:
        return "its path is too long"
    return None


def why_not_movable(folder: Path) -> str | None:
    """Say why an existing folder could not make way for another, or return None if it could."""
    if system.is_mount_point(folder):
        return "is a mount point"
    if Path(os.path.realpath(os.curdir)).is_relative_to(folder):
        return "is the working folder, or holds it"
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        return "is read-only"
    parent = folder.parent.stat()
    if parent.st_mode & stat.S_ISVTX and os.geteuid() not in (0, parent.st_uid, folder.stat().st_uid):
        return "belongs to another user"
    return None
