"""Take work that an earlier run has finished in place of running tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from aiomr.history import Attempt
from aiomr.scheduler.events import Reused, Succeeded
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.state import JobState, TaskState


def carve(
    ledger: Ledger, job: JobState, task: TaskState, pieces: Sequence[Reused]
) -> Iterator[tuple[TaskState, Attempt, Succeeded]]:
    """Cut a task for each piece out of a queued one, and yield it to be committed. The gaps stay in the queue.

    The pieces are in order. Those of a reduce task start at its first key, and have no gaps between them.
    """
    for piece in pieces:
        if piece.start > task.start:
            task = job.shrink(task, piece.start, None)
        done, end = task, piece.start + piece.succeeded.size
        if not piece.is_last and task.stage.kind == "map":
            task = job.shrink(done, end, None)
        elif not piece.is_last:
            done.end = end + piece.succeeded.size  # a guess, by which the two share the task's weight
            task = job.shrink(done, end, piece.high)
            task.end = 0
        job.dequeue(done)
        attempt = ledger.reuse(job, done)
        attempt.size = piece.succeeded.size
        yield done, attempt, piece.succeeded
