"""The map side of the shuffle: hold pairs until memory is full, then spill them as one sorted run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import Column, Vector
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import Combiner, Grouper, has_many_repeats
from aiomr.shuffle.metrics import Metrics
from aiomr.shuffle.partition import Sample, hash_partitions
from aiomr.shuffle.runs import FIRST_BYTES, RunWriter

# The bytes of index vectors and hash table that sorting needs for a row: usually, and when no key repeats.
# The worst case applies to the memory limit, and the usual one to the smaller size at which the buffer starts.
_ROW_COST = 16
_ROW_COST_AT_WORST = 36
_BLOCK_COST = 2048  # the bytes of the Python objects that make up a block
_FIRST_BUFFER = 20 << 20
_SAMPLES_PER_PARTITION = 32


@dataclass
class Shuffle:
    """The settings, scratch folder and callbacks with which one attempt sorts and merges."""

    folder: str
    memory: int
    codec: str = "none"
    partitions: int = 1
    by_range: bool = False  # runs hold one partition, which is cut into ranges when it is read
    partitioner: Callable[[Column, int], Vector] | None = None  # keys, partitions -> the partition of each
    ranker: Callable[[Column], Iterator[Column]] | None = None  # keys -> bytes to order them by, in pieces
    combiner: Combiner | None = None
    # A combiner that needs a whole sorted partition at once, such as an external program.
    stream_combiner: Callable[[Iterator[PairBlock]], Iterator[PairBlock]] | None = None
    metrics: Metrics = field(default_factory=Metrics)
    _names: Iterator[int] = field(default_factory=count)

    @property
    def buffer_bytes(self) -> int:
        """The most that the sort buffer may hold.

        Sorting makes about three copies of it, and Arrow's 32-bit offsets set the ceiling.
        """
        return min(self.memory // 4, 1 << 29)

    @property
    def block_bytes(self) -> int:
        return min(max(self.memory // 512, 1 << 12), 1 << 18)

    def new_run(self) -> RunWriter:
        return RunWriter(os.path.join(self.folder, f"run-{next(self._names)}"), self.codec, is_sorted=True)

    def plain(self) -> Shuffle:
        """Return a shuffle in the same folder that only sorts, in half the memory."""
        return Shuffle(self.folder, self.memory // 2, self.codec, _names=self._names)


class Sorter:
    """Takes blocks through `add`. After `finish`, `runs` holds them all, sorted."""

    def __init__(self, shuffle: Shuffle, tasks_before: int = 0) -> None:
        self._tasks_before = tasks_before  # the job's earlier map tasks, each of which makes at least one run
        self.runs: list[RunWriter] = []
        self.samples: list[Sample] = []
        self._shuffle = shuffle
        self._metrics = shuffle.metrics
        self._grouper = Grouper(shuffle.combiner, shuffle.metrics)
        self._held: list[PairBlock] = []
        self._held_bytes = self._held_rows = 0

    @property
    def _fullness(self) -> float:
        """The share of the buffer that is in use.

        Fresh memory is slow to touch and a small buffer stays in cache, so it grows only as the runs mount up.
        """
        grown = _FIRST_BUFFER << min(max(len(self.runs), self._tasks_before) // 4, 8)
        return max(
            (self._held_bytes + _ROW_COST * self._held_rows) / grown,
            (self._held_bytes + _ROW_COST_AT_WORST * self._held_rows) / self._shuffle.buffer_bytes,
        )

    def add(self, block: PairBlock) -> None:
        if self._shuffle.combiner or self._shuffle.stream_combiner:
            self._metrics.count("combine.in", len(block.values), block.nbytes)
        self._hold(block)
        self._grouper.uncounted += len(block.values)
        if self._fullness >= 1:
            self._spill(last=False)

    def finish(self) -> None:
        if self._held:
            self._spill(last=True)

    def _hold(self, block: PairBlock) -> None:
        self._held.append(block)
        self._held_bytes += block.nbytes + _BLOCK_COST
        self._held_rows += len(block.values)

    def _drain(self) -> PairBlock:
        held, self._held, self._held_bytes, self._held_rows = self._held, [], 0, 0
        return PairBlock.concat(held)

    def _spill(self, *, last: bool) -> None:
        shuffle = self._shuffle
        with self._metrics.phase("sort"):
            block = self._drain()
            if has_many_repeats(block.order):
                block = self._grouper.by_hash(block)
                if shuffle.combiner and not last:
                    # Where combining frees nearly all the buffer, hashing what is left again costs less than a run.
                    self._hold(block)
                    if self._fullness < 0.25:
                        return
                    self._drain()
            if shuffle.ranker:
                for part in self._ranked(block):
                    self._write(*self._grouper.by_sort(part))
            else:
                block, groups = self._grouper.by_sort(block)  # rebinding frees the unsorted block
                self._write(block, groups)

    def _ranked(self, block: PairBlock) -> Iterator[PairBlock]:
        """Put each key's rank in front of its sort bytes, and yield the block in parts whose ranks fit in memory.

        A rank can be far longer than its key, and is not known until the buffer is full. Each part becomes a run.
        """
        assert self._shuffle.ranker
        held: list[Column] = []
        start = stop = size = 0
        for ranks in self._shuffle.ranker(block.keys):
            held.append(arrays.join(ranks, block.order[stop : stop + len(ranks)]))
            stop, size = stop + len(ranks), size + held[-1].nbytes
            if size >= self._shuffle.buffer_bytes // 2 or stop == len(block):
                sort_bytes, held = objects.concat(held), []
                yield replace(block.slice(start, stop), sort_bytes=sort_bytes)
                start, size = stop, 0

    def _through_program(self, pieces: Iterator[PairBlock]) -> Iterator[Iterator[PairBlock]]:
        """Pass a partition through the stream combiner, and yield its output as sorted streams of blocks.

        The program may print its keys in any order, and more than fits in memory, so one stream may not be enough.
        """
        shuffle = self._shuffle
        assert shuffle.stream_combiner
        printed = shuffle.stream_combiner(pieces)
        while held := _first_blocks(printed, shuffle.buffer_bytes // 2):
            block = PairBlock.concat(held)
            held.clear()
            for part in self._ranked(block) if shuffle.ranker else [block]:
                ordered, groups = self._grouper.by_sort(part)
                yield ordered.pieces(shuffle.block_bytes, groups)

    def _partition(self, block: PairBlock, groups: Vector) -> list[Vector]:
        """Return the groups of each partition, in order."""
        shuffle = self._shuffle
        if shuffle.partitioner:
            numbers = shuffle.partitioner(block.keys, shuffle.partitions)
        elif shuffle.by_range or shuffle.partitions == 1:
            return [groups]
        else:
            numbers = hash_partitions(block.order, shuffle.partitions)
        numbers = numbers.astype(np.uint16)[groups]
        ends = np.cumsum(np.bincount(numbers))
        return np.split(groups[np.argsort(numbers, kind="stable")], ends[:-1])

    def _write(self, block: PairBlock, groups: Vector | None) -> None:
        """Make a run of the block's groups, in the order of `groups`, or in their own if that is None."""
        partitions = self._partition(block, np.arange(len(block)) if groups is None else groups)
        with self._metrics.phase("spill"):
            self._write_run(block, partitions)

    def _write_run(self, block: PairBlock, partitions: list[Vector]) -> None:
        shuffle, sizes = self._shuffle, block.group_sizes()
        if shuffle.by_range:
            self._sample(block, partitions[0], sizes)
        overflows = []
        with shuffle.new_run() as run:
            for number, groups in enumerate(partitions):
                if not len(groups):
                    continue
                pieces = block.pieces(shuffle.block_bytes, groups, sizes)
                stretches = self._through_program(pieces) if shuffle.stream_combiner else iter([pieces])
                self._append(run, number, next(stretches, iter(())))
                for stretch in stretches:  # a run holds one sorted stretch of a partition
                    with shuffle.new_run() as overflow:
                        self._append(overflow, number, stretch)
                    overflows.append(overflow)
        for each in (run, *overflows):
            self._metrics.count("shuffle.in", sum(entry.records for entry in each.entries), each.size)
            self._metrics.figures["spills"] += 1
            self.runs.append(each)

    def _append(self, run: RunWriter, partition: int, pieces: Iterator[PairBlock]) -> None:
        for piece in pieces:
            run.write(piece, partition)
            self._metrics.count("spill", len(piece.values), piece.nbytes)

    def _sample(self, block: PairBlock, groups: Vector, sizes: Vector) -> None:
        """Sample keys at even steps through the data. The coordinator cuts the ranges from these samples."""
        filled = arrays.offsets_of(sizes[groups])
        wanted = min(_SAMPLES_PER_PARTITION * self._shuffle.partitions, 1024, len(groups))
        places = arrays.distinct(filled.searchsorted(np.arange(wanted) * (filled[-1] / wanted), "right") - 1)
        weights = np.diff(filled[np.append(places, len(groups))]).tolist()
        self.samples += [(block.order_at(g)[:FIRST_BYTES], w) for g, w in zip(groups[places].tolist(), weights)]


def _first_blocks(blocks: Iterator[PairBlock], room: int) -> list[PairBlock]:
    """Draw blocks until they fill `room` bytes, or end."""
    drawn = []
    for block in blocks:
        drawn.append(block)
        if (room := room - block.nbytes - _ROW_COST_AT_WORST * len(block.values) - _BLOCK_COST) <= 0:
            break
    return drawn
