"""The node's side of the Dask back end: one pool's worker processes and scratch on one Dask worker.

Every call arrives through a single handler on the Dask worker. Only the pool and its other nodes know its name.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle

from aiomr.backends.local import LocalBackend
from aiomr.errors import CorruptRun
from aiomr.scheduler.events import Failed, Progressed, Succeeded, WorkerLost
from aiomr.settings import PoolSettings
from aiomr.storage.probe import Probe
from aiomr.storage.scratch import Scratch
from aiomr.worker import protocol
from aiomr.worker.protocol import Assignment, Input, Request

PIECE_BYTES = 4 << 20  # the most of a file that one message carries
RESULT_NAME = "pairs"  # of the file in an attempt's folder that holds its part of the Result
_FETCHES_AT_ONCE = 4
_POLL_SECONDS = 0.25


async def install(handler: str, client: str, worker_timeout: float, hash_seed: str, dask_worker: Any) -> str:
    """Set up a NodeAgent on a Dask worker, and return the path of its scratch."""
    if handler in dask_worker.handlers:  # the pool gave this node up while it was frozen
        await dask_worker.handlers[handler].__self__.close()
    scratch = await asyncio.to_thread(Scratch, dask_worker.local_directory)
    dask_worker.handlers[handler] = NodeAgent(dask_worker, handler, client, scratch, worker_timeout, hash_seed).handle
    return scratch.path


def job_of(assignment: Assignment) -> str:
    """The name of the job's scratch folder, which is the same in the host and on every node."""
    return os.path.basename(os.path.dirname(assignment.folder))


async def read_piece(path: str, offset: int, length: int = PIECE_BYTES) -> bytes:
    """Read, in a thread, as much of a file as one message may carry."""

    def read() -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(min(length, PIECE_BYTES))

    return await asyncio.to_thread(read)


async def write_piece(path: str, offset: int, data: bytes) -> None:
    """Write at an offset of a file, in a thread. The file is created if it is missing, and never truncated."""

    def write() -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(data)

    await asyncio.to_thread(write)


