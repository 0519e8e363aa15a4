"""Take orders and run them, one at a time. The same in a worker process and in an inline worker's thread."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable
from contextvars import Context
from dataclasses import replace

from aiomr import codecs, shipping, task_context
from aiomr.scheduler.events import Failed, Succeeded
from aiomr.shipping.shipment import Loader
from aiomr.worker.attempt import Attempt
from aiomr.worker.blame import describe
from aiomr.worker.map_task import MapTask
from aiomr.worker.merge_task import run_merge
from aiomr.worker.preparation import Residence
from aiomr.worker.protocol import Order, Reply, Request, Submission
from aiomr.worker.reduce_task import ReduceTask


class Runner:
    """`serve` runs in one thread; the other methods are called from another."""

    def __init__(self, send: Callable[[Reply], None], *, own_process: bool) -> None:
        self.attempt: Attempt | None = None
        self._send = send
        self._residence = Residence(send) if own_process else None
        self._attempts: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()

    def receive(self, request: Request) -> None:
        if isinstance(request, Order):
            self.attempt = Attempt(request, self._send, own_process=self._residence is not None)
            self._attempts.put(self.attempt)
        elif (attempt := self.attempt) and attempt.order.attempt == request.attempt:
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
            submission = attempt.order.submission
            # Context variables hold the decimal context and much else, so no attempt gets those of another.
            context = Context() if isinstance(submission, str) or not submission.context else submission.context.copy()
            outcome = context.run(self._outcome_of, attempt)
            self.attempt = None
            del attempt, submission, context
            if self._residence and not self._residence.move_out():
                outcome = replace(outcome, spoils_worker=True)
            self._send(outcome)

    def _outcome_of(self, attempt: Attempt) -> Succeeded | Failed:
        task_context.current.set(attempt.context)
        if self._residence:
            task_context.process_wide = attempt.context
        try:
            with shipping.recording() as needs:
                submission = self._load(attempt)
                outcome = self._run(attempt)
        except BaseException as error:  # even SystemExit is only the attempt's failure
            return describe(error, attempt.order, attempt.cpu_seconds)
        submission.classes.update(each for each in needs if isinstance(each, type))
        return outcome

    def _load(self, attempt: Attempt) -> Submission:
        submission = attempt.order.submission
        if self._residence:
            submission, (plan, _), loader = self._residence.move_in(attempt.order)
            for codec in plan.codecs:
                codecs.register(codec)
        else:
            assert isinstance(submission, Submission)
            plan, _ = (loader := Loader(None)).load(submission.shipment)
        attempt.plan, attempt.loader = replace(plan, partitions=attempt.order.partitions), loader
        return submission

    def _run(self, attempt: Attempt) -> Succeeded:
        order, digest, key_types = attempt.order, 0, set[str]()
        attempt.context.partitions = attempt.plan.partitions
        os.mkdir(order.folder)
        if order.kind == "map":
            task = MapTask(attempt)
            output = task.run()
            digest, key_types = task.digest, task.key_types
        else:
            output = ReduceTask(attempt).run() if order.kind == "reduce" else run_merge(attempt)
        attempt.finish([] if order.target else output.paths)
        return Succeeded(
            order.attempt,
            attempt.size,
            output,
            digest,
            "mixed" if len(key_types) > 1 else "".join(key_types),
            attempt.cpu_seconds,
            dict(attempt.tally.figures),
            attempt.context.counters,
            attempt.tally.hot_keys(),
            attempt.skipped,
        )
