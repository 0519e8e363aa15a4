"""`pool.stream` and `pool.stream_sync`."""

import asyncio
import itertools
import os
import queue
import random
import sqlite3
import threading
import time
from contextlib import aclosing, closing
from dataclasses import dataclass

import pyarrow as pa
import pytest
from support.helpers import WORDCOUNT, eventually, listed, pairs

import aiomr
from aiomr import Job, Map, faults, items
from aiomr.report.bars import _caption


@dataclass(frozen=True)
class Point:
    x: int


@pytest.mark.parametrize(
    "work",
    [
        Map(Point) | aiomr.Filter(lambda point: point.x % 3),
        Job(lambda n: [(n % 7, n)]),
        Job(lambda n: [(n % 7, n)], listed),
        Job(lambda n: [(n % 7, n)], aiomr.Sum()) | Job(lambda pair: [pair[::-1]]) | Map(list),
        Map(abs) | Job(lambda n: [(n, 1), (n, 2)]) | Map(sum) | Job(lambda n: [(n, n)]) | Job(pairs),
        aiomr.Filter(lambda _: False),
    ],
)
def test_a_stream_gives_what_the_result_holds(pool, work):
    assert list(pool.stream_sync(work, items(range(5000)))) == list(pool.run_sync(work, items(range(5000))))


@pytest.mark.parametrize("seed", range(3))
def test_crashes_and_backups_cause_no_gap_and_no_repeat(pool, seed):
    trouble = [faults.Crash(probability=0.2, seed=seed), faults.Stall(task="map-2", at=0.5)]
    stream = pool.stream_sync(Map(str), items(range(600)), split_size=40, faults=trouble, max_attempts=20)

    assert list(stream) == list(map(str, range(600)))


@pytest.mark.parametrize("backend", ["local", "inline"])
async def test_a_long_task_gives_its_first_records_while_it_runs(tmp_path, backend):
    def slow_until_seen(line):
        if not (tmp_path / "seen").exists():
            time.sleep(0.05)
        return int(line)

    (source := tmp_path / "numbers").write_text("".join(f"{n}\n" for n in range(20_000)))
    found = []
    async with aiomr.Pool(workers=1, backend=backend) as pool, asyncio.timeout(60):
        async for number in pool.stream(Map(slow_until_seen), source, speculation=False):
            found or (tmp_path / "seen").touch()
            found.append(number)
    assert found == list(range(20_000))


def test_a_partition_is_given_before_the_later_ones_end(pool, tmp_path):
    def waits(key, values):
        while key and not (tmp_path / "seen").exists():
            time.sleep(0.01)
        yield key, sum(values)

    job = Job(pairs, waits, partitioner=lambda key, _: key)
    stream = pool.stream_sync(job, items([(1, 5), (0, 4)]), partitions=2, task_timeout=30, max_attempts=1)
    assert next(stream) == (0, 4)
    (tmp_path / "seen").touch()
    assert list(stream) == [(1, 5)]


