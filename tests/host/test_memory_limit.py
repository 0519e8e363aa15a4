"""`memory_limit` kills a worker that grows too large, and fails only its own job."""

import asyncio
import os
import random
import subprocess
import sys
import time

import pytest

import aiomr

LIMIT, TOO_MUCH = "160MiB", 200 << 20


@pytest.fixture(scope="module")
def pool():
    with aiomr.Pool(workers=1, worker_memory="1MiB") as shared:
        yield shared


def hog():
    held = b"x" * TOO_MUCH
    time.sleep(60)
    return held


def failure(pool, job, source, **settings):
    with pytest.raises(aiomr.TaskFailed, match=r"passed the memory_limit of 160MiB.*raise memory_limit") as caught:
        pool.run_sync(job, source, memory_limit=LIMIT, **settings)
    return caught.value


@pytest.mark.parametrize("settings", [{}, {"max_attempts": 1}, {"skip_bad_records": 5}])
def test_the_line_is_named_and_no_call_is_repeated(pool, tmp_path, settings):
    (tmp_path / "in").write_text("a\nb\nbig\nc\n")

    class Mapper:
        def setup(self):
            self.log("setup")

        def log(self, what):
            with open(tmp_path / "calls", "a") as file:
                print(what, file=file)

        def __call__(self, line):
            self.log(line)
            held = []
            while line == "big" and len(held) < 400:
                held.append(b"x" * (1 << 20))
            time.sleep(60 * bool(held))
            yield line, 1

    error = failure(pool, aiomr.Job(Mapper(), aiomr.Sum()), tmp_path / "in", **settings)

    assert (error.path, error.place, error.full_record) == (str(tmp_path / "in"), "line 3", "big")
    assert (tmp_path / "calls").read_text().split() == ["setup", "a", "b", "big"]


def test_one_call_that_holds_the_gil(pool):
    def grow(n):
        # The list's 240 MB are filled, and then summed for ever, without the GIL once being released.
        return sum(itertools.chain.from_iterable(itertools.repeat([0] * n)) if n else ())

    import itertools

    assert failure(pool, aiomr.Map(grow), aiomr.items([0, 30_000_000, 0])).full_record == 30_000_000


@pytest.mark.parametrize("seed", range(2))
def test_any_record_or_key_is_named(pool, seed):
    bad = random.Random(seed).randrange(30_000)
    source = aiomr.items(range(30_000))

    def reducer(key, values):
        yield key, hog() if key == bad else sum(values)

    steps = aiomr.Filter(lambda n: n >= 0) | aiomr.Map(lambda n: hog() if n == bad else n)
    assert failure(pool, steps, source, split_size=7000).full_record == bad
    error = failure(pool, aiomr.Job(lambda n: [(n, 1)], reducer), source, partitions=2)
    assert (error.key, error.full_key, error.record) == (repr(bad), bad, None)


def test_the_async_call_that_was_running_is_named(pool):
    async def fetch(n):
        await asyncio.sleep(0.01)
        return hog() if n == 3 else n

    assert failure(pool, aiomr.Map(fetch), aiomr.items(range(20)), split_size=20).full_record == 3


def test_a_batch_is_named(pool):
    error = failure(
        pool, aiomr.Map(aiomr.batched(lambda batch: hog())), aiomr.items([{"n": 1}, {"n": 2}]), split_size=2
    )
    assert error.record == "{'n': 1} and 1 more"


def test_a_child_process_counts(pool):
    command = [sys.executable, "-c", f"import time; held = b'x' * {TOO_MUCH}; time.sleep(60)"]
    assert failure(pool, aiomr.Map(lambda n: subprocess.call(command)), aiomr.items([7])).full_record == 7


def test_pages_that_forks_share_count_once(pool):
    def fork(n):
        children = []
        for _ in range(n):
            children.append(os.fork() or (time.sleep(0.1), os._exit(0)))
        return [os.waitpid(child, 0)[1] for child in children]

    assert list(pool.run_sync(aiomr.Map(fork), aiomr.items([8]), memory_limit=LIMIT)) == [[0] * 8]


def test_what_another_job_left_does_not_count(pool):
    def leak(_):
        __import__("json").leaked = b"x" * TOO_MUCH
        return os.getpid()

    def pid(_):
        time.sleep(0.05)
        return os.getpid()

    [fat] = pool.run_sync(aiomr.Map(leak), aiomr.items([0]))
    assert list(pool.run_sync(aiomr.Map(pid), aiomr.items([0]))) == [fat]
    result = pool.run_sync(aiomr.Map(pid), aiomr.items([0]), memory_limit=LIMIT, max_attempts=1)
    assert list(result) != [fat]
    assert [attempt.outcome for attempt in result.history.attempts] == ["committed"]


async def test_only_its_own_job_fails():
    async def double(n):
        await asyncio.sleep(0.001)
        return 2 * n

    async with aiomr.Pool(workers=2) as pool:
        settings = {"memory_limit": LIMIT, "max_attempts": 1, "split_size": 10}
        good = pool.submit(aiomr.Map(double), aiomr.items(range(200)), **settings)
        with pytest.raises(aiomr.TaskFailed, match="memory_limit"):
            await pool.run(aiomr.Map(lambda n: hog()), aiomr.items(range(30)), **settings)
        assert [n async for n in await good] == list(range(0, 400, 2))


def test_a_record_that_crashes_its_worker_is_still_skipped(pool):
    step = aiomr.Map(lambda n: os._exit(1) if n == 2 else n)
    result = pool.run_sync(step, aiomr.items(range(4)), memory_limit=LIMIT, skip_bad_records=1)
    assert list(result) == [0, 1, 3]


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        (aiomr.Map(repr), {"memory_limit": "1GiB", "backend": "inline"}, "needs a worker process to kill"),
        (aiomr.Map(repr), {"memory_limit": 500}, "500 bytes is too low.*Give 128MiB or more$"),
        (aiomr.Job(None, aiomr.Sum()), {"memory_limit": "300MiB"}, "384MiB or more, or lower worker_memory="),
        (aiomr.Map(repr), {"memory_limit": "lots"}, "memory_limit='lots' will not do"),
        (aiomr.Map(repr), {"memory_limit": 0}, "memory_limit"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(job, settings, message):
    with pytest.raises(aiomr.UsageError, match=message):
        aiomr.run_sync(job, aiomr.items([1]), **settings)
