"""Sort the values within each group, however many there are."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import Column
from aiomr.shuffle import order
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import whole_groups
from aiomr.shuffle.merge import Merger
from aiomr.shuffle.runs import Run
from aiomr.shuffle.sorter import Shuffle, Sorter

Ranker = Callable[[PairBlock], Iterator[Column]]  # gives the bytes to order each value by, in pieces


def sort_values(blocks: Iterator[PairBlock], ranker: Ranker, shuffle: Shuffle) -> Iterator[PairBlock]:
    """Yield the same stream with each group's values sorted. Ties keep the order in which they came."""
    for whole in whole_groups(blocks, shuffle.buffer_bytes // 8):
        if isinstance(whole, PairBlock):
            with shuffle.metrics.phase("sort"):
                ordered = _sort_block(whole, ranker, shuffle)
            yield from ordered.pieces(shuffle.block_bytes)
            continue
        head, count, parts = sort_on_disk(whole, ranker, shuffle)
        for values in parts:
            count -= len(values)
            yield PairBlock(head.keys, values, np.array([0, len(values)]), head.sort_bytes, continues=count > 0)


def _sort_block(block: PairBlock, ranker: Ranker, shuffle: Shuffle) -> PairBlock:
    """Sort within each of a block's groups. The values fit in memory, but their ranks may not."""
    if not len(block.values):
        return block
    group_ids = block.per_value(np.arange(len(block)))
    ranks, held, size = ranker(block), [], 0
    for some in ranks:
        held.append(some)
        if (size := size + some.nbytes) > shuffle.buffer_bytes // 4:
            break
    else:
        rows, _ = order.sort_bytes(objects.concat(held))
        return replace(block, values=arrays.take(block.values, rows[order.sort_ids(group_ids[rows])]))
    group_bytes = arrays.from_matrix(group_ids.astype(">u4"))  # big-endian, so that the bytes sort as the numbers do
    by_group = (
        replace(part, sort_bytes=arrays.join(part.keys, part.order))
        for part in _with_ranks(group_bytes, block.values, chain(held, ranks))
    )
    return replace(block, values=objects.concat(list(_shuffled(by_group, shuffle)[1])))


def sort_on_disk(
    pieces: Iterator[PairBlock], ranker: Ranker, shuffle: Shuffle
) -> tuple[PairBlock, int, Iterator[Column]]:
    """Sort one key's values on disk. Returns the first of its pieces, the number of values, and the sorted values."""
    first = next(pieces)
    ranked = (
        part
        for piece in chain([first], pieces)
        for part in _with_ranks(pa.nulls(len(piece.values)), piece.values, ranker(piece))
    )
    return first, *_shuffled(ranked, shuffle)


def _with_ranks(keys: Column, values: Column, ranks: Iterator[Column]) -> Iterator[PairBlock]:
    """Yield a block for each piece of `ranks`, with those ranks as its sort bytes."""
    start = 0
    for some in ranks:
        yield PairBlock(keys.slice(start, len(some)), values.slice(start, len(some)), None, some)
        start += len(some)


def _shuffled(blocks: Iterator[PairBlock], shuffle: Shuffle) -> tuple[int, Iterator[Column]]:
    """Put the blocks through a shuffle of their own. Returns the number of values, and the values in order."""
    inner = shuffle.plain()
    sorter, count = Sorter(inner), 0
    for block in blocks:
        sorter.add(block)
        count += len(block.values)
        shuffle.metrics.ticks += 1
    sorter.finish()

    def merged() -> Iterator[Column]:
        for block in Merger([Run(run.path, inner.codec, run.entries) for run in sorter.runs], inner).blocks():
            shuffle.metrics.ticks += 1
            yield block.values
        for run in sorter.runs:
            os.unlink(run.path)

    return count, merged()