class NodeAgent:
    """Starts and kills a pool's workers on this node, serves their runs, and fetches those of other nodes."""

    def __init__(
        self, dask_worker: Any, handler: str, client: str, scratch: Scratch, timeout: float, hash_seed: str
    ) -> None:
        self._dask_worker, self._handler, self._client, self._scratch, self._timeout = (
            dask_worker,
            handler,
            client,
            scratch,
            timeout,
        )
        self._workers = LocalBackend(PoolSettings(worker_timeout=timeout), self._on_reply, hash_seed)
        self._killed_early: set[int] = set()
        self._assignments: dict[int, Assignment] = {}  # by worker
        self._fetching: dict[int, asyncio.Task[None]] = {}  # by worker
        self._outputs: defaultdict[str, set[str]] = defaultdict(set)  # by job: the only files that can be read
        self._lost_peers: set[str] = set()
        self._replies: list[object] = []
        self._has_replies = asyncio.Event()
        self._polled = time.monotonic()
        self._watching = asyncio.create_task(self._watch())

    async def handle(self, call: bytes) -> bytes:
        name, *arguments = protocol.unpack(call)
        calls = (self.start, self.send, self.kill, self.replies, self.unseen, self.put, self.locate, self.read)
        others = (self.unreached, self.remove, self.note_peer, self.close)
        method: Any = {each.__name__: each for each in (*calls, *others)}[name]
        return protocol.pack(await method(*arguments))

    # Workers

    async def start(self, worker: int) -> None:
        if worker not in self._killed_early:  # calls can overtake each other
            self._workers.start_worker(worker, "")

    async def send(self, worker: int, request: Request) -> None:
        if not isinstance(request, Assignment):
            self._workers.send(worker, request)
        elif self._workers.has(worker):
            self._assignments[worker] = request
            self._fetching[worker] = asyncio.create_task(self._fetch_and_send(worker, request))

    async def kill(self, worker: int) -> None:
        if not self._workers.has(worker):
            self._killed_early.add(worker)
        self._workers.kill(worker)
        await self._workers.reaped(worker)

    async def replies(self, seconds: float) -> list[object]:
        """Return the workers' replies, waiting up to `seconds` for one. Even no reply shows that the node lives."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_replies.wait(), seconds)
        self._has_replies.clear()
        replies, self._replies, self._polled = self._replies, [], time.monotonic()
        return replies

    def _on_reply(self, reply: Any) -> None:
        if isinstance(reply, Succeeded | Failed | WorkerLost):
            for worker, assignment in list(self._assignments.items()):
                if reply.worker == worker if isinstance(reply, WorkerLost) else reply.attempt == assignment.attempt:
                    del self._assignments[worker]
                    self._fetching.pop(worker).cancel()
                    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, f"{assignment.folder}-in", True)
                    if isinstance(reply, Succeeded) and not assignment.output_folder:
                        self._outputs[job_of(assignment)].update(reply.output.paths)
        self._replies.append(reply)
        self._has_replies.set()

    # Files

    async def unseen(self, paths: list[str]) -> list[str]:
        """Return those of the paths that this node cannot read."""
        return await asyncio.to_thread(lambda: [path for path in paths if not os.access(path, os.R_OK)])

    async def unreached(self, probe: bytes) -> str | None:
        """Say why this node cannot find the file of a pickled `Probe`, or return None if it can."""
        try:
            file: Probe = await asyncio.to_thread(pickle.loads, probe)
        except Exception as error:  # its options may hold objects of a library that the node lacks
            return f"its storage options cannot be loaded ({type(error).__name__})"
        return await asyncio.to_thread(file.problem)

    async def put(self, path: str, offset: int, data: bytes) -> None:
        """Write a piece of a file that the client is sending, such as a job's code."""
        await asyncio.to_thread(os.makedirs, os.path.dirname(self._own(path)), exist_ok=True)
        await write_piece(path, offset, data)

    async def locate(self, path: str, assignment: Assignment) -> list[list[int]] | None:
        """Return the byte ranges of a run that a task needs (its blocks and the index), or None if the run is lost."""

        def ranges() -> list[list[int]]:
            run = assignment.key_range.open(path)
            entries, whole = run.entries, [[run.index_offset, os.path.getsize(path)]]
            return [[entries[0].offset, entries[-1].offset + entries[-1].length], *whole] if entries else []

        with suppress(CorruptRun):
            return await asyncio.to_thread(ranges) if path in self._outputs.get(job_of(assignment), ()) else None
        return None

    async def read(self, job: str, path: str, offset: int, length: int) -> bytes:
        if path not in self._outputs.get(job, ()):
            raise PermissionError(f"{path} is not an output of this job")
        return await read_piece(path, offset, length)

    async def remove(self, paths: list[str]) -> None:
        for path in paths:
            self._outputs.pop(relative := os.path.relpath(path, self._scratch.path), None)
            self._outputs.get(os.path.dirname(relative), set()).discard(os.path.join(path, RESULT_NAME))
            await asyncio.to_thread(shutil.rmtree, self._own(path), ignore_errors=True)

    def _own(self, path: str) -> str:
        if not os.path.normpath(path).startswith(self._scratch.path + os.sep):
            raise PermissionError(f"{path} is outside this pool's scratch")
        return path

    # Fetching other nodes' runs

    async def _fetch_and_send(self, worker: int, assignment: Assignment) -> None:
        """Copy the task's share of other nodes' runs to this node, and then give the worker its assignment."""
        turns, fetched = asyncio.Semaphore(_FETCHES_AT_ONCE), 0

        async def fetch(source: Input) -> Input:
            nonlocal fetched
            if source.node in (self._dask_worker.address, ""):  # a checkpoint's files lie on a shared disk
                return source
            copies = []
            async with turns:
                for number, path in enumerate(source.paths):
                    ranges = await self._ask(source, "locate", path, replace(assignment, inputs=[]))
                    if ranges is None:
                        raise _Unavailable(source, "is missing or damaged")
                    if ranges:
                        copies.append(os.path.join(f"{assignment.folder}-in", f"{source.attempt}-{number}"))
                        # A sparse copy, with each range where it was, reads just as the whole run would.
                        for start, stop in ranges:
                            for at in range(start, stop, PIECE_BYTES):
                                data = await self._ask(source, "read", job_of(assignment), path, at, stop - at)
                                await write_piece(copies[-1], at, data)
                                # Ticks count down here, so that they never equal the worker's, which count up.
                                self._on_reply(Progressed(assignment.attempt, 0, 0, ticks=(fetched := fetched - 1)))
            return Input(source.attempt, source.node, copies)

        try:
            if any(source.node != self._dask_worker.address for source in assignment.inputs):
                await asyncio.to_thread(os.mkdir, f"{assignment.folder}-in")
            async with asyncio.TaskGroup() as group:
                inputs = [group.create_task(fetch(source)) for source in assignment.inputs]
        except* _Unavailable as errors:
            source, problem = errors.exceptions[0].args
            self._on_reply(
                Failed(assignment.attempt, f"a run on the node {source.node} {problem}", lost_input=source.attempt)
            )
        except* OSError as errors:
            problem = f"the node {self._dask_worker.address} cannot write to its scratch ({errors.exceptions[0]})"
            self._on_reply(Failed(assignment.attempt, problem, fatal=True))
        else:
            self._workers.send(worker, replace(assignment, inputs=[task.result() for task in inputs]))

    async def note_peer(self, address: str, is_lost: bool) -> None:
        """Note that another node is lost, or is back. Dask would go on trying to reach a dead one for half a minute."""
        (self._lost_peers.add if is_lost else self._lost_peers.discard)(address)

    async def _ask(self, source: Input, *call: object) -> Any:
        """Call the NodeAgent of the node that holds an input."""
        pending = getattr(self._dask_worker.rpc(source.node), self._handler)(call=protocol.pack(list(call)))
        asking = asyncio.create_task(asyncio.wait_for(pending, self._timeout))
        try:
            while not (await asyncio.wait([asking], timeout=_POLL_SECONDS))[0]:
                if source.node in self._lost_peers:
                    raise ConnectionError("the node has been lost")
            return protocol.unpack(asking.result())
        except Exception as error:
            raise _Unavailable(source, f"could not be fetched ({error!r})") from None
        finally:
            asking.cancel()

    # Shutting down

    async def _watch(self) -> None:
        """Check on the workers until the Dask worker closes or the client goes away, and then clean up."""
        while not self._dask_worker.status.name.startswith("clos"):
            await asyncio.sleep(_POLL_SECONDS)
            self._workers.poll()
            # Silence is not enough: the client's event loop may only be busy.
            if time.monotonic() - self._polled > 2:
                self._polled = time.monotonic()
                if await self._client_has_gone():
                    break
        await self.close()

    async def _client_has_gone(self) -> bool:
        client = self._client
        question = cloudpickle.dumps(lambda dask_scheduler: client not in dask_scheduler.clients)
        with suppress(OSError, TimeoutError):
            answer = await asyncio.wait_for(self._dask_worker.scheduler.run_function(function=question), self._timeout)
            return answer.get("result") is True
        return False

    async def close(self) -> None:
        self._dask_worker.handlers.pop(self._handler, None)
        if self._watching is not asyncio.current_task():
            self._watching.cancel()
        await self._workers.close()
        await asyncio.to_thread(self._scratch.release)


class _Unavailable(Exception):
    """Another node's run cannot be fetched. The arguments are the Input, and what is wrong with it."""
