"""Tells the user's own code from that of installed libraries."""

from __future__ import annotations

import functools
import glob
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of a class's `__flags__`


@functools.cache
def _installation() -> list[Path]:
    """The folders that hold the standard library, this interpreter's packages and aiomr."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.path.dirname(__file__))]
    return [Path(folder).resolve() for folder in folders]


@functools.lru_cache(maxsize=256)
def _installed_names(folder: str) -> frozenset[str]:
    """The files and packages that an installer has put directly in `folder`, as `pip install --target` does."""
    records = glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))
    lines = (line for record in records for line in Path(record).read_text(errors="replace").splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


@functools.lru_cache(maxsize=4096)
def _is_in_installation(path: str) -> bool:
    return any(map(Path(path).resolve().is_relative_to, _installation()))


def holds_libraries(folder: str) -> bool:
    """Whether an entry of `sys.path` is a place that packages are installed in."""
    folder = os.path.abspath(folder)
    return _is_in_installation(folder) or bool(_installed_names(folder))


@functools.lru_cache(maxsize=4096)
def is_own_path(name: str, path: str) -> bool:
    """Whether the module `name`, whose file or folder is `path`, is Python source that no installer has copied."""
    if not (path.endswith(".py") or os.path.isdir(path)) or _is_in_installation(path):
        return False
    place = Path(path.removesuffix(os.sep + "__init__.py"))
    top = [place, *place.parents][: name.count(".") + 1][-1]
    return top.name not in _installed_names(str(top.parent))


def globals_of(name: object) -> dict[str, Any]:
    """The globals of the imported module of this name, or an empty dict if there is none."""
    return getattr(sys.modules.get(str(name)), "__dict__", {})


def is_imported(namespace: Mapping[str, Any]) -> bool:
    """Whether these globals are those of a module in `sys.modules`."""
    return globals_of(namespace.get("__name__")) is namespace


def is_own_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether the globals of a function belong to the user's code, or to no module that a worker could import."""
    name, spec = str(namespace.get("__name__")), namespace.get("__spec__")
    if name == "__main__" or not is_imported(namespace):
        return True
    if spec is None:  # code built the module: a library's code if it lies within a library, and otherwise the user's
        package = name.partition(".")[0]
        return name not in sys.stdlib_module_names and (package == name or is_own_module(package))
    if spec.has_location:
        return is_own_path(name, spec.origin)
    return any(is_own_path(name, folder) for folder in spec.submodule_search_locations or ())


def is_own_module(name: object) -> bool:
    """Whether a module of this name is imported, and is the user's own."""
    return bool(namespace := globals_of(name)) and is_own_namespace(namespace)


def can_be_run_again(namespace: Mapping[str, Any]) -> bool:
    """Whether a worker may run this module's source.

    It may not run a script, or a module that is still being imported, because that would submit the job again.
    """
    spec = namespace.get("__spec__")
    return (
        namespace.get("__name__") != "__main__"
        and is_imported(namespace)
        and getattr(spec, "has_location", False)
        and not getattr(spec, "_initializing", False)  # private: see tests/shipping/test_internals.py
    )


def find_by_name(module: object, qualified_name: str) -> Any:
    """What a dotted name leads to in a module, or None."""
    found: Any = module
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_named(definition: Any) -> bool:
    """Whether a class or function is found again by its module and name, which is how pickle refers to one."""
    module = sys.modules.get(getattr(definition, "__module__", None) or "")
    return find_by_name(module, getattr(definition, "__qualname__", "")) is definition


def is_definition(value: object) -> bool:
    """Whether the value is a function, a class or a module."""
    return issubclass(type(value), (FunctionType, type, ModuleType))  # `isinstance` would wake a lazy proxy


def is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_library_definition(definition: Any) -> bool:
    """Whether a worker gets this class or function by importing a library."""
    if isinstance(definition, type) and not is_written_in_python(definition):
        return True
    if is_own_module(definition.__module__):
        return False
    found: Any = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):  # with getattr, because libraries load some names lazily
        found = getattr(found, part, None)
    return found is definition
