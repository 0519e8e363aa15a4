"""Parquet files. A row's position is its share of the way through the file, so progress is even in a row group."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiomr.errors import InputError, OutputError, UsageError, brief
from aiomr.formats import rows
from aiomr.formats.base import BadRecord, Chunk, Format, Pairs, PathArgument, Planning, Segment, Span, numbered
from aiomr.formats.containers import grouped
from aiomr.formats.tables import conformed, one_table, typed_batches
from aiomr.shuffle import schemas
from aiomr.sizes import format_size, parse_size

_CODECS = ("none", "snappy", "gzip", "zstd", "lz4", "brotli")
_CHUNK_ROWS = {"records": 4096, "lines": 4096, "batch": 65536}
_CHUNK_BYTES = 4 << 20
_READING = {
    "buffer_size": 1 << 20,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # as nanoseconds, Spark's 9999-12-31 would wrap round to 1816
}


class parquet(Format):
    """Rows as dicts. As a source, `columns` picks the columns to read; as an output, it names the fields."""

    suffix = ".parquet"

    def __init__(
        self,
        *paths: PathArgument,
        columns: Iterable[str | None] | None = None,
        types: Mapping[str, Any] | None = None,
        codec: str | None = "snappy",
        level: int | None = None,
        row_group_size: int | str = "32MiB",
        max_record_size: int | str = "64MB",
    ) -> None:
        super().__init__(*paths)
        self.columns, self.types = rows.column_names(columns), rows.arrow_types(types)
        self.codec, self.level = str(codec).lower(), level
        self.row_group_size, self.max_record_size = parse_size(row_group_size), parse_size(max_record_size)
        if self.codec not in _CODECS:
            raise UsageError(f"Parquet has no codec {codec!r}. Choose one of: {', '.join(_CODECS)}")
        if level is not None and self.codec in ("none", "snappy"):
            raise UsageError(f"the codec {self.codec} has no levels")

    def splittable(self, path: str) -> bool:
        return True

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        if self.types:
            raise UsageError("types= is for a Parquet output. As a source, the file's own types hold")
        async for splits in super().splits(files, planning):
            yield await planning.in_thread(partial(_cut_at_row_groups, splits, planning.workers))

    def read(self, span: Span) -> Iterator[Chunk]:
        with _opened(span.path) as file:
            names = file.schema_arrow.names
            rows.require_columns(self.columns or (), names)
            if (twice := rows.first_duplicate(name for name in names if name in (self.columns or names))) is not None:
                raise InputError(f"the file has two columns named {brief(twice)}; pick others with columns=")
            bounds = _row_bounds(file)
            ruler = _Ruler(bounds[-1], span.size)
            for group, (row, stop) in enumerate(pairwise(bounds)):
                if max(row, ruler.row(span.start)) >= min(stop, ruler.row(span.end)):
                    continue
                for batch in self._batches(file, group, span):
                    first, last = max(row, ruler.row(span.start)), min(row + len(batch), ruler.row(span.end))
                    if first < last:
                        yield from _chunks(batch.slice(first - row, last - first), first, ruler, span)
                    if (row := row + len(batch)) >= ruler.row(span.end):
                        return
                if row != stop:
                    raise InputError(f"the file is damaged: row group {group} does not have the rows that it states")

    def _batches(self, file: pq.ParquetFile, group: int, span: Span) -> Iterator[pa.RecordBatch]:
        about = file.metadata.row_group(group)
        parts = map(about.column, range(about.num_columns))
        prefixes = tuple(f"{name}." for name in self.columns or ()) or ""
        size = sum(part.total_uncompressed_size for part in parts if f"{part.path_in_schema}.".startswith(prefixes))
        if (row_size := size // about.num_rows + 1) > self.max_record_size:
            raise InputError(
                f"the rows of row group {group} are larger than {format_size(self.max_record_size)}. "
                "If the file really has such rows, raise max_record_size="
            )
        count = min(_CHUNK_ROWS[span.form], _CHUNK_BYTES // row_size + 1)
        for batch in file.iter_batches(count, [group], self.columns, use_threads=False):
            yield batch.select(self.columns) if self.columns else batch

    def write(self, path: str, pairs: Pairs) -> None:
        with typed_batches(path, pairs, self.columns, self.types) as (schema, batches):
            if schema:  # a part with no types would stop other tools from reading the folder as one table
                self._write_table(path, schema, batches)

    def reconcile(self, parts: Sequence[str]) -> None:
        """Other tools read a folder by the schema of its first part, and would drop or refuse what differs."""
        found = [pq.read_schema(part) for part in parts]
        with one_table():
            schema = pa.schema(reduce(schemas.common_fields, found, []))
            for part, own in zip(parts, found):
                if own != schema:
                    with _opened(part) as file:
                        batches = (conformed(batch, schema) for batch in file.iter_batches(4096, use_threads=False))
                        self._write_table(f"{part}-again", schema, batches)
                    os.replace(f"{part}-again", part)

    def _write_table(self, path: str, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        options = {"compression": self.codec, "compression_level": self.level, "write_page_checksum": True}
        try:
            writer = pq.ParquetWriter(path, schema, **options)
        except pa.ArrowException as error:
            raise OutputError(f"the pairs cannot be written as Parquet: {error}") from None
        with writer:
            for group in grouped(batches, lambda batch: batch.nbytes, self.row_group_size):
                writer.write_table(pa.Table.from_batches(group))


class _Ruler:
    """Between the rows of a file and their positions."""

    def __init__(self, row_count: int, size: int) -> None:
        self._rows, self._size = row_count, size

    def position(self, row: int) -> int:
        return row * self._size // max(self._rows, 1)

    def row(self, position: int) -> int:
        """The first at or after `position`."""
        return -(-position * self._rows // self._size)


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pa.OSFile(path) as handle, pq.ParquetFile(handle, **_READING) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is cut short, damaged or not a Parquet file: {error}") from None


def _row_bounds(file: pq.ParquetFile) -> list[int]:
    about = file.metadata
    bounds = [0, *accumulate(about.row_group(group).num_rows for group in range(about.num_row_groups))]
    if bounds[-1] != about.num_rows or bounds != sorted(bounds):
        raise pa.ArrowInvalid("its row counts disagree")
    return bounds


def _cut_at_row_groups(splits: list[list[Segment]], workers: int) -> list[list[Segment]]:
    """Move each cut to the nearest edge of a row group, unless the file has too few to keep the workers busy."""

    @cache
    def edges(path: str, size: int) -> list[int]:
        with _opened(path) as file:
            bounds = _row_bounds(file)
        return [*map(_Ruler(bounds[-1], size).position, bounds[:-1]), size]

    def moved(segment: Segment, cut: int) -> int:
        if cut in (0, segment.size):
            return cut
        found = edges(segment.path, segment.size)
        if len(found) <= workers and len(splits) <= workers:
            return cut
        at = bisect_left(found, cut)
        return min(found[max(at - 1, 0) : at + 1], key=lambda edge: abs(edge - cut))

    aligned = (
        [replace(each, start=moved(each, each.start), end=moved(each, each.end)) for each in split] for split in splits
    )
    return list(filter(None, ([each for each in split if each.start < each.end or not each.size] for split in aligned)))


def _chunks(batch: pa.RecordBatch, first: int, ruler: _Ruler, span: Span) -> Iterator[Chunk]:
    """One chunk, unless Python cannot hold some value. Then the batch is halved until its row stands alone."""
    place, stop = partial(numbered, "row", first), first + len(batch)
    try:
        data = batch if span.form == "batch" else rows.to_dicts(batch.schema.names, map(rows.to_values, batch.columns))
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            span.reject(BadRecord(place(0), batch, f"a value has no form in Python: {error}"))
            return
    else:
        yield Chunk(data, ruler.position(stop - 1) + 1, place, lambda: list(map(ruler.position, range(first, stop))))
        return
    half = len(batch) // 2
    for piece, start in ((batch.slice(0, half), first), (batch.slice(half), first + half)):
        if count := max(0, min(len(piece), ruler.row(span.end) - start)):
            yield from _chunks(piece.slice(0, count), start, ruler, span)
