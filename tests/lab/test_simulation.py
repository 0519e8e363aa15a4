"""`simulate`, and how well the default policy does in it. All times are virtual."""

import random
import subprocess
import sys

import numpy as np
import pytest

import aiomr
from aiomr import Speculation, faults, simulate
from aiomr.lab import Node, Work

EIGHT, TWO = [Work(1.25, sorting=0.2)] * 8, [0.3] * 2
HEALTHY = 4 * 1.25 + 0.3


def test_healthy_job_takes_the_time_of_its_waves():
    history = simulate(EIGHT, TWO)

    assert (history.state, history.simulated, history.workers) == ("succeeded", True, 2)
    assert history.seconds == pytest.approx(HEALTHY, abs=0.02)
    assert history.stats.cpu_seconds == pytest.approx(10.6)
    assert history.stats.wasted_attempts == 0


def test_lab_is_there_after_a_plain_import():
    subprocess.run([sys.executable, "-c", "import aiomr; aiomr.lab.Work(1)"], check=True)


def test_history_saves_and_reports(tmp_path):
    history = simulate(EIGHT, TWO, faults=faults.SlowWorker(task="map-0"))
    history.save(tmp_path / "history.json")

    assert aiomr.History.load(tmp_path / "history.json") == history
    assert "killed by speculation" in aiomr.Report(history).html


def test_history_of_numpy_numbers_saves(tmp_path):
    maps = [Work(np.float32(1), size=np.int64(1000), spills=np.int8(2)), *np.ones(2, "f4")]
    nodes, stall = [Node(np.int64(2), speed=np.float32(1))], faults.Stall(task="map-1", at=np.float32(0.5))
    history = simulate(maps, nodes=nodes, faults=stall, startup=np.float32(1), heartbeat=np.float32(0.1))
    history.save(tmp_path / "history.json")

    assert aiomr.History.load(tmp_path / "history.json") == history


@pytest.mark.parametrize("task", ["map-0", "map-3", "map-7", "reduce-1"])
def test_slow_worker_costs_little(task):
    fault = faults.SlowWorker(task=task)

    seconds = simulate(EIGHT, TWO, faults=fault).seconds

    assert seconds < 1.2 * HEALTHY
    assert simulate(EIGHT, TWO, faults=fault, speculation=False).seconds > 1.75 * seconds


def test_slow_replacements_cost_little_more_than_the_lost_worker():
    assert simulate(EIGHT, TWO, faults=faults.SlowWorker(task="map-0", replacements=True)).seconds < 2.3 * HEALTHY


@pytest.mark.parametrize("place", range(8))
def test_costly_split_is_shared_out(place):
    history = simulate([8 if number == place else 0.4 for number in range(8)])

    assert history.seconds < 1.15 * 10.8 / 2
    assert history.stats.splits


@pytest.mark.parametrize("at", [0, 0.5, 1])
@pytest.mark.parametrize("task", ["map-0", "reduce-1"])
def test_stall_is_backed_up_with_two_workers_and_two_tasks(task, at):
    history = simulate([1, 1], [1, 1], faults=faults.Stall(task=task, at=at))

    assert history.seconds < 4
    assert [attempt.origin for attempt in history.committed if attempt.task == task] == ["backup"]


def test_costly_task_that_stalls_after_its_last_record_is_backed_up():
    assert simulate([8, 0.4], faults=faults.Stall(task="map-0", at=0.5)).seconds < 20
    assert simulate([8, 0.4], faults=faults.Stall(task="map-2", at=1)).seconds < 20


def test_killed_worker_costs_its_attempt_and_a_start():
    assert simulate(EIGHT, TWO, faults=faults.Crash(task="map-7", at=1)).seconds < HEALTHY + 1.25 + 0.5


