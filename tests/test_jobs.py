"""The parts of a Job, one at a time."""

import gc
import math
import operator
import statistics
import sys
import threading
from collections import Counter, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.helpers import ENV, WORDCOUNT, listed, pairs, parts_of, run_script, words

import aiomr
from aiomr import Job, items


def reduced(pool, data, reducer, **options):
    return pool.run_sync(Job(pairs, reducer), items(data), **options).to_dict()


@pytest.mark.parametrize(
    "mapper",
    [
        words,
        lambda line: [(word, 1) for word in line.split()],
        lambda line: [[word, 1] for word in line.split()] or None,
        lambda line: Counter(line.split()).items(),
        lambda line: (namedtuple("Pair", "word count")(word, 1) for word in line.split()),
    ],
)
def test_a_mapper_may_yield_or_return_its_pairs(pool, mapper):
    assert pool.run_sync(Job(mapper, aiomr.Sum()), items(["a b", "", "b c"])).to_dict() == {"a": 1, "b": 2, "c": 1}


class InMapperCombining:
    def __init__(self):
        self.counts = Counter()

    def setup(self):
        aiomr.increment("setups")

    def __call__(self, line):
        self.counts.update(line.split())

    def finish(self):
        yield from self.counts.items()


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_each_attempt_gets_a_fresh_object_with_setup_and_finish(backend):
    job = Job(InMapperCombining(), aiomr.Sum())
    result = aiomr.run_sync(job, items(["a b", "b", "b c"]), split_size=1, workers=1, backend=backend)
    assert result.to_dict() == {"a": 1, "b": 3, "c": 1}
    assert result.counters == {"setups": 3}


def test_an_inline_object_is_fresh_even_if_it_holds_a_lock():
    mapper = InMapperCombining()
    mapper.lock = threading.Lock()
    assert aiomr.run_sync(Job(mapper, aiomr.Sum()), items(list("aaaa")), split_size=1, backend="inline").to_dict() == {
        "a": 4
    }


def test_tasks_see_the_hosts_arguments(pool):
    assert pool.run_sync(Job(lambda _: [(0, sys.argv)]), items([0])).to_dict() == {0: sys.argv}


def test_inline_functions_are_the_hosts_own():
    seen = []
    aiomr.run_sync(Job(seen.append), items([1, 2, 3]), backend="inline")
    assert seen == [1, 2, 3]


def test_context_names_the_file_of_each_record(pool, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(f"{name}\n")

    def where(line):
        context = aiomr.context()
        yield line, (context.path, context.task, context.attempt)

    found = pool.run_sync(Job(where), tmp_path, split_size=100).to_dict()
    assert found == {name: (str(tmp_path / name), "map-0", 0) for name in "abc"}
    with pytest.raises(aiomr.UsageError, match="only inside"):
        aiomr.context()


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (lambda b: (b, 1), [("a", 1), ("bb", 1)]),
        (lambda b: (b.to_pylist(), pc.utf8_length(b)), [("a", 1), ("bb", 2)]),
        (lambda b: (np.array(b.to_pylist()), np.array([0.5, 1], "f4")), [("a", 0.5), ("bb", 1.0)]),
        (lambda b: ((b, 7), (np.arange(2), "x")), [(("a", 7), (0, "x")), (("bb", 7), (1, "x"))]),
        (lambda b: (b.dictionary_encode(), pa.array([None, 3])), [("a", None), ("bb", 3)]),
        (lambda b: (pa.chunked_array([b[:1], b[1:]]), pa.array([[1], []])), [("a", [1]), ("bb", [])]),
        (lambda b: (b.cast(pa.large_string()), np.array([2**64 - 1, 0], "u8")), [("a", 2**64 - 1), ("bb", 0)]),
        (lambda b: ("all", b), [("all", "a"), ("all", "bb")]),
        (lambda b: (b, 2**70), [("a", 2**70), ("bb", 2**70)]),
        (lambda b: (Counter(b.to_pylist()).keys(), map(len, b.to_pylist())), [("a", 1), ("bb", 2)]),
        (lambda b: (b, pd.Series([1, (2, 0.5)])), [("a", 1), ("bb", (2, 0.5))]),
        (lambda b: (pd.MultiIndex.from_arrays([b.to_pylist(), [1, 2]]), 0), [(("a", 1), 0), (("bb", 2), 0)]),
        (lambda b: None, []),
    ],
)
def test_what_a_batch_mapper_may_return(pool, returned, expected):
    result = pool.run_sync(Job(aiomr.batched(returned), aiomr.identity), items(["a", "bb"]), split_size=2, partitions=1)
    assert repr(list(result)) == repr(expected)


