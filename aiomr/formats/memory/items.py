"""Read records from an iterable in the host. They are written to scratch first, so that a task can be run again."""

from __future__ import annotations

import asyncio
import math
import os
import pickle
import time
import uuid
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from sys import getsizeof
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.columns import objects
from aiomr.columns.collect import Collector, pickled
from aiomr.errors import Error, InputError, UsageError, brief, is_interruption, no_scratch
from aiomr.formats.base import Planning, Segment, Source
from aiomr.formats.memory.frames import Frame, FrameLike, is_frame, is_series
from aiomr.formats.memory.stored import StoredItems, write_pairs
from aiomr.shipping import ValuePickler
from aiomr.shipping.packing import is_own
from aiomr.shuffle.runs import RunWriter

# A stream of unknown length starts with small splits, so that work begins at once, and doubles them.
_FIRST_ITEMS = 256
_MOST_ITEMS = 1 << 18
_MOST_BYTES = 16 << 20
_MOST_SECONDS = 0.25  # the longest that a slow producer may keep its items from the workers
_GATHERED_BYTES = 1 << 21  # the limit on an async iterable's items that wait in memory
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
        with _as_input_error():
            known = planning.within_limit(len(records)) if isinstance(records, Sized) else None
            stream: Any = aiter(records) if isinstance(records, AsyncIterable) else chain(records)
        wanted = planning.size_for(known, 4 * _MOST_ITEMS) if known is not None else planning.split_size or _FIRST_ITEMS
        is_fixed, taken = known is not None or planning.split_size is not None, 0
        # Any other iterable runs the user's code, which may block even in `iter()`, or be tied to one thread.
        is_built_in = type(records) in (list, tuple, range)
        in_thread = planning.in_thread if is_built_in else planning.in_callers_thread
        while taken != planning.limit and (not is_built_in or taken != known):
            if planning.limit is not None:
                share = wanted if is_fixed else -(-planning.limit // planning.workers)
                wanted = min(wanted, share, planning.limit - taken)
            began, file = time.monotonic(), _ItemFile(planning.folder)
            try:
                if isinstance(records, AsyncIterable):
                    deadline = math.inf if is_fixed else began + _MOST_SECONDS
                    while piece := await _gather(stream, wanted - file.count, deadline):
                        await planning.in_thread(partial(file.add, map(_unpickled, piece)))
                        if time.monotonic() > deadline:
                            break
                    await planning.in_thread(file.finish)
                else:
                    await in_thread(partial(file.finish, _guarded(islice(stream, wanted))))
            except OSError as error:
                raise no_scratch(planning.folder, error) from None
            if not file.count:
                return
            yield [[Segment(file.path, file.count, 0, file.count, is_scratch=True, detail=taken)]]
            taken += file.count
            if not is_fixed:
                quick = time.monotonic() - began < _MOST_SECONDS or file.count < wanted
                wanted = min(2 * wanted if quick else wanted, _MOST_ITEMS, _MOST_BYTES * file.count // file.size + 1)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Whatever the user's iterable raises becomes an InputError. Only Ctrl-C and the like pass through."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Error) or (is_interruption(error) and not _is_on_loop()):
            raise
        raise InputError(f"iterating over the items failed with {error!r}") from error


def _is_on_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def _guarded(records: Iterator[Any]) -> Iterator[Any]:
    """Yield the records, and turn what their iterator raises into an InputError."""
    try:
        yield from records
    except GeneratorExit as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # the iterable raised it, not `close()`
            raise InputError("iterating over the items failed with GeneratorExit()") from error
        raise
    except BaseException:
        with _as_input_error():
            raise


async def _gather(stream: AsyncIterator[Any], wanted: int, deadline: float) -> list[Any]:
    """Take up to `wanted` records, or fewer if time or room runs out.

    All but scalars are pickled at once, because the iterator may change an object after it has yielded it.
    """
    gathered: list[Any] = []
    room, last_pause, pickler = _GATHERED_BYTES, time.monotonic(), ValuePickler()
    while len(gathered) < wanted and room > 0:
        try:
            record = await anext(stream)
        except StopAsyncIteration:
            break
        except BaseException:
            with _as_input_error():  # if the job itself has been cancelled, nobody looks at this error
                raise
        gathered.append(record if type(record) in objects.SCALARS else pickled(record, pickler))
        room -= getsizeof(gathered[-1]) + 8
        if (now := time.monotonic()) > deadline:
            break
        if now - last_pause > 0.002:  # an iterator that never waits would hold the loop
            await asyncio.sleep(0)
            last_pause = time.monotonic()
    return gathered


def _unpickled(held: Any) -> Any:
    return pickle.loads(held) if type(held) is objects.Pickle else held


class _ItemFile:
    """The scratch file of one split. It is written in pieces, from any thread."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, f"items-{uuid.uuid4().hex}")
        self.count = self.size = 0
        self._collector = Collector()
        self._run: RunWriter | None = None

    def add(self, records: Iterable[Any]) -> None:
        self._run = self._run or RunWriter(self.path)
        try:
            for column in self._collector.columns(records):
                write_pairs(self._run, pa.nulls(len(column)), column)
                self.count += len(column)
        except BaseException as error:
            self._run.__exit__(error)
            raise

    def finish(self, records: Iterable[Any] = ()) -> None:
        self.add(records)
        assert self._run
        self._run.__exit__(None)
        self.size = self._run.size
