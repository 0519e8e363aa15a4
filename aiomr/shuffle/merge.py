"""Merge sorted runs into one sorted stream of blocks, combining as they meet.

The values of a key come out in the order of the runs given. Callers list runs by input position, so nothing
depends on which attempt finished first.

Memory is a block or two for each run. When that would be too much, neighbouring runs are merged to disk first.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import Grouper
from aiomr.shuffle.runs import Run
from aiomr.shuffle.sorter import Shuffle

_ROUND_BYTES = 1 << 21  # enough to hide the cost of each call, and little enough to stay in cache
_MOST_RUNS = 256
_COPIES = 5  # the most copies of a block that a merge holds: read ahead, joined, sorted and converted
_LEAST_ROW = 20  # bytes charged for a row in each copy, since sorting needs index vectors even for the smallest


class _RunBuffer:
    """The blocks of one run that have been read and not yet merged."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.unread = deque(run.entries)
        self.held: deque[tuple[PairBlock, float]] = deque()  # each with the mean size of a group

    def fill(self, size: int) -> None:
        while self.unread and sum(len(block) * weight for block, weight in self.held) < size:
            entry = self.unread.popleft()
            if len(block := self.run.read(entry)):
                self.held.append((block, (entry.size + 8 * entry.records) / len(block)))

    def last(self) -> bytes:
        return self.held[-1][0].order_at(-1)

    def take(self, bound: bytes | None, *, inclusive: bool) -> Iterator[PairBlock]:
        """Remove and yield the groups whose sort bytes come before `bound`, or all if it is None."""
        while self.held:
            block, weight = self.held.popleft()
            stop = len(block)
            if bound is not None:
                order = block.order
                stop = (bisect_right if inclusive else bisect_left)(range(stop), bound, key=lambda i: order[i].as_py())
            if stop:
                yield block.slice(0, stop)
            if stop < len(block):
                self.held.appendleft((block.slice(stop, len(block)), weight))
                return


class Merger:
    """`blocks()` gives the merged stream. `share_done` is the fraction of it that has been given so far."""

    def __init__(self, runs: list[Run], shuffle: Shuffle) -> None:
        self.share_done = 0.0
        self._runs = [run for run in runs if run.entries]
        self._shuffle = shuffle
        self._metrics = shuffle.metrics
        self._grouper = Grouper(shuffle.combiner, shuffle.metrics)

    def blocks(self) -> Iterator[PairBlock]:
        return self._merge(self._merge_until_few(self._runs), final=True)

    def _merge_until_few(self, runs: list[Run]) -> list[Run]:
        """Merge as few runs as it takes for the rest to fit in memory together."""
        while len(runs) > (fan_in := self._fan_in(runs)):
            fewer: list[Run] = []
            at = 0
            while (excess := len(fewer) + len(runs) - at - fan_in) > 0 and len(runs) - at > 1:
                # Neighbours only: merging the smallest first would write less, but reorder equal keys.
                batch = runs[at : at + min(fan_in, excess + 1)]
                fewer.append(self._merge_to_disk(batch))
                at += len(batch)
            runs = [run for run in fewer + runs[at:] if run.entries]
            self._metrics.figures["merge_passes"] += 1
        return runs

    def _fan_in(self, runs: list[Run]) -> int:
        """Return how many of these runs can be merged at once within the memory limit."""
        # One record can be far larger than a block is meant to be.
        largest = [max(max(entry.size, _LEAST_ROW * entry.records) for entry in run.entries) for run in runs]
        room, fan_in = min(self._shuffle.memory, 1 << 31) // _COPIES, 0
        for size in sorted(largest, reverse=True)[:_MOST_RUNS]:
            room -= max(size, self._shuffle.block_bytes // 2)
            fan_in += room >= 0
        return max(fan_in, 2)

    def _merge_to_disk(self, batch: list[Run]) -> Run:
        with self._shuffle.new_run() as writer:
            for block in self._merge(batch, final=False):
                writer.write(block)
        for run in batch:
            if run.is_temporary:
                os.unlink(run.path)
        return Run(writer.path, self._shuffle.codec, writer.entries, is_temporary=True)

    def _merge(self, runs: list[Run], *, final: bool) -> Iterator[PairBlock]:
        buffers = [_RunBuffer(run) for run in runs]
        round_bytes = min(_ROUND_BYTES, self._shuffle.memory // _COPIES)
        share = max(round_bytes // max(len(runs), 1), self._shuffle.block_bytes // 2)
        total = sum(len(run.entries) for run in runs)
        while True:
            with self._metrics.phase("merge"):
                for buffer in buffers:
                    buffer.fill(share)
                if not (buffers := [buffer for buffer in buffers if buffer.held]):
                    return
                block = self._next_round(buffers)
                block, groups = self._grouper.by_sort(block)
                pieces = list(block.pieces(self._shuffle.block_bytes, groups))
            before = self.share_done
            after = 1 - sum(len(buffer.unread) + len(buffer.held) / 2 for buffer in buffers) / total
            for number, piece in enumerate(pieces, 1):
                if final:
                    self.share_done = before + max(after - before, 0) * number / len(pieces)
                self._metrics.ticks += 1
                yield piece

    def _next_round(self, buffers: list[_RunBuffer]) -> PairBlock:
        """Take all the buffered groups that no unread block can come before."""
        bound = min((buffer.last() for buffer in buffers if buffer.unread), default=None)
        parts: list[PairBlock] = []
        continues = False
        for buffer in buffers:
            # Once a run has more values for the bound, those of later runs must wait their turn.
            stops_here = bool(buffer.unread) and buffer.held[-1][0].continues and buffer.last() == bound
            for part in buffer.take(bound, inclusive=not continues):
                if not buffer.run.is_temporary:
                    self._metrics.count("shuffle.out", len(part.values), 0)
                parts.append(part)
            continues |= stops_here
        return replace(PairBlock.concat(parts), continues=continues)