def test_a_batch_mapper_may_reuse_its_buffer(pool, tmp_path):
    class Reuser:
        def setup(self):
            self.buffer = np.zeros(1, np.int64)

        @aiomr.batched
        def __call__(self, batch):
            self.buffer[0] = int(batch[0].as_py())
            return batch, pa.array(self.buffer)

    for number in range(3):
        (tmp_path / str(number)).write_text(f"{number}\n")
    assert pool.run_sync(Job(Reuser(), aiomr.Sum()), tmp_path, split_size=99).to_dict() == {"0": 0, "1": 1, "2": 2}


@pytest.mark.parametrize(
    ("aggregator", "values", "expected"),
    [
        (aiomr.Sum(), [2**63 - 1] * 3, 3 * (2**63 - 1)),
        (aiomr.Sum(), [np.int8(100)] * 3, 300),
        (aiomr.Sum(), [True], 1),
        (aiomr.Sum(), [1, 0.5, True], 2.5),
        (aiomr.Sum(), [(1.5, 1), (2.5, 1)], (4.0, 2)),
        (aiomr.Sum(), [Decimal("0.1")] * 3, Decimal("0.3")),
        (aiomr.Sum(), [Counter("ab"), Counter("b")], Counter("bba")),
        (aiomr.Sum(), [np.array([True, False])] * 3, np.array([3, 0])),
        (aiomr.Sum(), [np.array([2**62])] * 3, np.array([3 * 2**62], object)),
        (aiomr.Mean(), [np.array([200], np.uint8)] * 2, np.array([200.0])),
        (aiomr.Max(), [(1.0, "a"), (math.nan, "b"), (2.0, "c")], (math.nan, "b")),
        (aiomr.Min(), [Decimal(1), Decimal("nan"), Decimal(0)], Decimal("nan")),
        (aiomr.Count(), [None, "x", []], 3),
        (aiomr.Mean(), [2**62, 2**62, 2**62 + 3], (3 * 2**62 + 3) / 3),
        (aiomr.Mean(), [timedelta(1), timedelta(2)], timedelta(1.5)),
        (aiomr.Median(), [3, 1, 2], 2),
        (aiomr.Median(), [3, 1, 2, 4], 2.5),
        (aiomr.Median(), [1.0, math.nan, 0.0], math.nan),
        (aiomr.Min(), [2, 1.5, 3], 1.5),
        (aiomr.Min(), [1.0, math.nan, 0.0], math.nan),
        (aiomr.Max(), [1, math.nan, 3], math.nan),
        (aiomr.Max(), [(1, "b"), (1, "c")], (1, "c")),
        (aiomr.Top(2), [1, 5, 3], [5, 3]),
        (aiomr.Top(2), [1], [1]),
        (aiomr.Associative(operator.or_), [{1}, {2}], {1, 2}),
    ],
)
@pytest.mark.parametrize("options", [{"split_size": 1}, {"split_size": 9}, {"combine": False}])
def test_aggregators(pool, aggregator, values, expected, options):
    assert repr(reduced(pool, [("k", value) for value in values], aggregator, **options)["k"]) == repr(expected)


def test_equal_keys_are_one_key_and_the_first_emitted_is_seen(pool):
    data = [
        (1.0, "a"),
        (True, "b"),
        (1, "c"),
        ((True, "x"), "d"),
        ((1.0, "x"), "e"),
        (math.nan, "f"),
        (float("nan"), "g"),
    ]
    for split_size in (1, 7):
        found = pool.run_sync(Job(pairs, listed), items(data), split_size=split_size, partitions=3)
        assert sorted(map(repr, found)) == ["((True, 'x'), ['d', 'e'])", "(1.0, ['a', 'b', 'c'])", "(nan, ['f', 'g'])"]


class Suit(Enum):
    SPADES = 2
    HEARTS = 1


@dataclass(frozen=True)
class Card:
    rank: int


def test_keys_of_all_types_come_in_the_documented_order(pool):
    ordered = [
        *("", "3", "a", "a\0", "\udc80", None, -math.inf, 3, Decimal("3.5"), 2.0**53, 2**53 + 1, 2**70, math.inf),
        *(b"3", date(2027, 1, 1), datetime(2020, 1, 1), datetime(2010, 1, 1, tzinfo=UTC), UUID(int=1)),
        *((), (1,), (1, "a"), (1, None), frozenset({1}), Suit.SPADES, Suit.HEARTS, Card(1)),
    ]
    job = Job(lambda key: [(key, 1)], aiomr.Sum(), partitioner=aiomr.TotalOrder())
    assert list(pool.run_sync(job, items(ordered[::-1] * 2), partitions=4)) == [(key, 2) for key in ordered]


