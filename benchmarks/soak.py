"""Kill and freeze workers, and damage their runs, a thousand times, while checking every job's answer."""

import asyncio
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import aiomr
from benchmarks.harness import WORKERS, arguments, worker_processes

NUMBERS = range(6000)
EXPECTED = {key: [number for number in NUMBERS if number % 211 == key] for key in range(211)}


def mapper(number):
    time.sleep(0.0002)
    aiomr.increment("seen")
    yield number % 211, number


JOB = aiomr.Job(mapper, lambda key, values: [(key, list(values))])


def inject(rng, scratch):
    kind = rng.choice(["kill", "freeze", "delete", "cut", "flip", "flip"])
    if kind in ("kill", "freeze"):
        rng.choice(worker_processes()).send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        return kind
    run = rng.choice(list(scratch.glob("*/*/*/run-*")))
    if kind == "delete":
        run.unlink()
        return kind
    with run.open("r+b") as file:
        at = rng.randrange(run.stat().st_size)
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.truncate() if kind == "cut" else file.write(bytes([byte ^ 1 << rng.randrange(8)]))
    return kind


async def soak(faults, seed):
    rng, struck, jobs = random.Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        async with aiomr.Pool(workers=WORKERS, worker_timeout=0.3, scratch=scratch) as pool:
            while struck.total() < faults:
                running = pool.submit(JOB, aiomr.items(NUMBERS), split_size=400, partitions=4, max_attempts=50)
                enough = min(struck.total() + 12, faults)
                while not running.done() and struck.total() < enough:
                    await asyncio.sleep(rng.uniform(0, 0.15))
                    with suppress(IndexError, OSError, ValueError, psutil.Error):  # the target has just gone
                        struck[inject(rng, Path(scratch))] += 1
                async with await running as result:
                    assert await result.to_dict() == EXPECTED
                    assert result.counters == {"seen": len(NUMBERS)}
                jobs += 1
        assert not list(Path(scratch).iterdir())
    assert not worker_processes()
    print(f"{jobs} jobs gave the right answer through {struck.total()} faults: {dict(struck)}")


if __name__ == "__main__":
    options = arguments(__doc__, seed=0)
    asyncio.run(soak(int(1000 * options.scale), options.seed))
