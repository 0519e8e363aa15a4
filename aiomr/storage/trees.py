"""What a search needs to know of files and folders, on a disk or in a store."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from aiomr.errors import InputError, InputNotFound, brief
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import FOLDER, Entry, Store, StoreError, StoreUnavailable, in_parallel
from aiomr.storage.urls import split_member

_MAGIC = re.compile(r"[*?[{\\]")  # in Python's globs, or in Hadoop's


class Status(NamedTuple):
    size: int
    version: int
    is_folder: bool
    identity: Hashable  # what all the names of one file have in common


class Tree:
    """The files of this machine."""

    def start_of(self, glob: str) -> tuple[str, list[str]]:
        """Return the folder from which a glob is matched, and the parts between the slashes of the rest."""
        root = os.sep if os.path.isabs(glob) else ""
        return root, glob.removeprefix(root).split(os.sep)

    def is_literal(self, path: str) -> bool:
        """Whether a path names something as it stands, whatever wildcards it seems to have."""
        return os.path.lexists(path)

    def exists(self, path: str) -> bool:
        """Like `os.path.lexists`, but a folder that may not be searched is an error, since it may hold input."""
        try:
            os.lstat(path)
        except PermissionError:
            raise InputError(f"the input folder {os.path.dirname(path)} cannot be read: permission denied") from None
        except (OSError, ValueError):
            return False
        return True

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path or os.curdir)

    def has_bytes(self, path: str) -> bool:
        return os.path.isfile(path) and os.path.getsize(path) > 0

    def leads_up(self, path: str) -> bool:
        """Whether this is a link to a folder that it lies in."""
        if not os.path.islink(path):
            return False
        target = os.path.realpath(path)
        return os.path.commonpath([target, os.path.realpath(os.path.dirname(path))]) == target

    def names(self, folder: str, part: str = "") -> list[str]:
        """List a folder, in order. Names that cannot match `part` of a glob may be left out."""
        try:
            return sorted(os.listdir(folder or os.curdir))
        except OSError as error:
            raise InputError(f"the input folder {folder or os.curdir} cannot be read: {error.strerror}") from None

    def expect(self, folders: Iterable[str], part: str) -> None:
        """Take note that `names` will be called for each of these. "**" stands for all the folders below them too."""

    def status(self, path: str) -> Status:
        try:
            found = os.stat(path)
        except (OSError, ValueError) as error:
            problem = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
            raise InputNotFound(f"the input {brief(path)} {problem}{self.hint(path)}") from None
        if not (is_folder := stat.S_ISDIR(found.st_mode)) and not stat.S_ISREG(found.st_mode):
            raise InputError(f"the input {path} is a pipe or a device. Save it to a file, or pass aiomr.items(lines)")
        if not os.access(path, os.R_OK):
            raise InputError(f"the input {path} cannot be read: permission denied")
        # Some network file systems give every file the number 0.
        identity = (found.st_dev, found.st_ino) if found.st_ino else os.path.realpath(path)
        return Status(found.st_size, found.st_mtime_ns, is_folder, identity)

    def full(self, path: str) -> str:
        """Return a path as users know it."""
        return path

    def listed(self, path: str) -> str:
        """Return a file's path in the form that `File` takes."""
        return path

    def where(self, path: str) -> str:
        """Say, for the end of a message, where a path was looked for."""
        return "" if os.path.isabs(path) else f" (from {os.getcwd()})"

    def hint(self, path: str) -> str:
        return f"{self.where(path)}. If it is a record and not a path, pass aiomr.items([...])"


