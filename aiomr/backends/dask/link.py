"""The pool's side of one node: calls to it, and the files that travel to and from it."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import aiofiles

from aiomr.backends.dask.node import PIECE_BYTES, job_of
from aiomr.worker import protocol
from aiomr.worker.protocol import Assignment, Output


class LinkDown(Exception):
    """The node did not answer, or answered with an error."""


class Link:
    def __init__(self, address: str, root: str, relay: Callable[[bytes], Awaitable[bytes]]) -> None:
        self.address = address
        self._root = root  # of the node's scratch
        self._relay = relay
        self._uploads: dict[str, tuple[str, asyncio.Task[None]]] = {}  # path there -> path here, and the upload

    async def call(self, *call: object) -> Any:
        return protocol.unpack(await self._relay(protocol.pack(list(call))))

    async def localize(self, assignment: Assignment) -> Assignment:
        """The order with the node's paths for the coordinator's, once the node has the files that it needs."""
        job = os.path.join(self._root, job_of(assignment))

        async def for_job(path: str) -> str:
            return await self._upload(path, os.path.join(job, hashlib.sha256(os.fsencode(path)).hexdigest()[:24]))

        async def for_pool(path: str) -> str:
            name = os.path.basename(path)
            return await self._upload(path, os.path.join(self._root, name, name))

        assert isinstance(assignment.submission, str)
        folder = os.path.join(job, os.path.basename(assignment.folder))
        return replace(
            assignment,
            submission=await for_job(assignment.submission),
            shipments=[await for_job(path) for path in assignment.shipments],
            broadcasts={token: await for_pool(path) for token, path in list(assignment.broadcasts.items())},
            segments=[
                each if each.stamp is not None else replace(each, path=await for_job(each.path))
                for each in assignment.segments
            ],
            folder=folder,
            target=assignment.target
            if assignment.target is None or assignment.target_is_shared
            else os.path.join(folder, "pairs"),
        )

    async def _upload(self, here: str, there: str) -> str:
        async def copy() -> None:
            async with aiofiles.open(here, "rb") as file:
                offset = 0
                while data := await file.read(PIECE_BYTES):
                    await self.call("put", there, offset, data)
                    offset += len(data)

        if there not in self._uploads:
            self._uploads[there] = here, asyncio.create_task(copy())
        await asyncio.shield(self._uploads[there][1])
        return there

    async def download(self, assignment: Assignment, output: Output) -> Output:
        """Bring a file of the Result home, so that it no longer depends on its node."""
        assert assignment.target
        async with aiofiles.open(assignment.target, "wb") as file:
            for at in range(0, output.size, PIECE_BYTES):
                await file.write(await self.call("read", job_of(assignment), output.paths[0], at, PIECE_BYTES))
        return replace(output, paths=[assignment.target])

    async def remove(self, relative: str) -> None:
        """Remove a job's folder or an attempt's, and the copies of any broadcasts that have been dropped."""
        folder, doomed = os.path.join(self._root, relative), set[str]()
        for there, (here, upload) in list(self._uploads.items()):
            is_dropped = os.path.basename(there) == os.path.basename(here) and not os.path.exists(here)
            if is_dropped or os.path.dirname(there) == folder:
                doomed.add(os.path.dirname(there))
                del self._uploads[there]
                await asyncio.gather(upload, return_exceptions=True)
        await self.call("remove", [*doomed | {folder}])
