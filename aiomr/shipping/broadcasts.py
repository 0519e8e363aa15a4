"""Large objects that reach each worker once, however many tasks and jobs use them."""

from __future__ import annotations

import io
import pickle
import uuid
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from aiomr.errors import UsageError
from aiomr.shipping import values
from aiomr.shipping.generators import Stream, is_generator_type

T = TypeVar("T")

_QUICK_TO_PICKLE = 1 << 20  # bytes

_live: weakref.WeakValueDictionary[str, Broadcast[Any]] = weakref.WeakValueDictionary()
_loaded: dict[str, tuple[str, Broadcast[Any]]] = {}  # in a worker, each with its file


class Broadcast(Generic[T]):
    """A handle on a large object, which a function can capture cheaply. `aiomr.broadcast` makes one.

    The object is its `value`. Treat that as read-only: each worker loads it once, for all the jobs that use it.
    """

    def __init__(self, value: T, token: str | None = None) -> None:
        self.value = value
        self.token = token or uuid.uuid4().hex
        self.needs: list[Any] = []  # the user's classes and functions in the value, once it has been pickled
        self._pickled: bytes | None = None
        self._is_tried = False
        self._streams: list[Stream] = []
        _live[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        values.record(self)
        return _find, (self.token,)

    def __deepcopy__(self, memo: object) -> Broadcast[T]:
        return self

    def pickle_if_small(self) -> None:
        """Pickle the value now, unless that would hold up the event loop. A large one is left to `write_to`."""
        if not self._is_tried:
            with suppress(_TooLarge):
                self._pickled = self._pickle(_Sink(_QUICK_TO_PICKLE))
            self._is_tried = True

    def write_to(self, folder: str) -> str:
        pickled = self._pickled or self._pickle(_Sink(None))
        Path(folder).mkdir()
        (file := Path(folder, self.token)).write_bytes(pickled)
        return str(file)

    def _pickle(self, sink: _Sink) -> bytes:
        try:
            with values.recording() as needs:
                freezer = _NotingPickler(sink)
                pickled = freezer((self.value, freezer.noted))  # the list is complete when the pickler reaches it
        except Exception as error:
            raise UsageError(f"the broadcast {type(self.value).__name__} cannot be pickled: {error}") from None
        self.needs = list(needs)
        return pickled


def broadcast(value: T) -> Broadcast[T]:
    """Wrap a look-up table or a model, so that it is sent to each worker once and not loaded for each task.

    Functions capture the handle that this returns, and read its `value`:

        names = aiomr.broadcast(load_names())
        job = aiomr.Job(lambda number: [(names.value[number], 1)], aiomr.Sum())
    """
    return Broadcast(value)


class _TooLarge(BaseException):
    pass


class _Sink(io.BytesIO):
    def __init__(self, limit: int | None) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        # Running Python for each frame also lets the event loop's thread have the GIL.
        if self._limit and self.tell() + memoryview(data).nbytes > self._limit:
            raise _TooLarge
        return super().write(data)


class _NotingPickler(values.ValuePickler):
    """Notes the classes and the random generators that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.noted: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        reduction = values.ValuePickler.reducer_override(self, obj)
        if isinstance(obj, type):
            self.noted += [obj] * values.has_token(obj)
        elif reduction is NotImplemented and is_generator_type(type(obj)):
            self.noted.append(obj)
        return reduction


def load_all(files: Mapping[str, str]) -> list[Stream]:
    """In a worker: give each of an attempt's broadcasts its value, and forget those that the host has dropped."""
    for token in [token for token, (file, _) in _loaded.items() if not Path(file).exists()]:
        del _loaded[token]
    streams = []
    for token, file in files.items():
        handle = _find(token)
        # A class is replaced when its module's source is run, and instances of the old one would equal nothing.
        if token not in _loaded or any(
            values.classes.get(str(values.token_of(cls))) is not cls for cls in handle.needs
        ):
            handle.value, noted = pickle.loads(Path(file).read_bytes())
            handle.needs = [each for each in noted if isinstance(each, type)]
            handle._streams = [Stream(each) for each in noted if not isinstance(each, type)]
            _loaded[token] = file, handle
        streams += handle._streams
    for stream in streams:
        stream.rewind()
    return streams


def _find(token: str) -> Broadcast[Any]:
    return _live.get(token) or Broadcast(None, token)
