"""Map, FlatMap and Filter, alone and beside jobs, against plain Python."""

import asyncio
import random
from collections import defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.helpers import WORDCOUNT, words

import aiomr
from aiomr import Filter, FlatMap, Job, Map, Sum, batched, items


def awaited(function):
    async def call(record):
        await asyncio.sleep(0.001 * (record % 50 == 0))
        return function(record)

    return call


def some(number):
    yield from range(number, number + number % 3)


async def some_later(number):
    for each in some(number):
        await asyncio.sleep(0)
        yield each


def by_key(pairs, reduce):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return [pair for key in sorted(groups) for pair in reduce(key, groups[key])]


def first_and_last(key, values):
    values = list(values)
    yield from [(key, values[0]), (key, values[-1])]


def random_link(rng):
    """Some steps and jobs that turn ints into ints, and a function that does the same to a list."""
    n = rng.randint(2, 9)
    to_pair, from_pair = (lambda x: (x % (5 * n), x)), Map(lambda pair: pair[0] + pair[1])
    ordered = {"partitioner": aiomr.TotalOrder()}
    maps = [Map(lambda x: x + n), Map(awaited(lambda x: x + n)), Map(batched(lambda xs: pc.add(xs, n)))]
    filters = [
        Filter(lambda x: x % n),
        Filter(awaited(lambda x: x % n)),
        Filter(batched(lambda xs: np.array(xs) % n > 0)),
    ]
    flat = [FlatMap(some), FlatMap(some_later), FlatMap(lambda x: tuple(some(x)) or None), FlatMap(awaited(some))]
    mappers = [
        lambda x: [to_pair(x)],
        awaited(lambda x: [to_pair(x)]),
        batched(lambda xs: (np.array(xs) % (5 * n), xs)),
    ]
    mapper = rng.choice(mappers)
    summing = rng.choice([Job(mapper, Sum(), **ordered), Map(to_pair) | Job(None, Sum(), **ordered)])
    return rng.choice(
        [
            (rng.choice(maps), lambda xs: [x + n for x in xs]),
            (rng.choice(filters), lambda xs: [x for x in xs if x % n]),
            (rng.choice(flat), lambda xs: [y for x in xs for y in some(x)]),
            (Job(mapper) | from_pair, lambda xs: [sum(to_pair(x)) for x in xs]),
            (summing | from_pair, lambda xs: list(map(sum, by_key(map(to_pair, xs), lambda k, vs: [(k, sum(vs))])))),
            (
                Job(mapper, first_and_last, **ordered) | Filter(lambda pair: pair[0] % 2) | from_pair,
                lambda xs: [k + v for k, v in by_key(map(to_pair, xs), first_and_last) if k % 2],
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_steps_and_jobs_agree_with_plain_python(pool, seed):
    rng = random.Random(seed)
    expected = numbers = [rng.randrange(1000) for _ in range(rng.choice([0, 1, 40, 1500]))]
    work = None
    for _ in range(rng.randint(1, 5)):
        link, reference = random_link(rng)
        work, expected = link if work is None else work | link, reference(expected)
    settings = {"split_size": rng.choice([None, 300]), "skip_bad_records": rng.choice([0, 1])}
    assert list(pool.run_sync(work, items(numbers), partitions=rng.randint(1, 3), **settings)) == expected


def test_steps_add_no_stage_and_no_job(pool):
    work = Map(str.lower) | FlatMap(str.split) | Map(lambda word: (word, 1)) | Job(None, Sum()) | Map(list)
    result = pool.run_sync(work, items(["A a", "b"]), partitions=1)
    assert list(result) == [["a", 2], ["b", 1]]
    assert result.history.earlier == [] and (result.stats.map_tasks, result.stats.reduce_tasks) == (2, 1)


def test_a_chain_may_be_longer_than_python_can_nest(pool):
    work = Map(int)
    for _ in range(40):
        work |= FlatMap(lambda number: [number + 1])
    assert list(pool.run_sync(work, items(["1", "2"]))) == [41, 42]


def test_a_filter_after_a_job_leaves_pairs(pool):
    assert pool.run_sync(WORDCOUNT | Filter(lambda pair: pair[1] > 1), items(["a b a"])).to_dict() == {"a": 2}


def test_steps_run_beside_external_programs(pool):
    work = Map(str.upper) | Job(aiomr.Command("cat"), aiomr.Command("cat")) | Map(lambda pair: pair[0] + "!")
    assert list(pool.run_sync(work, items(["b\t1", "a\t2"]), partitions=1)) == ["A!", "B!"]


class Numbering:
    def setup(self):
        self.count = 0

    def __call__(self, record):
        self.count += 1
        return self.count, record

    def finish(self):
        yield "total", self.count


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_step_after_an_async_one_sees_the_records_in_order_and_its_finish_reaches_later_steps(backend):
    work = Map(awaited(abs)) | Map(Numbering()) | Map(list)
    found = aiomr.run_sync(work, items(range(200)), workers=1, backend=backend, speculation=False)
    assert list(found) == [*([number + 1, number] for number in range(200)), ["total", 200]]


@pytest.mark.parametrize("wrap", [lambda f: f, awaited])
@pytest.mark.parametrize("ending", [Map(str), Job(lambda x: [(x, 1)], Sum())])
def test_an_error_names_the_step_and_the_line(pool, tmp_path, wrap, ending):
    (path := tmp_path / "in.txt").write_text("1\n2\n0\n4\n")
    with pytest.raises(aiomr.TaskFailed, match="ZeroDivisionError") as raised:
        pool.run_sync(Map(int) | Filter(wrap(lambda x: 1 / x)) | ending, path)
    assert (raised.value.path, raised.value.place, raised.value.record) == (str(path), "line 3", "'0'")
    assert raised.value.step.startswith("Filter(") and "step 2" in str(raised.value)


def test_an_error_names_the_job_of_the_pipeline(pool):
    with pytest.raises(aiomr.TaskFailed, match=r"job:.*job 2 of 2\n  step: +Map\(int\), step 1") as raised:
        pool.run_sync(WORDCOUNT | Job(None, Sum()) | Map(int), items(["a"]))
    assert raised.value.record == "('a', 1)"


def test_a_skipped_record_gives_nothing_at_all(pool):
    work = FlatMap(str.split) | Map(int)
    result = pool.run_sync(work, items(["1 2", "3 x 4", "5"]), skip_bad_records=1)
    assert list(result) == [1, 2, 5]
    assert [(each.record, "Map(int)" in each.error) for each in result.skipped] == [("'3 x 4'", True)]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (Job(lambda line: [line]), "use aiomr.Map"),
        (Job(lambda line: [line]) | Map(str), "use aiomr.Map"),
        (Job(None, Sum()), "takes .key, value. pairs"),
        (FlatMap(str.upper), "use aiomr.Map"),
        (Filter(lambda line: asyncio.sleep(0)), "async def"),
        (Map(lambda line: asyncio.sleep(0)), "async def"),
        (Map(lambda line: next(iter(()))), "StopIteration"),
        (Filter(batched(lambda lines: pc.utf8_length(lines))), "booleans"),
        (Map(batched(lambda lines: 1)), "must return a RecordBatch"),
    ],
)
def test_a_misused_step_fails_and_says_what_to_do(pool, work, message):
    with pytest.raises(aiomr.TaskFailed, match=message):
        pool.run_sync(work, items(["abc"]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Map(words), "FlatMap"),
        (lambda: Map(Numbering), "pass an instance"),
        (lambda: Filter("a"), "must be a function"),
        (lambda: Map(str) | str.upper, "use aiomr.Map"),
        (lambda: Map(str) | Job({"a": words}), "only the first job"),
    ],
)
def test_a_wrong_step_is_refused_when_it_is_made(make, message):
    with pytest.raises(aiomr.UsageError, match=message):
        make()


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows,
        lambda rows: pa.Table.from_batches([rows]),
        lambda rows: rows.to_pandas().iloc[::-1].iloc[::-1],
        lambda rows: rows.to_pandas().set_index("a"),
        pl.from_arrow,
    ],
)
def test_a_batch_step_may_return_any_table(pool, convert):
    rows = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    assert list(pool.run_sync(Map(batched(convert)) | Map(dict), rows)) == rows.to_dict("records")


