"""Random jobs, keys, values and settings, against a plain reference. A seed replays a failure."""

import operator
import random
import statistics

import pytest
import randomness
from helpers import listed, pairs

import aiomr
from aiomr.shuffle import arrays, keys, order
from aiomr.shuffle.collect import to_column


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


@pytest.mark.parametrize("seed", range(250))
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
