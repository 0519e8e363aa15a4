"""Text files: a record is a line, several or a whole file, and a pair is written as fields between tabs."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, Unpack

from aiomr.columns import arrays
from aiomr.errors import UsageError, brief
from aiomr.formats.base import BadRecord, Chunk, Pairs, PathArgument, Span
from aiomr.formats.lines.fields import tab_separated
from aiomr.formats.lines.format import StreamFormat, StreamOptions
from aiomr.formats.lines.reader import with_lf
from aiomr.formats.lines.records import (
    DelimitedReader,
    RecordBlock,
    StartedReader,
    after_last_delimiter,
    before_last_start,
)
from aiomr.formats.lines.sharing import Cutter
from aiomr.formats.whole import WHOLE_FILE, joined
from aiomr.halving import in_halves
from aiomr.storage.files import File


class text(StreamFormat):
    """Text files, as a source or as an output. A plain path given to a job stands for this format.

    As a source, each record is a line without its ending. As an output, each pair is a line: the key and the value
    with a tab between them, and a further field for each item of a tuple.

    Args:
        paths: Files, folders or globs to read, or the one folder to write.
        delimiter: For a source, the text that ends each record, such as "\\n\\n" for paragraphs. Line endings count
            as LF, unless the delimiter holds a CR.
        record_start: For a source, a regular expression. Each line whose start it matches begins a record, which
            goes on up to the next such line. Any lines before the first match are one record.
        whole_files: Whether each file is one record, a `str` with LF endings.
        encoding: Any of Python's text encodings. The default is "utf-8", and it is never guessed.
        errors: What to do with text that does not decode or encode, as for `open`. By default it is an error.
        codec: For an output, its compression, such as "gzip". For a source, it overrides the files' extensions,
            and "none" reads a file as it is.
        level: The codec's compression level, for an output.
        max_record_size: The longest record that may be read. The default is "64MB".
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        aiomr.run_sync(job, aiomr.text("logs/*.gz", encoding="cp1252"), output=aiomr.text("counts", codec="zstd"))
    """

    def __init__(
        self,
        *paths: PathArgument,
        delimiter: str | None = None,
        record_start: str | re.Pattern[str] | None = None,
        whole_files: bool = False,
        **options: Unpack[StreamOptions],
    ) -> None:
        super().__init__(*paths, **options)
        if (delimiter is not None) + (record_start is not None) + bool(whole_files) > 1:
            raise UsageError("delimiter=, record_start= and whole_files= each say what a record is, so give only one")
        if delimiter is not None and not (isinstance(delimiter, str) and delimiter):
            raise UsageError(f"delimiter= is the text that ends a record, such as '\\n\\n', not {brief(delimiter)}")
        self.whole_files = whole_files
        self._delimiter = None if delimiter is None else self.searchable(delimiter)
        self._record_start = None if record_start is None else _compiled(record_start)

    def splittable(self, path: File) -> bool:
        return super().splittable(path) and not self.whole_files

    def may_grow(self, path: File) -> bool:
        return super().may_grow(path) and not self.whole_files and (self._delimiter or b"\n").endswith(b"\n")

    @property
    def can_share(self) -> bool:
        return super().can_share and not self.whole_files

    def cutter(self, span: Span) -> Cutter:
        if self._delimiter:
            return partial(after_last_delimiter, self._delimiter)
        return partial(before_last_start, self, self._record_start) if self._record_start else super().cutter(span)

    def read(self, span: Span) -> Iterator[Chunk]:
        if self.whole_files:
            return self._whole_file(span)
        if self._delimiter:
            blocks = DelimitedReader(self, span, self._delimiter, is_exact=b"\r" in self._delimiter).blocks()
            return (chunk for block in blocks for chunk in self._decoded(block, span))
        if self._record_start:
            blocks = StartedReader(self, span, self._record_start).blocks()
            return (chunk for block in blocks for chunk in self._decoded(block, span))
        parsers: dict[str, Callable[[bytes], Any]] = {"records": self._records, "batch": self._batch, "lines": bytes}
        return self.lines(span).chunks(parsers[span.form])

    def _records(self, data: bytes) -> list[str]:
        lines = self.decode(data).split("\n")
        lines.pop()
        return lines

    def _batch(self, data: bytes) -> arrays.Column:
        return arrays.from_terminated(arrays.TEXT, self.to_utf8(data), b"\n")

    def _decoded(self, block: RecordBlock, span: Span) -> Iterator[Chunk]:
        """Yield a block's records in the form that the mapper takes, and reject those that do not decode."""

        def chunk(indices: range) -> Chunk:
            records = block.records[indices.start : indices.stop]
            is_ascii = self.is_utf8 and all(map(bytes.isascii, records))
            if span.form == "batch":
                data = arrays.from_bytes(records if is_ascii else list(map(self.to_utf8, records)), arrays.TEXT)
            else:
                data = list(map(bytes.decode if is_ascii else self.decode, records))
            positions = block.positions if len(records) == len(block.records) else None
            return Chunk(data, block.end, lambda index: block.place(indices[index]), positions)

        def reject(index: int, error: Exception) -> None:
            span.reject(BadRecord(block.place(index), block.records[index], str(error)))

        return in_halves(range(len(block.records)), chunk, reject, ValueError)

    def _whole_file(self, span: Span) -> Iterator[Chunk]:
        place, data = WHOLE_FILE, self._contents(span)
        try:
            records = (
                arrays.from_bytes([self.to_utf8(data)]).view(arrays.TEXT)
                if span.form == "batch"
                else [self.decode(data)]
            )
        except ValueError as error:
            span.reject(BadRecord(place, data[:200], str(error)))
        else:
            yield Chunk(records, span.end, lambda _: place)

    def _contents(self, span: Span) -> bytes:
        data = joined((piece.data for piece in self.pieces(span)), self.max_record_size)
        return with_lf(data).removeprefix(BOM_UTF8)

    def write(self, path: File, pairs: Pairs) -> None:
        if self._delimiter or self._record_start:
            raise UsageError("delimiter= and record_start= are for reading. A text output ends each record with LF")
        self.write_part(path, starmap(tab_separated, pairs))


def _compiled(record_start: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(source := getattr(record_start, "pattern", record_start), str) or not source:
        raise UsageError(f"record_start= is a regular expression for text, such as r'\\d+-', not {brief(record_start)}")
    try:
        return re.compile(record_start)
    except re.error as error:
        raise UsageError(f"record_start={brief(record_start)} is not a regular expression: {error}") from None
