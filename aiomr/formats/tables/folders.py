"""Read a partitioned table, and put the columns that its `name=value` folders stand for back into its rows.

The host decides which columns are of ints, since that depends on every folder. A file's `detail` then has one flag
for each folder between the table's own and the file, and a worker takes the names and values from the file's path.

Some tools also keep such a column in the files. The file's values then stand, because they have their exact type,
unless `types=` names the column.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from aiomr.columns import batches
from aiomr.columns.arrays import BYTES, TEXT
from aiomr.columns.collect import to_column
from aiomr.errors import InputError, UsageError, brief
from aiomr.formats.base import Chunk, Format, Span
from aiomr.formats.splits import Segment
from aiomr.formats.tables import hive, rows
from aiomr.storage.listing import TableSearch
from aiomr.storage.urls import split_member

_PLAIN_INT = re.compile(r"0|-?[1-9][0-9]{0,18}")


class PartitionedSource(Format):
    """A format whose input may be a folder of `name=value` folders. Its `read` goes through `folder_columns`."""

    _infers_ints = True  # whether a column of plain ints is given as ints
    _has_own_types = False  # whether files state their types, so that `types=` can be only for the folders' columns
    _folder_types: Mapping[str, Any] = {}
    _null_values: Sequence[str] = ()  # further texts that stand for None

    def _note_types(self, types: Any) -> None:
        """Keep `types=` as the user gave it, since a Python type says more than the Arrow type that stands for it."""
        self._folder_types = dict(types) if isinstance(types, Mapping) else rows.arrow_types(types)

    def files(self) -> list[Segment]:
        depths: dict[str, int] = {}
        files = self._list(partial(TableSearch, depths=depths))
        levels = {(_folder_of(path), depth): self._levels(path, depth) for path, depth in depths.items()}
        found = dict.fromkeys(level for each in levels.values() for level in each)
        self._check_types(found, is_empty=not files)
        textual = {name for name, text in found if text is not None and not _is_plain_int(text)}
        ints = {name for name, text in found if text is not None and self._infers_ints} - textual
        flags = {key: tuple(name in ints for name, _ in each) for key, each in levels.items()}
        return [
            replace(file, detail=flags[_folder_of(file.path), depth]) if (depth := depths.get(file.path)) else file
            for file in files
        ]

    def _levels(self, path: str, depth: int) -> list[tuple[str, str | None]]:
        """Return the name and value of each of the last `depth` folders above a file, from the outermost."""
        folders = split_member(path)[0].split(os.sep)[-depth - 1 : -1]
        found = (map(hive.unescape, folder.split("=", 1)) for folder in folders)
        return [(name, None if text in (hive.NULL_NAME, *self._null_values) else text) for name, text in found]

    def _check_types(self, found: Iterable[tuple[str, str | None]], *, is_empty: bool) -> None:
        """Refuse a `types=` that does not fit the folders, before any work is done."""
        unused = dict(self._folder_types)
        for name, text in found:
            unused.pop(name, None)
            if (kind := self._folder_types.get(name)) is not None and rows.is_column_type(kind):
                _converted(name, text, kind, _to_object)
        if unused and self._has_own_types and not is_empty:
            raise UsageError(
                f"types= is for an output, or for the columns of name=value folders, and {brief(next(iter(unused)))} "
                "is not one of those. As a source, the file's own types hold"
            )

    def folder_columns(self, span: Span, selected: list[str] | None) -> FolderColumns:
        """Return the columns of the folders above a span's file. `selected` is the source's `columns=`."""
        flags = span.detail or ()
        cells = {
            name: (text, self._folder_types.get(name, int if is_int else str))
            for (name, text), is_int in zip(self._levels(span.path, len(flags)), flags)
            if selected is None or name in selected or name in self._folder_types
        }
        return FolderColumns(cells, self._folder_types.keys() & cells.keys(), selected)


def _folder_of(path: str) -> str:
    return os.path.dirname(split_member(path)[0])


class FolderColumns:
    """The columns that one file gets from its folders. It is false if there are none.

    `cells` has each one's text and type. Those in `overriding` take the place of the file's own column of that name.
    """

    def __init__(
        self, cells: dict[str, tuple[str | None, Any]], overriding: set[str], selected: list[str] | None
    ) -> None:
        self._cells, self._overriding, self._selected = cells, overriding, selected

    def __bool__(self) -> bool:
        return bool(self._cells)

    def others(self, names: Iterable[str]) -> list[str]:
        """Return the names that only the file can supply."""
        return [name for name in names if name not in self._cells]

    def to_read(self, present: Sequence[str]) -> list[str] | None:
        """Return the columns to read from a file that has those in `present`, or None for all of them."""
        if self._selected is None:
            return None
        rows.require_columns(self._selected, [*present, *(name for name in self._cells if name not in present)])
        # If only the folders' columns are wanted, one of the file's is still needed to count the rows.
        return [name for name in self._selected if name in present] or list(present[:1])

    def added_to(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Return the file's chunks, with the folders' columns in them."""
        return (replace(chunk, data=self._complete(chunk.data)) for chunk in chunks) if self else chunks

    def _complete(self, data: Any) -> Any:
        if isinstance(data, pa.RecordBatch):
            return self._complete_batch(data)
        if isinstance(data, list) and set(map(type, data)) <= {dict}:
            return self._complete_rows(data)
        raise InputError(
            "its records are not rows, so they cannot take the columns of its name=value folders. "
            "To read them without those, use a glob that ends in **"
        )

    @cached_property
    def _objects(self) -> dict[str, Any]:
        return {name: _converted(name, *cell, _to_object) for name, cell in self._cells.items()}

    @cached_property
    def _scalars(self) -> dict[str, pa.Scalar]:
        return {name: _converted(name, *cell, _to_array)[0] for name, cell in self._cells.items()}

    def _complete_rows(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for name, value in self._objects.items():
            overrides = name in self._overriding
            for record in records:
                if overrides or record.get(name) is None:
                    record[name] = value
        if (names := self._selected) and records and list(records[0]) != names:
            return rows.to_dicts(names, ([record[name] for record in records] for name in names))
        return records

    def _complete_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {field.name: (field, column) for field, column in zip(batch.schema, batch.columns)}
        for name, scalar in self._scalars.items():
            field, own = columns.get(name, (None, None))
            if own is None or own.type == pa.null() or name in self._overriding:
                columns[name] = pa.field(name, scalar.type), pa.repeat(scalar, len(batch))
            elif own.null_count and own.type == scalar.type:
                columns[name] = field, own.fill_null(scalar)
        fields, arrays = zip(*(columns[name] for name in self._selected or columns))
        return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields, batch.schema.metadata))


