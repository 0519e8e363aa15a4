"""Chooses ordinary Arrow types for Python objects that go to files or to users, so that no value changes.

Left to itself, Arrow makes True a number, a datetime a date and text bytes when they share a column. Here those
are refused. Only two mixtures are allowed: None with any type, and ints with floats that hold them exactly.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from itertools import chain
from operator import is_not
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays, foreign, objects, times
from aiomr.columns.arrays import FLOAT, INT, NONE
from aiomr.columns.times import Scale
from aiomr.errors import brief

_MOST_FIELDS = 1024  # dicts with more keys than this between them make a map
_STAND_INS = (bytearray, enum.Enum, np.generic, np.ndarray, set, frozenset, pa.Scalar, pa.Array, pa.ChunkedArray)
_BASES = (bool, int, float, str, bytes, dict, tuple, list, Decimal)
_UNITS = ("s", "ms", "us", "ns")


class Mismatch(ValueError):
    """Some values cannot share a type."""


def from_objects(items: list[Any]) -> pa.Array:
    """Make an Arrow array of some objects, or raise Mismatch.

    Dicts, tuples and dataclasses become structs. The fields of a plain tuple are "0", "1" and so on.
    """
    kinds = set(map(type, items)) - {NoneType}
    if any(
        issubclass(kind, _STAND_INS) or dataclasses.is_dataclass(kind) or kind.__name__ in foreign.MISSING
        for kind in kinds
    ):
        try:
            plain = list(map(stand_in, items))
        except foreign.NoPythonForm as error:
            raise Mismatch(str(error)) from None
        if any(map(is_not, plain, items)):
            return from_objects(plain)
    if kinds and all(issubclass(kind, times.TYPES) for kind in kinds):
        return _from_times(items, kinds)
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
    if is_exact and len(kinds) == 1:
        column = objects.from_scalars(items, *kinds)  # which spares the import of pandas that pa.array makes
        if column.type != arrays.PICKLED:
            return column
    try:
        return _widest(pa.array(items))
    except OverflowError:
        raise Mismatch("an int is too large for 64 bits") from None
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise Mismatch(str(error)) from None


def _widest(array: pa.Array) -> pa.Array:
    """Give a decimal array the full precision, so that arrays of one scale share a type."""
    kind = array.type
    if not pa.types.is_decimal(kind):
        return array
    return array.cast(_decimal(pa.types.is_decimal256(kind), kind.scale))


def _decimal(is_wide: bool, scale: int) -> pa.DataType:
    return pa.decimal256(76, scale) if is_wide else pa.decimal128(38, scale)


def _from_times(items: list[Any], kinds: set[type]) -> pa.Array:
    """Make an array of times, in microseconds unless one needs nanoseconds. Several zones become UTC."""
    zones = {
        _zone_name(zone) for zone in _distinct(getattr(item, "tzinfo", None) for item in items if item is not None)
    }
    if kinds in ({date}, {datetime}, {timedelta}) and zones == {None}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(items)
    try:
        measures = [times.measure(item) for item in items if item is not None]
    except ValueError as error:
        raise Mismatch(f"Arrow has no type for a time, because {error}") from None
    scale, *others = sorted({scale for scale, _ in measures}, key=str)
    if others:
        raise Mismatch(f"{scale.value} and {others[0].value} values are mixed")
    unit = "ns" if any(count % 1000 for _, count in measures) else "us"
    kind = {
        Scale.DATE: arrays.DATE,
        Scale.NAIVE: pa.timestamp(unit),
        Scale.AWARE: pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC"),
        Scale.CLOCK: pa.time64(unit),
        Scale.DURATION: pa.duration(unit),
    }.get(scale)
    if kind is None:
        raise Mismatch(f"Arrow has no type for a {scale.value}")
    length = times.NANOSECONDS_IN["D" if scale is Scale.DATE else unit]
    counts = (count // length for _, count in measures)
    storage = pa.int32() if scale is Scale.DATE else INT
    try:
        return pa.array([item if item is None else next(counts) for item in items], storage).view(kind)
    except (OverflowError, pa.ArrowInvalid):
        raise Mismatch(f"a {scale.value} is beyond the range of {kind}") from None


def _distinct(objects: Iterable[Any]) -> Iterable[Any]:
    """Drop repeats by identity, since some libraries' time zones cannot be hashed."""
    return {id(each): each for each in objects}.values()


