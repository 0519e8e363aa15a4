"""Faults to inject with `faults=`, to see how a job copes. They work alike in real runs and in `simulate`.

A fault is aimed at one attempt of one task, as in `Crash(task="map-0")`, or is drawn for every attempt, as in
`Crash(probability=0.1, seed=7)`. Tasks are named "map-0", "map-1", ... in input order, and "reduce-0", ...
by partition.
"""

from __future__ import annotations

import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from aiomr.checks import COUNT, POSITIVE, SHARE, Number, check_fields
from aiomr.errors import UsageError


@dataclass(frozen=True)
class Injection:
    """What the faults do to one attempt. `stall_at` and `crash_at` are shares of its input."""

    speed: float = 1.0
    stall_at: float | None = None
    stall_seconds: float | None = None
    crash_at: float | None = None
    run: Literal["lose", "cut", "flip"] | None = None  # what happens to one of the run files that it writes


@dataclass(frozen=True, kw_only=True)
class Fault:
    """The base class of the faults, which chooses the attempts that they hit. Give `task` or `probability`.

    Args:
        task: The task to hit, such as "map-0" or "reduce-1".
        attempt: Which attempt of that task to hit, counted from 0. None hits every one.
        probability: The chance that any attempt of any task is hit.
        seed: Fixes the random draws, so that the same attempts are hit each time.
    """

    task: str | None = None
    attempt: int | None = 0
    probability: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        name = type(self).__name__
        if (self.task is None) == (self.probability is None):
            raise UsageError(f"{name} takes either task=, such as 'map-0', or probability=")
        if self.task is not None and not re.fullmatch(r"(map|merge|reduce)-\d+", str(self.task)):
            raise UsageError(f"{name}: tasks are named like 'map-0' and 'reduce-1', not {self.task!r}")
        if self.attempt is not None:
            check_fields(self, attempt=COUNT)
        if self.probability is not None:
            check_fields(self, probability=SHARE)

    def hits(self, task: str, number: int) -> bool:
        """Whether the fault hits the attempt with this `number` of a task."""
        if self.probability is None:
            return task == self.task and self.attempt in (None, number)
        return self._draw(f"{task} {number}")

    def redrawn(self, seed: int) -> Self:
        """Return this fault as `compare` injects it in the run that has `seed`."""
        # Two faults that were given different seeds must stay independent of each other.
        return replace(self, seed=seed + (zlib.crc32(str(self.seed).encode()) << 32 if self.seed else 0))

    def _draw(self, subject: str) -> bool:
        return random.Random(f"{type(self).__name__} {self.seed} {subject}").random() < (self.probability or 0)

    def apply_to(self, injection: Injection) -> Injection:
        """Return `injection` with this fault's effect added."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SlowAttempt(Fault):
    """Make an attempt slow, as if its process were starved of a core.

    Args:
        speed: The share of the time for which it works. It sleeps for the rest.
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.SlowAttempt(task="map-0", speed=0.1))
    """

    speed: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, speed=Number(most=1, above=True))

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, speed=injection.speed * self.speed)


@dataclass(frozen=True, kw_only=True)
class SlowWorker(SlowAttempt):
    """Make the worker that gets an attempt slow for the rest of the job. A probability is drawn once for each worker.

    Args:
        speed: The share of the time for which it works. It sleeps for the rest.
        replacements: Whether every worker beyond those that the job began with is slow too.
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.SlowWorker(probability=0.1))
    """

    replacements: bool = False


@dataclass(frozen=True, kw_only=True)
class Stall(Fault):
    """Make an attempt stop making progress, as if its process were stopped.

    Args:
        at: The share of its input after which it stops.
        seconds: How long it stops for. None is for ever.
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.Stall(task="map-0", at=0.5))
    """

    at: float = 0.0
    seconds: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, at=SHARE)
        if self.seconds is not None:
            check_fields(self, seconds=POSITIVE)

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, stall_at=self.at, stall_seconds=self.seconds)


@dataclass(frozen=True, kw_only=True)
class Crash(Fault):
    """Kill the worker that is running an attempt.

    Args:
        at: The share of the attempt's input after which the worker is killed.
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.Crash(task="reduce-0"))
    """

    at: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, at=SHARE)

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, crash_at=self.at)


@dataclass(frozen=True, kw_only=True)
class LostRun(Fault):
    """Let a map attempt succeed, but delete one of its runs, the files that it wrote for the reduce tasks.

    Args:
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.LostRun(task="map-0"))
    """

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, run="lose")


@dataclass(frozen=True, kw_only=True)
class DamagedRun(Fault):
    """Let a map attempt succeed, but damage one of its runs, the files that it wrote for the reduce tasks.

    Args:
        cut: Whether the file loses its end. Otherwise it has one bit flipped.
        task, attempt, probability, seed: Which attempts are hit; see `Fault`.

    Example:
        await aiomr.run(job, "logs/", faults=aiomr.faults.DamagedRun(task="map-0", cut=True))
    """

    cut: bool = False

    def apply_to(self, injection: Injection) -> Injection:
        return replace(injection, run="cut" if self.cut else "flip")


class FaultPlanner:
    """Applies the faults of one job, and remembers which workers they have slowed."""

    def __init__(self, faults: Sequence[Fault], workers: int) -> None:
        self._faults = faults
        self._workers = workers
        self._ordinals: dict[int, int] = {}  # numbers the workers from 0, in the order that this job meets them
        self._slowed: set[tuple[Fault, int]] = set()

    def injection(self, task: str, number: int, worker: int) -> Injection | None:
        """Return what the faults do to the attempt with this `number` of a task, or None if none hits it."""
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
