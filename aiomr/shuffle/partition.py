"""Decide which partition each key goes to: by a stable hash, or by ranges."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from isal.isal_zlib import crc32

from aiomr.columns import arrays
from aiomr.columns.arrays import Column, Vector

_KEEP = np.array([2 ** (8 * left) - 1 for left in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_LONG = 64  # bytes, beyond which one CRC call is quicker than a round for each word

Sample = tuple[bytes, int]  # a key's sort bytes, and how much data it stands for


def hash_partitions(canonical: Column, count: int) -> Vector:
    """Return each key's partition, by a hash of its bytes that is the same in every process and on every machine."""
    offsets, data = arrays.spans(canonical)
    lengths = np.diff(offsets)
    hashes = lengths.astype(np.uint64)
    rows = np.flatnonzero(lengths <= _LONG)
    words = arrays.words_at(data if len(rows) else data[:0])
    positions, left = offsets[rows].astype(np.int64), lengths[rows]
    while len(rows):
        mixed = (hashes[rows] * _ODD ^ (words[positions] & _KEEP.take(np.minimum(left, 8)))) * _ODD
        hashes[rows] = mixed ^ (mixed >> _HALF)
        more = np.flatnonzero(left > 8)
        rows, positions, left = rows[more], positions[more] + 8, left[more] - 8
    long = np.flatnonzero(lengths > _LONG)
    if len(long):
        spans = map(slice, offsets[long].tolist(), offsets[long + 1].tolist())
        hashes[long] = list(map(crc32, map(data.data.__getitem__, spans)))  # views, so the keys are not copied
    partitions: Vector = (((hashes * _ODD) >> _HALF) * np.uint64(count)) >> _HALF
    return partitions


def choose_cuts(samples: Iterable[Sample], count: int) -> list[bytes]:
    """Choose `count - 1` cuts that share the data evenly. Partition i holds `cuts[i - 1] <= key < cuts[i]`."""
    ordered = sorted(samples) or [(b"", 1)]
    before = [0, *accumulate(weight for _, weight in ordered)]
    targets = (before[-1] * part / count for part in range(1, count))
    return [ordered[min(bisect_left(before, target), len(ordered) - 1)][0] for target in targets]
