"""One worker subprocess: in a process group of its own, with two pipes for messages and one for a lifeline."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from aiomr import system
from aiomr.backends.delays import DelayMonitor
from aiomr.backends.memory import MemoryMonitor
from aiomr.backends.pipes import Pipes
from aiomr.backends.starting import Started, Starter, until_exit
from aiomr.scheduler.events import Failed, Succeeded, WorkerLost, WorkerReady
from aiomr.worker import protocol
from aiomr.worker.notes import read_note

_LEAST_START_SECONDS = 60


class WorkerProcess:
    """Starts a worker when it is made. `ended` completes once the process is reaped and WorkerLost is reported."""

    def __init__(self, worker: int, listener: Callable[[protocol.Reply | WorkerLost], None], starter: Starter) -> None:
        self.kill_reason: str | None = None
        self._worker = worker
        self._listener = listener
        self._starter = starter
        self._process: Started | None = None
        self._pipes: Pipes | None = None
        self._unframer = protocol.Unframer()
        self._is_ready = False
        self._monitor: DelayMonitor | None = None  # while it has an attempt
        self._memory: MemoryMonitor | None = None  # once it is ready
        self._noted_in: str | None = None  # the folder of its attempt, if that keeps a note
        self._passed_limit = False
        self._held: list[protocol.Request] = []  # for the process that is taking this one's place
        self._is_replaced = False
        self._host = os.getpid()
        self._heard = time.monotonic()
        self.ended = asyncio.create_task(self._live())

    def send(self, request: protocol.Request) -> None:
        if self._held:
            self._held.append(request)
        elif self._pipes and self._process:
            self._heard = time.monotonic()
            if isinstance(request, protocol.Assignment):
                watch = request.watch
                if self._memory and not self._memory.start(request.job, watch.memory_limit if watch else None):
                    # Only a new process is sure to be rid of what other jobs left. The scheduler need not know.
                    self._held, self._is_replaced = [request], True
                    self._kill_group()
                    return
                self._noted_in = request.folder if watch else None
                self._monitor = DelayMonitor(request.attempt, self._process.pid, self._heard)
            self._pipes.write(protocol.frame(request))

    def kill(self, reason: str = "was killed") -> None:
        self.kill_reason = self.kill_reason or reason
        self._kill_group()

    def check(self, timeout: float) -> None:
        """Report any delay to the worker's attempt, and kill the worker if it has been frozen for `timeout` seconds."""
        if not self._process or self.kill_reason:
            return
        now = time.monotonic()
        silence = now - self._heard
        # Silence alone shows nothing: a long call may be holding the GIL.
        if silence > timeout and system.is_stopped(self._process.pid):
            self.kill(f"was frozen for {timeout:g} s (worker_timeout)")
        elif not self._is_ready and silence > max(timeout, _LEAST_START_SECONDS):
            self.kill(f"was not ready after {silence:.0f} s")
        elif self._monitor and (delay := self._monitor.look(now, silence)):
            self._listener(delay)

    def _on_data(self, data: bytes) -> None:
        self._heard = time.monotonic()
        for reply in self._unframer.feed(data):
            if self._passed_limit:  # a late success would have the dying worker given another job's attempt
                return
            if isinstance(reply, WorkerReady) and self._process:
                self._is_ready, self._memory = True, MemoryMonitor(self._process.pid, self._on_excess)
                if held := self._held:
                    self._held = []
                    for request in held:
                        self.send(request)
                    continue
            elif isinstance(reply, Succeeded | Failed):
                self._end_attempt()
                self._noted_in = None
            self._listener(reply)

    def _end_attempt(self) -> None:
        self._monitor = None
        if self._memory:
            self._memory.stop()

    def _on_excess(self) -> None:
        self._passed_limit = True
        self.kill("passed memory_limit, and was killed")

    def _kill_group(self) -> None:
        if self._process and os.getpid() == self._host:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _live(self) -> None:
        try:
            status = await self._run()
            while self._is_replaced and not self.kill_reason:
                self._is_replaced, self._is_ready, self._unframer = False, False, protocol.Unframer()
                status = await self._run()
            reason = self.kill_reason or ("ended" if status is None else system.describe_exit(status))
        except OSError as error:
            reason = self.kill_reason or f"could not be run ({error})"
        record, where = read_note(self._noted_in, to_skip=not self._passed_limit) if self._noted_in else (None, None)
        self._listener(WorkerLost(self._worker, reason, record, where, self._passed_limit))

    async def _run(self) -> int | None:
        with ExitStack() as ours:
            with ExitStack() as theirs:
                requests, request_end = _pipe(theirs, ours)
                reply_end, replies = _pipe(ours, theirs)
                lifeline, lifeline_end = _pipe(theirs, ours)
                ours.enter_context(system.kept_from_forks(request_end, reply_end, lifeline_end))
                process = self._process = await self._starter.start(self._worker, (requests, replies, lifeline))
                self._heard = time.monotonic()
            try:
                self._pipes = ours.enter_context(Pipes(reply_end, request_end, self._on_data))
                if self.kill_reason:
                    self._kill_group()
                await until_exit(process.pid)
            finally:
                self._kill_group()  # its children too, and before its id can be given to another process
                self._end_attempt()
                self._process = self._pipes = self._memory = None
                status = await self._starter.reap(process)
        return status


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Each end is closed by the stack that is given for it."""
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end
