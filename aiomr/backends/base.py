"""What the coordinator asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from aiomr.scheduler.events import Event
from aiomr.settings import PoolSettings
from aiomr.shipping.environment import HostEnvironment
from aiomr.worker.protocol import Log, Request

Listener: TypeAlias = Callable[[Event | Log], None]


class Backend:
    """Every method is called on the event loop, and so is `listener`."""

    in_process = False  # jobs need no pickling, and a debugger may hold a task up

    def __init__(self, settings: PoolSettings, listener: Listener) -> None:
        self.settings = settings
        self.listener = listener

    async def open(self) -> None:
        """Announce the nodes."""
        raise NotImplementedError

    def start_worker(self, worker: int, node: str) -> None:
        """WorkerReady follows, or WorkerLost."""
        raise NotImplementedError

    def send(self, worker: int, request: Request) -> None:
        raise NotImplementedError

    def kill(self, worker: int) -> None:
        raise NotImplementedError

    async def reaped(self, worker: int) -> None:
        """If the worker has been killed, wait until it can touch no more files."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    def poll(self) -> None:
        """Called often while jobs run. Raises WorkerError if they can no longer end."""

    async def admit(
        self, folder: str, inputs: Sequence[str], staging: str | None, environment: HostEnvironment
    ) -> HostEnvironment:
        """Check that every node sees the paths of the job in `folder`, and give the surroundings to run it in."""
        return environment

    async def remove(self, folder: str, node: str | None = None) -> None:
        """Remove what one node, or each, keeps in place of a folder of the coordinator's scratch."""
