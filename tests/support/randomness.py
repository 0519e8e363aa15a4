"""Seeded keys and values of every awkward kind."""

import enum
import math
import uuid
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd

from aiomr.columns import times

Point = namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass(frozen=True, order=True)
class Version:
    major: int
    label: str


@dataclass
class Reading:
    value: float
    tags: object


def text(rng):
    stem = rng.choice(["", "", "https://example.org/a/long/common/prefix/", "x" * 300])
    return stem + "".join(rng.choices("ab\0\1é￿𝄞 ", k=rng.randrange(4)))


def integer(rng):
    return rng.choice([0, 0, 0, 2**53, -(2**53), 2**62, -(2**63) + 9, 2**63 - 9]) + rng.randrange(-8, 9)


def number(rng):
    whole = rng.choice([integer(rng), 2**64, -(2**64), 2**70, 10**400, -(10**400)]) + rng.randrange(-1, 2)
    fraction = rng.randrange(-20, 20) / 10
    inexact = float(whole) if abs(whole) < 1e300 else math.inf if whole > 0 else -math.inf
    exact = Decimal(f"{whole}.{rng.choice([0, 5])}")
    return rng.choice([whole, inexact, exact, fraction, Decimal(str(fraction)), -0.0, True, Level.LOW])


def day(rng):
    return date(1969, 12, 25) + timedelta(days=rng.randrange(12))


def moment(rng):
    return datetime(1969, 12, 31, 23, 59, 59) + timedelta(microseconds=250_000 * rng.randrange(12))


def aware(rng):
    return moment(rng).replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=rng.randrange(-2, 3))))


def instant(rng):
    """Nanoseconds apart, in the class of any library that can hold it."""
    count = rng.choice([-1000, 0, 1_700_000_000_123_456_000]) + rng.choice([0, 0, 1, 2, 999, 1000])
    return rng.choice(
        [pd.Timestamp(count), times.build(times.Scale.NAIVE, count)] if count % 1000 == 0 else [pd.Timestamp(count)]
    )


def duration(rng):
    count = rng.choice([-1000, 0, 10**15]) + rng.choice([0, 0, 1, 999, 1000])
    return pd.Timedelta(count) if count % 1000 or rng.random() < 0.5 else timedelta(microseconds=count // 1000)


def wide_decimal(rng):
    """With more digits than the default context keeps."""
    return Decimal(f"{rng.randrange(-(10**35), 10**35)}e-{rng.choice([0, 18, 30])}")


# Within each of these, Python can compare any two keys.
COMPARABLE = [
    text,
    lambda rng: text(rng) + rng.choice(["", "\udc80"]),
    lambda rng: f"k{rng.randrange(3000)}",
    lambda rng: text(rng).encode(),
    integer,
    number,
    lambda rng: rng.randrange(-40, 40) / 4,
    day,
    moment,
    aware,
    instant,
    duration,
    lambda rng: instant(rng) if rng.random() < 0.5 else moment(rng),
    lambda rng: uuid.UUID(int=rng.randrange(20) << 100),
    lambda rng: (text(rng), integer(rng)),
    lambda rng: rng.choice([Point._make, tuple])((day(rng), (number(rng), text(rng)))),
    lambda rng: tuple(text(rng) for _ in range(rng.randrange(3))),
    lambda rng: Version(rng.randrange(3), text(rng)),
    lambda rng: rng.choice([np.int32, np.float64, int])(rng.randrange(9)),
]


def any_key(rng):
    odd = [None, rng.choice(list(Colour)), frozenset(rng.sample([1, 2.0, 3, 4], 2)), (1, None), (1, "a")]
    return rng.choice([*odd, *(make(rng) for make in rng.sample(COMPARABLE[:-1], 5))])


VALUES = [
    lambda rng: 1,
    lambda rng: rng.choice([1, 1, 1, 1, 1, True, 1.0]),
    lambda rng: rng.choice([None, rng.random(), integer(rng), text(rng)]),
    integer,
    text,
    lambda rng: (rng.random(), 1),
    lambda rng: (number(rng), [text(rng)]),
    lambda rng: {"a": rng.random(), "b": rng.choice([text(rng), None])},
    lambda rng: {text(rng): {1, 2}, (1, 2): bytearray(b"x")},
    lambda rng: Point(integer(rng), text(rng)),
    lambda rng: Reading(rng.random(), rng.choice([None, ["a"]])),
    lambda rng: np.arange(rng.choice([3, 3, 3, 4]), dtype=rng.choice(["f4", "f4", "i8"])) + rng.randrange(9),
    lambda rng: np.float32(rng.random()),
    lambda rng: rng.choice([instant(rng), duration(rng), wide_decimal(rng), pd.NaT, pd.NA, pd.Period("2020-01")]),
    lambda rng: np.datetime64(rng.randrange(-(2**40), 2**40), rng.choice(["D", "s", "ns"])),
    any_key,
]
