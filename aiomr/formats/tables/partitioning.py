"""`partition_by=`: write a table as Hive's `name=value` folders, each with the rows that have those values."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import starmap
from typing import Any
from uuid import UUID

import pyarrow as pa

from aiomr.columns import batches, objects, schemas
from aiomr.columns.arrays import DATE, INT, TEXT, Column
from aiomr.columns.collect import to_column
from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats import records
from aiomr.formats.base import Pairs
from aiomr.formats.splits import Segment
from aiomr.formats.tables import hive, writing
from aiomr.formats.tables.folders import PartitionedSource
from aiomr.formats.tables.layout import ENTRIES, Layout, Rows, named_columns
from aiomr.formats.tables.rows import first_duplicate
from aiomr.formats.tables.spool import PartitionSpool
from aiomr.storage.files import File
from aiomr.storage.output_folder import OutputFolder

_LONGEST_NAME = 255  # bytes, on every usual file system


class TableFormat(PartitionedSource):
    """A format whose output is a table, which may be partitioned.

    Rows are encoded a whole block at a time, and only then parted, so that small partitions cost little.
    """

    partition_by: Sequence[str] = ()

    @property
    def _layout(self) -> Layout:
        raise NotImplementedError

    def _required_columns(self) -> set[str]:
        return {name for name in self._layout.names or () if name and name != ENTRIES} - self._folder_types.keys()

    def _encode(self, rows: Rows) -> pa.RecordBatch:
        """Return a batch that has a row for each of these, in whatever form `_write_encoded` needs."""
        raise NotImplementedError

    def _write_encoded(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        """Write one partition's part. The batches all have `schema`, which is the same for all of a task's parts."""
        raise NotImplementedError

    def files(self) -> list[Segment]:
        if self.partition_by:
            raise UsageError("partition_by= is for an output. To read a partitioned table, name only its folder")
        return super().files()

    def write_folder(self, folder: OutputFolder, pairs: Pairs) -> list[File]:
        if not self.partition_by:
            return super().write_folder(folder, pairs)
        files = []
        with writing.one_table(), folder.new_file().temporary() as temporary:
            spool = PartitionSpool(temporary, self._layout)
            for rows in starmap(self._layout.rows, pairs):
                columns, rest = _take_out(rows, self.partition_by)
                spool.add(list(map(_labels, self.partition_by, columns)), self._encode(rest))
            schema, partitions = spool.finish()
            for partition in partitions:
                file = folder.new_file(*map(_folder_name, self.partition_by, partition))
                if file.exists():
                    raise OutputError(
                        f"the file system cannot tell the partition {brief(partition)} from another, as when two "
                        "values differ only in case. Make such values equal, or write to another file system"
                    )
                self._write_encoded(file, schema, writing.conformed(spool.read(partition), schema))
                files.append(file)
        return files


def partition_columns(given: str | Iterable[str] | None, columns: Sequence[str | None] | None) -> list[str]:
    """Check a `partition_by=` option against `columns=`, and return it as a list."""
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if isinstance(given, set | frozenset) or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f'partition_by= takes a list of names, such as ["year", "month"], not {brief(given)}')
    if (twice := first_duplicate(names)) is not None:
        raise UsageError(f"partition_by= has {twice!r} twice")
    for name in names:
        if name.startswith(("_", ".")) or name == ENTRIES:
            raise UsageError(f"readers would pass over folders named for the column {name!r}. Rename it")
        if columns and name not in columns and ENTRIES not in columns:
            raise UsageError(f"partition_by= has {name!r}, so columns= must name it too")
    if columns and set(filter(None, columns)) <= set(names):
        raise UsageError("partition_by= takes every column, which leaves none for the files. Keep at least one")
    return names


def _take_out(rows: Rows, names: Sequence[str]) -> tuple[list[Column], Rows]:
    """Return the partition columns, and the rows without them."""
    if isinstance(rows, pa.RecordBatch):
        present = rows.schema.names
        found = {name: records.from_arrow(rows[name]) for name in names if name in present}
        rest = rows.select([name for name in present if name not in names])
        is_empty = not rest.num_columns
    else:
        regular = [(name, field) for name, field in rows if not isinstance(field, list)]
        present = list(every := named_columns(regular) if regular else {})
        found, rest = {name: every[name] for name in names if name in every}, []
        for name, field in rows:
            if isinstance(field, list):
                present += field[0]
                rest.append((name, _without(field, names, found)))
            elif kept := {key: each for key, each in named_columns([(name, field)]).items() if key not in names}:
                rest.append((ENTRIES, objects.dicts(list(kept.values()), list(kept))))
        is_empty = not rest
    if missing := [name for name in names if name not in found]:
        raise _missing(missing[0], present)
    if is_empty:
        raise OutputError("partition_by= takes every column, which leaves none for the files. Keep at least one")
    return [found[name] for name in names], rest


def _without(dicts: list[dict[Any, Any]], names: Sequence[str], found: dict[str, Column]) -> list[dict[Any, Any]]:
    """Return copies of some dicts without these entries, which are added to `found` as columns."""
    dicts = list(map(dict, dicts))
    for name in names:
        lacking = [row for row in dicts if name not in row]
        if len(lacking) == len(dicts):
            continue
        if name in found:
            raise OutputError(f"the output would have two columns named {brief(name)}; rename one")
        if lacking:
            raise _missing(name, list(lacking[0]))
        found[name] = to_column([row.pop(name) for row in dicts])
    return dicts


def _missing(name: str, present: list[Any]) -> OutputError:
    return OutputError(
        f"partition_by= has {name!r}, but a row has only the columns {brief(present)}. "
        "Give every row that column, with None where it has no value, or name it in columns="
    )


def _labels(name: str, column: Column) -> pa.Array:
    """Return the text of each value of a partition column, with a null for None."""
    if column.type in (INT, DATE) or (column.type == TEXT and batches.is_utf8(column)):
        return column.cast(TEXT)
    if isinstance(column, pa.UnionArray):
        return objects.map_variants(lambda part: _labels(name, part), column)
    if batches.is_plain(column.type) and column.type != pa.null():
        encoded = column.dictionary_encode()
        return _from_objects(name, objects.to_list(encoded.dictionary)).take(encoded.indices)
    return _from_objects(name, objects.to_list(column))


def _from_objects(name: str, values: list[Any]) -> pa.Array:
    def label(given: Any) -> str | None:
        value = schemas.stand_in(given)
        if isinstance(value, bool):
            return str(value).lower()
        if value is None or isinstance(value, int | float | Decimal | date | time | UUID):
            return None if value is None else str(value)
        if isinstance(value, str) and value.encode(errors="replace").decode() == value:
            return value
        raise OutputError(
            f"{brief(given)}, in the partition column {name!r}, cannot name a folder. "
            "Give valid text, a number, a bool, a date, a time or None"
        )

    return pa.array(list(map(label, values)), TEXT)


def _folder_name(name: str, label: str | None) -> str:
    if label == hive.NULL_NAME:
        raise OutputError(f"the partition column {name!r} has the text {label}, which readers take for None. Give None")
    text = hive.NULL_NAME if label is None else hive.escape(label)
    if text.lower() == "null":  # DuckDB would take it for None
        text = f"%{ord(text[0]):02X}{text[1:]}"
    if len(os.fsencode(folder := f"{hive.escape(name)}={text}")) > _LONGEST_NAME:
        raise OutputError(
            f"{brief(label)}, in the partition column {name!r}, is too long for a folder's name, which has at most "
            f"{_LONGEST_NAME} bytes. Partition by something shorter, such as its start or a hash of it"
        )
    return folder
