"""Present a stage to a policy: each running task beside the median of its peers."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from dataclasses import replace

from aiomr.scheduler import speculation
from aiomr.scheduler.fleet import Fleet
from aiomr.scheduler.speculation import AttemptView, TaskView
from aiomr.scheduler.state import SLOW_NODE, AttemptState, JobState, StageState

# An attempt has not stalled until it has been silent for at least this many seconds.
_PATIENCE_WAITING = 0.5  # if it is off the CPU
_PATIENCE_BUSY = 1.5  # if it is using the CPU, or sends no reports
_PATIENCE_ASYNC = 5.0  # if it is async and sends no reports; long, because a backup would repeat every call
_PATIENCE_STOPPED = 0.5  # if its process is known to be stopped, whatever its peers do
_GLIMPSE = 0.09  # seconds of progress that are enough to split a reduce task by, as a needless split wastes nothing


def _median_without(ordered: list[float], own: float | None) -> float | None:
    """The median of `ordered` with one copy of `own` left out."""
    skip = len(ordered) if own is None else bisect_left(ordered, own)
    count = len(ordered) - (own is not None)
    if not count:
        return None
    low, high = (at + (at >= skip) for at in ((count - 1) // 2, count // 2))
    return (ordered[low] + ordered[high]) / 2


def view_stage(job: JobState, stage: StageState, now: float, fleet: Fleet) -> speculation.Stage:
    originals = [task.active[0] for task in stage.running.values()]
    own_rates = [running.pace.measured_rate() for running in originals]
    own_silences = [
        None if rate is None else running.pace.longest_silence for running, rate in zip(originals, own_rates)
    ]
    rates = sorted([*stage.rates, *(rate for rate in own_rates if rate is not None)])
    silences = sorted([*stage.silences, *(silence for silence in own_silences if silence is not None)])
    usual_duration = statistics.median(stage.durations) if stage.durations else None

    tasks, may_split = [], job.spec.speculation.split
    for running, own_rate, own_silence in zip(originals, own_rates, own_silences):
        median, silence = _median_without(rates, own_rate), _median_without(silences, own_silence)
        fresh = running.attempt.size / median if median and running.attempt.size else usual_duration
        # Silence is a stall only when it is far longer than the peers' own, and a fair part of a whole task.
        patience = math.inf if fresh is None or silence is None else max(3 * silence, min(fresh / 4, 60))
        task = running.task
        attempt = _view(running, now, silence or 0.0, patience)
        backup = _view(task.active[1], now, silence or 0.0, patience) if len(task.active) > 1 else None
        can_split = may_split and running.can_split(now)
        if can_split and attempt.rate is None and stage.kind == "reduce":
            attempt = replace(attempt, rate=running.pace.measured_rate(_GLIMPSE))
        tasks.append(TaskView(task.name, attempt, backup, median, fresh, can_split, task.costly_since))
    return speculation.Stage(
        running=tasks,
        durations=tuple(stage.durations),
        rates=tuple(stage.rates),
        finished=stage.finished,
        queued=stage.queued,
        total=stage.total,
        workers=fleet.slots,
        startup=0.0 if fleet.vacant else fleet.startup,
        slow_fraction=job.spec.speculation.slow_fraction,
        kind=stage.kind,
        idle=sum(node.vacancies for node in fleet.vacant.values()),
    )


def _view(running: AttemptState, now: float, usual_silence: float, patience: float) -> AttemptView:
    pace = running.pace
    least = _PATIENCE_WAITING if pace.is_waiting() else _PATIENCE_BUSY
    rate = pace.rate(now, usual_silence, max(patience, least, 2 * pace.longest_silence))
    if pace.stopped >= _PATIENCE_STOPPED:
        rate = 0.0
    size = running.attempt.size
    finishing = now - pace.advanced if 0 < size <= pace.done else 0.0
    is_async = (running.attempt.kind, running.attempt.source) in running.job.spec.async_stages
    awaiting = is_async and not pace.stopped and now - pace.heard < _PATIENCE_ASYNC
    return AttemptView(
        size,
        min(pace.done, size),
        now - pace.started,
        rate,
        pace.cpu_share(now),
        finishing,
        awaiting,
        worker=running.attempt.worker,
        node=running.attempt.node,
        stopped=pace.stopped,
        delay_share=pace.delay_share(now),
        rate_before=pace.rate_before_collapse(),
    )


def slow_and_stalled_nodes(job: JobState, stage: StageState, view: speculation.Stage) -> tuple[set[str], set[str]]:
    """Return the nodes that are slow, and those whose attempts have all stalled, which may not be the node's fault."""
    best: dict[str, float] = {}  # the rate of each node's fastest attempt, as a share of the median
    for task in view.running:
        if task.attempt.rate is not None and task.median_rate and task.costly_since is None:
            node = stage.running[task.name].active[0].attempt.node
            best[node] = max(best.get(node, 0), task.attempt.rate / task.median_rate)
    slow = {node for node in job.slow_nodes if not best.get(node)}
    slow |= {node for node, share in best.items() if 0 < share < SLOW_NODE}
    return slow, {node for node, share in best.items() if not share}
