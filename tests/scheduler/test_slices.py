"""Slices, and how jobs share a pool, in virtual time."""

import random
from functools import partial

import pytest
from support.schedules import Referee

from aiomr.lab import Node, Work
from aiomr.lab.cluster import SimulatedJob
from aiomr.scheduler import events as e
from aiomr.settings import RunSettings


def play(*jobs, workers=2, speculation=True, cluster=None):
    """Each job is its time of arrival, the seconds of each of its map tasks, and its fields of `JobSubmitted`."""
    cluster = cluster or Referee(random.Random(0), heartbeat=0.05)
    cluster.join("node", Node(workers))

    def submit(workload):
        job = cluster.submit(workload)
        cluster.feed(e.SplitsAdded(job, [work.size for work in workload.maps]))
        cluster.feed(e.InputClosed(job))

    settings = RunSettings.parse({"speculation": speculation})
    workloads = [SimulatedJob(list(map(Work, tasks)), [], settings, sharing=sharing) for _, tasks, sharing in jobs]
    for (arrives, _, _), workload in zip(jobs, workloads):
        cluster.at(1 + arrives, partial(submit, workload))
    cluster.run()
    return [workload.history for workload in workloads]


@pytest.mark.parametrize("arrives", [0.3, 3, 12])
@pytest.mark.parametrize("others", [1, 5])
def test_a_small_job_goes_before_long_ones_and_no_work_is_lost(others, arrives):
    *long, small = play(*[(0, [15, 15], {})] * others, (arrives, [0.01, 0.01], {}))

    assert small.seconds < 0.4
    assert sum(history.stats.slices for history in long) >= 1
    assert sum(history.stats.wasted_attempts for history in long) == 0


def test_equals_share_evenly():
    first, second = play((0, [20] * 4, {}), (2, [18] * 4, {}), workers=4)

    assert first.seconds == pytest.approx(38, abs=1.5) and second.seconds == pytest.approx(36, abs=1.5)


def test_more_jobs_than_workers_take_turns():
    seconds = [history.seconds for history in play(*[(0, [30], {})] * 4)]

    on_the_reserve, *others = sorted(seconds)
    assert on_the_reserve < 31 and max(others) - min(others) < 5


def test_a_higher_priority_takes_every_worker():
    low, high = play((0, [10, 10], {}), (2, [3, 3], {"priority": 1}))

    assert high.seconds < 3.3 and low.seconds < 13.6


def test_max_workers_leaves_the_others_free():
    [history] = play((0, [2] * 3, {"max_workers": 1}), workers=3)

    assert history.seconds >= 6 and len(history.attempts) == 3


def test_a_long_task_is_sliced_each_minute():
    [history] = play((0, [200], {}), workers=1)

    assert [round(attempt.seconds) for attempt in history.attempts] == [60, 60, 60, 20]


def test_without_speculation_only_the_slices_that_a_job_needs_are_made():
    plain, needy = play((0, [70], {}), (0, [35], {"slice_seconds": 10}), speculation=False)

    assert (plain.stats.slices, needy.stats.slices) == (0, 3)


def test_a_slice_lasts_many_times_its_setup():
    class SlowSetup(Referee):
        def feed(self, event):
            if isinstance(event, e.Progressed):
                event = e.Progressed(event.attempt, event.done, event.size, 0, event.cpu_seconds, setup_seconds=1)
            super().feed(event)

    [history] = play((0, [50], {"slice_seconds": 1}), workers=1, cluster=SlowSetup(random.Random(0)))

    assert [round(attempt.seconds) for attempt in history.attempts] == [20, 20, 10]
