"""Copies of the source files that a worker may have to run, taken in the host when a job is submitted."""

from __future__ import annotations

import importlib.util
import os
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


class Source(NamedTuple):
    file: str | None  # None for a package that has no __init__.py
    text: bytes
    folders: list[str] | None  # of a package
    edition: int = 0  # changes when the host reloads the module


def read_source(name: str) -> Source | None:
    """The source of one of the user's own modules, imported or not. It is None for any other name."""
    spec = _find(name)
    if spec is None or name == "__main__":
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if not any(is_own_path(name, path) for path in ([spec.origin] if spec.origin else folders or ())):
        return None
    try:
        text = spec.loader.get_data(spec.origin) if spec.origin else b""  # type: ignore[union-attr]
    except (AttributeError, OSError):
        return None
    return Source(spec.origin, text, folders, id(spec) if name in sys.modules else 0)


def _find(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the packages above the module."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    folders = None
    if package := name.rpartition(".")[0]:
        above = _find(package)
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


def package_of(name: str, source: Source) -> str:
    return name if source.folders is not None else name.rpartition(".")[0]


@lru_cache(maxsize=256)
def uses_of_source(text: bytes) -> Uses:
    try:
        with warnings.catch_warnings(action="ignore"):
            return uses_of(compile(text, "", "exec", dont_inherit=True))
    except (SyntaxError, ValueError):  # the worker reports it, if the module is ever imported
        return Uses()


def all_own_modules() -> Iterator[str]:
    """The user's modules that the host has imported, and every other module in the same packages."""
    for name in [name for name in list(sys.modules) if is_own_module(name)]:
        yield name
        namespace = vars(sys.modules[name])
        if "." not in name and "__path__" in namespace and isinstance(file := namespace.get("__file__"), str):
            for path in Path(file).parent.rglob("*.py"):
                relative = str(path.relative_to(Path(file).parent).with_suffix("")).replace(os.sep, ".")
                yield f"{name}.{relative}".removesuffix(".__init__")
