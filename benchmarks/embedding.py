"""aiomr as a guest: how long it holds up the host's loop, how it shares a pool, and what it leaks."""

import asyncio
import gc
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, arguments, table, worker_processes
from benchmarks.peers.ours import JOBS

WORDCOUNT = JOBS["aggregators"]["wordcount"]
LINES = [f"line {number} of a small job" for number in range(100)]
TICK = 0.005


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


async def shared_pool(scale):
    def usage():
        gc.collect()
        host = psutil.Process()
        workers = max(worker.memory_info().rss for worker in worker_processes())
        return [host.memory_info().rss / 1e6, workers / 1e6, host.num_fds(), len(list(Path(scratch).rglob("*")))]

    with tempfile.TemporaryDirectory() as scratch:
        async with aiomr.Pool(workers=WORKERS, scratch=scratch) as pool:
            huge = pool.submit(aiomr.Job(time.sleep), aiomr.items([60] * 100))
            await asyncio.sleep(0.5)
            start = time.perf_counter()
            await small_job(pool)
            print(f"A small job behind a huge one ends in {time.perf_counter() - start:.2f} s.")
            huge.cancel()

            start = time.perf_counter()
            await asyncio.gather(*(small_job(pool, copies) for copies in range(1, 201)))
            print(f"200 concurrent jobs all gave the right answer, in {time.perf_counter() - start:.2f} s.")

            rows = [["at the start", *usage()]]
            for done in range(1, int(2000 * scale) + 1):
                await small_job(pool)
                if done % int(1000 * scale) == 0:
                    rows.append([f"after {done:,} jobs", *usage()])
    print()
    table(["", "host, MB", "a worker, MB", "descriptors", "scratch entries"], rows)


def main():
    options = arguments(__doc__)
    asyncio.run(shared_pool(options.scale))

    for name in ("records.tsv", "text.txt"):
        data.made(name, options.scale)
    heap = [bytes([n % 256]) * 2000 for n in range(int(1_000_000 * options.scale))]
    rows = []
    for name, run in (("asyncio", asyncio.run), ("uvloop", uvloop.run)):
        busy = [run(worst_delay(large_jobs(options.scale))) for _ in range(options.repeats)]
        rows.append([name, statistics.median(busy), max(busy), run(worst_delay(asyncio.sleep(2)))])
    table(
        [f"Ticker delay with a {len(heap) * 2000 / 1e9:g} GB heap, ms", "worst of a run", "worst of all", "idle"], rows
    )


if __name__ == "__main__":
    main()
