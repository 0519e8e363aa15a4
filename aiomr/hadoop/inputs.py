"""Hadoop's input formats. Each decides which files are read, where they are split, and what a mapper sees."""

from __future__ import annotations

import copy
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import TEXT, Column
from aiomr.errors import UsageError
from aiomr.formats.base import Chunk, Format, Pairs, Source, Span
from aiomr.formats.lines.fields import field_text
from aiomr.formats.lines.records import DelimitedReader
from aiomr.formats.splits import Planning, Segment
from aiomr.formats.text import text
from aiomr.hadoop.fields import LONGEST_RECORD, RecordLines, Rows, as_text, lines_of, separator_bytes
from aiomr.hadoop.paths import HadoopSearch
from aiomr.hadoop.properties import Properties
from aiomr.hadoop.s3a import storage_options
from aiomr.job import Program
from aiomr.storage.access import Storage
from aiomr.storage.files import File

_PREFIX = "mapreduce.input.fileinputformat."
_SLOP = 1.1  # a file's last split may be this much larger than the others
_SIZE = re.compile(r"(\d+)([kmgt]?)")

Records = Iterator[tuple[Chunk, Column, Column]]  # keys and values, and the chunk that they came from


class IdentityMapper(Program):
    """Passes on the keys and values of an InputFormat unchanged."""

    form = "batch"

    def __str__(self) -> str:
        return "identity"

    def map(self, chunks: Iterator[Chunk]) -> Pairs:
        for chunk in chunks:
            yield chunk.data.field(0), chunk.data.field(1)


