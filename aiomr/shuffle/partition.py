"""Decide which partition each key goes to: by a stable hash, or by ranges."""

from __future__ import annotations

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from isal.isal_zlib import crc32

from aiomr.columns import arrays
from aiomr.columns.arrays import Column, Vector
from aiomr.shuffle.runs import FIRST_BYTES, Run

_KEEP = np.array([2 ** (8 * left) - 1 for left in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_LONG = 64  # bytes, beyond which one CRC call is quicker than a round for each word
_SAMPLED_BLOCKS = 16
_SAMPLED_KEYS = 128  # of each block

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
    return _quantiles(samples, (part / count for part in range(1, count)))


def choose_cut(runs: list[Run], after: bytes, high: bytes | None, share: float) -> bytes | None:
    """Choose a cut that about `share` of the keys with `after < sort bytes < high` come before, if there are any."""
    rest = [run.between(after[:FIRST_BYTES], high) for run in runs]
    blocks = [(run, entry) for run in rest for entry in run.entries]
    samples: list[Sample] = []
    for tried, (run, entry) in enumerate(random.Random(0).sample(blocks, len(blocks))):
        if tried >= (_SAMPLED_BLOCKS if samples else 16 * _SAMPLED_BLOCKS):
            break
        block = run.read(entry)
        groups = range(bisect_right(range(len(block)), after, key=block.order_at), len(block))
        step = len(groups) // _SAMPLED_KEYS + 1
        cuts = (block.order_at(group)[:FIRST_BYTES] for group in groups[::step])
        samples += [(cut, step) for cut in cuts if cut > after]
    return _quantiles(samples, [share])[0] if samples else None


def _quantiles(samples: Iterable[Sample], shares: Iterable[float]) -> list[bytes]:
    ordered = sorted(samples) or [(b"", 1)]
    before = [0, *accumulate(weight for _, weight in ordered)]
    return [ordered[min(bisect_left(before, before[-1] * share), len(ordered) - 1)][0] for share in shares]
