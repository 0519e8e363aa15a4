"""Tell the files that a job wrote from those that a user has put beside them.

`_SUCCESS` must be empty, or Polars and DuckDB would read it as data. The list of a job's parts is therefore kept in
an extended attribute of that file, or in S3 in its metadata. A copy of the folder may lack the list, as may an output
of an older release, or one with more parts than there is room to list.
The parts are then known by their names, which all have one form.
"""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from aiomr import system

SUCCESS = "_SUCCESS"
_ATTRIBUTE = "user.aiomr.parts"
_PART = re.compile(r"part-(\d{5,})((?:\.\w+)*)")
# File managers make these unasked.
LITTER = re.compile(r"\.DS_Store|\.localized|\.directory|(?i:Thumbs\.db|ehthumbs\.db|desktop\.ini)|\._.+")
# These describe one file, and are stale without it: Hadoop's checksum, and the index of an LZO file.
_COMPANION = re.compile(r"\.(.+)\.crc|(.+\.lzo)\.index")
_CHECKPOINTS = ".ipynb_checkpoints"  # Jupyter copies a file there when it is opened


def mark_success(folder: Path, parts: Iterable[str]) -> None:
    """Write `_SUCCESS`, with the names of the parts."""
    (folder / SUCCESS).touch()
    system.set_attribute(folder / SUCCESS, _ATTRIBUTE, packed(parts))


def packed(parts: Iterable[str]) -> bytes:
    """Return the list of parts as it is kept with `_SUCCESS`."""
    return zlib.compress(os.fsencode("\0".join(parts)))


def sort_out(files: Collection[str], *, is_output: bool, listed: bytes | None) -> tuple[list[str], list[str]]:
    """Return which of a folder's files may be deleted with an earlier output, and which may not.

    `files` are paths from that folder. It `is_output` if it has an empty `_SUCCESS`, with which `listed` was kept.
    """
    in_partitions = [path for path in files if all("=" in folder for folder in path.split("/")[:-1])]
    written = {SUCCESS, *_parts(in_partitions, listed)} if is_output else set()

    def is_disposable(path: str) -> bool:
        name = path.rpartition("/")[2]
        companion = _COMPANION.fullmatch(name)
        described = path.removesuffix(name) + (companion[1] or companion[2] if companion else name)
        return described in written or bool(LITTER.fullmatch(name))

    disposable = {path for path in in_partitions if is_disposable(path)}
    return sorted(disposable), sorted(path for path in files if path not in disposable)


def sort_out_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Like `sort_out`, for a folder on a disk, which may also hold links and other folders.

    The folders of partitions are not listed themselves, but their contents are, to any depth.
    """
    success = folder / SUCCESS
    is_output = success.is_file() and not success.is_symlink() and not success.stat().st_size
    entries = dict(_walk(folder, into_partitions=is_output))
    files = sorted(path for path, entry in entries.items() if entry.is_file(follow_symlinks=False))
    listed = system.get_attribute(success, _ATTRIBUTE) if is_output else None
    disposable = set(sort_out(files, is_output=is_output, listed=listed)[0])
    for path, entry in entries.items():
        if entry.name == _CHECKPOINTS and entry.is_dir(follow_symlinks=False):
            within = path.removesuffix(entry.name)
            if all(within + name.replace("-checkpoint", "") in disposable for name in os.listdir(entry)):
                disposable.add(path)
    return sorted(disposable), sorted(entries.keys() - disposable)


def _walk(folder: Path, *, into_partitions: bool = True, within: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each entry with its path from `folder`, but a partition's contents in place of its folder."""
    with os.scandir(folder / within) as scan:
        entries = list(scan)
    for entry in entries:
        if into_partitions and is_partition(entry):
            yield from _walk(folder, within=f"{within}{entry.name}/")
        else:
            yield within + entry.name, entry


def is_partition(entry: os.DirEntry[str]) -> bool:
    return "=" in entry.name and entry.is_dir(follow_symlinks=False)


def _parts(files: list[str], listed: bytes | None) -> list[str]:
    if listed:
        return os.fsdecode(zlib.decompress(listed)).split("\0")
    forms = {}
    for path in files:
        *partitions, name = path.split("/")
        if match := _PART.fullmatch(name):
            forms[path] = len(match[1]), match[2], *(each.partition("=")[0] for each in partitions)
    commonest = [form for form, _ in Counter(forms.values()).most_common(1)]
    return [path for path, form in forms.items() if form in commonest]
