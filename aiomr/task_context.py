"""What user code can ask and tell while it runs inside a task."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiomr.errors import UsageError, brief


@dataclass
class Context:
    task: str  # such as "map-3"
    attempt: int  # from 0
    path: str | None = None  # the file of the current record
    partition: int | None = None  # of a reduce task
    partitions: int = 0
    split: int | None = None  # a map task's place in the input, from 0
    span: tuple[int, int] | None = None  # the part of `path` that the task reads
    folder: str = ""  # private to the attempt, and removed with it
    counters: dict[str, float] = field(default_factory=dict, repr=False)
    # Tells the coordinator that the task is alive, for code that works long without reading or yielding.
    keep_alive: Callable[[], None] = field(default=lambda: None, repr=False)
    # Raises if the attempt has been given up. Only an inline one, which cannot be killed, needs to ask.
    checkpoint: Callable[[], None] = field(default=lambda: None, repr=False)
    # Adds records and bytes to a flow of the statistics, such as "map.out", where one pair stands for several.
    count: Callable[[str, int, int], None] = field(default=lambda *_: None, repr=False)


# Inline pools run several attempts in one process, so each thread has its own.
current: ContextVar[Context | None] = ContextVar("aiomr task", default=None)
# In a worker process, threads that user code starts belong to its one attempt.
process_wide: Context | None = None


def context() -> Context:
    """Describes the task that calls it."""
    found = current.get() or process_wide
    if found is None:
        raise UsageError("aiomr.context() works only inside a mapper, combiner or reducer of a running job")
    return found


def increment(name: str, by: float = 1) -> None:
    """Add to one of the job's counters. Outside a task it does nothing, so a mapper can be tested on its own."""
    if type(name) is not str or type(by) is not int:
        if not isinstance(name, str) or not isinstance(by, numbers.Real):
            raise UsageError(f"increment takes a str and a number, not {brief(name)} and {brief(by)}")
        name, by = str.__str__(name), operator.index(by) if isinstance(by, numbers.Integral) else float(by)
    if (found := current.get() or process_wide) is not None:
        found.counters[name] = found.counters.get(name, 0) + by
