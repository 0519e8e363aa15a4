"""Copies of the source files that a worker may have to run, taken in the host when a job is submitted."""

from __future__ import annotations

import importlib.util
import marshal
import os
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from aiomr.shipping.bytecode import Import, Uses, uses_of
from aiomr.shipping.ownership import is_own_module, is_own_path


class ModuleSource(NamedTuple):
    """All that a worker needs to import one of the user's modules without reading its file."""

    file: str | None  # None for a package that has no __init__.py
    code: bytes  # marshalled
    folders: list[str] | None  # a package's `__path__`; None for any other module
    version: int = 0  # 0 unless the host has imported the module; it changes when the host reloads it
    values: bytes = b""  # a pickled dict of the host's small, plain globals, to be set after the code has run


# The code of each imported module as it was first read. A reload replaces the module's spec, and so is noticed.
_first_seen: dict[str, tuple[ModuleSpec, bytes]] = {}


def read_source(name: str) -> ModuleSource | None:
    """The source of one of the user's own modules, imported or not. It is None for any other name."""
    spec = find_spec(name)
    if spec is None or name == "__main__":
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if not any(is_own_path(name, path) for path in ([spec.origin] if spec.origin else folders or ())):
        return None
    try:
        if name not in sys.modules:
            return ModuleSource(spec.origin, _compiled(spec), folders)
        if _first_seen.get(name, (None,))[0] is not spec:
            _first_seen[name] = spec, _as_imported(spec) or _compiled(spec)
    except (AttributeError, OSError):
        return None
    return ModuleSource(spec.origin, _first_seen[name][1], folders, id(spec))


def _compiled(spec: ModuleSpec) -> bytes:
    return _compile(spec.loader.get_data(spec.origin) if spec.origin else b"", spec.origin or "")  # type: ignore[union-attr]


@lru_cache(maxsize=256)
def _compile(text: bytes, file: str) -> bytes:
    try:
        with warnings.catch_warnings(action="ignore"):
            return marshal.dumps(compile(text, file, "exec", dont_inherit=True))
    except (SyntaxError, ValueError) as error:  # put the error off, since the module may never be run
        return marshal.dumps(compile(f"raise SyntaxError({str(error)!r})", file, "exec"))


def _as_imported(spec: ModuleSpec) -> bytes | None:
    """Return the bytecode that Python cached on import, if the module's file has been saved again since then."""
    if sys.dont_write_bytecode or not spec.origin or not spec.cached:
        return None
    with suppress(OSError):
        cached, status = Path(spec.cached).read_bytes(), os.stat(spec.origin)
        # PEP 552 gives the header: the magic number, flags, and the source's time and size.
        is_by_time = cached.startswith(importlib.util.MAGIC_NUMBER + bytes(4))
        is_stale = cached[8:16] != struct.pack("<II", int(status.st_mtime) % 2**32, status.st_size % 2**32)
        if is_by_time and is_stale:
            import psutil

            if status.st_mtime > psutil.Process().create_time():
                return cached[16:]
    return None


def find_spec(name: str) -> ModuleSpec | None:
    """Find a module's spec. `importlib.util.find_spec` would import the packages above the module."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    folders = None
    if package := name.rpartition(".")[0]:
        above = find_spec(package)
        if not (folders := above.submodule_search_locations if above else None):
            return None
    for finder in sys.meta_path:
        with suppress(AttributeError, ImportError, KeyError, ValueError):
            if spec := finder.find_spec(name, folders):
                return spec
    return None


def modules_named(statement: Import, package: str | None) -> list[str]:
    """The modules that an import statement may load, outermost first. Its `names` may be submodules too."""
    try:
        name = importlib.util.resolve_name(statement.module, package)
    except ImportError:
        return []
    parts = name.split(".")
    return [".".join(parts[: at + 1]) for at in range(len(parts))] + [f"{name}.{each}" for each in statement.names]


@lru_cache(maxsize=256)
def uses_of_source(code: bytes) -> Uses:
    return uses_of(marshal.loads(code))


def all_own_modules() -> Iterator[str]:
    """The user's modules that the host has imported, and every other module in the same packages."""
    for name in [name for name in list(sys.modules) if is_own_module(name)]:
        yield name
        namespace = vars(sys.modules[name])
        if "." not in name and "__path__" in namespace and isinstance(file := namespace.get("__file__"), str):
            for path in Path(file).parent.rglob("*.py"):
                relative = str(path.relative_to(Path(file).parent).with_suffix("")).replace(os.sep, ".")
                yield f"{name}.{relative}".removesuffix(".__init__")