def test_partitions_do_not_depend_on_the_hash_seed(tmp_path, monkeypatch):
    program = """
        import aiomr
        keys = [None, 3, "3", b"3", (1, None), (1, "a"), frozenset("abc"), *"abcdefgh"]
        job = aiomr.Job(lambda at: [(keys[at], at)], lambda key, values: [(aiomr.context().partition, next(values))])
        print(list(aiomr.run_sync(job, aiomr.items(range(len(keys))), partitions=5, workers=1)))
    """
    first, second = (run_script(tmp_path, program, env=ENV | {"PYTHONHASHSEED": seed})[0] for seed in "12")
    assert first == second != ""


def test_a_partitioner_may_call_hash(pool):
    job = Job(words, aiomr.Sum(), partitioner=lambda key, count: hash(key) % count)
    counts = pool.run_sync(job, items(["a b c d e f g h"] * 8), split_size=1, partitions=7).to_dict()
    assert counts == dict.fromkeys("abcdefgh", 8)


@pytest.mark.parametrize("reducer", [None, aiomr.identity])
def test_a_value_arrives_as_it_was_when_yielded(pool, reducer):
    def mapper(_):
        state, array, nested = {"n": 0}, np.zeros(2), (1, [])
        for n in range(3000):  # plain for a long while first
            yield 0, n
        for n in range(3):
            state["n"], array[0] = n, n
            nested[1].append(n)
            yield from ((0, state), (0, array), (0, nested))

    found = [value for _, value in pool.run_sync(Job(mapper, reducer), items([0]), max_attempts=1)][3000:]
    assert found[0::3] == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert [array[0] for array in found[1::3]] == [0, 1, 2]
    assert found[2::3] == [(1, [0]), (1, [0, 1]), (1, [0, 1, 2])]


def test_items_are_taken_as_they_were_when_drawn(pool):
    def rows():
        row = {}
        for row["n"] in range(3):
            yield row

    assert list(pool.run_sync(Job(lambda row: [(row["n"], None)]), items(rows()))) == [(0, None), (1, None), (2, None)]


def test_sort_key_orders_the_parts_and_ties_fall_back_on_the_key(pool):
    addresses = ["1.20.3", "9.3.1", "2.20.3", "1.3.7", "1.100.0"]
    job = Job(
        lambda address: [(address, None)],
        aiomr.identity,
        sort_key=lambda key: [int(key.split(".")[1]), aiomr.desc(int(key.split(".")[2]))],
    )
    found = [key for key, _ in pool.run_sync(job, items(addresses), partitions=3)]
    assert found == ["1.3.7", "9.3.1", "1.20.3", "2.20.3", "1.100.0"]


def test_total_order_shares_the_keys_evenly(pool, tmp_path):
    job = Job(
        lambda n: [(f"https://example.org/{n * 7919 % 20_000:05}", n)], aiomr.identity, partitioner=aiomr.TotalOrder()
    )
    pool.run_sync(job, items(range(20_000)), partitions=4, output=tmp_path / "out")
    parts = [part.splitlines() for part in parts_of(tmp_path / "out")]
    assert all(4500 < len(part) < 5500 for part in parts)
    assert (lines := [line for part in parts for line in part]) == sorted(lines)


