"""Converts the values of Arrow, NumPy, pandas and Polars to Python objects. It raises rather than change a value.

The libraries' own `to_pylist`, `tolist` and `item` cut nanoseconds, and give the bare number that stands for a
period or a far date. Every conversion of a user's data goes through this module instead.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays, times
from aiomr.columns.times import Scale

_EXTENSION_NAME = b"ARROW:extension:name"
_PANDAS_EXTENSIONS = ("pandas.period", "pandas.interval")
_SLOT = 8  # bytes for any value: a number, an offset, or a pointer once it is in Python
_CONTAINER = 64  # bytes, at the least, for a list or a dict in Python
_OFFSETS = {  # by the id of the type, since an extension type may not be hashable
    pa.string().id: np.int32,
    pa.binary().id: np.int32,
    pa.large_string().id: np.int64,
    pa.large_binary().id: np.int64,
}
MISSING = ("NAType", "NaTType", "MaskedConstant")  # by name, so that pandas need not be imported


class NoPythonForm(ValueError):
    """Python has no object for an Arrow value. The message names its type, and says what to do."""


class MonthDayNano(NamedTuple):
    """A value of Arrow's calendar interval type. Arrow's own class of this name cannot be pickled."""

    months: int
    days: int
    nanoseconds: int


def is_a(data: object, library: str, *names: str) -> bool:
    """Test `isinstance` without importing the library. If it is not loaded, `data` cannot be one of its objects."""
    return isinstance(data, tuple(getattr(sys.modules.get(library), name, ()) for name in names))


def is_missing(value: Any) -> bool:
    """Whether the value is pandas' NA, NumPy's `masked`, or the NaT of either."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return type(value).__name__ in MISSING


@cache
def _pandas() -> Any:
    """Import pandas and register its Arrow types. Returns None if it is not installed."""
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        return None
    for dtype in ("period[D]", "interval[int64, right]"):  # pandas registers a type when it first converts one
        pa.array(pandas.array([], dtype))
    return pandas


def from_numpy(data: Any) -> Any:
    """Return `data.tolist()` of an array or a scalar. A value that Python cannot hold stays a NumPy scalar."""
    if is_missing(data):
        return None
    if data.dtype.char not in "mMgG" and not data.dtype.names:
        return data.tolist()
    if data.ndim:
        return list(map(from_numpy, data.view(np.ndarray) if isinstance(data, np.matrix) else data))
    if data.dtype.names:
        return tuple(_field(data[name]) for name in data.dtype.names)
    if isinstance(data, np.ndarray):
        return from_numpy(data[()])
    if data.dtype.kind in "mM":
        with suppress(OverflowError, ValueError):
            return times.build(*times.measure(data))
    elif data.dtype.kind == "f" and (float(data) == data or data != data):
        return float(data)
    return data


def _field(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, np.generic | np.ndarray) else value


def from_arrow(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return `array.to_pylist()`, but with nanoseconds, periods and intervals intact. Raises NoPythonForm."""
    try:
        if getattr(array.type, "unit", None) == "ns":
            convert = _nanosecond_reader(array.type)
            return [count if count is None else convert(count) for count in array.cast(pa.int64()).to_pylist()]
        return list(map(_from_scalar, array)) if _needs_care(array.type) else array.to_pylist()
    except NoPythonForm:
        raise
    except (OverflowError, ValueError, LookupError, pa.ArrowException) as error:
        raise NoPythonForm(
            f"Python cannot hold a value of the type {array.type} ({error}). Cast the column to another type"
        ) from None


def from_arrow_scalar(scalar: pa.Scalar) -> Any:
    try:
        return _from_scalar(scalar)
    except (OverflowError, ValueError) as error:
        raise NoPythonForm(f"Python cannot hold a value of the type {scalar.type} ({error})") from None


def _within(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the type, and all those nested in it."""
    yield kind
    if pa.types.is_dictionary(kind):
        yield from _within(kind.value_type)
    for index in range(kind.num_fields):
        yield from _within(kind.field(index).type)


def _needs_care(kind: pa.DataType) -> bool:
    """Whether `to_pylist` could lose information from values of this type."""
    return any(
        isinstance(each, pa.BaseExtensionType)
        or each in (pa.date64(), pa.month_day_nano_interval())
        or getattr(each, "unit", None) == "ns"
        for each in _within(kind)
    )


def _from_scalar(scalar: pa.Scalar) -> Any:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar):
        return _from_extension(scalar)
    if isinstance(scalar, pa.MapScalar):
        return list(zip(*map(from_arrow, scalar.values.flatten())))
    if isinstance(scalar, pa.ListScalar):  # which all the other kinds of list derive from
        return from_arrow(scalar.values)
    if isinstance(scalar, pa.StructScalar):
        entries = {field.name: _from_scalar(scalar[index]) for index, field in enumerate(kind)}
        if len(entries) < kind.num_fields:
            raise ValueError("two fields have one name")
        return entries
    if isinstance(scalar, pa.DictionaryScalar | pa.RunEndEncodedScalar | pa.UnionScalar):
        return _from_scalar(scalar.value)
    if isinstance(scalar, pa.Date64Scalar) and scalar.value * 10**6 % times.DAY:
        raise ValueError("a date has a time of day")
    if isinstance(scalar, pa.MonthDayNanoIntervalScalar):
        return MonthDayNano(*scalar.as_py())
    return _nanosecond_reader(kind)(scalar.value) if getattr(kind, "unit", None) == "ns" else scalar.as_py()


