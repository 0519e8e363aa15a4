"""What the logger `aiomr` says about jobs. It is silent unless the program has set up logging."""

from __future__ import annotations

import logging
import traceback

from aiomr.errors import printable
from aiomr.history import Attempt

logger = logging.getLogger("aiomr")
logger.addHandler(logging.NullHandler())

_LAUNCHES = {
    "retry": (logging.WARNING, "is retried"),
    "backup": (logging.INFO, "gets a backup"),
    "split": (logging.INFO, "is split off"),
    "slice": (logging.DEBUG, "takes over from a slice"),
}


def log(level: int, job: str | None, message: str) -> None:
    """Log one line, with the job's name in front of it and in the record's attribute `job`."""
    if logger.isEnabledFor(level):
        line = printable(message if job is None else f"{job}: {message}").replace("\n", r"\n")
        try:
            logger.log(level, "%s", line, extra={"job": job})
        except Exception:
            # A filter may want a context variable that an idle worker's loss has no value for. Raising would stop
            # the scheduler halfway through an event, so do as `logging` does when a handler fails.
            if logging.raiseExceptions:
                traceback.print_exc()


def log_launch(job: str, attempt: Attempt) -> None:
    if attempt.origin in _LAUNCHES:
        level, what = _LAUNCHES[attempt.origin]
        log(level, job, f"{attempt.task} {what}: {attempt.reason}")


def log_skipped(job: str, attempt: Attempt) -> None:
    for skipped in attempt.skipped:
        where = ", ".join(filter(None, (skipped.path, skipped.place)))
        log(logging.WARNING, job, f"the record at {where} was skipped: {skipped.error}")
