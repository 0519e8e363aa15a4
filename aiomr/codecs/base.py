"""The base class of codecs, their errors, and helpers for streams of bytes."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple, Self, TypeVar

from aiomr.checks import Number
from aiomr.errors import Error, InputError, UsageError
from aiomr.sizes import format_size
from aiomr.storage.files import File

PIECE_BYTES = 1 << 18
CUT_SHORT = "it is cut short"

T = TypeVar("T")


class Damaged(InputError):
    """Compressed data is cut short or wrong. The message says how, and the caller adds the file's name."""


class TooLarge(InputError):
    """Compressed data unpacks to more bytes than the caller allows."""


class Block(NamedTuple):
    """A part of a compressed file that can be unpacked without the parts before it. `Codec.blocks` yields these.

    Args:
        data: The unpacked bytes.
        position: The offset in the compressed file at which the block begins.
        end: The offset at which the block ends. No later block may begin before it.

    Example:
        yield aiomr.codecs.Block(zlib.decompress(packed), offset, offset + len(packed))
    """

    data: bytes
    position: int
    end: int


class Codec:
    """A compression format. To add one, subclass this class and pass an instance to `register`, or as `codec=`.

    A subclass sets `name` and `suffix`, and defines `read`, `write` or both. To let several tasks share one file, it
    also defines `splittable` and `blocks`. Instances are pickled and sent to the workers.

    Attributes:
        name: The name by which `codec=` and `shuffle_codec=` choose it.
        suffix: The extension, with its dot, of the files that it reads and writes.
        other_suffixes: Further extensions of files that it reads.
        levels: The range of its compression levels. It is empty if there are none.
        level: The level at which `write` compresses. The class sets the default.

    Example:
        class Lzma(aiomr.codecs.Codec):
            name, suffix = "lzma", ".lzma"

            def read(self, file):
                with lzma.open(file, format=lzma.FORMAT_ALONE) as stream:
                    while piece := stream.read(1 << 18):
                        yield piece

            def write(self, file, pieces):
                with lzma.open(file, "wb", format=lzma.FORMAT_ALONE) as stream:
                    stream.writelines(pieces)
    """

    name = ""
    suffix = ""
    other_suffixes: tuple[str, ...] = ()
    levels = range(0)
    level: int | None = None

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the unpacked contents of `file` in pieces of a bounded size. Raise if it is cut short or damaged."""
        raise UsageError(f"the codec {self.name} cannot read")

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        """Compress the pieces into the file, and leave it open."""
        raise UsageError(f"the codec {self.name} cannot write")

    def splittable(self, path: File) -> bool:
        """Whether `blocks` works on this file."""
        return False

    def blocks(self, path: File, start: int) -> Iterator[Block]:
        """Yield every block that begins at the offset `start` or later. `path` is a str that also has `open()`."""
        raise NotImplementedError

    def require(self) -> None:
        """Raise a UsageError if the codec's library is not installed."""

    def at_level(self, level: int) -> Self:
        """Return a copy of the codec that compresses at `level`."""
        if not self.levels:
            raise UsageError(f"{self.name} has no levels, so it cannot take level {level!r}")
        leveled = copy.copy(self)
        leveled.level = Number(min(self.levels), max(self.levels), is_whole=True).check(f"{self.name} level", level)
        return leveled

    def compress(self, data: bytes) -> bytes:
        """Return `data` compressed, as the bytes of a whole file."""
        self.write(file := io.BytesIO(), [data])
        return file.getvalue()

    def decompress(self, data: bytes, size: int) -> bytes:
        """Undo `compress`. Raise Damaged for bad data, and TooLarge as soon as the result passes `size` bytes."""
        pieces, total = [], 0
        for piece in checked(self.read(io.BytesIO(data))):
            if (total := total + len(piece)) > size:
                raise TooLarge(f"it unpacks to more than {format_size(size)}")
            pieces.append(piece)
        return b"".join(pieces)

    def __repr__(self) -> str:
        return f"<codec {self.name}{'' if self.level is None else f':{self.level}'}>"


def checked(unpacked: Iterator[T]) -> Iterator[T]:
    """Yield from a codec's reader, and raise Damaged in place of its library's own exceptions for bad data."""
    try:
        yield from unpacked
    except EOFError as error:
        raise Damaged(CUT_SHORT) from error
    except Exception as error:
        if isinstance(error, Error | MemoryError | ImportError) or getattr(error, "errno", None):
            raise  # These are already aiomr's own errors, or are not caused by the data.
        raise Damaged(str(error) or type(error).__name__) from error


def read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Damaged(CUT_SHORT)
    return data


def gathered(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield the same bytes, with small pieces joined until they come to at least `size`."""
    held, total = [], 0
    for piece in pieces:
        held.append(piece)
        if (total := total + len(piece)) >= size:
            yield b"".join(held)
            held, total = [], 0
    if total:
        yield b"".join(held)


def sliced(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield the same bytes in pieces of exactly `size`. The last piece may be shorter."""
    rest = b""
    for piece in gathered(pieces, size):
        data = rest + piece
        whole = len(data) - len(data) % size
        yield from (data[start : start + size] for start in range(0, whole, size))
        rest = data[whole:]
    if rest:
        yield rest
