"""Inside a worker: values that are read late, long ranks, trouble that is no record's fault, and signs of progress."""

import asyncio
import errno
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiomr
from aiomr import Job, Sum, items
from aiomr.worker import cursor, feeds


def two_keys(count):
    for number in range(count):
        yield "a", number
        yield "b", number


class Later:
    """Reads one value in the call, and the rest in `finish`."""

    def setup(self):
        self.kept = []

    def __call__(self, key, values):
        self.kept.append((key, next(values), values))

    def finish(self):
        return [(key, [first, *values]) for key, first, values in reversed(self.kept)]


class InThreads:
    def setup(self):
        self.threads, self.futures = ThreadPoolExecutor(2), {}

    async def __call__(self, key, values):
        self.futures[key] = self.threads.submit(list, values)

    def finish(self):
        with self.threads:
            return [(key, future.result()) for key, future in self.futures.items()]


@pytest.mark.parametrize("count", [3, 100_000])
@pytest.mark.parametrize("sort_values", [None, True])
@pytest.mark.parametrize("reducer", [Later, InThreads])
def test_values_that_are_read_late_are_whole(pool, reducer, sort_values, count):
    job = Job(two_keys, reducer(), **{"sort_values": True} if sort_values else {})
    assert pool.run_sync(job, items([count]), partitions=1).to_dict() == {key: list(range(count)) for key in "ab"}


def test_ranks_that_outgrow_memory_give_the_same_order():
    def padded(number):
        return str(99 - number).rjust(20_000, "0")

    pairs = [(number % 100, number * 37 % 71) for number in range(600)]
    job = Job(lambda _: pairs, lambda key, values: [(key, list(values))], sort_key=padded, sort_values=padded)
    with aiomr.Pool(workers=1, worker_memory="16MiB") as pool:
        found = list(pool.run_sync(job, items([0]), partitions=1))
    expected = [(key, sorted((v for k, v in pairs if k == key), reverse=True)) for key in reversed(range(100))]
    assert found == expected


def limit(kind, most):
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def many_pairs(kind):
    limit(kind, {resource.RLIMIT_FSIZE: 100_000, resource.RLIMIT_NOFILE: 3}[kind])
    return [("a", 1)] * 100_000


async def many_pairs_later(kind):
    return many_pairs(kind)


@pytest.mark.parametrize(
    ("mapper", "kind"),
    [
        (many_pairs, resource.RLIMIT_FSIZE),
        (many_pairs_later, resource.RLIMIT_FSIZE),
        (many_pairs, resource.RLIMIT_NOFILE),
    ],
)
def test_trouble_with_scratch_is_not_a_bad_record(tmp_path, mapper, kind):
    with pytest.raises(aiomr.TaskFailed, match=f"the scratch folder {tmp_path}") as caught:
        aiomr.run_sync(
            Job(mapper, Sum()), items([kind]), workers=1, scratch=tmp_path, skip_bad_records=9, max_attempts=1
        )
    assert caught.value.record is None


@pytest.mark.parametrize("wrap", [lambda mapper: mapper, aiomr.batched])
@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])
def test_a_shortage_inside_the_mapper_is_not_a_bad_record(pool, wrap, error):
    def mapper(_):
        raise error

    with pytest.raises(aiomr.TaskFailed, match="the scratch folder"):
        pool.run_sync(Job(wrap(mapper)), items([1]), skip_bad_records=9, max_attempts=1)


@pytest.mark.parametrize("then", ["goes on", "raises"])
def test_a_reducer_cannot_swallow_a_failure_to_fetch_its_values(then):
    def reducer(key, values):
        count = 0
        limit(resource.RLIMIT_NOFILE, 3)
        try:
            for _ in values:
                count += 1
        except BaseException:
            if then == "raises":
                raise ValueError from None
        finally:
            limit(resource.RLIMIT_NOFILE, 256)
        yield key, count

    job = Job(lambda _: ((0, "x" * 1000) for _ in range(10_000)), reducer)
    with pytest.raises(aiomr.TaskFailed, match="too many files are open to work in the scratch folder"):
        aiomr.run_sync(job, items([0]), workers=1, max_attempts=1)


STEPS = 30


def slow(value):
    time.sleep(0.1)
    return value


def ones(_):
    return [(0, 1)] * STEPS


def slow_total(key, values):
    yield key, sum(map(slow, values))


def slow_start(key, values):
    yield key, sum(slow(next(values)) for _ in range(STEPS))


async def slow_total_later(key, values):
    return [(key, sum([await asyncio.sleep(0.1, value) for value in values]))]


def slow_pairs(_):
    for _ in range(STEPS):
        yield 0, slow(1)


async def staggered(number):
    await asyncio.sleep(0.1 * (STEPS - number))
    return [(0, 1)]


SLOW_JOBS = {
    "reducer": Job(ones, slow_total),
    "reducer of a large group": Job(lambda _: [(0, 1)] * 100_000, slow_start),
    "async reducer": Job(ones, slow_total_later),
    "combiner": Job(ones, aiomr.identity, combiner=slow_total),
    "aggregator": Job(ones, aiomr.Associative(lambda a, b: slow(a + b))),
    "sort_values": Job(ones, lambda key, values: [(key, sum(values))], sort_values=slow),
    "sort_key": Job(lambda _: [(n, 1) for n in range(STEPS)], Sum(), sort_key=slow),
    "mapper": Job(slow_pairs, Sum()),
}


async def test_slow_steps_through_one_key_or_record_are_progress():
    """Each job sleeps for 3 seconds in all, so they run side by side."""
    settings = {"task_timeout": 2, "max_attempts": 1, "speculation": False, "partitions": 1}
    async with aiomr.Pool(workers=len(SLOW_JOBS) + 2) as pool:
        runs = {name: pool.run(job, items([0]), **settings) for name, job in SLOW_JOBS.items()}
        runs["skipping"] = pool.run(Job(slow_pairs, Sum()), items([0]), skip_bad_records=1, **settings)
        runs["async mapper"] = pool.run(Job(staggered, Sum()), items(range(STEPS)), split_size=STEPS, **settings)
        totals = {}
        for name, end in zip(runs, await asyncio.gather(*runs.values(), return_exceptions=True)):
            totals[name] = end if isinstance(end, BaseException) else sum((await end.to_dict()).values())
    assert totals == dict.fromkeys(runs, STEPS)


@pytest.mark.parametrize("has_gil", [cursor.HAS_GIL, False])
def test_an_interrupted_cursor_gives_each_item_once(monkeypatch, has_gil):
    monkeypatch.setattr(cursor, "HAS_GIL", has_gil)
    pass_, seen, done = cursor.Cursor(list(range(50_000)), 0, 1), [], threading.Event()

    def pester():
        while not done.wait(0.0001):
            pass_.interrupt()

    (thread := threading.Thread(target=pester)).start()
    try:
        while True:
            for item in pass_.iterator:
                seen.append(item)
                if item % 10_000 == 0:
                    pass_.interrupt()
            if not pass_.resume():
                break
    finally:
        done.set()
        thread.join()
    assert seen == list(range(50_000))


def test_the_formats_that_give_plain_data_are_listed_by_their_real_modules():
    assert (type(aiomr.text("a")).__module__, type(aiomr.jsonl("a")).__module__) == (*feeds._PLAIN_RECORDS,)
