"""Hold a worker to its job's `memory_limit`. That is done from outside, as a call in C may never let go of the GIL."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiomr import system

_LOOK_SECONDS = 0.01
_CLOSE_LOOK_SECONDS = 0.1  # after a look that had to walk the page tables of the worker's children
_MOST_LEFT_OVER = 0.1  # of the limit. It is forgiven, to spare a warm worker


class MemoryMonitor:
    """Watches one worker process, and calls `on_excess` if it passes the limit of the attempt that it is running."""

    def __init__(self, pid: int, on_excess: Callable[[], None]) -> None:
        self._pid, self._on_excess = pid, on_excess
        self._when_new = system.resident_size(pid)
        self._job: int | None = None
        self._left_over = 0  # what it held for other jobs when it came to this one
        self._timer: asyncio.TimerHandle | None = None

    def start(self, job: int, limit: int | None) -> bool:
        """Watch an attempt. Return False, and watch nothing, if other jobs have left too much in the process."""
        follows_another, self._job = self._job not in (None, job), job
        if limit is None:
            return True
        if follows_another:
            held = sum(map(system.resident_size, [self._pid, *system.descendants(self._pid)]))
            self._left_over = max(held - self._when_new, 0)
            if self._left_over > _MOST_LEFT_OVER * limit:
                return False
        self._look_after(_LOOK_SECONDS, limit + self._left_over)
        return True

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _look_after(self, seconds: float, limit: int) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look, limit)

    def _look(self, limit: int) -> None:
        own, children = system.resident_size(self._pid), system.descendants(self._pid)
        if own + sum(map(system.resident_size, children)) <= limit:
            self._look_after(_LOOK_SECONDS, limit)
        elif own <= limit and own + sum(map(system.private_size, children)) <= limit:  # forks share most pages
            self._look_after(_CLOSE_LOOK_SECONDS, limit)
        else:
            self._on_excess()
