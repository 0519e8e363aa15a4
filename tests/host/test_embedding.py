"""A pool as a guest in someone else's event loop."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import uvloop
from support.helpers import WORDCOUNT, eventually, listed, records_of, run_script, words

import aiomr
from aiomr import Job, items


async def count_words():
    return await (await aiomr.run(WORDCOUNT, items(["a b", "b"]), workers=1)).to_dict()


def test_pools_run_under_either_loop_in_any_thread_and_touch_nothing_of_the_hosts():
    def state():
        return [*map(signal.getsignal, signal.Signals), asyncio.get_event_loop_policy(), list(logging.root.handlers)]

    before = state()
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda run: run(count_words()), [asyncio.run, uvloop.run, uvloop.run]))
    assert answers == [{"a": 1, "b": 2}] * 3
    assert state() == before


async def test_run_sync_works_inside_a_running_loop():
    assert aiomr.run_sync(WORDCOUNT, items(["a"]), backend="inline").to_dict() == {"a": 1}


async def test_concurrent_jobs_get_their_own_answers_and_failures_and_leak_nothing(tmp_path):
    async def one(number):
        job = Job(lambda n: [(n % 3, n * number // (number % 10 != 9))], aiomr.Sum())
        async with await pool.run(job, items(range(9))) as result:
            return await result.to_dict()

    async with aiomr.Pool(workers=2, scratch=tmp_path) as pool:
        await one(0)
        descriptors = psutil.Process().num_fds()
        answers = await asyncio.gather(*map(one, range(60)), return_exceptions=True)
        assert psutil.Process().num_fds() <= descriptors + 4 * 3  # a reserve, or a replacement still starting
        assert [path for path in tmp_path.rglob("*") if path.parent != tmp_path] == []
    for number, answer in enumerate(answers):
        if number % 10 == 9:
            assert isinstance(answer, aiomr.TaskFailed)
        else:
            assert answer == {0: 9 * number, 1: 12 * number, 2: 15 * number}


async def test_a_tiny_job_does_not_wait_for_a_huge_one():
    async with aiomr.Pool(workers=1) as pool:
        huge = pool.submit(Job(lambda _: time.sleep(600)), items(range(9)))
        async for progress in huge.progress(0.01):
            if progress.tasks_running:
                break
        assert await (await pool.run(WORDCOUNT, items(["a"]))).to_dict() == {"a": 1}
        assert not huge.done()


async def test_progress_rises_to_done_and_a_result_outlives_its_pool():
    def slowly(line):
        time.sleep(0.004)
        return words(line)

    told = []
    pool = aiomr.Pool(workers=1)  # it starts with its first job
    running = pool.submit(Job(slowly, aiomr.Sum()), items(["a"] * 100), progress=told.append)
    seen = [progress async for progress in running.progress(0.02)]
    result = await running
    await pool.close()

    fractions = [progress.fraction for progress in seen]
    assert fractions == sorted(fractions)
    assert any(0 < progress.map < 1 for progress in seen)
    assert (seen[-1].phase, seen[-1].fraction, told[-1].phase) == ("done", 1, "done")
    assert [pair async for pair in result] == [pair async for pair in result] == [("a", 100)]
    with pytest.raises(aiomr.UsageError, match="closed"):
        pool.submit(WORDCOUNT, items([]))


async def test_a_pool_that_is_dropped_stops_its_workers():
    pool = await aiomr.Pool(workers=1)
    ((pid, _),) = await pool.run(Job(lambda _: [(os.getpid(), None)]), items([0]))
    del pool
    await asyncio.sleep(0)
    gc.collect()
    assert await asyncio.to_thread(eventually, lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("is_async", [False, True])
async def test_endless_items_are_drawn_only_as_needed(is_async):
    drawn = itertools.count()

    async def endless():
        for number in drawn:
            yield number

    async with aiomr.Pool(workers=1) as pool:
        running = pool.submit(Job(lambda _: time.sleep(600)), items(endless() if is_async else drawn), split_size=10)
        await asyncio.sleep(0.4)
        assert 10 <= next(drawn) <= 40
        running.cancel()


async def test_tasks_over_a_one_shot_stream_can_be_retried():
    async def stream():
        for number in range(2000):
            yield number

    job = Job(lambda number: [("sum", number)], aiomr.Sum())
    result = await aiomr.run(job, items(stream()), faults=aiomr.faults.Crash(task="map-1"), workers=1)
    assert await result.to_dict() == {"sum": sum(range(2000))}
    assert result.stats.retries == 1


def test_run_sync_draws_items_in_the_callers_thread(pool):
    database = sqlite3.connect(":memory:")
    assert records_of(pool, items(database.execute("values (1), (2)"))) == [(1,), (2,)]
    database.close()


class Fetcher:
    """Later records finish first, and it notes how many calls were under way at once."""

    async def setup(self):
        self.loop, self.now, self.most = asyncio.get_running_loop(), 0, 0

    async def __call__(self, number):
        assert asyncio.get_running_loop() is self.loop
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(0.002 * (4 - number % 5))
        self.now -= 1
        return [("all", number)]

    async def finish(self):
        yield "most", self.most


def test_async_code_runs_a_bounded_number_at_once_and_keeps_its_order(pool):
    async def reducer(key, values):
        await asyncio.sleep(0.01 * (key == "all"))
        yield key, list(values)

    result = pool.run_sync(Job(Fetcher(), reducer), items(range(300)), concurrency=5, partitions=1, speculation=False)
    assert list(result) == [("all", list(range(300))), ("most", [5, 5])]


def test_an_async_generator_may_yield_more_than_is_held(pool):
    async def mapper(number):
        for step in range(3000):
            yield number, step

    expected = [(number, step) for number in range(8) for step in range(3000)]
    assert list(pool.run_sync(Job(mapper), items(range(8)), concurrency=3)) == expected


def test_an_async_error_blames_its_own_record(pool):
    async def mapper(number):
        await asyncio.sleep(0.02 * (number == 3))
        yield number, 1 / (number != 3)

    with pytest.raises(aiomr.TaskFailed, match="ZeroDivisionError") as caught:
        pool.run_sync(Job(mapper), items(range(100)))
    assert caught.value.record == "3"


class Model:
    """Leaves a mark each time it is loaded."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        with (self.folder / str(os.getpid())).open("a") as marks:
            marks.write("x")


