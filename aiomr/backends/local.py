"""Workers as processes on this machine."""

from __future__ import annotations

import asyncio

from aiomr.backends.base import Backend, Listener
from aiomr.backends.process import WorkerProcess
from aiomr.backends.starting import Starter
from aiomr.backends.template import CAN_FORK
from aiomr.scheduler.events import NodeJoined
from aiomr.settings import PoolSettings
from aiomr.worker.launch import HASH_SEED
from aiomr.worker.protocol import Request


class LocalBackend(Backend):
    def __init__(self, settings: PoolSettings, listener: Listener, hash_seed: str = HASH_SEED) -> None:
        super().__init__(settings, listener)
        self._starter = Starter(hash_seed, forks=CAN_FORK and settings.start_method != "spawn")
        self._processes: dict[int, WorkerProcess] = {}

    async def open(self) -> None:
        self.listener(NodeJoined("local", self.settings.local_workers))

    def start_worker(self, worker: int, node: str) -> None:
        process = self._processes[worker] = WorkerProcess(worker, self.listener, self._starter)
        process.ended.add_done_callback(lambda _: self._processes.pop(worker))

    def has(self, worker: int) -> bool:
        return worker in self._processes

    def send(self, worker: int, request: Request) -> None:
        if process := self._processes.get(worker):
            process.send(request)

    def kill(self, worker: int) -> None:
        if process := self._processes.get(worker):
            process.kill()

    async def reaped(self, worker: int) -> None:
        if (process := self._processes.get(worker)) and process.kill_reason:
            await asyncio.wait([process.ended])

    def poll(self) -> None:
        for process in list(self._processes.values()):  # the listener may start a worker
            process.check(self.settings.worker_timeout)

    async def close(self) -> None:
        self._starter.stop_starting()
        for process in self._processes.values():
            process.kill()
        if self._processes:
            await asyncio.wait([process.ended for process in self._processes.values()])
        await self._starter.close()
