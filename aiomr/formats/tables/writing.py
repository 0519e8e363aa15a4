"""Turn pairs into the named columns of a table, for the formats that write one."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import IO, Any, TypeAlias

import pyarrow as pa

from aiomr.columns import batches, objects, schemas
from aiomr.columns.arrays import Column
from aiomr.columns.collect import to_column
from aiomr.errors import OutputError, brief
from aiomr.formats.base import Pairs
from aiomr.formats.lines.fields import may_hide_tuples, spread, spread_value
from aiomr.formats.tables.rows import first_duplicate
from aiomr.storage.files import File

Names: TypeAlias = Sequence[str | None] | None  # a `columns=` option
ENTRIES = "*"  # a field with this name is a dict, and its entries become columns
_MOST_CELLS = 1 << 19


def named_fields(keys: Column, values: Column, names: Names) -> list[tuple[str, Column]]:
    """Spread the tuples in keys and values, and give each field its name. A field named None is left out.

    With no `names`, the fields are `key` and `value`, and nothing is spread.
    """
    if names is None:
        return [("key", keys), ("value", values)]
    fields = [*spread(keys), *spread(values)]
    if len(fields) != len(names) or any(map(may_hide_tuples, fields)):
        pairs = list(zip(objects.to_list(keys), objects.to_list(values)))
        rows = list(map(spread_value, pairs))
        for pair, row in zip(pairs, rows):
            if len(row) != len(names):
                raise OutputError(
                    f"the pair {brief(pair)} has {len(row)} fields, but columns= names {len(names)}. "
                    "Name every field of the key and the value, with None for one to leave out"
                )
        fields = [to_column(field) for field in zip(*rows)]
    return [(name, field) for name, field in zip(names, fields) if name]


def named_columns(keys: Column, values: Column, names: Names) -> dict[str, Column]:
    """Like `named_fields`, but a dict named "*" gives a column for each entry, with None where it is missing."""
    named = []
    for name, field in named_fields(keys, values, names):
        if name != ENTRIES:
            named.append((name, field))
        elif objects.class_of(field) is dict:
            named += zip((each.name[1:] for each in field.type), objects.fields(field))
        else:
            rows = as_dicts(field)
            found = dict.fromkeys(key for row in rows for key in row)
            named += [(str(key), to_column([row.get(key) for row in rows])) for key in found]
    if (twice := first_duplicate(name for name, _ in named)) is not None:
        raise OutputError(f"the output would have two columns named {brief(twice)}; rename one")
    if not named:
        raise OutputError("the output would have no columns, because the dicts are empty")
    return dict(named)


def as_dicts(field: Column) -> list[dict[Any, Any]]:
    rows = list(map(schemas.stand_in, objects.to_list(field)))
    for row in rows:
        if not isinstance(row, dict):
            raise OutputError(f'the field named "*" in columns= must be a dict or a dataclass, not {brief(row)}')
    return rows


def declared_names(names: Names, types: Mapping[str, pa.DataType]) -> list[str]:
    """Return the columns that an output is known to have before it has any pairs."""
    entries = [name for name in types if name not in (names or ())]
    listed = (entries if name == ENTRIES else [name] for name in names or ("key", "value") if name)
    return list(dict.fromkeys(name for each in listed for name in each))


def merged_names(found: Iterable[Sequence[str]], names: Names) -> list[str]:
    """Return all the columns of several tables. Entries stand where `names` has "*", in the order first seen."""
    fixed = [name for name in names or ("key", "value") if name and name != ENTRIES]
    places: dict[str, tuple[int, bool]] = {}
    for table in found:
        passed = 0
        for name in table:
            passed += (is_fixed := name in fixed)
            places.setdefault(name, (passed, not is_fixed))
    return sorted(places, key=places.__getitem__)


def common_schema(found: Sequence[pa.Schema], names: Names) -> pa.Schema:
    """Return a schema that holds the rows of each of those found."""
    if all(schema == found[0] for schema in found):
        return found[0]
    fields = {field.name: field for field in reduce(schemas.common_fields, found, list[pa.Field]())}
    return pa.schema([fields[name] for name in merged_names((schema.names for schema in found), names)])


def with_room(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Schema:
    """Return the common schema of some batches, with its decimals wide enough for all their values."""
    return pa.schema(schemas.with_room(pa.struct(list(schema)), (batch.to_struct_array() for batch in batches)))


def drop_empty(parts: Sequence[File], is_empty: Callable[[File], bool]) -> list[File]:
    """Delete the parts that have no rows, and return the rest. If all are empty, one stays to name the columns.

    Other tools take a table's types from its first file, and an empty one would give them the wrong ones.
    """
    kept = [part for part in parts if not is_empty(part)] or list(parts[:1])
    for part in set(parts).difference(kept):
        part.remove()
    return kept


@contextmanager
def typed_batches(
    path: File, pairs: Pairs, names: Names, types: Mapping[str, pa.DataType]
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Provide one schema for all the pairs, and the pairs as batches of it. With no pairs it has the declared columns.

    A file states its schema before its data, yet the last pair may be the first to show a column's type. So
    the batches wait in a temporary file beside `path`.
    """
    schema = None
    with one_table(), path.temporary() as spool:
        for keys, values in pairs:
            batch = _to_batch(named_columns(keys, values, names), types)
            schema = batch.schema if schema is None else common_schema([schema, batch.schema], names)
            with pa.ipc.new_stream(spool, batch.schema) as writer:
                writer.write_batch(batch)
        if schema is None:
            schema = pa.schema([(name, types.get(name, pa.null())) for name in declared_names(names, types)])
        elif ENTRIES not in (names or ()):  # an entry that these pairs lack may yet be in another part
            require_typed(schema, types)
        schema = with_room(schema, _replay(spool))
        yield schema, conformed(_replay(spool), schema)


def require_typed(schema: pa.Schema, types: Mapping[str, pa.DataType]) -> None:
    """Refuse a `types=` option that names a column which the output does not have."""
    if unknown := [name for name in types if name not in schema.names]:
        raise OutputError(f"types= has {brief(unknown[0])}, but the columns are {brief(schema.names)}")


@contextmanager
def one_table() -> Iterator[None]:
    """Report a clash of column types within the block as an OutputError."""
    try:
        yield
    except schemas.Mismatch as error:
        raise OutputError(f"the pairs do not fit one table: {error}. Give each column one type") from None


def conformed(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the same rows with `schema`. A null takes room too, so a batch is cut up if it gains many columns."""
    kind = pa.struct(list(schema))
    step = _MOST_CELLS // _width(kind) + 1
    for batch in batches:
        if batch.schema == schema:
            yield batch
            continue
        for start in range(0, len(batch), step):
            yield pa.RecordBatch.from_struct_array(schemas.conform(batch.slice(start, step).to_struct_array(), kind))


def _width(kind: pa.DataType) -> int:
    return 1 + sum(_width(kind.field(index).type) for index in range(kind.num_fields))


def _to_batch(named: dict[str, Column], types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    arrays = {name: batches.to_arrow(column) for name, column in named.items()}
    for name in types.keys() & arrays.keys():
        arrays[name] = schemas.conform(arrays[name], types[name])
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))


def _replay(spool: IO[bytes]) -> Iterator[pa.RecordBatch]:
    size = spool.seek(0, io.SEEK_END)
    spool.seek(0)
    while spool.tell() < size:
        yield from pa.ipc.open_stream(spool)
