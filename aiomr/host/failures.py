"""Turn the scheduler's verdict on a job into the exception that its caller gets."""

from __future__ import annotations

import linecache
import pickle
import textwrap
from contextlib import suppress

from aiomr.errors import Error, TaskFailed, UsageError, WorkerError, printable
from aiomr.scheduler.events import JobFailed
from aiomr.worker.protocol import Failure


def error_for(failed: JobFailed, job: str | None, *, has_output: bool, is_inline: bool) -> Error:
    """Make the error. `job` says which job of a pipeline has failed, if there are several."""
    if isinstance(failed.detail, BaseException):
        error: Error = UsageError(failed.summary)
        error.__cause__ = failed.detail
        return error
    if failed.task is None:
        return WorkerError(f"{failed.summary}. What it printed, if anything, went to standard error")
    failure: Failure = failed.detail or Failure()
    facts = {
        "job:": job,
        "step:": failure.step,
        "input:": ", ".join(filter(None, (failure.path, failure.place))),
        "record:": failure.record,
        "key:": failure.key,
    }
    lines = [failed.summary, *(f"  {label:8}{fact}" for label, fact in facts.items() if fact)]
    if failure.frames:
        lines += ["  traceback:", *(textwrap.indent(_frame(*frame), "    ") for frame in failure.frames)]
    advice = ["No output was published."] * has_output
    advice += ['To debug in this process, pass backend="inline" (--backend inline).'] * (
        bool(failure.frames) and not is_inline
    )
    error = TaskFailed(printable("\n".join([*lines, " ".join(advice)]).rstrip()))
    error.task, error.path, error.place = failed.task, failure.path, failure.place
    error.record, error.key, error.step = failure.record, failure.key, failure.step
    if failure.exception:
        with suppress(BaseException):  # it pickled, but does not load here; the message has its text and traceback
            error.__cause__ = pickle.loads(failure.exception)
    return error


def _frame(file: str, number: int, function: str, source: str) -> str:
    source = source or linecache.getline(file, number).strip()  # only the host has the source of a notebook's cells
    return f'File "{file}", line {number}, in {function}' + (f"\n  {source}" if source else "")
