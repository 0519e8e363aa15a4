"""Random jobs, keys, values and settings, against a plain reference. A seed replays a failure."""

import operator
import random
import statistics
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from support import randomness
from support.helpers import listed, pairs

import aiomr
from aiomr.columns import arrays, keys, times
from aiomr.columns.collect import to_column
from aiomr.shuffle import order


def reference(data, reduce, sort_values=None):
    groups = {}
    for key, value in data:
        groups.setdefault(key, []).append(value)
    if sort_values:
        groups = {key: sorted(values, key=sort_values) for key, values in groups.items()}
    return [pair for key, values in groups.items() for pair in reduce(key, iter(values))]


def one(function):
    return lambda key, values: [(key, function(list(values)))]


def add(key, values):
    yield key, sum(values)


def evens(key, values):
    return ((key, value) for value in values if value % 2 == 0)


def exactly(found):
    """Reprs tell 1 from 1.0, and a tuple from a list. Pairs of one key stay in their order."""
    return [repr(pair) for pair in sorted(found, key=lambda pair: keys.encode(pair[0]))]


def quarters(rng):
    return rng.choice([rng.randrange(-99, 99) / 4, float(rng.randrange(99))])  # their sums are exact


def random_job(rng):
    """The job's keywords, the same thing as a plain reducer, and a maker of values."""
    numbers = rng.choice([randomness.integer, quarters, lambda rng: rng.randrange(9)])
    anything = rng.choice(randomness.VALUES)
    return rng.choice(
        [
            ({"reducer": listed}, listed, anything),
            ({"reducer": listed}, listed, anything),
            ({"reducer": aiomr.identity}, aiomr.identity, anything),
            ({"reducer": lambda key, values: [(key, next(values))]}, one(lambda values: values[0]), anything),
            ({"reducer": aiomr.Count()}, one(len), anything),
            ({"reducer": aiomr.Sum()}, one(sum), numbers),
            ({"reducer": aiomr.Min()}, one(min), rng.choice([numbers, randomness.text])),
            ({"reducer": aiomr.Max()}, one(max), rng.choice([numbers, randomness.day])),
            ({"reducer": aiomr.Mean()}, one(lambda values: sum(values) / len(values)), numbers),
            ({"reducer": aiomr.Median()}, one(statistics.median), numbers),
            ({"reducer": aiomr.Top(3)}, one(lambda values: sorted(values, reverse=True)[:3]), numbers),
            ({"reducer": aiomr.Associative(operator.add)}, one(sum), numbers),
            ({"reducer": add, "combiner": add}, add, numbers),
            ({"reducer": add, "combiner": aiomr.Sum()}, add, numbers),
            ({"reducer": listed, "sort_values": True}, listed, rng.choice(randomness.COMPARABLE[:-1])),
            ({"reducer": listed, "sort_values": lambda value: aiomr.desc(value % 5)}, listed, randomness.integer),
            (
                {
                    "reducer": lambda k, vs: [(k, s)] if (s := sum(v for _, v in evens(k, vs))) else [],
                    "combiner": evens,
                },
                lambda k, vs: [(k, s)] if (s := sum(v for _, v in evens(k, vs))) else [],
                lambda rng: rng.randrange(9),
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(200))
def test_any_job_under_any_settings_matches_the_reference(seed, pool, small_pool):
    rng = random.Random(seed)
    job, reduce, make_value = random_job(rng)
    make_key = rng.choice([*randomness.COMPARABLE, randomness.any_key, randomness.any_key])
    hot = make_key(rng)
    share = rng.choice([0, 0, 0.8])
    data = [
        (hot if rng.random() < share else make_key(rng), make_value(rng))
        for _ in range(rng.choice([0, 1, 30, 700, 3000]))
    ]
    ordering = rng.choice(["hash", "own", "total", "reverse"])
    job |= {
        "hash": {},
        "own": {"partitioner": lambda key, count: len(keys.encode(key)) % count},
        "total": {"partitioner": aiomr.TotalOrder()},
        "reverse": {"sort_key": aiomr.desc},
    }[ordering]
    settings = {
        "partitions": rng.choice([1, 2, 3, 9]),
        "split_size": rng.choice([None, 170, 1000]),
        "combine": rng.random() < 0.8,
    }

    found = list(rng.choice([pool, small_pool]).run_sync(aiomr.Job(pairs, **job), aiomr.items(data), **settings))

    sort_values = job.get("sort_values")
    assert exactly(found) == exactly(reference(data, reduce, (lambda v: v) if sort_values is True else sort_values))
    if ordering in ("total", "reverse") and make_key is not randomness.any_key:
        found_keys = [key for key, _ in found]
        assert found_keys == sorted(found_keys, reverse=ordering == "reverse")


@pytest.mark.parametrize("make", [*randomness.COMPARABLE, randomness.any_key])
def test_canonical_bytes_agree_with_python_and_with_the_column_encoder(make):
    rng = random.Random(1)
    sample = [make(rng) for _ in range(250)]
    encoded = [keys.encode(key) for key in sample]

    assert keys.as_fields(to_column(sample, keys.Use.KEY)).to_pylist() == encoded
    for a, a_bytes in zip(sample, encoded):
        for b, b_bytes in zip(sample[:60], encoded):
            assert (a_bytes == b_bytes) == (a == b), (a, b)
            if make is not randomness.any_key:
                assert (a_bytes < b_bytes) == (a < b), (a, b)


def exact(value):
    """A number or a time as a Fraction, and an array as a list of them. None stands for what is missing."""
    if isinstance(value, np.ndarray) and value is not np.ma.masked:
        return [exact(each) for each in value.ravel()]
    if value is np.ma.masked or pd.isna(value):
        return None
    if isinstance(value, times.TYPES):
        return Fraction(times.measure(value)[1])
    return Fraction(value.item() if isinstance(value, np.generic) else value)


ADDENDS = [
    randomness.wide_decimal,
    lambda rng: rng.choice([randomness.wide_decimal, randomness.integer])(rng),
    randomness.duration,
    lambda rng: np.timedelta64(rng.randrange(-99, 99), rng.choice(["D", "h", "s", "ns"])),
    lambda rng: np.timedelta64(rng.randrange(99), rng.choice(["Y", "M"])),
    lambda rng: rng.choice([np.timedelta64(7, "ns"), timedelta(microseconds=3), pd.Timedelta(5)]),
    lambda rng: rng.choice([np.int8(127), np.uint64(2**64 - 1), np.int64(2**63 - 1), np.True_, np.array(2**62)]),
    lambda rng: np.float16(rng.randrange(2000)),
    lambda rng: rng.choice([np.array([randomness.integer(rng)]), np.array([2**64 - 1], "u8"), 0, 2**70]),
    lambda rng: np.array([rng.randrange(2000)], rng.choice(["f2", "f4", "i2"])),
    lambda rng: np.array([randomness.wide_decimal(rng)], object),
    lambda rng: np.array([rng.randrange(99)], rng.choice(["m8[D]", "m8[ns]"])),
]


@pytest.mark.parametrize("seed", range(3 * len(ADDENDS)))
def test_a_sum_is_exact_however_it_is_split(seed, pool):
    rng = random.Random(seed)
    values = [ADDENDS[seed % len(ADDENDS)](rng) for _ in range(60)]
    job = aiomr.Job(lambda value: [(0, value)], aiomr.Sum())

    found = pool.run_sync(job, aiomr.items(values), split_size=rng.choice([7, 25, 60]), partitions=1).to_dict()[0]

    assert np.ravel(exact(found)).tolist() == [sum(np.ravel(exact(value))[0] for value in values)]


CONTESTANTS = [
    lambda rng: randomness.instant(rng) if rng.random() < 0.95 else pd.NaT,
    lambda rng: np.datetime64(rng.randrange(99) if rng.random() < 0.95 else "NaT", "s"),
    lambda rng: rng.choice([np.datetime64(f"3000-01-0{rng.randrange(9) + 1}"), np.datetime64(rng.randrange(9), "ns")]),
    lambda rng: rng.randrange(99) if rng.random() < 0.95 else rng.choice([pd.NA, np.ma.masked, Decimal("NaN")]),
    lambda rng: rng.choice([np.float32(0.1), 0.1, 0.1000000001, np.int64(2**53 + 1), 2.0**53]),
]


@pytest.mark.parametrize("seed", range(4 * len(CONTESTANTS)))
def test_the_extremes_do_not_depend_on_the_splits(seed, pool):
    rng = random.Random(seed)
    values = [CONTESTANTS[seed % len(CONTESTANTS)](rng) for _ in range(30)]
    missing = [value for value in values if exact(value) is None]
    present = [value for value in values if all(value is not each for each in missing)]
    expected = [
        (aiomr.Min(), missing[0] if missing else min(present, key=exact)),
        (aiomr.Max(), missing[0] if missing else max(present, key=exact)),
        (aiomr.Top(3), (missing + sorted(present, key=exact, reverse=True))[:3]),
    ]

    for aggregator, best in expected:
        job = aiomr.Job(lambda value: [(0, value)], aggregator)
        found = pool.run_sync(job, aiomr.items(values), split_size=rng.choice([4, 11, 30]), partitions=1)
        assert repr(found.to_dict()[0]) == repr(best)


@pytest.mark.parametrize("seed", range(40))
def test_byte_sort_is_stable_and_marks_each_new_key(seed):
    rng = random.Random(seed)
    prefixes = [
        bytes(rng.choices(b"\0a\xff", k=rng.choice([0, 6, 7, 8, 14, 50, 400]))) for _ in range(rng.randint(1, 4))
    ]
    rows = [
        rng.choice(prefixes) + bytes(rng.choices(b"\0ab", k=rng.randrange(10)))
        for _ in range(rng.choice([1, 50, 97, 3000]))
    ]

    found, differs = order.sort_bytes(arrays.from_bytes([b"sliced off", *rows])[1:])

    assert found.tolist() == sorted(range(len(rows)), key=rows.__getitem__)
    ordered = sorted(rows)
    assert differs.tolist() == [True, *map(operator.ne, ordered[1:], ordered)]
