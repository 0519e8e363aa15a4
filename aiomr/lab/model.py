"""The model behind `simulate`: what a task costs, what a node can do, and where an attempt is at any moment."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from aiomr.checks import POSITIVE_COUNT, Number, check_fields
from aiomr.faults import Injection

MOST_SECONDS = 1e9  # about 30 years. Virtual time must stay finite
LAUNCH_SECONDS = 0.002  # seconds from an attempt's launch to its first record


@dataclass(frozen=True, slots=True)
class Work:
    """What one task costs, for `aiomr.simulate`.

    Args:
        seconds: How long it takes a healthy worker.
        size: Its bytes of input. At the same size, a longer task has costlier records.
        sorting: The share of its time in which it is busy, but reads nothing and shows no progress.
        spills: How many pauses that time is divided into. The last is at its end.
        divisible: Whether it agrees to be split. One that runs an external command, for one, does not.

    Example:
        aiomr.simulate([Work(10, sorting=0.2, spills=3)] * 8)
    """

    seconds: float
    _: KW_ONLY
    size: int = 64 << 20
    sorting: float = 0.0
    spills: int = 1
    divisible: bool = True

    def __post_init__(self) -> None:
        check_fields(self, seconds=Number(1e-6, MOST_SECONDS), sorting=Number(most=0.99))
        check_fields(self, size=POSITIVE_COUNT, spills=POSITIVE_COUNT)


@dataclass(frozen=True, slots=True, kw_only=True)
class UnevenWork(Work):
    """A task of a replay, some parts of whose input cost more than others.

    Reading up to each of `positions` takes as long as reading up to the matching one of `evened` would if the cost
    were spread evenly. Both rise from 0 to `size`. A position repeats where the task spent time without advancing.
    """

    positions: Sequence[float]
    evened: Sequence[float]

    def to_even(self, position: float) -> float:
        return _interpolate(position, self.positions, self.evened) if position > 0 else 0

    def from_even(self, position: float) -> float:
        return _interpolate(position, self.evened, self.positions)


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    after = bisect_right(xs, x)
    if after == len(xs):
        return ys[-1]
    return ys[after - 1] + (ys[after] - ys[after - 1]) * (x - xs[after - 1]) / (xs[after] - xs[after - 1])


@dataclass(frozen=True, slots=True)
class Node:
    """A machine, for `aiomr.simulate`.

    Args:
        workers: How many workers it has.
        speed: How fast all its workers are, where 1 is healthy.
        joins: When it joins the cluster, in seconds after the job begins.
        leaves: When it leaves and takes its map output with it, or None if it stays.

    Example:
        aiomr.simulate([10] * 80, nodes=[Node(4), Node(4, speed=0.2), Node(4, leaves=25)])
    """

    workers: int = 1
    _: KW_ONLY
    speed: float = 1.0
    joins: float = 0.0
    leaves: float | None = None

    def __post_init__(self) -> None:
        check_fields(self, workers=POSITIVE_COUNT, speed=Number(0.001, 1e9), joins=Number(most=MOST_SECONDS))
        if self.leaves is not None:
            check_fields(self, leaves=Number(self.joins, MOST_SECONDS))


class ProgressCurve:
    """How much of its `size` bytes a simulated attempt has consumed at each moment.

    For each spill it reads at an even rate, and then sorts without reading. *Effort* is work, measured in the seconds
    that it would take a healthy worker.
    """

    def __init__(
        self, work: Work, size: int, began: float, node_speed: float, injection: Injection, start: int = 0
    ) -> None:
        self.size = size  # shrinks when the task is split
        self._work, self._start = work, start
        self._began = began + LAUNCH_SECONDS
        self._node_speed, self._speed = node_speed, node_speed * injection.speed
        self._spill_size, self._spill_effort = work.size / work.spills, work.seconds / work.spills
        self._reading_effort = self._spill_effort * (1 - work.sorting)
        self._stall_at = None if injection.stall_at is None else injection.stall_at * size
        self._stall_seconds = injection.stall_seconds or math.inf

    def at(self, now: float) -> tuple[float, float]:
        """Return the input that it has consumed by `now`, and the CPU seconds that it has used."""
        awake = max(now - self._began, 0)
        if self._stall_at is not None:
            awake -= min(max(awake - self._effort_for(self._stall_at) / self._speed, 0), self._stall_seconds)
        spills, effort = divmod(awake * self._speed, self._spill_effort)
        done = self._spill_size * (spills + min(effort / self._reading_effort, 1))
        if isinstance(self._work, UnevenWork):
            done = max(self._work.from_even(self._work.to_even(self._start) + done) - self._start, 0)
        return min(round(done, 3), self.size), awake * self._speed / self._node_speed

    def reaches(self, position: float) -> float:
        """Return the time at which it has consumed `position` bytes."""
        return self._time_of(self._effort_for(position))

    @property
    def ends(self) -> float:
        effort = self._work.seconds * self._evened(self.size) / self._work.size
        return self._time_of(max(effort, self._effort_for(self.size)))

    def wakes(self, now: float) -> float:
        """Return when it can next answer a message: `now`, or the end of the stall that it is in."""
        if self._stall_at is None or now < self._began + self._effort_for(self._stall_at) / self._speed:
            return now
        return max(now, self.reaches(self._stall_at))

    def _evened(self, position: float) -> float:
        """Return how many bytes of average cost are as much work as its first `position` bytes."""
        if isinstance(self._work, UnevenWork):
            return self._work.to_even(self._start + position) - self._work.to_even(self._start)
        return position

    def _effort_for(self, position: float) -> float:
        spills, rest = divmod(self._evened(min(position, self.size)), self._spill_size)
        return spills * self._spill_effort + rest / self._spill_size * self._reading_effort

    def _time_of(self, effort: float) -> float:
        has_stalled = self._stall_at is not None and effort >= self._effort_for(self._stall_at)
        return self._began + effort / self._speed + (self._stall_seconds if has_stalled else 0)
