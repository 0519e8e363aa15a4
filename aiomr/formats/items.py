"""Records from memory. They are written to scratch as they are drawn, so that a task can be run again."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from aiomr import shipping
from aiomr.errors import Error, InputError, UsageError, brief
from aiomr.formats.base import Planning, Segment, Source
from aiomr.formats.frames import Frame, is_frame, is_series
from aiomr.formats.stored import StoredPairs, store
from aiomr.shuffle import batches, columns
from aiomr.shuffle.arrays import Column
from aiomr.shuffle.collect import Collector, snapshot

# A stream of unknown length starts with small splits, so that work begins at once, and doubles them.
_FIRST_ITEMS = 256
_MOST_ITEMS = 1 << 18
_MOST_BYTES = 16 << 20
_MOST_SECONDS = 0.25  # that a slow producer keeps its items from the workers


class items(Source):
    """Any iterable or async iterable of picklable records. It is drawn on only as the workers need more."""

    def __new__(cls, records: Any = None) -> Any:
        return Frame(records) if is_frame(records) or is_series(records) else super().__new__(cls)

    def __init__(self, records: Iterable[Any] | AsyncIterable[Any]) -> None:
        if isinstance(records, str | bytes) or not isinstance(records, Iterable | AsyncIterable):
            raise UsageError(f"aiomr.items takes an iterable of records, such as a list, not {brief(records)}")
        self._records = records
        self._spent = False

    def reader(self) -> Source:
        return StoredItems()

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        records = self._records
        if self._spent:
            raise UsageError("these items came from an iterator that an earlier job has used up; pass a list")
        self._spent = isinstance(records, Iterator | AsyncIterator)
        known = len(records) if isinstance(records, Sized) else None
        wanted = planning.size_for(known, 4 * _MOST_ITEMS) if known is not None else planning.split_size or _FIRST_ITEMS
        is_fixed, drawn = known is not None or planning.split_size is not None, 0
        # Any other iterable runs the user's code, which may block even in `iter()`, or be tied to one thread.
        is_built_in = type(records) in (list, tuple, range)
        in_thread = planning.in_thread if is_built_in else planning.in_callers_thread
        stream: Any = aiter(records) if isinstance(records, AsyncIterable) else chain(records)
        while not is_built_in or drawn != known:
            began, path = time.monotonic(), os.path.join(planning.folder, f"items-{uuid.uuid4().hex}")
            try:
                if isinstance(records, AsyncIterable):
                    gathered = await _gather(stream, wanted, is_fixed)
                    segment, size = await planning.in_thread(partial(_spool, path, gathered, drawn))
                else:
                    segment, size = await in_thread(partial(_spool, path, islice(stream, wanted), drawn))
            except Error:
                raise
            except Exception as error:
                raise InputError(f"drawing the items failed with {error!r}") from error
            if not segment.size:
                return
            yield [[segment]]
            drawn += segment.size
            if not is_fixed:
                quick = time.monotonic() - began < _MOST_SECONDS or segment.size < wanted
                wanted = min(2 * wanted if quick else wanted, _MOST_ITEMS, _MOST_BYTES * segment.size // size + 1)


async def _gather(stream: AsyncIterator[Any], wanted: int, is_fixed: bool) -> list[Any]:
    gathered = []
    began = rested = time.monotonic()
    async for record in stream:
        gathered.append(snapshot(record))
        now = time.monotonic()
        if len(gathered) >= wanted or (not is_fixed and now - began > _MOST_SECONDS):
            break
        if now - rested > 0.002:  # an iterator that never waits would hold the loop
            await asyncio.sleep(0)
            rested = time.monotonic()
    return gathered


def _spool(path: str, records: Iterable[Any], first: int) -> tuple[Segment, int]:
    with shipping.recording() as classes:
        run = store(path, ((pa.nulls(len(column)), column) for column in Collector().columns(records)))
    count = sum(entry.records for entry in run.entries)
    return Segment(
        path, count, 0, count, classes=shipping.ship(list(classes)) if classes else None, detail=first
    ), run.size


class StoredItems(StoredPairs):
    noun = "item"

    def records(self, keys: Column, values: Column) -> list[Any]:
        return columns.to_list(values)

    def batch(self, keys: Column, values: Column) -> Any:
        return batches.to_batch(values)
