"""Take orders and run them, one at a time. The same in a worker process and in an inline worker's thread."""

from __future__ import annotations

import copy
import os
import pickle
import queue
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiomr import broadcasts, codecs, shipping, task_context
from aiomr.errors import UsageError
from aiomr.protocol import Order, Plan, Reply, Request
from aiomr.scheduler.events import Failed, Succeeded
from aiomr.worker.attempt import Attempt
from aiomr.worker.blame import describe
from aiomr.worker.map_task import MapTask
from aiomr.worker.merge_task import run_merge
from aiomr.worker.reduce_task import ReduceTask
from aiomr.worker.surroundings import Follower


class Runner:
    """`serve` runs in one thread; the other methods are called from another."""

    def __init__(self, send: Callable[[Reply], None], *, own_process: bool) -> None:
        self.attempt: Attempt | None = None
        self._send = send
        self._follower = Follower(send) if own_process else None
        self._attempts: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()

    def receive(self, request: Request) -> None:
        if isinstance(request, Order):
            self.attempt = Attempt(request, self._send, own_process=self._follower is not None)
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
            task_context.current.set(attempt.context)
            if self._follower:
                task_context.process_wide = attempt.context
            outcome: Succeeded | Failed
            try:
                with shipping.recording() as classes:
                    outcome = self._run(attempt)
                attempt.plan.classes.update(classes)
            except BaseException as error:  # even SystemExit is only the attempt's failure
                outcome = describe(error, attempt.order, attempt.cpu_seconds)
            if self._follower:
                self._follower.note_imports()
                with suppress(OSError, ValueError):  # the worker may be killed at any time after this
                    sys.stdout.flush()
                    sys.stderr.flush()
            self.attempt = None
            del attempt
            self._send(outcome)

    def _run(self, attempt: Attempt) -> Succeeded:
        order, digest, key_types = attempt.order, 0, set[str]()
        plan = order.plan
        attempt.plan = replace(plan, job=_fresh_copy(plan.job)) if isinstance(plan, Plan) else self._load(plan, order)
        if self._follower:
            attempt.classes = [shipping.unship(shipped) for shipped in order.classes]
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

    def _load(self, path: str, order: Order) -> Plan:
        """Afresh for each attempt, so that none sees what another left in a function's state."""
        assert self._follower
        surroundings, shipped = pickle.loads(Path(path).read_bytes())
        surroundings.sys_path[:0] = filter(None, [order.modules])
        self._follower.follow(surroundings)
        broadcasts.offer(order.broadcasts)
        try:
            plan: Plan = shipping.unship(shipped)
        except ImportError as error:
            raise UsageError(
                f"a worker cannot import what the job needs ({error}); install it for the worker"
            ) from error
        self._follower.note_imports()
        for codec in plan.codecs:
            codecs.register(codec)
        return plan


def _fresh_copy(obj: Any) -> Any:
    """Objects start each attempt as they were given, as in a worker process. Functions stay the host's own."""
    try:
        return copy.deepcopy(obj)
    except TypeError:  # it holds a lock or the like, which is harmless here, and can be shared
        if isinstance(obj, dict):
            return {key: _fresh_copy(value) for key, value in obj.items()}
        with suppress(TypeError):
            fresh = copy.copy(obj)
            vars(fresh).update(_fresh_copy(vars(obj)))
            return fresh
        return obj
