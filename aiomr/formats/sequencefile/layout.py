"""A SequenceFile's header, and its records as columns. `sequencefile` describes the layout."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from aiomr import codecs
from aiomr.columns import arrays
from aiomr.columns.arrays import Column, Vector
from aiomr.errors import InputError, brief
from aiomr.formats.base import Span
from aiomr.formats.containers import Container, grouped
from aiomr.formats.sequencefile import writables

_MAGIC = b"SEQ\x06"
_INT = struct.Struct(">i")
_READ_BYTES = 1 << 18
_CHUNK_RECORDS = 8192
CODEC_CLASSES = {
    "deflate": "org.apache.hadoop.io.compress.DefaultCodec",
    "gzip": "org.apache.hadoop.io.compress.GzipCodec",
    "bzip2": "org.apache.hadoop.io.compress.BZip2Codec",
    "snappy": "org.apache.hadoop.io.compress.SnappyCodec",
    "lz4": "org.apache.hadoop.io.compress.Lz4Codec",
    "zstd": "org.apache.hadoop.io.compress.ZStandardCodec",
    "lzo": "com.hadoop.compression.lzo.LzoCodec",
}
_CODEC_NAMES = {cls.rpartition(".")[2]: name for name, cls in CODEC_CLASSES.items()} | {"DeflateCodec": "deflate"}


def hadoop_codec(name: str, level: int | None = None) -> codecs.Codec:
    """Inside a SequenceFile, these three always have Hadoop's framing."""
    return codecs.get(f"hadoop-{name}" if name in ("snappy", "lz4", "lzo") else name, level)


@dataclass(frozen=True)
class Header:
    key_class: str  # such as "Text". Only a class from outside org.apache.hadoop.io keeps its package
    value_class: str
    compression: str  # "none", "record" or "block"
    codec: str | None
    metadata: dict[str, str]
    sync: bytes

    @property
    def escape(self) -> bytes:
        return _INT.pack(-1) + self.sync

    @classmethod
    def read(cls, container: Container) -> Self:
        def text() -> str:
            if container.file.tell() > container.limit:
                raise container.too_large(0)
            return container.take(_vint(container)).decode(errors="replace")

        magic = container.file.read(len(_MAGIC))
        if magic != _MAGIC:
            is_old = len(magic) == len(_MAGIC) and magic.startswith(b"SEQ")
            raise InputError(
                f"the file is a SequenceFile of version {magic[3]}, and only version 6 can be read"
                if is_old
                else "this is not a SequenceFile: it does not start with 'SEQ'"
            )
        key_class, value_class = (text().removeprefix(writables.PACKAGE) for _ in range(2))
        is_compressed, is_blocked = container.take(2)
        compression, codec = "block" if is_blocked else "record" if is_compressed else "none", None
        if compression != "none" and not (codec := _CODEC_NAMES.get((named := text()).rpartition(".")[2])):
            raise InputError(f"the file's codec, {brief(named)}, is not one of {', '.join(_CODEC_NAMES)}")
        metadata = {text(): text() for _ in range(container.check(*_INT.unpack(container.take(4))))}
        return cls(key_class, value_class, compression, codec, metadata, container.take(16))

    def to_bytes(self) -> bytes:
        def text(value: str) -> bytes:
            return bytes([len(value)]) + value.encode()  # a class name is short, so its VInt is one byte

        classes = text(writables.PACKAGE + self.key_class) + text(writables.PACKAGE + self.value_class)
        flags = bytes([self.compression != "none", self.compression == "block"])
        return (
            _MAGIC + classes + flags + (text(CODEC_CLASSES[self.codec]) if self.codec else b"") + bytes(4) + self.sync
        )


@dataclass
class Records:
    keys: Column  # Text is a string column, whether it is UTF-8 or not
    values: Column
    end: int  # as in a Chunk
    place: Callable[[int], str]


