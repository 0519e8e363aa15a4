"""Turn the scheduler's verdict on a job into the exception that its caller gets."""

from __future__ import annotations

import contextlib
import linecache
import pickle
import re
import textwrap
from types import TracebackType
from typing import Any

from aiomr.errors import PACKAGE, Error, TaskFailed, UsageError, WorkerError, printable
from aiomr.scheduler.events import JobFailed
from aiomr.worker.protocol import Failure

_EXTENSION = re.compile(r"\.(csv|jsonl|ndjson|parquet|avro)(?:\.\w+)?(?:::.*)?$", re.IGNORECASE)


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
    advice = _format_advice(failure) + ["No output was published."] * has_output
    advice += ['To debug in this process, pass backend="inline" (--backend inline).'] * (
        bool(failure.frames) and not is_inline
    )
    error = TaskFailed(printable("\n".join([*lines, " ".join(advice)]).rstrip()))
    error.task, error.path, error.place = failed.task, failure.path, failure.place
    error.record, error.key, error.step = failure.record, failure.key, failure.step
    load = (lambda itself: itself) if is_inline else _loaded
    error.full_record, error.full_key = (load(failure.whole) if shown else None for shown in (error.record, error.key))
    if (cause := load(failure.exception)) is not None:
        error.__cause__ = cause
        if is_inline:  # a debugger opens at the innermost frame of the error that it is given
            error.__traceback__ = _users_part(cause.__traceback__)
    failure.exception = failure.whole = None  # so that they last only as long as the error
    return error


def _format_advice(failure: Failure) -> list[str]:
    """Suggest a format, if the user's function failed on a plain line of a file whose extension names one."""
    named = _EXTENSION.search(failure.path or "")
    if not (named and failure.frames and (failure.record or "").startswith(("'", '"'))):
        return []
    name = named[1].lower().replace("ndjson", "jsonl")
    return [f"A plain path is read as lines of text. To get a dict for each row, pass aiomr.{name}(...)."]


def _loaded(pickled: bytes | None) -> Any:
    with contextlib.suppress(BaseException):  # it pickled, but does not load here; the message has its text
        return pickle.loads(pickled) if pickled else None
    return None


def _users_part(trace: TracebackType | None) -> TracebackType | None:
    """Copy a traceback without aiomr's own frames."""
    entries, copy = [], None
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        if not entry.tb_frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__)):
            copy = TracebackType(copy, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return copy


def _frame(file: str, number: int, function: str, source: str) -> str:
    source = source or linecache.getline(file, number).strip()  # only the host has the source of a notebook's cells
    return f'File "{file}", line {number}, in {function}' + (f"\n  {source}" if source else "")
