"""Tie an exception to the record or key that caused it, and describe it for the coordinator."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from aiomr.errors import PACKAGE, CorruptRun, InputError, OutputError, UsageError, brief
from aiomr.scheduler.events import Failed
from aiomr.shipping import ValuePickler
from aiomr.storage.stores import StoreUnavailable
from aiomr.worker.protocol import Assignment, Failure

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_FILES = (errno.EMFILE, errno.ENFILE)
_LONGEST_MESSAGE = 8000
_LARGEST_PICKLE = 1 << 20


class Blamed(BaseException):
    """Carries an exception and the record or key that caused it. With neither, aiomr's own work has failed.

    It is a BaseException, so that user code which catches Exception around its values cannot swallow it.
    """

    def __init__(self, error: BaseException, **where: Any) -> None:
        self.error = error
        self.where = where


class Found(Blamed):
    """Ends an attempt that ran only to find where a record is."""

    def __init__(self, **where: Any) -> None:
        super().__init__(LookupError("it ran only to name the record"), **where)


def about_key(key: object) -> dict[str, Any]:
    return {"key": brief(key), "whole": key}


def without_whole(where: dict[str, Any]) -> dict[str, Any]:
    return {name: fact for name, fact in where.items() if name != "whole"}


class blaming:
    """A context manager that wraps an exception in `Blamed`, with the place that `locate()` returns.

    That place is a dict with some of the keys path, place, record and key, and under "whole" the record or key itself.
    """

    def __init__(self, locate: Callable[[], dict[str, Any]]) -> None:
        self._locate = locate

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception | SystemExit):
            raise Blamed(error, **self._locate())


# Wrap this around aiomr's own work inside a user's call, so that its errors are not blamed on a record or a key.
OWN_WORK = blaming(dict)


def shortage_in(error: BaseException | None) -> BaseException | None:
    """Return the error, or a cause of it, that shows a lack of disk, memory or open files. Otherwise None."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, MemoryError):
            return error
        if isinstance(error, OSError) and error.errno in (*_NO_SPACE, *_NO_FILES, errno.ENOMEM):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None


def _explain_trouble(error: BaseException, assignment: Assignment) -> str:
    """Say what the machine lacks or refuses, where the task was working, and what to do about it."""
    scratch = os.path.dirname(assignment.folder)
    places = f"the scratch folder {scratch}"
    if assignment.target and os.path.dirname(assignment.target) not in (scratch, assignment.folder):
        places += f" or {os.path.dirname(assignment.target)}"
    number, cause = getattr(error, "errno", None), summarize(error)
    if number in _NO_SPACE:
        remedy = "Raise the limit on a file's size (ulimit -f)" if number == errno.EFBIG else "Free some space"
        return f"there is no room to write in {places} ({cause}). {remedy}, or move scratch="
    if number in _NO_FILES:
        return f"too many files are open to work in {places} ({cause}). Close some, or raise the limit (ulimit -n)"
    if shortage_in(error) is error:
        return f"memory ran out while working in {places} ({cause}). Lower workers= or worker_memory="
    return f"cannot work in {places} ({cause}). Check that it is there and can be written, or move scratch="


class MustBeWhole(Exception):
    """A piece of a reduce task has done what only the whole task may."""


def is_debugger_quit(error: BaseException) -> bool:
    """Whether the user has told a debugger to quit. Without a debugger, bdb need not be imported."""
    return (bdb := sys.modules.get("bdb")) is not None and isinstance(error, bdb.BdbQuit)


def summarize(error: BaseException) -> str:
    if isinstance(error, UsageError | InputError | OutputError | CorruptRun):
        return str(error)[:_LONGEST_MESSAGE]
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration | StopAsyncIteration):
        return f"{type(error.__cause__).__name__} escaped from user code, as when next() finds nothing left"
    return "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_MESSAGE]


def describe(raised: BaseException, assignment: Assignment, cpu_seconds: float) -> Failed:
    """Turn the exception that ended an attempt into the event that reports it to the scheduler."""
    error, where = (raised.error, raised.where) if isinstance(raised, Blamed) else (raised, {})
    if isinstance(error, MustBeWhole):
        return Failed(assignment.attempt, str(error), cpu_seconds=cpu_seconds, must_be_whole=True)
    whole, where = where.get("whole"), without_whole(where)
    if isinstance(raised, Found):
        failure = Failure(whole=_pickled(whole), **where)
        return Failed(assignment.attempt, str(error), detail=failure, cpu_seconds=cpu_seconds)
    summary = summarize(error)
    if is_debugger_quit(error):
        summary = f"the debugger quit ({summary})"
    elif isinstance(error, TypeError) and where.get("key") and summary.endswith("has no len()"):
        summary += ". If that is a reducer's values, which are an iterator, start with values = list(values)"
    if isinstance(error, CorruptRun):
        for source in assignment.inputs:
            if error.path in source.paths:
                return Failed(assignment.attempt, summary, lost_input=source.attempt, cpu_seconds=cpu_seconds)
    fatal = isinstance(error, UsageError | InputError | OutputError) and not isinstance(error, StoreUnavailable)
    fatal = fatal or is_debugger_quit(error)
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration | StopAsyncIteration):
        error = error.__cause__
    frames = [
        [frame.filename, frame.lineno, frame.name, frame.line]
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((PACKAGE, contextlib.__file__))
    ]
    is_own = not where and (isinstance(raised, Blamed) or not frames)
    if not fatal and (shortage_in(error) is error or (is_own and isinstance(error, OSError))):
        summary, fatal = _explain_trouble(error, assignment), getattr(error, "errno", None) in _NO_SPACE
    signature = f"{type(error).__qualname__} {where}" if where.get("record") or where.get("key") else None
    failure = Failure(frames=frames[-30:], exception=error, whole=whole, **where)
    if isinstance(assignment.submission, str):  # so this is a worker process
        failure.exception, failure.whole = _pickled_with_traceback(error), _pickled(whole)
    return Failed(assignment.attempt, summary, signature, fatal, None, failure, cpu_seconds)


def frames_behind(error: BaseException) -> set[FrameType]:
    """Return the frames that an exception keeps alive: those of its traceback and its causes', and their callers."""
    errors, frames = [error], set[FrameType]()
    for each in errors:
        linked = [each.__cause__, each.__context__, *(each.exceptions if isinstance(each, ExceptionGroup) else ())]
        errors += [other for other in linked if other is not None and not any(other is seen for seen in errors)]
        frame: FrameType | None
        for frame, _ in traceback.walk_tb(each.__traceback__):
            while frame and frame not in frames:
                frames.add(frame)
                frame = frame.f_back
    return frames


def _pickled_with_traceback(error: BaseException) -> bytes | None:
    with contextlib.suppress(Exception):  # the import fails if the task has used up its open files
        import tblib.pickling_support

        tblib.pickling_support.install(error)
    return _pickled(error)


def _pickled(value: object) -> bytes | None:
    with contextlib.suppress(Exception):  # the summary and the frames say enough on their own
        if sys.getsizeof(value) <= _LARGEST_PICKLE and len(pickled := ValuePickler()(value)) <= _LARGEST_PICKLE:
            return pickled
    return None
