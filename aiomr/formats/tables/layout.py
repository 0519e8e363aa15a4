"""Decide which columns a block of pairs or records has in a table, as the option `columns=` directs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from aiomr.columns import objects, schemas
from aiomr.columns.arrays import Column
from aiomr.columns.collect import to_column
from aiomr.errors import OutputError, brief
from aiomr.formats import records
from aiomr.formats.lines.fields import may_hide_tuples, spread, spread_value
from aiomr.formats.tables.rows import first_duplicate

ENTRIES = "*"  # a field with this name holds dicts, and their entries become columns
Names: TypeAlias = Sequence[str | None] | None  # a `columns=` option
# Some rows, as named columns. A field named ENTRIES is a column of dicts that all have the same entries, or else a
# list of dicts. A RecordBatch stays one, so that its types are kept.
Rows: TypeAlias = list[tuple[str, Any]] | pa.RecordBatch
_PAIR = ("key", "value")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns of one output."""

    names: Names
    takes_records: bool = False
    tuple_names: Names = None  # for the fields of pairs and plain tuples, if there are no `names`

    @property
    def is_open(self) -> bool:
        """Whether the columns depend on the data, so that parts may differ in them."""
        return ENTRIES in self.names if self.names else self.takes_records

    def declared(self, types: Mapping[str, pa.DataType]) -> list[str]:
        """Return the columns that the output is known to have before it has any rows."""
        entries = [name for name in types if name not in (self.names or ())]
        names = self.names or ([ENTRIES] if self.takes_records else _PAIR)
        return _expanded(names, entries)

    def merged(self, found: Iterable[Sequence[str]]) -> list[str]:
        """Return all the columns of several tables. Entries stand in the place of "*", in the order first seen."""
        fixed = [name for name in self.names or () if name and name != ENTRIES]
        places: dict[str, tuple[int, bool]] = {}
        for table in found:
            passed = 0
            for name in table:
                passed += (is_fixed := name in fixed)
                places.setdefault(name, (passed, not is_fixed))
        return sorted(places, key=places.__getitem__)

    def rows(self, keys: Column | None, values: Column | pa.RecordBatch) -> Rows:
        """Return a block of output as rows. Python sees each record only if they differ in shape."""
        if keys is not None:
            return self._positional(objects.tuples([keys, values]))
        if isinstance(values, pa.RecordBatch):
            return values.select(self._picked(values.schema.names, is_fixed=True))
        if (cls := objects.class_of(values)) is tuple:
            return self._positional(values)
        if cls is None or (named := _entries_of(cls, values)) is None:
            return self._irregular(objects.to_list(values))
        picked = self._picked(list(named), is_fixed=cls is not dict)
        return [(ENTRIES, objects.dicts([named.get(name, pa.nulls(len(values))) for name in picked], picked))]

    def _picked(self, present: Sequence[Any], *, is_fixed: bool) -> list[Any]:
        """Return the columns to write for a row. A dict may lack some, but a row of a fixed class or schema may not."""
        if not self.names:
            return list(present)
        rest = [name for name in present if name not in self.names]
        picked = _expanded(self.names, rest)
        if is_fixed and (missing := [name for name in picked if name not in present]):
            raise OutputError(f"columns= has {brief(missing[0])}, but the rows' columns are {brief(list(present))}")
        return picked

    def _positional(self, tuples: Column) -> list[tuple[str, Any]]:
        """Name the fields of pairs or plain tuples."""
        names = self.names or self.tuple_names
        if names is None and tuples.type.num_fields == 2:
            return list(zip(_PAIR, objects.fields(tuples)))
        fields = spread(tuples)
        if names is None or len(fields) != len(names) or any(map(may_hide_tuples, fields)):
            fields = [to_column(field) for field in zip(*map(self._spread, objects.to_list(tuples)))]
        return [
            (name, _regular(field) if name == ENTRIES else field) for name, field in zip(names or (), fields) if name
        ]

    def _spread(self, record: Any) -> list[Any]:
        """Return the fields of a record that has no names of its own, one for each name that was given."""
        names, fields = self.names or self.tuple_names, spread_value(record)
        if names and len(fields) == len(names):
            return fields
        if names and records.is_pair(record):
            raise OutputError(
                f"the pair {brief(record)} has {len(fields)} fields, but columns= names {len(names)}. "
                "Name every field of the key and the value, with None for one to leave out"
            )
        found = f"it has {len(fields)} field{'s' * (len(fields) != 1)}, but columns= names {len(names or ())}"
        raise OutputError(
            f"the record {brief(record)} cannot be a row of a table: {found if names else 'its fields have no names'}. "
            "Give a dict, a dataclass or a namedtuple, or name each field of a tuple with columns="
        )

    def _irregular(self, items: list[Any]) -> list[tuple[str, Any]]:
        are_plain = not self.names and set(map(type, items)) == {dict}
        return [(ENTRIES, items if are_plain else list(map(self._as_dict, items)))]

    def _as_dict(self, record: Any) -> dict[Any, Any]:
        if isinstance(record, tuple) and hasattr(record, "_fields"):
            row = dict(zip(record._fields, record))
        elif not isinstance(row := schemas.stand_in(record), Mapping):
            names = self.names or self.tuple_names
            if not names and records.is_pair(record):
                return dict(zip(_PAIR, record))
            named = zip(names or (), self._spread(record))
            return merged_dicts(as_dict(field) if name == ENTRIES else {name: field} for name, field in named if name)
        return {name: row.get(name) for name in self._picked(list(row), is_fixed=row is not record)}


