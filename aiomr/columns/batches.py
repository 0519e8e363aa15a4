"""Converts columns to and from the arrays that users know: those of Arrow, NumPy, pandas and Polars, and lists."""

from __future__ import annotations

from array import array as TypedList
from collections import deque
from collections.abc import Iterator, MappingView
from datetime import date, datetime
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays, foreign, objects, schemas
from aiomr.columns.arrays import BOOL, BYTES, DATE, DATETIME, FLOAT, INT, NONE, PICKLED, TEXT, Column, Vector
from aiomr.columns.collect import Collector, to_column
from aiomr.columns.keys import Use
from aiomr.errors import UsageError, brief

_HOW = (
    "a batch mapper must return (keys, values): each an Arrow array, a NumPy array, a list or a tuple of these. "
    "A table of two columns will do too, and so will a pandas Series whose index holds the keys"
)
_PIECE_BYTES = 2 << 20
_PIECE_ROWS = 1 << 17
# The range of days and of microseconds that Python's classes can hold. Arrow's types go further.
_RANGES = {
    DATE: np.array([date.min, date.max], "M8[D]").view(np.int64),
    DATETIME: np.array([datetime.min, datetime.max], "M8[us]").view(np.int64),
}


def pairs_from_batch(returned: Any, key_use: Use) -> Iterator[tuple[Column, Column]]:
    """Yield the keys and values that a batch mapper returned, a few MB at a time.

    The result is cut up before it is converted, because a constant, a dictionary or a list that repeats one object
    can be far larger as a column than it was for the mapper.
    """
    returned = _as_keys_and_values(returned)
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise UsageError(f"{_HOW}, but it returned {brief(returned)}")
    returned = _listed(tuple(returned))
    length = _length(returned[0])
    if length is None:
        length = _length(returned[1])
    if length is None:
        raise UsageError(f"{_HOW}, but it returned {brief(returned)}")
    try:
        streams = [_pieces(returned[0], key_use, length), _pieces(returned[1], Use.VALUE, length)]
        yield from ((keys, values) for keys, values in _aligned(streams))
    except foreign.NoPythonForm as error:
        raise UsageError(f"the batch mapper returned a column that cannot be used: {error}") from None


def _as_keys_and_values(data: Any) -> Any:
    """Take a table or a Series apart into `(keys, values)`. Anything else is returned as it is."""
    if foreign.is_a(data, "pandas", "Series"):
        is_numbered = foreign.is_a(data.index, "pandas", "RangeIndex") and data.index.name is None
        if is_numbered and len(data) and data.name not in ("count", "proportion"):  # as `value_counts` names them
            raise UsageError(
                "the batch mapper returned a Series whose index only numbers its rows. Return (keys, series); "
                "or, if those numbers are the keys, (series.index, series)"
            )
        return _index_keys(data.index), data
    if foreign.is_a(data, "pandas", "DataFrame"):
        columns = [column for _, column in data.items()]
        if columns and any(name is not None for name in data.index.names):  # as from `groupby`
            return _index_keys(data.index), columns[0] if len(columns) == 1 else tuple(columns)
    elif foreign.is_a(data, "polars", "DataFrame"):
        columns = data.get_columns()
    elif isinstance(data, pa.RecordBatch | pa.Table):
        columns = data.columns
    elif isinstance(data, pa.StructArray):  # as from `pyarrow.compute.value_counts`
        columns = data.flatten()
    else:
        return data
    if len(columns) != 2 and len(data):
        raise UsageError(
            f"the batch mapper returned a table of {len(columns)} columns, but only one of two can be its keys and "
            "values. Return (keys, table) to make each row a value or, for rows with no keys, use aiomr.Map"
        )
    return tuple(columns) if len(data) else ([], [])


def _index_keys(index: Any) -> Any:
    levels = [index.get_level_values(level).to_series() for level in range(index.nlevels)]
    return levels[0] if len(levels) == 1 else tuple(levels)