class InputFormat(Source):
    """A source of Hadoop's records, which are pairs. A Command gets them as lines, and IdentityMapper as columns.

    A subclass sets `format` and implements `records`.
    """

    format: Format  # aiomr's format for the same files, which does the reading
    has_offsets_as_keys = False
    ignores_key = False  # whether a Command gets only the values

    def __init__(self, patterns: list[str], properties: Properties) -> None:
        self.storage = Storage(storage_options(properties))
        self._patterns = list(map(self.storage.admit, patterns))
        self._recursive = properties.flag(_PREFIX + "input.dir.recursive")
        self._skip_folders = properties.flag(_PREFIX + "input.dir.nonrecursive.ignore.subdirs")
        self._least_split = max(properties.integer(_PREFIX + "split.minsize"), 1)
        self._maps = max(properties.integer("mapreduce.job.maps"), 1)
        self._block_size = _block_size(properties)
        self._separator = separator_bytes(properties.separator("stream.map.input.field.separator"))
        if properties["stream.map.input.ignoreKey"]:
            self.ignores_key = properties.flag("stream.map.input.ignoreKey")

    def records(self, span: Span) -> Records:
        raise NotImplementedError

    def files(self) -> list[Segment]:
        """Each `-input` is listed by itself, so a file that two of them reach is read twice, as in Hadoop."""
        options = {"recursive": self._recursive, "skip_folders": self._skip_folders}
        listing = self.format.reader()
        listing.storage = storage = copy.copy(self.storage)
        listing.paths = [path for each in self._patterns for path, _ in HadoopSearch(each, storage, **options).files()]
        return listing.files() if listing.paths else []

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        size = max(self._least_split, min(sum(file.size for file in files) // self._maps, self._block_size))

        def largest_first() -> list[list[Segment]]:
            segments = (segment for file in files for segment in self.cut(file, size))
            return [[segment] for segment in sorted(segments, key=lambda segment: segment.start - segment.end)]

        yield await planning.in_thread(largest_first)

    def cut(self, file: Segment, size: int) -> Iterator[Segment]:
        """Cut one file into splits of about `size` bytes."""
        start = 0
        while file.divisible and (file.size - start) / size > _SLOP:
            yield replace(file, start=start, end=(start := start + size))
        yield replace(file, start=start)

    def read(self, span: Span) -> Iterator[Chunk]:
        for chunk, keys, values in self.records(span):
            if span.form == "batch":
                data = objects.tuples([keys, values])
            elif self.ignores_key:
                data = RecordLines(arrays.spans(arrays.join(as_text(values), b"\n"))[1].tobytes(), len(values))
            else:
                data = RecordLines(bytes(lines_of(keys, values, self._separator)), len(values))
            yield Chunk(data, chunk.end, chunk.place)


class TextInputFormat(InputFormat):
    """The key is a line's byte offset, and the value is the line."""

    has_offsets_as_keys = ignores_key = True
    format: text

    def __init__(self, patterns: list[str], properties: Properties) -> None:
        super().__init__(patterns, properties)
        self.format = text(max_record_size=LONGEST_RECORD)
        self._delimiter = field_text(properties["textinputformat.record.delimiter"])

    def cut(self, file: Segment, size: int) -> Iterator[Segment]:
        return super().cut(replace(file, divisible=False) if self._delimiter else file, size)

    def read(self, span: Span) -> Iterator[Chunk]:
        if span.form == "lines" and self.ignores_key and not self._delimiter:
            return self.format.read(span)
        return super().read(span)

    def records(self, span: Span) -> Records:
        if self._delimiter:
            yield from self._delimited(span)
            return
        for chunk in self.format.lines(span).chunks(lambda lines: arrays.from_terminated(TEXT, lines, b"\n")):
            yield chunk, arrays.from_numpy(np.array(chunk.offsets(), np.int64)), chunk.data

    def _delimited(self, span: Span) -> Records:
        """Read a whole file, in which only `textinputformat.record.delimiter` ends a record."""
        option = "textinputformat.record.delimiter"
        reader = DelimitedReader(self.format, span, self._delimiter, is_exact=True, option=option)
        for block in reader.blocks():
            offsets = arrays.from_numpy(reader.starts())
            yield Chunk(None, block.end, block.place), offsets, arrays.from_bytes(block.records, TEXT)


class KeyValueTextInputFormat(InputFormat):
    """Each line is cut into key and value at its first separator."""

    format: text

    def __init__(self, patterns: list[str], properties: Properties) -> None:
        super().__init__(patterns, properties)
        self.format = text(max_record_size=LONGEST_RECORD)
        separator = properties.separator("mapreduce.input.keyvaluelinerecordreader.key.value.separator")
        self._between = separator_bytes(separator)[:1]  # Hadoop uses only the first byte

    def records(self, span: Span) -> Records:
        for chunk in self.format.lines(span).chunks(bytes):
            yield chunk, *Rows.of_lines(chunk.data, self._between).cut(1)


class NLineInputFormat(TextInputFormat):
    """Each split has a fixed number of lines."""

    ignores_key = False

    def __init__(self, patterns: list[str], properties: Properties) -> None:
        super().__init__(patterns, properties)
        self._delimiter = b""
        self._lines = properties.integer("mapreduce.input.lineinputformat.linespermap", least=1)

    def cut(self, file: Segment, size: int) -> Iterator[Segment]:
        if not self.format.is_plain(File(file.path)):
            raise UsageError(f"NLineInputFormat cannot split {file.path}, which is compressed. Unpack it first")
        chunks = self.format.lines(Span(file.path, file.size, 0, file.size, "lines")).chunks(bytes)
        starts = list(islice((offset for chunk in chunks for offset in chunk.offsets()), 0, None, self._lines))
        for start, stop in zip(starts, [*starts[1:], file.size]):
            yield replace(file, start=max(start - 1, 0), end=max(stop - 1, 1), detail=(start, stop))

    def read(self, span: Span) -> Iterator[Chunk]:
        return InputFormat.read(self, span)  # TextInputFormat's shortcut would bypass `records`

    def records(self, span: Span) -> Records:
        # An empty first line has the same position as the second line, so a span alone cannot tell them apart.
        # `cut` therefore puts the split's exact byte offsets in `detail`.
        for chunk, offsets, lines in super().records(span):
            own = slice(*arrays.to_numpy(offsets).searchsorted(span.detail).tolist())
            yield chunk, offsets[own], lines[own]


def _block_size(properties: Properties) -> int:
    name = "dfs.blocksize" if "dfs.blocksize" in properties else "fs.local.block.size"
    if not (size := _SIZE.fullmatch(properties[name].strip().lower())):
        raise UsageError(f"{name} must be a size such as 134217728 or 128m, not {properties[name]!r}")
    return int(size[1]) << 10 * ["", "k", "m", "g", "t"].index(size[2])
