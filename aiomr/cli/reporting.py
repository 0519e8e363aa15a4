"""Run a job for a command that has --report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiomr
from aiomr.errors import Error, UsageError
from aiomr.history import History
from aiomr.job import Chainable
from aiomr.pool import run_sync
from aiomr.result import SyncResult


def run_reported(job: Chainable, source: Any, report: str | None, **options: Any) -> SyncResult:
    """Call `run_sync`, and save the HTML report at `report` whether the job succeeds or fails."""
    with reporting(report) as subject:
        result = run_sync(job, source, **options)
        subject.history = result.history
        return result


@dataclass
class Subject:
    """What a report is to be about."""

    history: History | None = None


@contextmanager
def reporting(report: str | None) -> Iterator[Subject]:
    """Save a report on the history that the block sets, or else on that of the error that it raises."""
    if report and not Path(report).parent.is_dir():  # check it now, so that a mistake does not waste the run
        raise UsageError(f"the folder for the report {report} does not exist")
    if report and Path(report).is_file() and Path(report).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report would replace {report}, which is not an HTML file; choose another name")
    subject = Subject()
    try:
        yield subject
    except Error as error:
        subject.history = error.history
        raise
    finally:
        if report and subject.history:
            aiomr.Report(subject.history).save(report)
