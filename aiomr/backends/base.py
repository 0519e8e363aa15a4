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
    """Starts workers and carries messages to and from them. Every method, and `listener`, runs on the event loop."""

    in_process = False  # jobs need no pickling, and a debugger may hold a task up

    def __init__(self, settings: PoolSettings, listener: Listener) -> None:
        self.settings = settings
        self.listener = listener

    async def open(self) -> None:
        """Tell the listener which nodes there are."""
        raise NotImplementedError

    def start_worker(self, worker: int, node: str) -> None:
        """Begin to start a worker. The listener will hear WorkerReady or WorkerLost."""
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
        """Look for frozen or starved workers. It is called often, and raises WorkerError if the jobs cannot end."""

    async def admit(
        self, folder: str, inputs: Sequence[str], staging: str | None, environment: HostEnvironment
    ) -> HostEnvironment:
        """Check that every node sees the files of the job whose scratch is `folder`, and return its environment."""
        return environment

    async def remove(self, folder: str, node: str | None = None) -> None:
        """Remove one node's copy, or every node's, of a folder of the coordinator's scratch."""