@cache
def _nanosecond_reader(kind: pa.DataType) -> Callable[[int], Any]:
    if pa.types.is_time(kind):
        return partial(times.build, Scale.CLOCK)
    if pa.types.is_duration(kind):
        return partial(from_nanoseconds, Scale.DURATION)
    if kind.tz:
        epoch = arrays.from_numpy(np.zeros(1, np.int64), pa.timestamp("s", kind.tz))[0].as_py()
        return partial(from_nanoseconds, Scale.AWARE, zone=epoch.tzinfo)
    return partial(from_nanoseconds, Scale.NAIVE)


def from_nanoseconds(scale: Scale, count: int, zone: Any = None) -> Any:
    """Make a timestamp or a duration. As in Arrow, it has pandas' class if pandas is installed."""
    if not (pandas := _pandas()) or count == -(2**63):  # which pandas would read as NaT
        return times.fine_duration(count) if scale is Scale.DURATION else times.build(scale, count, zone)
    return pandas.Timedelta(count) if scale is Scale.DURATION else pandas.Timestamp(count, tz=zone)


def _from_extension(scalar: pa.ExtensionScalar) -> Any:
    kind, name = scalar.type, scalar.type.extension_name
    if name == "pandas.period":
        return _pandas().Period(ordinal=scalar.value.as_py(), freq=kind.freq)
    if name == "pandas.interval":
        return _pandas().Interval(**_from_scalar(scalar.value), closed=kind.closed)
    if name == "arrow.fixed_shape_tensor":
        return scalar.to_numpy().tolist()
    if type(scalar).as_py is not pa.ExtensionScalar.as_py:
        return scalar.as_py()
    _require_readable(name, kind.storage_type)
    return scalar.value.as_py()


def _require_readable(extension: str, storage: pa.DataType) -> None:
    """Refuse an extension type unless it is stored as text or bytes.

    JSON or a geometry is usable as it is stored, but a number means nothing without its type.
    """
    if storage not in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        cure = "Install pandas" if extension in _PANDAS_EXTENSIONS else f"Cast it to {storage}, or leave it out"
        raise NoPythonForm(f"Python has no object for the Arrow extension type {extension}. {cure}")


def unloaded_extensions(fields: Any) -> Iterator[tuple[str, pa.DataType]]:
    """Yield the name and storage type of each extension type in `fields` that Arrow does not know.

    Arrow reads such a type as its storage, and leaves the name in the field's metadata.
    """
    for field in fields:
        if name := (field.metadata or {}).get(_EXTENSION_NAME):
            yield name.decode(errors="replace"), field.type
        if count := field.type.num_fields:
            yield from unloaded_extensions(map(field.type.field, range(count)))


