"""Hand out the groups of a reduce attempt's range, and give up its unreduced end when the scheduler asks.

One key can take a reducer minutes, so a proposal is answered in a thread of its own, while the call goes on.
"""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from aiomr.errors import CorruptRun
from aiomr.scheduler.events import SplitAnswered
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.partition import choose_cut
from aiomr.shuffle.runs import Run
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import MustBeWhole
from aiomr.worker.cursor import Cursor

Groups = PairBlock | Iterator[PairBlock]  # some whole groups, or the pieces of one large group


class KeyRangeReader:
    """Decides which keys belong to an attempt. A key that the reducer has begun always does."""

    def __init__(self, attempt: WorkerAttempt) -> None:
        self._attempt = attempt
        assigned = attempt.assignment.key_range
        self.is_piece = assigned.is_piece  # of a partition, whose other keys belong to other tasks
        self.is_divisible = assigned.is_divisible
        self.runs: list[Run] = []
        self.seconds_at_stake = 0.0  # spent on writing the part, which a split would make the host do again
        self._began = time.monotonic()
        self._cut: bytes | None = None
        self._block: PairBlock | None = None  # the latest to be handed out
        self._cursor: Cursor | None = None  # over that block's keys, if they are reduced one by one
        self._stop: int | None = None  # where the cut falls within that block
        self._must_be_whole = False
        self._lock = threading.RLock()
        self._answering: threading.Thread | None = None

    def within(self, wholes: Iterator[Groups]) -> Iterator[Groups]:
        """Pass on what `whole_groups` gives, as far as the range reaches."""
        for whole in wholes:
            self.check()
            head = whole if isinstance(whole, PairBlock) else next(whole)
            with self._lock:
                if (stop := self._index_of_cut(head)) == 0:
                    return
                self._block, self._cursor, self._stop = head.slice(0, stop), None, None
                block = self._block
            if isinstance(whole, PairBlock):
                yield block
                self._count(block.slice(0, self._index_of_cut(block)))
            else:
                yield (pieces := self.counted(chain([head], whole)))
                for _ in pieces:  # those that the reducer left unread
                    pass

    def counted(self, blocks: Iterator[PairBlock]) -> Iterator[PairBlock]:
        return map(self._count, blocks)

    def _count(self, block: PairBlock) -> PairBlock:
        self._attempt.metrics.count("reduce.in", len(block.values), block.nbytes)
        self._attempt.metrics.figures["reduce.groups"] += len(block) - block.continues
        return block

    def _index_of_cut(self, block: PairBlock) -> int:
        return len(block) if self._cut is None else bisect_left(range(len(block)), self._cut, key=block.order_at)

    def passes(self, block: PairBlock, cursor: Cursor) -> Iterator[Iterator[Any]]:
        """Yield iterators over the keys of `cursor`, which are those of `block`. A proposal ends one early."""
        with self._lock:
            self._block, self._cursor = block, cursor
        while True:
            yield self._attempt.items_of(cursor)
            with self._lock:
                if not cursor.resume(self._stop):
                    return

    def keep_whole(self) -> bool:
        """Refuse all later proposals. Return whether the attempt still has its whole partition."""
        with self._lock:
            self.is_divisible = False
            return not self.is_piece

    def partition(self) -> int:
        """Return the partition for user code, which may then count on seeing all of it."""
        self._must_be_whole |= not self.keep_whole()
        return self._attempt.assignment.index

    def check(self) -> None:
        if self._must_be_whole:
            raise MustBeWhole("it read context().partition after its task was split")

    def propose(self, end: int) -> None:
        self._answering = threading.Thread(target=self._answer, args=(end,), daemon=True)
        self._answering.start()

    def close(self) -> None:
        """Make the range final."""
        self.keep_whole()
        if self._answering:
            with suppress(RuntimeError):  # it has yet to start, and will refuse
                self._answering.join()

    def measure(self) -> tuple[int, int]:
        """Count the records and the stored bytes in the final range. A block on its edge counts only in part."""
        records = size = 0
        for opened in self.runs:
            run = opened.between(opened.low, self._cut or opened.high)
            for at, entry in enumerate(run.entries):
                own = len(run.read(entry).values) if at in (0, len(run.entries) - 1) else entry.records
                records, size = records + own, size + entry.length * own // max(entry.records, 1)
        return records, size

    def _answer(self, end: int) -> None:
        attempt = self._attempt
        with self._lock:
            size = end - attempt.start
            if not (cut := self._choose_cut(size)):
                attempt.send(SplitAnswered(attempt.assignment.attempt, None))
                return
            # The range shrinks before the answer leaves, so no key can belong to both tasks.
            self._cut, self.is_piece, attempt.size = cut, True, size
            if self._cursor and self._block:
                self._stop = self._index_of_cut(self._block)
            attempt.send(SplitAnswered(attempt.assignment.attempt, end, cut))

    def _choose_cut(self, size: int) -> bytes | None:
        """Choose where the range should end for the attempt to shrink to about `size`, if it can end any sooner."""
        attempt, block, cursor = self._attempt, self._block, self._cursor
        if not self.is_divisible or block is None or not 0 < size < attempt.size:
            return None
        if not self.is_piece and self.seconds_at_stake > (time.monotonic() - self._began) * (1 - size / attempt.size):
            return None
        if cursor:
            cursor.interrupt()
        begun = block.order_at(max(cursor.started - 1, 0) if cursor else -1)
        kept = max(size - attempt.done, 0) / max(attempt.size - attempt.done, 1)
        with suppress(CorruptRun, OSError):  # the merge will meet it too, and report it
            return choose_cut(self.runs, begun, self._cut or attempt.assignment.key_range.high, kept)
        return None
