"""Avro container files, as a source and as an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

import pyarrow as pa

from aiomr import codecs
from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats import avro_types, rows
from aiomr.formats.avro_reader import CODECS, Reader, fastavro
from aiomr.formats.base import Chunk, Format, Pairs, PathArgument, Segment, Span
from aiomr.formats.containers import Container
from aiomr.formats.tables import named_columns, typed_batches
from aiomr.shuffle import columns
from aiomr.sizes import parse_size

_BLOCK_BYTES = 1 << 16


class avro(Format):
    """Records as dicts. As a source, `columns` picks the fields to read; as an output, it names them."""

    suffix = ".avro"

    def __init__(
        self,
        *paths: PathArgument,
        columns: Iterable[str | None] | None = None,
        schema: dict[str, Any] | None = None,
        codec: str | None = "deflate",
        level: int | None = None,
        max_record_size: int | str = "64MB",
    ) -> None:
        super().__init__(*paths)
        self.columns, self.schema = rows.column_names(columns), schema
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

    def splittable(self, path: str) -> bool:
        return True

    def files(self) -> list[Segment]:
        if self.schema is not None:
            raise UsageError("schema= is for an Avro output. As a source, the file's own schema holds")
        return super().files()

    def read(self, span: Span) -> Iterator[Chunk]:
        with open(span.path, "rb") as file:
            yield from Reader(Container(file, span.size, self.max_record_size), span, self.columns).chunks()

    def write(self, path: str, pairs: Pairs) -> None:
        if self.schema is not None:
            self._write(path, self.schema, chain.from_iterable(self._records(*block) for block in pairs))
            return
        with typed_batches(path, pairs, self.columns, {}) as (schema, batches):
            if schema:  # with no pairs there is nothing to take the types from
                kind = avro_types.with_avro_names(pa.struct(schema))
                inferred = avro_types.from_arrow(kind, chain(["Pair"], map("Record{}".format, count(1))))
                fields = (batch.to_struct_array().view(kind).flatten() for batch in batches)
                names = [field.name for field in kind]
                records = (rows.to_dicts(names, map(rows.to_values, each)) for each in fields)
                self._write(path, inferred, chain.from_iterable(records))

    def _records(self, keys: Any, values: Any) -> list[dict[str, Any]]:
        assert self.schema
        names = [field["name"] for field in self.schema["fields"]]
        named = named_columns(keys, values, self.columns or (None if names == ["key", "value"] else names))
        if unknown := [name for name in named if name not in names]:
            raise OutputError(f"the schema has no field {brief(unknown[0])}")
        return rows.to_dicts(list(named), map(columns.to_list, named.values()))

    def _write(self, path: str, schema: Any, records: Iterator[dict[str, Any]]) -> None:
        with open(path, "wb") as file:
            writer = fastavro.write.Writer(
                file,
                schema,
                self.codec,
                _BLOCK_BYTES,
                validator=self.schema is not None,
                compression_level=self.level,
                options={"disable_tuple_notation": True},
            )
            for record in records:
                try:
                    writer.write(record)
                except (fastavro.validation.ValidationError, ValueError, TypeError, OverflowError) as error:
                    raise OutputError(f"{brief(record)} does not fit the Avro schema: {brief(str(error))}") from None
            writer.flush()


def _check_schema(schema: Any) -> None:
    if not isinstance(schema, dict) or schema.get("type") != "record":
        raise UsageError(f"schema= takes an Avro record schema, as a dict, not {brief(schema)}")
    try:
        fastavro.parse_schema(schema)
    except Exception as error:
        raise UsageError(f"schema= is not a valid Avro schema: {error!r}") from None
