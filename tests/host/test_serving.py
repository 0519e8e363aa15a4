"""What a service needs of a pool: asyncio's conventions, sharing, closing, status and logs."""

import asyncio
import contextvars
import dataclasses
import json
import logging
import time

import pytest
from support.helpers import run_script

import aiomr
from aiomr import Map, faults, items

LONG = Map(lambda _: time.sleep(0.01)), items(range(100_000))
STUCK = Map(time.sleep), items([3600])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_running_job_is_a_future():
    async with aiomr.Pool(workers=2) as pool:
        stuck, quick, failing = (
            pool.submit(*STUCK),
            pool.submit(Map(abs), items([-1])),
            pool.submit(Map(int), items(["x"])),
        )
        quick.add_done_callback((called := []).append)

        done, pending = await asyncio.wait([stuck, failing], return_when=asyncio.FIRST_EXCEPTION)
        assert (done, pending) == ({failing}, {stuck}) and isinstance(failing.exception(), aiomr.TaskFailed)
        assert list(await next(iter(asyncio.as_completed([stuck, quick])))) == [1]
        assert called == [quick]

        stuck.cancel()
        assert not stuck.done()  # until it has cleaned up
        results = await asyncio.gather(stuck, quick, return_exceptions=True)
        assert isinstance(results[0], asyncio.CancelledError) and stuck.cancelled() and results[1] is quick.result()


async def test_other_threads_can_block_on_an_async_pool():
    def endpoint(number):
        streamed = list(pool.stream_sync(Map(abs), items([-number])))
        return list(pool.run_sync(Map(abs), items([-number]))), streamed, pool.status().workers

    async with aiomr.Pool(workers=2) as pool:
        assert await asyncio.gather(*(asyncio.to_thread(endpoint, n) for n in (1, 2))) == [([1], [1], 2), ([2], [2], 2)]
        with pytest.raises(aiomr.UsageError, match="would block the pool's own event loop"):
            endpoint(1)
        stopped = asyncio.ensure_future(asyncio.to_thread(pool.run_sync, *STUCK))
        await until(lambda: pool.status().busy)
    with pytest.raises(aiomr.PoolClosed):
        await stopped


async def test_closing_drains_and_then_tells_whoever_is_still_waiting(tmp_path):
    def until_closing(_):
        while not (tmp_path / "closing").exists():
            time.sleep(0.01)

    async def consume():
        return [record async for record in pool.stream(*STUCK)]

    pool = await aiomr.Pool(workers=3)
    short, stuck, stream = (
        pool.submit(Map(until_closing), items([1])),
        pool.submit(*STUCK),
        asyncio.create_task(consume()),
    )
    await until(lambda: pool.status().busy == 3)
    closing = asyncio.create_task(pool.close(drain=3600))
    await until(lambda: pool.status().state == "closing")
    with pytest.raises(aiomr.PoolClosed):
        pool.submit(*STUCK)
    (tmp_path / "closing").touch()
    assert list(await short) == [None]

    await pool.close(drain=0.01)
    await closing
    for waiter in (stuck, stream):
        with pytest.raises(aiomr.PoolClosed, match="was closed before the job"):
            await waiter
    assert pool.status().state == "closed"


async def test_a_small_job_gets_a_worker_from_long_ones_and_they_lose_no_work():
    async with aiomr.Pool(workers=2) as pool:
        long = [pool.submit(*LONG) for _ in range(5)]
        await until(lambda: pool.status().busy == 3)  # the reserve worker too is taken
        async with asyncio.timeout(30):
            assert list(await pool.run(Map(abs), items([-1, -2]))) == [1, 2]
        assert sum(len(each.history.committed) for each in long) >= 1
        assert not any(attempt.outcome in ("failed", "cancelled") for each in long for attempt in each.history.attempts)


async def test_status_shows_priorities_and_limits_at_work():
    def shares():
        return {job.name: job.workers for job in pool.status().jobs}

    async with aiomr.Pool(workers=3) as pool:
        pool.submit(*LONG, name="nightly")
        await until(lambda: shares() == {"nightly": 3})
        pool.submit(*LONG, name="urgent", priority=1, max_workers=2)
        await until(lambda: shares() == {"nightly": 1, "urgent": 2})
        status = json.loads(json.dumps(dataclasses.asdict(pool.status())))
    assert (status["state"], status["workers"], status["busy"]) == ("open", 3, 3)
    assert [(job["state"], job["priority"]) for job in status["jobs"]] == [("running", 0), ("running", 1)]


