"""Whatever the user's code does in the host, the job ends; and waiting alone repeats nothing."""

import asyncio
import contextvars
import logging
import os
import time
import tracemalloc

import pytest
from support.helpers import run_script

import aiomr
from aiomr import Job, items

PASS = Job(lambda n: [(n, 1)])
ODD = [asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, BaseException, OSError]


@pytest.fixture
async def own_pool():
    async with aiomr.Pool(workers=1) as pool:
        yield pool


def causes(error):
    return [type(error), *causes(error.__cause__)] if error else []


async def test_anything_that_the_users_code_raises_in_the_host_ends_its_job_alone(own_pool, tmp_path):
    def fail(*_):
        raise kind

    def numbers():
        yield 1
        fail()

    async def later():
        yield 1
        fail()

    class Broken(aiomr.Format):
        def splittable(self, path):
            fail()

    class Unsized(list):
        def __len__(self):
            fail()

    (tmp_path / "in").touch()
    noisy = Job(lambda _: logging.getLogger("hangs.filtered").warning("odd") or time.sleep(600))
    endless, policy = Job(lambda _: time.sleep(600)), aiomr.Speculation(policy=fail)
    logging.getLogger("hangs.filtered").addFilter(fail)
    for kind in ODD:
        ways = [(PASS, source, {}) for source in (items(numbers()), items(later()), Broken(tmp_path))]
        ways += [(PASS, items(Unsized()), {}), (endless, items([1]), {"progress": fail})]
        if kind in (SystemExit, OSError):  # each of these costs a worker
            ways += [(noisy, items([1]), {}), (endless, items([1]), {"speculation": policy})]
        for job, source, options in ways:
            with pytest.raises((aiomr.Error, OSError)) as caught:
                await own_pool.run(job, source, **options)
            assert kind in causes(caught.value)
    assert list(await own_pool.run(PASS, items([5]))) == [(5, 1)]


def test_a_blocked_caller_gets_its_own_exit_back(pool):
    def numbers():
        yield 1
        raise SystemExit(3)

    with pytest.raises((SystemExit, aiomr.InputError)):
        pool.run_sync(PASS, items(numbers()))
    assert list(pool.run_sync(PASS, items([5]))) == [(5, 1)]


@pytest.mark.parametrize("backend", ["local", "inline"])
async def test_log_records_are_handled_in_the_context_of_the_jobs_caller(backend):
    request, seen = contextvars.ContextVar("request"), []
    logging.getLogger(name := f"hangs.{backend}").addFilter(lambda record: seen.append((record.msg, request.get())))

    async def serve(label):
        request.set(label)
        await pool.run(Job(lambda _: logging.getLogger(name).warning(label)), items(range(100)))

    async with aiomr.Pool(workers=2, backend=backend) as pool:
        await asyncio.gather(serve("a"), serve("b"))
    assert sorted(seen) == [("a", "a")] * 100 + [("b", "b")] * 100


async def test_a_progress_callback_is_told_done_once_however_slow_it_is(own_pool):
    phases = []

    async def slowly(progress):
        phases.append(progress.phase)
        await asyncio.sleep(0.05)

    await own_pool.run(Job(lambda _: time.sleep(0.1)) | PASS, items([1]), progress=slowly)
    assert (phases.count("done"), phases[-1]) == (1, "done")


FORKS = {
    "blocking": """
        with aiomr.Pool(workers=1) as pool:
            if not (child := os.fork()):
                signal.alarm(20)
                try:
                    pool.run_sync(job, aiomr.items([1]))
                except aiomr.UsageError as error:
                    assert "forked" in str(error) and list(aiomr.run_sync(job, aiomr.items([1]), workers=1))
                    sys.exit(7)
            status = os.waitpid(child, 0)[1]
            result = pool.run_sync(job, aiomr.items([1]))
    """,
    "async": """
        async def main():
            async with aiomr.Pool(workers=1) as pool:
                running = pool.submit(job, aiomr.items([1]))
                await asyncio.sleep(0.1)
                if not (child := os.fork()):
                    signal.alarm(20)
                    try:
                        pool.submit(job, aiomr.items([1]))
                    except aiomr.UsageError:
                        await pool.close()
                        os._exit(7)  # asyncio's own clean-up would spoil the parent's loop
                return os.waitpid(child, 0)[1], await running
        status, result = asyncio.run(main())
    """,
}


@pytest.mark.parametrize("way", FORKS)
def test_a_fork_of_the_host_can_exit_and_harms_nothing(way, tmp_path):
    head = """
        import asyncio, os, signal, sys, time, aiomr
        job = aiomr.Job(lambda n: time.sleep(0.3) or [(n, n)])
    """
    tail = "    print(os.waitstatus_to_exitcode(status), list(result), result.stats.retries)"
    assert run_script(tmp_path, head + FORKS[way] + tail)[0] == "7 [(1, 1)] 0\n"


def test_a_slow_async_call_does_not_repeat_the_others(pool, tmp_path):
    async def call(number):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        await asyncio.sleep(3 if number == 5 else 0.05)

    assert pool.run_sync(Job(call), items(range(400))).stats.backups == 0
    assert os.path.getsize(tmp_path / "calls") == 400


async def test_a_large_split_of_async_items_is_not_held_in_the_host(own_pool):
    async def wide():
        for number in range(1000):
            yield [f"{number}".ljust(100_000)]

    tracemalloc.start()
    try:
        result = await own_pool.run(Job(lambda row: [(0, len(row[0]))], aiomr.Sum()), items(wide()), split_size=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (await result.to_dict(), result.stats.map_tasks) == ({0: 10**8}, 1 + result.stats.splits)
    assert peak < 30e6