def test_healthy_jobs_with_silent_spills_waste_next_to_nothing():
    rng, used, wasted = random.Random(0), 0, 0
    for _ in range(40):
        usual, spills = rng.uniform(1, 4), rng.randint(1, 4)
        lengths = [usual * rng.uniform(0.8, 1.25) for _ in range(rng.choice([2, 3, 4, 8]))]
        maps = [Work(each, spills=spills, sorting=min(0.6, rng.uniform(0.3, 0.5) * spills / each)) for each in lengths]
        stats = simulate(maps, [rng.uniform(0.5, 1.5) for _ in range(2)]).stats
        used, wasted = used + stats.cpu_seconds, wasted + stats.wasted_cpu_seconds

    assert wasted < 0.005 * used


def test_defaults_suit_tasks_of_an_hour():
    history = simulate([3600] * 8, faults=faults.SlowWorker(task="map-0"), heartbeat=5)

    assert history.seconds < 1.05 * 4 * 3600


@pytest.mark.parametrize("fault", [faults.LostRun, faults.DamagedRun])
def test_spoiled_run_redoes_its_map_alone(fault):
    history = simulate([1] * 4, [1] * 4, faults=fault(task="map-2"))

    assert history.state == "succeeded"
    assert [attempt.task for attempt in history.attempts if attempt.kind == "map" and attempt.number] == ["map-2"]


def test_failed_job_gives_its_history():
    history = simulate([1], faults=faults.Crash(task="map-0", attempt=None))

    assert history.state == "failed"
    assert history.error.startswith("map-0 failed 4 times")


@pytest.mark.parametrize("seed", range(10))
def test_no_backup_goes_to_a_slow_node(seed):
    rng = random.Random(seed)
    nodes = [Node(2, speed=speed) for speed in rng.sample([0.1, 0.1, 1, 1, 1, 1], 6)]

    history = simulate([rng.uniform(1.5, 2.5) for _ in range(20)], [2] * 12, nodes=nodes)

    speeds = [nodes[int(each.node.removeprefix("node-"))].speed for each in history.attempts if each.origin == "backup"]
    assert set(speeds) == {1}


def test_nodes_leave_and_join():
    nodes = [Node(2), Node(2, leaves=2.5), Node(2, joins=3)]

    history = simulate([1] * 16, [1] * 4, nodes=nodes, combines=True)

    assert history.state == "succeeded"
    assert {attempt.node for attempt in history.committed} == {"node-0", "node-2"}
    assert sum(attempt.outcome == "lost" for attempt in history.attempts) == 4
    assert sum(attempt.kind == "merge" for attempt in history.committed) == 2


def test_a_thousand_workers():
    slow = faults.SlowWorker(probability=0.02)

    history = simulate([10] * 3000, workers=1000, faults=slow, speculation=Speculation(split=False), heartbeat=1)

    assert (history.state, history.stats.map_tasks) == ("succeeded", 3000)
    assert history.seconds < 70  # a slow worker would take 200


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(8), r"such as \[1.5\] \* 8"),
        (lambda: simulate([-1]), "seconds=-1 .* a number from"),
        (lambda: simulate([float("nan")]), "seconds=nan"),
        (lambda: simulate([float("inf")]), "seconds=inf"),
        (lambda: simulate([1], workers=0), "workers=0 .* a whole number"),
        (lambda: simulate([1], workers=10**6), "from 1 to 10,?000"),
        (lambda: simulate([1], nodes=3), "nodes is a list"),
        (lambda: simulate([1], workers=1, nodes=[Node()]), "not both"),
        (lambda: simulate([1], task_timeout=None), "needs a task_timeout"),
        (lambda: simulate([1], faults="crash"), "aiomr.faults"),
        (lambda: faults.Stall(task="map-0", seconds=-1), "seconds=-1 .* above 0"),
        (lambda: faults.Crash(task="mapper"), "named like 'map-0'"),
        (lambda: faults.SlowWorker(probability="often"), "from 0 to 1"),
        (lambda: faults.Crash(task="map-0", attempt="1"), "attempt='1' .* whole number"),
        (lambda: aiomr.policies.Late(cap=10), "cap=10 .* from 0 to 1"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(aiomr.UsageError, match=message):
        call()
