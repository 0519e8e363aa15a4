"""The base of the formats whose file is a stream of text, compressed or not."""

from __future__ import annotations

import codecs as encodings
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypedDict

from aiomr import codecs
from aiomr.codecs.lzop import INDEX_SUFFIX
from aiomr.errors import InputError, InputNotFound, OutputError, UsageError, brief
from aiomr.formats.base import Form, Format, PathArgument, Span
from aiomr.formats.lines import sharing
from aiomr.formats.lines.pieces import Piece, decoding_advice, read_pieces, refusing_utf16, transcoded
from aiomr.formats.lines.reader import LineReader, after_last_ending
from aiomr.formats.splits import Planning, Segment
from aiomr.sizes import parse_size
from aiomr.storage import growth
from aiomr.storage.access import StorageOptions
from aiomr.storage.files import File
from aiomr.storage.remote import RemoteFile
from aiomr.storage.urls import split_member

_NOT_TEXT = re.compile(r"\.(?:(parquet|avro)|xlsx|(zip|tgz|tar(?:\.\w+)?))$", re.IGNORECASE)
_STATEFUL = ("iso2022", "hz", "utf-7")  # in these encodings, what a line means depends on the lines before it


class StreamOptions(TypedDict, total=False):
    """The keywords that text, CSV and JSON Lines all take. `StreamFormat` has their defaults."""

    encoding: str
    errors: str
    codec: str | codecs.Codec | None
    level: int | None
    max_record_size: int | str
    storage_options: StorageOptions | None


