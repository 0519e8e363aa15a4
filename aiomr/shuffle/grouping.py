"""Bring the values of equal keys together, in the order they came, and combine them on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import Column, Vector
from aiomr.shuffle import order
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.metrics import Metrics

_SAMPLE = 4096
_COMBINE_BYTES = 1 << 18  # how much the combiner is given at a time
_MOST_GROWTH = 4 << 20  # bytes by which a combiner's output may exceed its input

# A kernel takes values, the group of each, and the number of groups. It returns one value for each group, or None
# if it cannot handle the values.
Kernel = Callable[[Column, Vector, int], Column | None]
Combine = Callable[[PairBlock, int], tuple[Column, Vector] | None]


@dataclass
class Combiner:
    """Shrinks the values of each group. `kernel` is tried first, and `combine` handles whatever it declines.

    `combine(block, room)` returns the block's new values, and how many of them each group has. It gives up, and returns
    None, as soon as the `weight` of the new values exceeds `room`.
    """

    combine: Combine
    kernel: Kernel | None = None


@dataclass
class Grouper:
    """Groups the equal keys of a block, combines their values, and notes the keys that have most values."""

    combiner: Combiner | None = None
    metrics: Metrics = field(default_factory=Metrics)
    uncounted: int = 0  # how many values, at the end of the next block, have yet to count towards the hot keys

    def by_hash(self, block: PairBlock) -> PairBlock:
        """Return a block with one group for each distinct key, in the order of first appearance."""
        coded = block.order.dictionary_encode()
        ids = arrays.to_numpy(coded.indices)
        if block.sort_bytes is None:
            keys, sort_bytes = coded.dictionary.view(block.keys.type), None
        else:
            newest = np.maximum.accumulate(ids)  # ids are handed out in order, so a new maximum is a first appearance
            firsts = np.append(0, np.flatnonzero(newest[1:] != newest[:-1]) + 1)
            keys, sort_bytes = arrays.take(block.keys, firsts), coded.dictionary
        return self._regroup(block, keys, sort_bytes, ids.astype(np.intp), None)

    def by_sort(self, block: PairBlock) -> tuple[PairBlock, Vector | None]:
        """Return a block with one group for each distinct key, and its argsort, or None if it is sorted."""
        rows, differs = order.sort_bytes(block.order)
        if differs.all():
            self.uncounted = 0
            return block, rows
        ids = np.empty(len(rows), np.int64)
        ids[rows] = np.cumsum(differs) - 1
        return self._regroup(block, *block.keys_at(rows[differs]), ids, rows), None

    def _regroup(
        self, block: PairBlock, keys: Column, sort_bytes: Column | None, ids: Vector, rows: Vector | None
    ) -> PairBlock:
        """Merge the block's groups into one for each of `keys`.

        `ids` gives the new group of each old one, and `rows` is the argsort of `ids`, if the caller has it.
        """
        value_ids = block.per_value(ids)
        if self.uncounted:
            self.metrics.note_hot_keys(keys, np.bincount(value_ids[-self.uncounted :]))
            self.uncounted = 0
        kernel = self.combiner and self.combiner.kernel
        if kernel and (folded := kernel(block.values, value_ids, len(keys))) is not None:
            return PairBlock(keys, folded, None, sort_bytes, block.continues)
        if rows is None:
            rows = order.sort_ids(value_ids)
        elif block.bounds is not None:
            rows = arrays.ranges(block.bounds[rows], arrays.offsets_of(block.counts[rows]))
        bounds = arrays.offsets_of(np.bincount(value_ids, minlength=len(keys)))
        grouped = PairBlock(keys, arrays.take(block.values, rows), bounds, sort_bytes, block.continues)
        return _combine(grouped, self.combiner) if self.combiner else grouped


def weight(values: Column) -> int:
    """Return the bytes that some values take, including an index vector over them."""
    size: int = values.nbytes + 8 * len(values)
    return size


def _combine(block: PairBlock, combiner: Combiner) -> PairBlock:
    """Run the combiner on the groups that have something to combine.

    Combining is optional, so a combiner that makes the block much larger is stopped, and the block is kept as it was.
    """
    counts = block.counts
    repeated = np.flatnonzero(counts > 1)
    outputs, group_ids = [], []
    at, room = 0, weight(block.values) + _MOST_GROWTH
    for piece in replace(block, continues=False).pieces(_COMBINE_BYTES, repeated):
        if (combined := combiner.combine(piece, room)) is None:
            return block
        values, new_counts = combined
        room -= weight(values)
        outputs.append(values)
        group_ids.append(np.repeat(repeated[at : at + len(piece)], new_counts))
        at += len(piece) - piece.continues
    alone = np.flatnonzero(counts == 1)
    ids = np.concatenate([*group_ids, alone])
    values = objects.concat([*outputs, arrays.take(block.values, block.offsets[alone])])
    outputs.clear()
    counts = np.bincount(ids, minlength=len(block))
    bounds = None if (counts == 1).all() else arrays.offsets_of(counts)
    return replace(block, values=arrays.take(values, order.sort_ids(ids)), bounds=bounds)


def has_many_repeats(keys: Column) -> bool:
    """Whether hashing the keys first would leave clearly fewer to sort."""
    if len(keys) <= _SAMPLE:
        return True
    # Unevenly spaced, so that keys which repeat with a period, or in runs, are seen too.
    step = len(keys) // _SAMPLE
    rows = arrays.distinct((np.arange(_SAMPLE, dtype=np.int64) ** 2 * 2654435761) % (step * _SAMPLE))
    repeats = len(rows) - len(pc.unique(arrays.take(keys, rows)))
    # If each key came m times, the sample would hold about (m - 1) * s * s / (2 * n) repeats.
    return bool(repeats > len(rows) ** 2 / (4 * len(keys)))


def whole_groups(blocks: Iterator[PairBlock], limit: int = 0) -> Iterator[PairBlock | Iterator[PairBlock]]:
    """Rearrange a sorted stream so that no group is cut between two blocks.

    A group that spans blocks and exceeds `limit` bytes is yielded instead as an iterator over its pieces. The
    caller need not read that iterator to its end.
    """
    pushed: list[PairBlock] = []

    def rest_of_group() -> Iterator[PairBlock]:
        for block in blocks:
            if len(block) > 1:
                pushed.append(block.slice(1, len(block)))
            piece = block.slice(0, 1)
            yield piece
            if not piece.continues:
                return

    def spread(held: list[PairBlock], rest: Iterator[PairBlock]) -> Iterator[PairBlock]:
        while held:
            yield held.pop(0)
        for piece in rest:  # noqa: UP028 - `yield from` would close `rest` along with this generator
            yield piece

    while (block := pushed.pop() if pushed else next(blocks, None)) is not None:
        if not block.continues:
            yield block
            continue
        if len(block) > 1:
            yield block.slice(0, len(block) - 1)
        held, rest = [block.slice(len(block) - 1, len(block))], rest_of_group()
        size = weight(held[0].values)
        while size <= limit and (piece := next(rest, None)) is not None:
            held.append(piece)
            size += weight(piece.values) + piece.keys.nbytes  # each piece has its own copy of the key
        if size <= limit:
            values = objects.concat([piece.values for piece in held])
            yield PairBlock(held[0].keys, values, np.array([0, len(values)]), held[0].sort_bytes)
        else:
            yield spread(held, rest)
            for _ in rest:
                pass
