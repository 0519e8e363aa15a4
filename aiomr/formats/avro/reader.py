"""Reads a span of an Avro file. This module finds, checks and unpacks the blocks, and fastavro decodes the records.

    file  = "Obj\\x01" metadata sync (count size data[size] sync)*

A record's position is that of the sync marker before its block.
"""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import pyarrow as pa

from aiomr import codecs
from aiomr.columns import foreign
from aiomr.columns.times import Scale
from aiomr.errors import InputError, UsageError, brief
from aiomr.formats.avro import arrow_types
from aiomr.formats.base import BadRecord, Chunk, Span
from aiomr.formats.containers import Container, grouped
from aiomr.formats.tables import rows

try:
    import fastavro as fastavro
except ImportError:
    raise UsageError("Avro needs the avro extra. Install it with: pip install 'aiomr[avro]'") from None

# Avro's own name for each codec that `codec=` takes.
CODECS = {"none": "null", "deflate": "deflate", "snappy": "snappy", "bzip2": "bzip2", "xz": "xz", "zstd": "zstandard"}
_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_CHUNK_BYTES = 1 << 17
_CHUNK_RECORDS = 16384
_NOT_DECODED = (ValueError, LookupError, EOFError, ArithmeticError, RecursionError, MemoryError)

# fastavro reads these logical types as plain ints. Its table of readers is global, so aiomr registers its own readers
# under other names, and renames the types in the schema. Other users of fastavro in the process see no change.
_NANOSECONDS = {"timestamp-nanos": (Scale.AWARE, UTC), "local-timestamp-nanos": (Scale.NAIVE, None)}


def _read_nanoseconds(scale: Scale, zone: Any, count: int, *_: Any) -> Any:
    return foreign.from_nanoseconds(scale, count, zone)


fastavro.read.LOGICAL_READERS.update(
    {f"long-aiomr-{name}": partial(_read_nanoseconds, *how) for name, how in _NANOSECONDS.items()}
)


@dataclass
class _Block:
    position: int
    count: int
    data: bytes


