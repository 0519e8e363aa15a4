"""Present a stage to a policy: each running task beside the median of its peers."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left

from aiomr.scheduler import speculation
from aiomr.scheduler.speculation import AttemptView, TaskView
from aiomr.scheduler.state import Job, Run, Stage

_LEAST_PATIENCE = 0.5  # seconds of silence that never count as a stall
_SLOW_NODE = 0.5  # share of the median rate


def _median_without(ordered: list[float], own: float | None) -> float | None:
    """The median of `ordered` with one copy of `own` left out."""
    skip = len(ordered) if own is None else bisect_left(ordered, own)
    count = len(ordered) - (own is not None)
    if not count:
        return None
    low, high = (at + (at >= skip) for at in ((count - 1) // 2, count // 2))
    return (ordered[low] + ordered[high]) / 2


def view_stage(job: Job, stage: Stage, now: float, startup: float) -> speculation.Stage:
    originals = [task.runs[0] for task in stage.running.values()]
    own_rates = [run.pace.measured_rate() for run in originals]
    own_silences = [None if rate is None else run.pace.longest_silence for run, rate in zip(originals, own_rates)]
    rates = sorted([*stage.rates, *(rate for rate in own_rates if rate is not None)])
    silences = sorted([*stage.silences, *(silence for silence in own_silences if silence is not None)])
    usual_duration = statistics.median(stage.durations) if stage.durations else None

    tasks = []
    for run, own_rate, own_silence in zip(originals, own_rates, own_silences):
        median, silence = _median_without(rates, own_rate), _median_without(silences, own_silence)
        fresh = run.attempt.size / median if median and run.attempt.size else usual_duration
        # Silence is a stall only when it is far longer than the peers' own, and a fair part of a whole task.
        patience = math.inf
        if fresh is not None and silence is not None:
            patience = max(_LEAST_PATIENCE, 3 * silence, 2 * run.pace.longest_silence, min(fresh / 4, 60))
        attempt, *backup = (_view(each, now, silence or 0.0, patience) for each in run.task.runs)
        can_split = (
            run.task.divisible
            and job.spec.speculation.split
            and not backup
            and run.proposed is None
            and now >= run.next_proposal
        )
        task = run.task
        tasks.append(
            TaskView(task.name, attempt, next(iter(backup), None), median, fresh, can_split, task.costly_since)
        )
    return speculation.Stage(
        running=tasks,
        durations=tuple(stage.durations),
        rates=tuple(stage.rates),
        finished=stage.finished,
        queued=stage.queued,
        total=stage.total,
        startup=startup,
        slow_fraction=job.spec.speculation.slow_fraction,
    )


def _view(run: Run, now: float, usual_silence: float, patience: float) -> AttemptView:
    pace = run.pace
    rate = pace.rate(now, usual_silence, patience)
    return AttemptView(
        run.attempt.size, min(pace.done, run.attempt.size), now - pace.started, rate, pace.cpu_share(now)
    )


def slow_nodes(stage: Stage, view: speculation.Stage) -> set[str]:
    """The nodes whose latest attempt, or any running one, is far below the median."""
    median = max((task.median_rate or 0 for task in view.running), default=0)
    rates = [
        *stage.node_rates.items(),
        *((stage.running[task.name].runs[0].attempt.node, task.attempt.rate) for task in view.running),
    ]
    return {node for node, rate in rates if rate is not None and rate < _SLOW_NODE * median}
