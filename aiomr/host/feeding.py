"""Cut a job's sources into splits, and hand them to the scheduler no faster than the workers need them."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from typing import Any

from aiomr import shipping
from aiomr.formats.base import Format, Source
from aiomr.formats.splits import Planning, Segment
from aiomr.history import Progress
from aiomr.host import blocking
from aiomr.host.checkpointing import JobCheckpoint
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.host.pacing import Pacer
from aiomr.host.preparation import Prepared
from aiomr.job import Program
from aiomr.scheduler import events as e
from aiomr.worker.protocol import SplitRange

_SPLITS_PER_STEP = 1000  # so that a huge input does not hold up the event loop
_FEW_FILES = 32
_WORTH_A_TASK = 4 << 20  # bytes
_ROUNDS_OF_CALLS = 4  # in a split of async code, which has idle slots while it waits for its last calls


class Feeder:
    """Holds one job's splits. `folder` is for the files that a source writes, and `ship` sends the code they need."""

    def __init__(
        self,
        coordinator: Coordinator,
        job: int,
        prepared: Prepared,
        folder: str,
        ship: Callable[[set[Any]], Awaitable[None]],
        checkpoint: JobCheckpoint | None,
    ) -> None:
        self._coordinator, self._id, self._folder, self._ship = coordinator, job, folder, ship
        self._fused, self._job, self._settings = prepared.fused, prepared.fused.job, prepared.settings
        self._splits: dict[int, list[Segment]] = {}  # by index. A map-only job forgets those that it has finished
        self._added, self._checkpoint = 0, checkpoint
        self._is_map_only = self._job.reducer is None
        self.streams_splits = prepared.is_streamed and self._is_map_only
        self.pacer = Pacer(_ROUNDS_OF_CALLS * self._settings.concurrency if prepared.fused.is_async(0) else 1)
        self._launched = asyncio.Event()
        self._planned = 1.0  # the share of the input that is in splits, as far as that can be told
        self._source_planned = 1.0  # the same for the current source, with the splits that it is about to yield
        self._readers = Counter[str]()  # for each file to be dropped, how many unfinished splits need it
        self._committed: dict[int, dict[int, int]] = {}  # for each split in hand, its finished ranges' sizes by start

    async def feed(self, sources: list[Source], files: list[list[Segment]]) -> None:
        """Add all the splits of `sources`, whose listings are `files`."""
        with closing(blocking.CallQueue()) as own_thread, shipping.recording() as needs:
            for number, (source, mapper) in enumerate(zip(sources, self._job.mappers)):
                divisible = not isinstance(mapper, Program)
                planning = self._planning(source, number, files[number], own_thread, divisible=divisible)
                self._source_planned = 1.0
                needs.update(source.needs())
                async with aclosing(source.splits(files[number], planning)) as stream:  # type: ignore[type-var]
                    async for splits in stream:
                        await self._ship(needs.copy())  # a thread may be adding to it
                        self._planned = (number + self._source_planned) / len(sources) if self._source_planned else 0
                        await self._add(splits, number, needs.copy(), divisible=divisible)
        self._planned = 1.0

    def _planning(
        self, source: Source, number: int, files: list[Segment], own_thread: blocking.CallQueue, *, divisible: bool
    ) -> Planning:
        # A stream's caller has output to consume, so it must not be the thread that blocks in the source.
        callers = blocking.callers_queue.get() if source.is_tied_to_thread or not self.streams_splits else None
        is_checkpointed = self._checkpoint is not None
        return Planning(
            workers=self._coordinator.workers_for(self._settings),
            split_size=self._settings.split_size,
            separate_files=not divisible or (is_checkpointed and _deserve_own_splits(files)),
            folder=self._folder,
            in_thread=self._coordinator.in_thread,
            in_callers_thread=(callers or own_thread).ask,
            limit=self._settings.limit,
            host_feeds=self._host_feeds(source, number) if divisible else 0,
            note_planned=self._note_planned,
            is_streamed=self.streams_splits,
            paced_size=self.pacer.next_size,
            until_needed=partial(self._until_fewer_queued, 1),
            is_checkpointed=is_checkpointed,
        )

    def _host_feeds(self, source: Source, number: int) -> float:
        """Estimate how many workers the host can keep busy by unpacking files for them."""
        coordinator = self._coordinator
        if (
            coordinator.backend.in_process
            or coordinator.workers_for(self._settings) < 2
            or not isinstance(source, Format)
        ):
            return 0
        # A batch mapper may be as quick as the unpacking, and other machines get the bytes through the network.
        is_batched = any(step.is_batched for step in self._fused.map_steps(number)[:1])
        return 1.5 if is_batched or coordinator.settings.backend != "local" else 6

    def _note_planned(self, share: float) -> None:
        self._source_planned = share

    def of_whole_input(self, progress: Progress) -> Progress:
        """Correct the scheduler's progress, which knows only of the splits so far, for the input still to come."""
        return replace(progress, map=progress.map * self._planned, fraction=progress.fraction * self._planned)

    async def _add(self, splits: list[list[Segment]], source: int, needs: set[Any], *, divisible: bool) -> None:
        """Hand splits to the scheduler, and hold the source back until the workers need more."""
        for split in splits:
            self._readers.update(self._droppable(split))
        for at in range(0, len(splits), _SPLITS_PER_STEP):
            if at:
                await asyncio.sleep(0)
            some, reused = splits[at : at + _SPLITS_PER_STEP], []
            if self._checkpoint:
                finding = partial(self._checkpoint.find_maps, some, self._added, source, needs, divisible=divisible)
                reused = await to_the_end(self._coordinator.in_thread(finding))
            self._splits.update(enumerate(some, self._added))
            self._added += len(some)
            self._coordinator.feed(e.SplitsAdded(self._id, list(map(_width, some)), source, divisible, reused))
        if splits and (splits[-1][0].is_scratch or self._readers):
            await self._until_fewer_queued()

    async def _until_fewer_queued(self, tasks: int | None = None) -> None:
        """Wait until fewer map tasks are queued than this, or by default than there are workers."""
        while self._coordinator.scheduler.queued_maps(self._id) >= (tasks or self._coordinator.workers):
            self._launched.clear()
            await self._launched.wait()

    def range_for(self, launch: e.Launch) -> SplitRange:
        """Return what a map attempt is to read. Its task has left the queue, which may make room for more input."""
        attempt = launch.attempt
        self._launched.set()
        self._committed.get(launch.index, {}).pop(attempt.start, None)  # if it had committed, that output is lost
        return SplitRange(attempt.source, self._splits[launch.index], attempt.start, attempt.start + attempt.size)

    def note_commit(self, commit: e.Commit) -> list[str]:
        """Take note that a range of a split has been mapped. Returns the scratch input that is no longer needed."""
        if self.streams_splits:
            self.pacer.note_commit(commit.attempt)
        files = self._droppable(split := self._splits[commit.index])
        if not files and not self._is_map_only:
            return []
        ranges = self._committed.setdefault(commit.index, {})
        ranges[commit.attempt.start] = commit.attempt.size
        if sum(ranges.values()) < _width(split):
            return []
        del self._committed[commit.index], self._splits[commit.index]
        if not self._is_map_only:  # its output may yet be lost, and then a worker unpacks the extracts again
            self._splits[commit.index] = [segment.with_extract_at("") for segment in split]
        self._readers.subtract(files)
        unread = [path for path in files if not self._readers[path]]
        for path in unread:
            del self._readers[path]
        return unread

    def _droppable(self, split: list[Segment]) -> set[str]:
        """Return the scratch files of a split that are not needed once it has been mapped.

        A task that is redone can unpack an extract again, and a map-only job never redoes a task that has committed.
        The files of an earlier Result lie in another folder.
        """
        files = {segment.extract.path for segment in split if segment.extract and segment.extract.path}
        if self._is_map_only:
            files.update(each.path for each in split if each.is_scratch and each.path.startswith(self._folder + os.sep))
        return files


def _deserve_own_splits(files: list[Segment]) -> bool:
    """Whether to keep files apart, so that a change to one leaves the others' saved tasks. Each task has its cost."""
    return len(files) <= _FEW_FILES or _width(files) >= len(files) * _WORTH_A_TASK


def _width(split: list[Segment]) -> int:
    return sum(segment.width for segment in split)
