"""Where a mapper or a step gets its records: from the task's input, or from the function before it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from aiomr.columns import batches
from aiomr.columns.purity import PLAIN_SCALARS
from aiomr.formats.base import BlockChunk, Chunk, Form, Pairs
from aiomr.formats.tables import rows
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.cursor import Cursor
from aiomr.worker.reading import RangeReader

# These formats give only plain data, so their records need no check before a mapper is inlined. They are listed by
# module, so that they need not be imported, and so that a user's subclass does not count.
_PLAIN_RECORDS: dict[str, type] = {"aiomr.formats.text": str, "aiomr.formats.jsonl": object}


class Pass(NamedTuple):
    """Some or all of a chunk's records. `items` ends early if the task is asked to split."""

    chunk: Chunk
    cursor: Cursor
    items: Iterator[Any]


class Feed:
    """Gives its records once, through either `chunks` or `passes`."""

    def chunks(self, form: Form) -> Iterator[Chunk]:
        """Yield chunks, each of which must be taken whole."""
        raise NotImplementedError

    def passes(self) -> Iterator[Pass]:
        raise NotImplementedError

    def place(self, chunk: Chunk, indices: range) -> str:
        """Say where some records of a chunk came from."""
        first, last = chunk.place(indices[0]), chunk.place(indices[-1])
        return first if first == last else f"the batch from {first} to {last}"

    def current_place(self) -> str:
        """Say where the latest chunk came from."""
        raise NotImplementedError

    def plain_type(self, chunk: Chunk) -> type | None:
        """Return `str` if each record is one, `object` if they are any other plain data, and otherwise None."""
        kinds = set(map(type, chunk.data))
        return str if kinds == {str} else object if kinds <= PLAIN_SCALARS else None


class InputFeed(Feed):
    """The records of a map attempt's range."""

    def __init__(self, attempt: WorkerAttempt) -> None:
        self._attempt = attempt
        self._module = type(attempt.plan.readers[attempt.assignment.split_range.source]).__module__
        self._chunk: Chunk | None = None

    def _read(self, reader: RangeReader) -> Iterator[Chunk]:
        self._attempt.diverge()  # the first record is asked for only once every `setup` has run
        for self._chunk in reader.chunks():
            yield self._chunk
            self._attempt.reach(reader.high)
        self._chunk = None

    def chunks(self, form: Form) -> Iterator[Chunk]:
        reader = RangeReader(self._attempt, form)
        for chunk in self._read(reader):
            self._attempt.reach(reader.low)
            data = chunk.data
            self._attempt.metrics.count("map.in", data.count(b"\n") if isinstance(data, bytes) else len(data), 0)
            yield chunk

    def passes(self) -> Iterator[Pass]:
        attempt, reader = self._attempt, RangeReader(self._attempt, "records")
        for chunk in self._read(reader):
            cursor = attempt.cursor(chunk.data, reader.low, reader.high)
            if attempt.proposal is not None:  # it came before there was a cursor to interrupt
                cursor.interrupt()
            while True:
                yield Pass(chunk, cursor, attempt.items_of(cursor))
                attempt.safepoint()
                if not cursor.resume(reader.answer(chunk, cursor)):
                    break
            attempt.metrics.count("map.in", cursor.started, 0)

    def current_place(self) -> str:
        chunk = self._chunk
        return self.place(chunk, range(len(chunk.data))) if chunk and not isinstance(chunk.data, bytes) else ""

    def plain_type(self, chunk: Chunk) -> type | None:
        return _PLAIN_RECORDS.get(self._module) or super().plain_type(chunk)


class OutputFeed(Feed):
    """What a reducer, a program or a batch function gives, or what goes into a batch function.

    Such records cannot be traced to single records of the input, so their place is that of a whole chunk of `origin`.
    """

    def __init__(self, blocks: Pairs, attempt: WorkerAttempt, origin: Feed | None = None) -> None:
        self._blocks, self._attempt, self._origin = blocks, attempt, origin

    def chunks(self, form: Form) -> Iterator[Chunk]:
        convert = batches.block_to_batch if form == "batch" else rows.to_records
        for keys, values in self._blocks:
            if len(values):
                yield BlockChunk(convert(keys, values), 0, lambda _: self.current_place(), block=(keys, values))
                self._attempt.safepoint()

    def passes(self) -> Iterator[Pass]:
        for chunk in self.chunks("records"):
            cursor = Cursor(chunk.data, 0, 0)
            self._attempt.metrics.watch(f"feed {id(self)}", lambda cursor=cursor: (id(cursor), cursor.started))  # type: ignore[misc]
            yield Pass(chunk, cursor, cursor.iterator)

    def current_place(self) -> str:
        return self._origin.current_place() if self._origin else ""
