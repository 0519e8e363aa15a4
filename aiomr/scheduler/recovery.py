"""Decide what to redo when an attempt fails or a worker, a node or some output is lost, and when to give up."""

from __future__ import annotations

from aiomr.history import Outcome
from aiomr.scheduler import events as e
from aiomr.scheduler.deaths import Deaths
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.state import AttemptState, JobState, TaskState
from aiomr.sizes import format_setting


class Recovery:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._fleet = ledger.fleet
        self._last_had_workers = 0.0

    def attempt_failed(self, running: AttemptState, event: e.Failed) -> None:
        job, task = running.job, running.task
        running.pace.cpu = max(running.pace.cpu, event.cpu_seconds)
        if event.must_be_whole:
            self._rejoin(job, task.index, event.error)
            return
        if event.lost_input is None:
            self._ledger.end(running, "failed", event.error)
            self._count_failure(job, task, event)
            return
        self._ledger.end(running, "lost", event.error)
        source = job.winners.get(event.lost_input)
        self._retry(job, task, "an input of its last attempt was lost")
        if source and source.output and source.output.attempt == event.lost_input:
            self._lose_output(job, source, event.error)
        if task.stage.kind == "reduce" and job.spec.max_attempts == 1 and not task.active:
            self._ledger.fail(job, f"{task.name} cannot be redone with max_attempts=1: {event.error}", task)

    def _rejoin(self, job: JobState, partition: int, why: str) -> None:
        """Throw away the pieces of a partition, and reduce it again as one task."""
        whole, *others = pieces = [task for task in job.in_order("reduce") if task.index == partition]
        for task in pieces:
            if task.output:
                job.set_output(task, None)
            elif not task.active:
                job.dequeue(task)
            for running in list(task.active):
                self._ledger.kill(running, "lost", why)
            if task.winner:
                task.reason = why
                self.replace_winner(job, task, differs=False)
        for task in others:
            job.remove_task(task)
        whole.end, whole.high, whole.is_last, whole.weight = 0, None, True, 1
        whole.divisible = False
        whole.winner = whole.deaths = None
        self._retry(job, whole, why)

    def worker_lost(self, event: e.WorkerLost) -> None:
        worker, reason = event.worker, event.reason
        node, running = self._fleet.node_of[worker], self._ledger.running_on.get(worker)
        error = f"its worker {reason}"
        if running:
            self._ledger.end(running, "failed", error)
        self._fleet.forget(worker, self._ledger.now, reason)
        if running and event.passed_limit:
            self._passed_limit(running.job, running.task, event.record)
        elif running:
            self._count_death(running, event, error)
        if node.is_broken:
            self._check_workers()

    def _passed_limit(self, job: JobState, task: TaskState, record: int | None) -> None:
        """Fail a job whose worker has passed its memory limit, but first have an attempt look up the record.

        The record is never skipped. It may only have been the last straw, and then dropping it would be wrong.
        """
        deaths = task.deaths = task.deaths or Deaths()
        if record is None or deaths.over_limit is not None:
            self._fail_over_limit(job, task, None)
            return
        deaths.over_limit = record
        for rival in list(task.active):
            self._ledger.kill(rival, "cancelled", "another attempt passed memory_limit")
        self._retry(job, task, "its worker passed memory_limit, so the input is read again only to name the record")

    def _fail_over_limit(self, job: JobState, task: TaskState, detail: object) -> None:
        limit = format_setting(job.spec.memory_limit or 0)
        summary = f"{task.name} failed: its worker passed the memory_limit of {limit}, and was killed"
        self._ledger.fail(job, f"{summary}. Make the job hold less at once, or raise memory_limit", task, detail)

    def _count_death(self, running: AttemptState, event: e.WorkerLost, error: str) -> None:
        """Retry a task whose worker has died, without the record that is to blame if that may be skipped."""
        job, task, record, detail = running.job, running.task, event.record, None
        if task.stage.kind == "map":
            record = record if task.deaths else None  # so that a memory limit does not change how deaths count
            deaths = task.deaths = task.deaths or Deaths()
            if record is not None and deaths.over_limit is None and deaths.blames(record):
                limit = job.spec.most_skipped
                if record in deaths.killers or job.skipped + len(deaths.killers) < limit:
                    task.failures -= deaths.skip(record, error)
                    self._retry(job, task, f"{error}, on a record that will be skipped")
                    return
                remedy = f"Raise skip_bad_records={limit}" if limit else "Set skip_bad_records"
                error, detail = f"{error}, more than once on the same record. {remedy} to skip it", event.detail
        self._count_failure(job, task, e.Failed(running.attempt.id, error, detail=detail))

    def node_lost(self, node: str, reason: str) -> None:
        for worker in self._fleet.remove(node):
            if worker in self._fleet.node_of:  # else it was killed along with a job that has just failed
                self.worker_lost(e.WorkerLost(worker, f"was on the node {node}, which {reason}"))
        why = f"its output was on the node {node}, which {reason}"
        for job in list(self._ledger.jobs.values()):
            if merge := job.merges.get(node):
                self.drop_merge(job, merge, "lost", why)
            for task in list(job.held_by.get(node, ())):
                self._lose_output(job, task, why)

    def tick(self) -> None:
        """Kill the attempts that have made no progress for `task_timeout`, and check that there are workers."""
        ledger = self._ledger
        for running in list(ledger.active.values()):
            timeout = running.job.spec.task_timeout
            if ledger.now - running.pace.active > timeout and running.attempt.id in ledger.active:
                error = f"it made no progress for {timeout:g} s. If that is expected, raise task_timeout"
                ledger.kill(running, "failed", error)
                self._count_failure(running.job, running.task, e.Failed(running.attempt.id, error))
        self._check_workers()

    def _check_workers(self) -> None:
        """Fail the jobs, and drop the merge tasks, that are waiting for a worker that will not come."""
        ledger, nodes = self._ledger, self._fleet.nodes
        if self._fleet.node_of:
            self._last_had_workers = ledger.now
        elif nodes:
            self._fleet.complaint = f"no worker could be started: the last one {self._fleet.start_failure}"
        for job in list(ledger.jobs.values()):
            timeout = job.spec.task_timeout
            if self._fleet.node_of:
                for merge in [task for task in job.queues["merge"] if not nodes[task.node].workers]:
                    self.drop_merge(job, merge, "lost", "its node has no workers")
            elif nodes and self._fleet.complaint:
                ledger.fail(job, self._fleet.complaint)
            elif ledger.now - max(self._last_had_workers, job.began) > timeout:
                ledger.fail(job, f"the cluster has had no nodes for {timeout:g} s (task_timeout)")

    def replace_winner(self, job: JobState, task: TaskState, *, differs: bool) -> None:
        """Discard a task's earlier winner, now that the task has been redone.

        The earlier one counted until now, because finished reduce tasks were built on it. If the new output `differs`,
        those reduce tasks are redone too.
        """
        assert task.winner
        task.winner.outcome, task.winner.error = "lost", task.winner.error or task.reason
        job.skipped -= len(task.winner.skipped)
        self._ledger.instruct(e.Discard(job.spec.job, task.winner))
        if not differs or task.stage.kind != "map":
            return
        # The mapper is not deterministic, so a pair may have moved between partitions, to be counted twice or never.
        why = f"{task.name} gave other output when it was redone"
        if job.due > (0, 0):
            advice = "Make the mapper deterministic, or use run() in place of stream()"
            self._ledger.fail(job, f"{why}, after part of the output had been streamed. {advice}", task)
            return
        for reduce in job.tasks["reduce"]:
            if reduce.output or reduce.active:
                for running in list(reduce.active):
                    self._ledger.kill(running, "lost", why)
                if reduce.output:
                    job.set_output(reduce, None)
                    self._ledger.note_loss(job, reduce, why)
                self._retry(job, reduce, why)

    def drop_merge(self, job: JobState, merge: TaskState, outcome: Outcome, why: str) -> None:
        """Give up a merge task. Reduce tasks then read the output of its map tasks directly."""
        if not merge.members or not self._ledger.is_live(job):
            return
        if merge.output and merge.winner:
            job.set_output(merge, None)
            merge.winner.outcome = "lost"
            self._ledger.note_loss(job, merge, why)
        elif merge.active:
            self._ledger.kill(merge.active[0], outcome, why)
        else:
            job.dequeue(merge)
        job.unfinished["merge"] -= 1
        merge.stage.total -= 1
        merge.members = ()

    def _lose_output(self, job: JobState, task: TaskState, why: str) -> None:
        if not self._ledger.is_live(job):
            return
        assert task.output
        if (merge := job.merges.get(task.output.node)) and (task is merge or task.is_merged):
            self.drop_merge(job, merge, "lost", why)
        if task.stage.kind == "map":
            task.is_merged = False
            job.set_output(task, None)
            self._ledger.note_loss(job, task, why)
            self._count_failure(job, task, e.Failed(-1, why))

    def _count_failure(self, job: JobState, task: TaskState, event: e.Failed) -> None:
        """Retry a task that has failed, or fail its job if another attempt cannot help or is not allowed."""
        task.failures += 1
        if task.deaths and task.deaths.over_limit is not None:
            self._fail_over_limit(job, task, event.detail)
        elif event.fatal:
            self._ledger.fail(job, f"{task.name} failed: {event.error}", task, event.detail)
        elif event.signature in task.signatures:
            self._ledger.fail(job, f"{task.name} failed twice in the same place: {event.error}", task, event.detail)
        elif task.failures >= job.spec.max_attempts and not task.active:
            times = "" if task.failures == 1 else f" {task.failures} times"
            self._ledger.fail(job, f"{task.name} failed{times}: {event.error}", task, event.detail)
        else:
            task.signatures += (event.signature,) if event.signature else ()
            self._retry(job, task, event.error)

    def _retry(self, job: JobState, task: TaskState, reason: str) -> None:
        if not task.active:
            task.origin, task.reason = "retry", reason
            job.enqueue(task, first=True)
