"""aiomr as a guest: how long it holds up the host's loop, how it shares a pool, how it streams, and what it leaks.

The sections are latency, throughput, flat, sharing, leaks and heap. Name some to run only those.
"""

import asyncio
import gc
import inspect
import itertools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

import psutil
import uvloop

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table, worker_processes
from benchmarks.peers.ours import JOBS

WORDCOUNT = JOBS["aggregators"]["wordcount"]
LINES = [f"line {number} of a small job" for number in range(100)]
TICK = 0.005
TICKER = "ticker late, ms"
USAGE = ["host, MB", "a worker, MB", "descriptors", "scratch entries", "scratch, MB"]
CHUNKSIZES = (1024, 4096, 16384, 65536, 262144)


async def worst_delay(work):
    """How late a 5 ms ticker ran at worst while `work` did, in ms."""
    task, worst = asyncio.ensure_future(work), 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(TICK)
        worst = max(worst, time.perf_counter() - start - TICK)
    await task
    return 1000 * worst


async def large_jobs(scale):
    """Starting workers, a sort to files, a word count read back, a crash, and closing."""
    with tempfile.TemporaryDirectory() as folder:
        async with aiomr.Pool(workers=WORKERS) as pool:
            sort, crash = JOBS["aggregators"]["sort"], aiomr.faults.Crash(task="map-1")
            await pool.run(sort, data.made("records.tsv", scale), output=f"{folder}/out", faults=crash)
            async with await pool.run(WORDCOUNT, data.made("text.txt", scale)) as counts:
                async for _ in counts:
                    pass
        await asyncio.to_thread(subprocess.run, ["rm", "-r", f"{folder}/out"])


async def small_job(pool, copies=1):
    async with await pool.run(WORDCOUNT, aiomr.items(LINES * copies)) as result:
        counts = await result.to_dict()
    assert (counts["job"], counts["7"], len(counts)) == (100 * copies, copies, 105)


def same(record):
    return record


async def latency(options):
    """From a record's arrival to its result, for a source that gives one every 20 ms and then blocks."""
    count = max(int(50 * options.scale), 5)

    def plain():
        for _ in range(count):
            yield time.perf_counter()
            time.sleep(0.02)

    async def awaited():
        for _ in range(count):
            yield time.perf_counter()
            await asyncio.sleep(0.02)

    async def through_stream(source):
        waits.extend([time.perf_counter() - sent async for sent in pool.stream(aiomr.Map(same), aiomr.items(source))])

    def through_stream_sync(source):
        waits.extend(time.perf_counter() - sent for sent in pool.stream_sync(aiomr.Map(same), aiomr.items(source)))

    rows = []
    async with aiomr.Pool(workers=WORKERS) as pool:
        for source, way in itertools.product((plain, awaited), ("stream", "stream_sync")):
            waits = []
            work = through_stream(source()) if way == "stream" else asyncio.to_thread(through_stream_sync, source())
            late = await worst_delay(work)
            rows.append([f"{source.__name__}, {way}", 1000 * statistics.median(waits), 1000 * max(waits), late])
    table(["Arrival to result", "median, ms", "worst, ms", TICKER], rows)


def doubled(number):
    return 2 * number


def swapped(pair):
    return pair[1], pair[0]


def priced(order):
    return {"id": order["id"], "total": order["count"] * 2.5}


CASES = {
    "ints from a range": (doubled, range),
    "ints from a generator": (doubled, lambda count: (n for n in range(count))),
    "tuples from a generator": (swapped, lambda count: ((n, n / 2) for n in range(count))),
    "dicts from a generator": (priced, lambda count: ({"id": n, "count": n & 7} for n in range(count))),
}


def drain(records):
    for _ in records:
        pass


