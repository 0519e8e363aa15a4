"""The `parquet` format.

A row has no byte offset of its own, so positions are spread evenly: row `i` of `n` has the position `i * size // n`.
A task can therefore report progress, and be split, inside a row group.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import accumulate, chain, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from aiomr.columns import foreign
from aiomr.errors import InputError, OutputError, UsageError, brief
from aiomr.formats.base import BadRecord, Chunk, Pairs, PathArgument, Span, numbered
from aiomr.formats.containers import grouped
from aiomr.formats.parquet import batches
from aiomr.formats.parquet.batches import Reopen
from aiomr.formats.splits import Planning, Segment
from aiomr.formats.tables import rows, writing
from aiomr.formats.tables.folders import FolderColumns
from aiomr.formats.tables.layout import Layout, Rows
from aiomr.formats.tables.partitioning import TableFormat, partition_columns
from aiomr.halving import in_halves
from aiomr.sizes import parse_size
from aiomr.storage.access import StorageOptions
from aiomr.storage.fetching import SMALL
from aiomr.storage.files import File
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import in_parallel

_CODECS = ("none", "snappy", "gzip", "zstd", "lz4", "brotli")
_FOOTER_BYTES = 1 << 16  # what Arrow reads first
_CHUNK_ROWS = {"records": 4096, "lines": 4096, "batch": 65536}
_READING = {
    "buffer_size": 1 << 20,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # as nanoseconds, Spark's 9999-12-31 would wrap round to 1816
}


class parquet(TableFormat):
    """Parquet files, as a job's source or output.

    A mapper gets each row as a dict, and a batch mapper gets a RecordBatch. Files split between tasks.

    Args:
        *paths: The files, folders or globs to read, or the one folder to write.
        columns: For a source, the columns to read; the default is all. For an output, a name for each field of the key
            and the value, with None to leave one out and "*" for the entries of a dict. The default is key and value.
            Of records that are rows already, it picks and orders the columns.
        partition_by: For an output, the columns whose values name `column=value` folders, as in Hive. They are left
            out of the files.
        types: For an output, the types of some columns: str, bytes, int, float, bool, date, datetime, Decimal or an
            Arrow type. The other columns' types are inferred from the pairs. For a source, the types of the columns
            of `name=value` folders.
        codec: For an output, "snappy", "gzip", "zstd", "lz4", "brotli" or "none".
        level: For an output, the compression level. Snappy has none.
        row_group_size: For an output, the size of a row group in memory, in bytes or as text.
        max_record_size: For a source, the limit on the mean size of the rows in a row group, in bytes or as text.
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        totals = aiomr.Job(lambda row: [(row["zip"], row["price"])], aiomr.Sum())
        sales = aiomr.parquet("sales", columns=["zip", "price"])
        await aiomr.run(totals, sales, output=aiomr.parquet("totals", columns=["zip", "total"]))
    """

    suffix = ".parquet"
    _has_own_types = True

    def __init__(
        self,
        *paths: PathArgument,
        columns: Iterable[str | None] | None = None,
        partition_by: str | Iterable[str] | None = None,
        types: Mapping[str, type | pa.DataType] | pa.Schema | None = None,
        codec: str | None = "snappy",
        level: int | None = None,
        row_group_size: int | str = "32MiB",
        max_record_size: int | str = "64MB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(*paths, storage_options=storage_options)
        self.columns, self.types = rows.column_names(columns), rows.arrow_types(types)
        self._note_types(types)
        self.codec, self.level = str(codec).lower(), level
        self.row_group_size, self.max_record_size = parse_size(row_group_size), parse_size(max_record_size)
        if self.codec not in _CODECS:
            raise UsageError(f"Parquet has no codec {codec!r}. Choose one of: {', '.join(_CODECS)}")
        if level is not None and self.codec in ("none", "snappy"):
            raise UsageError(f"the codec {self.codec} has no levels")
        self.partition_by = partition_columns(partition_by, self.columns)

    def splittable(self, path: File) -> bool:
        return True

    def first_read(self, size: int, start: int, end: int) -> range:
        is_all_wanted = self.columns is None and size <= SMALL and end - start == size
        return range(0 if is_all_wanted else max(size - _FOOTER_BYTES, 0), size)

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        async for splits in super().splits(files, planning):
            yield await planning.in_thread(partial(_cut_at_row_groups, splits, planning.workers))

    def read(self, span: Span) -> Iterator[Chunk]:
        folders = self.folder_columns(span, self.columns)
        return folders.added_to(self._read(span, folders))

    def _read(self, span: Span, folders: FolderColumns) -> Iterator[Chunk]:
        with _opened(span.file) as file, _reopener(span.file, file) as reopen:
            names = file.schema_arrow.names
            columns = folders.to_read(names)
            if (twice := rows.first_duplicate(name for name in names if name in (columns or names))) is not None:
                raise InputError(f"the file has two columns named {brief(twice)}; pick others with columns=")
            selected = batches.Columns(file, reopen, columns)
            typed = self._batch_typer(file.schema_arrow, columns, span)
            bounds = _row_bounds(file)
            positions = _RowPositions(bounds[-1], span.size)
            for group, (row, stop) in enumerate(pairwise(bounds)):
                if max(row, positions.row(span.start)) >= min(stop, positions.row(span.end)):
                    continue
                for batch in map(typed, selected.batches(group, _CHUNK_ROWS[span.form], self.max_record_size)):
                    first, last = max(row, positions.row(span.start)), min(row + len(batch), positions.row(span.end))
                    if first < last:
                        yield from _chunks(batch.slice(first - row, last - first), first, positions, span)
                    if (row := row + len(batch)) >= positions.row(span.end):
                        return
                if row != stop:
                    raise InputError(f"the file is damaged: row group {group} does not have the rows that it states")

    def _batch_typer(
        self, schema: pa.Schema, columns: list[str] | None, span: Span
    ) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
        """Return a function that puts a batch's columns in order, and gives them their extension types."""
        has_extensions = any(foreign.unloaded_extensions(schema))

        def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
            batch = batch.select(columns) if columns else batch
            if has_extensions:
                try:
                    batch = foreign.with_extensions(batch)
                    if span.form != "batch":
                        foreign.require_known_types(batch.schema)
                except foreign.NoPythonForm as error:
                    raise InputError(str(error)) from None
            return batch

        return typed

    @property
    def _layout(self) -> Layout:
        return Layout(self.columns, self.takes_records)

    def write(self, path: File, pairs: Pairs) -> None:
        with writing.typed_batches(path, pairs, self._layout, self.types) as (schema, batches):
            if schema:  # DuckDB cannot read a file with no columns
                self._write_table(path, schema, batches)

    def write_draft(self, path: File, pairs: Pairs) -> None:
        with writing.typed_batches(path, pairs, self._layout, self.types) as (schema, batches):
            self._write_encoded(path, schema, batches)

    def _encode(self, rows: Rows) -> pa.RecordBatch:
        return writing.to_batch(rows, self.types)

    def _write_encoded(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        """Write a part as Parquet or, if a column holds only empty dicts, as an Arrow file.

        Parquet cannot store a struct with no fields. Other parts may supply the fields, and `reconcile` then rewrites
        the Arrow file as Parquet.
        """
        if any(map(_has_empty_struct, schema.types)):
            with path.create_for_arrow() as file, pa.ipc.new_file(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        elif schema:
            self._write_table(path, schema, batches)

    def reconcile(self, parts: Sequence[File]) -> None:
        """Give all parts one schema. Other tools use the first part's, and would drop or refuse what differs."""
        schemas: dict[bytes, pa.Schema] = {}  # one copy of each, since there may be thousands of parts

        def schema_of(part: File) -> pa.Schema | None:
            own, has_rows = _describe(part)
            return schemas.setdefault(own.serialize().to_pybytes(), own) if has_rows else None

        found = {part: own for part, own in writing.for_each(parts, schema_of).items() if own is not None}
        writing.drop_empty(parts, lambda part: part not in found)
        if not found:
            return
        with writing.one_table():
            in_order = {id(own): own for own in found.values()}  # of the parts, whichever was read first
            schema = writing.common_schema(list(in_order.values()), self._layout)
            unlike = [part for part, own in found.items() if own != schema]
            schema = writing.with_room(schema, chain.from_iterable(map(_read_whole, unlike)))
            writing.require_typed(schema, [name for name in self.types if name not in self.partition_by])
            for part, own in found.items():
                if own != schema or _is_arrow(part):
                    with part.replacement() as new:
                        self._write_table(new, schema, writing.conformed(_read_whole(part), schema))

    def _write_table(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        options = {"compression": self.codec, "compression_level": self.level, "write_page_checksum": True}
        try:
            with path.create_for_arrow() as file, pq.ParquetWriter(file, schema, **options) as writer:
                for group in grouped(batches, lambda batch: batch.nbytes, self.row_group_size):
                    writer.write_table(pa.Table.from_batches(group))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            described = ", ".join(f"{field.name}: {field.type}" for field in schema)
            raise OutputError(
                f"the columns {brief(described)} cannot be written as Parquet ({error}). Convert them in the reducer"
            ) from None


class _RowPositions:
    """Converts a file's row numbers to positions, and back."""

    def __init__(self, row_count: int, size: int) -> None:
        self._rows, self._size = row_count, size

    def position(self, row: int) -> int:
        return row * self._size // max(self._rows, 1)

    def row(self, position: int) -> int:
        """Return the first row at or after `position`."""
        return -(-position * self._rows // self._size)


@contextmanager
def _opened(path: File) -> Iterator[pq.ParquetFile]:
    try:
        with path.open_for_arrow() as handle, pq.ParquetFile(handle, **_READING) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is cut short, damaged or not a Parquet file: {error}") from None


@contextmanager
def _reopener(path: File, file: pq.ParquetFile) -> Iterator[Reopen]:
    """Provide a function that opens the file with other options. Its footer is not read again."""
    with path.open_for_arrow() as handle:
        yield lru_cache(8)(lambda **options: pq.ParquetFile(handle, metadata=file.metadata, **_READING | options))


def _has_empty_struct(kind: pa.DataType) -> bool:
    return kind == pa.struct([]) or any(_has_empty_struct(kind.field(at).type) for at in range(kind.num_fields))


def _is_arrow(part: File) -> bool:
    with part.open() as file:
        return file.read(6) == b"ARROW1"


def _describe(part: File) -> tuple[pa.Schema, bool]:
    """Return the schema of a part from `write_draft`, and whether the part has any rows."""
    if _is_arrow(part):
        with part.open_for_arrow() as handle:
            return pa.ipc.open_file(handle).schema, True
    with _opened(part) as file:
        return file.schema_arrow, bool(file.metadata.num_rows)


def _read_whole(path: File) -> Iterator[pa.RecordBatch]:
    if _is_arrow(path):
        with path.open_for_arrow() as handle:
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
        with _opened(File(path)) as file:
            bounds = _row_bounds(file)
        return [*map(_RowPositions(bounds[-1], size).position, bounds[:-1]), size]

    cut_files = {each.path: each.size for split in splits for each in split if each.start}
    in_parallel(lambda path: edges(path, cut_files[path]), [path for path in cut_files if isinstance(path, RemoteFile)])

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


def _chunks(batch: pa.RecordBatch, first: int, positions: _RowPositions, span: Span) -> Iterator[Chunk]:
    """Yield a batch, whose first row is number `first`, as chunks. Reject each row that Python cannot hold."""

    def convert(numbers: range) -> Chunk | None:
        # The task may have given up the end of its span since the last chunk.
        if not (numbers := range(numbers.start, min(numbers.stop, positions.row(span.end)))):
            return None
        data = batch.slice(numbers.start - first, len(numbers))
        if span.form != "batch":
            data = rows.to_dicts(data.schema.names, map(rows.to_values, data.columns))
        place = partial(numbered, "row", numbers.start)
        return Chunk(data, positions.position(numbers[-1]) + 1, place, lambda: list(map(positions.position, numbers)))

    def reject(row: int, error: Exception) -> None:
        problem = f"a value has no form in Python: {error}"
        span.reject(BadRecord(f"row {row + 1}", batch.slice(row - first, 1), problem))

    return filter(None, in_halves(range(first, first + len(batch)), convert, reject, (ValueError, OverflowError)))
