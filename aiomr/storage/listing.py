"""Turn the paths, folders and globs that users name into a list of files.

A name that starts with `_` or `.` is *hidden*: folders and wildcards pass over it, because jobs keep their markers
and unfinished work under such names. An input in which all the data is hidden is an error.
"""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from glob import has_magic

from aiomr.errors import InputError, InputNotFound, brief
from aiomr.storage.urls import from_file_url, is_url

HIDDEN = ("_", ".")
Listed = tuple[str, os.stat_result]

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
    paths: Iterable[str], folder: str | None = None, search: Callable[[str], Search] | None = None
) -> Iterator[Listed]:
    """The files that the paths lead to, in the order named, and by name within a folder or a glob.

    A file that is reached in several ways comes once, under the first name that reaches it. Only a file or folder
    whose own path is given again is listed again. Relative paths start from `folder`, if that is given.
    """
    times_given: Counter[str] = Counter()
    seen: set[tuple[int, Hashable]] = set()
    for given in paths:
        path, repeat = os.path.expanduser(from_file_url(given)), 0
        if folder and folder != os.getcwd() and not is_url(path):
            path = os.path.join(folder, path)
        if os.path.lexists(path):
            repeat = times_given[absolute := os.path.abspath(path)]
            times_given[absolute] += 1
        files = [file for file in (search or Search)(path).files() if (repeat, _identity(*file)) not in seen]
        seen.update((repeat, _identity(*file)) for file in files)
        yield from files


class Search:
    """The search for the files of one path, folder or glob. Hadoop Streaming's rules are in a subclass."""

    def __init__(self, given: str) -> None:
        self.given = given
        self.passed_over: list[str] = []

    def files(self) -> list[Listed]:
        """List each file once. Raises if nothing matches, or if all the data is passed over."""
        if is_url(self.given):
            raise InputNotFound(
                f"the input {brief(self.given)} is a URL. Only local files can be read; copy it to this machine first"
            )
        matches, found = self.matches(), dict[Hashable, Listed]()
        for match in matches:
            for file in self.inside(match) if stat.S_ISDIR((status := _status(match)).st_mode) else [(match, status)]:
                found.setdefault(self.identity(file), file)
        if not found and (data := next(filter(_may_hold_data, self.passed_over), None)):
            problem = "there is nothing to read in" if matches else "no file matches"
            raise InputNotFound(
                f"{problem} {brief(self.given)}, because {data} is passed over. {self.how_to_read(data)}"
            )
        if not matches:
            raise InputNotFound(f"no file matches {brief(self.given)}{_hint(self.given)}")
        return list(found.values())

    def identity(self, file: Listed) -> Hashable:
        """What makes two of the files that were found count as one."""
        return _identity(*file)

    def matches(self) -> list[str]:
        """The files and folders that the input names."""
        if os.path.lexists(self.given) or not has_magic(self.given):
            return [self.given]
        root = os.sep if os.path.isabs(self.given) else ""
        parts = self.given.removeprefix(root).split(os.sep)
        matches = sorted(self.matching(root, [*parts, "*"] if parts[-1] == "**" else parts))
        # `**` has been through the folders already, and has taken the files that it wants from them.
        return [match for match in matches if not os.path.isdir(match)] if "**" in parts else matches

    def matching(self, folder: str, parts: list[str]) -> Iterator[str]:
        """The paths below `folder` that match a glob, which is given as the parts between its slashes."""
        part, *rest = parts
        literal = os.path.join(folder, part)
        if part == "**":
            paths = list(self.folders_from(folder, set()))
        elif _exists(literal) and (not rest or os.path.isdir(literal)):
            paths = [literal]
        else:
            fits = re.compile(fnmatch.translate(part)).match
            names = filter(fits, _names(folder)) if has_magic(part) else ()
            paths = self.visible(folder, names, part)
        for path in paths:
            if not rest:
                yield path
            elif os.path.isdir(path or os.curdir):
                yield from self.matching(path, rest)

    def folders_from(self, folder: str, visited: set[Hashable]) -> Iterator[str]:
        """The folder and all below it, each once. A link that leads back up is not followed."""
        if (identity := _identity(folder, _status(folder or os.curdir))) in visited:
            return
        visited.add(identity)
        yield folder
        for name in _names(folder):
            path = os.path.join(folder, name)
            if not self.hides(name, "**") and os.path.isdir(path) and not _leads_up(path):
                yield from self.folders_from(path, visited)

    def inside(self, folder: str) -> Iterator[Listed]:
        """The files of a folder that the input names."""
        for path in self.visible(folder, _names(folder), None):
            if stat.S_ISDIR((status := _status(path)).st_mode):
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
        folder, name = os.path.split(path)
        raise InputNotFound(f"the input folder {folder} holds a folder, {name}. {self.how_to_descend(folder)}")

    def how_to_descend(self, folder: str) -> str:
        return f"To read everything below it, use the glob {os.path.join(folder, '**')!r}"

    def how_to_read(self, passed_over: str) -> str:
        return "To read a name that starts with _ or a dot, give its path, or a glob such as '_*'"


