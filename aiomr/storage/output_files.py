"""Tell the files that a job wrote from those that a user has put beside them.

`_SUCCESS` must be empty, or Polars and DuckDB would read it as data. The list of a job's parts is therefore kept in
an extended attribute of that file. A copy of the folder may lack the attribute, as may an output of an older
release. The parts are then known by their names, which all have one form.
"""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from aiomr import system

SUCCESS = "_SUCCESS"
_ATTRIBUTE = "user.aiomr.parts"
_PART = re.compile(r"part-(\d{5,})((?:\.\w+)*)")
# File managers make these unasked.
_LITTER = re.compile(r"\.DS_Store|\.localized|\.directory|(?i:Thumbs\.db|ehthumbs\.db|desktop\.ini)|\._.+")
# These describe one file, and are stale without it: Hadoop's checksum, and the index of an LZO file.
_COMPANION = re.compile(r"\.(.+)\.crc|(.+\.lzo)\.index")
_CHECKPOINTS = ".ipynb_checkpoints"  # Jupyter copies a file there when it is opened


def mark_success(folder: Path, parts: Iterable[str]) -> None:
    """Write `_SUCCESS`, with the names of the parts."""
    (folder / SUCCESS).touch()
    system.set_attribute(folder / SUCCESS, _ATTRIBUTE, zlib.compress(os.fsencode("\0".join(parts))))


def sort_out(folder: Path) -> tuple[list[str], list[str]]:
    """Return the names in a folder that may be deleted with an earlier output, and the names that may not."""
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    files = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    is_output = SUCCESS in files and not (folder / SUCCESS).stat().st_size
    written = {SUCCESS, *_parts(folder, files)} if is_output else set()

    def is_disposable(entry: os.DirEntry[str]) -> bool:
        if entry.name == _CHECKPOINTS and entry.is_dir(follow_symlinks=False):
            return all(name.replace("-checkpoint", "") in written for name in os.listdir(entry))
        companion = _COMPANION.fullmatch(entry.name)
        described = companion[1] or companion[2] if companion else entry.name
        return entry.is_file(follow_symlinks=False) and (described in written or bool(_LITTER.fullmatch(entry.name)))

    disposable = {entry.name for entry in entries if is_disposable(entry)}
    return sorted(disposable), [entry.name for entry in entries if entry.name not in disposable]


def _parts(folder: Path, files: list[str]) -> list[str]:
    if listed := system.get_attribute(folder / SUCCESS, _ATTRIBUTE):
        return os.fsdecode(zlib.decompress(listed)).split("\0")
    forms = {name: (len(match[1]), match[2]) for name in files if (match := _PART.fullmatch(name))}
    commonest = [form for form, _ in Counter(forms.values()).most_common(1)]
    return [name for name, form in forms.items() if form in commonest]