def throughput(options):
    """Ten million ints, or a tenth as many tuples or dicts, on warm workers. The consumer is an empty loop."""

    async def consume(function, records):
        async for _ in pool.stream(aiomr.Map(function), aiomr.items(records)):
            pass

    def by_stream(function, make):
        return seconds(lambda: delays.append(loop.run(worst_delay(consume(function, make())))))

    def by_stream_sync(function, make):
        return seconds(drain, blocking.stream_sync(aiomr.Map(function), aiomr.items(make())))

    def by_imap(function, make, chunksize):
        return seconds(drain, peer.imap(function, make(), chunksize))

    rows = []
    with multiprocessing.Pool(WORKERS) as peer, aiomr.Pool(workers=WORKERS) as blocking, asyncio.Runner() as loop:
        pool = loop.run(aiomr.Pool(workers=WORKERS).start())
        for name, (function, source) in CASES.items():
            count, delays = int((10_000_000 if function is doubled else 1_000_000) * options.scale), []
            make, sample = partial(source, count), partial(source, count // 5)
            best = min(CHUNKSIZES, key=lambda size: min(by_imap(function, sample, size) for _ in range(2)))
            contenders = {"imap": partial(by_imap, chunksize=best), "stream": by_stream, "sync": by_stream_sync}
            times = alternate({way: partial(run, function, make) for way, run in contenders.items()}, options.repeats)
            rows.append([f"{count:,} {name}", best, *times.values(), max(delays)])
        loop.run(pool.close())
    table(["Seconds", "best chunksize", "Pool.imap", "stream", "stream_sync", TICKER], rows)


def usage(scratch):
    """The memory of the host and of its largest worker, the host's descriptors, and the scratch's entries and size."""
    host, entries, size = psutil.Process(), 0, 0
    for folder, folders, files in os.walk(scratch):
        entries += len(folders) + len(files)
        for file in files:
            with suppress(FileNotFoundError):
                size += Path(folder, file).stat().st_size
    workers = max(worker.memory_info().rss for worker in worker_processes())
    return [host.memory_info().rss / 1e6, workers / 1e6, host.num_fds(), entries, size / 1e6]


async def flat(options):
    """An endless stream, once in splits of the size that it chooses, and once with a task for each record."""
    rows = []
    for count, settings in ((10_000_000, {}), (2000, {"split_size": 1})):
        step = max(int(count * options.scale) // 4, 1)
        with tempfile.TemporaryDirectory() as scratch:
            async with (
                aiomr.Pool(workers=WORKERS, scratch=scratch) as pool,
                aclosing(pool.stream(aiomr.Map(same), aiomr.items(itertools.count(1)), **settings)) as stream,
            ):
                async for number in stream:
                    if number % step == 0:
                        rows.append([f"after {number:,} {'tasks' if settings else 'records'}", *usage(scratch)])
                        if number == 4 * step:
                            break
    table(["An endless stream", *USAGE], rows)


def spin(_):
    until = time.thread_time() + 0.005
    while time.thread_time() < until:
        pass


async def sharing(options):
    """A small job behind long ones that have had time to take every worker."""

    async def timed():
        start = time.perf_counter()
        await small_job(pool)
        waits.append(time.perf_counter() - start)

    rows = []
    for name, jobs, function, records in (
        ("five that compute for 5 ms a record", 5, spin, range(100_000)),
        ("five that sleep for 100 ms a record", 5, time.sleep, [0.1] * 5000),
        ("one that sleeps for a minute a record", 1, time.sleep, [60] * 100),
    ):
        async with aiomr.Pool(workers=WORKERS) as pool:
            waits, delays = [], []
            for _ in range(jobs):
                pool.submit(aiomr.Map(function), aiomr.items(records))
            for _ in range(options.repeats):
                await asyncio.sleep(0.7)
                delays.append(await worst_delay(timed()))
        rows.append([name, statistics.median(waits), max(waits), max(delays)])
    table(["A small job behind", "median, s", "worst, s", TICKER], rows)


async def leaks(options):
    def settled():
        gc.collect()
        return usage(scratch)

    scale = options.scale
    with tempfile.TemporaryDirectory() as scratch:
        async with aiomr.Pool(workers=WORKERS, scratch=scratch) as pool:
            start = time.perf_counter()
            await asyncio.gather(*(small_job(pool, copies) for copies in range(1, 201)))
            print(f"200 concurrent jobs all gave the right answer, in {time.perf_counter() - start:.2f} s.")

            rows = [["at the start", *settled()]]
            for done in range(1, int(2000 * scale) + 1):
                await small_job(pool)
                if done % int(1000 * scale) == 0:
                    rows.append([f"after {done:,} jobs", *settled()])
    print()
    table(["", *USAGE], rows)


def heap(options):
    for name in ("records.tsv", "text.txt"):
        data.made(name, options.scale)
    held = [bytes([n % 256]) * 2000 for n in range(int(1_000_000 * options.scale))]
    rows = []
    for name, run in (("asyncio", asyncio.run), ("uvloop", uvloop.run)):
        busy = [run(worst_delay(large_jobs(options.scale))) for _ in range(options.repeats)]
        rows.append([name, statistics.median(busy), max(busy), run(worst_delay(asyncio.sleep(2)))])
    table(
        [f"Ticker delay with a {len(held) * 2000 / 1e9:g} GB heap, ms", "worst of a run", "worst of all", "idle"], rows
    )


def main():
    options = arguments(__doc__)
    for section in (latency, throughput, flat, sharing, leaks, heap):
        if section.__name__ in options.only or not options.only:
            asyncio.run(section(options)) if inspect.iscoroutinefunction(section) else section(options)


if __name__ == "__main__":
    main()
