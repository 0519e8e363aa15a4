"""Follow and interrupt a loop over a list from another thread, at no cost to the loop.

A list iterator knows how far it has come, which gives both progress and the record to blame. Draining it, which
the GIL makes one step, ends the loop after its current item. Free-threaded Python has no such step, so there
the loop takes each item under a lock.
"""

from __future__ import annotations

import sysconfig
import threading
from collections.abc import Iterator
from operator import length_hint
from typing import Any

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


class Cursor:
    """A pass over `items`, which takes the attempt's progress from `low` to `high`."""

    def __init__(self, items: list[Any], low: float, high: float) -> None:
        self.items = items
        self._unread = iter(items)
        self.blamed: int | None = None  # async calls run ahead of the item being collected, so they set this
        self.ended: int | None = None  # how many async calls have ended. Any other call ends before the next begins
        self._low, self._high = low, high
        self._stop = len(items)
        self._drained: list[Any] = []
        self._lock = threading.Lock()

    @property
    def iterator(self) -> Iterator[Any]:
        """The items that have not been handed out."""
        return self._unread if HAS_GIL else self._one_at_a_time()

    def _one_at_a_time(self) -> Iterator[Any]:
        while True:
            with self._lock:
                if not length_hint(self._unread):
                    return
                item = next(self._unread)
            yield item

    @property
    def started(self) -> int:
        """How many items have been handed out."""
        with self._lock:
            return self._stop - len(self._drained) - length_hint(self._unread)

    @property
    def current(self) -> int:
        """The index of the item to blame for an error."""
        return max(self.started - 1, 0) if self.blamed is None else self.blamed

    @property
    def done(self) -> float:
        ended = max(self.started - 1, 0) if self.ended is None else self.ended
        return self._low + (self._high - self._low) * ended / max(len(self.items), 1)

    def interrupt(self) -> None:
        """End the loop after its current item. Another thread may call this."""
        with self._lock:
            self._drained.extend(self._unread)

    def resume(self, stop: int | None = None) -> bool:
        """Put back the items that an interruption took, up to the index `stop`, and return whether there are any.

        Call it only after `iterator` has ended.
        """
        with self._lock:
            start = self._stop - len(self._drained)
            self._stop = self._stop if stop is None else stop
            self._unread, self._drained = iter(self.items[start : self._stop]), []
            return start < self._stop
