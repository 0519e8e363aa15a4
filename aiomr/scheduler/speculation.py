"""The controls for backup tasks and splitting, and what a policy sees and may ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from aiomr.checks import SHARE, Number, check_fields
from aiomr.errors import UsageError


@dataclass(frozen=True, slots=True)
class AttemptView:
    """A running attempt, as a policy sees it. Sizes are bytes of input, or items. Times are seconds.

    Attributes:
        size: How much input it has.
        done: How much of that it has consumed.
        elapsed: How long it has run.
        rate: The input that it has lately consumed per second. 0 once it has stalled; None if it is too early to say.
        cpu_share: The share of one core that it has lately used.
        finishing: How long ago it consumed the last of its input; 0 until then.
        awaiting: Whether its code is async and its worker responds, so that slowness only means waiting.
        worker: The id of its worker, as in the history.
        node: The name of its worker's node.
        stopped: How long its process has now been stopped, as by SIGSTOP or an injected `Stall`; 0 if it is not.
        delay_share: The share of its recent time for which its process was stopped, or starved of a core that
            another worker could have had. Waiting for I/O or a timer does not count.
        rate_before: Its own earlier rate, if it has since settled at under a quarter of that; otherwise None.
    """

    size: float
    done: float
    elapsed: float
    rate: float | None
    cpu_share: float
    finishing: float = 0.0
    awaiting: bool = False
    worker: int = 0
    node: str = ""
    stopped: float = 0.0
    delay_share: float = 0.0
    rate_before: float | None = None

    @property
    def progress(self) -> float:
        """The share of its input that it has consumed, from 0 to 1."""
        return self.done / self.size if self.size else 0.0

    @property
    def remaining(self) -> float:
        """Seconds until it ends at its recent rate: 0 if that is not known, and infinity if it has stalled.

        Once its input has run out there is no rate to go by, so it is taken to need as long again as `finishing`.
        """
        if self.rate is None:
            return 0.0
        return (self.size - self.done) / self.rate + self.finishing if self.rate else math.inf


@dataclass(frozen=True, slots=True)
class TaskView:
    """A running task, as a policy sees it. Its peers are the other tasks of its stage, running or finished.

    Attributes:
        name: Such as "map-3". An action names its task by this.
        attempt: Its original attempt.
        backup: Its backup, or None.
        median_rate: The median rate of its peers, or None if none has a rate yet.
        fresh_seconds: How long a new attempt would take at that rate, or None if that is not known.
        can_split: Whether a `Split` could be carried out now.
        costly_since: Its `elapsed` when a `DropBackup` last marked it as costly, or None. A task is costly when its
            input is what makes it slow, so that a backup does not help. A task that is split off inherits this.
    """

    name: str
    attempt: AttemptView
    backup: AttemptView | None
    median_rate: float | None
    fresh_seconds: float | None
    can_split: bool
    costly_since: float | None


@dataclass(frozen=True, slots=True)
class Stage:
    """What a policy is given: the map tasks of one source, or the reduce tasks, of one job.

    Attributes:
        running: The tasks that are running.
        durations: The seconds that each of the last 128 tasks to finish took.
        rates: The input per second of the last 128 tasks to finish, leaving out costly ones.
        finished: How many tasks have finished.
        queued: How many are waiting for a worker.
        total: How many there are in all.
        workers: How many workers the whole pool has.
        startup: Seconds until a backup could begin.
        slow_fraction: The job's `Speculation.slow_fraction`.
        kind: "map", "merge" or "reduce".
        idle: How many of the pool's workers are free.
    """

    running: Sequence[TaskView]
    durations: Sequence[float]
    rates: Sequence[float]
    finished: int
    queued: int
    total: int
    workers: int
    startup: float
    slow_fraction: float
    kind: str = "map"
    idle: int = 0


@dataclass(frozen=True, slots=True)
class Backup:
    """An action: start a second attempt of a task. Whichever finishes first counts.

    Args:
        task: The task's name.
        reason: Why, for the history and the report.
        reserve: Whether the pool's reserve worker may run the backup, if no other worker is idle.

    Example:
        yield Backup(task.name, "it has stalled")
    """

    task: str
    reason: str
    reserve: bool = False


@dataclass(frozen=True, slots=True)
class Split:
    """An action: hand the end of a task's unread input to an idle worker, as a new task.

    Args:
        task: The task's name.
        reason: Why, for the history and the report.
        share: How much of the unread input to hand over, from 0 to 1.

    Example:
        yield Split(task.name, "it has a minute to go", share=0.75)
    """

    task: str
    reason: str
    share: float = 0.5

    def __post_init__(self) -> None:
        SHARE.check("share", self.share)


@dataclass(frozen=True, slots=True)
class DropBackup:
    """An action: kill a task's backup, and mark the task as costly (see `TaskView.costly_since`).

    Args:
        task: The task's name.
        reason: Why, for the history and the report.

    Example:
        yield DropBackup(task.name, "the backup is no quicker")
    """

    task: str
    reason: str


Action: TypeAlias = Backup | Split | DropBackup
# Actions come most urgent first. The scheduler takes those that the caps and the idle workers allow.
Policy: TypeAlias = Callable[[Stage], Iterable[Action]]


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How a job deals with slow tasks: by backups, which are second attempts, and by splitting their input.

    The number of backups that run at once in a stage is capped at the largest of `min_backups`, `cap_running` and
    `cap_total`. A round is one time that the scheduler asks the policy about a stage.

    Args:
        maps: Whether map tasks get backups.
        reduces: Whether reduce tasks get backups.
        split: Whether a long task may hand part of its unread input to an idle worker.
        cap_running: The cap on backups, as a share of the stage's running tasks.
        cap_total: The cap on backups, as a share of all the stage's tasks.
        min_backups: The cap on backups, as a number.
        wait_after_backup: Seconds from a round that launched a backup to the next round.
        wait_after_none: Seconds from any other round to the next.
        slow_fraction: For the default policy, a task is slow when its rate is below this share of the median.
        policy: The function that chooses what to do; see `aiomr.policies`. None is `aiomr.policies.Default()`.

    Example:
        await aiomr.run(job, "logs/", speculation=aiomr.Speculation(reduces=False, min_backups=2))
    """

    maps: bool = True
    reduces: bool = True
    split: bool = True
    cap_running: float = 0.1
    cap_total: float = 0.01
    min_backups: int = 10
    wait_after_backup: float = 0.1
    wait_after_none: float = 0.05
    slow_fraction: float = 1.0
    policy: Policy | None = None

    def __post_init__(self) -> None:
        for name in ("maps", "reduces", "split"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"Speculation({name}={getattr(self, name)!r}): give True or False")
        check_fields(self, cap_running=SHARE, cap_total=SHARE, slow_fraction=SHARE)
        check_fields(self, min_backups=Number(), wait_after_backup=Number(), wait_after_none=Number())
        if self.policy is not None and (isinstance(self.policy, type) or not callable(self.policy)):
            raise UsageError("Speculation(policy=...) takes a function of a Stage, such as aiomr.policies.Late()")

    def cap(self, running: int, total: int) -> float:
        """Return how many backups may run at once in a stage with `running` tasks running, of `total`."""
        return max(self.min_backups, self.cap_running * running, self.cap_total * total)
