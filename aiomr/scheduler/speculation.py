"""The controls for backup tasks and splitting, and what a policy sees and may ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from aiomr.errors import UsageError


@dataclass(frozen=True, slots=True)
class AttemptView:
    """A running attempt. Sizes are bytes of input, or items; times are seconds."""

    size: float
    done: float
    elapsed: float
    rate: float | None  # input consumed per second, recently; 0 once it has stalled; None if too early to say
    cpu_share: float  # of one core, recently
    finishing: float = 0.0  # how long ago it consumed the last of its input
    awaiting: bool = False  # its code is async and its worker is responsive, so slowness only means waiting

    @property
    def progress(self) -> float:
        return self.done / self.size if self.size else 0.0

    @property
    def remaining(self) -> float:
        """Seconds until it ends at its recent rate; 0 if that is not known.

        Past the end of its input there is no rate to go by, so it is taken to be halfway through what is left.
        """
        if self.rate is None:
            return 0.0
        return (self.size - self.done) / self.rate + self.finishing if self.rate else math.inf


@dataclass(frozen=True, slots=True)
class TaskView:
    name: str
    attempt: AttemptView
    backup: AttemptView | None
    median_rate: float | None  # of its peers, running or finished, itself left out
    fresh_seconds: float | None  # how long a new attempt would take at the median
    can_split: bool
    costly_since: float | None  # its `elapsed` when a backup last proved just as slow


@dataclass(frozen=True, slots=True)
class Stage:
    """The map tasks of one source, or the reduce tasks, of one job."""

    running: Sequence[TaskView]
    durations: Sequence[float]  # of the tasks that finished most recently
    rates: Sequence[float]  # likewise
    finished: int
    queued: int
    total: int
    workers: int  # of the whole pool
    startup: float  # seconds until a backup could begin
    slow_fraction: float


@dataclass(frozen=True, slots=True)
class Backup:
    """Run the task a second time. With `reserve`, the pool may start its reserve worker for that."""

    task: str
    reason: str
    reserve: bool = False


@dataclass(frozen=True, slots=True)
class Split:
    """Hand this `share` of the task's unread input to an idle worker."""

    task: str
    reason: str
    share: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise UsageError(f"a Split's share must lie between 0 and 1, not {self.share!r}")


@dataclass(frozen=True, slots=True)
class DropBackup:
    """Kill the task's backup, and mark the task as costly."""

    task: str
    reason: str


Action: TypeAlias = Backup | Split | DropBackup
# Actions come most urgent first. The scheduler takes those that the caps and the idle workers allow.
Policy: TypeAlias = Callable[[Stage], Iterable[Action]]


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """Live backups in a stage are capped at the largest of `min_backups` and the two shares."""

    maps: bool = True
    reduces: bool = True
    split: bool = True
    cap_running: float = 0.1  # share of the stage's running tasks
    cap_total: float = 0.01  # share of all its tasks
    min_backups: int = 10
    wait_after_backup: float = 0.1  # seconds between a round that launched a backup and the next
    wait_after_none: float = 0.05
    slow_fraction: float = 1.0  # a task is slow when its rate is below this share of the median
    policy: Policy | None = None  # None: `aiomr.policies.Default()`

    def __post_init__(self) -> None:
        for name in ("maps", "reduces", "split"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"Speculation({name}={getattr(self, name)!r}): give True or False")
        limits = {"cap_running": 1, "cap_total": 1, "slow_fraction": 1}
        for name in (*limits, "min_backups", "wait_after_backup", "wait_after_none"):
            value, most = getattr(self, name), limits.get(name, math.inf)
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise UsageError(f"Speculation({name}={value!r}): give a number from 0 {'to 1' if most == 1 else 'up'}")
        if self.policy is not None and (isinstance(self.policy, type) or not callable(self.policy)):
            raise UsageError("Speculation(policy=...) takes a function of a Stage, such as aiomr.policies.Late()")

    def cap(self, running: int, total: int) -> float:
        return max(self.min_backups, self.cap_running * running, self.cap_total * total)