def test_text_output_spreads_tuples_and_writes_json(pool, tmp_path):
    data = [(("a", 1), (2.0, None, (True, date(2027, 1, 2)))), ("b", {"x": [1, "é"]}), (b"c", "tab\tlast"), (None, [1])]
    result = pool.run_sync(Job(pairs), items(data), output=tmp_path / "new" / "out")
    expected = 'a\t1\t2.0\t\tTrue\t2027-01-02\nb\t{"x": [1, "é"]}\nc\ttab\tlast\n\t[1]\n'
    assert b"".join(parts_of(result.output)).decode() == expected
    assert sorted(path.name for path in (tmp_path / "new" / "out").iterdir()) == [
        "_SUCCESS",
        "part-00000",
        "part-00001",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("job", [WORDCOUNT, Job(words), Job(words, aiomr.identity, sort_key=len)])
def test_no_input_gives_no_pairs(pool, tmp_path, job):
    (tmp_path / "empty").touch()
    assert list(pool.run_sync(job, tmp_path / "empty")) == list(pool.run_sync(job, items([]))) == []


def test_stats_follow_the_records_through_each_stage(small_pool, tmp_path):
    (tmp_path / "in").write_text("".join(f"w{n % 500} w{n % 3}\n" for n in range(20_000)))
    result = small_pool.run_sync(WORDCOUNT, tmp_path / "in", split_size="4kB", partitions=1, speculation=False)
    stats = result.stats

    assert (stats.map.records_in, stats.map.records_out) == (20_000, 40_000)
    assert stats.map.bytes_in == (tmp_path / "in").stat().st_size
    # Every map task's output has been combined by the time it reaches the reducer.
    assert (stats.combine.records_in, stats.combine.records_out) == (40_000, 500)
    assert 500 < stats.shuffle.records_in == stats.shuffle.records_out < 40_000
    assert (stats.reduce.records_in, stats.reduce.records_out) == (500, 500)
    assert stats.spills >= stats.map_tasks > 20
    assert stats.merge_passes > 1
    assert {"read", "map", "sort", "spill", "merge", "reduce", "write"} <= stats.phases.keys()

    uncombined = small_pool.run_sync(WORDCOUNT, tmp_path / "in", combine=False)
    assert uncombined.stats.reduce.records_in == 40_000
    assert uncombined.to_dict() == result.to_dict()


def test_merges_work_under_a_low_limit_on_open_files(tmp_path):
    program = """
        import resource, aiomr
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        job = aiomr.Job(lambda n: [(n % 7, n)], lambda key, values: [(key, list(values))])
        result = aiomr.run_sync(job, aiomr.items(range(300)), split_size=1, workers=2, worker_memory="1MiB")
        assert result.to_dict() == {key: list(range(key, 300, 7)) for key in range(7)}
        print(result.stats.spills, result.stats.merge_passes > 0)
    """
    assert run_script(tmp_path, program)[0] == "300 True\n"


@pytest.mark.parametrize("value", [lambda n: n * 7919 % 30_000, lambda n: n * 7919 % 30_001 / 2])
def test_median_of_a_key_larger_than_memory(small_pool, value):
    job = Job(lambda n: [("k", value(n))], aiomr.Median())
    assert small_pool.run_sync(job, items(range(30_000))).to_dict() == {
        "k": statistics.median(map(value, range(30_000)))
    }


def test_code_from_main_needs_no_guard_and_may_print_and_read(tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import dataclasses, enum, os, sys, aiomr

        class Kind(enum.Enum):
            SHORT, LONG = 1, 2

        @dataclasses.dataclass(frozen=True)
        class Word:
            text: str
            def shout(self):
                return self.text.upper() + MARK

        MARK = "!"

        def mapper(word):
            print(f"printed {word.text}")
            os.write(1, b"written\\n")
            assert sys.stdin.read() == ""
            yield Kind.LONG if len(word.text) > 1 else Kind.SHORT, word

        job = aiomr.Job(mapper, lambda kind, words: [(kind, list(words))])
        found = aiomr.run_sync(job, aiomr.items([Word("a"), Word("bb")])).to_dict()
        assert found == {Kind.SHORT: [Word("a")], Kind.LONG: [Word("bb")]}
        MARK = "?"  # the class is still the program's own, with its own globals
        print(found[Kind.LONG][0].shout())
        """,
    )
    assert out == "BB?\n"
    assert "printed bb" in err
    assert err.count("written") == 2


def test_a_module_that_runs_a_job_as_it_is_imported(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import aiomr\n"
        "def mapper(n): yield n % 2, n\n"
        "sums = aiomr.run_sync(aiomr.Job(mapper, aiomr.Sum()), aiomr.items(range(5)), workers=1).to_dict()\n"
    )
    assert run_script(tmp_path, "import eager; print(eager.sums)")[0] == "{0: 6, 1: 4}\n"


def test_classes_that_only_the_records_bring_reach_every_worker_and_the_next_job(pool):
    @dataclass(frozen=True)
    class Box:
        size: int

    def forget_classes(key, values):
        gc.collect()
        yield key, list(values)

    first = pool.run_sync(Job(lambda box: [(box, box)], forget_classes), items([Box(1)]), partitions=4)
    made_inline = aiomr.run_sync(Job(lambda n: [(Box(n), [Box(n)])]), items([1]), backend="inline")
    for result in (first, made_inline):
        assert aiomr.run_sync(Job(pairs, aiomr.identity), result, workers=2).to_dict() == {Box(1): [Box(1)]}


def test_a_built_in_function_as_the_reducer_points_to_its_aggregator():
    with pytest.raises(aiomr.UsageError, match=r"which sum does not. Use aiomr.Sum\(\)"):
        aiomr.Job(None, sum)
