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
from aiomr.backends.pipes import Pipes
from aiomr.backends.starting import Started, Starter, until_exit
from aiomr.scheduler.events import Failed, Succeeded, WorkerLost, WorkerReady
from aiomr.worker import protocol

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
        self._host = os.getpid()
        self._heard = time.monotonic()
        self.ended = asyncio.create_task(self._live())

    def send(self, request: protocol.Request) -> None:
        if self._pipes and self._process:
            self._heard = time.monotonic()
            if isinstance(request, protocol.Assignment):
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
            self._is_ready |= isinstance(reply, WorkerReady)
            if isinstance(reply, Succeeded | Failed):
                self._monitor = None
            self._listener(reply)

    def _kill_group(self) -> None:
        if self._process and os.getpid() == self._host:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _live(self) -> None:
        try:
            status = await self._run()
            reason = self.kill_reason or ("ended" if status is None else system.describe_exit(status))
        except OSError as error:
            reason = self.kill_reason or f"could not be run ({error})"
        self._listener(WorkerLost(self._worker, reason))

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
                self._process = self._pipes = None
                status = await self._starter.reap(process)
        return status


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Each end is closed by the stack that is given for it."""
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end
