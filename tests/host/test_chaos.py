"""Workers are killed and stopped at random while every means of dividing and repeating work is in use."""

import asyncio
import gzip
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil
from support.helpers import parts_of

import aiomr
from aiomr import Job, items

LINES, KILLER = 1500, 700


async def test_chaos_changes_no_answer(tmp_path):
    def dawdle(seconds):
        (ids / str(os.getpid())).touch()
        time.sleep(seconds)

    def mapper(line):
        dawdle(0.002)
        if (number := int(line)) == KILLER:
            os.kill(os.getpid(), signal.SIGKILL)
        aiomr.increment("seen")
        yield from ((number * step % 101, number) for step in range(20))

    def reducer(key, values):
        dawdle(0.06 if key < 34 else 0)  # the first partition has all the costly keys
        yield key, " ".join(map(str, values))

    async def signal_workers():
        while signals.total() < 8:
            await asyncio.sleep(rng.uniform(0.05, 0.6))
            ours = {child.pid for child in psutil.Process().children(recursive=True)}
            for victim in rng.sample(files := list(ids.iterdir()), min(1, len(files))):
                victim.unlink()
                if int(victim.name) in ours:
                    with suppress(ProcessLookupError):
                        os.kill(int(victim.name), number := rng.choice([signal.SIGKILL, signal.SIGSTOP]))
                        signals[number] += 1

    async def ask_for_workers():
        while not running.done():
            assert [record async for record in await pool.run(aiomr.Map(abs), items([-1]))] == [1]
            await asyncio.sleep(0.3)

    (ids := tmp_path / "ids").mkdir()
    (source := tmp_path / "numbers.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(LINES)).encode()))
    job, rng, signals = Job(mapper, reducer, partitioner=aiomr.TotalOrder()), random.Random(5), Counter()
    async with aiomr.Pool(workers=3, worker_timeout=0.3, worker_memory="64KiB") as pool:
        running = pool.submit(job, source, output=tmp_path / "out", max_attempts=99, skip_bad_records=1)
        chaos = asyncio.create_task(signal_workers())
        result, _ = await asyncio.gather(running, ask_for_workers())
        chaos.cancel()

    groups = defaultdict(list)
    for number in sorted(set(range(LINES)) - {KILLER}):
        for step in range(20):
            groups[number * step % 101].append(str(number))
    parts = parts_of(tmp_path / "out")
    assert b"".join(parts).decode().splitlines() == [f"{key}\t{' '.join(groups[key])}" for key in sorted(groups)]
    assert len(parts) == 3
    assert result.counters == {"seen": LINES - 1}
    assert [(each.path, each.place) for each in result.skipped] == [(str(source), f"line {KILLER + 1}")]
    stats = result.stats
    assert stats.wasted_attempts >= 4 and stats.slices >= 1 and stats.map_tasks > 1 and stats.reduce_tasks > 3
