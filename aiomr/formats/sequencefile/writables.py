"""Converts Hadoop's serialised objects, called Writables, to columns and back. Numbers are big-endian.

A VInt from -112 to 127 is one byte. Otherwise its first byte is -112 - n for a value of n more bytes, or -120 - n
for the complement of one. Text is a VInt length and UTF-8; BytesWritable is an int32 length and bytes.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BOOL, BYTES, FLOAT, INT, NONE, TEXT, Column, Vector
from aiomr.errors import OutputError, brief
from aiomr.formats.lines.fields import column_text

PACKAGE = "org.apache.hadoop.io."
_FIXED = {
    "BooleanWritable": ("?", BOOL),
    "ByteWritable": (">i1", INT),
    "ShortWritable": (">i2", INT),
    "IntWritable": (">i4", INT),
    "LongWritable": (">i8", INT),
    "FloatWritable": (">f4", FLOAT),
    "DoubleWritable": (">f8", FLOAT),
}
_VARIABLE = {"VIntWritable": np.int32, "VLongWritable": np.int64}
NAMES = ("Text", "BytesWritable", "NullWritable", *_FIXED, *_VARIABLE)
NAME_FOR = {
    TEXT: "Text",
    BYTES: "BytesWritable",
    NONE: "NullWritable",
    BOOL: "BooleanWritable",
    INT: "LongWritable",
    FLOAT: "DoubleWritable",
}


def vint_size(first: int) -> int:
    """Return the number of bytes in a VInt, given its first byte as an unsigned number."""
    return 1 if not 128 <= first < 144 else 137 - first if first < 136 else 145 - first


_VINT_SIZES = np.array(list(map(vint_size, range(256))))


def vints_at(data: Vector, starts: Vector) -> tuple[Vector, Vector]:
    """Return the value and the size of the VInt at each start. The caller must check that none runs past the data."""
    first = data.take(starts, mode="clip") if len(data) else np.zeros(len(starts), np.uint8)
    values, sizes = first.view(np.int8).astype(np.int64), _VINT_SIZES[first]
    if len(long := np.flatnonzero(sizes > 1)):
        words = arrays.words_at(data)[np.minimum(starts[long] + 1, len(data))].byteswap()
        found = (words >> (72 - 8 * sizes[long]).astype(np.uint64)).view(np.int64)
        values[long] = np.where(values[long] < -120, ~found, found)
    return values, sizes


def read_vints(data: bytes) -> Vector:
    """Decode a series of VInts that fills `data`."""
    vector = np.frombuffer(data, np.uint8)
    is_start, after = np.ones(len(data), bool), 0
    for at in np.flatnonzero(_VINT_SIZES[vector] > 1).tolist():
        if at >= after:
            after = at + vint_size(data[at])
            is_start[at + 1 : after] = False
    if after > len(data):
        raise ValueError("a length is cut short")
    return vints_at(vector, np.flatnonzero(is_start))[0]


def to_vints(values: Vector) -> Column:
    is_short = (values >= -112) & (values <= 127)
    magnitudes = np.where(values < 0, ~values, values)
    extra = np.where(is_short, 0, np.searchsorted(1 << np.arange(0, 64, 8), magnitudes, "right"))
    rows = np.empty((len(values), 9), np.uint8)
    rows[:, 1:] = magnitudes.astype(">i8").view(np.uint8).reshape(-1, 8)
    first = np.where(is_short, values, np.where(values < 0, -120, -112) - extra)
    rows[np.arange(len(values)), 8 - extra] = first.astype(np.uint8)
    return arrays.from_spans(BYTES, arrays.offsets_of(extra + 1), rows[np.arange(9) >= 8 - extra[:, None]])


def pieces(data: Vector, starts: Vector, stops: Vector, kind: pa.DataType = BYTES) -> Column:
    """Return a column with each `data[start:stop]` as a row. The pieces must be in order, and must not overlap."""
    with_gaps = arrays.from_spans(kind, np.column_stack([starts, stops]).ravel(), data)
    return arrays.take(with_gaps, np.arange(0, 2 * len(starts), 2))


def decode(name: str, data: Vector, starts: Vector, stops: Vector) -> Column:
    """Decode each `data[start:stop]` as a Writable of the class `name`. A class that is not in NAMES gives bytes."""

    def require(is_right: Vector) -> None:
        if not is_right.all():
            raise ValueError(f"a record's length does not fit its {name}")

    def fixed(dtype: str) -> Vector:
        return data[starts[:, None] + np.arange(np.dtype(dtype).itemsize)].view(dtype).ravel()

    lengths = stops - starts
    if name in _FIXED:
        dtype, kind = _FIXED[name]
        require(lengths == np.dtype(dtype).itemsize)
        return arrays.from_numpy(data[starts] != 0 if kind == BOOL else fixed(dtype).astype(arrays.DTYPES[kind]))
    if name == "NullWritable":
        require(lengths == 0)
        return pa.nulls(len(starts))
    if name == "BytesWritable":
        require(lengths >= 4)
        require(fixed(">i4") == lengths - 4)
        return pieces(data, starts + 4, stops)
    if name not in NAMES:
        return pieces(data, starts, stops)
    values, sizes = vints_at(data, starts)
    if name in _VARIABLE:
        require(sizes == lengths)
        return arrays.from_numpy(values)
    require((values >= 0) & (values + sizes == lengths))
    return pieces(data, starts + sizes, stops, TEXT)


def encode(name: str, column: Column) -> Column:
    """Serialise each row as the class `name`. Any value can be Text; other classes refuse what they cannot hold."""
    if name == "Text":
        text = column_text(column)
        return arrays.join(to_vints(lengths_of(text)), text)
    if isinstance(column, pa.UnionArray):
        return objects.map_variants(lambda part: encode(name, part), column)
    if name == "BytesWritable" and column.type == BYTES:
        return arrays.join(big_endian(lengths_of(column)), column)
    if name == "NullWritable" and column.type == NONE:
        return objects.constant(b"", len(column))
    dtype, kind = _FIXED.get(name, (_VARIABLE.get(name), INT))
    row = 0
    if dtype and (column.type == kind or (column.type, kind) == (INT, FLOAT)):
        values = arrays.to_numpy(column)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(dtype)
            is_kept = (
                np.isinf(stored) == np.isinf(values) if column.type == FLOAT else stored.astype(values.dtype) == values
            )
        if is_kept.all():
            return to_vints(values) if name in _VARIABLE else arrays.from_matrix(stored)
        row = int(is_kept.argmin())
    raise OutputError(
        f"{brief(objects.to_list(column.slice(row, 1))[0])} cannot be written as a {name}. Give the keys one type "
        "and the values one type, or name a class that holds them all, as in value_class='Text'"
    )


def lengths_of(strings: Column) -> Vector:
    return np.diff(arrays.spans(strings)[0]).astype(np.int64)


def big_endian(numbers: Vector) -> Column:
    return arrays.from_matrix(numbers.astype(">i4"))
