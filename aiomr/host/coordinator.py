"""Connects the scheduler to the event loop: events go in, and its instructions are carried out by a back end."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from aiomr.backends.base import Backend, Listener
from aiomr.backends.local import LocalBackend
from aiomr.errors import Error, UsageError, WorkerError, as_exception
from aiomr.host import journal
from aiomr.scheduler import events as e
from aiomr.scheduler.core import Scheduler
from aiomr.settings import PoolSettings, RunSettings
from aiomr.shipping.broadcasts import Broadcast
from aiomr.storage.scratch import Scratch, ScratchFolder
from aiomr.worker.protocol import Assignment, Log

T = TypeVar("T")

_TICK_SECONDS = 0.05


class JobLink(Protocol):
    """The coordinator's view of a job that is running."""

    context: Context
    name: str

    def assignment_for(self, launch: e.Launch) -> Assignment: ...
    def commit(self, commit: e.Commit) -> None: ...
    def deliver(self, committed: e.Committed) -> None: ...
    def discard(self, instruction: e.Discard) -> None: ...
    def conclude(self, outcome: e.JobSucceeded | e.JobFailed | BaseException) -> None: ...


class Coordinator:
    """Owns one pool's scheduler, back end, scratch folder and threads."""

    scratch: Scratch

    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.backend = _backend_for(settings, self.feed)
        self.scheduler = Scheduler()
        self.jobs: dict[int, JobLink] = {}
        self.job_ids = count()
        # Its own threads, so that it neither starves the host's default executor nor waits behind it.
        self.executor = ThreadPoolExecutor(4, "aiomr")
        self._shared: WeakKeyDictionary[Broadcast[Any], tuple[ScratchFolder, asyncio.Future[str]]] = WeakKeyDictionary()
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in a fork of the host. A copy has no threads, and must leave the workers alone."""
        return os.getpid() != self._process

    def refuse_fork(self) -> None:
        if self.is_forked:
            raise UsageError("this Pool belongs to the process that this one was forked from; make a new Pool here")

    @property
    def workers(self) -> int:
        return (
            self.settings.workers if self.backend.in_process and self.settings.workers else self.scheduler.fleet.slots
        )

    def workers_for(self, settings: RunSettings) -> int:
        """How many workers a job's work should be divided among."""
        return min(self.workers, settings.max_workers or self.workers)

    async def open(self) -> None:
        await self.backend.open()
        self.scratch = await self.in_thread(lambda: Scratch(self.settings.scratch))
        self._sweeping = self.in_thread(self.scratch.sweep_neighbours)

    async def until_workers_are_up(self) -> None:
        while any(node.starting for node in self.scheduler.fleet.nodes.values()):
            self._changed.clear()
            self._keep_ticking()
            await self._changed.wait()

    async def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        await self.backend.close()
        if hasattr(self, "scratch"):
            await self._sweeping
            for folder, written in list(self._shared.values()):
                await asyncio.wait([written])
                await self.in_thread(folder.remove)
            await self.in_thread(self.scratch.release)
        self.executor.shutdown(wait=False)

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run `work`, which may be the user's code, off the event loop but in the caller's context."""
        self.refuse_fork()
        return self._run_in(self.executor, work, "the job's source or output")

    def in_own_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Like `in_thread`, for an output that may take minutes in a store, and must not hold up the shared threads."""
        thread = ThreadPoolExecutor(1, "aiomr-publishing")
        try:
            return self._run_in(thread, work, "the job's output")
        finally:
            thread.shutdown(wait=False)

    def _run_in(self, executor: ThreadPoolExecutor, work: Callable[[], T], what: str) -> asyncio.Future[T]:
        def guarded() -> T:
            try:
                return work()
            except BaseException as error:
                raise as_exception(error, what)  # noqa: B904 - it has its cause

        return self.loop.run_in_executor(executor, copy_context().run, guarded)

    async def share(self, broadcast: Broadcast[Any]) -> str:
        """Return the path of a broadcast's file. It is written once, and removed with the broadcast or the pool."""
        if broadcast not in self._shared:
            folder = self.scratch.new_folder()
            self._shared[broadcast] = folder, self.in_thread(partial(broadcast.write_to, folder.path))
        try:
            return await asyncio.shield(self._shared[broadcast][1])
        except Exception:
            self._shared.pop(broadcast, None)
            raise

    def feed(self, event: e.Event | Log) -> None:
        if isinstance(event, Log):
            self._log(event)
        elif not self._is_closed and not self.is_forked:
            try:
                if isinstance(event, e.WorkerLost) and event.worker in self.scheduler.fleet.node_of:
                    self._log_loss(event)
                for instruction in self.scheduler.step(event, time.monotonic()):
                    self._carry_out(instruction)
            except Exception as error:  # a fault of ours must end the jobs, not leave them hanging
                for job in list(self.jobs.values()):
                    job.conclude(error)
                raise
            self._changed.set()
            if self.jobs:
                self._keep_ticking()

    def _log_loss(self, lost: e.WorkerLost) -> None:
        number = self.scheduler.job_on(lost.worker)
        job = None if number is None else self.jobs[number]
        context, name = (job.context.copy(), job.name) if job else (Context(), None)
        context.run(journal.log, logging.WARNING, name, f"worker {lost.worker} {lost.reason}")

    def _log(self, log: Log) -> None:
        def handle() -> None:
            record = logging.makeLogRecord(log.record)
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)

        job = self.jobs.get(log.job)
        try:
            (job.context if job else Context()).run(handle)
        except BaseException as raised:
            if job:  # otherwise it has ended already
                error = Error(f"handling a task's log record in the host raised {raised!r}")
                error.__cause__ = raised
                job.conclude(error)

    def _carry_out(self, instruction: e.Instruction) -> None:
        match instruction:
            case e.StartWorker():
                self.backend.start_worker(instruction.worker, instruction.node)
            case e.KillWorker():
                self.backend.kill(instruction.worker)
            case e.Launch():
                job = self.jobs[instruction.job]
                self.backend.send(instruction.attempt.worker, job.assignment_for(instruction))
                job.context.copy().run(journal.log_launch, job.name, instruction.attempt)
            case e.ProposeSplit():
                self.backend.send(instruction.worker, instruction)
            case e.Commit():
                self.jobs[instruction.job].commit(instruction)
            case e.Deliver():
                self.jobs[instruction.job].deliver(instruction.committed)
            case e.Discard():
                self.jobs[instruction.job].discard(instruction)
            case e.JobSucceeded() | e.JobFailed():
                self.jobs[instruction.job].conclude(instruction)

    def _keep_ticking(self) -> None:
        self._timer = self._timer or self.loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if self.is_forked:
            return
        try:
            self.backend.poll()
        except WorkerError as error:
            for job in list(self.jobs.values()):
                job.conclude(error)
        self.feed(e.Tick())


def _backend_for(settings: PoolSettings, listener: Listener) -> Backend:
    if settings.backend == "local":
        return LocalBackend(settings, listener)
    if settings.backend == "inline":
        from aiomr.backends.inline import InlineBackend  # it brings in all of a worker's code

        return InlineBackend(settings, listener)
    from aiomr.backends.dask import DaskBackend  # only here, so that Dask stays optional

    return DaskBackend(settings, listener)


async def to_the_end(work: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
    """Await `work` even if cancelled meanwhile, and only then pass the cancellation on."""
    future, cancelled = asyncio.ensure_future(work), False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        future.cancelled() or future.exception()
        raise asyncio.CancelledError
    return future.result()
