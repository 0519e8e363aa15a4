"""The errors that aiomr raises. Each says what failed, where, and what to do next."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiomr.history import History


class Error(Exception):
    """Base of every aiomr error. `history` is set once the job has started."""

    history: History | None = None


class UsageError(Error, ValueError, TypeError):
    """A job, a setting or a call cannot work as written."""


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
    `record` and `key` are shortened reprs.
    """

    task: str | None = None
    path: str | None = None
    place: str | None = None
    record: str | None = None
    key: str | None = None


class CorruptRun(Error):
    """A run file is missing, cut short or damaged."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path

    def __str__(self) -> str:
        return "the scratch file {} {}".format(*self.args)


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
