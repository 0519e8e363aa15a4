"""Holds items that must wait before they are collected. They are kept as they were when added, on disk if need be."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, Self

from aiomr.columns.collect import pickled
from aiomr.columns.objects import SCALARS, Pickle
from aiomr.shipping import ValuePickler
from aiomr.worker.blame import OWN_WORK

_SCALAR_BYTES = 56  # about what a small object and a reference to it take
_ROOM = 4 << 20  # bytes that the spools of one Spooler hold in memory together
_LARGE = 1 << 16


class Spooler:
    """The memory allowance and the one temporary file that a set of spools share."""

    def __init__(self, folder: str) -> None:
        self.room = _ROOM
        self.pickler = ValuePickler()
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._batches_in_file = 0  # not counting those that have been released

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):  # it would only repeat a write that has failed already
                self._file.close()

    @property
    def is_full(self) -> bool:
        return self.room < 0 or self._batches_in_file > 0

    def write(self, items: list[Any]) -> int:
        """Append a batch of items to the file, and return the offset from which to `read` it."""
        with OWN_WORK:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - closed in __exit__
            if not self._batches_in_file:
                self._file.truncate(0)
            offset = self._file.seek(0, 2)
            pickle.dump(items, self._file)
            self._file.flush()
        self._batches_in_file += 1
        return offset

    def read(self, offset: int) -> Any:
        assert self._file
        with OWN_WORK:
            self._file.seek(offset)
            return pickle.load(self._file)

    def free(self, size: int, batches: int) -> None:
        self.room += size
        self._batches_in_file -= batches


class Spool:
    """A list that can be appended to, and then read any number of times."""

    __slots__ = ("_has_pickles", "_items", "_offsets", "_size", "_spooler")

    def __init__(self, spooler: Spooler) -> None:
        self._spooler = spooler
        self._items: list[Any] = []
        self._offsets: tuple[int, ...] | list[int] = ()
        self._size = 0
        self._has_pickles = False

    @property
    def is_large(self) -> bool:
        return self._size > _LARGE or bool(self._offsets)

    def append(self, item: Any) -> None:
        spooler = self._spooler
        size = _SCALAR_BYTES
        for part in item if type(item) is tuple else (item,):
            if (kind := type(part)) is str or kind is bytes:
                size += _SCALAR_BYTES + 2 * len(part)
            elif kind in SCALARS and (kind is not int or part.bit_length() <= 64):
                size += _SCALAR_BYTES
            else:  # it may change after it has been yielded
                item, self._has_pickles = pickled(item, spooler.pickler), True
                size = _SCALAR_BYTES + len(item)
                break
        self._items.append(item)
        self._size += size
        spooler.room -= size
        if spooler.room < 0 and self._size > _LARGE:
            self._offsets = offsets = self._offsets if isinstance(self._offsets, list) else []
            offsets.append(spooler.write(self._items))
            spooler.free(self._size, 0)
            self._items, self._size = [], 0

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)
            del item  # user code may rely on the item being freed now

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._items)
        if self._offsets:
            items = chain(chain.from_iterable(map(self._spooler.read, self._offsets)), items)
        return (pickle.loads(item) if type(item) is Pickle else item for item in items) if self._has_pickles else items

    def release(self) -> None:
        """Return the spool's memory and file space to the spooler. The spool must not be used again."""
        self._spooler.free(self._size, len(self._offsets))
