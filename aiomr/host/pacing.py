"""Choose the size of a stream's next split, so that little is read ahead of its workers or of its consumer."""

from __future__ import annotations

import math
from dataclasses import dataclass

from aiomr.history import Attempt

_SPLIT_SECONDS = 0.1
# A task may have a fixed cost, such as `setup()`, which smaller splits would only multiply. That cost is at most the
# time of the shortest task, so a split is allowed this many times as long.
_SHORTEST_TASKS = 8
_UNMEASURED = 8  # records in a split, until both rates are known


@dataclass
class _Rate:
    """Records per second, with recent measurements counting most."""

    records: float = 0
    seconds: float = 0

    def add(self, records: int, seconds: float) -> None:
        self.records, self.seconds = self.records / 2 + records, self.seconds / 2 + seconds


class Pacer:
    """Measures one streamed job. No split that it suggests has fewer than `least` records."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._working, self._consuming = _Rate(), _Rate()
        self._shortest = math.inf
        self._sizes: dict[int, int] = {}  # of the attempts whose output has not been consumed
        self._has_begun = False

    def note_commit(self, attempt: Attempt) -> None:
        self._working.add(attempt.size, attempt.seconds)
        self._shortest = min(self._shortest, attempt.seconds)
        self._sizes[attempt.id] = attempt.size

    def note_consumed(self, attempt: int, seconds: float) -> None:
        """Take note of how long the consumer spent on an attempt's output."""
        if size := self._sizes.pop(attempt, 0):
            self._consuming.add(size, seconds)

    def next_size(self) -> int:
        """Return how many records the next split should have. The first has one, to find the fixed cost."""
        if not self._consuming.records:
            size, self._has_begun = _UNMEASURED if self._has_begun else 1, True
        else:
            cost = max(rate.seconds / rate.records for rate in (self._working, self._consuming))
            size = int(max(_SPLIT_SECONDS, _SHORTEST_TASKS * self._shortest) / max(cost, 1e-9))
        return max(size, self._least)
