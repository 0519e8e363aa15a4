"""Slow workers, skew, stopped and starved processes, a death and a cancellation, on real processes.

python -m benchmarks.stragglers [policies] [recovery] [skew] [stopped] [competitor] [healthy] [--policy NAME]
"""

import asyncio
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import aiomr
from aiomr import Speculation, faults, policies
from benchmarks.harness import WORKERS, alternate, arguments, table, worker_processes

TASKS, RECORDS = 8, 8000
COSTLY = 20
POLICIES = {
    "default": Speculation(),
    "off": False,
    "Hadoop": Speculation(policy=policies.Hadoop(), wait_after_backup=15, wait_after_none=1),
    "LATE": Speculation(policy=policies.Late()),
    "Spark": Speculation(policy=policies.Spark()),
}


def burn(cost):
    """The mapper. Each record is the CPU seconds that it takes."""
    until = time.thread_time() + cost
    while time.thread_time() < until:
        pass
    yield 0, 1


JOB = aiomr.Job(burn, aiomr.Sum())


def timed(pool, job, records, expected, seen=None, **settings):
    """Run a job, check its answer, add its history to `seen`, and return its seconds."""
    start = time.perf_counter()
    result = pool.run_sync(job, aiomr.items(records), **settings)
    taken = time.perf_counter() - start
    assert result.to_dict() == expected
    if seen is not None:
        seen.append(result.history)
    return taken


def run(costs, speculation, fault=None, seen=None):
    with aiomr.Pool(workers=WORKERS) as pool:
        return timed(
            pool, JOB, costs, {0: RECORDS}, seen, split_size=RECORDS // TASKS, speculation=speculation, faults=fault
        )


@contextmanager
def warm_pool(workers=WORKERS):
    with aiomr.Pool(workers=workers) as pool:
        pool.run_sync(JOB, aiomr.items([0.001] * 20 * workers))
        yield pool


def effort(histories):
    """The median backups, splits and wasted seconds of some runs."""
    figures = [(each.stats.backups, each.stats.splits, each.stats.wasted_seconds) for each in histories]
    return [statistics.median_low(column) for column in zip(*figures)]


EFFORT = ["Backups", "Splits", "Wasted seconds"]


async def seconds_to_stop():
    """From `cancel()` until the worker, which is inside a C call, has gone."""
    async with aiomr.Pool(workers=WORKERS) as pool:
        running = pool.submit(aiomr.Job(lambda n: [(pow(3, n), 1)]), aiomr.items([10**9] * WORKERS))
        await asyncio.sleep(0.5)
        busy = worker_processes()
        start = time.perf_counter()
        running.cancel()
        while any(worker.is_running() for worker in busy):
            await asyncio.sleep(0.001)
        return time.perf_counter() - start


