"""Give the rows of a table one Arrow schema, within a part and across the parts of an output."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import IO, TypeVar

import pyarrow as pa

from aiomr.columns import batches, schemas
from aiomr.errors import OutputError, brief
from aiomr.formats.base import Pairs
from aiomr.formats.tables.layout import Layout, Rows, named_columns
from aiomr.storage.files import File
from aiomr.storage.objects import concurrently
from aiomr.storage.urls import is_remote

T = TypeVar("T")

_MOST_CELLS = 1 << 19


def common_schema(found: Sequence[pa.Schema], layout: Layout) -> pa.Schema:
    """Return a schema that holds the rows of each of those found."""
    if all(schema == found[0] for schema in found):
        return found[0]
    fields = {field.name: field for field in reduce(schemas.common_fields, found, list[pa.Field]())}
    return pa.schema([fields[name] for name in layout.merged(schema.names for schema in found)])


def with_room(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Schema:
    """Return the common schema of some batches, with its decimals wide enough for all their values."""
    kind = schemas.with_room(pa.struct(list(schema)), (batch.to_struct_array() for batch in batches))
    return pa.schema(kind, schema.metadata)


def drop_empty(parts: Sequence[File], is_empty: Callable[[File], bool]) -> list[File]:
    """Delete the parts that have no rows, and return the rest. If all are empty, one stays to name the columns.

    Other tools take a table's types from its first file, and an empty one would give them the wrong ones.
    """
    kept = [part for part in parts if not is_empty(part)] or list(parts[:1])
    for_each(list(set(parts).difference(kept)), lambda part: part.remove())
    return kept


def for_each(parts: Sequence[File], function: Callable[[File], T]) -> dict[File, T]:
    """Call a function that looks at a part briefly. In a store, where that is mostly waiting, many run at once."""
    is_in_store = bool(parts) and is_remote(parts[0])
    return dict(zip(parts, concurrently(function, parts) if is_in_store else map(function, parts)))


@contextmanager
def typed_batches(
    path: File, pairs: Pairs, layout: Layout, types: Mapping[str, pa.DataType]
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Provide one schema for all the pairs, and the pairs as batches of it. With no pairs it has the declared columns.

    A file states its schema before its data, yet the last pair may be the first to show a column's type. So
    the batches wait in a temporary file beside `path`.
    """
    schema = None
    with one_table(), path.temporary() as spool:
        for keys, values in pairs:
            batch = to_batch(layout.rows(keys, values), types)
            schema = batch.schema if schema is None else common_schema([schema, batch.schema], layout)
            with pa.ipc.new_stream(spool, batch.schema) as writer:
                writer.write_batch(batch)
        if schema is None:
            schema = pa.schema([(name, types.get(name, pa.null())) for name in layout.declared(types)])
        elif not layout.is_open:  # an entry that these pairs lack may yet be in another part
            require_typed(schema, types)
        schema = with_room(schema, _replay(spool))
        yield schema, conformed(_replay(spool), schema)


def require_typed(schema: pa.Schema, types: Iterable[str]) -> None:
    """Refuse a `types=` option that names a column which the output does not have."""
    if unknown := [name for name in types if name not in schema.names]:
        raise OutputError(f"types= has {brief(unknown[0])}, but the columns are {brief(schema.names)}")


@contextmanager
def one_table() -> Iterator[None]:
    """Report a clash of column types within the block as an OutputError."""
    try:
        yield
    except schemas.Mismatch as error:
        raise OutputError(f"the rows do not fit one table: {error}. Give each column one type") from None


def conformed(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the same rows with `schema`. A null takes room too, so a batch is cut up if it gains many columns."""
    kind = pa.struct(list(schema))
    step = _MOST_CELLS // width(kind) + 1
    for batch in batches:
        if batch.schema == schema:
            yield batch
            continue
        for start in range(0, len(batch), step):
            yield pa.RecordBatch.from_struct_array(schemas.conform(batch.slice(start, step).to_struct_array(), kind))


def width(kind: pa.DataType) -> int:
    """Count the arrays that a column of this type is made of."""
    return 1 + sum(width(kind.field(index).type) for index in range(kind.num_fields))


def to_batch(rows: Rows, types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """Convert rows to ordinary Arrow data. A RecordBatch changes only where `types` says so."""
    if not isinstance(rows, pa.RecordBatch):
        named = named_columns(rows)
        rows = pa.RecordBatch.from_arrays(list(map(batches.to_arrow, named.values())), list(named))
    if not types:
        return rows
    fields = [field.with_type(types.get(field.name, field.type)) for field in rows.schema]
    arrays = [schemas.conform(array, field.type) for array, field in zip(rows.columns, fields)]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, rows.schema.metadata))


def _replay(spool: IO[bytes]) -> Iterator[pa.RecordBatch]:
    size = spool.seek(0, io.SEEK_END)
    spool.seek(0)
    while spool.tell() < size:
        yield from pa.ipc.open_stream(spool)
