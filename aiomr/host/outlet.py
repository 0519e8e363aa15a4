"""Carry the output of a job that is streamed from its tasks to its consumer."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from aiomr.formats.base import Pairs
from aiomr.formats.memory.stored import StoredFile, StoredPairs, StoredRecords
from aiomr.host.pacing import Pacer
from aiomr.result import records_of
from aiomr.scheduler.events import Committed
from aiomr.storage.scratch import ScratchFolder

_ROWS_AT_ONCE = 4096  # a consumer that never waits holds the event loop for this many records
_BYTES_AT_ONCE = 1 << 20  # blocks are read together up to this size, since each trip to a thread has a cost


class Outlet:
    """A queue of committed files. It owns their folder, so that what has committed is given even if the job fails."""

    def __init__(self) -> None:
        self._queue = asyncio.Queue[Committed | None]()
        self._folder: ScratchFolder | None = None
        self._job: asyncio.Future[Any] | None = None
        self._taken: tuple[int, float] | None = None  # the attempt whose output the consumer has, and since when

    def follow(self, job: asyncio.Future[Any]) -> None:
        """Name the job whose end, or failure, ends the stream."""
        self._job = job
        job.add_done_callback(lambda _: self.put(None))

    def connect(
        self,
        folder: ScratchFolder,
        classes: set[type],
        on_taken: Callable[[int], None],
        pacer: Pacer,
        *,
        holds_records: bool,
    ) -> None:
        """Attach it to a job. `on_taken` is told of each split or partition that the consumer reaches."""
        self._folder, self._on_taken, self._pacer = folder, on_taken, pacer
        self._classes = classes  # held only to keep them alive, since stored pairs refer to them by token
        self._reader = StoredRecords if holds_records else StoredPairs

    def put(self, committed: Committed | None) -> None:
        """Add a task's output, or with None the end."""
        self._queue.put_nowait(committed)

    async def take(self) -> Pairs | None:
        """Wait for the next task's output. Return its blocks, which any thread may read, or None after the last."""
        if self._taken:
            self._pacer.note_consumed(self._taken[0], time.monotonic() - self._taken[1])
        if committed := await self._queue.get():
            self._taken = committed.attempt, time.monotonic()
            self._on_taken(committed.index)
            return self._read(committed)
        assert self._job
        self._job.result()
        return None

    def _read(self, committed: Committed) -> Pairs:
        for path in committed.output.paths:
            yield from self._reader([StoredFile(path, committed.output.records, committed.output.size)]).pairs()
            os.unlink(path)

    async def stop_job(self) -> None:
        """Cancel the job, if it is still running, and wait for it to end."""
        job, self._job = self._job, None  # it holds the job's error, whose traceback leads back here
        if job:
            job.cancel()
            await asyncio.gather(job, return_exceptions=True)

    def remove(self) -> None:
        """Remove what has not been read."""
        if self._folder:
            self._folder.remove()

    async def close(self) -> None:
        await self.stop_job()
        await asyncio.to_thread(self.remove)


def take_some(blocks: Pairs) -> tuple[list[Any], bool]:
    """Return the next few blocks, and whether there may be more."""
    some, room = [], _BYTES_AT_ONCE
    for keys, values in blocks:
        some.append((keys, values))
        room -= len(values) + values.get_total_buffer_size() + (0 if keys is None else keys.get_total_buffer_size())
        if room < 0:
            return some, True
    return some, False


def in_portions(blocks: Iterable[Any]) -> Iterable[Iterable[Any]]:
    """Convert blocks to Python objects, a few thousand records at a time."""
    for keys, values in blocks:
        for at in range(0, len(values), _ROWS_AT_ONCE):
            rows = min(_ROWS_AT_ONCE, len(values) - at)
            yield records_of(None if keys is None else keys.slice(at, rows), values.slice(at, rows))
