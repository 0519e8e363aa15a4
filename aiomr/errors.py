"""The errors that aiomr raises. Each says what failed, where, and what to do next."""

from __future__ import annotations

import os
import reprlib
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

PACKAGE = os.path.dirname(__file__) + os.sep


class Error(Exception):
    """The base of every aiomr error. If the job had started, `history` is its `aiomr.History`, and otherwise None."""

    history: Any = None


class UsageError(Error, ValueError, TypeError):
    """A job, a setting or a call cannot work as written."""


class PoolClosed(UsageError):
    """The pool was closed before the job ended, or before it was submitted."""


class InputError(Error):
    """An input cannot be read."""


class InputNotFound(InputError, FileNotFoundError):
    """A path names no readable file."""


class OutputError(Error):
    """The output cannot be written."""


class OutputExists(OutputError, FileExistsError):
    """Something that must not be replaced stands where the output would go."""


class WorkerError(Error):
    """No worker could be started."""


class TaskFailed(Error):
    """A task failed for good. The exception raised in the worker, if any, is the `__cause__`.

    `path`, `place` (such as "line 12") and `record` locate a mapper's failure, and `key` a reducer's.
    `record` and `key` are shortened reprs. `step` names the step that failed, if it was one.

    `full_record` and `full_key` are the objects themselves, and for a batch function `full_record` is the batch. From
    a worker process they are copies, or None if they take more than 1 MiB to pickle. With `backend="inline"` there is
    no such limit, and this error's traceback ends in the function that failed, for `pdb.post_mortem` and `%debug`.
    """

    task: str | None = None
    path: str | None = None
    place: str | None = None
    record: str | None = None
    key: str | None = None
    step: str | None = None
    full_record: Any = None
    full_key: Any = None


class CorruptRun(Error):
    """A run file is missing, cut short or damaged."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path

    def __str__(self) -> str:
        return "the scratch file {} {}".format(*self.args)


def no_scratch(folder: str, error: OSError) -> OutputError:
    return OutputError(f"cannot write to the scratch folder {folder} ({error}). Free some space, or move scratch=")


def is_interruption(raised: BaseException) -> bool:
    """Whether this may be Ctrl-C, or the work of a signal handler. Those arrive only in the main thread."""
    return isinstance(raised, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread()


def as_exception(raised: BaseException, what: str) -> Exception:
    """What user code has raised in the host, in a form that can be passed to whoever awaits its job.

    asyncio would take a CancelledError for a cancellation, stop its loop at a SystemExit, and refuse a StopIteration.
    """
    if isinstance(raised, Exception) and not isinstance(raised, StopIteration | StopAsyncIteration):
        return raised
    error = Error(f"{what} raised {raised!r}")
    error.__cause__ = raised
    return error


def clear_own_frames(frames: Iterable[FrameType]) -> None:
    """Drop the variables of those frames that are aiomr's and have finished. The user's stay, for a debugger.

    They hold open files and buffers, and often an exception that leads back to them, which would make a cycle.
    """
    for frame in frames:
        if frame.f_code.co_filename.startswith(PACKAGE):
            with suppress(RuntimeError):  # it is still running
                frame.clear()


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _SHORT.maxlong = 200
_SHORT.maxdict = _SHORT.maxlist = _SHORT.maxtuple = 12


def brief(value: object) -> str:
    """A repr short enough for a message."""
    try:
        return _SHORT.repr(value)
    except ValueError:  # an int with more digits than Python will print
        return f"<{type(value).__name__}>"


def printable(text: str) -> str:
    """Escape whatever a terminal would obey and not show, keeping line breaks."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