def lacking(names: set[str], keys: Column | None, values: Column | pa.RecordBatch) -> set[str]:
    """Return the names that no record of a block has. Rows other than dicts count as having them all."""
    if keys is not None or isinstance(values, pa.RecordBatch):
        return set()
    if (cls := objects.class_of(values)) is not None:
        return names.difference(_entries_of(cls, values) or ()) if cls is dict else set()
    for record in objects.iterate(values):
        if not isinstance(record, Mapping) or not (names := {name for name in names if name not in record}):
            return set()
    return names


def _expanded(names: Sequence[str | None], entries: list[Any]) -> list[Any]:
    """Return the distinct columns that a `columns=` option names, with `entries` in the place of "*"."""
    return list(dict.fromkeys(each for name in names if name for each in (entries if name == ENTRIES else [name])))


def _entries_of(cls: Any, column: Column) -> dict[str, Column] | None:
    """Return the fields of a column of dicts, namedtuples or dataclasses. None if they are not all stored."""
    if cls is dict:
        return {field.name[1:]: each for field, each in zip(column.type, objects.fields(column))}
    if issubclass(cls, tuple):
        return dict(zip(cls._fields, objects.fields(column.field(0))))
    stored, names = _entries_of(dict, column.field(0)) or {}, [field.name for field in dataclasses.fields(cls)]
    return {name: stored[name] for name in names} if names and stored.keys() >= set(names) else None


def _regular(field: Column) -> Any:
    return field if objects.class_of(field) is dict else list(map(as_dict, objects.to_list(field)))


def as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(row := schemas.stand_in(value), dict):
        raise OutputError(f'the field named "*" in columns= must be a dict or a dataclass, not {brief(row)}')
    return row


def merged_dicts(parts: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    parts = list(parts)
    merged = {name: value for part in parts for name, value in part.items()}
    if len(merged) < sum(map(len, parts)):
        _require_distinct(name for part in parts for name in part)
    return merged


def _require_distinct(names: Iterable[str]) -> None:
    if (twice := first_duplicate(names)) is not None:
        raise OutputError(f"the output would have two columns named {brief(twice)}; rename one")


def named_columns(rows: Rows) -> dict[str, Column]:
    """Return a column for each field and each entry, with None where a dict lacks an entry."""
    if isinstance(rows, pa.RecordBatch):
        rows = [(ENTRIES, records.as_column(None, rows))]
    named: list[tuple[str, Column]] = []
    for name, field in rows:
        if name != ENTRIES:
            named.append((name, field))
        elif isinstance(field, list):
            found = dict.fromkeys(key for row in field for key in row)
            named += [(str(key), to_column([row.get(key) for row in field])) for key in found]
        else:
            named += zip((each.name[1:] for each in field.type), objects.fields(field))
    _require_distinct(name for name, _ in named)
    if not named:
        raise OutputError("the output would have no columns, because the dicts are empty")
    return dict(named)
