"""What the sources of tables share: column names and types, and rows as dicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias, get_origin

import pyarrow as pa

from aiomr.columns import foreign, objects
from aiomr.columns.arrays import BOOL, BYTES, DATE, DATETIME, FLOAT, INT, TEXT
from aiomr.errors import InputError, UsageError, brief

# A `types=` option: a Python or Arrow type for each of some columns, or an Arrow schema.
ColumnTypes: TypeAlias = Mapping[str, type | pa.DataType] | pa.Schema

_ARROW_TYPES = {
    str: TEXT,
    bytes: BYTES,
    int: INT,
    float: FLOAT,
    bool: BOOL,
    date: DATE,
    datetime: DATETIME,
    Decimal: pa.decimal128(38, 18),
}


def arrow_types(types: ColumnTypes | None) -> dict[str, pa.DataType]:
    """Check a `types=` option, and return it with each Python type replaced by an Arrow type."""
    if isinstance(types, pa.Schema):
        return dict(zip(types.names, types.types))
    if types is not None and not isinstance(types, Mapping):
        raise UsageError(f'types= takes a dict, such as {{"price": float}}, not {brief(types)}')
    for name, kind in (types or {}).items():
        if not is_column_type(kind):
            known = ", ".join(kind.__name__ for kind in _ARROW_TYPES)
            raise UsageError(f"the type of {name!r} must be one of {known} or an Arrow type, not {brief(kind)}")
    return {name: _ARROW_TYPES.get(kind, kind) for name, kind in (types or {}).items()}


def converters(types: object) -> dict[str, Callable[[str], Any]]:
    """Return the entries of a `types=` option that are functions of a cell's text, and not types of columns."""
    given = types.items() if isinstance(types, Mapping) else ()
    # A container's class is callable, but would take the text apart where the user expects it to be parsed.
    kinds = (*_ARROW_TYPES, list, tuple, set, frozenset, dict, object)
    return {name: kind for name, kind in given if callable(kind) and get_origin(kind) is None and kind not in kinds}


def is_column_type(kind: object) -> bool:
    """Whether an entry of `types=` is an Arrow type, or a Python type that stands for one."""
    return isinstance(kind, pa.DataType) or (isinstance(kind, type) and kind in _ARROW_TYPES)


def column_names(given: Iterable[str | None] | None) -> list[Any] | None:
    """Check a `columns=` option, and return it as a list."""
    if given is None:
        return None
    names = [] if isinstance(given, str) else list(given)
    if not any(names) or not all(name is None or isinstance(name, str) for name in names):
        raise UsageError(f'columns= takes a list of names, such as ["city", "count"], not {brief(given)}')
    if (name := first_duplicate(name for name in names if name and name != "*")) is not None:
        raise UsageError(f"columns= has {name!r} twice")
    return names


def first_duplicate(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def require_columns(wanted: Iterable[str], present: Sequence[str]) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"there is no column {brief(name)}. The columns are {brief(list(present))}")


def to_values(array: pa.Array) -> list[Any]:
    """Convert an array to Python objects. Raises ValueError for one that Python cannot hold exactly."""
    if array.type in (INT, FLOAT, BOOL) and not array.null_count:
        return objects.to_list(array)
    return foreign.from_arrow(array)


def to_dicts(names: Sequence[str], values: Iterable[list[Any]]) -> list[dict[str, Any]]:
    """Make a dict for each row, given a list of values for each name."""
    return _row_maker(tuple(names))(zip(*values))


def to_records(keys: Any, values: Any) -> list[Any]:
    """Convert a block of a job's output to its pairs or, if it has no keys, to its records."""
    if isinstance(values, pa.RecordBatch):
        return to_dicts(values.schema.names, map(to_values, values.columns))
    return objects.to_list(values) if keys is None else list(zip(objects.to_list(keys), objects.to_list(values)))


@lru_cache(maxsize=32)
def _row_maker(names: tuple[str, ...]) -> Callable[[Iterable[Any]], list[dict[str, Any]]]:
    """Compile a function that makes the dicts, because a dict display is three times as fast as dict(zip(...)).

    The names are passed as globals, so no text from the file is ever compiled.
    """
    numbers = range(len(names))
    entries, targets = ", ".join(f"k{n}: v{n}" for n in numbers), "".join(f"v{n}, " for n in numbers)
    keys = {f"k{n}": name for n, name in enumerate(names)}
    return eval(f"lambda rows: [{{{entries}}} for ({targets}) in rows]", keys)  # type: ignore[no-any-return]
