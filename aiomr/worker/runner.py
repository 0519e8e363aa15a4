"""Run assignments one at a time, in a worker process or in the thread of the inline back end."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable
from contextvars import Context
from dataclasses import replace

from aiomr import codecs, shipping, task_context
from aiomr.errors import clear_own_frames
from aiomr.scheduler.events import Failed, Succeeded
from aiomr.shipping.shipment import Loader
from aiomr.storage import checkpoints
from aiomr.storage.files import File
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import Found, describe, frames_behind
from aiomr.worker.map_task import MapTask
from aiomr.worker.merge_task import run_merge
from aiomr.worker.preparation import WorkerProcessSetup
from aiomr.worker.protocol import Assignment, Output, Reply, Request, Submission
from aiomr.worker.reduce_task import ReduceTask


class Runner:
    """Runs attempts in the thread that calls `serve`. The other methods are called from another thread."""

    def __init__(self, send: Callable[[Reply], None], *, own_process: bool) -> None:
        self.attempt: WorkerAttempt | None = None
        self._send = send
        self._setup = WorkerProcessSetup(send) if own_process else None
        self._attempts: queue.SimpleQueue[WorkerAttempt | None] = queue.SimpleQueue()

    def receive(self, request: Request) -> None:
        if isinstance(request, Assignment):
            self.attempt = WorkerAttempt(request, self._send, own_process=self._setup is not None)
            self._attempts.put(self.attempt)
        elif (attempt := self.attempt) and attempt.assignment.attempt == request.attempt:
            attempt.propose(request.end)

    def report(self) -> None:
        if attempt := self.attempt:
            self._send(attempt.progress())

    def stop(self) -> None:
        if attempt := self.attempt:
            attempt.abandon()
        self._attempts.put(None)

    def serve(self) -> None:
        while attempt := self._attempts.get():
            submission = attempt.assignment.submission
            # Context variables hold the decimal context and much else, so no attempt gets those of another.
            context = Context() if isinstance(submission, str) or not submission.context else submission.context.copy()
            outcome = context.run(self._outcome_of, attempt)
            self.attempt = None
            del attempt, submission, context
            if self._setup and not self._setup.after_attempt():
                outcome = replace(outcome, spoils_worker=True)
            if isinstance(outcome, Failed) and outcome.detail and not self._setup:
                clear_own_frames(frames_behind(outcome.detail.exception))
            self._send(outcome)
            del outcome  # an inline failure's traceback leads back to this frame

    def _outcome_of(self, attempt: WorkerAttempt) -> Succeeded | Failed:
        task_context.current.set(attempt.context)
        if self._setup:
            task_context.process_wide = attempt.context
        try:
            with shipping.recording() as needs:
                submission = self._load(attempt)
                outcome = self._run(attempt)
        except BaseException as error:  # even SystemExit is only the attempt's failure
            return describe(error, attempt.assignment, attempt.cpu_seconds)
        submission.classes.update(each for each in needs if isinstance(each, type))
        return outcome

    def _load(self, attempt: WorkerAttempt) -> Submission:
        submission = attempt.assignment.submission
        if self._setup:
            submission, (plan, _), loader = self._setup.before_attempt(attempt.assignment)
            for codec in plan.codecs:
                codecs.register(codec)
        else:
            assert isinstance(submission, Submission)
            plan, _ = (loader := Loader(None)).load(submission.shipment)
        attempt.plan, attempt.loader = replace(plan, partitions=attempt.assignment.partitions), loader
        return submission

    def _run(self, attempt: WorkerAttempt) -> Succeeded:
        assignment, digest, key_types = attempt.assignment, 0, set[str]()
        attempt.context.partitions = attempt.plan.partitions
        os.mkdir(assignment.folder)
        if assignment.kind == "map":
            task = MapTask(attempt)
            output = task.run()
            digest, key_types = task.digest, task.key_types
        else:
            output = ReduceTask(attempt).run() if assignment.kind == "reduce" else run_merge(attempt)
        if attempt.only_locates:  # it has passed over the records, so its output must never count
            raise Found
        if assignment.entry:
            _keep(attempt, output)
        if assignment.output_folder:
            attempt.hand_in(output)
        attempt.finish([] if assignment.target else output.paths)
        return Succeeded(
            assignment.attempt,
            attempt.size,
            output,
            digest,
            "mixed" if len(key_types) > 1 else "".join(key_types),
            attempt.cpu_seconds,
            dict(attempt.metrics.figures),
            attempt.context.counters,
            attempt.metrics.hot_keys(),
            attempt.skipped,
        )


def _keep(attempt: WorkerAttempt, output: Output) -> None:
    """Put an attempt's files in the checkpoint, with any that its format has written beside them."""
    assignment = attempt.assignment
    assert assignment.entry
    folder = attempt.draft.folder if assignment.output_folder else assignment.folder
    files = {os.path.relpath(path, folder): File(path) for path in output.paths}
    if assignment.output_folder and not output.is_piece:
        files |= attempt.draft.folder.files()
    output.entry, output.checksums = assignment.entry, checkpoints.keep(assignment.entry, files)