def _listed(data: Any) -> Any:
    """Make a list of an iterator, or of a container of Python objects, which Arrow would coerce to one type."""
    if isinstance(data, tuple):
        return getattr(type(data), "_make", tuple)(map(_listed, data))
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


def _pieces(data: Any, use: Use, length: int) -> Iterator[Column]:
    """Yield `length` rows of a column, a constant or a tuple of these, as columns of a few MB."""
    if isinstance(data, tuple) and data:
        for rows in map(objects.tuples, _aligned([_pieces(field, use, length) for field in data])):
            yield to_column(map(data._make, objects.iterate(rows)), use) if hasattr(data, "_make") else rows
    elif not _is_column(data):
        yield from _repeated(data, use, length)
    elif len(data) != length:
        raise UsageError(f"the batch mapper returned columns of unequal lengths, {length} and {len(data)}")
    elif isinstance(data, list | range):
        yield from _joined(Collector(use).columns(data))
    elif isinstance(data, pa.RecordBatch | pa.Table):
        yield from _pieces(data.to_struct_array(), use, length)
    elif isinstance(data, pa.Array | pa.ChunkedArray):
        chunks = data.chunks if isinstance(data, pa.ChunkedArray) else [data]
        windows = (rows for chunk in chunks for rows in _windows(chunk, _PIECE_ROWS))
        pieces = (piece for rows in windows for piece in foreign.in_pieces(rows, _PIECE_BYTES))
        yield from _joined(from_arrow(piece, use) for piece in pieces)
    elif foreign.is_a(data, "pandas", "DataFrame") or foreign.is_a(data, "polars", "DataFrame"):
        named = {str(name): _pieces(_listed(data[name]), Use.VALUE, length) for name in data.columns}
        if not named:
            yield from _repeated({}, use, length)
        for fields in _aligned(list(named.values())):
            yield to_column(objects.iterate(objects.dicts(fields, list(named))), use)
    elif type(data).__module__.startswith(("pandas", "polars")) and not _holds_plain_numbers(data):
        array = foreign.to_arrow(data)
        yield from _pieces(foreign.to_objects(data) if array is None else array, use, length)
    else:
        data = data if isinstance(data, np.ndarray) else np.asarray(data)
        step = min(_PIECE_BYTES // max(data[:1].nbytes, 1) + 1, _PIECE_ROWS)
        yield from (_from_numpy(rows, use) for rows in _windows(data, step))


def _holds_plain_numbers(series: Any) -> bool:
    """Whether a column of a frame is a NumPy array in which NaN is a number, and not a null."""
    return isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"


def _windows(data: Any, step: int) -> Iterator[Any]:
    return (data[start : start + step] for start in range(0, len(data), step))


def _repeated(scalar: Any, use: Use, length: int) -> Iterator[Column]:
    scalar = foreign.from_arrow_scalar(scalar) if isinstance(scalar, pa.Scalar) else scalar
    scalar = foreign.from_numpy(scalar) if isinstance(scalar, np.number) else scalar
    one = objects.constant(scalar, 1) if type(scalar) is int else to_column([scalar], use)
    step = max(min(_PIECE_BYTES // (one.get_total_buffer_size() + 1), _PIECE_ROWS, length), 1)
    piece = objects.constant(scalar, step) if type(scalar) is int else arrays.take(one, np.zeros(step, np.int32))
    return (piece.slice(0, length - start) for start in range(0, length, step))


def _joined(pieces: Iterator[Column]) -> Iterator[Column]:
    """Join short columns, since each piece costs time in every later step."""
    held: list[Column] = []
    size = 0
    for column in pieces:
        held.append(column)
        if (size := size + column.get_total_buffer_size() + 8 * len(column)) > _PIECE_BYTES // 2:
            yield objects.concat(held)
            held, size = [], 0
    if held:
        yield objects.concat(held)


def _aligned(streams: list[Iterator[Column]]) -> Iterator[list[Column]]:
    """Yield the same rows of each stream, wherever the streams' own pieces end. All have one length in total."""
    heads = [next(stream, None) for stream in streams]
    while heads and heads[0] is not None:
        pieces: list[Column] = heads
        count = min(map(len, pieces))
        yield [piece.slice(0, count) for piece in pieces]
        heads = [
            piece.slice(count) if len(piece) > count else next(stream, None) for piece, stream in zip(pieces, streams)
        ]


def _from_numpy(data: Any, use: Use) -> Column:
    if isinstance(data, np.ma.MaskedArray):
        return to_column(foreign.from_numpy(data), use)
    if data.ndim > 1:
        return to_column(data, use)
    native = data.astype(data.dtype.newbyteorder("="), copy=False) if data.dtype.kind in "biufmM" else data
    if data.dtype.kind in "biuf" and data.dtype.char != "g":
        return from_arrow(arrays.from_numpy(native), use)
    if data.dtype.kind in "mM" and np.datetime_data(data.dtype) == ("ns", 1):
        return from_arrow(pa.array(native), use)
    kind = DATE if native.dtype == "M8[D]" else DATETIME if native.dtype == "M8[us]" else None
    if kind and _is_in_range(native.view(np.int64), kind):
        return from_arrow(arrays.from_numpy(native.view(np.int64).astype(arrays.DTYPES[kind]), kind), use)
    return to_column(foreign.from_numpy(data), use)


def from_arrow(array: pa.Array | pa.ChunkedArray, use: Use = Use.VALUE) -> Column:
    """Make a column of the objects that `foreign.from_arrow(array)` gives. It shares no memory with the array."""
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    stored = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    kind = _nearest_type(stored)
    if kind == NONE or not len(array):
        return pa.nulls(len(array))
    if kind is not None and (stored != pa.uint64() or all(map(_fits_int64, chunks))):
        # A copy, because the mapper may fill the same buffer for its next batch, or a slice may pin a large one.
        plain = pa.concat_arrays([_cast(chunk, kind) for chunk in chunks])
        present = plain.drop_null() if plain.null_count else plain
        if kind not in _RANGES or _is_in_range(arrays.to_numpy(present), kind):
            if not plain.null_count:
                return plain
            codes = arrays.to_numpy(plain.is_valid()).view(np.int8)
            return objects.mixed(codes, [pa.nulls(plain.null_count), present])
    return to_column(foreign.from_arrow(array), use)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        return _cast(array.dictionary, kind).take(array.indices)
    try:
        return array if array.type == kind else array.cast(kind)
    except pa.ArrowNotImplementedError:  # pyarrow 17 cannot cast views
        return pa.array(array.to_pylist(), kind)


def _fits_int64(array: pa.Array) -> bool:
    return (pc.max(getattr(array, "dictionary", array)).as_py() or 0) < 2**63


def _is_in_range(counts: Vector, kind: pa.DataType) -> bool:
    least, most = _RANGES[kind]
    return bool(least <= counts.min(initial=0) and counts.max(initial=0) <= most)


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type means the same to aiomr and to Arrow."""
    return kind in (TEXT, BYTES, INT, FLOAT, BOOL, NONE, DATE, DATETIME)


def _nearest_type(kind: pa.DataType) -> pa.DataType | None:
    is_a = pa.types
    if is_plain(kind):
        return kind
    if is_a.is_integer(kind):
        return INT
    if is_a.is_floating(kind):
        return FLOAT
    if is_a.is_large_string(kind) or is_a.is_string_view(kind):
        return TEXT
    if is_a.is_large_binary(kind) or is_a.is_binary_view(kind) or is_a.is_fixed_size_binary(kind):
        return BYTES
    return None


def to_arrow(column: Column) -> pa.Array:
    """Convert a column to an ordinary Arrow array. Tuples become structs with the fields "0", "1" and so on."""
    cls = objects.class_of(column)
    if cls in (tuple, dict):
        names = [field.name if cls is tuple else field.name[1:] for field in column.type]
        return pa.StructArray.from_arrays([to_arrow(field) for field in objects.fields(column)], names)
    if cls is not None:
        contents = to_arrow(column.field(0))
        return (
            pa.StructArray.from_arrays(objects.fields(contents), cls._fields) if hasattr(cls, "_fields") else contents
        )
    if column.type == PICKLED or isinstance(column, pa.UnionArray) or (column.type == TEXT and not is_utf8(column)):
        items = objects.to_list(column)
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
    """Convert the parts of one long column to ordinary Arrow arrays that all have the same type."""
    converted = [to_arrow(part) for part in parts]
    try:
        kind = schemas.with_room(reduce(schemas.common_type, (part.type for part in converted)), converted)
        return pa.chunked_array([schemas.conform(part, kind) for part in converted], kind)
    except schemas.Mismatch:  # converted together, dicts may still fit a map type; if not, this raises
        return pa.chunked_array([to_arrow(objects.concat(parts))])


def to_batch(values: Column) -> pa.Array | pa.RecordBatch:
    """Convert records to what a batch mapper takes: a table for dicts and tuples, and otherwise an array."""
    array = to_arrow(values)
    is_table = isinstance(array, pa.StructArray) and array.type.num_fields and not array.null_count
    return pa.RecordBatch.from_struct_array(array) if is_table else array


def block_to_batch(keys: Column | None, values: Column | pa.RecordBatch) -> pa.Array | pa.RecordBatch:
    """Convert a block of output to what a batch function takes. Pairs have the columns `key` and `value`."""
    if keys is not None:
        return pa.RecordBatch.from_arrays([to_arrow(keys), to_arrow(values)], ["key", "value"])
    return values if isinstance(values, pa.RecordBatch) else to_batch(values)


def records_from_batch(returned: Any, who: str) -> Iterator[tuple[None, Column | pa.RecordBatch]]:
    """Yield what a batch step returned, a few MB at a time. A table stays Arrow data, with its exact schema."""
    if (table := _as_table(returned, who)) is not None:
        if not len(table):  # it still shows the schema
            yield None, pa.RecordBatch.from_pylist([], table.schema)
        for batch in filter(len, table.to_batches(_PIECE_ROWS)):
            for piece in foreign.in_pieces(batch, _PIECE_BYTES):
                # A copy, because the step may fill the same buffers for its next batch.
                columns = [pa.concat_arrays([column]) for column in piece.columns]
                yield None, pa.RecordBatch.from_arrays(columns, schema=table.schema)
    elif (length := _length(returned := _listed(returned))) is None:
        raise UsageError(f"{who} must return a RecordBatch, a Table, a DataFrame or a column, not {brief(returned)}")
    else:
        yield from ((None, column) for column in _pieces(returned, Use.VALUE, length))


def _as_table(data: Any, who: str) -> pa.Table | None:
    if foreign.is_a(data, "pandas", "DataFrame"):
        # A named index, as from `groupby`, is data. Any other only numbers the rows.
        data = pa.Table.from_pandas(data.reset_index() if any(data.index.names) else data, preserve_index=False)
        data = data.replace_schema_metadata()
    elif foreign.is_a(data, "polars", "DataFrame"):
        data = data.to_arrow()
    if not isinstance(data, pa.RecordBatch | pa.Table):
        return None
    if not (names := data.schema.names) or len(set(names)) < len(names):
        raise UsageError(f"{who} returned a table with the columns {brief(names)}. Give each a name of its own")
    return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])


def as_mask(mask: Any, length: int, who: str) -> pa.Array:
    """Return a batch filter's result as an array of booleans. A null counts as false, as in SQL."""
    if _is_column(mask) and len(mask) == length:
        kept = mask.combine_chunks() if isinstance(mask, pa.ChunkedArray) else mask
        kept = kept if isinstance(kept, pa.Array) else pa.array(kept.to_list() if hasattr(kept, "to_list") else kept)
        if kept.type in (BOOL, NONE):
            return kept.cast(BOOL)
    raise UsageError(f"{who} must return a column of {length} booleans, one for each record, not {brief(mask)}")
