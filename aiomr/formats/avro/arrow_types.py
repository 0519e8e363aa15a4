"""Converts Avro schemas to Arrow types, and back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from aiomr.columns.arrays import BOOL, BYTES, DATE, FLOAT, INT, NONE, TEXT
from aiomr.errors import InputError, OutputError, brief

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PRIMITIVES = {
    "null": NONE,
    "boolean": BOOL,
    "int": pa.int32(),
    "long": INT,
    "float": pa.float32(),
    "double": FLOAT,
    "bytes": BYTES,
    "string": TEXT,
}
_LOGICAL = {
    ("int", "date"): DATE,
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
    ("long", "timestamp-nanos"): pa.timestamp("ns", "UTC"),
    ("long", "local-timestamp-nanos"): pa.timestamp("ns"),
}
_SCHEMAS: dict[Any, Any] = {kind: name for name, kind in _PRIMITIVES.items()} | {
    kind: {"type": base, "logicalType": name} for (base, name), kind in _LOGICAL.items()
}


def to_arrow(schema: Any, named: dict[str, Any], within: tuple[str, ...] = ()) -> pa.DataType:
    """Return the Arrow type for a schema that fastavro has parsed.

    `named` holds the named types that fastavro found, and `within` the names of the records that enclose this one.
    """
    if isinstance(schema, str):
        return _PRIMITIVES[schema] if schema in _PRIMITIVES else to_arrow(named[schema], named, within)
    if isinstance(schema, list):
        kinds = {to_arrow(branch, named, within) for branch in schema} - {NONE} or {NONE}
        if len(kinds) > 1:
            raise _no_arrow_type(f"the union {brief(schema)}")
        return kinds.pop()
    match schema["type"], schema.get("logicalType"):
        case "record" | "error", _:
            if schema["name"] in within:
                raise _no_arrow_type(f"the recursive record {brief(schema['name'])}")
            within = (*within, schema["name"])
            return pa.struct([(field["name"], to_arrow(field["type"], named, within)) for field in schema["fields"]])
        case "array", _:
            return pa.list_(to_arrow(schema["items"], named, within))
        case "map", _:
            return pa.map_(TEXT, to_arrow(schema["values"], named, within))
        case "bytes" | "fixed", "decimal":
            return (pa.decimal128 if schema["precision"] <= 38 else pa.decimal256)(
                schema["precision"], schema.get("scale", 0)
            )
        case "enum", _:
            return TEXT
        case "fixed", _:
            return BYTES
        case base, logical:
            return _LOGICAL[base, logical] if (base, logical) in _LOGICAL else to_arrow(base, named, within)


def _no_arrow_type(what: str) -> InputError:
    return InputError(f"{what} cannot be a batch's column. Leave it out with columns=, or use a per-record mapper")


def from_arrow(kind: pa.DataType, names: Iterator[str]) -> Any:
    """Return the Avro schema for an Arrow type. Each record takes its name from `names`.

    Every field and list item may be null, and every field's default is null.
    """

    def optional(inner: pa.DataType) -> Any:
        return "null" if inner == NONE else ["null", from_arrow(inner, names)]

    if (
        pa.types.is_struct(kind)
        and len({field.name for field in kind if _NAME.fullmatch(field.name)}) == kind.num_fields
    ):
        name = next(names)
        fields = [{"name": field.name, "type": optional(field.type), "default": None} for field in kind]
        return {"type": "record", "name": name, "fields": fields}
    if pa.types.is_list(kind):
        return {"type": "array", "items": optional(kind.value_type)}
    if pa.types.is_decimal(kind):
        return {"type": "bytes", "logicalType": "decimal", "precision": max(kind.precision, 38), "scale": kind.scale}
    if kind not in _SCHEMAS:
        raise OutputError(
            f"there is no Avro type for {brief(str(kind))}. A field's name may hold only letters, digits and _. "
            "Convert or rename it, or give schema=, in which a dict can be a map"
        )
    return _SCHEMAS[kind]


def nearest(kind: pa.DataType) -> pa.DataType:
    """Return the closest type that Avro has. `schemas.conform` later refuses any value that does not fit it."""
    is_a = pa.types
    if is_a.is_struct(kind):
        return pa.struct([(field.name, nearest(field.type)) for field in kind])
    if is_a.is_list(kind) or is_a.is_large_list(kind) or is_a.is_fixed_size_list(kind):
        return pa.list_(nearest(kind.value_type))
    if is_a.is_dictionary(kind):
        return nearest(kind.value_type)
    if is_a.is_large_string(kind) or is_a.is_string_view(kind):
        return pa.string()
    if is_a.is_large_binary(kind) or is_a.is_binary_view(kind) or is_a.is_fixed_size_binary(kind):
        return pa.binary()
    if is_a.is_date64(kind):
        return pa.date32()
    if is_a.is_timestamp(kind):
        return pa.timestamp("ms" if kind.unit == "s" else kind.unit, kind.tz and "UTC")
    if is_a.is_time(kind):
        return pa.time64("us")
    return INT if is_a.is_integer(kind) else FLOAT if is_a.is_floating(kind) else kind


def as_stored(kind: pa.DataType) -> pa.DataType:
    """Return the type with times as the numbers that Avro stores, which fastavro then writes unchanged."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, as_stored(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(as_stored(kind.value_type))
    return kind if not pa.types.is_temporal(kind) else INT if kind.bit_width == 64 else pa.int32()


def with_avro_names(kind: pa.DataType) -> pa.DataType:
    """Rename a tuple's fields to _0, _1 and so on, because an Avro name cannot start with a digit."""
    if pa.types.is_struct(kind):
        return pa.struct([("_" * field.name.isdigit() + field.name, with_avro_names(field.type)) for field in kind])
    return pa.list_(with_avro_names(kind.value_type)) if pa.types.is_list(kind) else kind
