"""Release the output of a job that is streamed: in order, exactly once, and as soon as all before it has committed."""

from __future__ import annotations

from aiomr.scheduler import events as e
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.state import JobState, TaskState

_KEPT_ATTEMPTS = 1000


def deliver(ledger: Ledger, job: JobState) -> None:
    """Release all the output that is next in order."""
    if job.spec.partitions and job.unfinished["map"]:
        return  # a map task is being redone, which may change every partition
    while tasks := _next_ready(job):
        for task in tasks:
            assert task.output and task.winner
            del job.undelivered[task.index, task.start]
            ledger.instruct(e.Deliver(job.spec.job, task.output))
            job.due = task.following
            if not job.spec.partitions:
                _forget(job, task)


def _next_ready(job: JobState) -> list[TaskState]:
    """Return the next map task, or all the pieces of the next partition, if they have committed."""
    tasks, due = [], job.due
    while (task := job.undelivered.get(due)) and task.output:
        tasks.append(task)
        if task.is_last or not job.spec.partitions:
            return tasks
        due = task.following
    return []


def _forget(job: JobState, task: TaskState) -> None:
    """Drop what is known of a finished task, so that a stream can run for ever."""
    assert task.winner
    job.tasks["map"].remove(task)
    del job.winners[task.winner.id]
    if len(job.spec.history.attempts) >= 2 * _KEPT_ATTEMPTS:
        job.spec.history.shorten(_KEPT_ATTEMPTS)
