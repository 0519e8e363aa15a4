"""Slow workers, skew, a death and a cancellation, on real processes, under each policy."""

import asyncio
import statistics
import time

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


def run(costs, speculation, fault=None, seen=None):
    with aiomr.Pool(workers=WORKERS) as pool:
        start = time.perf_counter()
        result = pool.run_sync(
            JOB, aiomr.items(costs), split_size=RECORDS // TASKS, speculation=speculation, faults=fault
        )
        taken = time.perf_counter() - start
    assert result.to_dict() == {0: RECORDS}
    if seen is not None:
        seen.append(result.history)
    return taken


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


def main():
    options = arguments(__doc__)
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
    for name in options.only or POLICIES:
        calm = []
        contenders = {
            scenario: lambda c=costs, f=fault, s=scenario, p=POLICIES[name], calm=calm: run(
                c, p, f, calm if s == "no straggler" else None
            )
            for scenario, (costs, fault) in scenarios.items()
        }
        times = alternate(contenders, options.repeats if name == "default" else 1)
        waste = max(history.stats.wasted_cpu_seconds / history.stats.cpu_seconds for history in calm)
        rows.append([name, *(each / healthy for each in times.values()), f"{waste:.1%}"])
    table(["Policy", *scenarios, "CPU wasted with no straggler"], rows)

    histories = []
    killed = statistics.median(run(even, True, faults.Crash(task="map-2"), histories) for _ in range(options.repeats))
    lost = statistics.median(next(a.seconds for a in h.attempts if a.outcome == "failed") for h in histories)
    print(f"A killed worker adds {killed - healthy:.2f} s; its lost attempt had run for {lost:.2f} s.")
    stop = statistics.median(asyncio.run(seconds_to_stop()) for _ in range(options.repeats))
    print(f"After cancel(), the workers are gone in {1000 * stop:.0f} ms.")


if __name__ == "__main__":
    main()