def test_a_failure_is_raised_after_the_records_before_it():
    found = []
    with aiomr.Pool(workers=1) as pool, pytest.raises(aiomr.TaskFailed, match="ZeroDivisionError"):
        found.extend(pool.stream_sync(Map(lambda n: 6 // n), items([1, 2, 3, 0, 6]), split_size=1))
    assert found == [6, 3, 2]


def test_versions_of_a_random_mapper_are_never_mixed():
    job = Job(lambda _: [(random.random(), 1)], aiomr.Sum())
    damage = faults.DamagedRun(task="map-0")  # in the last partition
    with aiomr.Pool(workers=1) as pool, pytest.raises(aiomr.TaskFailed, match="had been streamed"):
        list(pool.stream_sync(job, items(range(50)), partitions=2, faults=damage))


async def test_a_slow_consumer_holds_an_endless_source_back_and_closing_cleans_up(tmp_path):
    counter = itertools.count()
    async with aiomr.Pool(workers=2, scratch=tmp_path) as pool:
        async with aclosing(pool.stream(Map(abs), items(counter), split_size=10)) as stream:
            assert await anext(stream) == 0
            await asyncio.sleep(0.5)
            assert next(counter) < 200
        assert pool.status().jobs == []
        assert [os.listdir(folder) for folder in tmp_path.iterdir()] == [[]]


def test_a_dropped_stream_cancels_its_job(pool):
    for _ in pool.stream_sync(Map(abs), items(itertools.count())):
        break
    eventually(lambda: not pool.status().jobs)


def test_an_endless_stream_keeps_a_short_history_with_exact_counters(monkeypatch):
    monkeypatch.setattr("aiomr.scheduler.delivery._KEPT_ATTEMPTS", 20)

    def counted(number):
        aiomr.increment("seen")
        return 1 // (110 - number)

    with aiomr.Pool(workers=1) as pool, pytest.raises(aiomr.TaskFailed) as raised:
        list(pool.stream_sync(Map(counted), items(range(111)), split_size=1))
    assert len(raised.value.history.attempts) < 45
    assert raised.value.history.counters == {"seen": 110}


def test_a_database_cursor_is_read_in_the_consumers_thread(pool):
    with closing(sqlite3.connect(":memory:")) as database:
        rows = database.execute(
            "with recursive n(i) as (select 1 union select i + 1 from n limit 3000) select * from n"
        )
        assert list(pool.stream_sync(Map(sum), items(rows))) == list(range(1, 3001))


def test_a_stream_takes_no_output(pool, tmp_path):
    with pytest.raises(aiomr.UsageError, match="takes no output="):
        next(pool.stream_sync(WORDCOUNT, items(["a"]), output=tmp_path / "out"))


def as_async(records):
    async def generate():
        for record in records:
            yield record
            await asyncio.sleep(0)

    return generate()


def test_a_source_may_wait_for_the_consumer(pool):
    requests = queue.SimpleQueue()
    requests.put(0)
    for answer in pool.stream_sync(Map(lambda n: n + 1), items(iter(lambda: requests.get(timeout=60), 20))):
        requests.put(answer)
    assert answer == 20


async def test_an_async_source_may_wait_for_the_consumer_and_stays_in_one_task():
    requests, tasks = asyncio.Queue(), set()

    async def source():
        yield 0
        while (request := await requests.get()) < 20:
            tasks.add(asyncio.current_task())
            yield request

    async with aiomr.Pool(workers=1) as pool, asyncio.timeout(60):
        async for answer in pool.stream(Map(lambda n: n + 1), items(source())):
            requests.put_nowait(answer)
    assert (answer, len(tasks)) == (20, 1)


def test_items_of_a_plain_job_do_not_wait_behind_a_source_that_blocks(pool, tmp_path):
    def source():
        yield "first"
        eventually((tmp_path / "first").exists)
        yield "second"

    result = pool.run_sync(Map(lambda name: (tmp_path / name).touch() or name), items(source()))
    assert list(result) == ["first", "second"]


@pytest.mark.parametrize("seed", range(4))
def test_records_are_exact_wherever_a_source_pauses_and_its_error_comes_last(pool, seed):
    choose, expected, found = random.Random(seed), [], []
    makers = [int, str, Point, lambda n: (n, str(n)), lambda n: n % 2 or None, lambda n: {"n": n, "more": [n]}]

    def source():
        reused = {}
        for _ in range(12):
            make = choose.choice(makers)
            for number in range(choose.choice([1, 3, 50, 2000])):
                reused["value"] = make(number)
                expected.append(dict(reused))
                yield reused
                if choose.random() < 0.001:
                    time.sleep(0.01)
            time.sleep(choose.choice([0, 0.01]))
        raise ConnectionError("gone")

    with pytest.raises(aiomr.InputError, match="ConnectionError"):
        found.extend(pool.stream_sync(Map(dict), items(as_async(source()) if seed % 2 else source())))
    assert found == expected


@pytest.mark.parametrize("wrap", [iter, as_async])
def test_a_stream_with_a_limit_reads_not_one_more(pool, wrap):
    counter = itertools.count()
    assert list(pool.stream_sync(Map(abs), items(wrap(counter)), limit=1234)) == list(range(1234))
    assert next(counter) == 1234


def test_a_closed_stream_leaves_a_blocked_source_after_its_next_record(pool):
    gate, threads, drawn = threading.Event(), set(), []

    def source():
        threads.add(threading.current_thread())
        for number in itertools.count():
            number == 3 and gate.wait(60)
            drawn.append(number)
            yield number

    with closing(pool.stream_sync(Map(abs), items(source()))) as stream:
        assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    gate.set()
    threads.pop().join(60)
    assert drawn == [0, 1, 2, 3]


def test_a_slow_consumer_keeps_splits_small(pool):
    counter = itertools.count()
    with closing(pool.stream_sync(Map(abs), items(counter))) as stream:
        for _ in itertools.islice(stream, 150):
            time.sleep(0.002)
        assert next(counter) < 20_000


@pytest.mark.parametrize("source", [range(300), pa.array(range(300))])
def test_a_map_only_job_drops_its_input_and_its_attempts_folders(tmp_path, source):
    def entries(_):
        return len(os.listdir(os.path.dirname(aiomr.context().folder)))

    with aiomr.Pool(workers=1, scratch=tmp_path) as pool:
        assert min(list(pool.run_sync(Map(entries), items(source), split_size=5))[-100:]) < 20


def test_a_result_that_is_read_as_input_keeps_its_files(pool):
    result = pool.run_sync(Map(abs), items(range(100)))
    assert list(pool.stream_sync(Map(abs), result)) == list(result) == list(range(100))


@pytest.mark.parametrize("source", [itertools.count(), range(10**9)])
def test_progress_is_of_the_whole_input_or_else_a_count(pool, source):
    with closing(pool.stream_sync(Map(abs), items(source), split_size=10)) as stream:
        list(itertools.islice(stream, 50))
        progress = pool.status().jobs[0].progress
    assert progress.records >= 50
    if isinstance(source, range):
        assert progress.fraction == progress.map == pytest.approx(progress.records / 10**9, rel=0.5)
    else:
        assert progress.fraction == progress.map == 0
        assert _caption(progress).startswith(f"{progress.records} records")


@pytest.mark.parametrize("numbers", [range(9, -40_000, -2), range(2**59, 2**59 + 9), range(2**63 - 2, 2**63 + 2)])
def test_a_range_gives_its_own_numbers(pool, numbers):
    assert list(pool.stream_sync(Map(repr), items(numbers))) == list(map(repr, numbers))
