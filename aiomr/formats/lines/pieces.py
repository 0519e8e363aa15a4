"""Read a file, compressed or not, as pieces of bytes from the start of a span onwards.

Pieces go on to the end of the file, because a span's last record may lie beyond it; the caller stops when it has
that record. A piece belongs to the span if `piece.position < span.end`, and then the whole of it does. No piece
ends between the CR and the LF of a CRLF.
"""

from __future__ import annotations

import codecs as encodings
import io
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from aiomr.codecs.base import Block, Codec, Damaged, checked, gathered
from aiomr.errors import InputError
from aiomr.formats.base import Span
from aiomr.formats.lines.recognition import recognise
from aiomr.formats.splits import Extract
from aiomr.storage.files import File

Piece = Block  # in a file that cannot be split, every position is 0, and `end` only shows progress

_READ_BYTES = {"records": 1 << 18, "batch": 1 << 20, "lines": 1 << 20}
_TAIL_BYTES = 1 << 12
_UTF16_MARKS = (encodings.BOM_UTF16_LE, encodings.BOM_UTF16_BE)


def read_pieces(span: Span, codec: Codec | None, *, refuse_binary: bool) -> Iterator[Piece]:
    """Yield a span's pieces. With `refuse_binary`, a plain file that is recognised as a binary format is an error."""
    if span.start >= span.end and span.size:
        return iter(())
    if span.extract:
        return _extracted(span, span.extract)
    return _plain(span, span.file, refuse_binary) if codec is None else _keeping_crlf(_unpacked(span, codec))


def _extracted(span: Span, extract: Extract) -> Iterator[Piece]:
    yield from _plain(span, File(extract.path), refuse_binary=False)
    if extract.problem:
        raise InputError(extract.problem)


def _plain(span: Span, path: File, refuse_binary: bool) -> Iterator[Piece]:
    with path.open() as file:
        # Every span checks, so that the job fails with this cause whichever task runs first.
        if refuse_binary and (kind := recognise(file)):
            raise InputError(f"{span.path} is not text: it is {kind.description}. {kind.advice}")
        file.seek(position := span.start)
        carried, most = b"", _READ_BYTES[span.form]
        limit = span.log.mark.lines_end if span.log else sys.maxsize
        while True:
            if position >= limit:
                if not span.log or position >= span.size or not span.log.reads_tail():
                    return
                limit = span.size
            left = span.end - position
            # Beyond the span only one record is needed, so start with a small read and double it.
            if not (data := file.read(min(most, limit - position, left if left > 0 else _TAIL_BYTES - left))):
                return
            end = position + len(data)
            if data.endswith(b"\r") and end < limit and _next_byte(file) == b"\n":
                data, carried = carried + data[:-1], b"\r"
            else:
                data, carried = carried + data, b""
            yield Piece(data, position, end)
            position = end


def _next_byte(file: BinaryIO) -> bytes:
    byte = file.read(1)
    file.seek(-len(byte), io.SEEK_CUR)
    return byte


def _unpacked(span: Span, codec: Codec) -> Iterator[Piece]:
    size = _READ_BYTES[span.form]
    try:
        if not span.size:
            raise Damaged("it has no bytes at all, not even a header")
        for number, (data, position, end) in enumerate(checked(_blocks(span, codec, size))):
            if number == span.start == 0 and (kind := recognise(io.BytesIO(data))):
                raise InputError(
                    f"{span.path} is not text: once unpacked as {codec.name}, it is {kind.description}. Unpack it first"
                )
            if len(data) < 2 * size:
                yield Piece(data, position, end)
            else:
                yield from (Piece(data[start : start + size], position, end) for start in range(0, len(data), size))
    except Damaged as error:
        with span.file.open() as file:
            kind = recognise(file)
        hint = f". It is {kind.description}. {kind.advice}" if kind and kind.suffix != codec.suffix else ""
        raise InputError(f"{span.path} cannot be read as {codec.name}: {error}{hint}") from error.__cause__


def _blocks(span: Span, codec: Codec, size: int) -> Iterator[Block]:
    if span.start > 0 or span.end < span.size or codec.splittable(span.file):
        yield from codec.blocks(span.file, span.start)
        return
    with span.file.open() as file:
        for data in gathered(codec.read(file), size):
            yield Block(data, 0, file.tell())


def _keeping_crlf(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yield the same bytes, but move a CR at the end of a piece to the next piece if that starts with LF."""
    waiting = None  # a piece that ends in CR
    for piece in pieces:
        if not piece.data:
            continue
        if waiting:
            if piece.data.startswith(b"\n"):
                waiting, piece = waiting._replace(data=waiting.data[:-1]), piece._replace(data=b"\r" + piece.data)
            yield waiting
        if not (waiting := piece if piece.data.endswith(b"\r") else None):
            yield piece
    if waiting:
        yield waiting


def transcoded(pieces: Iterable[Piece], encoding: str, errors: str) -> Iterator[Piece]:
    """Convert a whole file to UTF-8. If `errors` lets in a surrogate, it is encoded as three bytes."""
    decoder, offset = encodings.getincrementaldecoder(encoding)(errors), 0

    def converted() -> Iterator[Piece]:
        end = 0
        for piece in pieces:
            yield Piece(convert(piece.data, is_last=False), 0, end := piece.end)
        yield Piece(convert(b"", is_last=True), 0, end)

    def convert(data: bytes, *, is_last: bool) -> bytes:
        nonlocal offset
        offset += len(data)
        try:
            return decoder.decode(data, is_last).encode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            problem = f"{error.reason}, at byte {offset - len(error.object) + error.start}"
        except UnicodeError as error:
            problem = str(error)
        raise InputError(f"the file is not valid {encoding} ({problem}). {decoding_advice(b'')}")

    return _keeping_crlf(converted())


def refusing_utf16(pieces: Iterator[Piece], encoding: str) -> Iterator[Piece]:
    """Pass on a file's pieces, unless it is plainly UTF-16. A lenient decoder would read that as lines of nonsense."""
    for first in pieces:
        if first.data.startswith(_UTF16_MARKS) and b"\0" in first.data[:_TAIL_BYTES]:
            raise InputError(f"the file is not in {encoding}. {decoding_advice(first.data)}")
        yield first
        del first  # a piece can be large
        break
    yield from pieces


def decoding_advice(data: bytes) -> str:
    """Tell the user what to do about bytes that did not decode."""
    if data.startswith(_UTF16_MARKS):
        return "It starts with the byte-order mark of UTF-16, so pass encoding='utf-16'"
    return (
        "Name the file's encoding, such as encoding='cp1252' or 'utf-16-le', or pass errors='replace'. "
        "If it is compressed, give it the usual extension"
    )
