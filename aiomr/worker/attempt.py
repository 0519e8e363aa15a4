"""The state of the attempt that a worker is running."""

from __future__ import annotations

import math
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from aiomr.errors import InputError
from aiomr.formats.base import Pairs
from aiomr.formats.memory.stored import store
from aiomr.formats.tables import layout
from aiomr.history import Skipped
from aiomr.scheduler.events import Delayed, Progressed, SplitAnswered
from aiomr.shipping.shipment import Loader
from aiomr.shuffle.metrics import Metrics
from aiomr.storage.files import File
from aiomr.storage.output_folder import Draft, OutputFolder
from aiomr.task_context import Context
from aiomr.worker.blame import Blamed, is_debugger_quit, shortage_in
from aiomr.worker.cursor import Cursor
from aiomr.worker.injection import FaultInjector
from aiomr.worker.notes import Note
from aiomr.worker.protocol import Assignment, Output, Plan, Reply

T = TypeVar("T")
Writer = Callable[[OutputFolder, Pairs], list[File]]


def _cpu_seconds() -> float:
    """The CPU time of this process, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Abandoned(BaseException):
    """Unwinds an inline attempt, which has no process to kill."""


class WorkerAttempt:
    """One attempt, as its worker sees it. `progress`, `propose` and `abandon` are called from a second thread."""

    plan: Plan
    loader: Loader

    def __init__(self, assignment: Assignment, send: Callable[[Reply], None], *, own_process: bool) -> None:
        self.assignment = assignment
        self.send = send
        self.metrics = Metrics()
        self.context = Context(
            assignment.task,
            assignment.number,
            folder=assignment.folder,
            keep_alive=self._tick,
            safepoint=self.safepoint,
            count=self.metrics.count,
        )
        self.skipped: list[Skipped] = []
        self.note: Note | None = None
        self.start = self.size = 0  # of its range. A whole reduce task learns its size when it opens its runs.
        if assignment.range:
            self.start, self.size = assignment.range.start, assignment.range.end - assignment.range.start
        self.proposal: int | None = None
        self.on_proposal: Callable[[int], None] | None = None  # if set, it answers in place of the main thread
        self.setup_seconds = 0.0
        self._is_set_up = False
        self._cursor = Cursor([], 0, 0)
        self._abandoned = threading.Event()
        self._injector = assignment.injection and FaultInjector(
            assignment.injection,
            self._abandoned,
            lambda seconds, stopped: send(Delayed(assignment.attempt, seconds, stopped)),
            own_process=own_process,
        )
        self._cpu_before = _cpu_seconds()

    @property
    def cpu_seconds(self) -> float:
        return _cpu_seconds() - self._cpu_before

    @property
    def done(self) -> float:
        return self._cursor.done

    @property
    def only_locates(self) -> bool:
        """Whether its job has failed already, and it runs only to say on which record."""
        return self.assignment.watch is not None and self.assignment.watch.wanted is not None

    def start_note(self, *, can_skip: bool = False) -> Note | None:
        """Start noting records, if that is wanted. Those that cannot be skipped matter only under a memory limit."""
        if (watch := self.assignment.watch) and (can_skip or watch.memory_limit):
            self.note = Note(self.assignment.folder, watch, can_skip=can_skip)
        return self.note

    def progress(self) -> Progressed:
        ticks, setup = self.metrics.pulse(), self.setup_seconds if self._is_set_up else math.inf
        return Progressed(self.assignment.attempt, self.done, self.size, ticks, self.cpu_seconds, setup)

    def propose(self, end: int) -> None:
        if self.only_locates:
            self.send(SplitAnswered(self.assignment.attempt, None))
        elif self.on_proposal:
            self.on_proposal(end)
        elif self.assignment.kind == "map":
            self.proposal = end
            self._cursor.interrupt()
        else:
            self.send(SplitAnswered(self.assignment.attempt, None))

    def abandon(self) -> None:
        self._abandoned.set()
        self._cursor.interrupt()

    def diverge(self) -> None:
        """Give the user's random generators streams that no other task has. Call it once any `setup` has run."""
        self._is_set_up = True
        self.loader.diverge(f"{self.plan.position} {self.assignment.kind} {self.assignment.index} {self.start}")

    def _tick(self) -> None:
        self.metrics.ticks += 1

    def cursor(self, items: list[Any], low: float, high: float) -> Cursor:
        cursor = self._cursor = Cursor(items, low, high)
        self.safepoint()
        return cursor

    def reach(self, done: float) -> None:
        self.cursor([], done, done)

    def safepoint(self) -> None:
        if self._injector:
            with self.note.paused() if self.note else nullcontext():  # an injected crash is no record's fault
                self._injector.inject(self._cursor.done / self.size if self.size else 0.0)
        if self._abandoned.is_set():
            raise Abandoned

    def items_of(self, cursor: Cursor) -> Iterator[Any]:
        return self._with_safepoints(cursor.iterator) if self._injector else cursor.iterator

    def _with_safepoints(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self.safepoint()
            yield item

    def finish(self, runs: list[str]) -> None:
        if self._injector:
            self._injector.inject(1.0)
            self._injector.spoil(runs)

    def skip(self, skipped: Skipped, cause: BaseException, step: str | None = None, whole: object = None) -> None:
        """Pass over a bad record, or fail if no more may be."""
        limit = self.plan.most_skipped
        if shortage := shortage_in(cause):  # the machine is at fault, and another would have kept the record
            cause = shortage
        elif is_debugger_quit(cause):
            pass  # the user wants the job to stop
        elif len(self.skipped) < limit:
            self.skipped.append(replace(skipped, error=f"{skipped.error} (in {step})") if step else skipped)
            return
        elif limit:
            cause = InputError(f"more than skip_bad_records={limit} records were bad: {skipped.error}")
        raise Blamed(cause, path=skipped.path, place=skipped.place, record=skipped.record, step=step, whole=whole)

    def timed(self, phase: str, steps: Iterable[T]) -> Iterator[T]:
        """Charge the time that `steps` takes to produce each item to `phase`."""
        steps = iter(steps)
        while True:
            with self.metrics.phase(phase):
                step = next(steps, None)
            if step is None:
                return
            yield step

    @property
    def draft(self) -> Draft:
        """Its files of the job's output."""
        assert self.plan.output and self.assignment.output_folder
        return Draft(self.assignment.output_folder, self.assignment.folder, self.plan.output.storage)

    def hand_in(self, output: Output) -> None:
        """Put its files of the job's output where the host can publish them."""

        def show_life() -> None:
            self._tick()
            if self._abandoned.is_set():
                raise Abandoned

        with self.metrics.phase("write"):
            output.paths = self.draft.hand_in(output.paths, alone=output.is_piece, meanwhile=show_life)

    def deliver(self, stage: str, pairs: Pairs, write: Writer | None = None) -> Output:
        """Write the job's final pairs: as files of its output, by `write` if given, or else as a file of its Result."""
        output = Output([])

        def counted() -> Pairs:
            empty, unseen = None, self.plan.output._required_columns() if self.plan.output else set()
            for keys, values in self.timed(stage, pairs):
                if len(values):
                    output.records += len(values)
                    if unseen:
                        unseen = layout.lacking(unseen, keys, values)
                        output.lacking = sorted(unseen)
                    self._tick()
                    yield keys, values
                elif isinstance(values, pa.RecordBatch):
                    empty = values
            if empty is not None and not output.records and not self.plan.output:
                yield None, empty  # so that a Result with no rows has its columns

        with self.metrics.phase("write"):
            if self.plan.output:
                files = (write or self.plan.output.write_folder)(self.draft.folder, counted())
            else:
                files = [File(self.assignment.result_file)]
                store(files[0], counted())
        output.paths, output.size = list(map(str, files)), sum(file.size() for file in files)
        self.metrics.count(f"{stage}.out", output.records, output.size)
        return output
