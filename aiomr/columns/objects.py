"""Stores Python objects in Arrow columns, and gets exactly the same objects back.

| Python                                  | Column                                                  |
|-----------------------------------------|---------------------------------------------------------|
| None, bool, int, float, str, bytes      | null, bool, int64, float64, string, binary              |
| date, naive datetime                    | date32, timestamp[us]                                   |
| tuple                                   | struct with the fields "0", "1", ...                    |
| dict with str keys                      | struct with the fields ".key", ...                      |
| namedtuple, dataclass                   | struct of one field, named "<" + the pickled class      |
| a mixture                               | dense union of these                                    |
| anything else, or too large for its row | large_binary, holding pickles                           |

No column has nulls. A string column may hold bytes that are not UTF-8, if an external program printed them.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from itertools import chain, compress, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays
from aiomr.columns.arrays import BYTES, DATE, DATETIME, DTYPES, NONE, PICKLED, STRINGS, TEXT, Column, Vector
from aiomr.errors import brief
from aiomr.shipping import ValuePickler

EPOCH_DAY = date(1970, 1, 1).toordinal()
_MOST_VARIANTS = 100  # Arrow numbers them in seven bits
_ROWS_PER_LIST = 16384
_BYTES_PER_LIST = 1 << 20


class Pickle(bytes):
    """A value that has been pickled already."""

    __slots__ = ()


def _from_str(items: list[str]) -> Column:
    column = arrays.from_terminated(TEXT, ("\0".join(items) + "\0").encode(), b"\0")
    return column if len(column) == len(items) else arrays.from_bytes(list(map(str.encode, items)), TEXT)


def _packed(code: str, items: list[Any]) -> Column:
    return arrays.from_numpy(np.frombuffer(struct.pack(f"{len(items)}{code}", *items), code))


def _from_dates(items: list[date]) -> Column:
    return arrays.from_numpy(np.fromiter(map(date.toordinal, items), np.int32, len(items)) - EPOCH_DAY, DATE)


_BUILDERS: dict[type, Callable[[list[Any]], Column]] = {
    str: _from_str,
    bytes: arrays.from_bytes,
    int: lambda items: _packed("q", items),
    float: lambda items: _packed("d", items),
    bool: lambda items: _packed("?", items),
    NoneType: lambda items: pa.nulls(len(items)),
    date: _from_dates,
    datetime: lambda items: pa.array(items, DATETIME),
    Pickle: lambda items: arrays.from_bytes(items, PICKLED),
}
SCALARS = frozenset(_BUILDERS) - {Pickle}


def from_scalars(items: list[Any], kind: type) -> Column:
    """Make a column of `items`, whose type is exactly `kind`: one of SCALARS, or Pickle."""
    try:
        return _BUILDERS[kind](items)
    except (struct.error, UnicodeEncodeError):  # an int beyond 64 bits, or a lone surrogate
        return arrays.from_bytes(list(map(pickle.dumps, items)), PICKLED)


def from_mixture(items: Sequence[Any]) -> Column:
    """Make a column of scalars of several types, or of tuples of such scalars."""
    kinds: list[Any] = list(map(type, items))
    if tuple in kinds:
        kinds = [len(item) if kind is tuple else kind for item, kind in zip(items, kinds)]
    code_of = {kind: code for code, kind in enumerate(dict.fromkeys(kinds))}
    codes = np.frombuffer(bytes(map(code_of.__getitem__, kinds)), np.int8)
    parts = []
    for kind, code in code_of.items():
        alike = list(compress(items, (codes == code).tobytes()))
        parts.append(tuples(list(map(from_mixture, zip(*alike)))) if type(kind) is int else from_scalars(alike, kind))
    return mixed(codes, parts)


def constant(value: Any, length: int) -> Column:
    one = from_scalars([value], type(value))
    if one.type in DTYPES:
        return arrays.from_numpy(np.full(length, arrays.to_numpy(one)[0]), one.type)
    return arrays.take(one, np.zeros(length, np.int32))


def tuples(columns: Sequence[Column]) -> Column:
    return pa.StructArray.from_arrays(columns, [str(position) for position in range(len(columns))])


def dicts(columns: Sequence[Column], keys: Sequence[str]) -> Column:
    return pa.StructArray.from_arrays(columns, ["." + key for key in keys])


def instances(cls: type, contents: Column) -> Column:
    """Mark a column of tuples as namedtuples, or a column of `__dict__`s as dataclass instances."""
    return pa.StructArray.from_arrays([contents], ["<" + ValuePickler()(cls).hex()])


def class_of(column: Column) -> Any:
    """Return the class of a struct column's rows: `tuple`, `dict` or one given to `instances`. Otherwise None."""
    if not isinstance(column, pa.StructArray):
        return None
    name = column.type[0].name
    return {"0": tuple, ".": dict}.get(name[0]) or pickle.loads(bytes.fromhex(name[1:]))


