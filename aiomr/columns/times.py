"""Converts the dates, times and durations of every library to whole numbers of nanoseconds, and back.

Python's own classes stop at microseconds. pandas has finer ones, but it may not be installed, and it has no time of
day. The three subclasses here hold the nanoseconds where pandas cannot.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from typing import Any, Self

import numpy as np

SECOND = 10**9
DAY = 86400 * SECOND
EPOCH = datetime(1970, 1, 1)
TYPES = (date, time, timedelta, np.datetime64, np.timedelta64)
NANOSECONDS_IN: dict[str, Any] = {"W": 7 * DAY, "D": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}
NANOSECONDS_IN |= {"ms": 10**6, "us": 1000, "ns": 1}
NANOSECONDS_IN |= {unit: Fraction(1, 1000**power) for power, unit in enumerate(("ps", "fs", "as"), 1)}
MONTHS_IN = {"Y": 12, "M": 1}

_MICROSECOND = timedelta(microseconds=1)
_DAYS_IN_400_YEARS = 146097  # after which the calendar repeats


class Scale(enum.Enum):
    """What a time is counted from, and so which other times it can be compared with."""

    DATE = "date"
    NAIVE = "datetime"
    AWARE = "datetime with a time zone"
    CLOCK = "time"
    AWARE_CLOCK = "time with a time zone"
    DURATION = "timedelta"
    MONTHS = "timedelta64 of months or years"


def measure(value: Any) -> tuple[Scale, int]:
    """Return a time's scale, and its exact position on it in nanoseconds (or months).

    Raises ValueError for a missing time, or one that is finer than a nanosecond.
    """
    if isinstance(value, np.generic):
        return _measure_numpy(value)
    if hasattr(value, "asm8"):  # pandas' classes, whose inherited fields do not cover their whole range
        scale, count = _measure_numpy(value.asm8)
        return Scale.AWARE if getattr(value, "tzinfo", None) else scale, count
    extra = value.nanosecond if isinstance(value, _Nanoseconds) else 0
    if isinstance(value, timedelta):
        return Scale.DURATION, timedelta.__floordiv__(value, _MICROSECOND) * 1000 + extra
    days = value.toordinal() - EPOCH.toordinal() if isinstance(value, date) else 0
    if not isinstance(value, datetime | time):
        return Scale.DATE, days * DAY
    seconds = (value.hour * 60 + value.minute) * 60 + value.second
    count = days * DAY + seconds * SECOND + value.microsecond * 1000 + extra
    if (offset := value.utcoffset()) is None:
        return Scale.CLOCK if isinstance(value, time) else Scale.NAIVE, count
    return Scale.AWARE_CLOCK if isinstance(value, time) else Scale.AWARE, count - offset // _MICROSECOND * 1000


def _measure_numpy(value: Any) -> tuple[Scale, int]:
    """Measure a NumPy time with Python's ints, because NumPy's own conversions between units can overflow."""
    unit, step = np.datetime_data(value.dtype)
    if np.isnat(value) or unit == "generic":
        raise ValueError("it is NaT, a missing time" if np.isnat(value) else "it has no unit")
    count, is_duration = int(value.view(np.int64)) * step, value.dtype.kind == "m"
    if unit in MONTHS_IN:
        if is_duration:
            return Scale.MONTHS, count * MONTHS_IN[unit]
        cycles, months = divmod(count * MONTHS_IN[unit], 400 * 12)
        days = (datetime(1970 + months // 12, months % 12 + 1, 1) - EPOCH).days
        return Scale.DATE, (cycles * _DAYS_IN_400_YEARS + days) * DAY
    count *= NANOSECONDS_IN[unit]
    if count % 1:
        raise ValueError("it is finer than a nanosecond")
    return Scale.DURATION if is_duration else Scale.DATE if unit in ("W", "D") else Scale.NAIVE, int(count)


def build(scale: Scale, count: int, zone: Any = UTC) -> Any:
    """Reverse `measure`, using Python's classes. Raises OverflowError or ValueError if they cannot hold the time."""
    microseconds, extra = divmod(count, 1000)
    since = timedelta(microseconds=microseconds)
    match scale:
        case Scale.DATE:
            return EPOCH.date() + since
        case Scale.NAIVE:
            return _with_nanosecond(EPOCH + since, extra)
        case Scale.AWARE:
            return _with_nanosecond((EPOCH.replace(tzinfo=UTC) + since).astimezone(zone), extra)
        case Scale.CLOCK if 0 <= count < DAY:
            return _with_nanosecond((EPOCH + since).time(), extra)
        case Scale.DURATION:
            return _with_nanosecond(since, extra)
    raise ValueError(f"Python has no such {scale.value}")


def fine_duration(count: int) -> NanoTimedelta:
    """Make a NanoTimedelta even of whole microseconds, so that dividing it later keeps nanoseconds."""
    made = NanoTimedelta(microseconds=count // 1000)
    made.nanosecond = count % 1000
    return made


def _with_nanosecond(value: Any, nanosecond: int) -> Any:
    """Copy a datetime, time or timedelta, with `nanosecond` as its part below a microsecond."""
    made: Any
    if isinstance(value, timedelta):
        made = (NanoTimedelta if nanosecond else timedelta)(value.days, value.seconds, value.microseconds)
    else:
        clock = value.hour, value.minute, value.second, value.microsecond, value.tzinfo
        if isinstance(value, time):
            made = (NanoTime if nanosecond else time)(*clock, fold=value.fold)
        else:
            made = (NanoDatetime if nanosecond else datetime)(*date.timetuple(value)[:3], *clock, fold=value.fold)
    if nanosecond:
        made.nanosecond = nanosecond
    return made


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _Compared) and not (isinstance(other, TYPES) and other == other):
            return NotImplemented
        (scale, count), (other_scale, other_count) = _place(self), _place(other)
        if scale is other_scale:
            return compare(count, other_count)
        if compare in (operator.eq, operator.ne):
            return compare is operator.ne
        raise TypeError(f"a {scale.value} cannot be compared with a {other_scale.value}")

    return method


