"""Each policy, as a function from a stage to actions."""

from dataclasses import replace

import pytest

from aiomr import Speculation, UsageError
from aiomr.scheduler.policies import (
    AttemptView,
    Backup,
    Default,
    DropBackup,
    Hadoop,
    Late,
    Never,
    Spark,
    Split,
    Stage,
    TaskView,
)


def attempt(rate, elapsed=5.0, cpu=1.0, finishing=0.0):
    """Every task has 100 bytes, and the median rate is 10 a second."""
    return AttemptView(100, min((rate or 0) * elapsed, 100), elapsed, rate, cpu, finishing)


def task(name, original, backup=None, can_split=True, costly_since=None):
    return TaskView(name, original, backup, 10.0, 10.0, can_split and not backup, costly_since)


def stage(*running, finished=10, queued=0, workers=10, slow_fraction=1.0):
    total = finished + queued + len(running)
    return Stage(running, [10.0] * finished, [10.0] * finished, finished, queued, total, workers, 0.25, slow_fraction)


def asked(policy, view):
    return [(type(action), action.task) for action in policy(view)]


@pytest.mark.parametrize(
    ("seen", "actions"),
    [
        (task("t", attempt(1)), [Backup]),
        (task("t", attempt(0)), [Backup]),
        (task("t", attempt(None)), []),
        (task("t", attempt(10)), [Split]),
        (task("t", attempt(10), can_split=False), []),
        (task("t", attempt(10, elapsed=9.9)), []),
        (task("t", attempt(1, elapsed=95)), [Split]),  # slow, but nearer its end than a backup would be
        (task("t", attempt(1, elapsed=120, finishing=20), can_split=False), [Backup]),
        (task("t", attempt(1), backup=attempt(10, elapsed=1)), []),
        (task("t", attempt(1), backup=attempt(None, elapsed=0.1)), []),
        (task("t", attempt(1), backup=attempt(1, elapsed=1)), [DropBackup]),
        (task("t", attempt(1), costly_since=4), [Split]),
        (task("t", attempt(1), costly_since=4, can_split=False), []),
        (task("t", attempt(1), costly_since=1, can_split=False), [Backup]),
    ],
)
def test_default(seen, actions):
    assert [type(action) for action in Default()(stage(seen))] == actions


def test_default_puts_the_longest_first_and_spares_the_reserve_for_idle_cpus():
    actions = Default()(stage(task("busy", attempt(2)), task("asleep", attempt(1, cpu=0.05))))

    assert [(action.task, action.reserve) for action in actions] == [("asleep", True), ("busy", False)]


def test_slow_fraction_narrows_what_is_slow():
    assert asked(Default(), stage(task("t", attempt(3)), slow_fraction=0.5)) == [(Backup, "t")]
    assert asked(Default(), stage(task("t", attempt(3)), slow_fraction=0.25)) == [(Split, "t")]


def test_never():
    assert asked(Never(), stage(task("t", attempt(0)))) == []


def test_hadoop_backs_up_the_largest_gain_once_the_queue_is_empty_and_some_have_finished():
    running = [task("slow", attempt(2)), task("slowest", attempt(1)), task("fine", attempt(10))]

    assert asked(Hadoop(), stage(*running)) == [(Backup, "slowest")]
    assert asked(Hadoop(), stage(*running, queued=1)) == []
    assert asked(Hadoop(), stage(*running, finished=0)) == []
    assert asked(Hadoop(), stage(running[2])) == []


def test_late_takes_the_most_time_left_up_to_a_tenth_of_the_workers():
    running = [task("nearly done", attempt(1, elapsed=99)), task("long", attempt(2)), task("fine", attempt(10))]

    assert asked(Late(), stage(*running)) == [(Backup, "long")]
    assert asked(Late(), stage(*running, workers=20)) == [(Backup, "long"), (Backup, "nearly done")]
    assert asked(Late(), stage(*running, task("raced", attempt(1), backup=attempt(10)))) == []


def test_late_can_count_every_task_as_slow():
    assert asked(Late(slow_share=1), stage(task("t", attempt(1)))) == [(Backup, "t")]


def test_spark_waits_for_nine_tenths_and_three_times_the_median():
    running = [task("old", attempt(1, elapsed=31)), task("young", attempt(1, elapsed=29))]

    assert asked(Spark(), stage(*running, finished=18)) == [(Backup, "old")]
    assert asked(Spark(), stage(*running, finished=18, queued=5)) == []


@pytest.mark.parametrize("controls", [{"cap_total": 2}, {"min_backups": -1}, {"maps": "no"}, {"policy": Late}])
def test_bad_controls_are_named(controls):
    with pytest.raises(UsageError, match=next(iter(controls))):
        Speculation(**controls)


@pytest.mark.parametrize(("idle", "share"), [(0, 1 / 2), (1, 1 / 2), (3, 1 / 4), (50, 1 / 8)])
def test_a_slow_reduce_task_is_shared_evenly_among_the_idle_workers(idle, share):
    (action,) = Default()(replace(stage(task("t", attempt(1))), kind="reduce", idle=idle))
    assert isinstance(action, Split) and action.share == share


@pytest.mark.parametrize(
    "seen",
    [task("t", attempt(0)), task("t", attempt(1), can_split=False), task("t", replace(attempt(1), delay_share=0.9))],
)
def test_a_reduce_task_gets_a_backup_when_a_split_would_not_do(seen):
    assert asked(Default(), replace(stage(seen), kind="reduce", idle=1)) == [(Backup, "t")]
