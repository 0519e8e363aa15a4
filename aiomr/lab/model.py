"""The model behind `simulate`: what a task costs, what a node can do, and where an attempt is at any moment."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from aiomr.errors import UsageError, brief
from aiomr.faults import Injection

_OVERHEAD = 0.002  # seconds from an order to the first record


def check(name: str, value: object, least: float, most: float = math.inf, *, whole: bool = False) -> None:
    if not isinstance(value, Integral if whole else Real) or not least <= float(value) <= most or value == math.inf:
        limits = f"from {least:,} " + ("up" if most == math.inf else f"to {most:,}")
        raise UsageError(f"{name} must be a {'whole ' * whole}number {limits}, not {brief(value)}")


@dataclass(frozen=True, slots=True)
class Work:
    """A task that takes a healthy worker `seconds`, for `size` bytes of input."""

    seconds: float
    _: KW_ONLY
    size: int = 64 << 20
    sorting: float = 0.0  # the share of its time in which it is busy, but reads nothing and shows no progress
    spills: int = 1  # how many such pauses it makes; the last is at its end
    divisible: bool = True

    def __post_init__(self) -> None:
        check("a task's seconds", self.seconds, 1e-6)
        check("size", self.size, 1, whole=True)
        check("sorting", self.sorting, 0, 0.99)
        check("spills", self.spills, 1, whole=True)


@dataclass(frozen=True, slots=True)
class Node:
    """A machine. Times are seconds after the job begins. When it leaves, its map output goes with it."""

    workers: int = 1
    _: KW_ONLY
    speed: float = 1.0  # of every worker on it, replacements too
    joins: float = 0.0
    leaves: float | None = None

    def __post_init__(self) -> None:
        check("workers", self.workers, 1, whole=True)
        check("speed", self.speed, 0.001)
        check("joins", self.joins, 0)
        if self.leaves is not None:
            check("leaves", self.leaves, self.joins)


class Course:
    """One attempt's way through `size` bytes of some Work. Effort is measured in a healthy worker's seconds."""

    def __init__(self, work: Work, size: int, began: float, node_speed: float, injection: Injection) -> None:
        self.size = size  # shrinks when the task is split
        self._work = work
        self._began = began + _OVERHEAD
        self._node_speed, self._speed = node_speed, node_speed * injection.speed
        self._stretch, self._cycle = work.size / work.spills, work.seconds / work.spills  # of one spill
        self._reading = self._cycle * (1 - work.sorting)
        self._stall_at = None if injection.stall_at is None else injection.stall_at * size
        self._stall_seconds = injection.stall_seconds or math.inf

    def at(self, now: float) -> tuple[float, float]:
        """The input that it has consumed, and the CPU seconds that it has used."""
        awake = max(now - self._began, 0)
        if self._stall_at is not None:
            awake -= min(max(awake - self._effort_for(self._stall_at) / self._speed, 0), self._stall_seconds)
        spills, effort = divmod(awake * self._speed, self._cycle)
        done = self._stretch * (spills + min(effort / self._reading, 1))
        return min(round(done, 3), self.size), awake * self._speed / self._node_speed

    def reaches(self, position: float) -> float:
        return self._time_of(self._effort_for(position))

    @property
    def ends(self) -> float:
        return self._time_of(max(self._work.seconds * self.size / self._work.size, self._effort_for(self.size)))

    def wakes(self, now: float) -> float:
        """`now`, unless it has stalled."""
        if self._stall_at is None or now < self._began + self._effort_for(self._stall_at) / self._speed:
            return now
        return max(now, self.reaches(self._stall_at))

    def _effort_for(self, position: float) -> float:
        spills, rest = divmod(min(position, self.size), self._stretch)
        return spills * self._cycle + rest / self._stretch * self._reading

    def _time_of(self, effort: float) -> float:
        has_stalled = self._stall_at is not None and effort >= self._effort_for(self._stall_at)
        return self._began + effort / self._speed + (self._stall_seconds if has_stalled else 0)
