"""Finds the objects that keep a job from being pickled, and how its code reaches each one.

Pickle's own error names neither. So this search pickles each value on its own, and looks inside those that fail.
"""

from __future__ import annotations

import io
import pickle
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from aiomr.shipping.needs import SCALARS, Binding, Needs
from aiomr.shipping.ownership import can_be_run_again, is_definition, is_named
from aiomr.shipping.packing import CodePickler, is_own
from aiomr.shipping.rebuilding import MADE_WITH_THE_CLASS
from aiomr.shipping.references import Reference, references

LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.local)
_CONTAINERS = (
    dict,
    list,
    tuple,
    SimpleNamespace,
    Namespace,
    partial,
    MethodType,
    BuiltinMethodType,
    staticmethod,
    classmethod,
    property,
)
# A copy of these works with a new lock. A copy of a Condition may not, because a thread can be waiting on it.
_BUILT_ON_LOCKS = (threading.Semaphore, threading.Event)


class Obstacle(NamedTuple):
    """An object that cannot be pickled, and where it is. The search also uses this for objects yet to be tried."""

    obj: Any
    error: BaseException
    root: str  # the part of the job that leads to it, such as "mapper words"
    names: tuple[Any, ...]  # the variables and attributes on the way from the root, for the error message
    module: str | None  # the module that makes it, if a worker may run that
    trail: tuple[Reference, ...]  # the way to it from that module's globals
    is_in_decorator: bool
    is_holder: bool = False  # the object only holds an obstacle, so the worker's version gets the host's attributes


class _Probe(CodePickler):
    """Tries to pickle a value. It lists the definitions that it meets, and does not go into them."""

    def __init__(self, is_copied: Callable[[Any], bool]) -> None:
        super().__init__(is_copied, {})
        self.definitions: list[Any] = []

    def definition(self, obj: Any) -> Any:
        self.definitions.append(obj)
        return io.BytesIO, ()

    def broadcast(self, broadcast: Any) -> Any:
        self.definitions += broadcast.needs
        return io.BytesIO, ()

    def reference(self, obj: Any) -> Any:
        return (io.BytesIO, ()) if is_own(obj) else super().reference(obj)


def find_obstacles(roots: Iterable[tuple[str, object]], is_copied: Callable[[Any], bool]) -> Iterator[Obstacle]:
    """Yield what cannot be pickled among the named `roots`. An object that is reached in two ways may come twice."""
    needs, seen = Needs(is_copied), set[tuple[int, bool]]()
    pending = deque(Obstacle(obj, pickle.PicklingError(), root, (), None, (), False) for root, obj in roots)
    while pending:
        place = pending.popleft()
        if (id(obj := place.obj), place.module is None) in seen:
            continue
        seen.add((id(obj), place.module is None))
        if is_definition(obj):
            if is_copied(obj):
                known = len(needs.bindings)
                needs.calls_for(obj)
                pending += _within_definition(place, obj, needs.bindings[known:])
            continue
        error, definitions = _probe(obj, is_copied)
        # A closure has no name, so the trail to anything that it holds runs through this object.
        may_matter = not isinstance(error, RecursionError) if error else not all(map(is_named, definitions))
        inside = _within(place, references(obj).items()) if may_matter and _can_be_taken_apart(obj) else []
        if error and not any(_probe(each.obj, is_copied)[0] for each in inside):
            yield place._replace(error=error)
        else:
            if error and place.module and _holds_more_than_locks(obj, inside, is_copied):
                yield place._replace(is_holder=True)
            pending += [*inside, *(place._replace(obj=each, module=None) for each in (type(obj), *definitions))]


def _holds_more_than_locks(obj: object, inside: list[Obstacle], is_copied: Callable[[Any], bool]) -> bool:
    """Whether it is an instance of the user's that a thread or a connection may refer back to."""
    is_instance = is_own(type(obj)) and hasattr(obj, "__dict__") and not isinstance(obj, _CONTAINERS)
    others = (each.obj for each in inside if not isinstance(each.obj, LOCKS) and not _can_be_taken_apart(each.obj))
    return is_instance and any(_probe(each, is_copied)[0] for each in others)


def _probe(obj: object, is_copied: Callable[[Any], bool]) -> tuple[Exception | None, list[Any]]:
    probe = _Probe(is_copied)
    try:
        probe.pack(obj)
    except Exception as error:
        return error, []
    return None, probe.definitions


def _can_be_taken_apart(obj: object) -> bool:
    """Whether one part of the object can be replaced. In a library's, it might not work with copies of the rest."""
    is_ours = type(obj).__module__.startswith("aiomr.")
    return isinstance(obj, _CONTAINERS + _BUILT_ON_LOCKS) or is_ours or is_own(type(obj)) or _is_decorator(obj)


def _is_decorator(obj: object) -> bool:
    return "__wrapped__" in getattr(obj, "__dict__", {}) or hasattr(type(obj), "__set_name__")


def _within(place: Obstacle, held: Iterable[tuple[Reference, Any]]) -> list[Obstacle]:
    is_in_decorator = place.is_in_decorator or _is_decorator(place.obj)
    return [
        place._replace(
            obj=value, names=(*place.names, step.name), trail=(*place.trail, step), is_in_decorator=is_in_decorator
        )
        for step, value in held
        if type(value) not in SCALARS and step.name not in MADE_WITH_THE_CLASS
    ]


def _within_definition(place: Obstacle, definition: Any, bindings: list[Binding]) -> Iterator[Obstacle]:
    """Yield a definition's own variables or attributes, and the globals that it and the code that it calls use."""
    if not isinstance(definition, ModuleType):
        yield from _within(place, references(definition).items())
    for owner, name, value in bindings:
        if isinstance(owner, dict):
            module = owner["__name__"] if can_be_run_again(owner) else None
            yield Obstacle(
                value, place.error, place.root, (*place.names, name), module, (Reference("item", name),), False
            )
