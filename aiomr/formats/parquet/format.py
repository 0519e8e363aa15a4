"""Parquet files. A row's position is its share of the way through the file, so progress is even in a row group."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import accumulate, chain, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiomr.columns import foreign
from aiomr.errors import InputError, OutputError, UsageError, brief
from aiomr.formats.base import BadRecord, Chunk, Format, Pairs, PathArgument, Planning, Segment, Span, numbered
from aiomr.formats.containers import grouped
from aiomr.formats.parquet import batches
from aiomr.formats.parquet.batches import Reopen
from aiomr.formats.tables import rows, writing
from aiomr.sizes import parse_size

_CODECS = ("none", "snappy", "gzip", "zstd", "lz4", "brotli")
_CHUNK_ROWS = {"records": 4096, "lines": 4096, "batch": 65536}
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
        with _opened(span.path) as file, _reopener(span.path, file) as reopen:
            names = file.schema_arrow.names
            rows.require_columns(self.columns or (), names)
            if (twice := rows.first_duplicate(name for name in names if name in (self.columns or names))) is not None:
                raise InputError(f"the file has two columns named {brief(twice)}; pick others with columns=")
            selected = batches.Columns(file, reopen, self.columns)
            typed = self._typer(file.schema_arrow, span)
            bounds = _row_bounds(file)
            ruler = _Ruler(bounds[-1], span.size)
            for group, (row, stop) in enumerate(pairwise(bounds)):
                if max(row, ruler.row(span.start)) >= min(stop, ruler.row(span.end)):
                    continue
                for batch in map(typed, selected.batches(group, _CHUNK_ROWS[span.form], self.max_record_size)):
                    first, last = max(row, ruler.row(span.start)), min(row + len(batch), ruler.row(span.end))
                    if first < last:
                        yield from _chunks(batch.slice(first - row, last - first), first, ruler, span)
                    if (row := row + len(batch)) >= ruler.row(span.end):
                        return
                if row != stop:
                    raise InputError(f"the file is damaged: row group {group} does not have the rows that it states")

    def _typer(self, schema: pa.Schema, span: Span) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
        """Return a function that puts a batch's columns in order, and gives them their extension types."""
        has_extensions = any(foreign.unloaded_extensions(schema))

        def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
            batch = batch.select(self.columns) if self.columns else batch
            if has_extensions:
                try:
                    batch = foreign.with_extensions(batch)
                    if span.form != "batch":
                        foreign.require_known_types(batch.schema)
                except foreign.NoPythonForm as error:
                    raise InputError(str(error)) from None
            return batch

        return typed

    def write(self, path: str, pairs: Pairs) -> None:
        with writing.typed_batches(path, pairs, self.columns, self.types) as (schema, batches):
            if schema:  # DuckDB cannot read a file with no columns
                self._write_table(path, schema, batches)

    def write_draft(self, path: str, pairs: Pairs) -> None:
        """Parquet has no struct without fields. Other parts may show its fields, so such a part waits as Arrow."""
        with writing.typed_batches(path, pairs, self.columns, self.types) as (schema, batches):
            if any(map(_has_empty_struct, schema.types)):
                with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
            elif schema:
                self._write_table(path, schema, batches)

    def reconcile(self, parts: Sequence[str]) -> None:
        """Other tools read a folder by the schema of its first part, and would drop or refuse what differs."""
        found: dict[str, pa.Schema] = {}
        schemas: dict[bytes, pa.Schema] = {}  # one copy of each, since there may be thousands of parts
        for part in parts:
            own, has_rows = _describe(part)
            if has_rows:
                found[part] = schemas.setdefault(own.serialize().to_pybytes(), own)
        writing.drop_empty(parts, lambda part: part not in found)
        if not found:
            return
        with writing.one_table():
            schema = writing.common_schema(list(schemas.values()), self.columns)
            unlike = [part for part, own in found.items() if own != schema]
            schema = writing.with_room(schema, chain.from_iterable(map(_read_whole, unlike)))
            writing.require_typed(schema, self.types)
            for part, own in found.items():
                if own != schema or _is_arrow(part):
                    self._write_table(f"{part}-again", schema, writing.conformed(_read_whole(part), schema))
                    os.replace(f"{part}-again", part)

    def _write_table(self, path: str, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        options = {"compression": self.codec, "compression_level": self.level, "write_page_checksum": True}
        try:
            with pa.OSFile(path, "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
                for group in grouped(batches, lambda batch: batch.nbytes, self.row_group_size):
                    writer.write_table(pa.Table.from_batches(group))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            described = ", ".join(f"{field.name}: {field.type}" for field in schema)
            raise OutputError(
                f"the columns {brief(described)} cannot be written as Parquet ({error}). Convert them in the reducer"
            ) from None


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


@contextmanager
def _reopener(path: str, file: pq.ParquetFile) -> Iterator[Reopen]:
    """Give a function that opens the file with other options. Its footer is not read again."""
    with pa.OSFile(path) as handle:
        yield lru_cache(8)(lambda **options: pq.ParquetFile(handle, metadata=file.metadata, **_READING | options))


def _has_empty_struct(kind: pa.DataType) -> bool:
    return kind == pa.struct([]) or any(_has_empty_struct(kind.field(at).type) for at in range(kind.num_fields))


def _is_arrow(part: str) -> bool:
    with open(part, "rb") as file:
        return file.read(6) == b"ARROW1"


def _describe(part: str) -> tuple[pa.Schema, bool]:
    """Return the schema of a draft, and whether it needs keeping."""
    if _is_arrow(part):
        with pa.OSFile(part) as handle:
            return pa.ipc.open_file(handle).schema, True
    with _opened(part) as file:
        return file.schema_arrow, bool(file.metadata.num_rows)


def _read_whole(path: str) -> Iterator[pa.RecordBatch]:
    if _is_arrow(path):
        with pa.OSFile(path) as handle:
            reader = pa.ipc.open_file(handle)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    with _opened(path) as file, _reopener(path, file) as reopen:
        every = batches.Columns(file, reopen, None)
        for group in range(file.num_row_groups):
            yield from every.batches(group, _CHUNK_ROWS["batch"])


def _row_bounds(file: pq.ParquetFile) -> list[int]:
    """Return where each row group starts. Some writers put a wrong total in the footer, so that is not used."""
    about = file.metadata
    bounds = [0, *accumulate(about.row_group(group).num_rows for group in range(about.num_row_groups))]
    if bounds != sorted(bounds):
        raise pa.ArrowInvalid("a row group has a negative number of rows")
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
