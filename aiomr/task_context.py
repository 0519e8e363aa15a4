"""How user code learns which task it runs in, and adds to counters."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiomr.errors import UsageError, brief


@dataclass
class Context:
    """The task that is running, as `aiomr.context()` describes it.

    Attributes:
        task: Its name, such as "map-3".
        attempt: Which attempt of the task this is, counted from 0.
        path: The file of the current record, or None.
        partitions: How many partitions the job has; 0 for a map-only job.
        split: Which split of the input a map task reads, counted from 0, or None.
        span: The start and end of the part of `path` that the task reads, or None.
        folder: A folder that is private to the attempt, and removed with it.
        counters: What this attempt has passed to `increment` so far.
        keep_alive: Call it to reset `task_timeout` during long work that neither reads nor yields.
    """

    task: str
    attempt: int
    path: str | None = None
    partitions: int = 0
    split: int | None = None
    span: tuple[int, int] | None = None
    folder: str = ""
    counters: dict[str, float] = field(default_factory=dict, repr=False)
    keep_alive: Callable[[], None] = field(default=lambda: None, repr=False)
    # Raises if the attempt has been given up. Only an inline one, which cannot be killed, needs to ask.
    safepoint: Callable[[], None] = field(default=lambda: None, repr=False)
    # Adds records and bytes to a figure such as "map.out", for code that passes on one pair in place of several.
    count: Callable[[str, int, int], None] = field(default=lambda *_: None, repr=False)
    read_partition: Callable[[], int | None] = field(default=lambda: None, repr=False)

    @property
    def partition(self) -> int | None:
        """The partition of a reduce task, or None. A task that reads it is not split, so it sees all of its keys."""
        return self.read_partition()


# Inline pools run several attempts in one process, so each thread has its own.
current: ContextVar[Context | None] = ContextVar("aiomr task", default=None)
# In a worker process, threads that user code starts belong to its one attempt.
process_wide: Context | None = None


def context() -> Context:
    """Return the `Context` of the task that is running, with its `task`, `attempt`, `path`, `partition` and `folder`.

    Raises:
        UsageError: If it is called outside a mapper, combiner or reducer of a running job.

    Example:
        def files_of_words(line):
            for word in line.split():
                yield word, aiomr.context().path
    """
    found = current.get() or process_wide
    if found is None:
        raise UsageError("aiomr.context() works only inside a mapper, combiner or reducer of a running job")
    return found


def increment(name: str, by: float = 1) -> None:
    """Add to one of the job's counters, which `result.counters` totals over the attempts that committed.

    Outside a task it does nothing, so a mapper can be tested on its own.

    Args:
        name: The counter's name.
        by: How much to add.

    Example:
        def lengths(line):
            if not line:
                aiomr.increment("blank lines")
            yield len(line), 1
    """
    if type(name) is not str or type(by) is not int:
        if not isinstance(name, str) or not isinstance(by, numbers.Real):
            raise UsageError(f"increment takes a str and a number, not {brief(name)} and {brief(by)}")
        name, by = str.__str__(name), operator.index(by) if isinstance(by, numbers.Integral) else float(by)
    if (found := current.get() or process_wide) is not None:
        found.counters[name] = found.counters.get(name, 0) + by
