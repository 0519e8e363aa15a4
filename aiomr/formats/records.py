"""Tell pairs from other records in a block of output. A record that is a plain 2-tuple counts as a pair."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from aiomr.columns import batches, foreign, objects
from aiomr.columns.arrays import Column
from aiomr.errors import OutputError


def is_pair(record: Any) -> bool:
    return type(record) is tuple and len(record) == 2


def as_column(keys: Column | None, values: Column | pa.RecordBatch) -> Column:
    """Return a block as one column of records, in which a pair is a tuple and a table's row is a dict."""
    if keys is not None:
        return objects.tuples([keys, values])
    if not isinstance(values, pa.RecordBatch):
        return values
    return objects.dicts(list(map(from_arrow, values.columns)), values.schema.names)


def from_arrow(array: pa.Array) -> Column:
    try:
        return batches.from_arrow(array)
    except (foreign.NoPythonForm, OverflowError) as error:
        raise OutputError(f"a column of {array.type} cannot be written ({error}). Cast it, or write Parquet") from None


def iterate(keys: Column | None, values: Column | pa.RecordBatch) -> Iterator[Any]:
    """Iterate over the records or pairs of a block, as Python objects."""
    if keys is None:
        return objects.iterate(as_column(keys, values))
    return zip(objects.iterate(keys), objects.iterate(values))
