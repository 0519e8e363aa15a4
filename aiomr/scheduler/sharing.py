"""Share a pool's workers among its jobs, and cut long tasks into slices.

A slice is a task that is told to stop early. What it has done commits, and the rest of its range is queued.
"""

from __future__ import annotations

import math
from collections import Counter

from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.splitting import Splitter
from aiomr.scheduler.state import AttemptState, JobState

_LONG_TASK = 60.0  # seconds after which a task is sliced, so that a retry or a backup repeats little
_STREAM_SLICE = 0.25  # the same for the task whose output a stream is to give next
_SETUPS = 20  # a slice lasts at least this many times as long as its `setup()`
_TURN = 5.0  # seconds for which a job keeps a worker that others have as much right to
_YOUNG = 1.0  # until a job has had this many seconds of work, those that have had less go before it
_CLEARLY_YOUNGER = 0.1
_PROMPT = 0.15  # if a slice has not ended within this many seconds, another attempt is asked too


class Sharing:
    def __init__(self, ledger: Ledger, splitter: Splitter) -> None:
        self._ledger, self._splitter = ledger, splitter

    def claim(self, job: JobState, held: int | None = None) -> tuple[float, int, float, int]:
        """Rank a job's claim to the next free worker, as it is or if it `held` that many. The least comes first."""
        return -job.spec.priority, len(job.active) if held is None else held, self._age(job), job.last_served

    def _age(self, job: JobState) -> float:
        now = self._ledger.now
        return min(job.worked + sum(now - running.pace.started for running in job.active.values()), _YOUNG)

    def slice_long_tasks(self, job: JobState) -> None:
        for running in job.active.values():
            if running.attempt.kind != "merge" and running.pace.done and self._can_slice(running):
                elapsed, done = self._ledger.now - running.pace.started, running.pace.done
                left, period = elapsed * (running.attempt.size - done) / done, _period(running)
                if elapsed >= period and left > period / 10:
                    self._splitter.slice(running, f"{running.task.name} had run for {elapsed:.1f} s")

    def free_workers(self) -> None:
        """Ask for a slice from other jobs for each job that is owed a worker."""
        ledger, fleet = self._ledger, self._ledger.fleet
        if len(ledger.jobs) < 2 or fleet.vacant or any(node.starting for node in fleet.nodes.values()):
            return
        ending = [each.job for each in ledger.active.values() if ledger.now - each.sliced_at < _PROMPT]
        candidates = [
            each
            for each in ledger.active.values()
            if each.job.spec.speculation.split and not each.on_reserve and self._can_slice(each)
        ]
        if not candidates:
            return
        waiting = Counter({job: job.wanted() for job in ledger.jobs.values() if job.next_task(fleet.nodes)})
        held = Counter({job: len(job.active) for job in ledger.jobs.values()})
        held.subtract(ending)
        promised = len(ending)
        while waiting := +waiting:
            job = min(waiting, key=lambda job: self.claim(job, held[job]))
            if promised:
                promised -= 1
            elif victims := [each for each in candidates if self._must_yield(each, job, held)]:
                victim = min(victims, key=lambda each: _reluctance(each, held))
                self._splitter.slice(victim, "another job was owed a worker")
                candidates.remove(victim)
                held[victim.job] -= 1
            else:
                return
            held[job] += 1
            waiting[job] -= 1

    def _must_yield(self, running: AttemptState, job: JobState, held: Counter[JobState]) -> bool:
        """Whether an attempt should give its worker to `job`, given how many workers each job is to hold."""
        owner = running.job
        if owner.spec.priority != job.spec.priority:
            return owner.spec.priority < job.spec.priority
        if (lead := held[owner] - held[job]) != 1:
            return lead > 1
        is_older = self._age(owner) > self._age(job) + _CLEARLY_YOUNGER
        return is_older or self._ledger.now - running.pace.started >= _TURN

    def _can_slice(self, running: AttemptState) -> bool:
        now = self._ledger.now
        has_paid_off = now - running.pace.started >= _SETUPS * running.setup_seconds
        return has_paid_off and running.sliced_at < running.pace.started and running.can_split(now)


def _period(running: AttemptState) -> float:
    """Return how many seconds an attempt may run before it should commit what it has."""
    job, task = running.job, running.task
    if not job.spec.is_streamed or job.spec.partitions or job.due != (task.index, task.start):
        is_optional = job.spec.speculation.split and task.stage.kind == "map"
        return min(job.spec.slice_seconds, _LONG_TASK if is_optional else math.inf)
    # While a slice of async code waits for its last calls, it starts no others. So it should last for several calls.
    is_async = ("map", task.stage.source) in job.spec.async_stages
    return max(_STREAM_SLICE, 3 * running.pace.longest_silence * is_async)


def _reluctance(running: AttemptState, held: Counter[JobState]) -> tuple[float, int, bool, float]:
    """Rank the attempts that could be sliced. A reduce task comes late, since its pieces cost a little to join."""
    return running.job.spec.priority, -held[running.job], running.attempt.kind != "map", running.pace.started
