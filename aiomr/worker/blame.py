"""Tie an exception to the record or key that caused it, and describe it for the coordinator."""

from __future__ import annotations

import contextlib
import errno
import os
import traceback
from collections.abc import Callable

import tblib.pickling_support

from aiomr.errors import CorruptRun, InputError, OutputError, UsageError
from aiomr.protocol import Failure, Order
from aiomr.scheduler.events import Failed
from aiomr.shipping import Freezer

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_MESSAGE = 8000
_LARGEST_PICKLE = 1 << 20


class Blamed(BaseException):
    """Carries an exception and its place. User code that catches Exception around its values cannot swallow it."""

    def __init__(self, error: BaseException, **where: str | None) -> None:
        self.error = error
        self.where = where


class blaming:
    """Within it, an exception is blamed on `locate()`, which gives some of path, place, record and key."""

    def __init__(self, locate: Callable[[], dict[str, str | None]]) -> None:
        self._locate = locate

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception | SystemExit):
            raise Blamed(error, **self._locate())


def summarize(error: BaseException) -> str:
    if isinstance(error, UsageError | InputError | OutputError | CorruptRun):
        return str(error)[:_LONGEST_MESSAGE]
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration | StopAsyncIteration):
        return f"{type(error.__cause__).__name__} escaped from user code, as when next() finds nothing left"
    return "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_MESSAGE]


def describe(raised: BaseException, order: Order, cpu_seconds: float) -> Failed:
    error, where = (raised.error, raised.where) if isinstance(raised, Blamed) else (raised, {})
    summary = summarize(error)
    if isinstance(error, CorruptRun):
        for source in order.inputs:
            if error.path in source.paths:
                return Failed(order.attempt, summary, lost_input=source.attempt, cpu_seconds=cpu_seconds)
    fatal = isinstance(error, UsageError | InputError | OutputError)
    if isinstance(error, OSError) and error.errno in _NO_SPACE:
        places = " or ".join(os.path.dirname(path) for path in (order.folder, order.target) if path)
        summary, fatal = f"there is no room to write in {places} ({error}). Free some space, or move scratch=", True
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration | StopAsyncIteration):
        error = error.__cause__
    frames = [
        [frame.filename, frame.lineno, frame.name, frame.line]
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, contextlib.__file__))
    ]
    signature = f"{type(error).__qualname__} {where}" if where.get("record") or where.get("key") else None
    failure = Failure(frames=frames[-30:], exception=_pickled(error), **where)
    return Failed(order.attempt, summary, signature, fatal, None, failure, cpu_seconds)


def _pickled(error: BaseException) -> bytes | None:
    with contextlib.suppress(Exception):  # the summary and the frames say enough on their own
        tblib.pickling_support.install(error)
        if len(pickled := Freezer()(error)) <= _LARGEST_PICKLE:
            return pickled
    return None
