"""The scheduler: `step(event, now)` returns the instructions to carry out.

It promises that each task has one committed attempt at a time, that the committed ranges of a split cover it with no
gap or overlap, that a job's output is built from one version of each map task's output, and that every job ends.

An event's cost depends on the attempts that are running and the tasks that it affects, never on how many tasks are
queued or finished.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from aiomr.history import Attempt, Kind, Progress
from aiomr.scheduler import events as e
from aiomr.scheduler.delivery import deliver
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.recording import recorded
from aiomr.scheduler.recovery import Recovery
from aiomr.scheduler.reuse import carve
from aiomr.scheduler.sharing import Sharing
from aiomr.scheduler.splitting import Splitter
from aiomr.scheduler.state import AttemptState, JobState, TaskState
from aiomr.scheduler.stragglers import Stragglers

_STARVED = 0.2  # seconds that a job with nothing running waits before it gets the reserve worker
_SPLITS_AHEAD = 3  # of a stream's consumer, for each worker


class Scheduler:
    """The state machine for all the jobs and workers of one pool."""

    def __init__(self) -> None:
        self._ledger = ledger = Ledger()
        self._recovery = Recovery(ledger)
        self._splitter = Splitter(ledger)
        self._stragglers = Stragglers(ledger, self._recovery, self._splitter)
        self._sharing = Sharing(ledger, self._splitter)
        # A worker is spoiled once a job has changed its process for good. It may then serve only that job.
        self._spoiled: dict[int, int] = {}  # worker -> job
        self.jobs, self.fleet = ledger.jobs, ledger.fleet

    def step(self, event: e.Event, now: float) -> list[e.Instruction]:
        """Take in one event, which happened at the time `now`, and return what must be done about it."""
        ledger, active = self._ledger, self._ledger.active
        ledger.now = now
        if isinstance(event, e.Succeeded | e.Failed) and event.spoils_worker and (running := active.get(event.attempt)):
            self._spoiled[running.attempt.worker] = running.job.spec.job
        match event:
            # An attempt that is not in `active` was killed while its message was in the pipe.
            case e.Progressed():
                if running := active.get(event.attempt):
                    self._on_progressed(running, event)
                return []
            case e.Delayed() if running := active.get(event.attempt):
                running.pace.note_delay(now, event.seconds, event.stopped)
            case e.Succeeded() if running := active.get(event.attempt):
                self._on_succeeded(running, event)
            case e.Failed() if running := active.get(event.attempt):
                self._recovery.attempt_failed(running, event)
            case e.SplitAnswered() if running := active.get(event.attempt):
                self._splitter.answered(running, event)
            case e.WorkerReady():
                self.fleet.ready(event.worker, now)
            case e.WorkerLost() if event.worker in self.fleet.node_of:
                self._recovery.worker_lost(event)
            case e.NodeJoined() if event.node not in self.fleet.nodes:
                self.fleet.add(event.node, event.slots, event.has_reserve, now)
            case e.NodeLost() if event.node in self.fleet.nodes:
                self._recovery.node_lost(event.node, event.reason)
            case e.JobSubmitted():
                self.jobs[event.job] = JobState(event, now, last_served=-1, idle_since=now)
                event.history.workers, event.history.partitions = self.fleet.slots, event.partitions
                event.history.speculation = recorded(event.speculation)
                self.fleet.try_again(now)
                self._allow_after(self.jobs[event.job], 0)
            case e.OutputTaken() if job := self.jobs.get(event.job):
                self._allow_after(job, event.index)
            case e.SplitsAdded() if job := self.jobs.get(event.job):
                for size, pieces in zip(event.sizes, event.reused or repeat(())):
                    self._reuse(job, job.add_split(size, event.source, divisible=event.divisible), pieces)
            case e.InputClosed() if job := self.jobs.get(event.job):
                job.input_closed, job.reused_reduces = True, event.reused
                self._advance(job)
            case e.JobCancelled() if job := self.jobs.get(event.job):
                ledger.end_job(job, "cancelled")
            case e.Tick():
                self._on_tick()
        self._replace_spoiled()
        self._dispatch()
        if isinstance(event, e.Tick | e.SplitsAdded):
            self._sharing.free_workers()
        instructions, ledger.instructions = ledger.instructions, []
        return instructions

    def progress(self, job: int, now: float) -> Progress | None:
        """Return how far a job has got, or None if it is not running."""
        return self.jobs[job].progress(now) if job in self.jobs else None

    def job_on(self, worker: int) -> int | None:
        running = self._ledger.running_on.get(worker)
        return running.job.spec.job if running else None

    def workers_of(self, job: int) -> int:
        return len(self.jobs[job].active) if job in self.jobs else 0

    def queued_maps(self, job: int) -> int:
        return len(self.jobs[job].queues["map"]) if job in self.jobs else 0

    def map_outputs(self, job: int) -> list[Any]:
        return [task.output.output for task in self.jobs[job].in_order("map") if task.output]

    def _allow_after(self, job: JobState, split: int) -> None:
        """Keep a streamed map-only job only a little ahead of its consumer, which has reached `split`."""
        is_paced = job.spec.is_streamed and not job.spec.partitions
        ahead = _SPLITS_AHEAD * max(self.fleet.slots, 1) if is_paced else math.inf
        # It never falls, even if workers are lost: the retry of a later split may be queued before the one that is due.
        job.last_wanted = max(job.last_wanted, split + ahead)

    def _on_progressed(self, running: AttemptState, event: e.Progressed) -> None:
        running.pace.observe(self._ledger.now, event.done, event.ticks, event.cpu_seconds)
        self._ledger.note_progress(running, event.done)
        running.setup_seconds = event.setup_seconds
        # Only its worker knows the size of a whole reduce task. After a proposal, it may report the shrunken size
        # before it answers.
        if running.attempt.kind != "map" and not running.task.end and running.proposed is None:
            running.attempt.size = event.size

    def _on_succeeded(self, running: AttemptState, event: e.Succeeded) -> None:
        ledger, job, task, attempt = self._ledger, running.job, running.task, running.attempt
        if (attempt.kind == "map" or task.end) and event.size != task.end - task.start:
            self._recovery.attempt_failed(running, e.Failed(attempt.id, "it covered another range than its task's"))
            return
        running.pace.observe(ledger.now, event.size, running.pace.ticks + 1, event.cpu_seconds)
        attempt.size = event.size
        ledger.end(running, "committed")
        task.stage.remember(running)
        for rival in list(task.active):
            ledger.kill(rival, "killed by speculation", f"attempt {attempt.number} finished first")
        if task.winner:
            self._recovery.replace_winner(job, task, differs=event.digest != task.digest)
        self._commit(job, task, attempt, event)
        self._advance(job)

    def _reuse(self, job: JobState, task: TaskState, pieces: Sequence[e.Reused]) -> None:
        for done, attempt, succeeded in carve(self._ledger, job, task, pieces):
            self._commit(job, done, attempt, succeeded)

    def _commit(self, job: JobState, task: TaskState, attempt: Attempt, event: e.Succeeded) -> None:
        if not (ledger := self._ledger).is_live(job):
            return
        attempt.figures, attempt.counters = event.figures, event.counters
        attempt.hot_keys, attempt.skipped = event.hot_keys, list(event.skipped)
        task.winner, task.digest, task.divisible = attempt, event.digest, False
        job.winners[attempt.id] = task
        job.set_output(task, e.Committed(attempt.id, attempt.node, event.output, task.index))
        if event.key_type:
            job.key_types.add(event.key_type)
        job.skipped += len(event.skipped)
        if job.skipped > job.spec.most_skipped:
            last = event.skipped[-1]
            where = ", ".join(filter(None, (last.path, last.place)))
            summary = f"more than skip_bad_records={job.spec.most_skipped} records were bad; the latest is at {where}"
            ledger.fail(job, f"{summary}: {last.error}", task)
        else:
            ledger.instruct(
                e.Commit(job.spec.job, attempt, task.index, event, is_last=task.is_last, low=task.low, high=task.high)
            )
            if job.spec.is_streamed:
                deliver(ledger, job)

    def _advance(self, job: JobState) -> None:
        """If the current phase is complete, start the reduce phase or end the job."""
        last: Kind = "reduce" if job.shuffling else "map"
        if not job.input_closed or job.unfinished[last] or not self._ledger.is_live(job):
            return
        if job.shuffling or not job.spec.partitions:
            self._ledger.succeed(job, job.in_order(last))
            return
        job.shuffling = True
        self._plan_merges(job)
        # Pieces may have to be redone as one task, and with these settings no code may run twice on a record.
        runs_once = job.spec.max_attempts == 1 and not job.spec.speculation.split
        for task in [job.add_task("reduce", partition) for partition in range(job.spec.partitions)]:
            task.divisible = job.spec.splits_reduces and not runs_once
            self._reuse(job, task, job.reused_reduces.get(task.index, ()))
        self._advance(job)  # all may have been reused

    def _plan_merges(self, job: JobState) -> None:
        """On a cluster, add a task for each node that combines its map output before that crosses the network."""
        # Merging a node's maps takes them out of input order, which decides between equal keys such as 1 and 1.0.
        if not job.spec.combines or len(self.fleet.nodes) < 2 or len(job.key_types) > 1 or "mixed" in job.key_types:
            return
        by_node: dict[str, list[TaskState]] = {}
        for task in job.in_order("map"):
            assert task.output
            if task.output.node:
                by_node.setdefault(task.output.node, []).append(task)
        for node, members in by_node.items():
            if sum(member.winner.figures.get("spills", 1) for member in members if member.winner) > 1:
                merge = job.merges[node] = job.add_task("merge", len(job.merges))
                merge.node, merge.members = node, tuple(members)
                for member in members:
                    member.is_merged = True

    def _replace_spoiled(self) -> None:
        """Replace each spoiled worker that is idle, unless the job that spoiled it is the only job."""
        for worker, job in list(self._spoiled.items()):
            if worker not in self._ledger.running_on and self.jobs.keys() != {job}:
                del self._spoiled[worker]
                if worker in self.fleet.node_of:
                    self.fleet.kill(worker, self._ledger.now)

    def _dispatch(self) -> None:
        """Give each vacant slot to the job with the best claim to it."""
        vacant = self.fleet.vacant
        while vacant and (choices := [(job, *found) for job in self.jobs.values() if (found := job.next_task(vacant))]):
            job, task, node = min(choices, key=lambda choice: self._sharing.claim(choice[0]))
            self._ledger.launch_queued(job, task, vacant[node])

    def _on_tick(self) -> None:
        self._recovery.tick()
        self._replace_spoiled()
        self._dispatch()
        self._serve_starved()
        for job in list(self.jobs.values()):
            job.spec.history.as_of = self._ledger.now - job.began
            if job.active:
                self._sharing.slice_long_tasks(job)
                self._stragglers.review(job)

    def _serve_starved(self) -> None:
        """Give a reserve worker to each job that has had nothing running for a while."""
        now = self._ledger.now
        starved = [job for job in self.jobs.values() if not job.active and now - job.idle_since >= _STARVED]
        spare = {node.name: node for node in self.fleet.with_spare_reserve()} if starved else {}
        for job in sorted(starved, key=self._sharing.claim):
            if found := job.next_task(spare):
                task, node = found[0], spare.pop(found[1])
                if self.fleet.call_reserve(node, now):
                    self._ledger.launch_queued(job, task, node, reserve=True)
