"""The functions that a shipment's pickle calls to rebuild functions and classes in a worker."""

from __future__ import annotations

import abc
import enum
import functools
import marshal
import types
from collections.abc import Callable, Collection
from contextlib import ExitStack
from itertools import filterfalse
from typing import Any

from aiomr.shipping import values

# Python makes these along with the class, so they are never copied, replaced or removed.
MADE_WITH_THE_CLASS = frozenset({"__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__annotations_cache__"})
_PLAIN_METACLASSES = ("builtins", "abc", "enum", "typing", "typing_extensions")


def ignore(*_: object) -> None:
    """Do nothing. A pickle calls this with arguments that it needs only for the effects of loading them."""


def last(*values: Any) -> Any:
    """Return the last argument. A pickle calls this to load the others first."""
    return values[-1]


def new_cell() -> types.CellType:
    return types.CellType()


def new_function(code: bytes, module: types.ModuleType, cells: tuple[types.CellType, ...] | None) -> types.FunctionType:
    return types.FunctionType(marshal.loads(code), vars(module), None, None, cells)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def has_foreign_metaclass(cls: type, is_own: Callable[[type], bool]) -> bool:
    """Whether a library's metaclass helped to build the class, in which case a copy of its attributes may not work."""
    return next(filterfalse(is_own, type(cls).__mro__)).__module__ not in _PLAIN_METACLASSES


def new_class(metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Make an empty class.

    The user's metaclass and `__init_subclass__` are not called. They ran in the host, and what they did is shipped.
    """
    maker: Any = next(filterfalse(values.has_token, metaclass.__mro__))
    if maker.__module__ in _PLAIN_METACLASSES:  # those of Enum and NamedTuple would look for members or fields
        maker = abc.ABCMeta if issubclass(maker, abc.ABCMeta) else type
    with ExitStack() as restore:
        for base in {each for parent in bases for each in parent.__mro__ if values.has_token(each)}:
            if hook := vars(base).get("__init_subclass__"):
                type.__delattr__(base, "__init_subclass__")
                restore.callback(type.__setattr__, base, "__init_subclass__", hook)
        made: type = maker.__new__(metaclass, name, bases, body)
        return made


def is_slot(cls: type, value: object) -> bool:
    return isinstance(value, types.MemberDescriptorType) and value.__objclass__ is cls


def prune(cls: type, names: Collection[str]) -> None:
    """Remove the attributes that the host's class lacks, such as those that an earlier task has added."""
    for name, value in list(vars(cls).items()):
        if not (name in names or name in MADE_WITH_THE_CLASS or is_slot(cls, value)):
            type.__delattr__(cls, name)


def member(cls: Any, name: str | None, value: Any, plain_type: Any, arguments: tuple[Any, ...]) -> enum.Enum:
    """Make an Enum's member, or return the one that the worker already has, because a broadcast may hold that."""
    found: Any = vars(cls).get("_member_map_", {}).get(name)
    if found is None and issubclass(cls, enum.Flag):
        found = vars(cls).get("_value2member_map_", {}).get(value)
    if found is None:
        found = plain_type.__new__(cls, *arguments)
    vars(found).update(_name_=name, _value_=value)
    return found  # type: ignore[no-any-return]


def with_attributes(make: Callable[..., Any], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    """Return a reduction that calls `make`, and then fills the result's `__dict__` without running its code."""
    return make, arguments, attributes, None, None, _update_attributes


def _update_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
