"""Notice when the system keeps a worker from running. That is seen from outside, as a stopped worker cannot tell."""

from __future__ import annotations

from aiomr import system
from aiomr.scheduler.events import Delayed

_LOOK_SECONDS = 0.09  # between looks, so that an attempt shorter than this costs nothing
_LEAST_SHARE = 0.1  # any process waits for a core for less than this share of its time


class DelayMonitor:
    """Watches the process of one attempt."""

    def __init__(self, attempt: int, pid: int, now: float) -> None:
        self._attempt, self._pid = attempt, pid
        self._looked = now
        self._was_stopped = False
        self._queued: float | None = None

    def look(self, now: float, silence: float) -> Delayed | None:
        """Return the delay since the last look, if there was any. `silence` is the time since the last message."""
        if (passed := now - self._looked) < _LOOK_SECONDS:
            return None
        self._looked = now
        was_stopped, self._was_stopped = self._was_stopped, silence >= _LOOK_SECONDS and system.is_stopped(self._pid)
        if self._was_stopped:
            return Delayed(self._attempt, passed if was_stopped else _LOOK_SECONDS, stopped=True)
        before, self._queued = self._queued, system.seconds_queued(self._pid)
        waited = 0.0 if before is None else self._queued - before
        # On a machine that is merely busy, a backup would wait as long as the original, and make it wait longer.
        if waited > _LEAST_SHARE * passed and system.is_handicapped(self._pid):
            return Delayed(self._attempt, waited, stopped=False)
        return Delayed(self._attempt, 0.0, stopped=False) if was_stopped else None  # to say that it runs again
