"""Converts between Arrow arrays (columns) and NumPy arrays (vectors), without copying where it can.

Everything goes through buffers. `pa.array`, `pa.scalar` and `Array.to_numpy` import pandas where it is
installed, which would nearly double a worker's start-up time and memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column: TypeAlias = pa.Array
Vector: TypeAlias = NDArray[Any]

TEXT = pa.string()
BYTES = pa.binary()
INT = pa.int64()
FLOAT = pa.float64()
BOOL = pa.bool_()
NONE = pa.null()
DATE = pa.date32()
DATETIME = pa.timestamp("us")
PICKLED = pa.large_binary()  # bytes are never held in this type, so it can mark pickles

STRINGS = (TEXT, BYTES, PICKLED)
DTYPES: dict[Any, Any] = {INT: np.int64, FLOAT: np.float64, DATE: np.int32, DATETIME: np.int64, pa.int32(): np.int32}


def from_numpy(vector: Vector, kind: pa.DataType | None = None) -> Column:
    data = np.packbits(vector, bitorder="little") if vector.dtype == bool else np.ascontiguousarray(vector)
    return pa.Array.from_buffers(kind or pa.from_numpy_dtype(vector.dtype), len(vector), [None, pa.py_buffer(data)])


def to_numpy(column: Column) -> Vector:
    """Return a read-only view of a fixed-width column. Dates and datetimes come as integers."""
    data, stop = column.buffers()[1] or b"", column.offset + len(column)
    if column.type == BOOL:
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[column.offset :].view(bool)
    return np.frombuffer(data, DTYPES[column.type], stop)[column.offset :]


def spans(column: Column) -> tuple[Vector, Vector]:
    """Return a string column's offsets, shifted to start at 0, and exactly the bytes that they cover."""
    width = np.int64 if column.type == PICKLED else np.int32
    if not len(column):
        return np.zeros(1, width), np.zeros(0, np.uint8)
    _, offset_buffer, data = column.buffers()
    offsets: Vector = np.frombuffer(offset_buffer, width, column.offset + len(column) + 1)[column.offset :]
    first = offsets[0]
    return offsets - first if first else offsets, np.frombuffer(data or b"", np.uint8)[first : offsets[-1]]


def from_spans(kind: pa.DataType, offsets: Vector, data: Any) -> Column:
    """Make a string column from offsets and bytes. This is the reverse of `spans`."""
    if kind != PICKLED and offsets[-1] >= 2**31:
        raise OverflowError("one block of keys or values is larger than 2 GiB; emit it in smaller pieces")
    offsets = np.ascontiguousarray(offsets, np.int64 if kind == PICKLED else np.int32)
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def from_bytes(items: Sequence[bytes], kind: pa.DataType = BYTES) -> Column:
    return from_spans(kind, offsets_of(np.fromiter(map(len, items), np.int64, len(items))), b"".join(items))


def from_terminated(kind: pa.DataType, data: bytes, terminator: bytes) -> Column:
    """Make a column of the pieces of `data`, each of which ends in the one-byte `terminator`."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == terminator[0])
    offsets = np.zeros(len(ends) + 1, np.int64)
    np.add(ends, 1, out=offsets[1:])
    return pc.binary_slice(from_spans(BYTES, offsets, data), 0, -1).view(kind)


def from_matrix(rows: Vector) -> Column:
    """Make a binary column that holds the raw bytes of each element of a NumPy array."""
    return from_spans(BYTES, np.arange(len(rows) + 1) * rows.dtype.itemsize, rows.view(np.uint8))


def offsets_of(lengths: Vector) -> Vector:
    """Return where each of some lengths starts when they are laid end to end, followed by their total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Vector, offsets: Vector) -> Vector:
    """Concatenate `arange(start, start + length)` for each start. `offsets` is `offsets_of(lengths)`."""
    indices: Vector = np.repeat(starts - offsets[:-1], np.diff(offsets))
    indices += np.arange(len(indices))
    return indices


def distinct(numbers: Vector) -> Vector:
    """Do what `np.unique` does, without the 10 ms that its first call spends on importing `numpy.ma`."""
    numbers = np.sort(numbers)
    return np.append(numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]])


def cut_by_size(sizes: Vector | int, rows: int, room: int) -> Iterator[tuple[int, int]]:
    """Cut rows of the given sizes into ranges `(start, stop)` that each fit in `room`, or else hold a single row."""
    filled, start = offsets_of(np.broadcast_to(sizes, rows)), 0
    while start < rows:
        stop = max(int(filled.searchsorted(filled[start] + room, "right")) - 1, start + 1)
        yield start, stop
        start = stop


def take(column: Column, indices: Vector) -> Column:
    return pc.take(column, from_numpy(indices), boundscheck=False)


def join(*parts: Column | bytes, separator: bytes = b"") -> Column:
    """Concatenate string columns and constants, row by row."""
    columns = []
    for is_constant, alike in groupby(parts, lambda part: isinstance(part, bytes)):  # each part costs time in every row
        run: list[Any] = list(alike)
        columns += [literal(separator.join(run))] if is_constant else [part.view(BYTES) for part in run]
    return pc.binary_join_element_wise(*columns, literal(separator))


@cache
def literal(value: bytes) -> pa.Scalar:
    return from_bytes([value])[0]


def words_at(data: Vector) -> Vector:
    """Return an array whose element i is the eight bytes from `data[i]` on, as a little-endian integer."""
    padded = np.zeros(len(data) + 8, np.uint8)
    padded[: len(data)] = data
    return np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))
