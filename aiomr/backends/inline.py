"""One worker, as a thread of this process, where breakpoints and profilers reach user code."""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress

from aiomr.backends.base import Backend, Listener
from aiomr.scheduler.events import NodeJoined, WorkerReady
from aiomr.settings import PoolSettings
from aiomr.worker.protocol import Reply, Request
from aiomr.worker.runner import Runner

_GRACE_SECONDS = 1.0  # a thread cannot be killed; one that is stuck inside a record is left behind


class InlineBackend(Backend):
    in_process = True

    def __init__(self, settings: PoolSettings, listener: Listener) -> None:
        super().__init__(settings, listener)
        self._runners: dict[int, Runner] = {}
        self._threads: dict[int, threading.Thread] = {}

    async def open(self) -> None:
        self.listener(NodeJoined("inline", 1, has_reserve=False))

    def start_worker(self, worker: int, node: str) -> None:
        loop = asyncio.get_running_loop()

        def send(reply: Reply) -> None:
            with suppress(RuntimeError):  # the loop has closed, and this thread was left behind
                loop.call_soon_threadsafe(self.listener, reply)

        runner = self._runners[worker] = Runner(send, own_process=False)
        self._threads[worker] = threading.Thread(target=runner.serve, name="aiomr-inline", daemon=True)
        self._threads[worker].start()
        send(WorkerReady(worker))

    def send(self, worker: int, request: Request) -> None:
        self._runners[worker].receive(request)

    def kill(self, worker: int) -> None:
        self._runners.pop(worker).stop()

    async def reaped(self, worker: int) -> None:
        if worker not in self._runners and (thread := self._threads.pop(worker, None)):
            await asyncio.to_thread(thread.join, _GRACE_SECONDS)

    def poll(self) -> None:
        for runner in self._runners.values():
            runner.report()

    async def close(self) -> None:
        for worker in list(self._runners):
            self.kill(worker)
            await self.reaped(worker)
