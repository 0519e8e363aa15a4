"""Java's hash, `h = 31 * h + x` in 32 bits, and the partitioner that Hadoop uses by default."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from aiomr.columns import arrays
from aiomr.columns.arrays import INT, Column, Vector
from aiomr.hadoop.fields import as_text, slice_bounds
from aiomr.job import KeyColumns


class Hasher:
    """Hashes many ranges of one array of bytes or characters (`units`) at once.

    31 has an inverse modulo 2**32. So with `sums` the running total of `x[i] * 31**-i`, the range from `start`
    to `stop` hashes to `(sums[stop] - sums[start]) * 31**(stop - 1)`.
    """

    def __init__(self, units: Vector) -> None:
        self._powers, inverses = _powers(1 << max(len(units).bit_length(), 12))
        self._sums = np.zeros(len(units) + 1, np.uint32)
        np.cumsum(units.astype(np.uint32) * inverses[: len(units)], dtype=np.uint32, out=self._sums[1:])

    def extend(self, hashes: Vector | np.uint32, starts: Vector, stops: Vector) -> Vector:
        """Continue each hash over `units[start:stop]`."""
        added = (self._sums[stops] - self._sums[starts]) * self._powers[stops - 1]
        extended: Vector = hashes * self._powers[stops - starts] + added
        return extended


@lru_cache(maxsize=4)
def _powers(count: int) -> list[Vector]:
    """The first `count` powers of 31, and those of its inverse, modulo 2**32."""
    tables = np.ones((2, count), np.uint32)
    tables[0, 1:], tables[1, 1:] = 31, pow(31, -1, 2**32)
    return list(np.cumprod(tables, axis=1, dtype=np.uint32))


def slices(text: Column) -> Iterator[Column]:
    """Cut a column into slices, so that the arrays with a number for each byte stay in cache."""
    filled = arrays.spans(text)[0] + np.arange(len(text) + 1)
    return (text[start:stop] for start, stop in slice_bounds(filled))


def partitions_by(hash_of: Callable[[Column], Vector], text: Column, count: int) -> Vector:
    """Give each key its partition, as Hadoop does from the key's hash."""
    if count == 1 or not len(text):
        return np.zeros(len(text), np.uint32)
    return _partitions(np.concatenate([hash_of(piece) for piece in slices(text)]), count)


def _partitions(hashes: Vector, count: int) -> Vector:
    numbers: Vector = (hashes & 0x7FFFFFFF) % count
    return numbers


def text_hashes(text: Column) -> Vector:
    """Compute Hadoop's `Text.hashCode`, which starts at 1 and runs over signed bytes."""
    offsets, data = arrays.spans(text)
    return Hasher(data.view(np.int8)).extend(np.uint32(1), offsets[:-1], offsets[1:])


def string_hashes(text: Column) -> Vector:
    """Compute Java's `String.hashCode`, which starts at 0 and runs over UTF-16 code units."""
    offsets, units = arrays.spans(text)
    if units.max(initial=0) > 127:
        wide = arrays.from_bytes([key.decode(errors="replace").encode("utf-16-le") for key in text.to_pylist()])
        offsets, data = arrays.spans(wide)
        offsets, units = offsets // 2, data.view("<u2")
    return Hasher(units).extend(np.uint32(0), offsets[:-1], offsets[1:])


@dataclass(frozen=True)
class HashPartitioner(KeyColumns):
    def partitions(self, keys: Column, count: int) -> Vector:
        if keys.type == INT:  # byte offsets, which hash to themselves
            return _partitions(arrays.to_numpy(keys), count)
        return partitions_by(text_hashes, as_text(keys), count)
