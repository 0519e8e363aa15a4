"""Turn the paths, folders and globs that users name into a list of files."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from aiomr.errors import InputError, InputNotFound, brief


def list_files(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """In the order named; within a folder or a glob, by name. Names that start with `_` or `.` are left out."""
    for given in paths:
        path = os.path.expanduser(given)
        if os.path.lexists(path) or not glob.has_magic(path):
            yield from _expand(path)
            continue
        matches = [match for match in sorted(set(glob.glob(path, recursive=True))) if not _is_hidden(match, path)]
        if "**" in path:  # it lists the files within the folders too
            matches = [match for match in matches if not os.path.isdir(match)]
        if not matches:
            raise InputNotFound(f"no file matches {brief(given)}{_hint(given)}")
        for match in matches:
            yield from _expand(match)


def _is_hidden(match: str, pattern: str) -> bool:
    """Whether a wildcard has matched a name such as _SUCCESS, which the pattern does not ask for."""
    asked = [part for part in pattern.split(os.sep) if part.startswith("_")]
    return any(
        part.startswith("_") and not any(fnmatchcase(part, each) for each in asked) for part in match.split(os.sep)
    )


def _expand(path: str) -> Iterator[tuple[str, os.stat_result]]:
    status = _status(path)
    if not stat.S_ISDIR(status.st_mode):
        yield path, status
        return
    for name in sorted(os.listdir(path)):
        if not name.startswith(("_", ".")):
            inner = os.path.join(path, name)
            if stat.S_ISDIR((status := _status(inner)).st_mode):
                everything = os.path.join(path, "**")
                raise InputNotFound(
                    f"the input folder {path} holds a folder, {name}. "
                    f"To read everything below it, use the glob {everything!r}"
                )
            yield inner, status


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        raise InputNotFound(f"the input {brief(path)} {problem}{_hint(path)}") from None
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise InputError(f"the input {path} is a pipe or a device. Save it to a file, or pass aiomr.items(lines)")
    if not os.access(path, os.R_OK):
        raise InputError(f"the input {path} cannot be read: permission denied")
    return status


def _hint(path: str) -> str:
    if "://" in path:
        return ". Only local files can be read; copy it to this machine first"
    where = "" if os.path.isabs(path) else f" (from {os.getcwd()})"
    return f"{where}. If it is a record and not a path, pass aiomr.items([...])"