def _zone_name(zone: Any) -> str | None:
    if zone is None:
        return None
    with suppress(pa.ArrowException, TypeError, ValueError, LookupError, AttributeError):
        sample = pa.scalar(datetime(2000, 1, 1, tzinfo=zone))
        sample.as_py()  # this fails for a zone of the user's own, whose name no reader would know
        return sample.type.tz or "UTC"
    return "UTC"


def stand_in(item: Any) -> Any:
    """Convert a bytearray, an Enum, a set, a dataclass, or a NumPy or Arrow object to a built-in value.

    Anything else is returned as it is.
    """
    if type(item).__name__ in foreign.MISSING:
        return None
    if isinstance(item, bytearray):
        return bytes(item)
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, np.generic | np.ndarray):
        return foreign.from_numpy(item)
    if isinstance(item, pa.Scalar):
        return foreign.from_arrow_scalar(item)
    if isinstance(item, pa.Array | pa.ChunkedArray):
        return foreign.from_arrow(item)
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
        return _from_maps(items)
    fields = []
    for name in names:
        try:
            fields.append(from_objects([item.get(name) if item else None for item in items]))
        except Mismatch as error:
            raise Mismatch(f"in {brief(name)}, {error}") from None
    if not fields:
        return pa.array(items, pa.struct([]))
    return pa.StructArray.from_arrays(fields, names, mask=_absent(items))


def _from_maps(items: list[Any]) -> pa.Array:
    keys, values = from_objects(_flat(items)), from_objects(_flat([item and item.values() for item in items]))
    if keys.null_count:
        raise Mismatch("a dict has None as a key")
    return _map(_offsets(items), keys, values, _absent(items))


def _map(offsets: pa.Array, keys: pa.Array, values: pa.Array, absent: pa.Array | None) -> pa.Array:
    mask = None if absent is None else np.append(arrays.to_numpy(absent), False)
    return pa.MapArray.from_arrays(pa.array(arrays.to_numpy(offsets), mask=mask), keys, values)


def _flat(items: list[Any]) -> list[Any]:
    return list(chain.from_iterable(filter(None, items)))


def _offsets(items: list[Any]) -> pa.Array:
    return arrays.from_numpy(arrays.offsets_of(np.array([len(item or ()) for item in items])).astype(np.int32))