class StoreTree(Tree):
    """A store's files, for the search of one URL. Paths are URLs, less any archive at their end.

    Nothing above the URL's first wildcard is listed, since that may be vast or forbidden.
    """

    def __init__(self, store: Store, url: str) -> None:
        self._store = store
        self._given, self._archive = split_member(url)
        self._top = self.start_of(self._given)[0]
        self._children: dict[str, dict[str, Entry]] = defaultdict(dict)  # by folder, with a slash at its end
        self._asked: dict[str, Entry | None] = {}  # what was learned without listing the folder above
        self._read: set[tuple[str, str]] = set()  # the folders that have been listed, each with the prefix asked for

    def start_of(self, glob: str) -> tuple[str, list[str]]:
        body = glob.index("://") + 3
        first = body if self._archive else (glob + "/").index("/", body) + 1
        if not self._store.has_folders or not (magic := _MAGIC.search(glob, first)):
            return glob, []
        cut = max(glob.rfind("/", 0, magic.start()) + 1, first)
        return glob[:cut], glob[cut:].split("/")

    def is_literal(self, path: str) -> bool:
        return not self.start_of(path)[1]  # `matching` tries each part as it stands

    def exists(self, path: str) -> bool:
        return self._entry(path) is not None

    def is_folder(self, path: str) -> bool:
        return (entry := self._entry(path)) is not None and entry.is_folder

    def has_bytes(self, path: str) -> bool:
        return (entry := self._entry(path)) is not None and entry.size > 0

    def leads_up(self, path: str) -> bool:
        return False

    def names(self, folder: str, part: str = "") -> list[str]:
        self.expect([folder], part)
        return sorted(self._children[os.path.join(folder, "")])

    def expect(self, folders: Iterable[str], part: str) -> None:
        is_deep = part == "**"
        prefix = part if is_deep else _MAGIC.split(part)[0] if self._store.has_prefixes else ""
        keys = (os.path.join(folder, "") for folder in folders)
        wanted = [key for key in keys if not self._has_read(key, prefix)]

        def listing(folder: str) -> list[tuple[str, Entry]]:
            return list(self._store.listing(self.full(folder), "" if is_deep else prefix, is_deep=is_deep))

        for folder, found in zip(wanted, in_parallel(listing, wanted)):
            self._read.add((folder, prefix))
            self._asked[folder] = FOLDER if found else self._asked.get(folder)
            for name, entry in found:
                self._note(folder, name, entry, is_deep=is_deep)

    def _has_read(self, folder: str, prefix: str) -> bool:
        covering = (prefix,) if prefix == "**" else (prefix, "", "**")
        return any((folder, each) in self._read for each in covering)

    def _note(self, folder: str, path: str, entry: Entry, *, is_deep: bool) -> None:
        """Take in a file or folder, by its path from `folder`, and the folders between the two."""
        parts = path.removesuffix("/").split("/") if path else []
        for depth, name in enumerate(parts, 1):
            if not name:
                raise InputError(f"the input {self.full(folder)}/ has a folder with no name. Rename what is in it")
            new = entry if depth == len(parts) and not path.endswith("/") else FOLDER
            old = self._children[folder].setdefault(name, new)
            if old.is_folder != new.is_folder and (old.size or new.size):
                raise InputError(f"the input {self.full(folder + name)} is both a file and a folder. Rename one")
            if new.is_folder:  # some tools mark a folder with an empty file of its name
                self._children[folder][name], folder = FOLDER, f"{folder}{name}/"
                self._read.update([(folder, "**")] * is_deep)

    def _entry(self, path: str) -> Entry | None:
        if path.endswith("/") and self._store.has_folders:
            if not self.is_literal(self._given) and path == self._top:
                return FOLDER  # if it is missing, nothing will match
            return FOLDER if self.names(path) or self._asked.get(path) or self._is_root(path) else None
        if len(path) > len(self._top):
            folder, name = path[: (cut := path.rindex("/") + 1)], path[cut:]
            if name not in self._children[folder]:
                self.expect([folder], "" if name == "**" else name)
            return self._children[folder].get(name)
        if path not in self._asked:
            try:
                entry = None if self._is_root(path) else self._store.entry(self.full(path))
            except StoreError as error:
                # Where a user may list only some folders, S3 answers "denied" for a file that does not exist.
                may_be_folder = self._store.has_prefixes and not isinstance(error, StoreUnavailable)
                if not may_be_folder or not (entry := self._entry(path + "/")):
                    raise
            if self._store.has_folders and not (entry and (entry.size or entry.is_folder)):
                entry = self._entry(path + "/") or entry
            self._asked[path] = entry
        return self._asked[path]

    def _is_root(self, path: str) -> bool:
        inside = path.partition("://")[2].rstrip("/")
        return self._store.has_folders and (not inside if self._archive else "/" not in inside)

    def status(self, path: str) -> Status:
        if (entry := self._entry(path)) is None:
            raise InputNotFound(f"the input {brief(self.full(path))} does not exist")
        return Status(entry.size, entry.version, entry.is_folder, self.full(path))

    def full(self, path: str) -> str:
        return path + self._archive

    def listed(self, path: str) -> str:
        return RemoteFile(self.full(path), self._store, self._entry(path))

    def where(self, path: str) -> str:
        return ""

    def hint(self, path: str) -> str:
        return ""
