"""Hadoop's notation for paths: URIs, lists with commas, and globs with {a,b}. `storage.listing` does the listing."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from aiomr.errors import Error, InputNotFound, brief
from aiomr.storage.access import Storage
from aiomr.storage.listing import HIDDEN, Listed, Search
from aiomr.storage.urls import absolute, is_remote, is_url, scheme_of, shown

_LOCAL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?!//))")
_INNERMOST_BRACES = re.compile(r"(?<!\\)\{([^{}]*)\}")


def local_path(given: str, error: type[Error]) -> str:
    """Strip `file:` from a path, or raise `error` if it is remote. As in Hadoop, %-escapes are left as they are."""
    if scheme := _LOCAL.match(given):
        return given[scheme.end() :]
    if is_url(given):
        raise error(
            f"{shown(given)} is not on this machine, as it must be. "
            "Give a local path; `hadoop fs -get` and `hadoop fs -put` copy from and to a cluster"
        )
    return given


def path_or_url(given: str, error: type[Error]) -> str:
    """Like `local_path`, but a URL is left for fsspec. Arrow can reach HDFS only where Hadoop is installed."""
    has_hadoop = "HADOOP_HOME" in os.environ or "ARROW_LIBHDFS_DIR" in os.environ
    is_reachable = is_remote(given) and not _LOCAL.match(given) and (has_hadoop or scheme_of(given) != "hdfs")
    return given if is_reachable else local_path(given, error)


def split_list(paths: str) -> list[str]:
    """Split a list of paths at the commas that are not within braces."""
    pieces, depth = [""], 0
    for character in paths:
        depth = max(depth + (character == "{") - (character == "}"), 0)
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece for piece in pieces if piece]


class HadoopSearch(Search):
    """The search for the files of one `-input`.

    Hadoop never reads a file or folder whose own name is hidden, however it is asked for, but a glob may lead
    through hidden folders. `**` means no more than `*`.
    """

    def __init__(self, given: str, storage: Storage, *, recursive: bool, skip_folders: bool) -> None:
        super().__init__(absolute(path_or_url(given, InputNotFound), None), storage)
        self._recursive, self._skip_folders = recursive, skip_folders

    def matches(self) -> list[str]:
        folder, parts = self.tree.start_of(self.given)
        is_local = not is_url(self.given)
        exists = os.path.lexists if is_local else self.tree.exists
        # Take the leading folders that exist literally, so that a brace or * in their names is not read as a glob.
        while parts and exists(longer := os.path.join(folder, parts[0])):
            folder, parts = longer, parts[1:]
        globs = [each.split(os.sep) for each in _expand(os.sep.join(parts))] if parts else []
        found = {match for each in globs for match in self._matching_from(folder, each)} if parts else {folder}
        if not found or not (parts or exists(folder)):
            problem = "matches no file" if glob.has_magic(self.given) or "{" in self.given else "does not exist"
            raise InputNotFound(f"the input {brief(self.shown)} {problem}{self.tree.where(os.curdir)}")
        paths = sorted(map(os.path.abspath, found) if is_local else found)
        if not (visible := [path for path in paths if not os.path.basename(path.rstrip("/")).startswith(HIDDEN)]):
            raise InputNotFound(f"the input {brief(self.shown)} is hidden. {self.how_to_read(paths[0])}")
        return visible

    def _matching_from(self, folder: str, parts: list[str]) -> Iterator[str]:
        if not folder and not parts[0] and parts[1:]:  # an absolute path within braces
            folder, parts = os.sep, parts[1:]
        return self.matching(folder, parts) if self.tree.is_folder(folder) else iter(())

    def asks_for(self, part: str, name: str) -> bool:
        return part != "**"  # no glob has this part: it stands for the descent into an input folder

    def inside(self, folder: str) -> Iterator[Listed]:
        folders = self.folders_from(folder, set()) if self._recursive else [folder]
        files = [file for each in folders for file in Search.inside(self, each)]
        return iter(sorted(files, key=lambda file: file[0].split(os.sep)))

    def meet_subfolder(self, path: str) -> None:
        if self._recursive:
            return
        if not self._skip_folders:
            super().meet_subfolder(path)
        self.passed_over.append(path)

    def how_to_descend(self, folder: str) -> str:
        return "To read everything below it, add -D mapreduce.input.fileinputformat.input.dir.recursive=true"

    def how_to_read(self, passed_over: str) -> str:
        if os.path.basename(passed_over).startswith(HIDDEN):
            return "Hadoop reads no name that starts with _ or a dot, so rename it"
        return self.how_to_descend(passed_over)


def _expand(pattern: str) -> list[str]:
    """Expand the braces of a Hadoop glob, and translate each result to Python's notation."""
    if braces := _INNERMOST_BRACES.search(pattern):
        before, after = pattern[: braces.start()], pattern[braces.end() :]
        return [each for choice in braces[1].split(",") for each in _expand(before + choice + after)]
    plain = re.sub(r"(?<!\\)\*+", "*", pattern).replace("[^", "[!")
    return [re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), plain)]
