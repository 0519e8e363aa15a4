"""Columns to and from the arrays that users know: Arrow, NumPy, pandas, Polars and lists."""

from __future__ import annotations

from array import array as TypedList
from collections import deque
from collections.abc import Iterator, MappingView
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.errors import UsageError, brief
from aiomr.shuffle import arrays, columns, schemas
from aiomr.shuffle.arrays import BOOL, BYTES, DATE, DATETIME, FLOAT, INT, NONE, PICKLED, TEXT, Column
from aiomr.shuffle.collect import to_column
from aiomr.shuffle.keys import Use

_HOW = "a batch mapper must return (keys, values): each an Arrow array, a NumPy array, a list or a tuple of these"


def pairs_from_batch(returned: Any, key_use: Use) -> tuple[Column, Column]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise UsageError(f"{_HOW}, but it returned {brief(returned)}")
    returned = _listed(returned)
    length = _length(returned[0])
    if length is None:
        length = _length(returned[1])
    if length is None:
        raise UsageError(f"{_HOW}, but it returned {brief(returned)}")
    return _column(returned[0], key_use, length), _column(returned[1], Use.VALUE, length)


def _listed(data: Any) -> Any:
    """Whatever holds Python objects, or can be read only once, as a list. Arrow would coerce them to one type."""
    if isinstance(data, tuple):
        return tuple(map(_listed, data))
    if isinstance(data, Iterator | MappingView | deque | TypedList) or (
        _is_column(data) and str(getattr(data, "dtype", "")) == "object"
    ):
        return list(data)
    return data


def _is_column(data: Any) -> bool:
    return isinstance(data, list | range | pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table) or bool(
        getattr(data, "shape", ())
    )


def _length(data: Any) -> int | None:
    if isinstance(data, tuple):
        return next((length for length in map(_length, data) if length is not None), None)
    return len(data) if _is_column(data) else None


def _column(data: Any, use: Use, length: int) -> Column:
    if isinstance(data, tuple) and data:
        return columns.tuples([_column(field, use, length) for field in data])
    if not _is_column(data):
        scalar = data.as_py() if isinstance(data, pa.Scalar) else data.item() if isinstance(data, np.number) else data
        if type(scalar) is int:
            return columns.constant(scalar, length)
        return arrays.take(to_column([scalar], use), np.zeros(length, np.int32))
    if len(data) != length:
        raise UsageError(f"the batch mapper returned columns of unequal lengths, {length} and {len(data)}")
    if isinstance(data, list | range):
        return to_column(data, use)
    if isinstance(data, np.ma.MaskedArray):
        return to_column(data.tolist(), use)
    if isinstance(data, np.ndarray):
        if data.ndim > 1 or data.dtype.kind in "USVc":
            return to_column(data if data.ndim > 1 else data.tolist(), use)
        # A copy, because the mapper may fill the same buffer for its next batch.
        native = data.astype(data.dtype.newbyteorder("="))
        return from_arrow(arrays.from_numpy(native) if data.dtype.kind in "biuf" else pa.array(native), use)
    if isinstance(data, pa.RecordBatch | pa.Table):
        data = data.to_struct_array()
    elif not isinstance(data, pa.Array | pa.ChunkedArray):
        data = data.to_arrow() if hasattr(data, "to_arrow") else pa.array(data, from_pandas=False)
    # Also a copy: an Arrow array can be a view of NumPy's memory, or a small slice that pins a large buffer.
    chunks = data.chunks if isinstance(data, pa.ChunkedArray) else [data]
    return from_arrow(pa.concat_arrays(chunks) if chunks else pa.nulls(0), use)


def from_arrow(array: pa.Array, use: Use = Use.VALUE) -> Column:
    """The column that holds what `array.to_pylist()` would give."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = _nearest_type(array)
    if kind == NONE:
        return array
    if kind is None:
        return to_column(array.to_pylist(), use)
    if array.null_count:
        present = array.is_valid()
        codes = arrays.to_numpy(present).view(np.int8)
        return columns.mixed(codes, [pa.nulls(array.null_count), array.filter(present).cast(kind)])
    return array if array.type == kind else array.cast(kind)


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type means the same to aiomr and to Arrow."""
    return kind in (TEXT, BYTES, INT, FLOAT, BOOL, NONE, DATE, DATETIME)


def _nearest_type(array: pa.Array) -> pa.DataType | None:
    kind, is_a = array.type, pa.types
    if is_plain(kind):
        return kind
    if is_a.is_integer(kind):
        return None if kind == pa.uint64() and (pc.max(array).as_py() or 0) >= 2**63 else INT
    if is_a.is_floating(kind):
        return FLOAT
    if is_a.is_large_string(kind) or is_a.is_string_view(kind):
        return TEXT
    if is_a.is_large_binary(kind) or is_a.is_binary_view(kind) or is_a.is_fixed_size_binary(kind):
        return BYTES
    return None


def to_arrow(column: Column) -> pa.Array:
    """An ordinary Arrow array of the same objects. Tuples become structs with the fields "0", "1" and so on."""
    cls = columns.class_of(column)
    if cls in (tuple, dict):
        names = [field.name if cls is tuple else field.name[1:] for field in column.type]
        return pa.StructArray.from_arrays([to_arrow(field) for field in columns.fields(column)], names)
    if cls is not None:
        contents = to_arrow(column.field(0))
        return (
            pa.StructArray.from_arrays(columns.fields(contents), cls._fields) if hasattr(cls, "_fields") else contents
        )
    if column.type == PICKLED or isinstance(column, pa.UnionArray) or (column.type == TEXT and not is_utf8(column)):
        items = columns.to_list(column)
        try:
            return schemas.from_objects(items)
        except schemas.Mismatch as error:
            raise UsageError(f"{brief(items)} cannot be one Arrow column ({error}). Give them one type") from None
    return column


def is_utf8(text: Column) -> bool:
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def to_chunked(parts: list[Column]) -> pa.ChunkedArray:
    """`to_arrow` of the parts of one long column, with one type for all."""
    converted = [to_arrow(part) for part in parts]
    try:
        kind = reduce(schemas.common_type, (part.type for part in converted))
        return pa.chunked_array([schemas.conform(part, kind) for part in converted], kind)
    except schemas.Mismatch:  # seen together they may yet make a map; if not, this gives the message
        return pa.chunked_array([to_arrow(columns.concat(parts))])


def to_batch(values: Column) -> pa.Array | pa.RecordBatch:
    """Records as a batch mapper gets them: dicts and tuples as a table, and anything else as an array."""
    array = to_arrow(values)
    is_table = isinstance(array, pa.StructArray) and array.type.num_fields and not array.null_count
    return pa.RecordBatch.from_struct_array(array) if is_table else array
