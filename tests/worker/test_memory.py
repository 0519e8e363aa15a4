"""A worker stays within `worker_memory` plus 150 MB, though each of these jobs moves far more than that."""

import numpy as np
import psutil
import pyarrow as pa
import pytest
from support.helpers import pairs

import aiomr
from aiomr import Job, items

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="the peak is read from /proc")


def large(number, size=200_000):
    return f"{number * 7919 % 200_000:06}".ljust(size, "x")


def one_key(_):
    for number in range(200_000):
        yield "hot", large(number, 1000)


def large_keys(_):
    for number in range(1000):
        yield large(number), 1


def large_after_small(_):
    yield 0, None
    for number in range(1000):
        yield 0, (number, large(number))


def optional_field(_):
    for number in range(100_000):
        yield 0, {"id": number, "note": large(number, 2000) if number % 2 else None}


async def large_later(number):
    yield 0, large(number)


def count(key, values):
    yield 0, sum(1 for _ in values)


def count_in_order(key, values):
    yield 0, sum(value.startswith(f"{number:06}") for number, value in enumerate(values))


def widen(line):
    text = line.ljust(1000, "x")
    yield line, (text + "a", text + "b", text + "c", text + "d", text + "e")


def wide_after_narrow(_):
    for number in range(21_000):
        text = "" if number < 10_000 else "\N{GRINNING FACE}".ljust(600, "x")
        yield 0, tuple(text + letter for letter in "abcdefghijklmnop")


def swelling(key, values):
    for _ in values:
        yield key, large(key, 50_000)


SWELLING = """awk 'BEGIN { s = "x"; while (length(s) < 50000) s = s s } { print $1 "\\t" s }'"""


def twice_each(_):
    return [(number // 2, "") for number in range(4000)]


def large_batch(_):
    return np.arange(2_000_000), 1


def once(job, **options):
    return job, items([0]), options


def returning(make_values):
    """A batch mapper whose 4000 values take little room until each is a copy of its own."""
    return (*once(Job(aiomr.batched(lambda _: (np.zeros(4000, int), make_values(large(0, 60_000)))), count)), 4000)


def coded(text):
    return pa.DictionaryArray.from_arrays(np.arange(4000) // 2000, ["", text * 2])


CASES = {
    "a batch's constant": returning(lambda text: (1, text)),
    "a batch's list of one object": returning(lambda text: [text] * 4000),
    "a batch's dictionary": returning(coded),
    "a batch's dictionary in lists": returning(lambda text: pa.ListArray.from_arrays(np.arange(4001), coded(text))),
    "a batch's runs": returning(lambda text: pa.RunEndEncodedArray.from_arrays([4000], [text])),
    "a batch's broadcast": returning(lambda text: np.broadcast_to(np.array(text.encode()), 4000)),
    "a very long batch": (*once(Job(aiomr.batched(lambda _: ("k", np.ones(30_000_000, np.int8))), aiomr.Sum())), 3e7),
    "one key, sorted": (*once(Job(one_key, count_in_order, sort_values=True)), 200_000),
    "large keys": (*once(Job(large_keys, count)), 1000),
    "large values after a small one": (*once(Job(large_after_small, count)), 1001),
    "an optional field": (*once(Job(optional_field, count, sort_values=lambda row: -row["id"])), 100_000),
    "a record that may be skipped": (*once(Job(large_after_small, count), skip_bad_records=1), 1001),
    "async": (Job(large_later, count), items(range(1000)), {}, 1000),
    "a long key, repeated": (
        *once(
            Job(lambda _: (("k" * 20_000, n) for n in range(10_000)), aiomr.identity) | Job(lambda _: [(0, 1)], count)
        ),
        10_000,
    ),
    "short lines with wide pairs": (
        Job(widen, aiomr.Count()),
        items([str(n) for n in range(60_000)]),
        {"split_size": 60_000},
        60_000,
    ),
    "wide rows after narrow ones": (*once(Job(wide_after_narrow, aiomr.Count())), 21_000),
    "long sort keys": (*once(Job(twice_each, count, sort_key=lambda key: large(key, 60_000))), 4000),
    "long ranks of values": (*once(Job(twice_each, count, sort_values=lambda _: large(0, 30_000))), 4000),
    "a combiner that swells": (*once(Job(twice_each, count, combiner=swelling)), 4000),
    "a large batch": (
        *once(
            Job(aiomr.batched(large_batch), aiomr.Sum())
            | Job(aiomr.batched(lambda batch: ([0], [len(batch)])), aiomr.Sum())
        ),
        2_000_000,
    ),
    "a program that swells": (
        *once(Job(twice_each, count, combiner=aiomr.Command(SWELLING))),
        4000,
    ),
    "large ints": (*once(Job(lambda _: ((0, n << 800_000) for n in range(1, 1001)), aiomr.Count())), 1000),
    "distinct values of one key": (
        *once(
            Job(
                lambda _: ((0, f"{n:01000}") for n in range(120_000)),
                aiomr.Aggregates(n=aiomr.CountDistinct(), m=aiomr.Max()),
            )
            | aiomr.Map(lambda pair: (0, pair[1]["n"]))
        ),
        120_000,
    ),
    "a join": (
        Job({"left": large_after_small, "right": pairs}, aiomr.Join()) | Job(lambda _: [(0, 1)], count),
        {"left": items([0]), "right": items([(0, 0)])},
        {},
        1001,
    ),
}


def peak(_):
    with open("/proc/self/status") as status:
        yield 0, next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("case", CASES)
def test_peak(case):
    job, source, options, expected = CASES[case]
    with aiomr.Pool(workers=1, worker_memory="32MiB") as pool:
        assert sum(value for _, value in pool.run_sync(job, source, speculation=False, **options)) == expected
        assert pool.run_sync(Job(peak), items([0])).to_dict()[0] < 32 * 2**20 + 150e6
