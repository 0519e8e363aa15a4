"""The objects that one object holds, by steps that mean the same in the host and in a worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, Literal, NamedTuple


class Step(NamedTuple):
    kind: Literal["item", "attribute", "variable"]
    name: Any


def references(obj: Any) -> dict[Step, Any]:
    """A function's globals are left out, since they belong to its module."""
    attributes = dict(vars(obj)) if hasattr(obj, "__dict__") else {}
    found: dict[Step, Any] = {}
    if isinstance(obj, dict):
        found = {Step("item", key): value for key, value in obj.items()}
    elif isinstance(obj, list | tuple):
        found = {Step("item", at): value for at, value in enumerate(obj)}
    elif isinstance(obj, FunctionType):
        code, defaults = obj.__code__, obj.__defaults__ or ()
        variables = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults)))
        for name, cell in zip(code.co_freevars, obj.__closure__ or ()):
            with suppress(ValueError):  # the variable has not been assigned
                variables[name] = cell.cell_contents
        found = {Step("variable", name): value for name, value in (variables | (obj.__kwdefaults__ or {})).items()}
    elif isinstance(obj, MethodType):
        found = {Step("variable", "self"): obj.__self__, Step("variable", obj.__name__): obj.__func__}
    elif isinstance(obj, BuiltinMethodType):
        found = {Step("variable", "self"): obj.__self__}
    elif isinstance(obj, partial):
        attributes |= {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    elif isinstance(obj, staticmethod | classmethod):
        attributes |= {"__func__": obj.__func__}
    elif isinstance(obj, property):
        attributes |= {"fget": obj.fget, "fset": obj.fset, "fdel": obj.fdel}
    elif not isinstance(obj, type):
        slots = (each for cls in type(obj).__mro__ for each in vars(cls).values() if type(each) is MemberDescriptorType)
        attributes |= {slot.__name__: getattr(obj, slot.__name__, None) for slot in slots}
    return found | {Step("attribute", name): value for name, value in attributes.items()}


def follow(namespace: Mapping[str, Any], trail: Sequence[Step], missing: object) -> Any:
    """What lies at the end of a trail that starts among a module's globals."""
    found = namespace.get(trail[0].name, missing)
    for step in trail[1:]:
        found = missing if found is missing else references(found).get(step, missing)
    return found
