"""Stable sorts of columns, built from NumPy's vectorised sorts of 64-bit integers.

Those are several times faster than any sort that compares strings, but they are not stable. Packing a row's
position into the low half of the integer makes them so.
"""

from __future__ import annotations

from operator import ne
from os.path import commonprefix

import numpy as np
import pyarrow.compute as pc

from aiomr.columns import arrays
from aiomr.columns.arrays import Column, Vector

_STEP = 7  # bytes compared per round; the eighth byte of the word says how many were left
_KEEP = np.array([2**64 - 2 ** (64 - 8 * min(left, _STEP)) for left in range(9)], np.uint64)
_LOW_HALF = 0xFFFFFFFF
# With this few rows left, or after this many bytes, Python's own sort is quicker than further rounds.
_FEW_ROWS = 96
_DEEPEST = 210
_LONG_REST = 35  # bytes, beyond which comparing rows whole is quicker than further rounds


def sort_ids(ids: Vector) -> Vector:
    """Return the stable argsort of integers in [0, 2**31)."""
    packed: Vector = ids.astype(np.int64)
    packed <<= 32
    packed |= np.arange(len(ids))
    packed.sort()
    packed &= _LOW_HALF
    return packed


def sort_within(groups: Vector, numbers: Vector) -> Vector:
    """Return an argsort by group, then by number. Equal numbers come in no particular order."""
    by_number = np.argsort(numbers)
    return by_number[sort_ids(groups[by_number])]


def _shared_prefix(column: Column) -> int:
    """Return the length of the prefix that all rows share, as URLs do, or 0 if it is too short to help."""
    if len(commonprefix([column[at].as_py() for at in (0, len(column) // 2, -1)])) < 2 * _STEP:
        return 0
    return len(commonprefix(list(pc.min_max(column).as_py().values())))


def _are_equal(column: Column, rows: Vector, heads: Vector) -> bool:
    """Whether each of the rows, unless it heads a tie, equals the one before it."""
    later = np.flatnonzero(~heads)
    slices = np.array_split(later, len(later) // 1024 + 1)  # so that the copies stay in cache
    return all(pc.all(pc.equal(*(arrays.take(column, rows[at]) for at in (some, some - 1)))).as_py() for some in slices)


def sort_bytes(column: Column) -> tuple[Vector, Vector]:
    """Return the stable argsort of a binary column, and whether each sorted row differs from the one before."""
    offsets, data = arrays.spans(column)
    words = arrays.words_at(data)
    rows = np.arange(len(column))
    differs = np.zeros(len(column), bool)
    differs[:1] = True
    # Each round sorts the rows that still tie with a neighbour, by their next seven bytes. `tied` holds their places in
    # `rows`, `positions` where their next bytes are, `left` how many remain, and `heads` which of them start a tie.
    shared = _shared_prefix(column) if len(column) > _FEW_ROWS else 0
    tied, positions, left = rows.copy(), offsets[:-1].astype(np.int64) + shared, np.diff(offsets) - shared
    heads = differs.copy()
    depth, may_be_equal = 0, True
    while len(tied) > _FEW_ROWS and depth < _DEEPEST:
        held = np.minimum(left, 8).astype(np.uint8)
        word = words[positions].byteswap(inplace=True)
        word &= _KEEP.take(held)
        word |= held
        if ((word[1:] != word[:-1]) > heads[1:]).any():
            moves = sort_within(np.cumsum(heads), word) if heads[1:].any() else np.argsort(word)
            word = word[moves]
            rows[tied] = rows[tied][moves]
            heads[1:] |= word[1:] != word[:-1]
            differs[tied] = heads
        else:
            moves = None
            if may_be_equal and depth and left.max() > _LONG_REST:
                if _are_equal(column, rows[tied], heads):
                    tied = tied[:0]
                    break
                may_be_equal = False
        unsettled = np.flatnonzero(~(heads & np.append(heads[1:], True)) & (word.astype(np.uint8) == 8))
        kept = unsettled if moves is None else moves[unsettled]
        tied, heads, positions, left = tied[unsettled], heads[unsettled], positions[kept] + _STEP, left[kept] - _STEP
        depth += _STEP
    del words  # it is a copy of the column, and the next step may make two more
    if len(tied):
        rest = arrays.take(column, rows[tied]).to_pylist()
        rows[tied] = rows[tied][sorted(range(len(rest)), key=rest.__getitem__)]
        rest.sort()
        differs[tied[1:]] = list(map(ne, rest[1:], rest))
    if not differs.all():
        rows |= np.cumsum(differs) << 32
        rows.sort()
        rows &= _LOW_HALF
    return rows, differs
