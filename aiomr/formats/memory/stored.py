"""Keep pairs in run files, and read them as a source. A job's Result and `items` are both stored in this way.

A record's position is its index in its file. A span's `detail` is the number of records in the files before it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from aiomr.columns import batches, objects
from aiomr.columns.arrays import Column
from aiomr.formats.base import LARGEST_SPLIT, Chunk, Pairs, Planning, Segment, Source, Span, pack
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.runs import Run, RunWriter

_BLOCK_BYTES = 1 << 20


def store(path: str, pairs: Pairs) -> RunWriter:
    """Write the pairs to a run file, in the order given. Returns the closed writer."""
    with RunWriter(path) as run:
        for keys, values in pairs:
            if isinstance(values, pa.RecordBatch):
                values = batches.from_arrow(values.to_struct_array())
            write_pairs(run, pa.nulls(len(values)) if keys is None else keys, values)
    return run


def write_pairs(run: RunWriter, keys: Column, values: Column) -> None:
    """Add pairs to a run, in blocks that are small enough to be one chunk each."""
    block = PairBlock(keys, values)
    for piece in [block] if block.nbytes + 8 * len(block) <= _BLOCK_BYTES else block.pieces(_BLOCK_BYTES):
        run.write(piece)


@dataclass(frozen=True)
class StoredFile:
    path: str
    records: int
    size: int
    holds_records: bool = False


class StoredPairs(Source):
    """A source whose records are `(key, value)`."""

    noun = "pair"  # what an error message calls a record

    def __init__(self, files: Sequence[StoredFile] = (), classes: Sequence[type] = (), owner: object = None) -> None:
        self._files, self._classes = files, classes
        self._owner = owner  # keeps the files alive

    def needs(self) -> Sequence[Any]:
        return self._classes

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        segments, records = [], 0
        for file in self._files:
            if file.records:
                segments.append(Segment(file.path, file.records, 0, file.records, is_scratch=True, detail=records))
                records += file.records
        per_byte = records / max(sum(file.size for file in self._files), 1)
        size = planning.size_for(records, int(LARGEST_SPLIT * per_byte) + 1)
        if planning.split_size:  # the setting is in bytes, but these positions count records
            size = int(planning.split_size * per_byte) + 1
        yield pack(segments, size)

    def pairs(self) -> Pairs:
        """Read all the pairs in this process."""
        for file in self._files:
            run = Run.open(file.path)
            yield from (run.read(entry).pairs() for entry in run.entries)

    def reader(self) -> Source:
        return StoredPairs()

    def read(self, span: Span) -> Iterator[Chunk]:
        run, position = Run.open(span.path), 0
        for entry in run.entries:
            start, stop = max(position, span.start), min(position + entry.records, span.end)
            if start < stop:
                block = run.read(entry).slice(start - position, stop - position)
                convert = self.batch if span.form == "batch" else self.records
                place = partial(self._place, span.detail + start)
                yield Chunk(convert(block.keys, block.values), stop, place, partial(range, start, stop))
            position += entry.records

    def _place(self, first: int, index: int) -> str:
        return f"{self.noun} {first + index}"

    def records(self, keys: Column, values: Column) -> list[Any]:
        return list(zip(objects.to_list(keys), objects.to_list(values)))

    def batch(self, keys: Column, values: Column) -> Any:
        return batches.block_to_batch(keys, values)


class StoredItems(StoredPairs):
    """Reads, in a worker, the files that `items` has written. Each item is the value of a pair with no key."""

    noun = "item"

    def records(self, keys: Column, values: Column) -> list[Any]:
        return objects.to_list(values)

    def batch(self, keys: Column, values: Column) -> Any:
        return batches.to_batch(values)
