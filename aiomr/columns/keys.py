"""Encodes keys as sort bytes, which are equal exactly when the keys are, and are ordered as the keys are.

These bytes alone decide a key's group, partition and order. A str on its own is its UTF-8, so the commonest key costs
nothing. Every other key, and a str inside one, is encoded as a *field*: a tag, then content that is never a prefix of
another field's. Fields can therefore be concatenated, for a tuple, and inverted, for `desc`. A field that stands on its
own has a tag above 0xF4, with which no UTF-8 text starts.

A *rank* is what `sort_key` or `sort_values` returns. It is always encoded as a field.

`encode` defines the format for one object. `as_fields` and `canonical` produce it for a whole column.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import struct
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cmp_to_key, lru_cache, total_ordering
from types import FunctionType, NoneType
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays, foreign, objects, times
from aiomr.columns.arrays import BOOL, BYTES, DATE, DATETIME, FLOAT, INT, NONE, TEXT, Column, Vector
from aiomr.columns.times import Scale
from aiomr.errors import UsageError, brief

_END, _STR = b"\x00", b"\x01"
_NONE, _NUMBER, _BYTES, _DATE, _NAIVE, _AWARE, _UUID, _TUPLE = (bytes([tag]) for tag in range(0xF5, 0xFD))
_FROZENSET, _ENUM, _DATACLASS, _TIMEDELTA, _MONTHS, _TIME, _AWARE_TIME = (bytes([0xFD, tag]) for tag in range(7))
_DESC = b"\xfe"
_TIME_TAGS = {
    Scale.DATE: _DATE,
    Scale.NAIVE: _NAIVE,
    Scale.AWARE: _AWARE,
    Scale.DURATION: _TIMEDELTA,
    Scale.MONTHS: _MONTHS,
    Scale.CLOCK: _TIME,
    Scale.AWARE_CLOCK: _AWARE_TIME,
}

_SIGN = 1 << 63
_NAN = _NUMBER + b"\xff" * 8 + b"\0\0"
_INVERT = bytes(range(255, -1, -1))
_NUMBER_ROW = np.dtype([("tag", "u1"), ("floor", ">u8"), ("excess", ">u2")])
_DATE_ROW = np.dtype([("tag", "u1"), ("whole", ">u8")])
_TIME_ROW = np.dtype([("tag", "u1"), ("whole", ">u8"), ("nanoseconds", ">u4")])

CMP_KEY = type(cmp_to_key(lambda a, b: 0)(0))
NO_CMP_TO_KEY = (
    "functools.cmp_to_key cannot be used, because keys are ordered as bytes and never compared in pairs. "
    "Return the fields to order by, with aiomr.desc(field) for a descending one"
)


class Use(enum.Enum):
    """What an object is for, which decides the types that it may have."""

    KEY = "key"
    RANK = "rank"  # it is only used for ordering, so it may also be a list or a `desc`
    VALUE = "value"
    PAIR = "pair"


@total_ordering
@dataclasses.dataclass(unsafe_hash=True)
class desc:
    """Marks a field of what `sort_key` or `sort_values` returns, to order by it from the largest down.

    Args:
        value: Anything that can be ordered by, such as a number, a str, a date or a tuple.

    Example:
        >>> job = aiomr.Job(lambda word: [(word, 1)], aiomr.Sum(), sort_key=lambda word: (len(word), aiomr.desc(word)))
        >>> list(aiomr.run_sync(job, aiomr.items(["aa", "b", "c"])).to_dict())
        ['c', 'b', 'aa']
    """

    value: Any

    def __lt__(self, other: desc) -> bool:
        return bool(other.value < self.value)


def encode(key: Any, use: Use = Use.KEY) -> bytes:
    """Return the bytes of one key, in the form of a field."""
    return _encoder(type(key), use)(key)  # type: ignore[arg-type]


def _escape(data: bytes) -> bytes:
    return data.replace(b"\x01", b"\x01\x02").replace(b"\x00", b"\x01\x01") + _END


def _str(text: str) -> bytes:
    return _STR + _escape(str.encode(text, errors="surrogatepass"))


def _number(number: Any) -> bytes:
    """Encode a number as the largest float not above it, followed by how much it exceeds that float."""
    if number.is_nan() if isinstance(number, Decimal) else number != number:
        return _NAN
    try:
        floor = float(number) + 0.0  # the addition turns -0.0 into 0.0
    except OverflowError:
        floor = math.inf if number > 0 else -math.inf
    exact = Decimal.from_float if isinstance(number, Decimal) else float
    if exact(floor) > number:
        floor = math.nextafter(floor, -math.inf) + 0.0
    (bits,) = struct.unpack(">Q", struct.pack(">d", floor))
    head: bytes = _NUMBER + (bits ^ (2**64 - 1 if bits & _SIGN else _SIGN)).to_bytes(8)
    if exact(floor) == number:
        return head + b"\0\0"
    # Up to 2**64 an int exceeds its floor by a small int. Anything else is told apart by its digits.
    whole: int = math.floor(number) - int(floor) if 2**53 <= abs(floor) <= 2**64 else 0
    if whole and number == int(floor) + whole:
        return head + (2 * whole).to_bytes(2)
    sign, digits, _ = (decimal := Decimal(number)).as_tuple()
    tail = (decimal.adjusted() + _SIGN).to_bytes(8) + bytes(digit + 1 for digit in digits).rstrip(b"\x01") + _END
    return head + (2 * whole + 1).to_bytes(2) + (tail.translate(_INVERT) if sign else tail)


def _counted(tag: bytes, count: int) -> bytes:
    return tag + (count + _SIGN).to_bytes(8)


def _time(value: Any) -> bytes:
    """Encode a date as its days, and any other time as its seconds and nanoseconds, whichever library it is from."""
    try:
        scale, count = times.measure(value)
        if scale is Scale.DATE:
            return _counted(_DATE, count // times.DAY)
        seconds, nanoseconds = divmod(count, times.SECOND)
        return _counted(_TIME_TAGS[scale], seconds) + nanoseconds.to_bytes(4)
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{brief(value)} cannot be a key, or be ordered by: {error}. Convert it first") from None


def _missing(value: Any) -> bytes:
    raise UsageError(f"{value} cannot be a key, or be ordered by; use None for a missing value")


def _numpy_scalar(scalar: Any, use: Use) -> bytes:
    if scalar.dtype.kind in "mM":
        return _missing(scalar) if np.isnat(scalar) else _time(scalar)
    plain = foreign.from_numpy(scalar)
    if isinstance(plain, np.floating):  # a longdouble, which only a Decimal can equal
        numerator, denominator = plain.as_integer_ratio()
        places = denominator.bit_length() - 1
        sign, digits, _ = Decimal(numerator * 5**places).as_tuple()
        return _number(Decimal((sign, digits, -places)))
    return _refuse(scalar, use) if plain is scalar else encode(plain, use)


@lru_cache(maxsize=512)
def _encoder(kind: Any, use: Use) -> Callable[[Any], bytes]:
    """Choose the function that encodes, or refuses, objects of the class `kind`."""

    def fields(items: Any) -> bytes:
        return b"".join([encode(item, use) for item in items]) + _END

    encoders: dict[type, Callable[[Any], bytes]] = {
        str: _str,
        NoneType: lambda _: _NONE,
        int: _number,
        float: _number,
        Decimal: _number,
        bytes: lambda data: _BYTES + _escape(data),
        datetime: _time,
        date: _time,
        time: _time,
        timedelta: _time,
        UUID: lambda uuid: _UUID + uuid.bytes,
        tuple: lambda items: _TUPLE + fields(items),
        # By size first, which agrees with Python wherever one set contains the other.
        frozenset: lambda items: _counted(_FROZENSET, len(items)) + b"".join(sorted(encode(i, use) for i in items)),
    }
    if use is Use.RANK and _has_own_order(kind):
        return _refuse_own_order
    if use is not Use.KEY:
        encoders |= {
            list: encoders[tuple],
            desc: lambda field: _DESC + encode(field.value, use).translate(_INVERT),
        }
    if kind.__name__ in foreign.MISSING:
        return _missing
    # A subclass with its own idea of equality would be grouped wrongly.
    definer = _definer(kind, "__eq__")
    if definer.__module__ == "numpy" and issubclass(kind, np.generic):
        return lambda scalar: _numpy_scalar(scalar, use)
    if _is_finer_time(definer) and issubclass(kind, times.TYPES):
        return _time
    for base, encoder in encoders.items():
        if issubclass(kind, base) and kind.__eq__ is base.__eq__:
            return encoder
    name = _str(f"{kind.__module__}.{kind.__qualname__}")
    if issubclass(kind, enum.Enum) and not isinstance(kind.__eq__, FunctionType):
        if issubclass(kind, enum.Flag):
            return lambda flag: _ENUM + name + _number(flag.value)
        positions = {member.name: position for position, member in enumerate(kind)}
        return lambda member: _ENUM + name + _number(positions[member.name])
    if _is_generated(kind.__eq__) and (use is not Use.KEY or kind.__dataclass_params__.frozen):
        compared = [field.name for field in dataclasses.fields(definer) if field.compare]
        return lambda instance: _DATACLASS + name + fields(getattr(instance, field) for field in compared)
    if issubclass(kind, (*encoders, enum.Enum, np.generic)):
        return _refuse_own_equality
    return lambda key: _refuse(key, use)


def _definer(kind: type, method: str) -> type:
    return next(base for base in kind.__mro__ if method in vars(base))


def _is_finer_time(kind: type) -> bool:
    """Whether this is a class of pandas or of aiomr that compares times to the nanosecond."""
    is_from_pandas = kind.__module__.partition(".")[0] == "pandas"
    return kind.__module__ == times.__name__ or (is_from_pandas and issubclass(kind, datetime | timedelta))


def _has_own_order(kind: Any) -> bool:
    is_written = isinstance(kind.__lt__, FunctionType) and not _is_generated(kind.__lt__)
    definer = _definer(kind, "__lt__")
    return is_written and definer not in (desc, UUID) and not _is_finer_time(definer)


def _is_generated(method: object) -> bool:
    """Whether `dataclass` wrote the method, which it does inside a function of this name."""
    return isinstance(method, FunctionType) and method.__code__.co_qualname.startswith("__create_fn__.")


def _refuse_own_equality(key: Any) -> bytes:
    raise UsageError(
        f"a {type(key).__qualname__} cannot be a key, or be ordered by, because it has its own __eq__: {brief(key)}. "
        "Keys are grouped as bytes and never compared in pairs, so emit the plain value that decides equality"
    )


def _refuse_own_order(rank: Any) -> bytes:
    raise UsageError(
        f"a {type(rank).__qualname__} has its own __lt__, but values and keys are ordered as bytes and never "
        "compared in pairs. Have sort_key or sort_values return the plain fields to order by"
    )


def _refuse(key: Any, use: Use) -> bytes:
    if isinstance(key, CMP_KEY):
        raise UsageError(NO_CMP_TO_KEY)
    raise UsageError(
        f"a {type(key).__qualname__} cannot be {'a key' if use is Use.KEY else 'ordered by'}: {brief(key)}. Use None, "
        "a number, str, bytes, date, datetime, time, timedelta, UUID or Enum, or a tuple, frozenset or frozen "
        "dataclass of these"
    )


def is_encodable(column: Column) -> bool:
    """Whether the column is sure to hold only what can be a key, however it was collected."""
    cls = objects.class_of(column)
    if column.type == arrays.PICKLED or (cls is not None and not issubclass(cls, tuple)):
        return False
    return all(map(is_encodable, objects.fields(column)))


def canonical(keys: Column) -> Column:
    """Return the sort bytes of each key."""
    if keys.type == TEXT:
        return keys.view(BYTES)
    if isinstance(keys, pa.UnionArray):
        return objects.map_variants(canonical, keys)
    if keys.type == arrays.PICKLED:
        return _each_distinct(keys, _standalone)
    return as_fields(keys)


def _standalone(key: Any) -> bytes:
    field = encode(key)
    return str.encode(key, errors="surrogatepass") if field.startswith(_STR) else field


def as_fields(keys: Column) -> Column:
    """Apply `encode` to each key or rank of a column."""
    parts = _parts(keys)
    return parts[0] if len(parts) == 1 else arrays.join(*parts)


def _parts(keys: Column) -> list[Column | bytes]:
    """Return the columns and constants that, joined row by row, encode `keys`."""
    kind, cls = keys.type, objects.class_of(keys)
    if kind in (TEXT, BYTES):
        content = keys.view(BYTES)
        if arrays.spans(content)[1].min(initial=2) < 2:
            content = pc.replace_substring(pc.replace_substring(content, "\x01", "\x01\x02"), "\x00", "\x01\x01")
        return [_STR if kind == TEXT else _BYTES, content, _END]
    if kind in (INT, FLOAT, BOOL):
        return [_numbers(arrays.to_numpy(keys))]
    if kind in (DATE, DATETIME):
        whole = arrays.to_numpy(keys).astype(np.int64)
        rows = np.empty(len(keys), _DATE_ROW if kind == DATE else _TIME_ROW)
        if kind == DATETIME:
            whole, microseconds = np.divmod(whole, 10**6)
            rows["nanoseconds"] = microseconds * 1000
        rows["tag"], rows["whole"] = ord(_DATE if kind == DATE else _NAIVE), whole.view(np.uint64) ^ np.uint64(_SIGN)
        return [arrays.from_matrix(rows)]
    if kind == NONE:
        return [objects.constant(_NONE, len(keys))]
    if cls is tuple:
        return [_TUPLE, *(part for field in objects.fields(keys) for part in _parts(field)), _END]
    if cls is desc:
        offsets, data = arrays.spans(as_fields(keys.field(0).field(0)))
        return [_DESC, arrays.from_spans(BYTES, offsets, ~data)]
    if cls is not None and issubclass(cls, tuple):
        return _parts(keys.field(0))
    if isinstance(keys, pa.UnionArray):
        return [objects.map_variants(as_fields, keys)]
    return [_each_distinct(keys, lambda key: encode(key, Use.VALUE))]  # each was checked as it was collected


def _each_distinct(pickles: Column, convert: Callable[[Any], bytes]) -> Column:
    coded = pickles.dictionary_encode()
    return arrays.from_bytes([convert(key) for key in objects.iterate(coded.dictionary)]).take(coded.indices)


def _numbers(numbers: Vector) -> Column:
    """Apply `_number` to a whole vector."""
    rows = np.zeros(len(numbers), _NUMBER_ROW)
    with np.errstate(invalid="ignore"):
        floors = numbers.astype(np.float64) + 0.0
    if numbers.dtype == np.int64 and np.abs(floors).max(initial=0) >= 2**53:
        floors = np.minimum(floors, np.nextafter(2.0**63, 0))
        floors = np.where(floors.astype(np.int64) > numbers, np.nextafter(floors, -sys.float_info.max), floors)
        rows["excess"] = 2 * (numbers - floors.astype(np.int64))
    bits = floors.view(np.int64)
    ordered = (bits ^ ((bits >> 63) | -_SIGN)).view(np.uint64)
    ordered[np.isnan(floors)] = 2**64 - 1
    rows["tag"], rows["floor"] = ord(_NUMBER), ordered
    return arrays.from_matrix(rows)
