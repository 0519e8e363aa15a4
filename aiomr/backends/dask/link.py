"""The pool's side of one node: calls to it, and the files that travel to and from it."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from aiomr.backends.dask.node import PIECE_BYTES, RESULT_NAME, job_of, read_piece, write_piece
from aiomr.formats.splits import Segment
from aiomr.worker import protocol
from aiomr.worker.protocol import Assignment, Output, SplitRange


class LinkDown(Exception):
    """The node did not answer, or answered with an error."""


class Link:
    """Calls one node's NodeAgent, and copies to the node the host's files that its attempts need."""

    def __init__(self, address: str, root: str, relay: Callable[[bytes], Awaitable[bytes]]) -> None:
        self.address = address
        self._root = root  # of the node's scratch
        self._relay = relay
        self._uploads: dict[str, asyncio.Task[None]] = {}  # by the path on the node
        self._passing: dict[str, str] = {}  # for files that the host may drop, its path by the node's

    async def call(self, *call: object) -> Any:
        return protocol.unpack(await self._relay(protocol.pack(list(call))))

    async def localize(self, assignment: Assignment) -> Assignment:
        """Upload the files that an assignment needs, and return it with the node's paths in place of the host's."""
        job = os.path.join(self._root, job_of(assignment))

        def place_of(path: str) -> str:
            return os.path.join(job, hashlib.sha256(os.fsencode(path)).hexdigest()[:24])

        async def for_job(path: str) -> str:
            return await self._upload(path, place_of(path))

        async def for_task(path: str) -> str:
            self._passing[there := os.path.join(place_of(path), os.path.basename(path))] = path
            return await self._upload(path, there)

        async def for_node(segment: Segment) -> Segment:
            if not (segment.extract and (here := segment.extract.path)):
                return replace(segment, path=await for_task(segment.path)) if segment.is_scratch else segment
            try:
                return segment.with_extract_at(await for_task(here))
            except FileNotFoundError:  # another attempt has finished the task meanwhile
                return segment.with_extract_at("")

        async def for_pool(token: str, path: str) -> str:
            self._passing[there := os.path.join(self._root, token, "broadcast")] = path
            return await self._upload(path, there)

        assert isinstance(assignment.submission, str)
        folder, assigned = os.path.join(job, os.path.basename(assignment.folder)), assignment.range
        if isinstance(assigned, SplitRange):
            if any(each.extract for each in assigned.segments):
                await self._remove([])
            assigned = replace(assigned, segments=[await for_node(each) for each in assigned.segments])
        return replace(
            assignment,
            submission=await for_job(assignment.submission),
            shipments=[await for_job(path) for path in assignment.shipments],
            broadcasts={token: await for_pool(token, path) for token, path in list(assignment.broadcasts.items())},
            range=assigned,
            folder=folder,
            result_file=assignment.result_file and os.path.join(folder, RESULT_NAME),
        )

    async def _upload(self, here: str, there: str) -> str:
        async def copy() -> None:
            offset = 0
            while data := await read_piece(here, offset):
                await self.call("put", there, offset, data)
                offset += len(data)

        if there not in self._uploads:
            self._uploads[there] = asyncio.create_task(copy())
        await asyncio.shield(self._uploads[there])
        return there

    async def download(self, assignment: Assignment, output: Output) -> Output:
        """Copy a file of the Result to the host, so that it no longer depends on its node."""
        assert assignment.result_file
        for at in range(0, output.size, PIECE_BYTES):
            data = await self.call("read", job_of(assignment), output.paths[0], at, PIECE_BYTES)
            await write_piece(assignment.result_file, at, data)
        if not output.size:
            await write_piece(assignment.result_file, 0, b"")
        return replace(output, paths=[assignment.result_file])

    async def remove(self, relative: str) -> None:
        """Remove a job's folder or an attempt's."""
        await self._remove([os.path.join(self._root, relative)])

    async def _remove(self, named: list[str]) -> None:
        """Remove these folders, and the copies of any broadcasts and inputs that the host has dropped."""
        within = tuple(folder + os.sep for folder in named)
        dropped = [t for t, here in self._passing.items() if t.startswith(within) or not os.path.exists(here)]
        for there in dropped:
            del self._passing[there]
        folders = {*named, *map(os.path.dirname, dropped)}
        uploads = [self._uploads.pop(there) for there in list(self._uploads) if os.path.dirname(there) in folders]
        await asyncio.gather(*uploads, return_exceptions=True)
        await self.call("remove", list(folders))
