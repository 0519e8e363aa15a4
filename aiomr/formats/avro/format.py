"""The `avro` format, and the writing of its files."""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, starmap
from typing import Any

import pyarrow as pa

from aiomr import codecs
from aiomr.columns import arrays, objects
from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats.avro import arrow_types, exactness
from aiomr.formats.avro.reader import CODECS, AvroReader, fastavro
from aiomr.formats.base import Chunk, Pairs, PathArgument, Span
from aiomr.formats.containers import Container
from aiomr.formats.splits import Segment
from aiomr.formats.tables import rows, writing
from aiomr.formats.tables.layout import Layout, Rows, named_columns
from aiomr.formats.tables.partitioning import TableFormat, partition_columns
from aiomr.shipping import ValuePickler
from aiomr.sizes import parse_size
from aiomr.storage.access import StorageOptions
from aiomr.storage.files import File

_BLOCK_BYTES = 1 << 16
_BLOCK_RECORDS = 16384  # A record of nulls takes no bytes, and the reader refuses a block with more of them.


class avro(TableFormat):
    """Avro container files, as a job's source or output. It needs the extra: pip install 'aiomr[avro]'.

    A mapper gets each record as a dict, and a batch mapper gets a RecordBatch. Files split between tasks.

    Args:
        *paths: The files, folders or globs to read, or the one folder to write.
        columns: For a source, the fields to read; the default is all. For an output, a name for each field of the key
            and the value, with None to leave one out and "*" for the entries of a dict. The default is key and value.
            Of records that are rows already, it picks and orders the columns.
        partition_by: For an output, the columns whose values name `column=value` folders, as in Hive. They are left
            out of the files.
        types: The types of some columns: str, bytes, int, float, bool, date, datetime, Decimal or an Arrow type. For a
            source, it can name only the columns of `name=value` folders.
        schema: For an output, an Avro record schema, against which each pair is checked. Its field names then serve
            as `columns`. By default the schema is inferred from the pairs.
        codec: For an output, "deflate", "snappy", "bzip2", "xz", "zstd" or "none".
        level: For an output, the compression level of deflate or zstd.
        max_record_size: For a source, the largest block to read, both stored and unpacked, in bytes or as text.
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        totals = aiomr.Job(lambda row: [(row["zip"], row["price"])], aiomr.Sum())
        await aiomr.run(totals, aiomr.avro("sales/*.avro"), output=aiomr.avro("totals", columns=["zip", "total"]))
    """

    suffix = ".avro"
    _has_own_types = True

    def __init__(
        self,
        *paths: PathArgument,
        columns: Iterable[str | None] | None = None,
        types: rows.ColumnTypes | None = None,
        partition_by: str | Iterable[str] | None = None,
        schema: dict[str, Any] | None = None,
        codec: str | None = "deflate",
        level: int | None = None,
        max_record_size: int | str = "64MB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(*paths, storage_options=storage_options)
        self.columns, self.schema = rows.column_names(columns), schema
        self.types = rows.arrow_types(types)
        self._note_types(types)
        if self.types and schema is not None:
            raise UsageError("schema= gives every field's type, so types= cannot go with it")
        self.level, self.max_record_size = level, parse_size(max_record_size)
        name = str(codec).lower()
        self.codec = CODECS.get(name, name)
        if self.codec not in CODECS.values():
            raise UsageError(f"Avro has no codec {codec!r}. Choose one of: {', '.join(CODECS)}")
        if level is not None:
            if self.codec not in ("deflate", "zstandard"):
                raise UsageError("in an Avro file, only deflate and zstd have levels")
            codecs.get("deflate" if self.codec == "deflate" else "zstd", level)
        if schema is not None:
            _check_schema(schema)
        self.partition_by = partition_columns(partition_by, self.columns)

    def splittable(self, path: File) -> bool:
        return True

    def files(self) -> list[Segment]:
        if self.schema is not None:
            raise UsageError("schema= is for an Avro output. As a source, the file's own schema holds")
        return super().files()

    def read(self, span: Span) -> Iterator[Chunk]:
        folders = self.folder_columns(span, self.columns)
        with span.file.open() as file:
            reader = AvroReader(Container(file, span.size, self.max_record_size), span, folders.to_read)
            yield from folders.added_to(reader.chunks())

    @property
    def _layout(self) -> Layout:
        fields = [field["name"] for field in self.schema["fields"]] if self.schema else None
        return Layout(self.columns, self.takes_records, None if fields == ["key", "value"] else fields)

    def _required_columns(self) -> set[str]:
        return set() if self.schema else super()._required_columns()

    def write(self, path: File, pairs: Pairs) -> None:
        if self.schema is not None:
            blocks = map(self._records, starmap(self._layout.rows, pairs))
            self._write(path, self.schema, chain.from_iterable(blocks))
            return
        with writing.typed_batches(path, pairs, self._layout, self.types) as (schema, batches):
            if schema:
                self._write_table(path, schema, batches)

    def _encode(self, rows: Rows) -> pa.RecordBatch:
        if self.schema is None:
            return writing.to_batch(rows, self.types)
        # A schema's unions and maps allow values that no one Arrow type would hold.
        return pa.RecordBatch.from_arrays([arrays.from_bytes(list(map(ValuePickler(), self._records(rows))))], ["row"])

    def _write_encoded(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        if self.schema is None:
            self._write_table(path, schema, batches)
            return
        fields = [field for field in self.schema["fields"] if field["name"] not in self.partition_by]
        pickles = chain.from_iterable(batch["row"].to_pylist() for batch in batches)
        self._write(path, self.schema | {"fields": fields}, map(pickle.loads, pickles))

    def reconcile(self, parts: Sequence[File]) -> None:
        """Give all parts one schema. Other tools use the first part's, and would drop or refuse what differs."""
        if self.schema is not None:
            return
        found = {part: text for part, (text, has_rows) in writing.for_each(parts, _header).items() if has_rows}
        writing.drop_empty(parts, lambda part: part not in found)
        if len(texts := dict.fromkeys(found.values())) < 2:
            return
        with writing.one_table():
            schemas = {text: _arrow_schema(text) for text in texts}
            schema = writing.common_schema(list(schemas.values()), self._layout)
            unlike = [part for part, text in found.items() if schemas[text] != schema]
            schema = writing.with_room(schema, chain.from_iterable(map(_read_whole, unlike)))
            for part, text in found.items():
                if schemas[text] != schema:
                    with part.replacement() as new:
                        self._write_table(new, schema, _read_whole(part))

    def _write_table(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        nearest = arrow_types.nearest(pa.struct(schema))
        kind = arrow_types.with_avro_names(nearest)
        inferred = arrow_types.from_arrow(kind, chain(["Pair"], map("Record{}".format, count(1))))
        names, stored = [field.name for field in kind], arrow_types.as_stored(kind)
        fields = (
            each.to_struct_array().view(stored).flatten() for each in writing.conformed(batches, pa.schema(nearest))
        )
        self._write(
            path, inferred, chain.from_iterable(rows.to_dicts(names, map(rows.to_values, each)) for each in fields)
        )

    def _records(self, block: Rows) -> list[dict[str, Any]]:
        """Return the rows as records with the fields of the schema that the user gave."""
        assert self.schema
        names = [field["name"] for field in self.schema["fields"]]
        named = named_columns(block)
        if unknown := [name for name in named if name not in names]:
            raise OutputError(f"the schema has no field {brief(unknown[0])}")
        return rows.to_dicts(list(named), map(objects.to_list, named.values()))

    def _write(self, path: File, schema: Any, records: Iterator[dict[str, Any]]) -> None:
        convert = self.schema and exactness.for_writing(schema)
        with path.create() as file:
            writer = fastavro.write.Writer(
                file,
                schema,
                self.codec,
                _BLOCK_BYTES,
                validator=self.schema is not None,
                compression_level=self.level,
                options={"disable_tuple_notation": True},  # or fastavro would take a tuple for (union branch, value)
            )
            for number, record in enumerate(records, 1):
                try:
                    writer.write(convert(record) if convert else record)
                except (fastavro.validation.ValidationError, ValueError, TypeError, OverflowError) as error:
                    raise OutputError(f"{brief(record)} does not fit the Avro schema: {brief(str(error))}") from None
                if not number % _BLOCK_RECORDS:
                    writer.flush()
            writer.flush()


def _header(path: File) -> tuple[str, bool]:
    """Return the text of a file's schema, and whether anything follows its header."""
    with path.open() as file:
        return sys.intern(fastavro.block_reader(file).metadata["avro.schema"]), bool(file.read(1))


def _arrow_schema(text: str) -> pa.Schema:
    named: dict[str, Any] = {}
    return pa.schema(arrow_types.to_arrow(fastavro.parse_schema(json.loads(text), named), named))


def _read_whole(path: File) -> Iterator[pa.RecordBatch]:
    size = path.size()
    source = avro(max_record_size=sys.maxsize // 2)  # The job wrote this part, so no block is too large.
    return (chunk.data for chunk in source.read(Span(path, size, 0, size, "batch")))


def _check_schema(schema: Any) -> None:
    if not isinstance(schema, dict) or schema.get("type") != "record":
        raise UsageError(f"schema= takes an Avro record schema, as a dict, not {brief(schema)}")
    try:
        fastavro.parse_schema(schema)
    except Exception as error:
        raise UsageError(f"schema= is not a valid Avro schema: {error!r}") from None
