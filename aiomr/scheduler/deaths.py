"""Decide which records of a task kill their workers."""

from __future__ import annotations

from collections import Counter

from aiomr.scheduler.events import Watch


class Deaths:
    """The deaths of one task's workers. One death on a record may be chance, so it takes two to blame it."""

    def __init__(self) -> None:
        self.killers: dict[int, str] = {}
        self._on_record = Counter[int]()
        # Once a worker has passed the memory limit, the job will fail, and waits only to learn what this record is.
        self.over_limit: int | None = None

    def watch(self, memory_limit: int | None) -> Watch:
        return Watch(list(self._on_record), dict(self.killers), memory_limit, self.over_limit)

    def blames(self, record: int) -> bool:
        """Count a death on a record, and return whether that record is now to blame."""
        self._on_record[record] += 1
        return self._on_record[record] > 1

    def skip(self, record: int, error: str) -> int:
        """Have later attempts skip a record. Return how many of the task's earlier failures that excuses."""
        if record in self.killers:  # a rival attempt began before the record was known
            return 0
        unwatched = not self.killers  # the task's first death, when no record was being noted
        self.killers[record] = error
        return self._on_record[record] - 1 + unwatched