def _is_plain_int(text: str) -> bool:
    """Whether the text is just what `str` gives for a 64-bit int. The 0 in a postcode such as 0150 must be kept."""
    return bool(_PLAIN_INT.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def _converted(name: str, text: str | None, kind: Any, convert: Callable[[str | None, Any], Any]) -> Any:
    try:
        return convert(text, kind)
    except (ValueError, ArithmeticError, pa.ArrowException) as error:
        raise InputError(
            f"a folder gives the column {brief(name)} the value {brief(text)}, which cannot be read as "
            f"{getattr(kind, '__name__', kind)} ({error}). Change types=, or rename the folder"
        ) from None


def _to_object(text: str | None, kind: Any) -> Any:
    if text is None or kind is str:
        return text
    if not rows.is_column_type(kind):
        return kind(text)
    # Python parses these itself, so that a Decimal keeps its digits and a datetime its zone.
    if text and (kind is Decimal or kind is datetime):
        return Decimal(text) if kind is Decimal else datetime.fromisoformat(text)
    return rows.to_values(_to_array(text, kind))[0]


def _to_array(text: str | None, kind: Any) -> pa.Array:
    if not rows.is_column_type(kind):
        return batches.to_arrow(to_column([_to_object(text, kind)]))
    (wanted,) = rows.arrow_types({"": kind}).values()
    if text is None or (not text and wanted not in (TEXT, BYTES, pa.large_string(), pa.large_binary())):
        return pa.nulls(1, wanted)
    if pa.types.is_integer(wanted):  # Arrow would take hexadecimal too, and let it wrap round
        return pa.array([int(text)], wanted)
    stored = pa.array([text.encode(errors="surrogateescape")], BYTES)
    return stored if wanted == BYTES else stored.cast(TEXT).cast(wanted)
