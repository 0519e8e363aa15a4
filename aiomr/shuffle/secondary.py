"""Sort the values within each group, however many there are."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from aiomr.shuffle import arrays, keys, order
from aiomr.shuffle.arrays import Column
from aiomr.shuffle.block import Block
from aiomr.shuffle.grouping import whole_groups
from aiomr.shuffle.merge import Merger
from aiomr.shuffle.runs import Run
from aiomr.shuffle.sorter import Shuffle, Sorter

Ranker = Callable[[Block], Column]  # what to order each of the block's values by


def sort_values(blocks: Iterator[Block], ranker: Ranker, shuffle: Shuffle) -> Iterator[Block]:
    """The same stream with each group's values in order. Ties keep the order in which they came."""
    for whole in whole_groups(blocks, shuffle.buffer_bytes // 8):
        if isinstance(whole, Block):
            with shuffle.tally.phase("sort"):
                ordered = _sort_in_memory(whole, ranker)
            yield from ordered.pieces(shuffle.block_bytes)
            continue
        head, count, columns = sort_on_disk(whole, ranker, shuffle)
        for values in columns:
            count -= len(values)
            yield Block(head.keys, values, np.array([0, len(values)]), head.sort_bytes, continues=count > 0)


def _sort_in_memory(block: Block, ranker: Ranker) -> Block:
    if not len(block.values):
        return block
    rows, _ = order.sort_bytes(keys.as_fields(ranker(block)))
    owners = block.per_value(np.arange(len(block)))
    return replace(block, values=arrays.take(block.values, rows[order.sort_ids(owners[rows])]))


def sort_on_disk(pieces: Iterator[Block], ranker: Ranker, shuffle: Shuffle) -> tuple[Block, int, Iterator[Column]]:
    """Shuffle the values of one group, with their ranks as keys. Gives its first piece, their number, and them."""
    inner = shuffle.plain()
    sorter, count, first = Sorter(inner), 0, next(pieces)
    for piece in chain([first], pieces):
        if len(piece.values):
            sorter.add(Block(pa.nulls(len(piece.values)), piece.values, None, keys.as_fields(ranker(piece))))
            count += len(piece.values)
    sorter.finish()

    def merged() -> Iterator[Column]:
        for block in Merger([Run(run.path, inner.codec, run.entries) for run in sorter.runs], inner).blocks():
            shuffle.tally.ticks += 1
            yield block.values
        for run in sorter.runs:
            os.unlink(run.path)

    return first, count, merged()
