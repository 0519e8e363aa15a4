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
from aiomr.shipping.generators import GeneratorCopy, is_generator_type

T = TypeVar("T")

_QUICK_TO_PICKLE = 1 << 20  # bytes

_live: weakref.WeakValueDictionary[str, Broadcast[Any]] = weakref.WeakValueDictionary()
_loaded: dict[str, tuple[str, Broadcast[Any]]] = {}  # in a worker: by token, each one's file and handle


class Broadcast(Generic[T]):
    """A handle on a large object, which a function can capture cheaply. Make one with `aiomr.broadcast`.

    Attributes:
        value: The object. Treat it as read-only: each worker loads it once, for all the jobs that use it.

    Its other attributes and its methods are for aiomr's own use.

    Example:
        >>> import aiomr
        >>> prices: aiomr.Broadcast[dict[str, int]] = aiomr.broadcast({"tea": 3})
        >>> prices.value["tea"]
        3
    """

    value: T

    def __init__(self, value: T, token: str | None = None) -> None:
        self.value = value
        self.token = token or uuid.uuid4().hex
        self.needs: list[Any] = []  # the user's classes and functions in the value, once it has been pickled
        self._pickled: bytes | None = None
        self._is_tried = False
        self._generators: list[GeneratorCopy] = []
        _live[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        values.record(self)
        return _find, (self.token,)

    def __deepcopy__(self, memo: object) -> Broadcast[T]:
        return self

    def pickle_if_small(self) -> bool:
        """Pickle the value now, unless that would hold up the event loop, and return whether it is pickled."""
        if not self._is_tried:
            with suppress(_TooLarge):
                self._pickled = self._pickle(_Sink(_QUICK_TO_PICKLE))
            self._is_tried = True
        return self._pickled is not None

    def write_to(self, folder: str) -> str:
        """Create `folder`, write the pickled value to a file in it, and return the file's path."""
        pickled = self._pickled or self._pickle(_Sink(None))
        Path(folder).mkdir()
        (file := Path(folder, self.token)).write_bytes(pickled)
        return str(file)

    def _pickle(self, sink: _Sink) -> bytes:
        try:
            with values.recording() as needs:
                pickler = _NotingPickler(sink)
                pickled = pickler((self.value, pickler.noted))  # the list is complete when the pickler reaches it
        except Exception as error:
            raise UsageError(f"the broadcast {type(self.value).__name__} cannot be pickled: {error}") from None
        self.needs = list(needs)
        return pickled


def broadcast(value: T) -> Broadcast[T]:
    """Wrap a look-up table or a model, so that it is sent to each worker once and not loaded for each task.

    Anything else that a function uses is copied at every `submit`, and loaded again for every attempt. A worker keeps
    a broadcast for all the jobs that use it, and drops it after your program has dropped the handle.

    Args:
        value: Any object that can be pickled. It is pickled when a job first uses it, and must not be changed after
            that, by your program or by a task. If it cannot be pickled, that job raises `UsageError`.

    Returns:
        A `Broadcast`. Let your functions capture it, and read its `value` inside them.

    Example:
        >>> import aiomr
        >>> names = aiomr.broadcast({1: "one", 2: "two"})
        >>> job = aiomr.Job(lambda number: [(names.value[number], 1)], aiomr.Sum())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 2])).to_dict() == {"one": 1, "two": 2}
        True
    """
    return Broadcast(value)


class _TooLarge(BaseException):
    """Stops the pickler. It is no Exception, so that it is not taken for a value that cannot be pickled."""


class _Sink(io.BytesIO):
    """A buffer that raises `_TooLarge` rather than grow beyond a limit."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        # Even with no limit, running Python for each of pickle's frames lets the event loop's thread take the GIL.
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
            if values.has_token(obj):
                self.noted.append(obj)
        elif reduction is NotImplemented and is_generator_type(type(obj)):
            self.noted.append(obj)
        return reduction


def load_all(files: Mapping[str, str]) -> list[GeneratorCopy]:
    """In a worker, load an attempt's broadcasts from their files, and forget those that the host has dropped.

    Return the random generators in them, each in the state that the host sent.
    """
    for token in [token for token, (file, _) in _loaded.items() if not Path(file).exists()]:
        del _loaded[token]
    generators = []
    for token, file in files.items():
        handle = _find(token)
        # A class is replaced when its module's source is run, and instances of the old one would equal nothing.
        if token not in _loaded or any(
            values.classes.get(str(values.token_of(cls))) is not cls for cls in handle.needs
        ):
            handle.value, noted = pickle.loads(Path(file).read_bytes())
            handle.needs = [each for each in noted if isinstance(each, type)]
            handle._generators = [GeneratorCopy(each) for each in noted if not isinstance(each, type)]
            _loaded[token] = file, handle
        generators += handle._generators
    for generator in generators:
        generator.rewind()
    return generators


def _find(token: str) -> Broadcast[Any]:
    if (handle := _live.get(token)) is None:
        handle = Broadcast(None, token)
        del handle.value  # until it is loaded; a handle in data that an earlier run has saved never is
    return handle
