"""Give a reducer the values of a key that has too many to hold, as they come from the merge.

The values of a small group are a list's iterator, which stays whole however late it is read. So that a large group
behaves the same, the unread values of one that the reducer has kept go to a file before the merge moves on.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from aiomr.columns.objects import in_lists
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.runs import Run
from aiomr.shuffle.sorter import Shuffle
from aiomr.worker.blame import Blamed


class StreamedValues(chain[Any]):
    """The `values` of a group that is not held in memory. It inherits `__next__`, so no Python code runs per value."""

    __slots__ = ()


@dataclass
class _Group:
    pieces: Iterator[PairBlock]  # from the merge at first, and from a file once the merge has moved on


class Streamer:
    """Serves the large groups of one attempt, one after another."""

    def __init__(self, shuffle: Shuffle) -> None:
        self._shuffle = shuffle
        self._lock = threading.RLock()  # a reducer may hand its values to a thread
        self._failure: BaseException | None = None
        self._current: weakref.ref[_Group] | None = None

    def open(self, pieces: Iterator[PairBlock]) -> Iterator[Any]:
        """Return an iterator over the values of one group. Call `move_on` before reading further in the merge."""
        group = _Group(pieces)
        self._current = weakref.ref(group)  # it stays alive only while the reducer keeps the iterator
        return StreamedValues.from_iterable(self._lists(group))

    def move_on(self) -> None:
        """Write the rest of the latest group to a file, if the reducer still holds its iterator."""
        with self._lock:
            self.check()
            if self._current and (group := self._current()):
                with self._shuffle.new_run() as run:
                    for piece in group.pieces:
                        run.write(piece)
                group.pieces = Run(run.path, self._shuffle.codec, run.entries).blocks()

    def check(self) -> None:
        """Raise any error that occurred in fetching values, since the reducer may have caught it and carried on."""
        if self._failure:
            raise self._failure

    def _lists(self, group: _Group) -> Iterator[Iterator[Any]]:
        try:
            while (piece := self._next_piece(group)) is not None:
                yield from self._shuffle.metrics.watch_each("values", map(iter, in_lists(piece.values)))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._failure = Blamed(error) if isinstance(error, Exception) else error
            raise self._failure from None

    def _next_piece(self, group: _Group) -> PairBlock | None:
        with self._lock:
            return next(group.pieces, None)
