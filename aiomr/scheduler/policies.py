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

_STARVED = 1 / 3  # the `delay_share` from which an attempt counts as starved; one equal competitor causes 1/2
_LEAST_ALONE = 0.5  # seconds before a task is judged without peers, since those that began with it may yet show a rate
_MOST_HELPERS = 7  # with more idle workers than this, it is quicker to make large pieces that are split in turn


@dataclass(frozen=True)
class Default:
    """Back up a task that is slower than the median, if the backup would clearly finish first. Split other long tasks.

    A slow reduce task is split where it can be, since costly keys are the usual cause.
    A task with no peers is backed up if its process is stopped or starved, or if its own rate has collapsed.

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
        unread_seconds = sum(task.attempt.remaining for task in stage.running if task.can_split and task.attempt.rate)
        for task in sorted(stage.running, key=lambda task: task.attempt.remaining, reverse=True):
            attempt = task.attempt
            if task.backup:
                if reason := _reason_to_drop(task, task.backup):
                    yield DropBackup(task.name, reason)
            elif reason := self._reason_for_backup(task, stage):
                leaves_a_core = attempt.cpu_share < self.idle_cpu or attempt.stopped > 0 or _is_starved(attempt)
                yield Backup(task.name, reason, reserve=leaves_a_core)
            elif task.can_split and attempt.remaining > self.least_gain:
                left = "no end in sight" if not attempt.rate else f"{attempt.remaining:.1f} s of input left"
                yield Split(
                    task.name,
                    f"{task.name} had {left} while a worker was idle",
                    _fair_share(task, stage, unread_seconds),
                )

    def _reason_for_backup(self, task: TaskView, stage: Stage) -> str | None:
        attempt = task.attempt
        # A backup did not help a costly task, so it gets another only once it has run far longer.
        if task.costly_since is not None and attempt.elapsed < 3 * task.costly_since:
            return None
        if attempt.stopped and attempt.rate == 0:
            return f"it stalled at {attempt.progress:.0%}, as its process was stopped"
        if task.median_rate is None and (reason := self._reason_without_peers(task, stage)):
            return reason
        if attempt.rate is None or task.fresh_seconds is None or attempt.awaiting:
            return None
        # Slowness in a reduce task usually comes from its keys. A split helps either way, and wastes nothing.
        is_skewed = stage.kind == "reduce" and attempt.rate > 0 and not _is_starved(attempt)
        if task.can_split and (is_skewed or task.costly_since is not None):
            return None
        fresh = stage.startup + task.fresh_seconds
        if not attempt.rate:
            return f"it stalled at {attempt.progress:.0%}; a backup should take {fresh:.1f} s"
        if not task.median_rate or attempt.rate >= stage.slow_fraction * task.median_rate:
            return None
        return self._if_beaten(attempt, fresh, f"it ran at {attempt.rate / task.median_rate:.0%} of the median rate")

    def _reason_without_peers(self, task: TaskView, stage: Stage) -> str | None:
        attempt = task.attempt
        if attempt.elapsed < _LEAST_ALONE:
            return None
        if _is_starved(attempt) and not attempt.stopped:
            trouble = f"it was kept from running for {attempt.delay_share:.0%} of the time"
            if not attempt.rate:  # it is in a long call, or gets too little time to show a rate
                return None if attempt.finishing else trouble
            return self._if_beaten(
                attempt, stage.startup + attempt.size * (1 - attempt.delay_share) / attempt.rate, trouble
            )
        # Later input may simply be costlier. One backup that is no quicker settles that for good.
        if attempt.rate and attempt.rate_before and task.costly_since is None and not attempt.awaiting:
            trouble = f"its rate fell to {attempt.rate / attempt.rate_before:.0%} of what it had been"
            return self._if_beaten(attempt, stage.startup + attempt.size / attempt.rate_before, trouble)
        return None

    def _if_beaten(self, attempt: AttemptView, fresh: float, trouble: str) -> str | None:
        """Return the reason for a backup that would take `fresh` seconds, if that would clearly finish first."""
        if attempt.remaining <= self.margin * fresh + self.least_gain:
            return None
        return f"{trouble}, with {attempt.remaining:.1f} s to go; a backup should take {fresh:.1f} s"


def _is_starved(attempt: AttemptView) -> bool:
    return attempt.delay_share >= _STARVED


def _reason_to_drop(task: TaskView, backup: AttemptView) -> str | None:
    original = task.attempt
    if _no_better(backup, original):
        return "it was as slow as the original, so the input itself is costly"
    if task.median_rate is None and not original.delay_share and original.done >= backup.done:
        if backup.rate_before and original.rate:
            return "it slowed down as the original had, so the input itself is costly"
        if original.rate is None:
            return "the original was running freely again"
    return None


def _fair_share(task: TaskView, stage: Stage, unread_seconds: float) -> float:
    """Return the share of its unread input that a task should give up for all the parts to finish together.

    `unread_seconds` is the time left in all the stage's tasks that could be split.
    """
    rate, median = task.attempt.rate, task.median_rate
    if stage.kind == "reduce" and rate and not _is_starved(task.attempt):
        # Its keys will be as slow on any worker. A new task cannot be split until it has shown a rate, so this one
        # hands each of the idle workers that fall to it an equal piece, in successive rounds.
        helpers = stage.idle * task.attempt.remaining / unread_seconds
        return 1 / (1 + min(max(round(helpers), 1), _MOST_HELPERS))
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
