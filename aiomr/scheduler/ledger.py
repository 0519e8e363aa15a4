"""The jobs and attempts that are under way, and the only ways to start and end them."""

from __future__ import annotations

from itertools import count

from aiomr.history import Attempt, Origin, Outcome, State
from aiomr.scheduler import events as e
from aiomr.scheduler.fleet import Fleet, Node
from aiomr.scheduler.pace import Pace
from aiomr.scheduler.state import Job, Run, Task


class Ledger:
    def __init__(self) -> None:
        self.now = 0.0
        self.jobs: dict[int, Job] = {}
        self.runs: dict[int, Run] = {}  # by attempt
        self.run_on: dict[int, Run] = {}  # by worker
        self.commands: list[e.Command] = []  # of the current step
        self.fleet = Fleet(self.order)
        self._attempt_ids = count()

    def order(self, command: e.Command) -> None:
        self.commands.append(command)

    def is_live(self, job: Job) -> bool:
        return job.spec.job in self.jobs

    def launch_queued(self, job: Job, task: Task, node: Node, *, reserve: bool = False) -> None:
        job.dequeue(task)
        self.launch(job, task, node, task.origin, task.reason, reserve=reserve)

    def launch(self, job: Job, task: Task, node: Node, origin: Origin, reason: str, *, reserve: bool) -> None:
        kind, worker = task.stage.kind, self.fleet.claim(node, reserve=reserve)
        attempt = Attempt(next(self._attempt_ids), task.name, kind, task.launched, origin, worker, node.name, 0.0)
        attempt.started, attempt.reason, attempt.source = self.now - job.began, reason, task.stage.source
        attempt.start, attempt.size = task.start, task.end - task.start
        attempt.partition = task.split if kind == "reduce" else None
        job.spec.history.attempts.append(attempt)
        job.last_served = attempt.id
        task.launched += 1
        run = Run(job, task, attempt, Pace(self.now), reserve)
        task.runs.append(run)
        task.stage.running[task.name] = task
        self.runs[attempt.id] = self.run_on[worker] = job.runs[attempt.id] = run
        inputs = job.reduce_inputs() if kind == "reduce" else [each.output for each in task.members if each.output]
        self.order(e.Launch(job.spec.job, attempt, task.split, inputs))

    def end(self, run: Run, outcome: Outcome, error: str = "") -> None:
        job, task, attempt = run.job, run.task, run.attempt
        del self.runs[attempt.id], self.run_on[attempt.worker], job.runs[attempt.id]
        task.runs.remove(run)
        if not task.runs:
            del task.stage.running[task.name]
        self.fleet.release(attempt.worker, reserve=run.on_reserve)
        if not run.on_reserve:  # a job that has waited for the reserve does not wait again for each task
            job.idle_since = self.now
        attempt.ended, attempt.outcome, attempt.error = self.now - job.began, outcome, error
        attempt.cpu_seconds = run.pace.cpu
        attempt.trace = [(round(time - job.began, 4), done) for time, done in run.pace.trace]
        if len(self.fleet.nodes) > 1:
            job.judge_node(run)
        if outcome != "committed":
            self.order(e.Discard(job.spec.job, attempt))

    def kill(self, run: Run, outcome: Outcome, why: str) -> None:
        """End an attempt by killing its worker, the only way that works whatever its code is doing."""
        self.end(run, outcome, why)
        self.fleet.kill(run.attempt.worker, self.now)

    def succeed(self, job: Job, tasks: list[Task]) -> None:
        self.end_job(job, "succeeded")
        self.order(e.JobSucceeded(job.spec.job, [task.output for task in tasks if task.output]))

    def fail(self, job: Job, summary: str, task: Task | None = None, detail: object = None) -> None:
        if self.is_live(job):
            job.spec.history.error = summary
            self.end_job(job, "failed")
            self.order(e.JobFailed(job.spec.job, summary, task.name if task else None, detail))

    def end_job(self, job: Job, state: State) -> None:
        del self.jobs[job.spec.job]
        for run in list(job.runs.values()):
            self.kill(run, "cancelled", "its job ended")
        job.spec.history.state, job.spec.history.seconds = state, self.now - job.began
