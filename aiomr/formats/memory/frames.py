"""Read pandas and Polars frames and Arrow tables as sources.

The host writes a slice of the frame to scratch for each split, as an Arrow file. A row's position is its index there.
"""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from aiomr.columns import batches, foreign, objects
from aiomr.columns.collect import to_column
from aiomr.columns.foreign import is_a
from aiomr.errors import InputError, UsageError, brief
from aiomr.formats.base import BadRecord, Chunk, Source, Span
from aiomr.formats.splits import LARGEST_SPLIT, Planning, Segment
from aiomr.formats.tables.rows import first_duplicate, to_dicts, to_values
from aiomr.halving import in_halves
from aiomr.storage.files import File

_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 16384
_SAMPLE_ROWS = 1024
_OBJECTS = {b"aiomr": b"objects"}  # marks a field that holds Python objects, encoded as `to_column` does


class FrameLike(Protocol):
    """A pandas or Polars DataFrame, or an Arrow Table or RecordBatch. As a protocol it needs no library installed."""

    @property
    def columns(self) -> object: ...

    @property
    def shape(self) -> tuple[int, int]: ...


def is_frame(data: object) -> bool:
    if is_a(data, "polars", "LazyFrame"):
        raise UsageError("a LazyFrame has no rows yet; pass frame.collect()")
    return (
        isinstance(data, pa.Table | pa.RecordBatch)
        or is_a(data, "pandas", "DataFrame")
        or is_a(data, "polars", "DataFrame")
    )


def is_series(data: object) -> bool:
    return (
        isinstance(data, pa.Array | pa.ChunkedArray) or is_a(data, "pandas", "Series") or is_a(data, "polars", "Series")
    )


class Frame(Source):
    """A frame, or a single column, in the host. A frame's records are dicts, and a column's are its values."""

    obeys_limit = counts_items = True

    def __init__(self, data: Any) -> None:
        self._data = data

    def snapshot(self) -> Source:
        data = self._data
        if is_a(data, "pandas", "DataFrame", "Series"):
            # From pandas 3, a change to the original copies whatever it shares with a shallow copy.
            return Frame(data.copy(deep=int(sys.modules["pandas"].__version__.partition(".")[0]) < 3))
        return Frame(data.clone()) if is_a(data, "polars", "DataFrame", "Series") else self

    def reader(self) -> Source:
        return StoredFrame(is_series(self._data))

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        if not (rows := planning.within_limit(len(self._data))):
            return
        sample = await planning.in_thread(partial(self._slice, 0, min(rows, _SAMPLE_ROWS)))
        size = planning.size_for(rows, _rows_in(LARGEST_SPLIT, sample))
        start, is_paced = 0, planning.is_streamed and not planning.split_size
        while count := min(planning.paced_size() if is_paced else size, size, rows - start):
            path = File(os.path.join(planning.folder, f"frame-{uuid.uuid4().hex}"))
            segment = await planning.in_thread(partial(self._spool, path, start, count))
            planning.note_planned((start := start + count) / rows)
            yield [[segment]]

    def _spool(self, path: File, start: int, size: int) -> Segment:
        table = self._slice(start, size)
        with path.create_for_arrow() as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=min(_rows_in(_CHUNK_BYTES, table), _CHUNK_ROWS))
        return Segment(path, len(table), 0, len(table), is_scratch=True, detail=start)

    def _slice(self, start: int, size: int) -> pa.Table:
        data = self._data
        part = (
            data.iloc[start : start + size] if is_a(data, "pandas", "DataFrame", "Series") else data.slice(start, size)
        )
        named = [("value", part)] if is_series(part) else _named_columns(part)
        if not named:
            raise InputError("the frame has no columns")
        if (name := first_duplicate(name for name, _ in named)) is not None:
            raise InputError(f"the frame has two columns named {brief(name)}; rename one")
        converted = [(name, *_to_arrow(column)) for name, column in named]
        schema = pa.schema(pa.field(name, array.type, metadata=mark) for name, array, mark in converted)
        return pa.Table.from_arrays([array for _, array, _ in converted], schema=schema)


def _rows_in(size: int, table: pa.Table) -> int:
    """Estimate how many of the table's rows fill `size` bytes."""
    try:
        held = table.nbytes
    except pa.ArrowTypeError:  # older releases of pyarrow cannot measure a slice of views
        held = table.get_total_buffer_size()
    rows: int = size * len(table) // (held + 1) + 1
    return rows


def _named_columns(frame: Any) -> list[tuple[str, Any]]:
    if is_a(frame, "polars", "DataFrame"):
        return list(frame.to_dict().items())
    if not is_a(frame, "pandas", "DataFrame"):
        return list(zip(frame.column_names, frame.columns))
    # An index holds data, as after set_index or groupby, unless it has no name and only numbers the rows.
    names = ["index"] if frame.index.names == [None] and frame.index.dtype.kind not in "iu" else frame.index.names
    levels = [(level, name) for level, name in enumerate(names) if name is not None]
    index = [(name, frame.index.get_level_values(level).to_series()) for level, name in levels if name not in frame]
    return [(str(name), column) for name, column in (*index, *frame.items())]


def _to_arrow(column: Any) -> tuple[Any, dict[bytes, bytes] | None]:
    """Return a column as an Arrow array, and the metadata for its field."""
    array = column if isinstance(column, pa.Array | pa.ChunkedArray) else foreign.to_arrow(column)
    return (to_column(foreign.to_objects(column)), _OBJECTS) if array is None else (array, None)


class StoredFrame(Source):
    """Reads, in a worker, the slices that a Frame has written. A span's `detail` is its file's first row number."""

    def __init__(self, is_single: bool) -> None:
        self._is_single = is_single

    def read(self, span: Span) -> Iterator[Chunk]:
        position = 0
        with span.file.open_for_arrow() as file:
            for batch in pa.ipc.open_stream(file):
                if position >= span.end:
                    return
                yield from self._chunks(batch, position, span)
                position += len(batch)

    def _chunks(self, batch: pa.RecordBatch, position: int, span: Span) -> Iterator[Chunk]:
        """Yield the span's rows of the batch at `position`. A row with a value that Python cannot hold is rejected."""

        def sliced(start: int, count: int) -> pa.RecordBatch:
            return foreign.with_extensions(batch.slice(start - position, count))

        def chunk(rows: range) -> Chunk | None:
            if not (rows := range(rows.start, min(rows.stop, span.end))):  # the span may have shrunk since the last
                return None
            data = self._convert(sliced(rows.start, len(rows)), span)
            return Chunk(data, rows.stop, partial(_place, span.detail + rows.start), partial(list, rows))

        def reject(row: int, error: Exception) -> None:
            span.reject(BadRecord(_place(span.detail, row), sliced(row, 1), str(error)))

        own = range(max(position, span.start), position + len(batch))
        return filter(None, in_halves(own, chunk, reject, foreign.NoPythonForm))

    def _convert(self, batch: pa.RecordBatch, span: Span) -> Any:
        fields = [(array, field.metadata == _OBJECTS) for array, field in zip(batch.columns, batch.schema)]
        if span.form == "batch":
            found = [batches.to_arrow(array) if are_objects else array for array, are_objects in fields]
            return found[0] if self._is_single else pa.RecordBatch.from_arrays(found, batch.schema.names)
        foreign.require_known_types(batch.schema)
        values = [objects.to_list(array) if are_objects else to_values(array) for array, are_objects in fields]
        return values[0] if self._is_single else to_dicts(batch.schema.names, values)


def _place(first: int, index: int) -> str:
    return f"row {first + index}"  # counted from 0, as in a frame
