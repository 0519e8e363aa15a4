"""A task with no peers, in virtual time: by hand against the scheduler, and in seeded schedules."""

import random

import pytest
from support.schedules import Referee

from aiomr import Speculation, faults, simulate
from aiomr.history import History
from aiomr.lab import Node, Work
from aiomr.lab.cluster import SimulatedJob
from aiomr.scheduler import events as e
from aiomr.scheduler.core import Scheduler
from aiomr.scheduler.fleet import USUAL_STARTUP, Fleet
from aiomr.settings import RunSettings

SIZE, BEAT = 1000, 0.05


def play(original, backup=None, *, delay=lambda age: None, is_async=False):
    """Run one task that cannot be split. `original` and `backup` give an attempt's progress at each age."""
    scheduler, history, now = Scheduler(), History("lone"), 0.0

    def step(event):
        for instruction in scheduler.step(event, now):
            if isinstance(instruction, e.StartWorker):
                step(e.WorkerReady(instruction.worker))

    step(e.NodeJoined("node", 2))
    step(e.JobSubmitted(0, history, 0, async_stages=[("map", 0)] * is_async))
    step(e.SplitsAdded(0, [SIZE], divisible=False))
    step(e.InputClosed(0))
    while scheduler.jobs:
        now += BEAT
        assert now < 100
        for running in list(scheduler.jobs[0].active.values()):
            attempt, age = running.attempt, now - running.pace.started
            done = (backup or original)(age) if attempt.number else original(age)
            step(e.Succeeded(attempt.id, SIZE) if done >= SIZE else e.Progressed(attempt.id, done, SIZE))
            if not attempt.number and (lost := delay(age)):
                step(e.Delayed(attempt.id, *lost))
        step(e.Tick())
    return history


def steady(age):
    return 500 * age


def collapsing(age):
    return min(steady(age), 500 + 20 * (age - 1))


@pytest.mark.parametrize(
    "progress",
    [
        steady,
        lambda age: SIZE * (age > 30),
        lambda age: min(steady(age), max(500, steady(age - 20))),
        lambda age: 100 * (1 + age // 2),
        lambda age: 200 * (age // 3) + min(age % 3, 0.4) * 500,
    ],
    ids=["steady", "one long call", "one long wait", "slow records", "bursts"],
)
def test_waiting_is_no_reason_for_a_backup(progress):
    assert play(progress).stats.backups == 0


def test_a_collapsed_rate_gets_a_backup_unless_the_code_is_async():
    history = play(collapsing, steady)
    assert history.seconds < 4.5 and "its rate fell to" in history.attempts[1].reason
    assert play(collapsing, steady, is_async=True).stats.backups == 0


def test_costlier_input_wastes_one_short_backup():
    history = play(collapsing)
    assert history.stats.backups == 1 and history.stats.wasted_seconds < 2


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stopped_task_gets_a_backup(is_async):
    assert play(lambda age: 0, steady, delay=lambda age: (BEAT, True), is_async=is_async).seconds < 2.7


def test_a_starved_task_gets_a_backup_only_if_that_would_win():
    assert play(lambda age: 50 * age, steady, delay=lambda age: (0.9 * BEAT, False)).seconds < 3
    late = play(lambda age: min(100 * age, 450 + 50 * age), delay=lambda age: age > 9 and (BEAT / 2, False))
    assert late.stats.backups == 0


def test_the_backup_is_dropped_when_a_long_call_runs_again():
    history = play(lambda age: SIZE * (age > 30), delay=lambda age: age < 1.1 and (BEAT * (age < 1), age < 1))
    assert history.stats.backups == 1 and history.stats.wasted_seconds < 2


def test_backups_that_are_stopped_too_become_ever_rarer():
    history = simulate([1], faults=faults.Stall(task="map-0", attempt=None), task_timeout=100, max_attempts=1)
    assert history.state == "failed" and 1 < history.stats.backups < 8


def test_only_later_workers_show_how_long_a_replacement_takes():
    fleet = Fleet(lambda instruction: None)
    fleet.add("node", 1, True, 0)
    fleet.ready(0, 2)
    assert fleet.startup == USUAL_STARTUP
    fleet.kill(0, 3)
    fleet.ready(1, 3.5)
    assert fleet.startup == 0.5


def test_seeded_schedules_rescue_the_lone_tasks_that_need_it_and_no_others():
    for seed in range(150):
        rng = random.Random(seed)
        work = Work(rng.uniform(0.5, 3), size=SIZE, sorting=rng.choice([0, 0.5]), spills=rng.randint(1, 3))
        task = rng.choice(["map-0", "reduce-0"])
        stall, slow = faults.Stall(task=task, at=rng.choice([0, 0.5, 1])), faults.SlowAttempt(task=task, speed=0.05)
        fault = rng.choice([(), (stall,), (slow,)])
        cluster = Referee(rng, latency=rng.choice([0, 0.05]), heartbeat=0.1)
        for number in range(rng.randint(1, 2)):
            cluster.join(f"node-{number}", Node(rng.randint(1, 2)))
        job = SimulatedJob([work], [work], RunSettings(speculation=Speculation(split=False), faults=fault))
        number = cluster.submit(job)
        cluster.feed(e.SplitsAdded(number, [SIZE]))
        cluster.feed(e.InputClosed(number))
        cluster.run()

        assert job.history.state == "succeeded", seed
        assert job.history.stats.backups == len(fault), seed
        assert job.history.seconds < 3 * work.seconds + 2, seed
