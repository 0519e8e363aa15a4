"""Make an Arrow table or a pandas frame of a job's output. Its columns are those that an output file would have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from aiomr.columns import batches, objects, schemas
from aiomr.columns.arrays import BOOL, NONE, Column
from aiomr.errors import OutputError, UsageError
from aiomr.formats.base import Pairs
from aiomr.formats.tables import writing
from aiomr.formats.tables.layout import Layout, named_columns
from aiomr.formats.tables.rows import column_names

_Columns = dict[str, list[Column]]  # the parts of each column


def to_arrow(blocks: Pairs, columns: Iterable[str | None] | None, *, are_records: bool) -> pa.Table:
    found = _gather(blocks, Layout(column_names(columns), are_records))
    if isinstance(found, pa.Table):
        return found
    arrays = {}
    for name, parts in found.items():
        try:
            arrays[name] = batches.to_chunked(parts)
        except UsageError as error:
            raise UsageError(f"in the column {name!r}, {error}") from None
    return pa.table(arrays)


def to_pandas(pandas: Any, blocks: Pairs, columns: Iterable[str | None] | None, *, are_records: bool) -> Any:
    found = _gather(blocks, Layout(column_names(columns), are_records))
    if isinstance(found, pa.Table):
        return pandas.DataFrame({name: _from_arrow(pandas, found[name]) for name in found.column_names})
    return pandas.DataFrame({name: _series(pandas, parts, allows_nulls=are_records) for name, parts in found.items()})


def _gather(given: Pairs, layout: Layout) -> pa.Table | _Columns:
    """Lay the blocks out as columns. If they are all RecordBatches, they make a table with their own schema."""
    blocks = list(given)
    blocks = [block for block in blocks if len(block[1])] or blocks[:1]
    if not blocks:
        return {name: [pa.nulls(0)] for name in layout.declared({})}
    if layout.takes_records and not layout.names and not any(_has_rows(values) for _, values in blocks):
        return {"value": [values for _, values in blocks]}
    try:
        rows = [layout.rows(keys, values) for keys, values in blocks]
        exact = [each for each in rows if isinstance(each, pa.RecordBatch)]
        if len(exact) == len(rows):
            with writing.one_table():
                schema = writing.common_schema([batch.schema for batch in exact], layout)
                return pa.Table.from_batches(writing.conformed(exact, schema), schema)
        named = list(map(named_columns, rows))
    except OutputError as error:
        raise UsageError(str(error)) from None
    return {
        name: [each[name] if name in each else pa.nulls(len(values)) for each, (_, values) in zip(named, blocks)]
        for name in layout.merged(map(list, named))
    }


def _has_rows(values: Column | pa.RecordBatch) -> bool:
    """Whether any of these records has fields, as a dict, a tuple or a dataclass does."""
    if isinstance(values, pa.RecordBatch | pa.StructArray):
        return True
    records = () if batches.is_plain(values.type) else objects.iterate(values)
    return any(isinstance(each, tuple) or isinstance(schemas.stand_in(each), Mapping) for each in records)


def _series(pandas: Any, parts: list[Column], *, allows_nulls: bool) -> Any:
    """Convert a column of one plain type by Arrow, and any other as objects, so that tuples stay tuples."""
    pieces = [piece for part in parts for piece in (objects.variants(part)[1] if allows_nulls else [part])]
    kinds = {piece.type for piece in pieces} - ({NONE} if allows_nulls else set())
    if len(kinds) == 1 and batches.is_plain(*kinds) and all(map(batches.is_utf8, pieces)):
        return _from_arrow(pandas, batches.to_chunked(parts))
    return pandas.Series([item for part in parts for item in objects.to_list(part)], dtype=object)


def _from_arrow(pandas: Any, column: pa.ChunkedArray) -> Any:
    """Ints and booleans with nulls get pandas' nullable types. By default, large ints would be rounded to floats."""
    if column.null_count and (pa.types.is_integer(column.type) or column.type == BOOL):
        name = "boolean" if column.type == BOOL else str(column.type).title().replace("Ui", "UI")
        return column.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))
    return column.to_pandas(integer_object_nulls=True)