async def test_progress_waits_for_async_calls_to_return(tmp_path):
    async def call(number):
        (tmp_path / str(number)).touch()
        await asyncio.sleep(3600 * (number >= 5))

    async with aiomr.Pool(workers=1) as pool:
        pool.submit(Map(call), items(range(20)))
        await until(lambda: len(list(tmp_path.iterdir())) == 20 and pool.status().jobs[0].progress.fraction >= 0.25)
        await asyncio.sleep(0.2)
        assert pool.status().jobs[0].progress.fraction == 0.25


def test_the_logger_tells_each_jobs_story(pool, caplog):
    trouble = [faults.Crash(task="map-0"), faults.Stall(task="map-1")]
    with caplog.at_level(logging.INFO, "aiomr"):
        pool.run_sync(Map(abs), items(range(100)), faults=trouble, name="100%\nmine")

    lines = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert all(record.job == "100%\nmine" for record in caplog.records)
    assert lines[0] == ("INFO", r"100%\nmine: it has started") and lines[-1][1].endswith("it succeeded")
    for level, words in [("WARNING", "SIGKILL"), ("WARNING", "map-0 is retried"), ("INFO", "map-1 gets a backup")]:
        assert any(level == each and words in line for each, line in lines)


def test_each_line_is_logged_in_the_context_of_its_jobs_caller(pool, caplog, monkeypatch, capsys):
    request, seen = contextvars.ContextVar("request"), []

    def run(name):
        request.set(name) if name else None
        return list(pool.run_sync(Map(abs), items([-1]), faults=faults.Crash(task="map-0"), name=name))

    monkeypatch.setattr(logging.getLogger("aiomr"), "filters", [lambda line: seen.append((line.job, request.get()))])
    with caplog.at_level(logging.INFO, "aiomr"):
        assert [contextvars.Context().run(run, name) for name in ("a", "b", None)] == [[1]] * 3
    assert set(seen) == {("a", "a"), ("b", "b")}
    assert "LookupError" in capsys.readouterr().err  # from the filter, which did the last job no harm


def test_the_logger_is_silent_unless_logging_is_set_up(tmp_path):
    source = "import aiomr; aiomr.run_sync(aiomr.Map(abs), aiomr.items([1]), faults=aiomr.faults.Crash(task='map-0'))"
    assert run_script(tmp_path, source) == ("", "")


async def test_a_progress_callback_may_close_the_pool():
    async with aiomr.Pool(workers=1) as pool:
        with pytest.raises(aiomr.PoolClosed):
            await pool.run(*STUCK, progress=lambda _: pool.close())


async def test_a_task_is_sliced_after_its_first_record(tmp_path):
    def gated(number):
        (tmp_path / str(number)).touch()
        while number or not (tmp_path / "go").exists():
            time.sleep(0.01)

    async with aiomr.Pool(workers=1) as pool:
        pool.submit(Map(gated), items(range(3)))
        await until((tmp_path / "0").exists)
        pool.submit(*STUCK, speculation=False, priority=-1)
        await until(lambda: pool.status().busy == 2)  # which takes the reserve worker
        urgent = pool.submit(Map(abs), items([-1]), priority=1)
        await until(lambda: any(each.proposed for each in pool._coordinator.scheduler.jobs[0].active.values()))
        await asyncio.sleep(0.2)
        (tmp_path / "go").touch()
        assert list(await asyncio.wait_for(urgent, 30)) == [1]


def test_the_number_of_workers_may_come_first():
    with aiomr.Pool(1) as pool:
        assert pool.status().workers == 1


def test_a_stream_logs_each_record_that_it_skips(pool, caplog):
    assert list(pool.stream_sync(Map(int), items(["1", "x", "2"]), skip_bad_records=1)) == [1, 2]

    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "the record at item 1 was skipped: ValueError" in warning
