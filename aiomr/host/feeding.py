"""Cut a job's sources into splits, and hand them to the scheduler no faster than the workers need them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from aiomr import shipping
from aiomr.formats.base import Planning, Segment, Source
from aiomr.host import blocking
from aiomr.host.coordinator import Coordinator
from aiomr.host.preparation import Prepared
from aiomr.job import Program
from aiomr.scheduler import events as e
from aiomr.worker.protocol import SplitRange

_SPLITS_PER_STEP = 1000  # so that a huge input does not hold up the event loop


class Feeder:
    """Holds one job's splits. `folder` is for the files that a source writes, and `ship` sends the code they need."""

    def __init__(
        self,
        coordinator: Coordinator,
        job: int,
        prepared: Prepared,
        folder: str,
        ship: Callable[[set[Any]], Awaitable[None]],
    ) -> None:
        self._coordinator, self._id, self._folder, self._ship = coordinator, job, folder, ship
        self._job, self._settings = prepared.fused.job, prepared.settings
        self._splits: list[list[Segment]] = []
        self._launched = asyncio.Event()

    async def feed(self, sources: list[Source], files: list[list[Segment]]) -> None:
        """Add all the splits of `sources`, whose listings are `files`, and then close the job's input."""
        coordinator = self._coordinator
        own = blocking.CallQueue()
        in_callers_thread = (blocking.callers_queue.get() or own).ask
        try:
            with shipping.recording() as needs:
                for number, (source, mapper) in enumerate(zip(sources, self._job.mappers)):
                    whole = isinstance(mapper, Program)
                    planning = Planning(
                        coordinator.workers,
                        self._settings.split_size,
                        whole,
                        self._folder,
                        coordinator.in_thread,
                        in_callers_thread,
                        self._settings.limit,
                    )
                    needs.update(source.needs())
                    async with aclosing(source.splits(files[number], planning)) as stream:  # type: ignore[type-var]
                        async for splits in stream:
                            await self._ship(needs)
                            await self._add(splits, number, divisible=not whole)
            coordinator.feed(e.InputClosed(self._id))
        finally:
            own.close()

    async def _add(self, splits: list[list[Segment]], source: int, *, divisible: bool) -> None:
        """Hand splits to the scheduler, and hold the source back until the workers need more."""
        for at in range(0, len(splits), _SPLITS_PER_STEP):
            if at:
                await asyncio.sleep(0)
            self._splits += (some := splits[at : at + _SPLITS_PER_STEP])
            sizes = [sum(segment.width for segment in split) for split in some]
            self._coordinator.feed(e.SplitsAdded(self._id, sizes, source, divisible))
        if splits and splits[-1][0].is_scratch:
            while self._coordinator.scheduler.queued_maps(self._id) >= self._coordinator.workers:
                self._launched.clear()
                await self._launched.wait()

    def range_for(self, launch: e.Launch) -> SplitRange:
        """Return what a map attempt is to read. Its task has left the queue, which may make room for more input."""
        attempt = launch.attempt
        self._launched.set()
        return SplitRange(attempt.source, self._splits[launch.index], attempt.start, attempt.start + attempt.size)

    def note_commit(self, commit: e.Commit) -> None:
        """Take note that a range of a split has been mapped."""
