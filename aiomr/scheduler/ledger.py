"""The jobs and attempts that are under way, and the only ways to start and end them."""

from __future__ import annotations

from itertools import count

from aiomr.history import Attempt, Origin, Outcome, State
from aiomr.scheduler import events as e
from aiomr.scheduler.deaths import Deaths
from aiomr.scheduler.fleet import Fleet, NodeState
from aiomr.scheduler.pace import Pace
from aiomr.scheduler.state import AttemptState, JobState, TaskState

_MOST_POINTS = 32  # in the trace of an attempt that is still running


class Ledger:
    """The state that the scheduler's parts share. It writes each start and end into the job's History."""

    def __init__(self) -> None:
        self.now = 0.0
        self.jobs: dict[int, JobState] = {}
        self.active: dict[int, AttemptState] = {}  # by attempt
        self.running_on: dict[int, AttemptState] = {}  # by worker
        self.instructions: list[e.Instruction] = []  # those given so far in the current step
        self.fleet = Fleet(self.instruct)
        self._attempt_ids = count()

    def instruct(self, instruction: e.Instruction) -> None:
        self.instructions.append(instruction)

    def is_live(self, job: JobState) -> bool:
        return job.spec.job in self.jobs

    def launch_queued(self, job: JobState, task: TaskState, node: NodeState, *, reserve: bool = False) -> None:
        job.dequeue(task)
        self.launch(job, task, node, task.origin, task.reason, reserve=reserve)

    def launch(
        self, job: JobState, task: TaskState, node: NodeState, origin: Origin, reason: str, *, reserve: bool
    ) -> None:
        kind, worker = task.stage.kind, self.fleet.claim(node, reserve=reserve)
        attempt = self._new_attempt(job, task, origin, worker, node.name)
        attempt.reason = reason
        job.last_served = attempt.id
        running = AttemptState(job, task, attempt, Pace(self.now), reserve)
        task.active.append(running)
        task.stage.running[task.name] = task
        self.active[attempt.id] = self.running_on[worker] = job.active[attempt.id] = running
        inputs = job.reduce_inputs() if kind == "reduce" else [each.output for each in task.members if each.output]
        limit = job.spec.memory_limit
        watch = (task.deaths or Deaths()).watch(limit) if task.deaths or limit else None
        self.instruct(
            e.Launch(
                job.spec.job, attempt, task.index, inputs, watch, low=task.low, high=task.high, divisible=task.divisible
            )
        )

    def reuse(self, job: JobState, task: TaskState) -> Attempt:
        """Record that a task's output comes from an earlier run."""
        attempt = self._new_attempt(job, task, "reused", -1, "")
        attempt.ended, attempt.outcome = attempt.started, "committed"
        return attempt

    def _new_attempt(self, job: JobState, task: TaskState, origin: Origin, worker: int, node: str) -> Attempt:
        kind, started = task.stage.kind, self.now - job.began
        attempt = Attempt(next(self._attempt_ids), task.name, kind, task.launched, origin, worker, node, started)
        attempt.source, attempt.start, attempt.size = task.stage.source, task.start, max(task.end - task.start, 0)
        attempt.partition = task.index if kind == "reduce" else None
        job.spec.history.attempts.append(attempt)
        task.launched += 1
        return attempt

    def note_progress(self, running: AttemptState, done: float) -> None:
        """Keep a rough trace for reports of a running job. `end` replaces it with an even sample."""
        trace = running.attempt.trace
        if done != (trace[-1][1] if trace else 0):
            if len(trace) >= _MOST_POINTS:
                del trace[::2]
            trace.append((self.now - running.job.began, done))

    def note_loss(self, job: JobState, task: TaskState, why: str) -> None:
        """Record that a task's committed output has just gone missing."""
        if task.winner:
            task.winner.lost_at, task.winner.error = self.now - job.began, why

    def end(self, running: AttemptState, outcome: Outcome, error: str = "") -> None:
        """Record an attempt's outcome and free its worker. Unless it committed, have its files removed."""
        job, task, attempt = running.job, running.task, running.attempt
        del self.active[attempt.id], self.running_on[attempt.worker], job.active[attempt.id]
        task.active.remove(running)
        if not task.active:
            del task.stage.running[task.name]
        self.fleet.release(attempt.worker, reserve=running.on_reserve)
        if not running.on_reserve:  # a job that has waited for the reserve does not wait again for each task
            job.idle_since = self.now
        attempt.ended, attempt.outcome, attempt.error = self.now - job.began, outcome, error
        attempt.cpu_seconds = running.pace.cpu
        job.worked += attempt.seconds
        attempt.trace = [(round(time - job.began, 4), done) for time, done in running.pace.trace]
        if len(self.fleet.nodes) > 1:
            job.judge_node(running)
        if outcome != "committed":
            self.instruct(e.Discard(job.spec.job, attempt))

    def kill(self, running: AttemptState, outcome: Outcome, why: str) -> None:
        """End an attempt by killing its worker, the only way that works whatever its code is doing."""
        self.end(running, outcome, why)
        self.fleet.kill(running.attempt.worker, self.now)

    def succeed(self, job: JobState, tasks: list[TaskState]) -> None:
        """End a job whose output is that of `tasks`, in their order."""
        self.end_job(job, "succeeded")
        self.instruct(e.JobSucceeded(job.spec.job, [task.output for task in tasks if task.output]))

    def fail(self, job: JobState, summary: str, task: TaskState | None = None, detail: object = None) -> None:
        if self.is_live(job):
            job.spec.history.error = summary
            self.end_job(job, "failed")
            self.instruct(e.JobFailed(job.spec.job, summary, task.name if task else None, detail))

    def end_job(self, job: JobState, state: State) -> None:
        del self.jobs[job.spec.job]
        for running in list(job.active.values()):
            self.kill(running, "cancelled", "its job ended")
        job.spec.history.state, job.spec.history.seconds = state, self.now - job.began
