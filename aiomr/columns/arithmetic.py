"""Arithmetic for the aggregators, whose results must not depend on which values happen to be combined first.

With the ordinary operators, NumPy's ints wrap round, a sum of its small floats stops growing, Decimals are rounded to
28 digits, and a missing time compares as neither larger nor smaller than any other.
"""

from __future__ import annotations

import dataclasses
import decimal
import sys
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.columns import foreign, times
from aiomr.errors import UsageError, brief

UNORDERED = object()  # the rank of a value that has no place in any order

_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
_NUMBERS = frozenset({int, float})
_DECIMAL_OR_INT = frozenset({Decimal, int})
_OWN_RANK = frozenset({str, int, bytes, bool, date, timedelta, type(None)})


def _like(template: tuple[Any, ...], fields: Iterable[Any]) -> Any:
    return getattr(type(template), "_make", tuple)(fields)


def _each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply `function` to the elements of arrays, giving an array of objects."""
    return np.frompyfunc(function, len(arguments), 1)(*arguments)


def summable(value: Any) -> Any:
    """Convert a value to the widest type of its kind, so that sums do not overflow. Bools become ints."""
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, pa.Scalar):
        return summable(foreign.from_arrow_scalar(value))
    if value is None:
        raise UsageError(
            "None is not a number. Have the mapper leave out such pairs, or give a number in its place. "
            "Skipping bad records does not cover this, because the mapper has already accepted the record"
        )
    if isinstance(value, str | bytes):
        raise UsageError(f"{brief(value)} is not a number. Convert values in the mapper, with int() or float()")
    if isinstance(value, tuple):
        return _like(value, map(summable, value))
    if isinstance(value, np.ndarray) and value is not np.ma.masked:
        return _widened(value) if value.ndim else summable(value[()])
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return summable(value.item()) if value.dtype.char not in "gG" else value
    if foreign.is_a(value, "polars", "Series") and (value.dtype.is_integer() or value.dtype.is_float()):
        return value.cast(float) if value.dtype.is_float() else value.cast(sys.modules["polars"].Int128)
    return int(value) if isinstance(value, bool) else value


def _widened(array: Any) -> Any:
    kind = array.dtype.kind
    if kind in "biu":
        return array.astype(np.int64 if int(np.asarray(array).max(initial=0)) < 2**63 else object, copy=False)
    if kind in "fc":
        return array.astype(np.promote_types(array.dtype, np.float64), copy=False)
    if kind not in "mO":
        raise UsageError(f"an array of {array.dtype} cannot be summed. Convert it to numbers in the mapper")
    return _each(summable, array) if kind == "O" else array


def total(values: Iterable[Any]) -> Any:
    """Add up one or more values that have been through `summable`."""
    values = iter(values)
    found = next(values)
    for value in values:
        found = found + value if type(value) in _NUMBERS and type(found) in _NUMBERS else _add(found, value)
    return found


def _add(a: Any, b: Any) -> Any:
    if type(a) in _NUMBERS and type(b) in _NUMBERS:
        return a + b
    if isinstance(a, tuple) or isinstance(b, tuple):
        if not isinstance(a, tuple) or not isinstance(b, tuple) or len(a) != len(b):
            raise TypeError(f"Sum() adds tuples field by field, so they must be alike: {brief(a)} and {brief(b)}")
        return _like(a, map(_add, a, b))
    if type(a) in _DECIMAL_OR_INT and type(b) in _DECIMAL_OR_INT:
        return _EXACT.add(a, b)
    if isinstance(a, np.ndarray | np.timedelta64) or isinstance(b, np.ndarray | np.timedelta64):
        return _add_numpy(a, b)
    if foreign.is_a(a, "pandas", "Series", "DataFrame") or foreign.is_a(b, "pandas", "Series", "DataFrame"):
        with decimal.localcontext(_EXACT):
            return (_as_objects(a) + _as_objects(b)).infer_objects()
    if isinstance(a, Decimal) or isinstance(b, Decimal):  # a subclass, which may have its own way to add
        with decimal.localcontext(_EXACT):
            return a + b
    return a + b


def _as_objects(value: Any) -> Any:
    return value.astype(object) if hasattr(value, "astype") else value


def _add_numpy(a: Any, b: Any) -> Any:
    if foreign.is_missing(a) or foreign.is_missing(b):
        return a if foreign.is_missing(a) else b
    kinds = {np.asarray(a).dtype.kind, np.asarray(b).dtype.kind}
    if "m" in kinds:
        return _add_durations(a, b)
    if kinds & {"O", "u"}:  # NumPy makes a Python int beyond 63 bits unsigned, or an object
        return _each(_add, a, b)
    found = a + b
    has_wrapped = kinds == {"i"} and np.any((a ^ found) & (b ^ found) < 0)
    return _each(_add, a, b) if has_wrapped else found


def _add_durations(a: Any, b: Any) -> Any:
    """Add two durations in the finer of their units, as NumPy does, but refuse an overflow."""
    if isinstance(a, int) and not a:
        return b
    if isinstance(b, int) and not b:
        return a
    a, b = map(_numpy_duration, (a, b))
    try:
        found = a + b
    except OverflowError:  # a newer NumPy refuses what an older one wraps round
        raise _too_large(a, b) from None
    unit = _unit_length(found)
    exact = sum(np.asarray(each).astype(np.int64).astype(object) * (_unit_length(each) // unit) for each in (a, b))
    is_right = np.asarray(exact == np.asarray(found).astype(np.int64)) & ~np.isnat(found)
    if not np.all(is_right | np.isnat(a) | np.isnat(b)):
        raise _too_large(a, b)
    return found


def _too_large(a: Any, b: Any) -> UsageError:
    kind = np.result_type(a, b)
    return UsageError(f"the sum of {brief(a)} and {brief(b)} is too large for {kind}. Use a coarser unit")


def _numpy_duration(value: Any) -> Any:
    if isinstance(value, timedelta):
        count = times.measure(value)[1]
        return np.timedelta64(count, "ns") if count % 1000 else np.timedelta64(count // 1000, "us")
    if np.asarray(value).dtype.kind != "m":
        raise UsageError(f"{brief(value)} cannot be added to a timedelta64, because it is not a duration")
    return value


def _unit_length(durations: Any) -> Any:
    unit, step = np.datetime_data(durations.dtype)
    return step * (times.NANOSECONDS_IN | times.MONTHS_IN).get(unit, 1)


def divide(value: Any, count: int) -> Any:
    """Return `value / count`. A Decimal or a duration gets the further digits that the quotient needs."""
    if type(value) in _NUMBERS:
        return value / count
    if isinstance(value, tuple):
        return _like(value, (divide(field, count) for field in value))
    if foreign.is_missing(value):
        return value
    if isinstance(value, Decimal):
        return _divide_decimal(value, count)
    if isinstance(value, np.ndarray | np.timedelta64) and value.dtype.kind == "m":
        return _divide_durations(value, count)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _each(divide, value, count)
    if foreign.is_a(value, "pandas", "Timedelta"):
        return type(value)(_divide_durations(value.asm8, count))
    return value / count


def _divide_decimal(value: Decimal, count: int) -> Decimal:
    digits, context = len(value.as_tuple().digits), _EXACT.copy()
    context.prec = digits + count.bit_length()  # enough for any quotient that ends
    context.clear_flags()
    quotient = context.divide(value, count)
    if not context.flags[decimal.Inexact]:
        return quotient
    context.prec = max(digits, decimal.getcontext().prec)
    return context.divide(value, count)


def _divide_durations(durations: Any, count: int) -> Any:
    """Divide in the coarsest unit that is exact. Failing that, round in the finest that fits, down to nanoseconds."""
    own = np.datetime_data(durations.dtype)[0]
    is_present, length = ~np.isnat(np.asarray(durations)), _unit_length(durations)
    exact = [Fraction(each * length, count) for each in np.asarray(durations)[is_present].astype(np.int64).tolist()]
    lengths = times.MONTHS_IN if own in times.MONTHS_IN else times.NANOSECONDS_IN
    found = durations // count
    for unit, size in lengths.items():
        if min(length, 1) <= size <= length:
            counts = [round(each / size) for each in exact]
            if max(map(abs, counts), default=0) >= 2**63:
                break
            found = np.asanyarray(durations).astype(f"m8[{unit}]")
            np.asarray(found).view(np.int64)[is_present] = counts
            if not any(each % size for each in exact):
                return found[()]
    if own in times.MONTHS_IN:
        raise UsageError(f"{brief(durations)} divided by {count} is no whole number of months. Use a unit of days")
    return found[()]


def rank(value: Any) -> Any:
    """Return what to compare in place of a value, or UNORDERED if the value is or contains NaN or a missing value."""
    kind = type(value)
    if kind in _OWN_RANK:
        return value
    if kind is float:
        return value if value == value else UNORDERED
    if isinstance(value, tuple | list):
        ranks = []
        for field in value:
            if type(field) not in _OWN_RANK and (field := rank(field)) is UNORDERED:
                return UNORDERED
            ranks.append(field)
        return tuple(ranks) if kind.__lt__ is tuple.__lt__ else ranks if kind.__lt__ is list.__lt__ else value
    if kind is datetime and value.tzinfo is None:
        return value
    if foreign.is_missing(value):
        return UNORDERED
    # Python compares two times of one zone by the wall clock, which goes back in autumn. Compare instants instead.
    if kind is datetime:
        return times.Measured(value)
    if isinstance(value, np.datetime64 | np.timedelta64):  # NumPy's comparisons across units can overflow
        return value if np.datetime_data(value.dtype)[0] in ("generic", "ps", "fs", "as") else times.Measured(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size == 1):
        plain = foreign.from_numpy(value)  # NumPy would round the other operand to this one's type
        return UNORDERED if plain is None else plain if plain is value else rank(plain)
    if isinstance(value, float | Decimal):
        return UNORDERED if (value.is_nan() if isinstance(value, Decimal) else value != value) else value
    if isinstance(value, pa.Scalar):
        return rank(foreign.from_arrow_scalar(value)) if value.is_valid else UNORDERED
    if isinstance(value, set | frozenset):
        return _Incomparable(value)
    if dataclasses.is_dataclass(value) and kind.__dataclass_params__.order:
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
        return UNORDERED if rank(fields) is UNORDERED else value
    return value


@dataclasses.dataclass
class _Incomparable:
    """The rank of a set, which raises an error if it is compared with a set that is no subset or superset.

    The error waits for a comparison, because earlier fields of a tuple may settle the order without one.
    """

    members: Any

    def __lt__(self, other: Any) -> bool:
        mine, theirs = self.members, other.members if isinstance(other, _Incomparable) else other
        if not (mine <= theirs or mine >= theirs):
            raise UsageError(
                f"neither of the sets {brief(mine)} and {brief(theirs)} is the larger. Emit sorted(a_set) instead"
            )
        return bool(mine < theirs)

    def __gt__(self, other: Any) -> bool:
        return not self < other and self != other
