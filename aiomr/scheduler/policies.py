"""Policies for stragglers, to pass as `aiomr.Speculation(policy=...)`.

A policy is a function that takes a `Stage` and yields `Backup`, `Split` and `DropBackup` actions, most urgent first.
The scheduler takes those that its caps and idle workers allow. A policy runs on the event loop, so it must be quick.

Example:
    def impatient(stage):
        for task in stage.running:
            if task.attempt.elapsed > 60:
                yield aiomr.policies.Backup(task.name, "it has run for a minute")
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from aiomr.checks import SHARE, Number, check_fields
from aiomr.scheduler.speculation import Action, AttemptView, Backup, DropBackup, Policy, Split, Stage, TaskView

__all__ = [
    "Action",
    "AttemptView",
    "Backup",
    "Default",
    "DropBackup",
    "Hadoop",
    "Late",
    "Never",
    "Policy",
    "Spark",
    "Split",
    "Stage",
    "TaskView",
]


@dataclass(frozen=True)
class Default:
    """Back up a task that is slower than the median, if the backup would clearly finish first. Split other long tasks.

    Args:
        margin: A backup must be expected to finish this many times sooner than the original.
        least_gain: The fewest seconds that are worth a backup or a split.
        idle_cpu: If a slow task uses less than this share of a core, its backup may run on the reserve worker.

    Example:
        aiomr.Speculation(policy=aiomr.policies.Default(margin=2))
    """

    margin: float = 1.2
    least_gain: float = 0.3
    idle_cpu: float = 0.3

    def __post_init__(self) -> None:
        check_fields(self, margin=Number(), least_gain=Number(), idle_cpu=Number())

    def __call__(self, stage: Stage) -> Iterator[Action]:
        for task in sorted(stage.running, key=lambda task: task.attempt.remaining, reverse=True):
            attempt = task.attempt
            if attempt.rate is None:
                continue
            if task.backup:
                if _no_better(task.backup, attempt):
                    yield DropBackup(task.name, "it was as slow as the original, so the input itself is costly")
            elif reason := self._reason_for_backup(task, stage):
                yield Backup(task.name, reason, reserve=attempt.cpu_share < self.idle_cpu)
            elif task.can_split and attempt.remaining > self.least_gain:
                left = "no end in sight" if not attempt.rate else f"{attempt.remaining:.1f} s of input left"
                yield Split(task.name, f"{task.name} had {left} while a worker was idle", _fair_share(task))

    def _reason_for_backup(self, task: TaskView, stage: Stage) -> str | None:
        attempt = task.attempt
        if attempt.rate is None or task.fresh_seconds is None or attempt.awaiting:
            return None
        # A backup did not help a costly task, so it gets another only if it cannot be split and has run far longer.
        if task.costly_since is not None and (task.can_split or attempt.elapsed < 3 * task.costly_since):
            return None
        fresh = stage.startup + task.fresh_seconds
        if not attempt.rate:
            return f"it stalled at {attempt.progress:.0%}; a backup should take {fresh:.1f} s"
        if not task.median_rate or attempt.rate >= stage.slow_fraction * task.median_rate:
            return None
        if attempt.remaining <= self.margin * fresh + self.least_gain:
            return None
        return (
            f"it ran at {attempt.rate / task.median_rate:.0%} of the median rate, with {attempt.remaining:.1f} s "
            f"to go; a backup should take {fresh:.1f} s"
        )


def _fair_share(task: TaskView) -> float:
    """Return the share of its unread input that a task should give up for both parts to finish together."""
    rate, median = task.attempt.rate, task.median_rate
    if not rate or not median or rate >= median or task.costly_since is not None:
        return 0.5
    return min(median / (median + rate), 0.75)  # no more, because the input may be what is slow


def _no_better(backup: AttemptView, original: AttemptView) -> bool:
    """Whether a backup is neither much faster than its original nor likely to finish well before it."""
    if backup.rate is None or original.rate is None:
        return False
    return backup.rate <= 2 * original.rate and 1.25 * backup.remaining >= original.remaining


@dataclass(frozen=True)
class Never:
    """Ask for no backups and no splits.

    Example:
        aiomr.Speculation(policy=aiomr.policies.Never())
    """

    def __call__(self, stage: Stage) -> list[Action]:
        return []


@dataclass(frozen=True)
class Hadoop:
    """Hadoop's default rule: once no task is queued, back up the one task that a backup should beat by most.

    Args:
        finished_share: The share of the stage's tasks that must have finished first.

    Example:
        aiomr.Speculation(policy=aiomr.policies.Hadoop())
    """

    finished_share: float = 0.05

    def __post_init__(self) -> None:
        check_fields(self, finished_share=SHARE)

    def __call__(self, stage: Stage) -> Iterator[Action]:
        if stage.queued or not stage.durations or stage.finished < self.finished_share * stage.total:
            return
        fresh = statistics.fmean(stage.durations)
        gain, name = max(((_seconds_left(t.attempt) - fresh, t.name) for t in _without_backup(stage)), default=(0, ""))
        if gain > 0:
            yield Backup(name, f"a backup should end {gain:.1f} s sooner")


@dataclass(frozen=True)
class Late:
    """Longest Approximate Time to End: once no task is queued, back up the slow tasks that have most time left.

    Args:
        slow_share: The share of the tasks, slowest first, that count as slow.
        cap: The share of the workers that may run backups at once. One always may.
        least_seconds: How long a task must have run before it is judged.

    Example:
        aiomr.Speculation(policy=aiomr.policies.Late(cap=0.2))
    """

    slow_share: float = 0.25
    cap: float = 0.1
    least_seconds: float = 0.5

    def __post_init__(self) -> None:
        check_fields(self, slow_share=SHARE, cap=SHARE, least_seconds=Number())

    def __call__(self, stage: Stage) -> Iterator[Action]:
        settled = [task for task in _without_backup(stage) if task.attempt.elapsed >= self.least_seconds]
        speeds = sorted([*(_speed(task.attempt) for task in settled), *(1 / max(d, 1e-9) for d in stage.durations)])
        if stage.queued or len(speeds) < 2:
            return
        threshold = speeds[min(max(int(self.slow_share * len(speeds)), 1), len(speeds) - 1)]
        slow = [task for task in settled if _speed(task.attempt) < threshold]
        slow.sort(key=lambda task: _seconds_left(task.attempt), reverse=True)
        room = max(1, int(self.cap * stage.workers)) - (len(stage.running) - len(_without_backup(stage)))
        for task in slow[: max(room, 0)]:
            yield Backup(task.name, f"it was among the slowest {self.slow_share:.0%}, with most time left")


@dataclass(frozen=True)
class Spark:
    """Spark's rule: once most tasks have finished, back up each that has run for several times the median duration.

    Args:
        multiplier: How many times the median duration a task must have run.
        quantile: The share of the stage's tasks that must have finished first.

    Example:
        aiomr.Speculation(policy=aiomr.policies.Spark(multiplier=1.5, quantile=0.75))
    """

    multiplier: float = 3.0
    quantile: float = 0.9

    def __post_init__(self) -> None:
        check_fields(self, multiplier=Number(), quantile=SHARE)

    def __call__(self, stage: Stage) -> Iterator[Action]:
        if not stage.durations or stage.finished < int(self.quantile * stage.total):
            return
        median = statistics.median(stage.durations)
        for task in _without_backup(stage):
            if task.attempt.elapsed > max(self.multiplier * median, 0.1):
                yield Backup(task.name, f"it had run for {task.attempt.elapsed:.1f} s; the median is {median:.1f} s")


def _without_backup(stage: Stage) -> list[TaskView]:
    return [task for task in stage.running if task.backup is None]


def _speed(attempt: AttemptView) -> float:
    """Return the share of its input that an attempt has consumed per second, since it began."""
    return max(attempt.progress, 0.0001) / max(attempt.elapsed, 1e-9)


def _seconds_left(attempt: AttemptView) -> float:
    return 1 / _speed(attempt) - attempt.elapsed
