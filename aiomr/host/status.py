"""A snapshot of a pool, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from aiomr.history import Progress


@dataclass(frozen=True)
class JobStatus:
    """A job that has been submitted and has not ended.

    Attributes:
        name: Its `name=`, or else one made from its functions' names.
        state: "running" if it has a worker now, and otherwise "waiting", for a worker or for input.
        priority: Its `priority=`.
        workers: How many workers it has now.
        progress: How far it has got.
    """

    name: str
    state: Literal["waiting", "running"]
    priority: float
    workers: int
    progress: Progress


@dataclass(frozen=True)
class PoolStatus:
    """What a pool is doing, as `pool.status()` gives it. `dataclasses.asdict` makes it ready for JSON.

    Attributes:
        state: "new", "open", "closing" or "closed".
        workers: How many workers it has, not counting a reserve.
        busy: How many workers are running a task.
        jobs: A `JobStatus` for each of its jobs, oldest first.
    """

    state: Literal["new", "open", "closing", "closed"]
    workers: int
    busy: int
    jobs: list[JobStatus]