def with_extensions(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Restore pandas' period and interval types in a batch that was read from a file. Raises NoPythonForm."""
    unloaded = [each for each in unloaded_extensions(batch.schema) if each[0] in _PANDAS_EXTENSIONS]
    if not unloaded:
        return batch
    if not _pandas():
        _require_readable(*unloaded[0])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return pa.ipc.open_stream(sink.getvalue()).read_next_batch()


def require_known_types(schema: pa.Schema) -> None:
    """Raises NoPythonForm if a column would come as the bare storage of an extension type."""
    for name, storage in unloaded_extensions(schema):
        _require_readable(name, storage)


def in_pieces(data: Any, size: int) -> Iterator[Any]:
    """Slice an Arrow array or RecordBatch into pieces of about `size` bytes, counting each row as if it stood alone."""
    is_batch = isinstance(data, pa.RecordBatch)
    is_flat = all(map(_is_flat, data.schema.types if is_batch else [data.type]))
    slots = _SLOT * len(data) * (data.num_columns if is_batch else 1)
    if is_flat and max(data.get_total_buffer_size(), slots) <= size:
        yield data
        return
    sizes = sum(map(row_sizes, data.columns)) if is_batch else row_sizes(data)
    for start, stop in arrays.cut_by_size(sizes, len(data), size):
        yield data.slice(start, stop - start)


def _is_flat(kind: pa.DataType) -> bool:
    """Whether each value of this type takes room of its own in the array's buffers."""
    return bool(kind.id in _OFFSETS or pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def row_sizes(array: pa.Array) -> Any:
    """Estimate the bytes that each value takes as an object of its own. A single int applies to every row."""
    kind, rows = array.type, slice(array.offset, array.offset + len(array))
    if array.null_count == len(array):
        return _SLOT
    if isinstance(array, pa.ExtensionArray):
        return row_sizes(array.storage)
    if kind.id in _OFFSETS:
        return np.diff(np.frombuffer(array.buffers()[1], _OFFSETS[kind.id], rows.stop + 1)[rows.start :]) + _SLOT
    if kind in (pa.string_view(), pa.binary_view()):  # each view is four ints, of which the first is the length
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * rows.stop)[::4][rows]
        return np.where(arrays.to_numpy(array.is_valid()), lengths, 0) + _SLOT
    if isinstance(array, pa.DictionaryArray):
        indices = np.frombuffer(array.buffers()[1], f"u{kind.index_type.byte_width}", rows.stop)[rows]
        return _sizes_at(array.dictionary, indices.astype(np.int64))
    if isinstance(array, pa.RunEndEncodedArray):
        ends = arrays.to_numpy(array.run_ends.cast(pa.int64()))
        return _sizes_at(array.values, ends.searchsorted(np.arange(rows.start, rows.stop), "right"))
    if isinstance(array, pa.StructArray):
        return sum((row_sizes(array.field(index)) for index in range(kind.num_fields)), np.int64(_CONTAINER))
    if isinstance(array, pa.UnionArray):
        return _SLOT + max(int(np.max(row_sizes(array.field(index)))) for index in range(kind.num_fields))
    if kind.num_fields:
        return _list_sizes(array) + _CONTAINER
    return _SLOT if pa.types.is_primitive(kind) else max(getattr(kind, "byte_width", 0), _SLOT)


def _sizes_at(values: pa.Array, indices: arrays.Vector) -> Any:
    sizes = row_sizes(values)
    return sizes.take(indices, mode="clip") if np.ndim(sizes) else sizes  # a null may have any index


def _list_sizes(array: pa.Array) -> Any:
    if isinstance(array, pa.FixedSizeListArray):
        starts = np.arange(array.offset, array.offset + len(array)) * array.type.list_size
        stops = starts + array.type.list_size
    else:
        offsets = arrays.to_numpy(array.offsets.cast(pa.int64()))
        starts = offsets[: len(array)]
        stops = starts + arrays.to_numpy(array.sizes.cast(pa.int64())) if hasattr(array, "sizes") else offsets[1:]
    first = int(starts.min())
    sizes = row_sizes(array.values.slice(first, int(stops.max()) - first))
    if not np.ndim(sizes):
        return (stops - starts) * sizes
    filled = arrays.offsets_of(sizes)
    return filled[stops - first] - filled[starts - first]


def to_arrow(series: Any) -> pa.Array | pa.ChunkedArray | None:
    """Convert a pandas or Polars column, with nulls for missing values. Returns None if Arrow has no such type."""
    if is_a(series, "polars", "Series"):
        with suppress(pa.ArrowInvalid):  # such as Int128
            return None if series.dtype.is_object() else series.to_arrow()
    elif is_a(series.dtype, "pandas", "CategoricalDtype"):
        return _from_categorical(getattr(series, "array", series))
    elif str(series.dtype) != "object":  # Arrow would coerce objects to one type
        with suppress(pa.ArrowException, TypeError):  # such as complex numbers, or sparse data
            return pa.array(series)
    return None


def _from_categorical(data: Any) -> pa.Array | None:
    """Convert a pandas Categorical. Arrow's own conversion garbles categories that are periods or intervals."""
    categories = data.categories
    values = pa.array(categories) if categories.inferred_type == "string" else to_arrow(categories.to_series())
    if values is None:
        return None
    codes = pa.array(data.codes, mask=data.codes < 0)
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if isinstance(values, pa.ExtensionArray):
        return values.take(codes)
    return pa.DictionaryArray.from_arrays(codes, values, ordered=bool(data.ordered))


def to_objects(series: Any) -> list[Any]:
    """List the values of a pandas or Polars column that has no Arrow type, with None for missing ones."""
    if is_a(series, "polars", "Series"):
        return list(series.to_list())
    return [None if missing else value for value, missing in zip(series.astype(object), series.isna().tolist())]