class Reader:
    def __init__(self, container: Container, raw: bool) -> None:
        self._container = container
        self._header = header = Header.read(container)
        if header.codec:
            self._inflate = partial(container.unpack, hadoop_codec(header.codec).decompress)
        for name in (header.key_class, header.value_class):
            if name not in writables.NAMES and not raw:
                raise InputError(f"the Writable {brief(name)} is not known. To get its bytes, pass raw=True")

    def read(self, span: Span) -> Iterator[Records]:
        container = self._container
        first = max(span.start, container.file.tell())
        is_blocked = self._header.compression == "block"
        if span.start and not container.seek_marker(self._header.escape, first, span.end):
            return
        try:
            yield from self._blocks(span) if is_blocked else self._records(span)
        except ValueError as error:
            raise container.damaged(str(error)) from None

    def _blocks(self, span: Span) -> Iterator[Records]:
        container, header = self._container, self._header
        while (position := container.file.tell()) < span.size:
            container.expect(header.escape)  # even beyond the span, since the next one would pass over a damaged escape
            if position >= span.end:
                return
            count, sides = _vint(container), []
            for name in (header.key_class, header.value_class):
                lengths = writables.read_vints(self._inflate(container.take(_vint(container))))
                data = np.frombuffer(self._inflate(container.take(_vint(container))), np.uint8)
                if (
                    len(lengths) != count
                    or not ((lengths >= 0) & (lengths <= len(data))).all()
                    or lengths.sum() != len(data)
                ):
                    raise ValueError("a block's lengths do not fit its data")
                sides.append(_decode(name, data, arrays.offsets_of(lengths)))
            for start in range(0, count, _CHUNK_RECORDS):
                keys, values = (side.slice(start, _CHUNK_RECORDS) for side in sides)
                yield Records(keys, values, position + 1, partial(_place_in_block, position, start))

    def _records(self, span: Span) -> Iterator[Records]:
        file, escape = self._container.file, self._header.escape
        position, wanted = span.start, _READ_BYTES
        while (base := file.tell()) < span.size:
            data = file.read(wanted)
            starts: list[int] = []
            at, is_done = 0, False
            while True:
                at = _walk(data, at, starts)
                if not data.startswith(escape, at) or (is_done := base + at >= span.end):
                    break
                position, at = base + at, at + len(escape)
            file.seek(base + at)
            if starts:
                yield from self._split(data, np.array(starts), base, position + 1)
            if is_done:
                return
            wanted = _READ_BYTES if at else self._size_of_next()

    def _size_of_next(self) -> int:
        """Of a record that is too large for one read, unless something is wrong with it."""
        container = self._container
        start = container.file.tell()
        length, _ = struct.unpack(">ii", container.take(8))
        if length == -1:
            raise container.damaged("a sync marker is missing", start)
        container.check(length)
        container.file.seek(start)
        return 8 + int(length)

    def _split(self, raw: bytes, starts: Vector, base: int, end: int) -> Iterator[Records]:
        header, data = self._header, np.frombuffer(raw, np.uint8)
        lengths, key_lengths = data[starts[:, None] + np.arange(8)].view(">i4").T
        if ((key_lengths < 0) | (key_lengths > lengths)).any():
            raise ValueError("a key is longer than its record")
        if lengths.max() > self._container.limit:
            raise self._container.too_large(base + int(starts[lengths.argmax()]))
        middles, stops = starts + 8 + key_lengths, starts + 8 + lengths
        keys = writables.decode(header.key_class, data, starts + 8, middles)
        done = 0
        for values in self._values(data, middles, stops):
            yield Records(keys.slice(done, len(values)), values, end, partial(_place_at, base + starts[done:]))
            done += len(values)

    def _values(self, data: Vector, starts: Vector, stops: Vector) -> Iterator[Column]:
        """In several columns, if they grow much when they are decompressed."""
        name = self._header.value_class
        if not self._header.codec:
            yield writables.decode(name, data, starts, stops)
            return
        inflated = map(self._inflate, writables.pieces(data, starts, stops).to_pylist())
        for values in grouped(inflated, len, 4 * _READ_BYTES):
            offsets, joined = arrays.spans(arrays.from_bytes(values))
            yield _decode(name, joined, offsets)


def _walk(data: bytes, at: int, starts: list[int]) -> int:
    """Note where each whole record starts, up to an escape or the end. Each length tells where the next one is."""
    length_at, note, last = _INT.unpack_from, starts.append, len(data) - 8
    while at <= last:
        (length,) = length_at(data, at)
        if length < 0 or at + length > last:
            break
        note(at)
        at += length + 8
    return at


def _decode(name: str, data: Vector, offsets: Vector) -> Column:
    return writables.decode(name, data, offsets[:-1], offsets[1:])


def _vint(container: Container) -> int:
    first = container.take(1)
    return int(writables.read_vints(first + container.take(writables.vint_size(first[0]) - 1))[0])


def _place_at(offsets: Vector, index: int) -> str:
    return f"the record at byte {offsets[index]}"


def _place_in_block(position: int, before: int, index: int) -> str:
    return f"record {before + index + 1} of the block at byte {position}"
