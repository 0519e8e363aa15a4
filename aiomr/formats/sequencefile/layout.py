"""Reads a SequenceFile's header, and its records as columns. The docstring of `format.py` describes the layout."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from aiomr import codecs
from aiomr.codecs.hadoop import CODEC_FOR_CLASS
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
# A SequenceFile always uses Hadoop's framing, so its codecs go without the "hadoop-" prefix, and lzop is not one.
_NAME_FOR_CLASS = {cls: name.removeprefix("hadoop-") for cls, name in CODEC_FOR_CLASS.items() if name != "lzo"}
CODEC_CLASSES = {name: cls for cls, name in _NAME_FOR_CLASS.items()}
_CODEC_NAMES = {cls.rpartition(".")[2]: name for cls, name in _NAME_FOR_CLASS.items()}  # without the package


def hadoop_codec(name: str, level: int | None = None) -> codecs.Codec:
    """Return the codec that a name such as "snappy" stands for inside a SequenceFile."""
    return codecs.get(CODEC_FOR_CLASS[CODEC_CLASSES[name]], level)


@dataclass(frozen=True)
class Header:
    """What a SequenceFile states before its records."""

    key_class: str  # such as "Text". Only a class from outside org.apache.hadoop.io keeps its package
    value_class: str
    compression: str  # "none", "record" or "block"
    codec: str | None
    metadata: dict[str, str]
    sync: bytes

    @property
    def escape(self) -> bytes:
        """The sync marker as it appears between records, after a length of -1."""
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
    """Some consecutive records, as two columns. `end` and `place` mean the same as in a Chunk."""

    keys: Column  # Text is a string column, whether it is UTF-8 or not
    values: Column
    end: int
    place: Callable[[int], str]


class SequenceReader:
    """Reads a span of a file. With `raw`, a Writable of an unknown class is read as bytes instead of refused."""

    def __init__(self, container: Container, raw: bool) -> None:
        self._container = container
        self.header = header = Header.read(container)
        if header.codec:
            self._decompress = partial(container.unpack, hadoop_codec(header.codec).decompress)
        for name in (header.key_class, header.value_class):
            if name not in writables.NAMES and not raw:
                raise InputError(f"the Writable {brief(name)} is not known. To get its bytes, pass raw=True")

    def read(self, span: Span) -> Iterator[Records]:
        container = self._container
        first = max(span.start, container.file.tell())
        is_blocked = self.header.compression == "block"
        if span.start and not container.seek_marker(self.header.escape, first, span.end):
            return
        try:
            yield from self._blocks(span) if is_blocked else self._records(span)
        except ValueError as error:
            raise container.damaged(str(error)) from None

    def _blocks(self, span: Span) -> Iterator[Records]:
        container, header = self._container, self.header
        while (position := container.file.tell()) < span.size:
            # Check the first escape beyond the span too. If it is damaged, the next task will silently scan past it.
            container.expect(header.escape)
            if position >= span.end:
                return
            count, sides = _vint(container), []
            for name in (header.key_class, header.value_class):
                lengths = writables.read_vints(self._decompress(container.take(_vint(container))))
                data = np.frombuffer(self._decompress(container.take(_vint(container))), np.uint8)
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
        file, escape = self._container.file, self.header.escape
        position, wanted = span.start, _READ_BYTES
        while (base := file.tell()) < span.size:
            data = file.read(wanted)
            starts: list[int] = []
            at, is_done = 0, False
            while True:
                at = _scan_records(data, at, starts)
                if not data.startswith(escape, at) or (is_done := base + at >= span.end):
                    break
                position, at = base + at, at + len(escape)
            file.seek(base + at)
            if starts:
                yield from self._decode_records(data, np.array(starts), base, position + 1)
            if is_done:
                return
            wanted = _READ_BYTES if at else self._size_of_next()

    def _size_of_next(self) -> int:
        """Return the size of the next record, which did not fit in one read. Raise if its length cannot be right."""
        container = self._container
        start = container.file.tell()
        length, _ = struct.unpack(">ii", container.take(8))
        if length == -1:
            raise container.damaged("a sync marker is missing", start)
        container.check(length)
        container.file.seek(start)
        return 8 + int(length)

    def _decode_records(self, raw: bytes, starts: Vector, base: int, end: int) -> Iterator[Records]:
        """Decode the records that begin at `starts` in `raw`, which was read from the offset `base`."""
        header, data = self.header, np.frombuffer(raw, np.uint8)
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
        """Yield the values as one column, or as several if they grow much when they are decompressed."""
        name = self.header.value_class
        if not self.header.codec:
            yield writables.decode(name, data, starts, stops)
            return
        unpacked = map(self._decompress, writables.pieces(data, starts, stops).to_pylist())
        for values in grouped(unpacked, len, 4 * _READ_BYTES):
            offsets, joined = arrays.spans(arrays.from_bytes(values))
            yield _decode(name, joined, offsets)


def _scan_records(data: bytes, at: int, starts: list[int]) -> int:
    """Append each whole record's offset to `starts`, up to an escape or the end. Return where the scan stopped."""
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
