"""The host's side of the Dask back end. It tracks which nodes exist, and relays between them and the coordinator.

This module and `node` use parts of `distributed` that are not public. tests/backends/test_dask_internals.py pins them.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any

import cloudpickle

from aiomr.backends.base import Backend, Listener
from aiomr.backends.dask import node
from aiomr.backends.dask.link import Link, LinkDown
from aiomr.errors import InputNotFound, OutputError, UsageError, WorkerError
from aiomr.scheduler.events import Failed, NodeJoined, NodeLost, Succeeded, WorkerLost
from aiomr.settings import PoolSettings
from aiomr.shipping.environment import HostEnvironment
from aiomr.shipping.ownership import holds_libraries
from aiomr.storage.probe import Probe
from aiomr.version import __version__
from aiomr.worker.launch import HASH_SEED
from aiomr.worker.protocol import Assignment, Request

_SURVEY_SECONDS = 0.5
_LEAST_SETUP_SECONDS = 30  # a node's first call imports aiomr


class DaskBackend(Backend):
    """Runs a pool's workers on a Dask cluster, with one Link to each node."""

    def __init__(self, settings: PoolSettings, listener: Listener) -> None:
        super().__init__(settings, listener)
        self._client: Any = None if isinstance(settings.backend, str) else settings.backend
        self._handler = f"aiomr_{uuid.uuid4().hex}"
        self._links: dict[str, Link] = {}
        self._known: set[str] = set()  # addresses that are linked, being linked, or unfit
        self._lost: set[str] = set()  # addresses that the other nodes have been told not to wait for
        self._unfit: dict[str, str] = {}  # by address: how the node's versions differ from the host's
        self._link_of: dict[int, Link] = {}  # the link to each worker's node
        self._assignments: dict[int, tuple[int, Assignment]] = {}  # by attempt, with its worker
        self._transfers: dict[int, asyncio.Task[None]] = {}  # each worker's latest upload, download or kill
        self._tasks: dict[asyncio.Task[None], Link | None] = {}
        self._had_nodes = time.monotonic()

    # Membership

    async def open(self) -> None:
        if self._client is None:
            try:
                distributed = await asyncio.to_thread(importlib.import_module, "distributed")
            except ImportError:
                raise UsageError("the Dask back end needs an extra: pip install 'aiomr[dask]'") from None
            address = self.settings.backend.removeprefix("dask://")
            try:
                self._client = await distributed.Client(address, asynchronous=True, set_as_default=False, timeout=10)
            except (OSError, ValueError) as error:
                raise WorkerError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        while not self._links:
            await asyncio.gather(*await self._survey())
            self._refuse_unfit()
            if not self._links:
                self.poll()
                await asyncio.sleep(_SURVEY_SECONDS)
        self._spawn(None, self._keep_surveying())

    async def _keep_surveying(self) -> None:
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            await self._survey()

    async def _survey(self) -> list[asyncio.Task[None]]:
        """Drop the nodes that have left the cluster, and return a task that attaches each new one."""
        try:
            threads = await self._on_client(partial(self._client.nthreads, asynchronous=True))
        except LinkDown:
            return []
        for address in self._known - threads.keys():
            self._unfit.pop(address, None)
            if address in self._links:
                self._lose(self._links[address], "left the cluster")
        joined = sorted(threads.keys() - self._known)
        self._known.update(joined)
        return [self._spawn(None, self._attach(address, threads[address])) for address in joined]

    async def _attach(self, address: str, threads: int) -> None:
        timeout = self.settings.worker_timeout
        try:
            if mismatch := await self._mismatch(address):
                self._unfit[address] = mismatch
                return
            root = await self._run_on(address, node.install, self._handler, self._client.id, timeout, HASH_SEED)
        except LinkDown:
            self._known.discard(address)
            return
        relay = lambda call: self._to_node(address, {"op": self._handler, "call": call})  # noqa: E731
        if address in self._lost:
            self._tell_peers(address, is_lost=False)
        link = self._links[address] = Link(address, root, relay)
        self._spawn(link, self._listen(link))
        self.listener(NodeJoined(address, self.settings.workers or threads))

    async def _mismatch(self, address: str) -> str | None:
        """Describe how a node's Python or aiomr differs from the host's, or return None if both match."""

        def installed() -> str:  # sent by value, so it runs only once the Pythons are known to match
            import importlib.util

            return f"aiomr {__import__('aiomr').__version__}" if importlib.util.find_spec("aiomr") else "no aiomr"

        versions = await self._to_node(address, {"op": "versions"}, _LEAST_SETUP_SECONDS)
        theirs, ours = ".".join(versions["host"]["python"].split(".")[:2]), "{}.{}".format(*sys.version_info)
        if theirs != ours:
            return f"runs Python {theirs}, but the client runs {ours}"
        theirs, ours = await self._run_on(address, installed), f"aiomr {__version__}"
        return None if theirs == ours else f"has {theirs}, but the client has {ours}"

    def _refuse_unfit(self) -> None:
        for address, mismatch in self._unfit.items():
            raise WorkerError(f"the node {address} {mismatch}. Install the same versions on the client and every node")

    def _lose(self, link: Link, reason: str) -> None:
        if self._links.get(link.address) is link:
            del self._links[link.address]
            self._known.discard(link.address)
            for task in [task for task, owner in self._tasks.items() if owner is link]:
                task.cancel()
            for worker in [worker for worker, owner in self._link_of.items() if owner is link]:
                self._forget(worker)
            self._tell_peers(link.address, is_lost=True)
            self.listener(NodeLost(link.address, reason))

    def _tell_peers(self, address: str, *, is_lost: bool) -> None:
        (self._lost.add if is_lost else self._lost.discard)(address)
        for peer in self._links.values():
            self._spawn(peer, peer.call("note_peer", address, is_lost))

    def poll(self) -> None:
        if self._links:
            self._had_nodes = time.monotonic()
        elif self._client.status == "closed":
            raise WorkerError("the Dask client has been closed")
        elif time.monotonic() - self._had_nodes > self.settings.worker_timeout:
            raise WorkerError(f"the Dask cluster has had no workers for {self.settings.worker_timeout:g} s")

    async def close(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(link.call("close") for link in self._links.values()), return_exceptions=True)
        if self._client is not None and self._client is not self.settings.backend:
            await self._client.close()

    # Jobs

    async def admit(
        self, folder: str, inputs: Sequence[str], staging: str | None, environment: HostEnvironment
    ) -> HostEnvironment:
        self._refuse_unfit()
        wanted = [*dict.fromkeys(inputs), *filter(None, [staging])]
        paths = [os.path.join(environment.folder, path) for path in wanted if not isinstance(path, Probe)]
        await asyncio.gather(*(self._require_reach(file, staging) for file in wanted if isinstance(file, Probe)))
        links = list(self._links.values())
        for link, unseen in zip(links, await asyncio.gather(*(self._try(link, "unseen", paths) for link in links))):
            advice = "Inputs and output must be at paths that every node sees, such as on a shared file system"
            if unseen == [staging]:
                raise OutputError(
                    f"the node {link.address} cannot see the folder {os.path.dirname(unseen[0])}. {advice}"
                )
            if unseen:
                raise InputNotFound(f"the node {link.address} cannot see {unseen[0]}. {advice}")
        # Nodes keep their own libraries and their own environment.
        return replace(environment, sys_path=[*filterfalse(holds_libraries, environment.sys_path)], environ=None)

    async def _require_reach(self, file: Probe, staging: str | None) -> None:
        """Raise unless every node finds a file in a store. Each has its own environment, and so its own credentials."""
        probe, links = cloudpickle.dumps(file), list(self._links.values())
        for link, problem in zip(links, await asyncio.gather(*(self._try(link, "unreached", probe) for link in links))):
            if problem:
                raise (OutputError if file is staging else InputNotFound)(
                    f"the node {link.address} cannot use the store: {problem}. Nodes do not get this process's "
                    "environment, so set the credentials on each node, or pass them in storage_options="
                )

    async def remove(self, folder: str, node: str | None = None) -> None:
        relative = os.path.join(*folder.split(os.sep)[-2 if node else -1 :])
        links = [link for link in self._links.values() if node in (None, link.address)]
        await asyncio.gather(*(self._wait(self._spawn(link, link.remove(relative))) for link in links))

    # Workers

    def start_worker(self, worker: int, node: str) -> None:
        link = self._link_of[worker] = self._links[node]
        self._spawn(link, link.call("start", worker))

    def send(self, worker: int, request: Request) -> None:
        async def deliver(link: Link, assignment: Assignment) -> None:
            await link.call("send", worker, await link.localize(assignment))

        if (link := self._link_of.get(worker)) is None:
            return
        if isinstance(request, Assignment):
            self._assignments[request.attempt] = worker, request
            self._transfers[worker] = self._spawn(link, self._or_fail(request, deliver(link, request)))
        else:
            self._spawn(link, link.call("send", worker, request))

    def kill(self, worker: int) -> None:
        async def kill_after(link: Link, transfer: asyncio.Task[None] | None) -> None:
            await link.call("kill", worker)
            await self._wait(transfer)

        if (link := self._link_of.get(worker)) is not None:
            self._transfers[worker] = killing = self._spawn(link, kill_after(link, self._forget(worker)))
            killing.add_done_callback(lambda _: self._transfers.pop(worker, None))

    async def reaped(self, worker: int) -> None:
        if worker not in self._link_of:
            await self._wait(self._transfers.get(worker))

    def _forget(self, worker: int) -> asyncio.Task[None] | None:
        """Forget a worker and cancel its transfer. Return that transfer, so that the caller can wait for its end."""
        del self._link_of[worker]
        self._assignments = {attempt: held for attempt, held in self._assignments.items() if held[0] != worker}
        if transfer := self._transfers.pop(worker, None):
            transfer.cancel()
        return transfer

    async def _listen(self, link: Link) -> None:
        """Pass on a node's replies. A success that wrote part of the Result waits until that has been downloaded."""

        async def download(assignment: Assignment, succeeded: Succeeded) -> None:
            self.listener(replace(succeeded, output=await link.download(assignment, succeeded.output)))

        while True:
            for reply in await link.call("replies", min(1.0, self.settings.worker_timeout / 4)):
                if isinstance(reply, WorkerLost) and reply.worker in self._link_of:
                    self._forget(reply.worker)
                elif isinstance(reply, Succeeded | Failed) and reply.attempt in self._assignments:
                    worker, assignment = self._assignments.pop(reply.attempt)
                    if isinstance(reply, Succeeded) and assignment.result_file:
                        self._transfers[worker] = self._spawn(
                            link, self._or_fail(assignment, download(assignment, reply))
                        )
                        continue
                self.listener(reply)

    async def _or_fail(self, assignment: Assignment, transfer: Coroutine[Any, Any, None]) -> None:
        try:
            await transfer
        except OSError as error:
            self.listener(Failed(assignment.attempt, f"the client's scratch cannot be used ({error})", fatal=True))

    # Calls

    def _spawn(self, link: Link | None, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        """Start a task for a link. Losing the node cancels the task, and if the task fails the node counts as lost."""

        def settle(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            if not task.cancelled() and (error := task.exception()) and link:
                self._lose(link, str(error) if isinstance(error, LinkDown) else f"failed with {error!r}")

        task = asyncio.create_task(work)
        self._tasks[task] = link
        task.add_done_callback(settle)
        return task

    async def _wait(self, task: asyncio.Task[None] | None) -> None:
        if task:
            await asyncio.wait([task])

    async def _try(self, link: Link, *call: object) -> Any:
        """Call a node, and return None if it is lost meanwhile."""
        await self._wait(task := self._spawn(link, link.call(*call)))
        return None if task.cancelled() or task.exception() else task.result()

    async def _run_on(self, address: str, function: Callable[..., Any], *arguments: object) -> Any:
        run = partial(self._client.run, function, *arguments, workers=[address], asynchronous=True)
        return (await self._on_client(run, _LEAST_SETUP_SECONDS))[address]

    async def _to_node(self, address: str, message: dict[str, Any], least_seconds: float = 0) -> Any:
        """Send a message to a node through Dask's scheduler, since a client often has no route to the nodes."""
        answer = await self._on_client(lambda: self._client.scheduler.proxy(msg=message, worker=address), least_seconds)
        if answer is None:
            raise LinkDown("no longer serves this pool")
        return answer

    async def _on_client(self, call: Callable[[], Awaitable[Any]], least_seconds: float = 0) -> Any:
        """Await a call on the Dask client's own event loop, which for a blocking client is in another thread."""
        timeout = max(self.settings.worker_timeout, least_seconds)

        async def timed() -> Any:
            return await asyncio.wait_for(call(), timeout)

        try:
            if self._client.status == "closed":
                raise OSError("the client has been closed")
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(timed(), self._client.loop.asyncio_loop))
        except TimeoutError:
            raise LinkDown(f"did not answer for {timeout:g} s (worker_timeout)") from None
        except Exception as error:
            raise LinkDown(f"could not be reached ({error!r})") from None