def _absent(items: list[Any]) -> pa.Array | None:
    return arrays.from_numpy(np.array([item is None for item in items])) if None in items else None


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return the narrowest type that holds the values of two types that `from_objects` gave."""
    if one == other or other == NONE:
        return one
    if one == NONE:
        return other
    if {one, other} == {INT, FLOAT}:
        return FLOAT
    if pa.types.is_decimal(one) and pa.types.is_decimal(other):  # see `with_room`
        return _decimal(pa.types.is_decimal256(one) or pa.types.is_decimal256(other), max(one.scale, other.scale))
    if one.id == other.id:
        if pa.types.is_struct(one):
            return pa.struct(common_fields(one, other))
        if pa.types.is_map(one):
            return pa.map_(common_type(one.key_type, other.key_type), common_type(one.item_type, other.item_type))
        if pa.types.is_list(one):
            return pa.list_(common_type(one.value_type, other.value_type))
        if pa.types.is_timestamp(one) and (one.tz is None) == (other.tz is None):
            return pa.timestamp(max(one.unit, other.unit, key=_UNITS.index), one.tz if one.tz == other.tz else "UTC")
        if pa.types.is_duration(one) or pa.types.is_time(one):
            return max(one, other, key=lambda kind: _UNITS.index(kind.unit))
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


def with_room(kind: pa.DataType, parts: Iterable[pa.Array]) -> pa.DataType:
    """Widen the decimals in `kind`, the common type of `parts`, to 76 digits wherever a value needs more than 38.

    Only the values can show that. `parts` is read only if `kind` has decimals.
    """
    return reduce(_with_room, parts, kind) if "decimal128" in str(kind) else kind


def _with_room(kind: pa.DataType, array: pa.Array) -> pa.DataType:
    if array.type in (kind, NONE):
        return kind
    if pa.types.is_decimal128(kind):
        ends = filter(None, pc.min_max(array).as_py().values())
        return _decimal(any(end.adjusted() + kind.scale >= 38 for end in ends), kind.scale)
    if pa.types.is_list(kind):
        return pa.list_(_with_room(kind.value_type, array.flatten()))
    if pa.types.is_struct(kind):
        present = dict(zip((field.name for field in array.type), array.flatten()))
        return pa.struct(
            field.with_type(_with_room(field.type, present.get(field.name, pa.nulls(0)))) for field in kind
        )
    if pa.types.is_map(kind) and pa.types.is_map(array.type):
        return pa.map_(*map(_with_room, (kind.key_type, kind.item_type), array.values.flatten()))
    return kind


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast `array` to `kind`, with nulls for fields that it lacks. Refuses to round a value or to drop a field."""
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
    if pa.types.is_struct(array.type) and pa.types.is_map(kind):
        rows = [row and {key: row[key] for key in row if row[key] is not None} for row in foreign.from_arrow(array)]
        return (
            conform(_from_maps(rows), kind)
            if any(rows)
            else pa.array([row if row is None else [] for row in rows], kind)
        )
    if pa.types.is_map(array.type) and pa.types.is_map(kind):
        keys, values = map(conform, array.values.flatten(), (kind.key_type, kind.item_type))
        array = _map(array.offsets, keys, values, absent)
    elif pa.types.is_list(array.type) and hasattr(kind, "value_field"):  # a large list, or one of fixed size
        array = conform(array, pa.list_(kind.value_type))
    if _would_change(array.type, kind):
        raise Mismatch(f"{array.type} values would change if they were made {kind}")
    try:
        # Arrow's direct way from a decimal does not always give the nearest float.
        is_rounded = pa.types.is_decimal(array.type) and pa.types.is_floating(kind)
        cast = (array.cast(arrays.TEXT) if is_rounded else array).cast(kind)
    except pa.ArrowException as error:
        raise Mismatch(str(error)) from None
    if _has_changed(array, cast):
        raise Mismatch(f"a value would change if it were made {kind}")
    return cast


def _has_changed(array: pa.Array, cast: pa.Array) -> bool:
    """Whether a cast changed a value.

    Even a safe cast may round a number, make it infinite, or let a decimal wrap round.
    """
    if array.type == INT and pa.types.is_float16(cast.type):
        return not cast.cast(FLOAT).equals(array.cast(FLOAT))
    if array.type == INT and pa.types.is_date64(cast.type):  # Parquet stores whole days
        return bool((arrays.to_numpy(array.drop_null()) % 86_400_000).any())
    if pa.types.is_floating(array.type) and pa.types.is_decimal(cast.type):
        return not cast.cast(arrays.TEXT).cast(FLOAT).equals(array)
    if pa.types.is_decimal(array.type) and pa.types.is_floating(cast.type):
        pairs = zip(array.drop_null().to_pylist(), cast.cast(FLOAT).drop_null().to_pylist())
        return any(old != new and old != Decimal(repr(new)) for old, new in pairs)
    if pa.types.is_decimal(array.type) and pa.types.is_decimal(cast.type):
        return bool(pc.min_max(array).as_py() != pc.min_max(cast).as_py())
    if array.type == FLOAT and pa.types.is_floating(cast.type):
        return not pc.is_inf(cast.cast(FLOAT)).equals(pc.is_inf(array))
    return False


def _would_change(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether this cast loses a time of day, a zone, a unit or a number, though Arrow counts it as safe."""
    if pa.types.is_timestamp(old) and pa.types.is_temporal(new):
        return not pa.types.is_timestamp(new) or (old.tz is None) != (new.tz is None)
    if pa.types.is_duration(old) or isinstance(old, pa.BaseExtensionType):  # as text, they are their stored form
        return old.id != new.id and not pa.types.is_fixed_size_binary(new) and new != arrays.BYTES
    if pa.types.is_temporal(old) and pa.types.is_integer(new):
        return True
    return pa.types.is_boolean(new) and (old in (INT, FLOAT) or pa.types.is_decimal(old))
