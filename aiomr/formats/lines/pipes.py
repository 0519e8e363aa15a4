"""Read a pipe's bytes as they arrive. A pipe has no extension, so its compression is recognised by its first bytes."""

from __future__ import annotations

import fcntl
import io
import os
import queue
import select
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, cast

from aiomr import codecs
from aiomr.codecs.base import checked
from aiomr.codecs.members import Gzip, Members
from aiomr.errors import InputError
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.pieces import Piece, transcoded
from aiomr.formats.lines.recognition import has_signature, recognise
from aiomr.storage.files import File

STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")
_READ_BYTES = 1 << 20
_QUEUED_PIECES = 8
_LINGER_SECONDS = 0.005  # bytes wait this long for others to share their task
_BUSY_BYTES, _BUSY_LINGER_SECONDS = 1 << 16, 0.03  # a writer that has sent so much is likely to send more
_POLL_SECONDS = 0.05
_SIGNATURE_BYTES = 10
# No text starts like these, so they need no trial, which would wait for bytes that a slow writer may never send.
_CERTAIN = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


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


class RawPipe(io.RawIOBase):
    """A pipe whose reads return whatever has arrived. A reader can seek among its first bytes, until `rewind`."""

    def __init__(self, path: str) -> None:
        self._pipe: BinaryIO = io.BytesIO()
        try:
            self._pipe = io.FileIO(0, closefd=False) if path in STANDARD_INPUT else io.FileIO(path)
        except OSError as error:
            raise InputError(f"the input {name_of(path)} cannot be read: {error.strerror}") from None
        with suppress(OSError, AttributeError):  # larger reads are quicker, but only Linux allows them
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _READ_BYTES)
        self._start, self._is_keeping = io.BytesIO(), True
        self.received = 0

    def read(self, size: int = _READ_BYTES) -> bytes:
        if data := self._start.read(size):
            return data
        while (data := self._pipe.read(size)) is None:  # another program has made the pipe non-blocking
            select.select([self._pipe], [], [])
        if not data:
            self._pipe.close()
            self._pipe = io.BytesIO()  # a terminal would wait for a second Ctrl-D
        if self._is_keeping:
            self._start.write(data)
        self.received += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def rewind(self) -> None:
        """Go back to the start for the last time."""
        self._start.seek(0)
        self._is_keeping = False

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_keeping

    def close(self) -> None:
        self._pipe.close()


class PipeReader:
    """Unpacks a pipe in a thread, a bounded distance ahead of whoever takes its `pieces`."""

    def __init__(self, path: str, source: StreamFormat, *, is_eager: bool) -> None:
        self._path, self._source, self._is_eager = path, source, is_eager
        self._queue = queue.Queue[Piece | Exception | None](_QUEUED_PIECES)
        self.stopped = threading.Event()
        self.reached = 0  # how many of the pipe's bytes the pieces so far stand for

    def pieces(self) -> Iterator[bytes | None]:
        """Yield the bytes, unpacked and transcoded. An eager reader yields None whenever the writer has paused."""
        threading.Thread(target=self._fill, name="aiomr-pipe", daemon=True).start()  # it may block for ever
        due, began, size = None, 0.0, 0
        while not self.stopped.is_set():
            try:
                piece = self._queue.get(timeout=_POLL_SECONDS if due is None else max(due - time.monotonic(), 0))
            except queue.Empty:
                if due is not None:
                    due = None
                    yield None
                continue
            if piece is None:
                return
            if isinstance(piece, Exception):
                raise piece
            if self._is_eager:
                if due is None:
                    began, size = time.monotonic(), 0
                size += len(piece.data)
                due = began + (_LINGER_SECONDS if size < _BUSY_BYTES else _BUSY_LINGER_SECONDS)
            self.reached = piece.end
            yield piece.data
        raise InputError("the job has ended")

    def _fill(self) -> None:
        source, name = self._source, name_of(self._path)
        try:
            with RawPipe(self._path) as pipe:
                pieces = self._unpacked(pipe)
                for piece in transcoded(pieces, source.encoding, source.errors) if source.is_transcoded else pieces:
                    if not self._put(piece):
                        return
            self._put(None)
        except codecs.Damaged as error:
            self._put(InputError(f"{name} cannot be unpacked: {error}"))
        except OSError as error:
            self._put(InputError(f"{name} cannot be read: {error}"))
        except Exception as error:
            self._put(error)

    def _put(self, item: Piece | Exception | None) -> bool:
        while not self.stopped.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    def _unpacked(self, pipe: RawPipe) -> Iterator[Piece]:
        codec = self._source.codec_for(File(self._path))
        if codec is None and self._source.detects_codec:
            codec = self._recognised(pipe)
        pipe.rewind()
        if codec is None:
            yield from (Piece(data, 0, pipe.received) for data in iter(partial(pipe.read, _READ_BYTES), b""))
            return
        reading = _PromptGzip() if type(codec) is Gzip else codec
        # Only a codec of members can do with less than it has asked for.
        file = cast(BinaryIO, pipe) if isinstance(codec, Members) else io.BufferedReader(pipe)
        for number, data in enumerate(filter(None, checked(reading.read(file)))):
            if not number and (kind := recognise(io.BytesIO(data))):
                raise InputError(
                    f"{name_of(self._path)} is not text: once unpacked as {codec.name}, it is {kind.description}. "
                    "Unpack it first"
                )
            yield Piece(data, 0, pipe.received)

    def _recognised(self, pipe: RawPipe) -> codecs.Codec | None:
        start = b""
        while len(start) < _SIGNATURE_BYTES and (data := pipe.read()):
            if b"\n" in (start := start + data) and not start.startswith((b"\0", b"\x89", b"\x1f")):
                break
        for signature, name in _CERTAIN.items():
            if start.startswith(signature) and (self._source.is_utf8 or name != "zstd"):
                return codecs.get(name)
        if not has_signature(start):
            return None
        kind = recognise(buffered := io.BufferedReader(pipe))
        buffered.detach()
        if kind and not kind.suffix:
            raise InputError(f"{name_of(self._path)} is not text: it is {kind.description}. {kind.advice}")
        return codecs.get(kind.suffix) if kind and kind.suffix else None


class _PromptGzip(Members):
    """Reads gzip, and gives what it has unpacked without waiting for a buffer to fill."""

    padding = b"\0"

    def decompressor(self) -> Any:
        return _GzipMember()


class _GzipMember:
    """ISA-L may misread a header that comes in parts. So it gets no bytes until zlib has seen past the header."""

    def __init__(self) -> None:
        from isal import igzip_lib

        self._member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        self._probe, self._held, self._has_begun = zlib.decompressobj(31), b"", False

    def decompress(self, data: bytes, most: int) -> bytes:
        if not self._has_begun:
            self._held += data
            if not self._probe.decompress(data, 1) and not self._probe.eof:
                return b""
            data, self._held, self._has_begun = self._held, b"", True
        return self._member.decompress(data, most)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)