class TableSearch(Search):
    """A search in which a folder that is named outright may be a partitioned table: a tree of `name=value` folders.

    For each file of such a table, `depths` gets the number of those folders above it.
    """

    def __init__(self, given: str, depths: dict[str, int]) -> None:
        super().__init__(given)
        self._depths = depths

    def identity(self, file: Listed) -> Hashable:
        # A file that is linked into two partitions stands for different rows in each.
        return super().identity(file), file[0] in self._depths and os.path.dirname(file[0])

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
                self._depths.setdefault(file[0], len(columns))
            yield file

    def _below(self, folder: str, columns: tuple[str, ...]) -> Iterator[tuple[Listed, tuple[str, ...]]]:
        """Yield each file below a folder, with the names of the columns that its folders stand for."""
        names = _names(folder)
        log = next((name for name in _TABLE_LOGS if name in names), None)
        for name in names:
            path = os.path.join(folder, name)
            column = name.partition("=")[0] if "=" in name and os.path.isdir(path) else ""
            # As in Spark, a column's name may start with an underscore.
            if self.hides(name, None) and not column.startswith("_"):
                self.passed_over.append(path)
            elif not stat.S_ISDIR((status := _status(path)).st_mode):
                yield (path, status), columns
            elif not column:
                self.meet_subfolder(path)
            elif column in columns:
                raise InputError(f"the input folder {path} gives the column {brief(column)} twice. Rename one folder")
            elif log:
                raise InputError(
                    f"the input folder {folder} is a {_TABLE_LOGS[log]} table, whose files may hold rows that were "
                    "deleted or replaced. Export it as plain files first"
                )
            else:
                yield from self._below(path, (*columns, column))


def _identity(path: str, status: os.stat_result) -> Hashable:
    """What all the names of one file have in common. Some network file systems give every file the number 0."""
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _leads_up(path: str) -> bool:
    if not os.path.islink(path):
        return False
    target = os.path.realpath(path)
    return os.path.commonpath([target, os.path.realpath(os.path.dirname(path))]) == target


def _may_hold_data(path: str) -> bool:
    is_marker = _MARKER.fullmatch(os.path.basename(path))
    return not is_marker and (os.path.isdir(path) or (os.path.isfile(path) and os.path.getsize(path) > 0))


def _exists(path: str) -> bool:
    """Like `os.path.lexists`, but a folder that may not be searched is an error, since it may hold input."""
    try:
        os.lstat(path)
    except PermissionError:
        raise InputError(f"the input folder {os.path.dirname(path)} cannot be read: permission denied") from None
    except (OSError, ValueError):
        return False
    return True


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or os.curdir))
    except OSError as error:
        raise InputError(f"the input folder {folder or os.curdir} cannot be read: {error.strerror}") from None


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
    where = "" if os.path.isabs(path) else f" (from {os.getcwd()})"
    return f"{where}. If it is a record and not a path, pass aiomr.items([...])"
