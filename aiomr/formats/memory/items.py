"""Read records from an iterable in the host. They are written to scratch first, so that a task can be run again."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence, Sized
from contextlib import aclosing
from typing import Any

import numpy as np

from aiomr.errors import UsageError, brief, no_scratch
from aiomr.formats.base import Source
from aiomr.formats.memory.frames import Frame, FrameLike, is_frame, is_series
from aiomr.formats.memory.pulling import Puller, as_input_error
from aiomr.formats.memory.stored import StoredFile, StoredItems
from aiomr.formats.splits import Planning, Segment
from aiomr.shipping.packing import is_own

# An iterable of unknown length starts with small splits, so that work begins at once, and doubles them.
_FIRST_ITEMS = 256
_MOST_ITEMS = 1 << 18
_MOST_BYTES = 16 << 20
_MOST_SECONDS = 0.25  # the longest that a slow iterable may keep its items from idle workers
_MOST_STREAMED_SECONDS = 0.02  # the same in a stream
_LULL_SECONDS = 0.003  # in a stream, items do not wait for more once none has come for this long
_COLLECTIONS: tuple[type, ...] = (list, set, dict, deque, type({}.keys()), type({}.values()), type({}.items()))


class items(Source):
    """Records from memory, as a source.

    An iterable is read only as the workers need more, so it may be endless. A list, set, dict or frame is read as it
    was when the job was submitted.

    Args:
        records: Any iterable or async iterable of picklable objects. It may also be a pandas, Polars or Arrow frame,
            whose records are dicts, or a single column of one, whose records are its values.

    Example:
        aiomr.run_sync(job, aiomr.items(["to be or", "not to be"]))
    """

    obeys_limit = counts_items = True

    def __init__(self, records: Iterable[object] | AsyncIterable[object] | FrameLike) -> None:
        self._is_frame = is_frame(records) or is_series(records)
        if isinstance(records, str | bytes) or not (self._is_frame or isinstance(records, Iterable | AsyncIterable)):
            raise UsageError(f"aiomr.items takes an iterable of records, such as a list, not {brief(records)}")
        self._records: Any = records
        self._spent = False

    def snapshot(self) -> Source:
        if self._is_frame:
            return Frame(self._records).snapshot()
        if type(self._records) in _COLLECTIONS:
            return items(list(self._records))
        return items(self._records.copy()) if type(self._records) is np.ndarray else self

    @property
    def is_tied_to_thread(self) -> bool:
        return hasattr(self._records, "fetchmany")  # a DB-API cursor

    @property
    def one_off_name(self) -> str | None:
        is_one_off = not self._is_frame and isinstance(self._records, Iterator | AsyncIterator)
        return f"items({brief(self._records)})" if is_one_off else None

    def needs(self) -> Sequence[Any]:
        """Return the first record's class, which is usually that of them all."""
        first = self._records[:1] if type(self._records) in (list, tuple) else ()
        return [type(record) for record in first if is_own(type(record))]

    def reader(self) -> Source:
        return StoredItems()

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        records = self._records
        if self._spent:
            raise UsageError("these items came from an iterator that an earlier job has used up; pass a list")
        self._spent = isinstance(records, Iterator | AsyncIterator)
        with as_input_error():
            known = planning.within_limit(len(records)) if isinstance(records, Sized) else None
        taken = 0
        try:
            async with aclosing(_stored(records, known, planning)) as stored:
                async for file in stored:
                    segment = Segment(file.path, file.records, 0, file.records, is_scratch=True, detail=taken)
                    taken += file.records
                    planning.note_planned(min(taken / known, 1) if known else 0)
                    yield [[segment]]
        except OSError as error:
            raise no_scratch(planning.folder, error) from None


async def _stored(records: Any, known: int | None, planning: Planning) -> AsyncGenerator[StoredFile, None]:
    """Write the records to files, one for each split. `known` is their number, if they have a length."""
    # Any other iterable runs the user's code, which may block even in `iter()`, or be tied to one thread.
    may_block = type(records) not in (list, tuple, range, np.ndarray)
    closes_early = may_block and (planning.is_streamed or not planning.split_size)
    last = planning.limit if may_block else known
    wanted, taken, fitting = _FIRST_ITEMS, 0, _MOST_ITEMS
    async with aclosing(Puller(records, planning, may_block=may_block)) as puller:
        while taken != last:
            size = _split_size(planning, known, wanted, fitting)
            began, goal = time.monotonic(), taken + size if last is None else min(taken + size, last)
            puller.order(goal - taken)
            is_filled = False
            while not is_filled:
                await (_until_due(puller, planning) if closes_early else asyncio.wait([puller.filled]))
                if is_filled := puller.filled.done():
                    wanted = min(2 * wanted if time.monotonic() - began < _MOST_SECONDS else wanted, _MOST_ITEMS)
                    if puller.error and (isinstance(puller.error, OSError) or not planning.is_streamed):
                        raise puller.error
                if file := await puller.cut():
                    taken += file.records
                    fitting = min(_MOST_BYTES * file.records // file.size + 1, _MOST_ITEMS)
                    yield file
            if puller.error:
                raise puller.error
            if taken < goal:
                return


def _split_size(planning: Planning, known: int | None, wanted: int, fitting: int) -> int:
    """Choose the next split's size. It is `wanted` if nothing else decides, and `fitting` records make a large file."""
    if planning.split_size:
        return planning.split_size
    if known is not None and not planning.is_streamed:
        return planning.size_for(known, 4 * _MOST_ITEMS)
    size = min(planning.paced_size() if planning.is_streamed else wanted, fitting)
    total = known or planning.limit
    return min(size, -(-total // planning.workers)) if total else size


async def _until_due(puller: Puller, planning: Planning) -> None:
    """Wait until the order has been filled, or else until the records that have come should wait no longer.

    They go on waiting while the job has tasks queued, so splits grow by themselves when the workers are busy.
    """

    async def until_overdue() -> None:
        await puller.until_any()
        if planning.is_streamed:
            deadline, seen = time.monotonic() + _MOST_STREAMED_SECONDS, -1
            while seen != (seen := puller.waiting) and time.monotonic() < deadline:
                await asyncio.sleep(_LULL_SECONDS)
        else:
            await asyncio.sleep(_MOST_SECONDS)
        await planning.until_needed()

    overdue = asyncio.create_task(until_overdue())
    try:
        await asyncio.wait([overdue, puller.filled], return_when=asyncio.FIRST_COMPLETED)
    finally:
        overdue.cancel()
