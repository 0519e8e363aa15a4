"""Pull records from a user's iterable into scratch files, which can be closed while the iterable blocks.

Pulling and closing are separate. A `Puller` is asked for a number of records, and draws them in a thread or a task.
Meanwhile `cut` may close the current file with whatever has arrived, and later records go into the next one.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import threading
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from sys import getsizeof
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.columns import objects
from aiomr.columns.arrays import Column, from_numpy
from aiomr.columns.collect import SharedCollector, pickled
from aiomr.errors import Error, InputError, as_exception, is_interruption
from aiomr.formats.memory.stored import StoredFile, write_pairs
from aiomr.formats.splits import Planning
from aiomr.shipping import ValuePickler
from aiomr.shuffle.runs import RunWriter

_GATHERED_BYTES = 1 << 21  # the limit on an async iterable's records that wait in memory
_RANGE_ROWS = 8192  # in a block, as a collector would make it
_PAUSE_SECONDS = 0.002  # an async iterator that never waits may hold the loop for this long


class Puller:
    """Draws the records of one iterable. All its public methods are called on the event loop."""

    def __init__(self, records: Iterable[Any] | AsyncIterable[Any], planning: Planning, *, may_block: bool) -> None:
        self._planning, self._may_block = planning, may_block
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()  # guards the collector's rows and the file
        self._collector = SharedCollector(self._write, self._lock)
        self._run: RunWriter | None = None
        self._written = 0  # records, in all files
        self._in_files = 0  # records, in the files that have been closed
        self._gathered: list[Any] = []  # from an async iterable, and not yet given to the collector
        self._is_watched = self._is_closed = False
        self._orders = asyncio.Queue[int]()
        self._news = asyncio.Event()
        self.filled = self._loop.create_future()  # done while no records are on order
        self.filled.set_result(None)
        self.error: Exception | None = None  # what has ended the pulling, if anything has
        fill: Callable[[int], Awaitable[None]]
        with as_input_error():
            if isinstance(records, AsyncIterable):
                fill = partial(self._fill_async, aiter(records))
            elif type(records) is range and max(abs(records.start), abs(records.stop), abs(records.step)) < 1 << 60:
                fill = partial(self._fill_range, records)
            else:
                fill = partial(self._fill, chain(records))  # `iter()` may block too, so it is left to the thread
        # One task serves all the orders, since an async generator may hold a timeout or a context across its yields.
        self._task = asyncio.create_task(self._serve(fill))

    def order(self, count: int) -> None:
        """Begin to pull `count` more records. `filled` is done once they have come, or the iterable has ended."""
        self.filled = self._loop.create_future()
        self._orders.put_nowait(count)

    @property
    def waiting(self) -> int:
        """Roughly how many records have arrived since the last cut."""
        return self._written - self._in_files + self._collector.rows_held() + len(self._gathered)

    async def until_any(self) -> None:
        """Wait until a record is waiting, or the order has been filled."""
        while True:
            self._news.clear()
            self._is_watched = True
            # While a thread has the lock, rows may be on their way to the file, where the count would miss them.
            if not self._lock.acquire(blocking=False):
                return
            try:
                if self.waiting or self.filled.done():
                    return
            finally:
                self._lock.release()
            await self._news.wait()

    async def cut(self) -> StoredFile | None:
        """Close the current file with all the records that have arrived. Returns None if there are none."""
        file: StoredFile | None = await self._planning.in_thread(self._cut)
        return file

    async def aclose(self) -> None:
        """Stop pulling. A thread that is blocked in the iterable stops once that gives its next record."""
        self._is_closed = self._is_watched = True
        self._task.cancel()
        with self._lock, suppress(OSError):
            if self._run:
                self._run.__exit__(_Closed)
        await asyncio.wait([self._task])

    async def _serve(self, fill: Callable[[int], Awaitable[None]]) -> None:
        while not self._is_closed:
            count = await self._orders.get()
            try:
                await fill(count)
            except BaseException as error:
                self.error = as_exception(error, "the job's source")
            self.filled.set_result(None)
            self._news.set()

    async def _fill(self, stream: Iterator[Any], count: int) -> None:
        records = islice(stream, count)
        if self._may_block:
            await self._planning.in_callers_thread(partial(self._collect, self._watched(records)))
        else:
            await self._planning.in_thread(partial(self._collect, records))

    async def _fill_range(self, numbers: range, count: int) -> None:
        """Store the next part of a range without making a Python object of each number."""

        def store() -> None:
            part = numbers[self._written : self._written + count]
            for at in range(0, len(part), _RANGE_ROWS):
                rows = part[at : at + _RANGE_ROWS]
                with self._lock:
                    self._write(from_numpy(np.arange(len(rows), dtype=np.int64) * rows.step + rows.start, pa.int64()))

        await self._planning.in_thread(store)

    def _collect(self, records: Iterator[Any]) -> None:
        with suppress(_Closed):
            self._collector.collect(records)

    def _watched(self, records: Iterator[Any]) -> Iterator[Any]:
        """Yield the records, tell the loop if it waits for one, and turn what they raise into an InputError."""
        try:
            for record in records:
                yield record
                del record  # it may be large, and the next may be long in coming
                if self._is_watched:
                    self._is_watched = False
                    if self._is_closed:
                        return
                    self._loop.call_soon_threadsafe(self._news.set)
        except GeneratorExit as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # the iterable raised it, not `close()`
                raise InputError("iterating over the items failed with GeneratorExit()") from error
            raise
        except BaseException:
            with as_input_error():
                raise

    async def _fill_async(self, stream: AsyncIterator[Any], count: int) -> None:
        gathered, pickler = self._gathered, ValuePickler()
        room, last_pause = _GATHERED_BYTES, time.monotonic()
        for _ in range(count):
            try:
                record = await anext(stream)
            except StopAsyncIteration:
                return
            except BaseException:
                with as_input_error():  # if the job itself has been cancelled, nobody looks at this error
                    raise
            if self._is_watched:
                if self._is_closed:  # the iterable has swallowed its cancellation
                    return
                self._is_watched = False
                self._news.set()
            # All but scalars are pickled at once, because the iterator may change an object after it has yielded it.
            gathered.append(record := record if type(record) in objects.SCALARS else pickled(record, pickler))
            if (room := room - getsizeof(record) - 8) < 0:
                await self._planning.in_thread(self._store_gathered)
                room = _GATHERED_BYTES
            elif time.monotonic() - last_pause > _PAUSE_SECONDS:
                await asyncio.sleep(0)
                last_pause = time.monotonic()

    def _store_gathered(self) -> None:
        with self._lock:
            if piece := self._gathered[:]:
                del self._gathered[: len(piece)]
                self._collect(pickle.loads(held) if type(held) is objects.Pickle else held for held in piece)

    def _write(self, column: Column) -> None:
        if self._is_closed:
            raise _Closed
        self._run = self._run or RunWriter(os.path.join(self._planning.folder, f"items-{uuid.uuid4().hex}"))
        write_pairs(self._run, pa.nulls(len(column)), column)
        self._written += len(column)

    def _cut(self) -> StoredFile | None:
        with self._lock, suppress(_Closed):
            self._store_gathered()
            self._collector.flush()
            if (run := self._run) and not self._is_closed:
                count, self._in_files, self._run = self._written - self._in_files, self._written, None
                run.__exit__(None)
                return StoredFile(run.path, count, run.size)
        return None


class _Closed(Exception):
    """Unwinds a thread that is still storing records after their job has ended."""


@contextmanager
def as_input_error() -> Iterator[None]:
    """Whatever the user's iterable raises becomes an InputError. Only Ctrl-C and the like pass through."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Error) or (is_interruption(error) and asyncio._get_running_loop() is None):
            raise
        message = f"iterating over the items failed with {error!r}"
        if "same thread" in message:  # as sqlite3 puts it
            message += (
                ". The source is read in another thread. Pass the cursor itself to aiomr.items under run_sync or "
                "stream_sync, or open the connection inside your generator"
            )
        raise InputError(message) from error
