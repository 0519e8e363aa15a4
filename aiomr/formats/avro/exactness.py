"""Keeps fastavro from changing the values that it writes under a user's schema.

By itself, fastavro rounds a time to the unit of its field and an int to a float, and it does not know nanoseconds.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime, time
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from aiomr.columns import schemas
from aiomr.errors import brief
from aiomr.formats.avro import arrow_types
from aiomr.formats.avro.reader import fastavro

Convert: TypeAlias = Callable[[Any], Any]

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def for_writing(schema: Any) -> Convert | None:
    """Return a function that prepares a record for fastavro, and raises a ValueError if a value would change.

    Return None if the schema has no floats or times, since its records then need no preparing.
    """
    return _ConverterBuilder(schema).convert


def _for_leaf(kind: pa.DataType) -> Convert | None:
    if pa.types.is_floating(kind):
        return partial(_exact_float, np.float32 if kind == pa.float32() else float)
    return partial(_exact_time, kind) if pa.types.is_temporal(kind) else None


def _exact_float(kind: Callable[[int], Any], value: Any) -> Any:
    if type(value) is int and int(kind(value)) != value:
        raise ValueError(f"{brief(value)} would be rounded")
    return value


def _exact_time(kind: pa.DataType, value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return (
            schemas.conform(schemas.from_objects([value]), kind)
            .view(pa.int64() if kind.bit_width == 64 else pa.int32())[0]
            .as_py()
        )
    if not isinstance(value, datetime | time):
        return value
    is_same_kind = pa.types.is_timestamp(kind) if isinstance(value, datetime) else pa.types.is_time(kind)
    fraction = value.microsecond * 1000 + getattr(value, "nanosecond", 0)
    if not is_same_kind or fraction % _NANOSECONDS[kind.unit]:
        raise ValueError(f"{value} would lose digits as {kind}. Round it, or choose a finer type")
    if (value.tzinfo is None) != (getattr(kind, "tz", None) is None):
        raise ValueError(f"{value} would gain or lose a time zone as {kind}. A local-timestamp is for times with none")
    if isinstance(value, datetime) and kind.unit == "ns":
        since = datetime.__sub__(value, datetime(1970, 1, 1, tzinfo=value.tzinfo and UTC))
        return (since.days * 86400 + since.seconds) * 10**9 + fraction
    return value


class _ConverterBuilder:
    """Builds a converter for each part of a schema, or None for a part that needs none. `convert` is the root's."""

    def __init__(self, schema: Any) -> None:
        self._named: dict[str, Any] = {}
        self._records: dict[str, Convert | None] = {}
        self.convert = self._build(fastavro.parse_schema(schema, self._named))

    def _build(self, schema: Any) -> Convert | None:
        if isinstance(schema, str) and schema in self._named:
            return self._build(self._named[schema])
        if isinstance(schema, list):
            return self._union([branch for branch in schema if branch != "null"])
        match schema:
            case {"type": "record" | "error"}:
                return self._record(schema)
            case {"type": "array"}:
                item = self._build(schema["items"])
                return item and (lambda value: list(map(item, value)) if isinstance(value, list | tuple) else value)
            case {"type": "map"}:
                each = self._build(schema["values"])
                return each and (
                    lambda value: dict(zip(value, map(each, value.values()))) if isinstance(value, dict) else value
                )
        return _for_leaf(arrow_types.to_arrow(schema, self._named))

    def _record(self, schema: Any) -> Convert | None:
        def convert(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return value | {name: field(value[name]) for name, field in fields.items() if name in value}

        if schema["name"] not in self._records:
            fields: dict[str, Convert] = {}
            self._records[schema["name"]] = convert  # A recursive field finds this entry, and so ends the recursion.
            fields.update({each["name"]: field for each in schema["fields"] if (field := self._build(each["type"]))})
            self._records[schema["name"]] = convert if fields else None
        return self._records[schema["name"]]

    def _union(self, branches: list[Any]) -> Convert | None:
        converts = list(map(self._build, branches))
        if not any(converts) or len(converts) == 1:
            return next(iter(converts), None)
        classes = list(map(self._classes, branches))

        def convert(value: Any) -> Any:
            """Convert for the first branch that takes this class of value, which is the one that fastavro writes."""
            each = next((each for each, taken in zip(converts, classes) if isinstance(value, taken)), None)
            return each(value) if each else value

        return convert

    def _classes(self, schema: Any) -> tuple[type, ...]:
        """Return the classes of the values that fastavro accepts for a type, among those that may be converted."""
        match self._named.get(schema, schema) if isinstance(schema, str) else schema:
            case {"type": "record" | "error" | "map"}:
                return (dict,)
            case {"type": "array"}:
                return list, tuple
        kind = arrow_types.to_arrow(schema, self._named)
        if pa.types.is_temporal(kind):
            return (int, time) if pa.types.is_time(kind) else (int, datetime, np.datetime64)
        return (int,) if pa.types.is_integer(kind) or pa.types.is_floating(kind) else ()
