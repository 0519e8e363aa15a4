"""Lists the objects that one object refers to, in terms that mean the same in the host and in a worker.

A *trail* is a sequence of such references, which leads from a module's globals to an object. It lets a worker find its
own version of an object that the host could not pickle.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, Literal, NamedTuple


class Reference(NamedTuple):
    """One way to get from an object to another that it holds."""

    kind: Literal["item", "attribute", "variable"]
    name: Any


def references(obj: Any) -> dict[Reference, Any]:
    """The items, attributes and variables of an object. A function's globals are left out: they are its module's."""
    attributes = dict(vars(obj)) if hasattr(obj, "__dict__") else {}
    found: dict[Reference, Any] = {}
    if isinstance(obj, dict):
        found = {Reference("item", key): value for key, value in obj.items()}
    elif isinstance(obj, list | tuple):
        found = {Reference("item", at): value for at, value in enumerate(obj)}
    elif isinstance(obj, FunctionType):
        code, defaults = obj.__code__, obj.__defaults__ or ()
        variables = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults)))
        variables |= {name: value for name, _, value in closure_of(obj)}
        found = {Reference("variable", name): value for name, value in (variables | (obj.__kwdefaults__ or {})).items()}
    elif isinstance(obj, MethodType):
        found = {Reference("variable", "self"): obj.__self__, Reference("variable", obj.__name__): obj.__func__}
    elif isinstance(obj, BuiltinMethodType):
        found = {Reference("variable", "self"): obj.__self__}
    elif isinstance(obj, partial):
        attributes |= {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    elif isinstance(obj, staticmethod | classmethod):
        attributes |= {"__func__": obj.__func__}
    elif isinstance(obj, property):
        attributes |= {"fget": obj.fget, "fset": obj.fset, "fdel": obj.fdel}
    elif not isinstance(obj, type):
        attributes |= {name: getattr(obj, name, None) for name in slots_of(type(obj))}
    return found | {Reference("attribute", name): value for name, value in attributes.items()}


def closure_of(function: FunctionType) -> Iterator[tuple[str, CellType, Any]]:
    """Yield the name, cell and value of each variable that a function takes from an enclosing one."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # the variable has not been assigned
            yield name, cell, cell.cell_contents


def slots_of(kind: type) -> list[str]:
    """The names in the `__slots__` of a class and of its bases."""
    return [each.__name__ for cls in kind.__mro__ for each in vars(cls).values() if type(each) is MemberDescriptorType]


def follow(namespace: Mapping[str, Any], trail: Sequence[Reference], missing: object) -> Any:
    """Return the object at the end of a trail that starts among a module's globals, or `missing` if there is none."""
    found = namespace.get(trail[0].name, missing)
    for step in trail[1:]:
        found = missing if found is missing else references(found).get(step, missing)
    return found
