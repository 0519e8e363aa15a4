"""Paths as Hadoop takes them: URIs, lists with commas, and globs with {a,b}."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from aiomr.errors import Error, InputNotFound, brief

_REMOTE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://|hdfs:/")
_LOCAL = re.compile(r"^file:(//(localhost)?(?=/))?")
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_HIDDEN = ("_", ".")


def local_path(given: str, error: type[Error]) -> str:
    if given.startswith("file:"):
        return _LOCAL.sub("", given)
    if _REMOTE.match(given):
        raise error(
            f"{given} is not on this machine, and aiomr uses only local files. "
            "Give a local path; `hadoop fs -get` and `hadoop fs -put` copy from and to a cluster"
        )
    return given


def split_list(paths: str) -> list[str]:
    """At the commas that are not within braces."""
    pieces, depth = [""], 0
    for character in paths:
        depth = max(depth + (character == "{") - (character == "}"), 0)
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece for piece in pieces if piece]


def input_files(pattern: str, *, recursive: bool, skip_folders: bool) -> Iterator[str]:
    """The files that one input names. Names that start with `_` or `.` are left out."""
    path = local_path(pattern, InputNotFound)
    matches = [path] if os.path.exists(path) else sorted({each for one in _expand(path) for each in glob.glob(one)})
    visible = [match for match in map(os.path.abspath, matches) if not os.path.basename(match).startswith(_HIDDEN)]
    if not visible:
        problem = "matches no file" if glob.has_magic(path) or "{" in path else "does not exist"
        problem = "is hidden, as its name starts with _ or a dot" if matches else problem
        raise InputNotFound(f"the input {brief(pattern)} {problem} (from {os.getcwd()})")
    for match in visible:
        yield from _files_in(match, recursive, skip_folders) if os.path.isdir(match) else [match]


def _expand(pattern: str) -> list[str]:
    """The globs that `pattern` stands for, in Python's notation."""
    if braces := _INNERMOST_BRACES.search(pattern):
        before, after = pattern[: braces.start()], pattern[braces.end() :]
        return [each for choice in braces[1].split(",") for each in _expand(before + choice + after)]
    return [re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), pattern.replace("[^", "[!"))]


def _files_in(folder: str, recursive: bool, skip_folders: bool) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.startswith(_HIDDEN):
            continue
        if not os.path.isdir(path := os.path.join(folder, name)):
            yield path
        elif recursive:
            yield from _files_in(path, recursive, skip_folders)
        elif not skip_folders:
            raise InputNotFound(
                f"the input folder {folder} holds a folder, {name}. "
                "To read everything below it, add -D mapreduce.input.fileinputformat.input.dir.recursive=true"
            )
