"""What workers cost: a small job from cold and on a warm pool, replacing a killed worker, and a sort on many workers.

python -m benchmarks.startup [cold] [warm] [replacement] [sort] [--against CHECKOUT] [--many 32]

--against names another checkout of aiomr, which takes turns with this one in the cold and warm cases.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

import aiomr
from aiomr.scheduler.core import Scheduler
from aiomr.scheduler.events import WorkerReady
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table, worker_processes
from benchmarks.peers.ours import JOBS

HERE = Path(__file__).resolve().parent.parent
IMPORTS = "import numpy, pyarrow.compute"
SMALL_JOB = """
import aiomr
def words(line):
    for word in line.split():
        yield word, 1
job = aiomr.Job(words, aiomr.Sum())
lines = [f"line {number} of a small job" for number in range(100)]
"""
COLD = """
assert aiomr.run_sync(job, aiomr.items(lines), workers={workers}).to_dict()["job"] == 100
"""
COLD_WITH_A_TASK_EACH = """
shares = [" ".join(lines[first::{workers}]) for first in range({workers})]
result = aiomr.run_sync(job, aiomr.items(shares), workers={workers}, split_size=1)
assert result.to_dict()["job"] == 100 and result.stats.map_tasks == {workers}
"""
WARM = """
import asyncio, statistics, time
async def main():
    times = []
    async with aiomr.Pool(workers={workers}) as pool:
        for _ in range({jobs}):
            start = time.perf_counter()
            async with await pool.run(job, aiomr.items(lines)) as result:
                assert (await result.to_dict())["job"] == 100
            times.append(time.perf_counter() - start)
    print(statistics.median(times))
asyncio.run(main())
"""


def python(program, checkout=HERE):
    """Run a program in a fresh process that imports aiomr from `checkout`, and return what it printed."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.check_output([sys.executable, "-c", program], cwd=checkout, env=environment)


def cold(checkouts, options):
    programs = {
        f"{WORKERS} workers": COLD.format(workers=WORKERS),
        f"{options.many} workers and tasks": COLD_WITH_A_TASK_EACH.format(workers=options.many),
    }
    runs = {IMPORTS: partial(seconds, python, IMPORTS)}
    for case, program in programs.items():
        for name, checkout in checkouts.items():
            runs[f"{case}, {name}"] = partial(seconds, python, SMALL_JOB + program, checkout)
    times = alternate(runs, 2 * options.repeats - 1)
    rows = [[name, f"{taken:.3f}", taken / times[IMPORTS]] for name, taken in times.items()]
    table(["A 100-line job, from process start to exit", "seconds", "times the imports"], rows)


def warm(checkouts, options):
    program = SMALL_JOB + WARM.format(workers=WORKERS, jobs=max(5, int(200 * options.scale)))

    def median_of_one_pool(checkout):
        return float(python(program, checkout))

    times = alternate({name: partial(median_of_one_pool, path) for name, path in checkouts.items()}, options.repeats)
    rows = [[name, 1000 * taken, taken / times["this checkout"]] for name, taken in times.items()]
    table(["A 100-line job on a warm pool", "ms", "times this checkout's"], rows)


async def seconds_to_replace():
    """From a busy worker's SIGKILL until the scheduler hears that a new worker is ready."""
    ready, step = asyncio.get_running_loop().create_future(), Scheduler.step

    def watched_step(scheduler, event, now):
        if isinstance(event, WorkerReady) and not ready.done():
            ready.set_result(time.perf_counter())
        return step(scheduler, event, now)

    async with aiomr.Pool(workers=WORKERS) as pool:
        pool.submit(aiomr.Job(time.sleep), aiomr.items([60] * WORKERS), split_size=1)
        await asyncio.sleep(0.3)
        victim = worker_processes()[0]
        with mock.patch.object(Scheduler, "step", watched_step):
            start = time.perf_counter()
            victim.kill()
            return await asyncio.wait_for(ready, 30) - start


def replacement(_, options):
    taken = statistics.median(asyncio.run(seconds_to_replace()) for _ in range(options.repeats))
    print(f"A killed worker's replacement is ready after {1000 * taken:.0f} ms.\n")


def cpu_seconds():
    """The CPU time so far of this process and all its descendants, including those that have been reaped."""
    host = psutil.Process()
    times = [process.cpu_times() for process in (host, *host.children(recursive=True))]
    return sum(each.user + each.system + each.children_user + each.children_system for each in times)


def sort_cpu(workers, source):
    """The CPU seconds of the sort alone, and with the start of its pool."""
    before = cpu_seconds()
    with tempfile.TemporaryDirectory() as folder, aiomr.Pool(workers=workers) as pool:
        started = cpu_seconds()
        pool.run_sync(JOBS["own"]["sort"], source, output=Path(folder, "out"))
        ended = cpu_seconds()
    return ended - started, ended - before


def sort(_, options):
    source, runs = data.made("records.tsv", options.scale), {WORKERS: [], options.many: []}
    for _ in range(options.repeats):
        for workers, found in runs.items():
            found.append(sort_cpu(workers, source))
    few, many = (map(statistics.median, zip(*runs[workers])) for workers in (WORKERS, options.many))
    rows = [[name, a, b, b / a] for name, a, b in zip(("on a started pool", "with the pool's start"), few, many)]
    title = f"CPU seconds to sort {source.stat().st_size / 1e6:.0f} MB"
    table([title, f"{WORKERS} workers", f"{options.many} workers", "ratio"], rows)


CASES = {"cold": cold, "warm": warm, "replacement": replacement, "sort": sort}


def main():
    options, checkouts = arguments(__doc__, against="", many=32), {"this checkout": HERE}
    if options.against:
        other = checkouts["the other checkout"] = Path(options.against).resolve()
        if not (other / "aiomr").is_dir():
            raise SystemExit(f"--against needs a checkout of aiomr, but {other} has no aiomr folder")
    for checkout in checkouts.values():
        python(SMALL_JOB + COLD.format(workers=1), checkout)  # so that no timed run compiles bytecode
    for name in options.only or CASES:
        CASES[name](checkouts, options)


if __name__ == "__main__":
    main()