def test_a_broadcast_is_loaded_once_by_each_worker(pool, tmp_path):
    model = aiomr.broadcast(Model(tmp_path))
    job = Job(lambda number: [(model.value.folder.name, number)], listed)
    for _ in range(2):
        assert pool.run_sync(job, items(range(9)), split_size=1).to_dict() == {tmp_path.name: list(range(9))}
    assert {path.read_text() for path in tmp_path.iterdir()} == {"x"}


def test_log_records_reach_the_hosts_loggers(pool, caplog):
    def mapper(line):
        log = logging.getLogger("shop.orders")
        log.debug("too fine")
        log.info("read %s", line, extra={"order": 7})
        try:
            int(line)
        except ValueError:
            log.exception("bad")

    with caplog.at_level(logging.INFO, "shop"):
        pool.run_sync(Job(mapper), items(["100%"]))
    assert caplog.messages == ["read 100%", "bad"]
    assert (caplog.records[0].name, caplog.records[0].order) == ("shop.orders", 7)
    assert "ValueError" in caplog.text


def test_warm_workers_follow_the_hosts_environment(pool, monkeypatch):
    monkeypatch.setenv("SHOP_REGION", "north")
    assert pool.run_sync(Job(lambda name: [(name, os.environ[name])]), items(["SHOP_REGION"])).to_dict() == {
        "SHOP_REGION": "north"
    }


def test_a_task_group_that_fails_is_its_records_error(pool):
    async def fetch(number):
        await asyncio.sleep(0)
        return 1 / (number != 40)

    async def mapper(number):
        async with asyncio.TaskGroup() as group:
            group.create_task(fetch(number))
        yield "done", 1

    with pytest.raises(aiomr.TaskFailed, match="ExceptionGroup"):
        pool.run_sync(Job(mapper), items(range(5000)))
    assert pool.run_sync(Job(mapper, aiomr.Sum()), items(range(5000)), skip_bad_records=1).to_dict() == {"done": 4999}


def test_later_calls_may_yield_much_while_holding_what_the_first_needs(pool):
    class Mapper:
        async def setup(self):
            self.turns = asyncio.Semaphore(2)

        async def __call__(self, number):
            await asyncio.sleep(0.05 * (number == 0))
            async with self.turns:
                for step in range(10_000):
                    yield number, [step]

    found = pool.run_sync(Job(Mapper()), items(range(8)), split_size=8)
    assert list(found) == [(number, [step]) for number in range(8) for step in range(10_000)]


def test_an_iterable_that_blocks_for_ever_does_not_keep_the_program_alive(tmp_path):
    program = """
        import asyncio, queue, aiomr
        async def main():
            async with asyncio.timeout(0.5):
                await aiomr.run(aiomr.Job(print), aiomr.items(iter(queue.Queue().get, None)), backend="inline")
        try:
            asyncio.run(main())
        except TimeoutError:
            print("gave up")
    """
    assert run_script(tmp_path, program)[0] == "gave up\n"
