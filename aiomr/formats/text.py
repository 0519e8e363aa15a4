"""Text files: a record is a line, or a whole file, and a pair is written as fields between tabs."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, Unpack

from aiomr.columns import arrays
from aiomr.errors import InputError
from aiomr.formats.base import BadRecord, Chunk, Pairs, PathArgument, Span
from aiomr.formats.lines.fields import tab_separated
from aiomr.formats.lines.format import StreamFormat, StreamOptions
from aiomr.formats.lines.reader import with_lf
from aiomr.sizes import format_size
from aiomr.storage.files import File


class text(StreamFormat):
    """Text files, as a source or as an output. A plain path given to a job stands for this format.

    As a source, each record is a line without its ending. As an output, each pair is a line: the key and the value
    with a tab between them, and a further field for each item of a tuple.

    Args:
        paths: Files, folders or globs to read, or the one folder to write.
        whole_files: Whether each file is one record, a `str` with LF endings.
        encoding: Any of Python's text encodings. The default is "utf-8", and it is never guessed.
        errors: What to do with text that does not decode or encode, as for `open`. By default it is an error.
        codec: For an output, its compression, such as "gzip". For a source, it overrides the files' extensions,
            and "none" reads a file as it is.
        level: The codec's compression level, for an output.
        max_record_size: The longest line, or whole file, that may be read. The default is "64MB".

    Example:
        aiomr.run_sync(job, aiomr.text("logs/*.gz", encoding="cp1252"), output=aiomr.text("counts", codec="zstd"))
    """

    def __init__(self, *paths: PathArgument, whole_files: bool = False, **options: Unpack[StreamOptions]) -> None:
        super().__init__(*paths, **options)
        self.whole_files = whole_files

    def splittable(self, path: File) -> bool:
        return super().splittable(path) and not self.whole_files

    def read(self, span: Span) -> Iterator[Chunk]:
        if self.whole_files:
            return self._whole_file(span)
        parsers: dict[str, Callable[[bytes], Any]] = {"records": self._records, "batch": self._batch, "lines": bytes}
        return self.lines(span).chunks(parsers[span.form])

    def _records(self, data: bytes) -> list[str]:
        lines = self.decode(data).split("\n")
        lines.pop()
        return lines

    def _batch(self, data: bytes) -> arrays.Column:
        return arrays.from_terminated(arrays.TEXT, self.to_utf8(data), b"\n")

    def _whole_file(self, span: Span) -> Iterator[Chunk]:
        place, data = "the whole file", self._contents(span)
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
        parts, size = [], 0
        for piece in self.pieces(span):
            if (size := size + len(piece.data)) > self.max_record_size:
                raise InputError(
                    f"the file is larger than {format_size(self.max_record_size)}. "
                    "To read it as one record all the same, raise max_record_size="
                )
            parts.append(with_lf(piece.data))
        return b"".join(parts).removeprefix(BOM_UTF8)

    def write(self, path: File, pairs: Pairs) -> None:
        self.write_part(path, starmap(tab_separated, pairs))
