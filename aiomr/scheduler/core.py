"""The scheduler: `step(event, now)` gives the commands to carry out.

Its promises: each task has one committed attempt at a time; the committed ranges of a split tile it; a job's
output is built from one version of each map task's output; and every job ends. No event costs more as a job's
tasks grow in number.
"""

from __future__ import annotations

from itertools import count
from typing import Any

from aiomr.history import Attempt, Origin, Outcome, Progress, State
from aiomr.scheduler import events as e
from aiomr.scheduler.fleet import Fleet, Node
from aiomr.scheduler.pace import Pace
from aiomr.scheduler.state import Job, Run, Task
from aiomr.scheduler.stragglers import Stragglers

_STARVED = 0.2  # seconds that a job with nothing running waits before it gets the reserve worker


class Scheduler:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.now = 0.0
        self._commands: list[e.Command] = []
        self.fleet = Fleet(self.order)
        self._runs: dict[int, Run] = {}  # by attempt
        self._run_on: dict[int, Run] = {}  # by worker
        self._attempt_ids = count()
        self._stragglers = Stragglers(self)

    def step(self, event: e.Event, now: float) -> list[e.Command]:
        self.now = now
        match event:
            # An attempt that is not in `_runs` was killed while its message was in the pipe.
            case e.Progressed():
                if run := self._runs.get(event.attempt):
                    run.pace.observe(now, event.done, event.ticks, event.cpu_seconds)
                    if run.attempt.kind != "map":
                        run.attempt.size = event.size
                return []
            case e.Succeeded() if run := self._runs.get(event.attempt):
                self._on_succeeded(run, event)
            case e.Failed() if run := self._runs.get(event.attempt):
                self._on_failed(run, event)
            case e.SplitAnswered() if run := self._runs.get(event.attempt):
                self._on_split_answered(run, event.end)
            case e.WorkerReady():
                self.fleet.ready(event.worker, now)
            case e.WorkerLost() if event.worker in self.fleet.homes:
                self._on_worker_lost(event)
            case e.NodeJoined():
                node = self.fleet.nodes[event.node] = Node(event.node, event.slots, event.has_reserve)
                self.fleet.replenish(node, now)
            case e.NodeLost() if event.node in self.fleet.nodes:
                self._on_node_lost(event)
            case e.JobSubmitted():
                self._on_submitted(event)
            case e.SplitsAdded() if job := self.jobs.get(event.job):
                self._on_splits_added(job, event)
            case e.InputClosed() if job := self.jobs.get(event.job):
                job.input_closed = True
                self._advance(job)
            case e.JobCancelled() if job := self.jobs.get(event.job):
                self._end_job(job, "cancelled")
            case e.Tick():
                self._on_tick()
        self._dispatch()
        commands, self._commands = self._commands, []
        return commands

    def progress(self, job: int, now: float) -> Progress | None:
        return self.jobs[job].progress(now) if job in self.jobs else None

    def queued_maps(self, job: int) -> int:
        return len(self.jobs[job].queues["map"]) if job in self.jobs else 0

    def map_outputs(self, job: int) -> list[Any]:
        return [task.output.output for task in self.jobs[job].maps if task.output]

    def order(self, command: e.Command) -> None:
        self._commands.append(command)

    # Jobs

    def _on_submitted(self, event: e.JobSubmitted) -> None:
        self.jobs[event.job] = Job(event, self.now, last_served=-1, idle_since=self.now)
        event.history.workers, event.history.partitions = self.fleet.slots, event.partitions
        for node in self.fleet.nodes.values():
            if node.is_broken:  # whatever stopped workers from starting may have been mended
                node.failed_starts = 0
                self.fleet.replenish(node, self.now)

    def _on_splits_added(self, job: Job, event: e.SplitsAdded) -> None:
        for size in event.sizes:
            task = job.add_task("map", event.source)
            task.split, task.end, task.divisible = job.splits, size, event.divisible
            job.splits += 1
            job.input_size += size

    def _advance(self, job: Job) -> None:
        """Move on if a phase is complete."""
        if job.shuffling and not job.unfinished["reduce"]:
            self._succeed(job, job.reduces)
        elif job.input_closed and not job.unfinished["map"] and not job.shuffling:
            if not job.spec.partitions:
                self._succeed(job, job.maps_in_order())
                return
            job.shuffling = True
            self._plan_merges(job)
            for partition in range(job.spec.partitions):
                job.add_task("reduce").split = partition

    def _plan_merges(self, job: Job) -> None:
        # Merging a node's maps takes them out of input order, which decides between equal keys such as 1 and 1.0.
        if not job.spec.combines or len(self.fleet.nodes) < 2 or len(job.key_types) > 1 or "mixed" in job.key_types:
            return
        by_node: dict[str, list[Task]] = {}
        for task in job.maps_in_order():
            assert task.output
            by_node.setdefault(task.output.node, []).append(task)
        for node, members in by_node.items():
            if sum(member.winner.figures.get("spills", 1) for member in members if member.winner) > 1:
                merge = job.add_task("merge")
                merge.node, merge.members = node, tuple(members)

    def _succeed(self, job: Job, tasks: list[Task]) -> None:
        self._end_job(job, "succeeded")
        self.order(e.JobSucceeded(job.spec.job, [task.output for task in tasks if task.output]))

    def fail(self, job: Job, summary: str, task: Task | None = None, detail: object = None) -> None:
        if job.spec.job in self.jobs:
            job.spec.history.error = summary
            self._end_job(job, "failed")
            self.order(e.JobFailed(job.spec.job, summary, task.name if task else None, detail))

    def _end_job(self, job: Job, state: State) -> None:
        del self.jobs[job.spec.job]
        for run in list(job.runs.values()):
            self.kill(run, "cancelled", "its job ended")
        job.spec.history.state, job.spec.history.seconds = state, self.now - job.began

    # Starting and ending attempts

    def _dispatch(self) -> None:
        """Give each vacant slot to the job that has fewest attempts running, and has waited longest."""
        waiting = [job for job in self.jobs.values() if any(job.queues.values())] if self.fleet.open else []
        for node in list(self.fleet.open.values()) if waiting else ():
            while node.vacancies > 0:
                ready = [(job, task) for job in waiting if (task := job.next_task(node.name))]
                if not ready:
                    if not any(job.queues["merge"] for job in waiting):
                        return  # only a merge is tied to a node, so no other node would find work either
                    break
                job, task = min(ready, key=lambda choice: (len(choice[0].runs), choice[0].last_served))
                job.dequeue(task)
                self.launch(job, task, node, task.origin, task.reason)

    def launch(self, job: Job, task: Task, node: Node, origin: Origin, reason: str, *, reserve: bool = False) -> None:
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
        self._runs[attempt.id] = self._run_on[worker] = job.runs[attempt.id] = run
        inputs = (
            job.reduce_inputs() if kind == "reduce" else [member.output for member in task.members if member.output]
        )
        self.order(e.Launch(job.spec.job, attempt, task.split, inputs))

    def _end(self, run: Run, outcome: Outcome, error: str = "") -> None:
        job, task, attempt = run.job, run.task, run.attempt
        del self._runs[attempt.id], self._run_on[attempt.worker], job.runs[attempt.id]
        task.runs.remove(run)
        if not task.runs:
            del task.stage.running[task.name]
        self.fleet.release(attempt.worker, reserve=run.on_reserve)
        job.idle_since = self.now
        attempt.ended, attempt.outcome, attempt.error = self.now - job.began, outcome, error
        attempt.cpu_seconds = run.pace.cpu
        attempt.trace = [(round(time - job.began, 4), done) for time, done in run.pace.trace]
        if attempt.seconds > 0 and attempt.size:
            task.stage.node_rates[attempt.node] = run.pace.done / attempt.seconds
        if outcome != "committed":
            self.order(e.Discard(job.spec.job, attempt))

    def kill(self, run: Run, outcome: Outcome, why: str) -> None:
        """End an attempt by killing its worker, the only way that works whatever its code is doing."""
        self._end(run, outcome, why)
        self.fleet.kill(run.attempt.worker, self.now)

    def _on_succeeded(self, run: Run, event: e.Succeeded) -> None:
        job, task, attempt = run.job, run.task, run.attempt
        if attempt.kind == "map" and event.size != task.end - task.start:
            self._on_failed(run, e.Failed(attempt.id, "it covered another range than its task's"))
            return
        run.pace.observe(self.now, event.size, run.pace.ticks + 1, event.cpu_seconds)
        attempt.size, attempt.figures, attempt.counters = event.size, event.figures, event.counters
        attempt.hot_keys, attempt.skipped = event.hot_keys, list(event.skipped)
        self._end(run, "committed")
        for rival in list(task.runs):
            self.kill(rival, "killed by speculation", f"attempt {attempt.number} finished first")
        task.stage.durations.append(attempt.seconds)
        task.stage.silences.append(run.pace.longest_silence)
        if attempt.size and attempt.seconds > 0:
            task.stage.rates.append(attempt.size / attempt.seconds)
        if task.winner:
            self._replace_winner(job, task, differs=event.digest != task.digest)
        task.winner, task.digest, task.divisible = attempt, event.digest, False
        job.winners[attempt.id] = task
        job.set_output(task, e.Committed(attempt.id, attempt.node, event.output))
        if event.key_type:
            job.key_types.add(event.key_type)
        job.skipped += len(event.skipped)
        if job.skipped > job.spec.most_skipped:
            last = event.skipped[-1]
            where = ", ".join(filter(None, (last.path, last.place)))
            summary = f"more than skip_bad_records={job.spec.most_skipped} records were bad; the latest is at {where}"
            self.fail(job, f"{summary}: {last.error}", task)
        if job.spec.job in self.jobs:
            self._advance(job)

    def _on_failed(self, run: Run, event: e.Failed) -> None:
        job, task = run.job, run.task
        run.pace.cpu = max(run.pace.cpu, event.cpu_seconds)
        if event.lost_input is None:
            self._end(run, "failed", event.error)
            self._count_failure(job, task, event)
            return
        self._end(run, "lost", event.error)
        self._retry(job, task, "an input of its last attempt was lost")
        source = job.winners.get(event.lost_input)
        if source and source.output and source.output.attempt == event.lost_input:
            self._lose_output(job, source, event.error)

    def _count_failure(self, job: Job, task: Task, event: e.Failed) -> None:
        task.failures += 1
        if event.fatal:
            self.fail(job, f"{task.name} failed: {event.error}", task, event.detail)
        elif event.signature in task.signatures:
            self.fail(job, f"{task.name} failed twice in the same place: {event.error}", task, event.detail)
        elif task.failures >= job.spec.max_attempts and not task.runs:
            times = "" if task.failures == 1 else f" {task.failures} times"
            self.fail(job, f"{task.name} failed{times}: {event.error}", task, event.detail)
        else:
            task.signatures += (event.signature,) if event.signature else ()
            self._retry(job, task, event.error)

    def _retry(self, job: Job, task: Task, reason: str) -> None:
        if not task.runs:
            task.origin, task.reason = "retry", reason
            job.enqueue(task, first=True)
            if task.stage.kind == "reduce" and job.spec.max_attempts == 1:
                self.fail(job, f"{task.name} cannot be redone with max_attempts=1: {reason}", task)

    def _on_split_answered(self, run: Run, end: int | None) -> None:
        job, task = run.job, run.task
        run.proposed = None
        if end is None:
            run.next_proposal = self.now + max(0.25, (self.now - run.pace.started) / 4)
            return
        rest = job.add_task("map", task.stage.source, first=True)
        rest.split, rest.start, rest.end, rest.divisible = task.split, end, task.end, True
        rest.origin, rest.reason, rest.costly_since = "split", run.split_reason, task.costly_since
        task.end, run.attempt.size = end, end - task.start
        for rival in [other for other in task.runs if other is not run]:  # launched while the answer was on its way
            self.kill(rival, "killed by speculation", "its task was split")

    # Losses

    def _on_worker_lost(self, event: e.WorkerLost) -> None:
        node, run = self.fleet.homes[event.worker], self._run_on.get(event.worker)
        error = f"its worker {event.reason}"
        if run:
            self._end(run, "failed", error)
        self.fleet.forget(event.worker, self.now)
        if run:
            self._count_failure(run.job, run.task, e.Failed(run.attempt.id, error))
        if node.is_broken and not any(each.workers for each in self.fleet.nodes.values()):
            self.fleet.complaint = f"no worker could be started: the last one {event.reason}"
            for job in list(self.jobs.values()):
                self.fail(job, self.fleet.complaint)

    def _on_node_lost(self, event: e.NodeLost) -> None:
        node = self.fleet.nodes.pop(event.node)
        for worker in [worker for worker, home in self.fleet.homes.items() if home is node]:
            if worker in self.fleet.homes:  # else it was killed along with a job that has just failed
                self._on_worker_lost(e.WorkerLost(worker, f"was on the node {event.node}, which {event.reason}"))
        for job in list(self.jobs.values()):
            for merge in job.merges:
                if merge.node == event.node and job.spec.job in self.jobs:
                    self._drop_merge(job, merge)
            # The output of a map-only job, like a reduce task's, left the node before it was committed.
            for task in job.maps if job.spec.partitions else ():
                if task.output and task.output.node == event.node and job.spec.job in self.jobs:
                    self._lose_output(job, task, f"its output was on the node {event.node}, which {event.reason}")

    def _lose_output(self, job: Job, task: Task, why: str) -> None:
        if job.spec.job not in self.jobs:
            return
        if task.stage.kind == "merge":
            self._drop_merge(job, task)
            return
        for merge in job.merges:
            if task in merge.members:
                self._drop_merge(job, merge)
        job.set_output(task, None)
        self._count_failure(job, task, e.Failed(-1, why))

    def _drop_merge(self, job: Job, merge: Task) -> None:
        """Reducers read the members' own output instead."""
        if not merge.members:
            return
        for run in list(merge.runs):
            self.kill(run, "lost", "its input was lost")
        if merge in job.queues["merge"]:
            job.dequeue(merge)
        if merge.output and merge.winner:
            job.set_output(merge, None)
            merge.winner.outcome = "lost"
        job.unfinished["merge"] -= 1
        merge.members = ()

    def _replace_winner(self, job: Job, task: Task, *, differs: bool) -> None:
        """A task has been redone. Until now its first result stood, as finished reduce tasks were built on it."""
        assert task.winner
        task.winner.outcome, task.winner.error = "lost", task.reason
        job.skipped -= len(task.winner.skipped)
        self.order(e.Discard(job.spec.job, task.winner))
        if not differs or task.stage.kind != "map":
            return
        # The mapper is not deterministic, so a pair may have moved between partitions, to be counted twice or never.
        why = f"{task.name} gave other output when it was redone"
        for reduce in job.reduces:
            if reduce.output or reduce.runs:
                for run in list(reduce.runs):
                    self.kill(run, "lost", why)
                if reduce.output:
                    job.set_output(reduce, None)
                self._retry(job, reduce, why)

    # Time

    def _on_tick(self) -> None:
        for run in list(self._runs.values()):
            timeout = run.job.spec.task_timeout
            if self.now - run.pace.active > timeout and run.attempt.id in self._runs:
                error = f"it made no progress for {timeout:g} s. If that is expected, raise task_timeout"
                self.kill(run, "failed", error)
                self._count_failure(run.job, run.task, e.Failed(run.attempt.id, error))
        self._dispatch()
        for job in list(self.jobs.values()):
            if job.runs:
                self._stragglers.review(job)
        starved = [job for job in self.jobs.values() if not job.runs and self.now - job.idle_since >= _STARVED]
        for job in sorted(starved, key=lambda job: job.last_served):
            for node in self.fleet.nodes.values():
                if node.busy == node.slots and (task := job.next_task(node.name)) and self.reserve_is_ready(node):
                    job.dequeue(task)
                    self.launch(job, task, node, task.origin, task.reason, reserve=True)
                    break

    def reserve_is_ready(self, node: Node) -> bool:
        """Whether the node's reserve worker can take an attempt now. If it is not there yet, this starts it."""
        if not node.has_reserve or node.reserve_busy:
            return False
        self.fleet.replenish(node, self.now, reserve=True)
        return bool(node.idle)