def _place(value: Any) -> tuple[Scale, int]:
    scale, count = measure(value.value if isinstance(value, Measured) else value)
    return Scale.NAIVE if scale is Scale.DATE else scale, count  # as in NumPy, a date is its midnight


class _Compared:
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class Measured(_Compared):
    """Wraps a time so that it is compared by `measure`, whatever its unit or zone."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Nanoseconds(_Compared):
    nanosecond = 0  # from 0 to 999, beyond the microseconds

    def _coarse(self) -> Any:
        return _with_nanosecond(self, 0)

    def __hash__(self) -> int:
        return hash(measure(self)[1] if self.nanosecond else self._coarse())  # as pandas hashes an equal value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_nanosecond, (self._coarse(), self.nanosecond)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class _OnTheClock(_Nanoseconds):
    def replace(self, *fields: Any, **named: Any) -> Any:
        """Replace fields as the base class does.

        Setting `microsecond` also clears the nanoseconds, unless `nanosecond` is given.
        """
        nanosecond = named.pop("nanosecond", 0 if "microsecond" in named else self.nanosecond)
        return _with_nanosecond(self._coarse().replace(*fields, **named), nanosecond)

    def _text(self, timespec: str, *separator: str) -> str:
        if timespec not in ("auto", "nanoseconds"):
            return str(self._coarse().isoformat(*separator, timespec))
        text: str = self._coarse().isoformat(*separator, "microseconds")
        end = len(self._coarse().replace(tzinfo=None).isoformat(*separator, "microseconds"))
        return f"{text[:end]}{self.nanosecond:03}{text[end:]}"


class _Added(_Nanoseconds):
    def __add__(self, other: Any) -> Any:
        is_addable = isinstance(other, timedelta) or (isinstance(self, timedelta) and isinstance(other, datetime))
        return _combined(operator.add, self, other) if is_addable else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return _combined(operator.sub, self, other) if isinstance(other, datetime | timedelta) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return _combined(operator.sub, other, self) if isinstance(other, datetime | timedelta) else NotImplemented


def _combined(operation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    carry, nanosecond = divmod(operation(measure(a)[1] % 1000, measure(b)[1] % 1000), 1000)
    coarse = operation(_with_nanosecond(a, 0), _with_nanosecond(b, 0))
    found = _with_nanosecond(coarse + carry * _MICROSECOND, nanosecond)
    return fine_duration(measure(found)[1]) if isinstance(found, timedelta) else found


class NanoTime(_OnTheClock, time):
    """A `time` that also has a `nanosecond`, from 0 to 999."""

    def isoformat(self, timespec: str = "auto") -> str:
        return self._text(timespec)


class NanoDatetime(_OnTheClock, _Added, datetime):
    """A `datetime` that also has a `nanosecond`, from 0 to 999."""

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        return self._text(timespec, sep)

    def astimezone(self, tz: Any = None) -> Self:
        return _with_nanosecond(self._coarse().astimezone(tz), self.nanosecond)  # type: ignore[no-any-return]

    def time(self) -> Any:
        return _with_nanosecond(super().time(), self.nanosecond)

    def timetz(self) -> Any:
        return _with_nanosecond(super().timetz(), self.nanosecond)


class NanoTimedelta(_Added, timedelta):
    """A `timedelta` that also has a `nanosecond`, from 0 to 999."""

    def total_seconds(self) -> float:
        return measure(self)[1] / SECOND

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fine_duration, (measure(self)[1],)

    def __str__(self) -> str:
        if not self.nanosecond:
            return str(self._coarse())
        return f"{self._coarse()}{'' if self.microseconds else '.000000'}{self.nanosecond:03}"

    def __bool__(self) -> bool:
        return measure(self)[1] != 0

    def __mul__(self, factor: float) -> Any:
        return fine_duration(round(measure(self)[1] * Fraction(factor)))

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return max(self, -self)

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, timedelta):
            return measure(self)[1] / measure(other)[1]
        return fine_duration(round(measure(self)[1] / Fraction(other)))

    def __rtruediv__(self, other: timedelta) -> float:
        return measure(other)[1] / measure(self)[1]

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, timedelta):
            return measure(self)[1] // measure(other)[1]
        return fine_duration(measure(self)[1] // operator.index(other))

    def __rfloordiv__(self, other: timedelta) -> int:
        return measure(other)[1] // measure(self)[1]

    def __mod__(self, other: timedelta) -> Any:
        return fine_duration(measure(self)[1] % measure(other)[1])

    def __rmod__(self, other: timedelta) -> Any:
        return fine_duration(measure(other)[1] % measure(self)[1])

    def __divmod__(self, other: timedelta) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: timedelta) -> Any:
        return other // self, other % self
