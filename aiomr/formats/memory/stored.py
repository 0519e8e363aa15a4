"""Keep pairs or records in run files, and read them as a source. A Result and `items` are both stored in this way.

A record's position is its index in its file. A span's `detail` is the number of records in the files before it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from aiomr.columns import batches, foreign
from aiomr.columns.arrays import Column
from aiomr.formats.base import BlockChunk, Chunk, Pairs, Source, Span
from aiomr.formats.splits import LARGEST_SPLIT, Planning, Segment, pack
from aiomr.formats.tables import rows
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.runs import Run, RunWriter

_BLOCK_BYTES = 1 << 20


def store(path: str, pairs: Pairs) -> RunWriter:
    """Write the pairs or records to a run file, in the order given. Returns the closed writer."""
    with RunWriter(path) as run:
        for keys, values in pairs:
            store_block(run, keys, values)
    return run


def store_block(run: RunWriter, keys: Column, values: Column) -> None:
    if isinstance(values, pa.RecordBatch):
        run.write(PairBlock(pa.nulls(len(values)), values))
    else:
        write_pairs(run, pa.nulls(len(values)) if keys is None else keys, values)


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


class StoredPairs(Source):
    """A source whose records are `(key, value)`."""

    noun = "pair"  # what an error message calls a record
    obeys_limit = True
    holds_records = False

    def __init__(self, files: Sequence[StoredFile] = (), classes: Sequence[type] = (), owner: object = None) -> None:
        self._files, self._classes = files, classes
        self._owner = owner  # keeps the files alive

    def needs(self) -> Sequence[Any]:
        return self._classes

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        segments, records = [], 0
        for file in self._files:
            if count := planning.within_limit(records + file.records) - records:
                segments.append(Segment(file.path, file.records, 0, count, is_scratch=True, detail=records))
                records += count
        per_byte = sum(file.records for file in self._files) / max(sum(file.size for file in self._files), 1)
        size = planning.size_for(records, int(LARGEST_SPLIT * per_byte) + 1)
        if planning.split_size and not self.counts_items:  # the setting is in bytes, but these positions count records
            size = int(planning.split_size * per_byte) + 1
        yield pack(segments, size)

    def pairs(self, *, with_empty: bool = False) -> Pairs:
        """Read all the blocks in this process. An empty one is a RecordBatch that was kept for its schema."""
        for file in self._files:
            run = Run.open(file.path)
            yield from (self._unpacked(run.read(entry)) for entry in run.entries if entry.records or with_empty)

    def reader(self) -> Source:
        return type(self)()

    def read(self, span: Span) -> Iterator[Chunk]:
        run, position = Run.open(span.path), 0
        for entry in run.entries:
            start, stop = max(position, span.start), min(position + entry.records, span.end)
            if start < stop:
                block = self._unpacked(run.read(entry).slice(start - position, stop - position))
                convert = batches.block_to_batch if span.form == "batch" else rows.to_records
                place = partial(self._place, span.detail + start)
                yield BlockChunk(convert(*block), stop, place, partial(range, start, stop), block)
            position += entry.records

    def _place(self, first: int, index: int) -> str:
        return f"{self.noun} {first + index}"

    def _unpacked(self, block: PairBlock) -> tuple[Column, Column]:
        return block.pairs()


class StoredRecords(StoredPairs):
    """A source of the records that steps have given. Each is stored as the value of a pair with no key."""

    noun = "record"
    holds_records = True

    def _unpacked(self, block: PairBlock) -> tuple[Column, Column]:
        values = block.values
        return None, foreign.with_extensions(values) if isinstance(values, pa.RecordBatch) else values


class StoredItems(StoredRecords):
    """Reads, in a worker, the files that `items` has written."""

    noun = "item"
