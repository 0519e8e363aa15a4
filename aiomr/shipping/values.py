"""Pickles keys, values and records. They name the user's classes by a token, and carry no copy of them.

A copy in each value would be slow, and the host must get its own classes back. A job's shipment gives the worker the
class for each token.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from aiomr.shipping.generators import is_generator_type
from aiomr.shipping.library_globals import library_global
from aiomr.shipping.ownership import is_library_definition, is_named, is_own_module, is_own_namespace

CACHED_FUNCTION: Any = type(lru_cache(print))

_CONTAINERS = frozenset({dict, frozenset, list, set, tuple})
_NAMES_GLOBAL = pickle.STACK_GLOBAL[0]  # the byte may also occur in data, which only costs time
_CHANCES = 8  # how many values in a row may need the slower way before the quick one is given up

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # by token
_namesakes: dict[str, Iterator[int]] = {}  # numbers the classes that have had each name
_recorded: ContextVar[set[Any] | None] = ContextVar("recorded", default=None)

# Only the host hands out tokens: no other process would know one that a worker made up.
is_host = True


def token_of(cls: type) -> str | None:
    """Return a class's token. The host makes one if need be, and a worker knows only those that were shipped.

    The same program makes the same tokens each time it is run, so it can read the data in its checkpoint.
    """
    if is_host and cls not in _tokens:
        name = f"{cls.__module__} {cls.__qualname__}"
        # Not even a dead class's token is given out again, because a worker may still hold its copy.
        made = hashlib.sha256(ascii((name, next(_namesakes.setdefault(name, count())))).encode()).hexdigest()[:16]
        classes[_tokens.setdefault(cls, made)] = cls
    return _tokens.get(cls)


def register(token: str, cls: type) -> None:
    classes[token], _tokens[cls] = cls, token


def has_token(cls: type) -> bool:
    return cls in _tokens


def _class_of(token: str) -> type:
    return classes[token]


def _month_day_nano(fields: tuple[int, int, int]) -> Any:
    return pa.MonthDayNano(fields)


@contextmanager
def recording() -> Iterator[set[Any]]:
    """Collect the user's definitions and broadcasts that values pickled in this context refer to, for shipping."""
    recorded: set[Any] = set()
    previous = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(previous)


def record(needed: object) -> None:
    """Add something that must be shipped to the current `recording`, if there is one."""
    if (recorded := _recorded.get()) is not None:
        recorded.add(needed)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value after another, each on its own. `pickle.loads` reads them."""

    def __init__(self, file: io.BytesIO | None = None) -> None:
        self._buffer = file or io.BytesIO()
        self._references: dict[object, Any] = {}
        self._chances = _CHANCES
        super().__init__(self._buffer)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.dtype.kind in "biufc" and obj.size and not obj.dtype.metadata:
            return np.ndarray, (obj.shape, obj.dtype.str, bytearray(obj.tobytes()))  # a third of the cost of NumPy's
        if type(obj) is pa.MonthDayNano:  # pickle would look for its class under a name that it does not have
            return _month_day_nano, (tuple(obj),)
        if not isinstance(obj, (type, FunctionType, ModuleType, CACHED_FUNCTION)):
            found = is_host and is_generator_type(type(obj)) and library_global(obj)
            return (getattr, found) if found else NotImplemented
        if obj not in self._references:
            if (reference := self._reference(obj)) is None:  # a lambda, or a class that a task has made
                return super().reducer_override(obj)
            self._references[obj] = reference
        return self._references[obj]

    def _reference(self, obj: Any) -> Any:
        """Return a reduction that refers to a definition without copying it, or None if it must be copied."""
        reference: Any = NotImplemented  # this makes pickle write the definition's name
        if isinstance(obj, ModuleType):
            is_own = is_own_namespace(vars(obj))
        elif isinstance(obj, type) and not is_library_definition(obj) and (token := token_of(obj)):
            is_own, reference = True, (_class_of, (token,))
        elif not (is_own := is_host and is_own_module(obj.__module__) and is_named(obj)):
            return reference if super().reducer_override(obj) is NotImplemented else None
        if is_own:
            record(obj)
        return reference

    def __call__(self, value: object) -> bytes:
        # `pickle.dumps` is twice as quick, and gives the same unless the value names a class or a function.
        if type(value) in _CONTAINERS and self._chances > 0:
            try:
                if _NAMES_GLOBAL not in (plain := pickle.dumps(value, pickle.HIGHEST_PROTOCOL)):
                    self._chances = _CHANCES
                    return plain
            except Exception:  # the slower way will succeed, or raise the error that counts
                pass
            self._chances -= 1
        self._buffer.seek(0)
        self._buffer.truncate()
        try:
            pickle.Pickler.dump(self, value)
        finally:
            self.memo: dict[int, Any] = {}  # the old memo would keep the value alive
        return self._buffer.getvalue()