class StreamFormat(Format):
    """A subclass reads with `lines` and `decode`, and writes with `write_part`.

    An input's codec comes from its extension, unless `codec` is given. "none" reads any file as it is.
    """

    extension = ""  # a part's name ends in this, and then in the codec's extension

    def __init__(
        self,
        *paths: PathArgument,
        encoding: str = "utf-8",
        errors: str = "strict",
        codec: str | codecs.Codec | None = None,
        level: int | None = None,
        max_record_size: int | str = "64MB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(*paths, storage_options=storage_options)
        try:
            self.encoding, self.errors = encodings.lookup(encoding).name, errors
            encodings.lookup_error(errors)
            is_like_ascii = b"\r\n".decode(encoding, "replace") == "\r\n"
        except (LookupError, TypeError, UnicodeError) as error:
            raise UsageError(
                f"encoding={brief(encoding)} with errors={brief(errors)} cannot be used: {error}"
            ) from None
        self.is_utf8 = self.encoding in ("utf-8", "utf-8-sig")
        # In UTF-16 and the like, lines cannot be found among the bytes, so a file is converted from its start.
        self.is_transcoded = not is_like_ascii or self.encoding.startswith(_STATEFUL)
        self.codec = None if codec is None or codec == "none" else codecs.get(codec, level)
        self.detects_codec = codec is None
        if level is not None and self.codec is None:
            raise UsageError("level= is a codec's level, so it needs codec= too")
        self.max_record_size = parse_size(max_record_size)

    # Reading

    def files(self) -> list[Segment]:
        listed = super().files()
        files = [file for file in listed if not split_member(file.path)[0].lower().endswith(".lzo" + INDEX_SUFFIX)]
        if listed and not files:
            raise InputNotFound(f"there is nothing to read: {listed[0].path} is only an index. Name its .lzo file")
        for file in files if self.detects_codec else ():
            if match := _NOT_TEXT.search(split_member(file.path)[0]):
                advice = f"Read it with aiomr.{match[1].lower()}(...)" if match[1] else "Unpack it, or save it as text"
                if match[2]:
                    inside = f"{'zip' if match[2].lower() == 'zip' else 'tar'}://**/*{self.extension}::{file.path}"
                    advice = f"Unpack it, or read the files in it as {inside!r}"
                raise InputError(
                    f"{file.path} is not a text file, by its name. {advice}; or, if it is one, pass codec='none'"
                )
        return files

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        def marked(file: Segment) -> Segment:
            if isinstance(file.path, RemoteFile) or not self.may_grow(File(file.path)):
                return file
            return replace(file, log=growth.mark(file.path, file.size, self.max_record_size, planning.folder))

        files, shared = await planning.in_thread(lambda: list(map(marked, files))), set[str]()
        if planning.host_feeds and self.can_share:
            shared = await planning.in_thread(lambda: sharing.worth_sharing(self, files, planning))
        stream = sharing.shared_splits(self, files, shared, planning) if shared else super().splits(files, planning)
        async with aclosing(stream):  # type: ignore[type-var]
            async for splits in stream:
                yield splits

    @property
    def can_share(self) -> bool:
        """Whether `read` takes extracts. A user's subclass with its own way of reading knows nothing of them."""
        return all(method.__module__.startswith("aiomr.") for method in (self.read, self.splittable))

    def cutter(self, span: Span) -> sharing.Cutter:
        """Return the function that finds where the unpacked bytes of this span's file can be cut into extracts."""
        return lambda data, _: after_last_ending(data)

    def head_lines(self, form: Form) -> int:
        """How many lines at the start of a file, blank ones aside, may decide how the rest is read."""
        return 0

    def guess_layout(self, span: Span, lines: int) -> object:
        """Return how a file is to be read, if its first few `lines`, which are all in `span`, make that plain."""
        return None

    def unpacked_from(self, span: Span, offset: int) -> Iterator[Piece]:
        """Yield the pieces of a whole file, emptied of the first `offset` bytes."""
        for piece in self.pieces(span):
            yield piece._replace(data=piece.data[offset:])
            offset = max(offset - len(piece.data), 0)

    def restore(self, segment: Segment) -> Iterator[bytes]:
        assert segment.extract
        left = segment.extract.size
        for piece in self.unpacked_from(Span(segment.path, segment.size, 0, segment.size), segment.extract.offset):
            yield piece.data[:left]
            if (left := left - len(piece.data)) <= 0:
                return
        raise InputError(f"{segment.path} unpacks to less than it did before. Run the job again, on a copy if need be")

    def may_grow(self, path: File) -> bool:
        """Whether the file can be read up to any line ending, so that lines may be added while a job runs."""
        return self.is_plain(path)

    def codec_for(self, path: File) -> codecs.Codec | None:
        return codecs.for_path(path) if self.detects_codec else self.codec

    def splittable(self, path: File) -> bool:
        codec = self.codec_for(path)
        return not self.is_transcoded and (codec is None or codec.splittable(path))

    def is_plain(self, path: File) -> bool:
        """Whether the file is neither compressed nor transcoded."""
        return not self.is_transcoded and self.codec_for(path) is None

    def has_offsets(self, span: Span) -> bool:
        """Whether `pieces` gives bytes as they are stored, so that an offset among them is a position."""
        return bool(span.extract) or self.is_plain(span.file)

    def pieces(self, span: Span) -> Iterator[Piece]:
        """Yield the decompressed bytes from the span's start to the file's end. Cut them at lines before `decode`."""
        pieces = read_pieces(span, self.codec_for(span.file), refuse_binary=self.detects_codec)
        if span.extract:
            return pieces
        if self.is_transcoded:
            return transcoded(pieces, self.encoding, self.errors)
        is_checked = self.detects_codec and not span.start and span.form != "lines"  # a command takes any bytes
        return refusing_utf16(pieces, self.encoding) if is_checked else pieces

    def lines(self, span: Span) -> LineReader:
        return LineReader(span, self.max_record_size, self.pieces, self.has_offsets(span))

    def decode(self, data: bytes) -> str:
        """Decode whole lines that came from `pieces` or `lines`. Raises a ValueError that says what to do."""
        if self.is_transcoded:
            return data.decode(errors="surrogatepass")
        try:
            return data.decode("utf-8" if self.is_utf8 else self.encoding, self.errors)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"the text is not valid {self.encoding} ({error.reason}). {decoding_advice(data)}"
            ) from None

    def decode_loosely(self, data: bytes) -> str:
        """Like `decode`, but never fail. It is for finding records, whose own bytes are checked later."""
        try:
            return self.decode(data)
        except ValueError:
            return data.decode("utf-8" if self.is_utf8 else self.encoding, "replace")

    def searchable(self, text: str) -> bytes:
        """Return the bytes that stand for `text` in `pieces`, and see to it that they can stand for nothing else."""
        # In Shift JIS and the like, the second byte of a character may be that of an ASCII one.
        if not self.is_utf8 and text.strip("\r\n") and len(bytes(range(256)).decode(self.encoding, "replace")) < 256:
            self.is_transcoded = True
        try:
            return text.encode("utf-8" if self.is_utf8 or self.is_transcoded else self.encoding)
        except UnicodeEncodeError:
            raise UsageError(f"{brief(text)} cannot occur in a file whose encoding is {self.encoding}") from None

    def to_utf8(self, data: bytes) -> bytes:
        """Like `decode`, but return valid UTF-8."""
        return data if self.is_utf8 and data.isascii() else self.decode(data).encode()

    # Writing

    @property
    def suffix(self) -> str:
        return self.extension + (self.codec.suffix if self.codec else "")

    def write_part(self, path: File, pieces: Iterable[Any]) -> None:
        """Encode, compress and write buffers of UTF-8, each of which ends with a whole character."""
        if self.encoding != "utf-8":
            pieces = self._encoded(pieces)
        with path.create() as file:
            if self.codec:
                self.codec.write(file, map(bytes, pieces))
            else:
                file.writelines(pieces)

    def _encoded(self, pieces: Iterable[Any]) -> Iterator[bytes]:
        encoder = encodings.getincrementalencoder(self.encoding)(self.errors)
        for piece in pieces:
            try:
                yield encoder.encode(str(piece, "utf-8", "surrogateescape"))
            except UnicodeEncodeError as error:
                raise OutputError(
                    f"{brief(error.object[error.start : error.end])} cannot be written in {self.encoding}. "
                    "Choose another encoding=, or pass errors='replace'"
                ) from None
        yield encoder.encode("", final=True)
