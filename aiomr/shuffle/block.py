"""The unit of data in the shuffle: some keys, each with its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, Column, Vector

_ROW_OVERHEAD = 8  # so that rows of no size, such as None, still fill a block
_MOST_GROWTH = 32  # pieces are sized so that repeating their keys in `pairs` enlarges them at most this many times


@dataclass(slots=True)
class PairBlock:
    """Group i has the key `keys[i]` and the values `values[bounds[i] : bounds[i + 1]]`."""

    keys: Column
    values: Column
    bounds: Vector | None = None  # None if each key has one value
    sort_bytes: Column | None = None  # None if the keys are text, which is its own sort bytes
    continues: bool = False  # the last group has more values in the next block

    @classmethod
    def concat(cls, blocks: Sequence[PairBlock]) -> PairBlock:
        if len(blocks) == 1:
            return blocks[0]
        bounds = sort_bytes = None
        if any(block.bounds is not None for block in blocks):
            bounds = arrays.offsets_of(np.concatenate([block.counts for block in blocks]))
        if any(block.sort_bytes is not None for block in blocks):
            sort_bytes = objects.concat([block.order for block in blocks])
        keys = objects.concat([block.keys for block in blocks])
        return cls(keys, objects.concat([block.values for block in blocks]), bounds, sort_bytes, blocks[-1].continues)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def order(self) -> Column:
        """The sort bytes of each group."""
        return self.keys.view(BYTES) if self.sort_bytes is None else self.sort_bytes

    def order_at(self, group: int) -> bytes:
        found: bytes = self.order[group].as_py()
        return found

    @property
    def counts(self) -> Vector:
        return np.ones(len(self), np.int64) if self.bounds is None else np.diff(self.bounds)

    @property
    def offsets(self) -> Vector:
        return np.arange(len(self) + 1) if self.bounds is None else self.bounds

    @property
    def nbytes(self) -> int:
        size: int = self.keys.nbytes + self.values.nbytes
        return size if self.sort_bytes is None else size + int(self.sort_bytes.nbytes)

    def per_value(self, per_group: Vector) -> Vector:
        """Repeat each group's element of a vector once for each of the group's values."""
        return per_group if self.bounds is None else np.repeat(per_group, self.counts)

    def pairs(self) -> tuple[Column, Column]:
        """Return a key column and a value column of one length, repeating each key for its values."""
        if self.bounds is None:
            return self.keys, self.values
        return arrays.take(self.keys, self.per_value(np.arange(len(self)))), self.values

    def slice(self, start: int, stop: int) -> PairBlock:
        if stop - start == len(self):
            return self
        first, last, bounds = start, stop, None
        if self.bounds is not None:
            first, last = int(self.bounds[start]), int(self.bounds[stop])
            bounds = self.bounds[start : stop + 1] - first
        sort_bytes = None if self.sort_bytes is None else self.sort_bytes[start:stop]
        continues = self.continues and stop == len(self)
        return PairBlock(self.keys[start:stop], self.values[first:last], bounds, sort_bytes, continues)

    def take(self, groups: Vector) -> PairBlock:
        rows, bounds = groups, None
        if self.bounds is not None:
            starts = self.bounds[groups]
            bounds = arrays.offsets_of(self.bounds[groups + 1] - starts)
            rows = arrays.ranges(starts, bounds)
        keys, sort_bytes = self.keys_at(groups)
        return PairBlock(keys, arrays.take(self.values, rows), bounds, sort_bytes)

    def keys_at(self, groups: Vector) -> tuple[Column, Column | None]:
        """Return the keys and the sort bytes of these groups."""
        return arrays.take(self.keys, groups), None if self.sort_bytes is None else arrays.take(self.sort_bytes, groups)

    def group_sizes(self) -> Vector:
        """Estimate the bytes that each group takes."""
        value_sizes, key_sizes = objects.row_sizes(self.values) + _ROW_OVERHEAD, objects.row_sizes(self.keys)
        if self.bounds is not None:
            filled = (
                self.bounds * value_sizes
                if isinstance(value_sizes, int)
                else arrays.offsets_of(value_sizes)[self.bounds]
            )
            value_sizes = np.diff(filled) + self.counts * (key_sizes // _MOST_GROWTH)
        order_sizes = 0 if self.sort_bytes is None else objects.row_sizes(self.sort_bytes)
        return np.broadcast_to(value_sizes + order_sizes + key_sizes, len(self))

    def pieces(self, size: int, groups: Vector | None = None, sizes: Vector | None = None) -> Iterator[PairBlock]:
        """Yield the block, or its `groups` in that order, in pieces of about `size` bytes.

        Only a group larger than `size` is cut. `sizes` is `group_sizes()`, for a caller that has it already.
        """
        sizes = self.group_sizes() if sizes is None else sizes
        filled = arrays.offsets_of(sizes if groups is None else sizes[groups])
        start, end = 0, len(filled) - 1
        while start < end:
            fitting = int(filled.searchsorted(filled[start] + size, "right")) - 1
            stop = max(fitting, start + 1)
            if groups is None:
                piece = self.slice(start, stop)
            elif fitting > start:
                piece = self.take(groups[start:stop])
            else:
                piece = self.slice(int(groups[start]), int(groups[start]) + 1)
            piece = replace(piece, continues=self.continues and stop == end)
            if fitting > start or len(piece.values) < 2:
                yield piece
            else:
                yield from piece._cut_group(size)
            start = stop

    def _cut_group(self, size: int) -> Iterator[PairBlock]:
        """Cut a block of one group into pieces of about `size` bytes."""
        count = len(self.values)
        sizes = objects.row_sizes(self.values) + _ROW_OVERHEAD + objects.row_sizes(self.keys) // _MOST_GROWTH
        size = max(size, len(self.order_at(0)))  # each piece repeats the key
        for start, stop in arrays.cut_by_size(sizes, count, size):
            bounds, continues = np.array([0, stop - start]), stop < count or self.continues
            yield PairBlock(self.keys, self.values[start:stop], bounds, self.sort_bytes, continues)
