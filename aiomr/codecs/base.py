"""What a codec is: a way to read a compressed file as pieces of bytes, and to write pieces to one."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple, Self, TypeVar

from aiomr.errors import Error, InputError, UsageError
from aiomr.sizes import format_size

PIECE_BYTES = 1 << 18
CUT_SHORT = "it is cut short"

T = TypeVar("T")


class Damaged(InputError):
    """Compressed data is cut short or wrong. The message says how; whoever knows the file adds its name."""


class TooLarge(InputError):
    """A buffer unpacks to more than its reader allows."""


class Block(NamedTuple):
    """Bytes unpacked from the part of a file that begins at `position`. No later block begins before `end`."""

    data: bytes
    position: int
    end: int


class Codec:
    """A subclass gives `name`, `suffix`, `read` and `write`. Instances are pickled to the workers."""

    name = ""
    suffix = ""
    other_suffixes: tuple[str, ...] = ()  # that it reads too
    levels = range(0)
    level: int | None = None

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        """The contents of a file, in pieces of a bounded size. Raises if it is cut short or damaged."""
        raise UsageError(f"the codec {self.name} cannot read")

    def write(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        """Compress the pieces into the file, and leave it open."""
        raise UsageError(f"the codec {self.name} cannot write")

    def splittable(self, path: str) -> bool:
        """Whether `blocks` works on this file."""
        return False

    def blocks(self, path: str, start: int) -> Iterator[Block]:
        """Every block whose position is `start` or more, to the end of the file."""
        raise NotImplementedError

    def require(self) -> None:
        """Raise a UsageError if its library is not installed."""

    def at_level(self, level: int) -> Self:
        if type(level) is not int or level not in self.levels:
            choice = f"levels from {self.levels[0]} to {self.levels[-1]}" if self.levels else "no levels"
            raise UsageError(f"{self.name} has {choice}, so it cannot take level {level!r}")
        leveled = copy.copy(self)
        leveled.level = level
        return leveled

    def compress(self, data: bytes) -> bytes:
        """What a file that held `data` would contain."""
        self.write(file := io.BytesIO(), [data])
        return file.getvalue()

    def decompress(self, data: bytes, size: int) -> bytes:
        """Undo `compress`. Raises Damaged, or TooLarge as soon as there are more than `size` bytes."""
        pieces, total = [], 0
        for piece in checked(self.read(io.BytesIO(data))):
            if (total := total + len(piece)) > size:
                raise TooLarge(f"it unpacks to more than {format_size(size)}")
            pieces.append(piece)
        return b"".join(pieces)

    def __repr__(self) -> str:
        return f"<codec {self.name}{'' if self.level is None else f':{self.level}'}>"


def checked(unpacked: Iterator[T]) -> Iterator[T]:
    """Each library reports bad data with exceptions of its own. This makes them all Damaged."""
    try:
        yield from unpacked
    except EOFError as error:
        raise Damaged(CUT_SHORT) from error
    except Exception as error:
        if isinstance(error, Error | MemoryError | ImportError) or getattr(error, "errno", None):
            raise  # no fault of the data
        raise Damaged(str(error) or type(error).__name__) from error


def read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Damaged(CUT_SHORT)
    return data


def gathered(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes, with small pieces joined until they come to `size`."""
    held, total = [], 0
    for piece in pieces:
        held.append(piece)
        if (total := total + len(piece)) >= size:
            yield b"".join(held)
            held, total = [], 0
    if total:
        yield b"".join(held)


def sliced(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in pieces of exactly `size`, but for the last."""
    rest = b""
    for piece in gathered(pieces, size):
        data = rest + piece
        whole = len(data) - len(data) % size
        yield from (data[start : start + size] for start in range(0, whole, size))
        rest = data[whole:]
    if rest:
        yield rest