def fields(column: Column) -> list[Column]:
    return [column.field(position) for position in range(column.type.num_fields)]


def mixed(codes: Vector, parts: Sequence[Column]) -> Column:
    """Interleave columns, so that row i is the next unused row of `parts[codes[i]]`."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.empty(len(codes), np.int32)
    for code, part in enumerate(parts):
        offsets[codes == code] = np.arange(len(part), dtype=np.int32)
    return pa.UnionArray.from_dense(arrays.from_numpy(codes), arrays.from_numpy(offsets), list(parts))


def variants(column: Column) -> tuple[Vector, list[Column]]:
    """Take a column apart into the codes and parts from which `mixed` would make it."""
    if not isinstance(column, pa.UnionArray):
        return np.zeros(len(column), np.int8), [column]
    _, code_buffer, offset_buffer = column.buffers()[:3]
    rows = slice(column.offset, column.offset + len(column))
    codes = np.frombuffer(code_buffer or b"", np.int8, rows.stop)[rows]
    offsets = np.frombuffer(offset_buffer or b"", np.int32, rows.stop)[rows]
    return codes, [arrays.take(part, offsets[codes == code]) for code, part in enumerate(fields(column))]


def map_variants(convert: Callable[[Column], Column], column: Column) -> Column:
    """Apply `convert` to each variant of a union, and restore the order. It must give the same type for all."""
    codes, parts = variants(column)
    positions = np.empty(len(codes), np.int64)
    positions[np.argsort(codes, kind="stable")] = np.arange(len(codes))
    return arrays.take(pa.concat_arrays([convert(part) for part in parts if len(part)]), positions)


def concat(columns: Sequence[Column]) -> Column:
    """Concatenate columns, which may be of different types."""
    columns = [column for column in columns if len(column)] or columns[:1]
    if len(columns) == 1:
        return columns[0]
    kind, names = columns[0].type, _names(columns[0])
    if names and all(_names(column) == names for column in columns):
        return pa.StructArray.from_arrays([concat(parts) for parts in zip(*map(fields, columns))], names)
    # Arrow would keep the whole of each sliced union, so those are rebuilt too.
    if all(column.type == kind for column in columns) and not isinstance(columns[0], pa.UnionArray):
        return pa.concat_arrays(columns)
    by_type: dict[Any, list[Column]] = {}
    codes = []
    for column in columns:
        old_codes, parts = variants(column)
        new_codes = np.zeros(len(parts), np.int8)
        for code, part in enumerate(parts):
            if len(part):
                by_type.setdefault(part.type, []).append(part)
                if len(by_type) > _MOST_VARIANTS:
                    return pa.concat_arrays([_pickled(each) for each in columns])
                new_codes[code] = list(by_type).index(part.type)
        if len({part.type for part in parts}) < len(parts):  # two variants of one type would lose their order
            return concat([_pickled(each) if each is column else each for each in columns])
        codes.append(new_codes[old_codes])
    return mixed(np.concatenate(codes), [concat(parts) for parts in by_type.values()])


def _names(column: Column) -> list[str]:
    return [field.name for field in column.type] if isinstance(column, pa.StructArray) else []


def _pickled(column: Column) -> Column:
    return arrays.from_bytes(list(map(ValuePickler(), iterate(column))), PICKLED)


def to_list(column: Column) -> list[Any]:
    items: list[Any]
    kind = column.type
    if kind == TEXT:
        try:
            items = column.to_pylist()
        except UnicodeDecodeError:
            items = [item.decode(errors="surrogateescape") for item in column.view(BYTES).to_pylist()]
    elif kind == BYTES:
        items = column.to_pylist()
    elif kind == PICKLED:
        items = list(map(pickle.loads, column.to_pylist()))
    elif kind == NONE:
        items = [None] * len(column)
    elif isinstance(column, pa.UnionArray):
        codes, parts = variants(column)
        sources = [iter(to_list(part)) for part in parts]
        items = list(map(next, map(sources.__getitem__, codes.tolist())))
    elif isinstance(column, pa.StructArray):
        items = _structs_to_list(column)
    elif kind in (DATE, DATETIME):
        items = arrays.to_numpy(column).astype("M8[D]" if kind == DATE else "M8[us]").tolist()
    else:
        items = arrays.to_numpy(column).tolist()
    return items


def _structs_to_list(column: Column) -> list[Any]:
    cls, contents = class_of(column), [to_list(field) for field in fields(column)]
    if cls is tuple:
        return list(zip(*contents))
    if cls is dict:
        keys = [field.name[1:] for field in column.type]
        rows = [{keys[0]: value} for value in contents[0]]
        for key, values in zip(keys[1:], contents[1:]):  # twice as fast as dict(zip(keys, row))
            for row, value in zip(rows, values):
                row[key] = value
        return rows
    if issubclass(cls, tuple):
        return list(map(tuple.__new__, repeat(cls), contents[0]))
    objects: list[Any] = list(map(object.__new__, repeat(cls, len(column))))
    for instance, state in zip(objects, contents[0]):
        object.__setattr__(instance, "__dict__", state)
    return objects


def iterate(column: Column) -> Iterator[Any]:
    """Iterate over a column of any length, making its objects a few thousand at a time."""
    starts = range(0, len(column), _ROWS_PER_LIST)
    return chain.from_iterable(to_list(column.slice(start, _ROWS_PER_LIST)) for start in starts)


def in_slices(column: Column) -> Iterator[Column]:
    """Cut a column into slices that are small enough to become Python objects, however wide its rows are."""
    for first in range(0, len(column), _ROWS_PER_LIST):
        rows = column.slice(first, _ROWS_PER_LIST)
        sizes = row_sizes(rows)
        if np.broadcast_to(sizes, len(rows)).sum() <= _BYTES_PER_LIST:
            yield rows
        else:
            yield from (rows[start:stop] for start, stop in arrays.cut_by_size(sizes, len(rows), _BYTES_PER_LIST))


def in_lists(column: Column) -> Iterator[list[Any]]:
    return map(to_list, in_slices(column))


def in_groups(column: Column, bounds: Vector | None) -> Iterator[Iterator[Any]]:
    """Give an iterator over the items from each bound to the next. Without bounds, each item is a group."""
    items = to_list(column)
    if bounds is None:
        return map(iter, zip(items))
    edges = bounds.tolist()
    return map(iter, map(items.__getitem__, map(slice, edges, edges[1:])))


def label(column: Column, row: int) -> str:
    """Return a short repr of one row, for a message or a report."""
    return brief(to_list(column.slice(row, 1))[0])


def row_sizes(column: Column) -> Vector | int:
    """Estimate the bytes that each row takes. A single int applies to every row."""
    if column.type in STRINGS:
        return np.diff(arrays.spans(column)[0]) + 4
    if isinstance(column, pa.StructArray):
        return sum(map(row_sizes, fields(column)))
    if isinstance(column, pa.UnionArray):
        codes, parts = variants(column)
        sizes = np.empty(len(column), np.int64)
        for code, part in enumerate(parts):
            sizes[codes == code] = row_sizes(part) + 5
        return sizes
    return 8
