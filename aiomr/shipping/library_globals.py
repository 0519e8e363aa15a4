"""Finds the objects of libraries that must be referred to, because a copy would behave differently.

A sentinel such as `dataclasses.MISSING` has nothing but its identity. A copy of a global random generator would draw
the same numbers in every task.
"""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any

from aiomr.shipping.generators import is_generator_type
from aiomr.shipping.ownership import is_own_module


def is_sentinel(obj: object) -> bool:
    """Whether the object may be known only by its identity: it has no attributes, or is `os.environ`."""
    kind = type(obj)
    return (
        kind is object
        or obj is os.environ
        or (kind.__bases__ == (object,) and kind.__dictoffset__ != 0 and not vars(obj))
    )


def library_global(obj: object) -> tuple[ModuleType, str] | None:
    """Return the library's module that has this sentinel or generator among its globals, and its name there."""
    if type(obj) is object or is_generator_type(type(obj)):
        return _anywhere(len(sys.modules)).get(id(obj), (obj, None))[1]
    return next(((module, name) for module, name, value in _globals_of(type(obj).__module__) if value is obj), None)


def _globals_of(library: str) -> list[tuple[ModuleType, str, Any]]:
    module = sys.modules.get(library)
    if type(module) is not ModuleType or is_own_module(library):
        return []
    return [(module, name, value) for name, value in list(vars(module).items())]


@lru_cache(maxsize=1)
def _anywhere(modules_loaded: int) -> dict[int, tuple[object, tuple[ModuleType, str] | None]]:
    """Index by id the libraries' plain `object()` sentinels and generators. The index keeps each one alive.

    This takes milliseconds, so it is cached until the number of imported modules changes.
    """
    everything = [each for library in list(sys.modules) for each in _globals_of(library)]
    kinds = {kind for kind in {type(value) for _, _, value in everything} if kind is object or is_generator_type(kind)}
    return {id(value): (value, (module, name)) for module, name, value in reversed(everything) if type(value) in kinds}
