"""Faults to inject with `faults=`, to see how a job copes. They work alike in real runs and in `simulate`.

A fault is aimed at one attempt of one task, as in `Crash(task="map-0")`, or is drawn for every attempt, as in
`Crash(probability=0.1, seed=7)`. Tasks are named "map-0", "map-1", ... in input order, and "reduce-0", ...
by partition.
"""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from aiomr.errors import UsageError


@dataclass(frozen=True)
class Injection:
    """What the faults do to one attempt. Places are shares of its input."""

    speed: float = 1.0
    stall_at: float | None = None
    stall_seconds: float | None = None
    crash_at: float | None = None
    run: Literal["lose", "cut", "flip"] | None = None


@dataclass(frozen=True, kw_only=True)
class Fault:
    task: str | None = None
    attempt: int | None = 0  # of that task; None for every one
    probability: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        name = type(self).__name__
        if (self.task is None) == (self.probability is None):
            raise UsageError(f"{name} takes either task=, such as 'map-0', or probability=")
        if self.task is not None and not re.fullmatch(r"(map|merge|reduce)-\d+", str(self.task)):
            raise UsageError(f"{name}: tasks are named like 'map-0' and 'reduce-1', not {self.task!r}")
        for share in ("probability", "at", "speed"):
            value = getattr(self, share, None)
            if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
                raise UsageError(f"{name}: {share} must lie between 0 and 1, not {value!r}")
        for amount in ("speed", "seconds"):
            value = getattr(self, amount, None)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise UsageError(f"{name}: {amount} must be above 0, not {value!r}")

    def hits(self, task: str, number: int) -> bool:
        if self.probability is None:
            return task == self.task and self.attempt in (None, number)
        return self._draw(f"{task} {number}")

    def _draw(self, subject: str) -> bool:
        return random.Random(f"{type(self).__name__} {self.seed} {subject}").random() < (self.probability or 0)

    def apply_to(self, injection: Injection) -> Injection:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SlowAttempt(Fault):
    """The attempt runs at `speed`, and sleeps for the rest of the time."""

    speed: float = 0.05

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, speed=injection.speed * self.speed)


@dataclass(frozen=True, kw_only=True)
class SlowWorker(SlowAttempt):
    """The worker that gets the attempt stays slow for the rest of the job. A probability is drawn once a worker.

    With `replacements`, so is every worker beyond those that the job began with.
    """

    replacements: bool = False


@dataclass(frozen=True, kw_only=True)
class Stall(Fault):
    """The attempt stops, `at` a share of its input, for `seconds` or for ever."""

    at: float = 0.0
    seconds: float | None = None

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, stall_at=self.at, stall_seconds=self.seconds)


@dataclass(frozen=True, kw_only=True)
class Crash(Fault):
    """The worker is killed, `at` a share of the attempt's input."""

    at: float = 0.5

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, crash_at=self.at)


@dataclass(frozen=True, kw_only=True)
class LostRun(Fault):
    """A map attempt succeeds, but one of its runs disappears."""

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, run="lose")


@dataclass(frozen=True, kw_only=True)
class DamagedRun(Fault):
    """A map attempt succeeds, but one of its runs has a bit flipped or, with `cut`, loses its end."""

    cut: bool = False

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, run="cut" if self.cut else "flip")


class FaultPlanner:
    """Applies the faults of one job, and remembers which workers they have slowed."""

    def __init__(self, faults: Sequence[Fault], workers: int) -> None:
        self._faults = faults
        self._workers = workers
        self._ordinals: dict[int, int] = {}
        self._slowed: set[tuple[Fault, int]] = set()

    def injection(self, task: str, number: int, worker: int) -> Injection | None:
        injection = None
        ordinal = self._ordinals.setdefault(worker, len(self._ordinals))
        for fault in self._faults:
            if self._hits(fault, task, number, ordinal):
                injection = fault.apply_to(injection or Injection())
        return injection

    def _hits(self, fault: Fault, task: str, number: int, ordinal: int) -> bool:
        if not isinstance(fault, SlowWorker):
            return fault.hits(task, number)
        if fault.hits(task, number) if fault.probability is None else fault._draw(f"worker {ordinal}"):
            self._slowed.add((fault, ordinal))
        return (fault, ordinal) in self._slowed or (fault.replacements and ordinal >= self._workers)
