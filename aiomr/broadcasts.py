"""Large objects that reach each worker once, however many tasks and jobs use them."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, TypeVar

from aiomr import shipping
from aiomr.errors import UsageError

T = TypeVar("T")

_live: weakref.WeakValueDictionary[str, Broadcast[Any]] = weakref.WeakValueDictionary()
_used: ContextVar[list[Broadcast[Any]] | None] = ContextVar("broadcasts", default=None)
_files: dict[str, str] = {}
_loaded: dict[str, Broadcast[Any]] = {}


class Broadcast(Generic[T]):
    """A handle that functions can capture cheaply. `value` is the object. Treat it as read-only."""

    def __init__(self, value: T, token: str | None = None) -> None:
        self.value = value
        self.token = token or uuid.uuid4().hex
        self.classes: set[type] = set()  # in the value, known once it has been written
        _live[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        if (used := _used.get()) is not None:
            used.append(self)
        return _find, (self.token,)

    def __deepcopy__(self, memo: object) -> Broadcast[T]:
        return self

    def write_to(self, folder: str) -> str:
        try:
            shipped = shipping.ship(self.value)
        except Exception as error:
            raise UsageError(f"the broadcast {type(self.value).__name__} cannot be pickled: {error}") from None
        self.classes = shipping.classes_in(shipped)
        Path(folder).mkdir()
        (file := Path(folder, self.token)).write_bytes(shipped)
        return str(file)


def broadcast(value: T) -> Broadcast[T]:
    """Wrap a look-up table or a model, so that it is sent to each worker once."""
    return Broadcast(value)


@contextmanager
def recording() -> Iterator[list[Broadcast[Any]]]:
    """Gather the broadcasts that get pickled."""
    used: list[Broadcast[Any]] = []
    previous = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(previous)


def offer(files: Mapping[str, str]) -> None:
    """In a worker: say where the coming task's broadcasts are, and forget those whose files the host has dropped."""
    _files.update(files)
    for token in [token for token, path in _files.items() if not Path(path).exists()]:
        del _files[token]
        _loaded.pop(token, None)


def forget() -> None:
    """In a worker: drop the loaded values, whose classes have changed."""
    _loaded.clear()
    _live.clear()


def _find(token: str) -> Broadcast[Any]:
    if (found := _live.get(token)) is None:
        found = _loaded[token] = Broadcast(shipping.unship(Path(_files[token]).read_bytes()), token)
    return found
