"""Measures the work of one attempt, for the job's statistics and to show that the attempt is making progress."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from operator import length_hint
from typing import Any

import numpy as np

from aiomr.columns import objects
from aiomr.columns.arrays import Column, Vector

_HOTTEST = 8


class Metrics:
    def __init__(self) -> None:
        self.figures: defaultdict[str, float] = defaultdict(int)
        self.ticks = 0  # rises with each step of work, to show that the attempt is alive
        self._hot_keys: Counter[str] = Counter()
        self._nested = 0.0
        self._gauges: dict[str, Callable[[], object]] = {}
        self._readings: list[object] = []
        self._changes = 0

    def watch(self, name: str, gauge: Callable[[], object]) -> None:
        """Count any change in `gauge()` as work. It replaces the last gauge of that name.

        The thread that reports progress reads the gauges, so the loop that moves one pays nothing.
        """
        self._gauges[name] = gauge

    def watch_each(
        self, name: str, iterators: Iterator[Iterator[Any]], *, at_once: int | None = 1
    ) -> Iterator[Iterator[Any]]:
        """Pass on some list iterators unchanged, and count any reading from them as work.

        Only the latest `at_once` are watched, or all of them if that is None.
        """
        latest = deque[Iterator[Any]](maxlen=at_once)
        self.watch(name, lambda: [(id(each), length_hint(each)) for each in latest.copy()])
        return filterfalse(latest.append, iterators)  # `append` returns None, so all pass, and no Python code runs

    def pulse(self) -> int:
        """Return a number that has risen if any work was done since the last call. Only one thread may call it."""
        readings = [gauge() for gauge in self._gauges.copy().values()]
        self._changes += readings != self._readings
        self._readings = readings
        return self.ticks + self._changes

    def count(self, name: str, records: int, size: int) -> None:
        self.figures[f"{name}.records"] += records
        self.figures[f"{name}.bytes"] += size
        self.ticks += 1

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge the time inside to `name`, less the time of the phases within it."""
        outer, self._nested, start = self._nested, 0.0, time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.figures[f"seconds.{name}"] += seconds - self._nested
            self._nested = outer + seconds

    def note_hot_keys(self, keys: Column, counts: Vector) -> None:
        """Remember the keys with most values, given that `keys[i]` has `counts[i]` of them."""
        floor = max(2, counts.max(initial=0) // 16)
        heavy = np.flatnonzero(counts >= floor)
        if len(heavy) > _HOTTEST:
            heavy = heavy[np.argpartition(counts[heavy], -_HOTTEST)[-_HOTTEST:]]
        for row, count in zip(heavy.tolist(), counts[heavy].tolist()):
            self._hot_keys[objects.label(keys, row)] += count
        if len(self._hot_keys) > 64 * _HOTTEST:
            self._hot_keys = Counter(dict(self._hot_keys.most_common(8 * _HOTTEST)))

    def hot_keys(self) -> dict[str, int]:
        """Return the keys with most values.

        Only the top few of each block are counted, so the counts are lower bounds.
        """
        return dict(self._hot_keys.most_common(_HOTTEST))
