"""Ordinary Arrow types for Python objects, such that no value changes on the way.

Left to itself, Arrow makes True a number, a datetime a date and text bytes when they share a column. Here those
are refused. Only None goes with any type, and an int with floats, if a float can hold it exactly.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from datetime import datetime, time
from itertools import chain
from operator import is_not
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.errors import brief
from aiomr.shuffle import arrays, columns
from aiomr.shuffle.arrays import FLOAT, INT, NONE

_MOST_FIELDS = 1024  # dicts with more keys than this between them make a map
_STAND_INS = (enum.Enum, np.generic, np.ndarray, set, frozenset)
_MISSING = ("NAType", "NaTType")  # of pandas, which need not be imported
_BASES = (bool, int, float, str, bytes, dict, tuple, list, datetime)


class Mismatch(ValueError):
    """Some values cannot share a type."""


def from_objects(items: list[Any]) -> pa.Array:
    """Dicts, tuples and dataclasses become structs. The fields of a plain tuple are "0", "1" and so on."""
    kinds = set(map(type, items)) - {NoneType}
    if any(
        issubclass(kind, _STAND_INS) or dataclasses.is_dataclass(kind) or kind.__name__ in _MISSING for kind in kinds
    ):
        plain = list(map(stand_in, items))
        if any(map(is_not, plain, items)):
            return from_objects(plain)
    is_exact = kinds <= {str, int, float, bool} and None not in items
    kinds = {next((base for base in _BASES if issubclass(kind, base)), kind) for kind in kinds}
    if len(kinds) > 1 and kinds != {int, float}:
        raise Mismatch(" and ".join(sorted(kind.__name__ for kind in kinds)) + " values are mixed")
    if kinds == {tuple}:
        return _from_dicts([item if item is None else dict(zip(_field_names(item), item)) for item in items])
    if kinds == {dict}:
        return _from_dicts(items)
    if kinds == {list}:
        return pa.ListArray.from_arrays(_offsets(items), from_objects(_flat(items)), mask=_absent(items))
    if kinds & {datetime, time}:
        aware = {item.tzinfo is not None for item in items if item is not None}
        if len(aware) > 1 or (kinds == {time} and True in aware):
            raise Mismatch("some of the times would lose or gain a time zone")
    if is_exact and len(kinds) == 1:
        column = columns.from_scalars(items, *kinds)  # which spares the import of pandas that pa.array makes
        if column.type != arrays.PICKLED:
            return column
    try:
        return _widest(pa.array(items))
    except OverflowError:
        raise Mismatch("an int is too large for 64 bits") from None
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise Mismatch(str(error)) from None


def _widest(array: pa.Array) -> pa.Array:
    """Decimals of one scale then have one type, however large."""
    return array.cast(pa.decimal128(38, array.type.scale)) if pa.types.is_decimal128(array.type) else array


def stand_in(item: Any) -> Any:
    """The built-in value that takes the place of an Enum, a set, a dataclass or a NumPy object. Else `item`."""
    if type(item).__name__ in _MISSING:
        return None
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, np.datetime64 | np.timedelta64):  # tolist() would make an int of nanoseconds
        return pa.scalar(item).as_py()
    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)  # in an order that does not depend on the hash seed
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return item


def _field_names(item: tuple[Any, ...]) -> Any:
    return getattr(item, "_fields", None) or map(str, range(len(item)))


def _from_dicts(items: list[Any]) -> pa.Array:
    names = list(dict.fromkeys(_flat(items)))
    if len(names) > _MOST_FIELDS or not all(isinstance(name, str) for name in names):
        values = _flat([item and item.values() for item in items])
        offsets = pa.array(_offsets(items).to_numpy(), mask=np.array([*(item is None for item in items), False]))
        return pa.MapArray.from_arrays(offsets, from_objects(_flat(items)), from_objects(values))
    fields = []
    for name in names:
        try:
            fields.append(from_objects([item.get(name) if item else None for item in items]))
        except Mismatch as error:
            raise Mismatch(f"in {brief(name)}, {error}") from None
    if not fields:
        return pa.array(items, pa.struct([]))
    return pa.StructArray.from_arrays(fields, names, mask=_absent(items))


def _flat(items: list[Any]) -> list[Any]:
    return list(chain.from_iterable(filter(None, items)))


def _offsets(items: list[Any]) -> pa.Array:
    return arrays.from_numpy(arrays.offsets_of(np.array([len(item or ()) for item in items])).astype(np.int32))


def _absent(items: list[Any]) -> pa.Array | None:
    return arrays.from_numpy(np.array([item is None for item in items])) if None in items else None


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """The narrowest type that holds the values of two that `from_objects` gave."""
    if one == other or other == NONE:
        return one
    if one == NONE:
        return other
    if {one, other} == {INT, FLOAT}:
        return FLOAT
    if one.id == other.id:
        if pa.types.is_struct(one):
            return pa.struct(common_fields(one, other))
        if pa.types.is_map(one):
            return pa.map_(common_type(one.key_type, other.key_type), common_type(one.item_type, other.item_type))
        if pa.types.is_list(one):
            return pa.list_(common_type(one.value_type, other.value_type))
        if pa.types.is_decimal128(one):
            return pa.decimal128(38, max(one.scale, other.scale))  # `conform` refuses a value that does not fit
        if pa.types.is_timestamp(one) and one.tz and other.tz:
            return pa.timestamp(one.unit, "UTC")
    for empty, filled in ((one, other), (other, one)):
        if empty == pa.struct([]) and pa.types.is_map(filled):
            return filled
    raise Mismatch(f"{one} and {other} values are mixed")


def common_fields(one: Sequence[pa.Field], other: Sequence[pa.Field]) -> list[pa.Field]:
    types = {field.name: field.type for field in one}
    for field in other:
        try:
            types[field.name] = common_type(types.get(field.name, NONE), field.type)
        except Mismatch as error:
            raise Mismatch(f"in {brief(field.name)}, {error}") from None
    return [pa.field(name, kind) for name, kind in types.items()]


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, with nulls for the fields that it lacks. Refuses to round a value or to drop a field."""
    if array.type == kind:
        return array
    if array.type == NONE:
        return pa.nulls(len(array), kind)
    absent = array.is_null() if array.null_count else None
    if pa.types.is_struct(array.type) and pa.types.is_struct(kind):
        present = dict(zip((field.name for field in array.type), array.flatten()))
        fields = [conform(present.pop(field.name, pa.nulls(len(array))), field.type) for field in kind]
        if present:
            raise Mismatch(f"there is a further field, {brief(next(iter(present)))}")
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=absent)
    if pa.types.is_list(array.type) and pa.types.is_list(kind):
        offsets = arrays.from_numpy(arrays.to_numpy(array.offsets))  # a mask cannot go with a slice's offsets
        return pa.ListArray.from_arrays(offsets, conform(array.values, kind.value_type), type=kind, mask=absent)
    if _would_change(array.type, kind):
        raise Mismatch(f"{array.type} values would change if they were made {kind}")
    try:
        if pa.types.is_struct(array.type) and pa.types.is_map(kind):
            rows = array.to_pylist()
            return pa.array([row and {key: row[key] for key in row if row[key] is not None} for row in rows], kind)
        return array.cast(kind)
    except pa.ArrowException as error:
        raise Mismatch(str(error)) from None


def _would_change(old: pa.DataType, new: pa.DataType) -> bool:
    """The casts that Arrow counts as safe, though they lose a time of day, a zone or a number."""
    if pa.types.is_timestamp(old) and pa.types.is_temporal(new):
        return not pa.types.is_timestamp(new) or (old.tz is None) != (new.tz is None)
    return pa.types.is_boolean(new) and old in (INT, FLOAT)
