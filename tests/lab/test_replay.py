"""Replays of simulated histories, and a history as a DataFrame. All times are virtual."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

import aiomr
from aiomr import Speculation, faults, simulate
from aiomr.lab import Work

MISHAPS = [
    None,
    faults.Crash(task="map-7"),
    faults.Stall(task="map-6", at=0.5),
    faults.Stall(task="reduce-1", at=0.3),
    faults.SlowWorker(task="map-1"),
    faults.LostRun(task="map-2"),
]


@pytest.mark.parametrize("fault", MISHAPS)
@pytest.mark.parametrize("speculation", [True, False, Speculation(policy=aiomr.policies.Late(cap=0.5))])
def test_replay_with_nothing_changed_takes_the_same_time(fault, speculation, tmp_path):
    rng, limits = random.Random(1), {"task_timeout": 20}
    maps = [rng.uniform(1, 3) for _ in range(9)]
    real = simulate(maps, [1, 1.5, 1], workers=3, speculation=speculation, faults=fault, **limits)
    real.save(tmp_path / "history.json")

    replay = simulate(aiomr.History.load(tmp_path / "history.json"), **limits)

    assert replay.seconds == pytest.approx(real.seconds, rel=0.15)
    assert replay.speculation == real.speculation


def test_split_tasks_are_joined_again():
    real = simulate([8, 0.4, 0.4], workers=4)

    replay = simulate(real, speculation=False)

    assert real.stats.splits and replay.stats.map_tasks == 3
    assert replay.seconds == pytest.approx(8, rel=0.02)


def test_cost_stays_where_it_was_in_the_input():
    real = simulate([0.1], [8], speculation=False)
    [task] = [each for each in real.attempts if each.kind == "reduce"]
    task.trace = [(task.started + 1, task.size / 2), (task.started + 7, task.size / 2)]  # one key takes 6 s

    alone, shared = simulate(real), simulate(real, workers=8, speculation=True)

    assert alone.seconds == pytest.approx(real.seconds, rel=0.01)
    assert shared.stats.splits and 6 < shared.seconds < 7.5


def test_run_under_a_policy_that_never_splits_can_be_replayed_with_splits():
    real = simulate([0.1], [8, 1], workers=4, speculation=Speculation(policy=aiomr.policies.Late()))

    assert simulate(real, speculation=True).seconds < real.seconds / 2


def test_task_that_would_not_split_stays_whole():
    assert simulate(simulate([Work(8, divisible=False), 1])).seconds == pytest.approx(8, rel=0.02)


async def test_replays_of_a_pipeline_can_be_compared():
    job = simulate([1] * 8, speculation=False)

    found = await aiomr.compare(replace(job, earlier=[job]), workers=[1, 4])

    assert [row["seconds"] for row in found.rows] == pytest.approx([16, 4], rel=0.02)


def test_what_cannot_be_replayed_is_explained():
    own = simulate([1], speculation=Speculation(policy=lambda stage: []))

    assert simulate(own, speculation=False).state == "succeeded"
    with pytest.raises(aiomr.UsageError, match="policy of your own"):
        simulate(own)
    with pytest.raises(aiomr.UsageError, match="one that succeeded"):
        simulate(simulate([1], faults=faults.Crash(task="map-0", attempt=None)))


def test_frame_has_a_row_for_each_attempt_and_documented_columns():
    first, last = simulate([1], speculation=False), simulate([0.1], [0.1], faults=faults.Crash(task="map-0"))
    last.attempts[-1].counters["seen"] = 3

    frame = replace(last, earlier=[first]).to_pandas()

    assert frame.job.tolist() == [0, 1, 1, 1]
    assert frame.outcome.tolist() == ["committed", "failed", "committed", "committed"]
    assert frame["counter.seen"].sum() == 3
    page = (Path(__file__).parents[2] / "docs/lab.md").read_text()
    assert [name for name in aiomr.History().to_pandas() if f"`{name}`" not in page] == []
