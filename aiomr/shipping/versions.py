"""Tells one version of an installed library, or of a file, from another without importing or reading it."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from aiomr.shipping.ownership import is_own_path
from aiomr.shipping.sources import find_spec


def library_versions(modules: Iterable[str]) -> list[str]:
    """Return marks that change when any of these modules is installed anew. The user's own are passed over."""
    marks, records = set[str](), dict[str, list[str]]()
    for name in modules:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "aiomr":  # their versions are counted elsewhere
            continue
        if package not in records:
            records[package] = _records_of(package)
        if records[package]:
            marks.update(records[package])
        elif (spec := find_spec(name)) and spec.has_location and not is_own_path(name, str(spec.origin)):
            marks.add(file_version(str(spec.origin)))
    return sorted(marks)


def _records_of(package: str) -> list[str]:
    """Hash the installer's list of a package's files, which differs even between two builds of one version."""
    spec = find_spec(package)
    if not (spec and spec.has_location and spec.origin):
        return []
    folder = Path(spec.origin).parents[spec.submodule_search_locations is not None]
    names = os.listdir(folder) if folder.is_dir() else []
    found = (folder / name / "RECORD" for name in names if name.lower().startswith(f"{package.lower()}-"))
    return [hashlib.sha256(record.read_bytes()).hexdigest() for record in found if record.is_file()]


def file_version(path: str) -> str:
    """Return a mark that changes whenever the file is written or replaced. A module in a zip has the zip's."""
    status = next(each for each in (Path(path), *Path(path).parents) if each.exists()).stat()
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
