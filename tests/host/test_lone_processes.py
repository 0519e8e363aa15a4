"""A task with no peers, on real processes."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest

import aiomr
from aiomr import faults, system

WHOLE = aiomr.Speculation(split=False)  # so that the task stays alone


async def attempts_of(pool, reducer, **options):
    job = aiomr.Job(lambda key: [(key, 1)], reducer)
    result = await pool.run(job, aiomr.items(range(50)), partitions=1, speculation=WHOLE, task_timeout=30, **options)
    assert await result.to_dict() == dict.fromkeys(range(50), 1)
    return [attempt for attempt in result.history.attempts if attempt.kind == "reduce"]


def at_first(action, at=0):
    """A reducer whose first attempt calls `action` at one key."""

    def reducer(key, values):
        if key == at and aiomr.context().attempt == 0:
            action()
        yield key, sum(values)

    return reducer


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


async def test_a_stopped_or_collapsed_task_gets_a_backup_and_a_waiting_one_does_not():
    def collapsing(key, values):
        time.sleep(0.1 if key >= 15 and aiomr.context().attempt == 0 else 0)
        yield key, sum(values)

    async def awaiting(key, values):
        await asyncio.sleep(1.7 * (key == 25))
        yield key, 1

    rescued = [
        (at_first(stop), None),
        (at_first(stop, at=49), None),
        (at_first(int), faults.Stall(task="reduce-0")),
        (at_first(lambda: spin(0.01)), faults.SlowAttempt(task="reduce-0", speed=1e-4)),
        (collapsing, None),
    ]
    spared = [
        at_first(lambda: time.sleep(1.7), at=25),
        at_first(lambda: ctypes.PyDLL(None).usleep(1_700_000)),
        awaiting,
    ]
    cases = [*rescued, *((reducer, None) for reducer in spared)]
    async with aiomr.Pool(workers=len(cases) + 2) as pool:
        found = await asyncio.gather(*(attempts_of(pool, reducer, faults=fault) for reducer, fault in cases))
    outcomes = [[attempt.outcome for attempt in attempts] for attempts in found]
    assert outcomes == [["killed by speculation", "committed"]] * len(rescued) + [["committed"]] * len(spared)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat") or system.usable_cores() < 2, reason="needs Linux")
async def test_a_task_that_is_starved_in_one_long_call_gets_the_reserve_worker():
    core = {min(os.sched_getaffinity(0))}

    def starve():
        os.sched_setaffinity(0, core)
        spin(20)

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            async with aiomr.Pool(workers=1) as pool:
                _, backup = await attempts_of(pool, at_first(starve))
        finally:
            rival.kill()
    assert backup.outcome == "committed" and "kept from running" in backup.reason


def test_a_process_like_this_one_is_neither_stopped_nor_handicapped():
    assert not system.is_stopped(os.getpid()) and not system.is_handicapped(os.getpid())
