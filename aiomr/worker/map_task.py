"""Runs a map attempt: passes records through the mapper into sorted runs or, in a map-only job, into the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from aiomr.aggregators import Aggregator
from aiomr.columns import objects
from aiomr.columns.arrays import FLOAT, PICKLED, Column
from aiomr.columns.batches import pairs_from_batch
from aiomr.columns.collect import PairCollector
from aiomr.columns.keys import Use
from aiomr.columns.purity import PLAIN_SCALARS
from aiomr.errors import brief
from aiomr.formats.base import Chunk, Pairs
from aiomr.halving import in_halves
from aiomr.history import Skipped
from aiomr.job import Join, Program, is_batch_mapper
from aiomr.shuffle.sorter import Sorter
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import Blamed, blaming, shortage_in, summarize
from aiomr.worker.calls import Caller
from aiomr.worker.cursor import Cursor
from aiomr.worker.protocol import Output
from aiomr.worker.reading import RangeReader
from aiomr.worker.shuffling import shuffle_for, to_block

# These formats give only plain data, so their records need no check before a mapper is inlined. They are listed by
# module, so that they need not be imported, and so that a user's subclass does not count.
_PLAIN_RECORDS: dict[str, type] = {"aiomr.formats.text": str, "aiomr.formats.jsonl": object}


class MapTask:
    def __init__(self, attempt: WorkerAttempt) -> None:
        self._attempt = attempt
        self._job = attempt.plan.job
        self._mapper = self._job.mappers[attempt.assignment.split_range.source]
        self._key_use = Use.VALUE if self._job.reducer is None else Use.KEY
        self.digest = 0
        self.key_types: set[str] = set()

    def run(self) -> Output:
        attempt = self._attempt
        attempt.context.split = attempt.assignment.index
        pairs = self._from_program(self._mapper) if isinstance(self._mapper, Program) else self._from_function()
        if self._job.reducer is None:
            return attempt.deliver("map", pairs)
        sorter = Sorter(shuffle_for(attempt), attempt.assignment.index)
        for keys, values in attempt.timed("map", pairs):
            if len(keys):
                attempt.metrics.count("map.out", len(keys), keys.nbytes + values.nbytes)
                self.key_types.add(_key_type(keys))
                with attempt.metrics.phase("sort"):
                    sorter.add(to_block(keys, self._prepare(keys, values)))
                attempt.safepoint()
        sorter.finish()
        self.digest = hash(tuple(run.digest for run in sorter.runs))
        return Output([run.path for run in sorter.runs], samples=list(map(list, sorter.samples)))

    def _prepare(self, keys: Column, values: Column) -> Column:
        """Return the values as the shuffle carries them: tagged with their source for a Join, or as states."""
        if isinstance(self._job.reducer, Join):
            return objects.tuples([objects.constant(self._attempt.assignment.split_range.source, len(values)), values])
        for aggregator in (self._job.reducer, self._job.combiner):
            if isinstance(aggregator, Aggregator) and (aggregator is self._job.reducer or self._attempt.plan.combine):
                with blaming(partial(_first_refused, aggregator, keys, values)):
                    return aggregator.lift(values)
        return values

    def _from_program(self, program: Program) -> Pairs:
        reader = RangeReader(self._attempt, program.form)

        def chunks() -> Iterator[Chunk]:
            for chunk in reader.chunks():
                data = chunk.data
                self._attempt.metrics.count("map.in", data.count(b"\n") if isinstance(data, bytes) else len(data), 0)
                yield chunk
                self._attempt.reach(reader.high)

        with blaming(lambda: {"path": self._attempt.context.path}):
            yield from program.map(chunks())

    def _from_function(self) -> Pairs:
        attempt = self._attempt
        is_batched = is_batch_mapper(self._mapper)
        reader = RangeReader(attempt, "batch" if is_batched else "records")
        collector = PairCollector("mapper", self._key_use)
        with Caller(self._mapper, "mapper", attempt) as caller:
            caller.hook("setup")
            attempt.diverge()
            for chunk in reader.chunks():
                if is_batched:
                    attempt.reach(reader.low)
                    attempt.metrics.count("map.in", len(chunk.data), 0)
                    yield from self._map_batch(caller, chunk)
                else:
                    yield from self._map_records(caller, collector, reader, chunk)
                attempt.reach(reader.high)
            last = caller.hook("finish")
            if is_batched and isinstance(last, tuple):
                yield from pairs_from_batch(last, self._key_use)
            else:
                yield from caller.finish(collector, last)

    def _map_records(self, caller: Caller, collector: PairCollector, reader: RangeReader, chunk: Chunk) -> Pairs:
        attempt = self._attempt
        cursor = attempt.cursor(chunk.data, reader.low, reader.high)
        locate = partial(self._locate, chunk, cursor)
        skip = partial(self._skip, locate) if attempt.plan.most_skipped else None
        module = type(attempt.plan.readers[attempt.assignment.split_range.source]).__module__

        def plain_type() -> type | None:
            if module in _PLAIN_RECORDS:
                return _PLAIN_RECORDS[module]
            kinds = set(map(type, chunk.data))
            return str if kinds == {str} else object if kinds <= PLAIN_SCALARS else None

        while True:
            with blaming(locate):
                yield from caller.collect(
                    collector, cursor, attempt.items_of(cursor), plain_type=plain_type, on_error=skip
                )
            attempt.safepoint()
            if not cursor.resume(reader.answer(chunk, cursor)):
                break
        attempt.metrics.count("map.in", cursor.started, 0)

    def _locate(self, chunk: Chunk, cursor: Cursor) -> dict[str, Any]:
        index = cursor.current
        return {"path": self._attempt.context.path, "place": chunk.place(index), "record": brief(cursor.items[index])}

    def _skip(self, locate: Callable[[], dict[str, Any]], error: Exception) -> None:
        self._attempt.skip(Skipped(**locate(), error=summarize(error)), error)

    def _map_batch(self, caller: Caller, chunk: Chunk) -> Pairs:
        """Call a batch mapper on a chunk. If records may be skipped, halve a batch that fails to find the bad ones."""
        context = self._attempt.context

        def call(rows: range) -> tuple[range, Any]:
            context.keep_alive()
            counters = dict(context.counters)
            try:
                return rows, caller.function(chunk.data.slice(rows.start, len(rows)))
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) or not self._attempt.plan.most_skipped or shortage_in(error):
                    raise Blamed(error, **self._locate_batch(chunk, rows)) from error
                context.counters = counters  # the halves will count these records again
                raise

        def skip(row: int, error: Exception) -> None:
            self._skip(partial(self._locate_batch, chunk, range(row, row + 1)), error)

        for rows, returned in in_halves(range(len(chunk.data)), call, skip, Exception):
            if returned is not None:
                with blaming(partial(self._locate_batch, chunk, rows)):
                    yield from pairs_from_batch(returned, self._key_use)

    def _locate_batch(self, chunk: Chunk, rows: range) -> dict[str, Any]:
        place, record = chunk.place(rows[0]), brief(chunk.data.slice(rows[0], 1).to_pylist()[0])
        if len(rows) > 1:
            place, record = f"the batch from {place} to {chunk.place(rows[-1])}", f"{record} and {len(rows) - 1} more"
        return {"path": self._attempt.context.path, "place": place, "record": record}


def _key_type(keys: Column) -> str:
    """Name the type of some keys, or return "mixed" if keys can be equal but not identical, like 0.0 and -0.0."""
    if keys.type in (PICKLED, FLOAT) or isinstance(keys, pa.UnionArray):
        return "mixed"
    return "mixed" if "mixed" in map(_key_type, objects.fields(keys)) else str(keys.type)


def _first_refused(aggregator: Aggregator, keys: Column, values: Column) -> dict[str, Any]:
    """Find the first key whose value the aggregator refuses, for the error message."""
    for row in range(len(keys)):
        try:
            aggregator.lift(values.slice(row, 1))
        except Exception:
            return {"key": objects.label(keys, row)}
    return {}
