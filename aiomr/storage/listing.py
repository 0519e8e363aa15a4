"""Turn the paths, folders and globs that users name into a list of files.

A name that starts with `_` or `.` is *hidden*: folders and wildcards pass over it, because jobs keep their markers
and unfinished work under such names. An input in which all the data is hidden is an error.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from glob import has_magic

from aiomr.errors import InputError, InputNotFound, brief
from aiomr.storage.access import Storage
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import in_parallel
from aiomr.storage.trees import Status, StoreTree, Tree
from aiomr.storage.urls import WEB, absolute, from_file_url, is_remote, is_url, scheme_of, split_member

HIDDEN = ("_", ".")
Listed = tuple[str, Status]

_EXTENSION = re.compile(r".\.[^*?]")
# What Hadoop, Spark, file managers and Jupyter leave in a folder that has no data.
_MARKER = re.compile(
    r"_(SUCCESS|logs|(common_)?metadata|(started|committed)_.*)|\.(DS_Store|directory|ipynb_checkpoints|_.*|.*\.crc)"
)
# Their files have the extension of a table's parts, but are not its data.
_WORK_FOLDERS = {"_temporary", "_logs", "_delta_log", "_change_data", "_spark_metadata"}
# These tables keep files that are no longer part of them, and only their logs say which.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def list_files(
    paths: Iterable[str],
    folder: str | None = None,
    search: Callable[[str, Storage], Search] | None = None,
    storage: Storage | None = None,
) -> Iterator[Listed]:
    """The files that the paths lead to, in the order named, and by name within a folder or a glob.

    A file that is reached in several ways comes once, under the first name that reaches it. Only a file or folder
    whose own path is given again is listed again. Relative paths start from `folder`, if that is given.
    URLs are as `storage` shows them, and each file in a store comes as a `RemoteFile`.
    """
    storage, paths = storage or Storage(), list(paths)

    def files_of(path: str) -> list[Listed]:
        if isinstance(path, RemoteFile) and path.known:  # an earlier search has found it
            return [(path, Status(path.known.size, path.known.version, False, str(path)))]
        return (search or Search)(absolute(path, folder) if is_url(path) else path, storage).files()

    urls = list(dict.fromkeys(filter(is_remote, paths)))
    in_stores = dict(zip(urls, in_parallel(files_of, urls)))
    times_given: Counter[str] = Counter()
    seen: set[tuple[int, Hashable]] = set()
    for given in paths:
        if given in in_stores:
            found, own = in_stores[given], None if has_magic(given) and scheme_of(given) not in WEB else given
        else:
            path = os.path.expanduser(from_file_url(given))
            if folder and folder != os.getcwd():
                path = os.path.join(folder, path)
            found, own = files_of(path), os.path.abspath(path) if os.path.lexists(path) else None
        repeat = 0
        if own:
            repeat = times_given[own.rstrip("/")]
            times_given[own.rstrip("/")] += 1
        files = [file for file in found if (repeat, file[1].identity) not in seen]
        seen.update((repeat, status.identity) for _, status in files)
        yield from files


class Search:
    """The search for the files of one path, folder or glob. Hadoop Streaming's rules are in a subclass."""

    def __init__(self, given: str, storage: Storage) -> None:
        self.shown, self.given, self.tree = given, given, Tree()
        if is_url(given):
            self.given, self.tree = split_member(given)[0], StoreTree(storage.store(given), given)
        self.passed_over: list[str] = []

    def files(self) -> list[Listed]:
        """List each file once. Raises if nothing matches, or if all the data is passed over."""
        matches, found = self.matches(), dict[Hashable, Listed]()
        self.tree.expect(filter(self.tree.is_folder, matches), "")
        for match in matches:
            for file in self.inside(match) if (status := self.tree.status(match)).is_folder else [(match, status)]:
                found.setdefault(self.identity(file), file)
        if not found and (data := next(filter(self._may_hold_data, self.passed_over), None)):
            problem = "there is nothing to read in" if matches else "no file matches"
            reason = f"because {self.tree.full(data)} is passed over"
            raise InputNotFound(f"{problem} {brief(self.shown)}, {reason}. {self.how_to_read(data)}")
        if not matches:
            raise InputNotFound(f"no file matches {brief(self.shown)}{self.tree.hint(self.given)}")
        return [(self.tree.listed(path), status) for path, status in found.values()]

    def _may_hold_data(self, path: str) -> bool:
        return not _MARKER.fullmatch(os.path.basename(path)) and (
            self.tree.is_folder(path) or self.tree.has_bytes(path)
        )

    def identity(self, file: Listed) -> Hashable:
        """What makes two of the files that were found count as one."""
        return file[1].identity

    def matches(self) -> list[str]:
        """The files and folders that the input names."""
        if self.tree.is_literal(self.given) or not has_magic(self.given):
            return [self.given]
        root, parts = self.tree.start_of(self.given)
        matches = sorted(self.matching(root, [*parts, "*"] if parts[-1] == "**" else parts))
        # `**` has been through the folders already, and has taken the files that it wants from them.
        return [match for match in matches if not self.tree.is_folder(match)] if "**" in parts else matches

    def matching(self, folder: str, parts: list[str]) -> Iterator[str]:
        """The paths below `folder` that match a glob, which is given as the parts between its slashes."""
        part, *rest = parts
        literal = os.path.join(folder, part)
        if part == "**":
            paths = list(self.folders_from(folder, set()))
        elif self.tree.exists(literal) and (not rest or self.tree.is_folder(literal)):
            paths = [literal]
        else:
            fits = re.compile(fnmatch.translate(part)).match
            names = filter(fits, self.tree.names(folder, part)) if has_magic(part) else ()
            paths = self.visible(folder, names, part)
        if rest:
            self.tree.expect(filter(self.tree.is_folder, paths), rest[0])
        for path in paths:
            if not rest:
                yield path
            elif self.tree.is_folder(path):
                yield from self.matching(path, rest)

    def folders_from(self, folder: str, visited: set[Hashable]) -> Iterator[str]:
        """The folder and all below it, each once. A link that leads back up is not followed."""
        self.tree.expect([folder], "**")
        if (identity := self.tree.status(folder or os.curdir).identity) in visited:
            return
        visited.add(identity)
        yield folder
        for name in self.tree.names(folder):
            path = os.path.join(folder, name)
            if not self.hides(name, "**") and self.tree.is_folder(path) and not self.tree.leads_up(path):
                yield from self.folders_from(path, visited)

    def inside(self, folder: str) -> Iterator[Listed]:
        """The files of a folder that the input names."""
        for path in self.visible(folder, self.tree.names(folder), None):
            if (status := self.tree.status(path)).is_folder:
                self.meet_subfolder(path)
            else:
                yield path, status

    def visible(self, folder: str, names: Iterable[str], part: str | None) -> list[str]:
        """The paths of the names that are not passed over. `part` is the piece of a glob that has matched them."""
        paths: list[str] = []
        for name in names:
            (self.passed_over if self.hides(name, part) else paths).append(os.path.join(folder, name))
        return paths

    def hides(self, name: str, part: str | None) -> bool:
        return name.startswith(HIDDEN) and (part is None or not self.asks_for(part, name))

    def asks_for(self, part: str, name: str) -> bool:
        """Whether a hidden name that a part of the glob matches is wanted."""
        if not part.startswith(("*", "?", "[!")):
            return True
        names_extension = _EXTENSION.search(os.path.basename(self.given))
        return bool(names_extension) and name.startswith("_") and name not in _WORK_FOLDERS

    def meet_subfolder(self, path: str) -> None:
        """Deal with a folder that lies in a folder that the input names."""
        name = os.path.basename(path)
        folder = path.removesuffix(name) if path.endswith("://" + name) else os.path.dirname(path)
        raise InputNotFound(
            f"the input folder {self.tree.full(folder)} holds a folder, {name}. {self.how_to_descend(folder)}"
        )

    def how_to_descend(self, folder: str) -> str:
        return f"To read everything below it, use the glob {self.tree.full(os.path.join(folder, '**'))!r}"

    def how_to_read(self, passed_over: str) -> str:
        return "To read a name that starts with _ or a dot, give its path, or a glob such as '_*'"