class AvroReader:
    """Reads one span as chunks. Given the file's fields, `select` returns those to keep, or None for all."""

    def __init__(self, container: Container, span: Span, select: Callable[[list[str]], list[str] | None]) -> None:
        self._container, self._span = container, span
        if container.file.read(len(_MAGIC)) != _MAGIC:
            raise InputError("this is not an Avro container file: it does not start with 'Obj'")
        metadata = self._metadata()
        self._first_sync = container.file.tell()
        self._sync = container.take(_SYNC_BYTES)
        codec = metadata.get(b"avro.codec", b"null").decode(errors="replace")
        if codec not in CODECS.values():
            raise InputError(f"the file's codec, {brief(codec)}, is not one of {', '.join(CODECS.values())}")
        self._decompress = _decompressor(codec)
        self._named: dict[str, Any] = {}
        try:
            self._schema_text = json.dumps(json.loads(metadata[b"avro.schema"], object_hook=_without_default))
            self._schema: Any = fastavro.parse_schema(json.loads(self._schema_text), self._named)
        except Exception as error:
            raise container.damaged(f"its schema cannot be read ({brief(error)})", 0) from None
        schema: Any = self._schema
        self._is_record = isinstance(self._schema, dict) and schema["type"] == "record"
        self._selected = select([field["name"] for field in schema["fields"]] if self._is_record else [])

    def _long(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._container.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return (value >> 1) ^ -(value & 1)
        raise self._container.damaged("a number has no end")

    def _metadata(self) -> dict[bytes, bytes]:
        metadata, take = {}, self._container.take
        while entries := self._long():
            if entries < 0:
                self._long()  # A negative count is followed by the entries' size in bytes.
            for _ in range(abs(entries)):
                name = take(self._long())
                metadata[name] = take(self._long())
                if self._container.file.tell() > self._container.limit:
                    raise self._container.too_large(0)
        return metadata

    def _blocks(self) -> Iterator[_Block]:
        container, span = self._container, self._span
        if not container.seek_marker(self._sync, max(span.start, self._first_sync), span.end):
            return
        container.expect(self._sync)
        while (position := container.file.tell() - _SYNC_BYTES) < span.end and position + _SYNC_BYTES < span.size:
            records, stored = self._long(), container.take(self._long())
            container.expect(self._sync)
            data = container.unpack(self._decompress, stored)
            if not 0 <= records <= max(len(data), _CHUNK_RECORDS):  # only a record of nulls takes no bytes
                raise container.damaged(f"a block of {len(data):,} bytes claims {records:,} records", position)
            yield _Block(position, records, data)

    def chunks(self) -> Iterator[Chunk]:
        for blocks in grouped(self._blocks(), lambda block: len(block.data) + block.count, _CHUNK_BYTES):
            yield from self._decode(blocks)

    def _decode(self, blocks: list[_Block]) -> Iterator[Chunk]:
        """Decode the blocks as one joined block, since setting fastavro up costs as much as a hundred records."""
        total, data = sum(block.count for block in blocks), b"".join(block.data for block in blocks)
        header = _MAGIC + b"\x02" + _sized(b"avro.schema") + _sized(self._decoding_schema) + b"\0" + self._sync
        done = 0
        try:
            joined: Any = next(fastavro.block_reader(io.BytesIO(header + _long(total) + _sized(data) + self._sync)))
            stream = iter(joined)
            while True:
                records = list(islice(stream, _CHUNK_RECORDS))
                # `bytes_` is not documented by fastavro, so pyproject.toml bounds its version and a test pins this.
                if done + len(records) == total and joined.bytes_.tell() != len(data):
                    raise ValueError("data is left over")
                yield from self._chunk(records, blocks, done)
                if (done := done + len(records)) == total:
                    return
        except _NOT_DECODED:
            yield from self._decode_singly(blocks, done)

    def _decode_singly(self, blocks: list[_Block], done: int) -> Iterator[Chunk]:
        """Decode one record at a time after a failure, leaving out the first `done`, which were already yielded.

        Each record is first decoded with no logical types. If that fails, the file is damaged, and the next record
        cannot be found. If only the full decoding fails, as for the year 10000, the record is bad but can be skipped.
        """
        schema = fastavro.parse_schema(json.loads(self._decoding_schema))
        lenient = fastavro.parse_schema(self._without(lambda _: True))
        numbers = count()
        for block in blocks:
            stream = io.BytesIO(block.data)
            for number in islice(numbers, block.count):
                start = stream.tell()
                try:
                    raw = fastavro.schemaless_reader(stream, lenient, None, handle_unicode_errors="replace")
                except _NOT_DECODED as error:
                    raise self._container.damaged(
                        f"a record cannot be decoded ({brief(error)})", block.position
                    ) from None
                if number < done:
                    continue
                stop = stream.tell()
                try:
                    record = fastavro.schemaless_reader(io.BytesIO(block.data[start:stop]), schema, None)
                except _NOT_DECODED as error:
                    self._span.reject(
                        BadRecord(_place(blocks, number, 0), raw, f"a value has no form in Python: {error}")
                    )
                else:
                    yield from self._chunk([record], blocks, number)
            if stream.tell() != len(block.data):
                raise self._container.damaged("a block holds more than its records", block.position)

    def _without(self, is_dropped: Callable[[Any], bool]) -> Any:
        """Return the schema without the logical types whose names satisfy `is_dropped`."""

        def strip(node: dict[str, Any]) -> dict[str, Any]:
            name = node.pop("logicalType", None)
            if not isinstance(name, str) or is_dropped(name):
                return node
            return node | {"logicalType": f"aiomr-{name}" if name in _NANOSECONDS else name}

        return json.loads(self._schema_text, object_hook=strip)

    @cached_property
    def _decoding_schema(self) -> bytes:
        """The schema that fastavro decodes with. For a batch, dates and times stay numbers, as Arrow holds them."""
        return json.dumps(self._without(lambda name: self._span.form == "batch" and name != "decimal")).encode()

    @cached_property
    def _arrow_type(self) -> pa.DataType:
        schema = self._schema
        if self._selected:
            fields = {field["name"]: field for field in schema["fields"]}
            schema = schema | {"fields": [fields[name] for name in self._selected]}
        return arrow_types.to_arrow(schema, self._named)

    def _chunk(self, records: list[Any], blocks: list[_Block], before: int) -> Iterator[Chunk]:
        if not records:
            return
        data: Any = records
        if self._span.form == "batch":
            data = pa.array(records, self._arrow_type)
            data = pa.RecordBatch.from_struct_array(data) if self._is_record else data
        elif self._selected:
            data = rows.to_dicts(self._selected, ([record[name] for record in records] for name in self._selected))
        yield Chunk(data, blocks[-1].position + 1, partial(_place, blocks, before))


def _without_default(node: dict[str, Any]) -> dict[str, Any]:
    """Drop a field's default. Reading never uses it, and older writers allowed defaults that fastavro refuses."""
    return {key: value for key, value in node.items() if key != "default"}


def _place(blocks: list[_Block], before: int, index: int) -> str:
    index += before
    for block in blocks:
        if index < block.count:
            break
        index -= block.count
    return f"record {index + 1} of the block at byte {block.position + _SYNC_BYTES}"


def _long(number: int) -> bytes:
    """Encode a number that is not negative as an Avro long."""
    number, encoded = number << 1, bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _sized(data: bytes) -> bytes:
    return _long(len(data)) + data


def _decompressor(codec: str) -> Callable[[bytes, int], bytes]:
    own = {"null": lambda stored, _: stored, "deflate": _decompress_deflate, "snappy": _decompress_snappy}
    return own.get(codec) or codecs.get("zstd" if codec == "zstandard" else codec).decompress


def _decompress_deflate(stored: bytes, limit: int) -> bytes:
    """Unpack a block of raw deflate data, which has no checksum."""
    from isal import isal_zlib

    stream = isal_zlib.decompressobj(-15)
    try:
        data = stream.decompress(stored, limit + 1)
    except isal_zlib.error as error:  # type: ignore[misc]
        raise codecs.Damaged(str(error)) from None
    if len(data) > limit:
        raise codecs.TooLarge
    if not stream.eof:
        raise codecs.Damaged("it is cut short")
    return data


def _decompress_snappy(stored: bytes, limit: int) -> bytes:
    """Unpack a block of raw Snappy data, which is followed by the CRC-32 of the unpacked bytes."""
    import cramjam

    packed = stored[:-4]
    try:
        if cramjam.snappy.decompress_raw_len(packed) > limit:
            raise codecs.TooLarge
        data = bytes(cramjam.snappy.decompress_raw(packed))
    except cramjam.DecompressionError as error:
        raise codecs.Damaged(str(error)) from None
    if zlib.crc32(data).to_bytes(4) != stored[-4:]:
        raise codecs.Damaged("its checksum is wrong")
    return data
