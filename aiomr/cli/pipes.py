"""Save standard input, FIFOs and other pipes to files, since tasks must be able to read their input again.

A pipe has no extension to go by, so its compression is recognised by its first bytes.
"""

from __future__ import annotations

import copy
import io
import os
import select
import stat
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from aiomr import codecs
from aiomr.codecs.base import checked
from aiomr.errors import InputError
from aiomr.formats.base import BadRecord, Format, Span
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.recognition import recognise
from aiomr.storage.files import File

STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")
_READ_BYTES = 1 << 20
_PAUSE_SECONDS = 0.1


def is_pipe(path: str) -> bool:
    """Whether a path can be read only once, or only by this process."""
    if path in STANDARD_INPUT:
        return True
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    is_descriptor = stat.S_ISREG(mode) and os.path.dirname(path) in ("/dev/fd", "/proc/self/fd")
    return is_descriptor or stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


def name_of(path: str) -> str:
    return "standard input" if path in STANDARD_INPUT else path


class Spool(io.RawIOBase):
    """A pipe in which a reader can seek. What has come through it so far is kept in a file."""

    def __init__(self, pipe: BinaryIO, file: BinaryIO) -> None:
        self._pipe, self._file = pipe, file
        self._size = self._position = 0

    def pull(self) -> bool:
        """Wait for more bytes, and keep them. Returns False at the pipe's end."""
        while (data := self._pipe.read(_READ_BYTES)) is None:  # another program has made the pipe non-blocking
            select.select([self._pipe], [], [])
        self._file.seek(self._size)
        self._size += self._file.write(data)
        if not data:
            self._pipe = io.BytesIO()  # a terminal would wait for a second Ctrl-D
        return bool(data)

    def is_idle(self) -> bool:
        """Whether all that was written has been read, and the writer has paused."""
        if self._position < self._size or isinstance(self._pipe, io.BytesIO):
            return False
        return not select.select([self._pipe], [], [], _PAUSE_SECONDS)[0]

    def readinto(self, buffer: Any) -> int:
        while self._position >= self._size and self.pull():
            pass
        self._file.seek(self._position)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.pull():
            pass
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def save(path: str, folder: str, source: Format, enough: int | None, may_skip: float) -> str:
    """Save a pipe in an empty folder, and return the file's path.

    If `enough` is given, reading stops once `source` finds that many records, besides up to `may_skip` bad ones.
    """
    saved = os.path.join(folder, "stdin" if path in STANDARD_INPUT else os.path.basename(path))
    try:
        pipe = io.FileIO(0, closefd=False) if path in STANDARD_INPUT else io.FileIO(path)
    except OSError as error:
        raise InputError(f"the input {name_of(path)} cannot be read: {error.strerror}") from None
    with pipe, open(saved, "w+b") as file:
        spool = Spool(pipe, file)
        stream = io.BufferedReader(spool)
        suffix = _suffix(saved, stream, source)
        stream.seek(0)
        if enough is not None and isinstance(source, StreamFormat):
            codec = source.codec_for(File(saved + suffix))
            pieces = checked(codec.read(stream)) if codec else iter(partial(stream.read1, _READ_BYTES), b"")
            try:
                _save_start(pieces, spool, start := saved + ".start", source, enough, may_skip)
            except codecs.Damaged as error:
                raise InputError(f"{name_of(path)} cannot be unpacked: {error}") from None
            os.unlink(saved)
            if source.codec:  # the job will unpack every input, whatever its name
                with open(start, "rb") as plain, open(saved, "wb") as packed:
                    source.codec.write(packed, iter(partial(plain.read, _READ_BYTES), b""))
                return saved
            return start
        while spool.pull():
            pass
    os.rename(saved, saved + suffix)
    return saved + suffix


def _suffix(name: str, stream: io.BufferedReader[Spool], source: Format) -> str:
    """The extension that a pipe's file needs, for its compression to be known."""
    if not isinstance(source, StreamFormat) or codecs.for_path(name):
        return ""
    line, ending, _ = stream.peek().partition(b"\n")
    if ending and line.isascii() and line.expandtabs().rstrip().decode().isprintable() and not line.startswith(b"BZh"):
        return ""  # Recognising would wait for a kilobyte, which a slow writer may never send.
    kind = recognise(stream)
    return (kind and kind.suffix) or ""


def _save_start(
    pieces: Iterator[bytes], spool: Spool, path: str, source: StreamFormat, enough: int, may_skip: float
) -> None:
    """Write unpacked pieces to a file until it holds enough records, or a fault that no further bytes could mend."""
    reader = copy.copy(source)
    reader.codec = None
    rest, counted_at, fault, fault_at = b"", 0, "", 0
    with open(path, "wb") as file:
        for piece in pieces if enough else ():
            cut = len(piece) if source.is_transcoded else piece.rfind(b"\n") + 1 or len(piece)
            file.write(rest + piece[:cut])
            rest, size = piece[cut:], file.tell()
            # Counting only when the file has doubled, or there is time to spare, keeps the cost linear.
            if size >= 2 * counted_at or spool.is_idle():
                file.flush()
                counted_at = size
                try:
                    if _holds(reader, path, size, enough, may_skip):
                        return
                except InputError as error:  # perhaps only because the last record is not whole yet
                    if (found := f"{getattr(error, 'place', '')} {error}") != fault:
                        fault, fault_at = found, size
                    elif size - fault_at > source.max_record_size:
                        return
        file.write(rest)


def _holds(source: StreamFormat, path: str, size: int, wanted: int, may_skip: float) -> bool:
    """Whether a file has this many good records. The last one counts only if it is sure to be whole."""

    def reject(bad: BadRecord) -> None:
        nonlocal may_skip
        if (may_skip := may_skip - 1) < 0:
            raise bad

    with open(path, "rb") as file:
        file.seek(max(size - 1, 0))
        wanted += file.read(1) != b"\n"
    for chunk in source.read(Span(path, size, 0, size, reject=reject)):
        if (wanted := wanted - len(chunk.data)) <= 0:
            return True
    return False