class TableSearch(Search):
    """A search in which a folder that is named outright may be a partitioned table: a tree of `name=value` folders.

    For each file of such a table, `depths` gets the number of those folders above it.
    """

    def __init__(self, given: str, storage: Storage, depths: dict[str, int]) -> None:
        super().__init__(given, storage)
        self._depths = depths

    def identity(self, file: Listed) -> Hashable:
        # A file that is linked into two partitions stands for different rows in each.
        return super().identity(file), self.tree.full(file[0]) in self._depths and os.path.dirname(file[0])

    def inside(self, folder: str) -> Iterator[Listed]:
        if folder != self.given:
            yield from super().inside(folder)
            return
        first: tuple[str, tuple[str, ...]] | None = None
        for file, columns in self._below(folder, ()):
            first = first or (file[0], columns)
            if columns != first[1]:
                raise InputError(
                    f"the input folder {folder} is not one table: {first[0]} and {file[0]} do not lie in name=value "
                    f"folders of the same names. Move one of them. {self.how_to_descend(folder)}, which adds no columns"
                )
            if columns:
                self._depths.setdefault(self.tree.full(file[0]), len(columns))
            yield file

    def _below(self, folder: str, columns: tuple[str, ...]) -> Iterator[tuple[Listed, tuple[str, ...]]]:
        """Yield each file below a folder, with the names of the columns that its folders stand for."""
        names = self.tree.names(folder)
        if any("=" in name for name in names):
            self.tree.expect([folder], "**")
        if log := next((name for name in _TABLE_LOGS if name in names), None):
            raise InputError(
                f"the input folder {folder} is a {_TABLE_LOGS[log]} table, whose files may hold rows that were "
                "deleted or replaced. Export it as plain files first or, to read every stored row, name them by a glob"
            )
        for name in names:
            path = os.path.join(folder, name)
            column = name.partition("=")[0] if "=" in name and self.tree.is_folder(path) else ""
            # As in Spark, a column's name may start with an underscore.
            if self.hides(name, None) and not column.startswith("_"):
                self.passed_over.append(path)
            elif not (status := self.tree.status(path)).is_folder:
                yield (path, status), columns
            elif not column:
                self.meet_subfolder(path)
            elif column in columns:
                raise InputError(f"the input folder {path} gives the column {brief(column)} twice. Rename one folder")
            else:
                yield from self._below(path, (*columns, column))
