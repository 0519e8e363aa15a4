"""Gather the rows of each partition in bounded memory, with one open file however many partitions there are.

Rows wait in a buffer. When it is full they are sorted by partition, and each partition's rows are appended to a
temporary file as one piece. A piece begins with the place of the partition's previous piece, so memory holds only
the place of the last one.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from itertools import groupby, starmap
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiomr.columns import arrays
from aiomr.formats.containers import grouped
from aiomr.formats.tables import writing
from aiomr.formats.tables.layout import Layout

Partition: TypeAlias = tuple[str | None, ...]  # the text of each partition column's value
_BUFFER_BYTES = 8 << 20  # sorting makes two copies of it
_JOINED_BYTES = 1 << 20
_ROW_BYTES = 32  # for the vectors that sort a row
_LINK = struct.Struct("<qq")  # the offset of the previous piece, or -1, and the size of this one


class PartitionSpool:
    """Call `add` for each batch, and then `finish`. Each partition's rows keep the order in which they came."""

    def __init__(self, file: IO[bytes], layout: Layout) -> None:
        self._file, self._layout = file, layout
        self._schema: pa.Schema | None = None
        self._held: list[pa.RecordBatch] = []
        self._labels: list[list[pa.Array]] = []
        self._rows = self._bytes = 0
        self._last_piece: dict[Partition, int] = {}
        self._in_memory: dict[Partition, pa.RecordBatch] = {}

    def add(self, labels: list[pa.Array], batch: pa.RecordBatch) -> None:
        """Take some rows. `labels` has a column of strings, which may be null, for each partition column."""
        schema = writing.common_schema([self._schema or batch.schema, batch.schema], self._layout)
        # A row that lacks a column takes room for it all the same, once the buffer has one schema.
        row_bytes = _ROW_BYTES + 4 * writing.width(pa.struct(schema))
        if self._held and self._bytes + (self._rows + len(batch)) * row_bytes > _BUFFER_BYTES:
            self._spill()
        self._schema = schema
        self._held.append(batch)
        self._labels.append(labels)
        self._rows += len(batch)
        self._bytes += batch.nbytes + sum(label.nbytes for label in labels)

    def finish(self) -> tuple[pa.Schema, list[Partition]]:
        """Return a schema that holds every row, and the partitions."""
        if self._schema is None:
            return pa.schema([]), []
        self._in_memory = dict(self._drain())
        partitions = list(dict.fromkeys([*self._last_piece, *self._in_memory]))
        return writing.with_room(self._schema, (batch for each in partitions for batch in self.read(each))), partitions

    def read(self, partition: Partition) -> Iterator[pa.RecordBatch]:
        """Yield one partition's rows, whose schemas may be narrower than the one that `finish` gave."""
        pieces, offset = [], self._last_piece.get(partition, -1)
        while offset >= 0:
            self._file.seek(offset)
            previous, size = _LINK.unpack(self._file.read(_LINK.size))
            pieces.append((offset + _LINK.size, size))
            offset = previous
        # Small pieces are joined, since a writer spends more on each batch than on a few rows.
        for some in grouped(reversed(pieces), lambda piece: piece[1], _JOINED_BYTES):
            for schema, alike in groupby(starmap(self._read_piece, some), lambda batch: batch.schema):
                yield from pa.Table.from_batches(list(alike), schema).combine_chunks().to_batches()
        if partition in self._in_memory:
            yield self._in_memory[partition]

    def _read_piece(self, start: int, size: int) -> pa.RecordBatch:
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_next_batch()

    def _spill(self) -> None:
        offset = self._file.seek(0, io.SEEK_END)
        for partition, batch in self._drain():
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            piece = sink.getvalue()
            self._file.writelines([_LINK.pack(self._last_piece.get(partition, -1), len(piece)), piece])
            self._last_piece[partition] = offset
            offset += _LINK.size + len(piece)

    def _drain(self) -> Iterator[tuple[Partition, pa.RecordBatch]]:
        """Empty the buffer, and yield the rows that it held for each partition."""
        held, labels = self._held, [pa.concat_arrays(column) for column in zip(*self._labels)]
        self._held, self._labels, self._rows, self._bytes = [], [], 0, 0
        schema = writing.with_room(writing.common_schema([batch.schema for batch in held], self._layout), held)
        schema = pa.schema([field.with_type(_sortable(field.type)) for field in schema], schema.metadata)
        (rows,) = pa.Table.from_batches(writing.conformed(held, schema), schema).combine_chunks().to_batches()
        del held
        order, starts = _group_order(labels)
        rows, bounds = rows.take(arrays.from_numpy(order)), [*starts.tolist(), len(rows)]
        partitions = zip(*(arrays.take(label, order[starts]).to_pylist() for label in labels))
        for partition, start, stop in zip(partitions, bounds, bounds[1:]):
            yield partition, rows.slice(start, stop - start)


def _sortable(kind: pa.DataType) -> pa.DataType:
    """Return the type in which a column waits. Arrow cannot sort views, and each piece would repeat a dictionary."""
    if pa.types.is_dictionary(kind) and not kind.ordered:
        return _sortable(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _group_order(labels: list[pa.Array]) -> tuple[arrays.Vector, arrays.Vector]:
    """Return a stable order that brings rows with equal labels together, and where each group starts in it."""
    codes = []
    for label in labels:
        encoded = pc.dictionary_encode(label, null_encoding="encode")
        # NumPy sorts 16-bit numbers by radix, which is several times as fast.
        codes.append(arrays.to_numpy(encoded.indices).astype(np.min_scalar_type(len(encoded.dictionary))))
    order = np.lexsort(codes)
    changes = np.any([np.diff(each[order]) != 0 for each in codes], axis=0)
    return order, np.append(0, np.flatnonzero(changes) + 1)
