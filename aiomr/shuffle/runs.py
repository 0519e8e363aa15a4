"""Run files: blocks of pairs, ordered by partition and then by key, with an index.

The layout is in docs/architecture.md. A missing, cut or damaged run raises CorruptRun.

A reader holds no descriptor between blocks, so no merge can run into the limit on open files.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from aiomr import codecs
from aiomr.columns import arrays, objects
from aiomr.columns.arrays import DTYPES, NONE, PICKLED, STRINGS, Column
from aiomr.errors import CorruptRun
from aiomr.shuffle.block import PairBlock

_CRC = struct.Struct("<I")
_HEAD = struct.Struct("<BQ")
_FOOTER = struct.Struct("<Q4s")
_MAGIC = b"AMR1"
FIRST_BYTES = 512
_TYPES = {str(kind): kind for kind in (*STRINGS, *DTYPES, NONE, arrays.BOOL)}
_NAMES = {kind: name for name, kind in _TYPES.items()}


class Entry(NamedTuple):
    """Describes one block in the index of a run."""

    partition: int
    offset: int
    length: int
    size: int  # the bytes of the body once it is decompressed
    records: int
    first: bytes  # the start of its first sort bytes, if it follows another block of its partition


def _dump(column: Column) -> list[Any]:
    if isinstance(column, pa.RecordBatch):  # rows in a Result, which keep their exact schema
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, column.schema) as writer:
            writer.write_batch(column)
        return ["batch", memoryview(sink.getvalue())]
    if isinstance(column, pa.StructArray):
        return ["struct", [field.name for field in column.type], *map(_dump, objects.fields(column))]
    if isinstance(column, pa.UnionArray):
        codes, parts = objects.variants(column)
        return ["union", codes.data, *map(_dump, parts)]
    kind = column.type
    buffers = arrays.spans(column) if kind in STRINGS else () if kind == NONE else (arrays.to_numpy(column),)
    return [_NAMES[kind], len(column), *(buffer.view(np.uint8).data for buffer in buffers)]


def _load(dumped: list[Any]) -> Column:
    name, detail, *rest = dumped
    if name == "batch":
        return pa.ipc.open_stream(detail).read_next_batch()
    if name == "struct":
        return pa.StructArray.from_arrays([_load(field) for field in rest], detail)
    if name == "union":
        return objects.mixed(np.frombuffer(detail, np.int8), [_load(part) for part in rest])
    kind = _TYPES[name]
    if kind in STRINGS:
        return arrays.from_spans(kind, np.frombuffer(rest[0], np.int64 if kind == PICKLED else np.int32), rest[1])
    if kind == NONE:
        return pa.nulls(detail)
    return arrays.from_numpy(np.frombuffer(rest[0], DTYPES.get(kind, bool)), kind)


class RunWriter:
    """Writes one run. Leaving its `with` block without an error completes the file."""

    def __init__(self, path: str, codec: str = "none", *, is_sorted: bool = False) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self.size = 0
        self.digest = 0  # a checksum of everything written
        self._is_sorted = is_sorted
        self._codec_name = codec
        self._codec = None if codec == "none" else codecs.get(codec)
        self._packer = msgpack.Packer(autoreset=False)
        self._file = open(path, "wb")  # noqa: SIM115 - closed in __exit__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._file:
            if error is None:
                index_offset = self.size
                self._write_frame([self._codec_name, self.entries], None)
                self.size += self._file.write(_FOOTER.pack(index_offset, _MAGIC))

    def write(self, block: PairBlock, partition: int = 0) -> None:
        offset = self.size
        bounds = None if block.bounds is None else block.bounds.astype(np.int32).data.cast("B")
        sort_bytes = None if block.sort_bytes is None else _dump(block.sort_bytes)
        content = [_dump(block.keys), _dump(block.values), bounds, sort_bytes, block.continues]
        size = self._write_frame(content, self._codec)
        follows = self._is_sorted and self.entries and self.entries[-1].partition == partition
        first = block.order_at(0)[:FIRST_BYTES] if follows else b""
        self.entries.append(Entry(partition, offset, self.size - offset, size, len(block.values), first))

    def _write_frame(self, content: list[Any], codec: codecs.Codec | None) -> int:
        self._packer.reset()
        self._packer.pack(content)
        with self._packer.getbuffer() as raw:
            squeezed = codec.compress(bytes(raw)) if codec else raw
            packed = len(squeezed) < len(raw) * 7 // 8  # a smaller saving is not worth the time to decompress
            head, body = _HEAD.pack(packed, len(raw)), squeezed if packed else raw
            crc = _CRC.pack(crc32(body, crc32(head)))
            self.size += self._file.write(crc + head) + self._file.write(body)
            self.digest = crc32(crc, self.digest)
            return len(raw)


@dataclass
class Run:
    """Some blocks of one run file, and the range `low <= sort bytes < high` to read from them."""

    path: str
    codec: str
    entries: list[Entry]
    low: bytes | None = None
    high: bytes | None = None
    is_temporary: bool = False  # made by the merge that reads it
    index_offset: int = 0

    @classmethod
    def open(cls, path: str, partition: int | None = None) -> Run:
        """Read a run's index, and keep the blocks of one partition or of all."""
        try:
            size = os.path.getsize(path)
        except FileNotFoundError:
            raise CorruptRun(path, "is missing") from None
        footer = _read(path, max(size - _FOOTER.size, 0), _FOOTER.size)
        index_offset, magic = _FOOTER.unpack(footer)
        if magic != _MAGIC or index_offset + _CRC.size + _HEAD.size > size - _FOOTER.size:
            raise CorruptRun(path, "is cut short")
        codec, entries = _read_frame(path, index_offset, size - _FOOTER.size - index_offset, "none")
        if partition is not None:
            start, stop = (bisect_left(entries, [number]) for number in (partition, partition + 1))
            entries = entries[start:stop]
        return cls(path, codec, list(map(Entry._make, entries)), index_offset=index_offset)

    @property
    def size(self) -> int:
        return sum(entry.length for entry in self.entries)

    def partition(self, number: int) -> Run:
        return Run(self.path, self.codec, [entry for entry in self.entries if entry.partition == number])

    def between(self, low: bytes | None, high: bytes | None) -> Run:
        """Restrict the run to the range `low <= sort bytes < high`.

        The bounds are at most FIRST_BYTES long, so a shortened `Entry.first` compares with them as the whole would.
        """
        firsts = [entry.first for entry in self.entries]
        start = 0 if low is None else max(bisect_left(firsts, low) - 1, 0)
        stop = len(firsts) if high is None else bisect_left(firsts, high)
        return replace(self, entries=self.entries[start:stop], low=low, high=high)

    def read(self, entry: Entry) -> PairBlock:
        """Read one block, and return the part of it that lies in the range. That part may be empty."""
        keys, values, bounds, sort_bytes, continues = _read_frame(self.path, entry.offset, entry.length, self.codec)
        bounds = None if bounds is None else np.frombuffer(bounds, np.int32).astype(np.int64)
        block = PairBlock(_load(keys), _load(values), bounds, sort_bytes and _load(sort_bytes), continues)
        groups, start, stop = range(len(block)), 0, len(block)
        if self.low is not None and entry is self.entries[0]:
            start = bisect_left(groups, self.low, key=block.order_at)
        if self.high is not None and entry is self.entries[-1]:
            stop = bisect_left(groups, self.high, start, key=block.order_at)
        return block.slice(start, stop)

    def blocks(self) -> Iterator[PairBlock]:
        return filter(len, map(self.read, self.entries))


def _read(path: str, offset: int, length: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), length, offset)
    except FileNotFoundError:
        raise CorruptRun(path, "is missing") from None
    if len(data) < length:
        raise CorruptRun(path, "is cut short")
    return data


def _read_frame(path: str, offset: int, length: int, codec: str) -> Any:
    frame = memoryview(_read(path, offset, length))
    if _CRC.unpack_from(frame)[0] != crc32(frame[_CRC.size :]):
        raise CorruptRun(path, f"is damaged in the block at byte {offset}")
    packed, size = _HEAD.unpack_from(frame, _CRC.size)
    body = frame[_CRC.size + _HEAD.size :]
    return msgpack.unpackb(codecs.get(codec).decompress(bytes(body), size) if packed else body)