def test_random_numbers_differ_between_the_tasks_that_run_a_step(pool):
    generator = random.Random(0)
    work = Job(lambda n: [(n, n)], aiomr.identity) | Map(lambda _: generator.random())
    assert len(set(pool.run_sync(work, items(range(40)), partitions=4))) == 40


class HeldBack:
    def setup(self):
        self.records = []

    def __call__(self, *record):
        self.records.append(record)

    def finish(self):
        return list(self.records)


@pytest.mark.parametrize(
    "twice",
    [
        lambda held: FlatMap(held) | Map(str) | FlatMap(held),
        lambda held: FlatMap(held) | FlatMap(batched(held)),
        lambda held: FlatMap(held) | Job(held, Sum()),
        lambda held: Job(held) | FlatMap(held),
        lambda held: Job(None, held) | FlatMap(held),
    ],
)
def test_one_object_with_hooks_is_refused_in_two_places_of_a_task(twice):
    with pytest.raises(aiomr.UsageError, match="separate object for each place"):
        aiomr.run_sync(twice(HeldBack()), items([(1, 2)]), backend="inline")


def test_one_object_with_hooks_may_stand_on_both_sides_of_a_shuffle():
    step = FlatMap(HeldBack())
    work = step | Job(lambda held: [("n", held[0])], Sum()) | step

    assert list(aiomr.run_sync(work, items([1, 2]), backend="inline")) == [(("n", 3),)]


@pytest.mark.parametrize("lazy", [lambda line: (c.isdigit() for c in line), lambda line: filter(str.isdigit, line)])
def test_filter_that_returns_an_iterator_does_not_keep_everything(lazy):
    with pytest.raises(aiomr.TaskFailed, match="true whatever it holds"):
        aiomr.run_sync(Filter(lazy), items(["a"]), backend="inline")


@pytest.mark.parametrize("limit", [None, 4])
def test_a_batched_filter_passes_on_the_records_themselves(pool, limit):
    often = Filter(batched(lambda pairs: pc.greater(pairs["value"], 1)))
    for work in (WORDCOUNT | often, WORDCOUNT | often | Job(None, Sum())):
        assert pool.run_sync(work, items(["a b a"])).to_dict() == {"a": 2}
    rows = [(number, "x" if number % 3 else None) for number in range(6)]
    odd = Filter(batched(lambda batch: [None if number == 1 else number % 2 == 1 for number in batch["0"].to_pylist()]))
    assert list(pool.run_sync(odd, items(rows), limit=limit, split_size=3)) == rows[3:limit:2]