def under_each_policy(options):
    cpu = 5.0 * WORKERS * options.scale
    even = [cpu / RECORDS] * RECORDS
    unit = cpu / RECORDS * TASKS / (TASKS - 1 + COSTLY)
    skewed = [unit * (COSTLY if record * TASKS // RECORDS == 3 else 1) for record in range(RECORDS)]
    scenarios = {
        "one slow worker": (even, faults.SlowWorker(task="map-0")),
        "slow replacements too": (even, faults.SlowWorker(task="map-0", replacements=True)),
        "one split 20x costlier": (skewed, None),
        "no straggler": (even, None),
    }
    healthy = statistics.median(run(even, False) for _ in range(options.repeats))
    print(f"The healthy job, with speculation off, takes {healthy:.2f} s. Times below are multiples of that.\n")
    rows = []
    for name in [options.policy] if options.policy else POLICIES:
        calm = []
        contenders = {
            scenario: lambda c=costs, f=fault, s=scenario, p=POLICIES[name], calm=calm: run(
                c, p, f, calm if s == "no straggler" else None
            )
            for scenario, (costs, fault) in scenarios.items()
        }
        times = alternate(contenders, options.repeats)
        waste = max(history.stats.wasted_cpu_seconds / history.stats.cpu_seconds for history in calm)
        rows.append([name, *(each / healthy for each in times.values()), f"{waste:.1%}"])
    table(["Policy", *scenarios, "CPU wasted with no straggler"], rows)


def recovery(options):
    even, histories = [5.0 * WORKERS * options.scale / RECORDS] * RECORDS, []
    healthy = statistics.median(run(even, False) for _ in range(options.repeats))
    killed = statistics.median(run(even, True, faults.Crash(task="map-2"), histories) for _ in range(options.repeats))
    lost = statistics.median(next(a.seconds for a in h.attempts if a.outcome == "failed") for h in histories)
    print(f"A killed worker adds {killed - healthy:.2f} s; its lost attempt had run for {lost:.2f} s.")
    stop = statistics.median(asyncio.run(seconds_to_stop()) for _ in range(options.repeats))
    print(f"After cancel(), the workers are gone in {1000 * stop:.0f} ms.\n")


def own_key(key):
    yield key, 1


def partition_of(key, _):
    yield key, aiomr.context().partition


def on_and_off(contender, options, title, unit=None):
    """Print a row for `contender(speculation=, seen=)` with speculation on, and one with it off."""
    seen = {"on": [], "off": []}
    runs = {name: partial(contender, speculation=name == "on", seen=seen[name]) for name in seen}
    times = alternate(runs, options.repeats)
    print(title + "\n")
    label, base = unit or ("off", times["off"])
    rows = [[name, times[name], f"{times[name] / base:.3f}", *effort(seen[name])] for name in seen]
    table(["Speculation", "Seconds", f"Times {label}", *EFFORT], rows)


def skew(options):
    keys, workers, even_share = range(4000), 4, 1.5 * options.scale
    with warm_pool(workers) as pool:
        # The default partitioner decides where keys go, so a first job asks it.
        homes = pool.run_sync(aiomr.Job(own_key, partition_of), aiomr.items(keys), speculation=False).to_dict()
        assert len(set(homes.values())) == workers
        costly = frozenset(key for key, home in homes.items() if home == 0)
        cost = even_share * workers / len(costly)

        def look_up(key, values):
            if key in costly:
                time.sleep(cost)
            yield key, sum(values)

        contender = partial(timed, pool, aiomr.Job(own_key, look_up), keys, dict.fromkeys(keys, 1))
        title = f"All the costly keys are in one of four partitions. An even share is {even_share:.2f} s."
        on_and_off(contender, options, title, ("an even share", even_share))


def stopped(options):
    keys, cost = range(200), options.scale / 200

    def job(stop_at):
        def reducer(key, values):
            if key == stop_at and aiomr.context().attempt == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(cost)
            yield key, sum(values)

        return aiomr.Job(own_key, reducer)

    cases = {"never": None, "at its first key": 0, "at its last key": 199}
    seen = {name: [] for name in cases}
    with warm_pool() as pool:
        expected = dict.fromkeys(keys, 1)
        runs = {
            name: partial(timed, pool, job(key), keys, expected, seen[name], partitions=1)
            for name, key in cases.items()
        }
        times = alternate(runs, options.repeats)
    rows = [[name, times[name], times[name] - times["never"], *effort(seen[name])] for name in cases]
    table(["The only reduce task gets SIGSTOP", "Seconds", "Seconds added", *EFFORT], rows)


@contextmanager
def competing_with(worker):
    """Pin a worker to one core, and keep that core busy with another process."""
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            for thread in worker.threads():
                os.sched_setaffinity(thread.id, core)
            yield
        finally:
            rival.kill()


def competitor(options):
    if sys.platform != "linux":
        print("Only Linux can pin a process to a core.\n")
        return
    each = 1.5 * options.scale
    costs = [each * WORKERS / RECORDS] * RECORDS

    def contender(**settings):
        with warm_pool() as pool, competing_with(worker_processes()[0]):
            return timed(pool, JOB, costs, {0: RECORDS}, **settings)

    on_and_off(
        contender, options, f"A busy process is pinned to one worker's core. Each worker's share is {each:.2f} s."
    )


def no_straggler(options):
    with warm_pool() as pool:
        for each in (0.3 * options.scale, 2.0 * options.scale):
            contender = partial(timed, pool, JOB, [each * WORKERS / RECORDS] * RECORDS, {0: RECORDS})
            on_and_off(contender, options, f"A healthy job, in which each worker's share is {each:.2f} s.")


SECTIONS = {
    "policies": under_each_policy,
    "recovery": recovery,
    "skew": skew,
    "stopped": stopped,
    "competitor": competitor,
    "healthy": no_straggler,
}


def main():
    options = arguments(__doc__, policy="")
    if unknown := set(options.only) - set(SECTIONS):
        sys.exit(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    if options.policy and options.policy not in POLICIES:
        sys.exit(f"there is no policy {options.policy!r}; choose from {', '.join(POLICIES)}")
    for name in options.only or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
