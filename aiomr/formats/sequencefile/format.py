"""The `sequencefile` format, and the writing of its files. In this layout, integers are big-endian.

    file   = "SEQ\\x06" key_class:Text value_class:Text compressed:u8 blocked:u8 [codec:Text]
             count:i32 (Text Text)[count] sync[16] (escape | record)*      or, if blocked, (escape block)*
    escape = -1:i32 sync
    record = length:i32 key_length:i32 key value      under RECORD compression, the value is a codec's stream
    block  = records:VInt, then four codec streams, each after its size as a VInt:
             the keys' lengths as VInts, the keys, the values' lengths, the values

A record's position is that of the last escape before it, or 0 if there is none.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, starmap
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from aiomr.columns import arrays, batches, foreign, objects
from aiomr.columns.arrays import BYTES, TEXT, Column
from aiomr.columns.collect import to_column
from aiomr.errors import OutputError, UsageError, brief
from aiomr.formats.base import BadRecord, Chunk, Format, Pairs, PathArgument, Span
from aiomr.formats.containers import Container, grouped
from aiomr.formats.lines.fields import may_hide_tuples
from aiomr.formats.records import as_column, is_pair
from aiomr.formats.sequencefile import writables
from aiomr.formats.sequencefile.layout import CODEC_CLASSES, Header, Records, SequenceReader, hadoop_codec
from aiomr.halving import in_halves
from aiomr.shuffle.block import PairBlock
from aiomr.sizes import parse_size
from aiomr.storage.access import StorageOptions
from aiomr.storage.files import File

_SYNC_INTERVAL = 100_000
_BLOCK_BYTES = 1_000_000


class sequencefile(Format):
    """Hadoop's SequenceFiles, as a job's source or output.

    A mapper gets each record as a (key, value) tuple, and a batch mapper gets a RecordBatch with the columns key and
    value. Files split between tasks.

    Args:
        *paths: The files, folders or globs to read, or the one folder to write.
        errors: For a source, what to do with Text that is not UTF-8, as for `open`. By default it is a bad record.
        raw: For a source, whether to give a Writable of an unknown class as its bytes, instead of refusing the file.
        key_class: For an output, the Writable class of the keys, such as "Text" or "IntWritable". By default it
            follows from their type.
        value_class: The same for the values.
        codec: For an output, "deflate", "gzip", "bzip2", "snappy", "lz4", "lzo" or "zstd". The default is none.
        compression: For an output, "block", "record" or "none". With a codec, the default is "block".
        level: For an output, the codec's compression level.
        max_record_size: For a source, the largest record or block to read, both stored and unpacked, in bytes or as
            text.
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        totals = aiomr.Job(lambda pair: [pair], aiomr.Sum())
        await aiomr.run(totals, aiomr.sequencefile("counts"), output=aiomr.sequencefile("totals", codec="zstd"))
    """

    def __init__(
        self,
        *paths: PathArgument,
        errors: str = "strict",
        raw: bool = False,
        key_class: str | None = None,
        value_class: str | None = None,
        codec: str | None = None,
        compression: str | None = None,
        level: int | None = None,
        max_record_size: int | str = "64MB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(*paths, storage_options=storage_options)
        self.errors, self.raw, self.level, self.max_record_size = errors, raw, level, parse_size(max_record_size)
        self.classes = [name and name.removeprefix(writables.PACKAGE) for name in (key_class, value_class)]
        for name in self.classes:
            if name is not None and name not in writables.NAMES:
                raise UsageError(f"{name!r} cannot be written. Choose one of: {', '.join(writables.NAMES)}")
        codec = None if codec is None or codec.lower() == "none" else codec.lower().removeprefix("hadoop-")
        self.compression = (compression or ("block" if codec else "none")).lower()
        if self.compression not in ("none", "record", "block"):
            raise UsageError(f'compression= is "none", "record" or "block", not {compression!r}')
        self.codec = None if self.compression == "none" else codec or "deflate"
        if self.codec and self.codec not in CODEC_CLASSES:
            raise UsageError(f"a SequenceFile has no codec {codec!r}. Choose one of: {', '.join(CODEC_CLASSES)}")
        if self.codec:
            hadoop_codec(self.codec, level)

    def splittable(self, path: File) -> bool:
        return True

    def header(self, path: str | os.PathLike[str]) -> Header:
        """Read a file's classes, compression and metadata.

        Args:
            path: The file. It need not be one of this format's own paths.

        Example:
            assert aiomr.sequencefile().header("totals/part-00000").key_class == "Text"
        """
        return self._header(self.storage.file(self.storage.admit(os.fspath(path))))

    def _header(self, path: File) -> Header:
        with path.open() as file:
            return Header.read(Container(file, path.size(), self.max_record_size))

    def read(self, span: Span) -> Iterator[Chunk]:
        with span.file.open() as file:
            for records in SequenceReader(Container(file, span.size, self.max_record_size), self.raw).read(span):
                yield from self._chunks(records, span)

    def _chunks(self, records: Records, span: Span) -> Iterator[Chunk]:
        """Yield the records as chunks. Reject each one whose Text does not decode."""
        sides = records.keys, records.values

        def convert(rows: range) -> Chunk:
            keys, values = (self._convert(side[rows.start : rows.stop], span) for side in sides)
            data = (
                pa.record_batch([keys, values], ["key", "value"]) if span.form == "batch" else list(zip(keys, values))
            )
            return Chunk(data, records.end, lambda index: records.place(rows.start + index))

        def reject(row: int, error: Any) -> None:
            pair = tuple(objects.to_list(side[row : row + 1])[0] for side in sides)
            problem = f"its Text is not UTF-8 ({error.reason}). Pass errors='replace' to read it anyway"
            span.reject(BadRecord(records.place(row), pair, problem))

        return in_halves(range(len(records.keys)), convert, reject, UnicodeError)

    def _convert(self, column: Column, span: Span) -> Any:
        if column.type == TEXT and self.errors != "surrogateescape" and not batches.is_utf8(column):
            column = objects.from_scalars(
                [each.decode("utf-8", self.errors) for each in column.view(BYTES).to_pylist()], str
            )
        return column if span.form == "batch" else objects.to_list(column)

    def write(self, path: File, pairs: Pairs) -> None:
        pairs = ((_plain(keys), _plain(values)) for keys, values in starmap(_as_pairs, pairs))
        block = next(pairs, None)
        if block is None and not all(self.classes):
            return  # A guessed class might differ from the other parts', and Hadoop would then refuse the folder.
        classes = [name or _class_for(block[side]) for side, name in enumerate(self.classes)]  # type: ignore[index]

        def needed() -> list[str]:
            """Return the classes that hold the current block too. Only an inferred LongWritable can widen."""
            return [
                _common_class({own, _class_for(column)}) if own == "LongWritable" and not given else own
                for own, given, column in zip(classes, self.classes, block or ())
            ]

        def blocks_that_fit() -> Pairs:
            nonlocal block
            while block is not None and needed() == classes:
                yield block
                block = next(pairs, None)

        self._write(path, classes, blocks_that_fit())
        while block is not None:  # A float has come after ints, so what was written must become doubles.
            classes = needed()
            self._rewrite(path, classes, blocks_that_fit())

    def reconcile(self, parts: Sequence[File]) -> None:
        """Give all parts the same classes, by rewriting ints as doubles where other parts have floats."""
        if all(self.classes):
            return
        found = {part: [header.key_class, header.value_class] for part in parts for header in [self._header(part)]}
        classes = [_common_class(set(side)) for side in zip(*found.values())]
        for part, own in found.items():
            if own != classes:
                self._rewrite(part, classes, iter(()))

    def _rewrite(self, path: File, classes: list[str], more: Pairs) -> None:
        """Write a part again with other classes, and with some more pairs at its end."""
        size, source = path.size(), sequencefile(errors="surrogateescape", max_record_size=sys.maxsize // 2)
        chunks = source.read(Span(path, size, 0, size, "batch"))
        with path.replacement() as new:
            self._write(new, classes, chain(((each.data[0], each.data[1]) for each in chunks), more))

    def _write(self, path: File, classes: list[str], blocks: Pairs) -> None:
        key_class, value_class = classes
        header = Header(key_class, value_class, self.compression, self.codec, {}, os.urandom(16))
        compress = hadoop_codec(self.codec, self.level).compress if self.codec else None
        encoded = (
            (writables.encode(key_class, keys), writables.encode(value_class, values)) for keys, values in blocks
        )
        with path.create() as file:
            file.write(header.to_bytes())
            if compress and self.compression == "block":
                _write_blocks(file, header.escape, compress, encoded)
            else:
                _write_records(file, header.escape, compress, encoded)


def _as_pairs(keys: Column | None, values: Column) -> tuple[Column, Column]:
    """Return a block as pairs. A record that is not one becomes a value with the key None, as is usual in Hadoop."""
    if keys is not None:
        return keys, values
    records = as_column(keys, values)
    if objects.class_of(records) is tuple and records.type.num_fields == 2:
        return records.field(0), records.field(1)
    if not may_hide_tuples(records):
        return pa.nulls(len(records)), records
    firsts, seconds = zip(*(record if is_pair(record) else (None, record) for record in objects.iterate(records)))
    return to_column(firsts), to_column(seconds)


def _plain(column: Column) -> Column:
    """Return the column with Python's numbers in place of NumPy's."""
    if not may_hide_tuples(column):
        return column
    return to_column(
        foreign.from_numpy(item) if isinstance(item, np.number | np.bool_) else item for item in objects.iterate(column)
    )


def _class_for(column: Column) -> str:
    kinds = {part.type for part in objects.variants(column)[1] if len(part)}
    kind = pa.float64() if kinds == {pa.int64(), pa.float64()} else kinds.pop() if len(kinds) == 1 else None
    if kind not in writables.NAME_FOR:
        raise OutputError(
            f"no Writable holds {brief(objects.to_list(column[:12]))}. Convert them, or write them as text "
            "with key_class='Text' or value_class='Text'"
        )
    return writables.NAME_FOR[kind]


def _common_class(names: set[str]) -> str:
    if len(names) > 1 and names != {"LongWritable", "DoubleWritable"}:
        raise OutputError(
            f"the pairs need both {' and '.join(sorted(names)[:2])}, but an output has one class for its keys and one "
            "for its values. Give each one type, or write them as text with key_class='Text' or value_class='Text'"
        )
    return min(names)  # which is DoubleWritable, if there are two


def _write_records(file: BinaryIO, escape: bytes, compress: Callable[[bytes], bytes] | None, encoded: Pairs) -> None:
    unsynced = 0
    for keys, values in encoded:
        if compress:
            values = arrays.from_bytes(list(map(compress, values.to_pylist())))
        key_lengths = writables.lengths_of(keys)
        lengths = map(writables.big_endian, (key_lengths + writables.lengths_of(values), key_lengths))
        offsets, data = arrays.spans(arrays.join(*lengths, keys, values))
        start = 0
        while start < len(data):
            if unsynced >= _SYNC_INTERVAL:
                file.write(escape)
                unsynced = 0
            stop = int(offsets[min(int(offsets.searchsorted(start + _SYNC_INTERVAL - unsynced)), len(keys))])
            file.write(data[start:stop].data)
            unsynced, start = unsynced + stop - start, stop


def _write_blocks(file: BinaryIO, escape: bytes, compress: Callable[[bytes], bytes], encoded: Pairs) -> None:
    def vints(numbers: Any) -> bytes:
        return arrays.spans(writables.to_vints(np.asarray(numbers)))[1].tobytes()

    pieces = (piece for keys, values in encoded for piece in PairBlock(keys, values).pieces(_BLOCK_BYTES // 4))
    for group in grouped(pieces, lambda piece: piece.nbytes, _BLOCK_BYTES):
        block = PairBlock.concat(group).pairs()
        file.write(escape + vints([len(block[0])]))
        for side in block:
            for part in (vints(writables.lengths_of(side)), arrays.spans(side)[1].tobytes()):
                stored = compress(part)
                file.write(vints([len(stored)]) + stored)
