"""Note which record user code is working on, in a file that outlives the worker.

The file begins with the record's number plus one, or 0 between records. That part is mapped into memory, so it costs
no system call and survives SIGKILL. Finding a record's line can be slow, so only a suspect's is written after it.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from aiomr.scheduler.events import Watch
from aiomr.worker.protocol import Failure, pack, unpack

T = TypeVar("T")

_NAME = "note"
_NUMBER_BYTES = 8


class Note:
    """The note of one map attempt that has a `Watch`."""

    def __init__(self, folder: str, watch: Watch) -> None:
        self._path = os.path.join(folder, _NAME)
        self._suspects, self._killers = set(watch.suspects), watch.killers
        self._records = 0
        with open(self._path, "w+b", buffering=0) as file:
            file.write(bytes(_NUMBER_BYTES))
            self._current = memoryview(mmap.mmap(file.fileno(), _NUMBER_BYTES)).cast("Q")

    def each(
        self, records: Iterator[T], locate: Callable[[], dict[str, Any]], skip: Callable[[str], None]
    ) -> Iterator[T]:
        """Yield the records, each noted until the next is asked for. For a known killer, call `skip` instead."""
        for record in records:
            number = self._records
            self._records += 1
            if number in self._killers:
                skip(self._killers[number])
                continue
            if number in self._suspects:
                with open(self._path, "r+b") as file:
                    file.seek(_NUMBER_BYTES)
                    file.write(pack([number, Failure(**locate())]))
                    file.truncate()
            self._current[0] = number + 1
            yield record
            self._current[0] = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Blame no record for a death within this block."""
        current, self._current[0] = self._current[0], 0
        yield
        self._current[0] = current

    def paused_between(self, blocks: Iterator[T]) -> Iterator[T]:
        """Yield blocks of output, and blame no record for what is then done with them, such as sorting."""
        for block in blocks:
            with self.paused():
                yield block


def read_note(folder: str) -> tuple[int | None, Failure | None]:
    """Return the number of the record on which an attempt died, and its place. Either is None if it is not known."""
    try:
        with open(os.path.join(folder, _NAME), "rb") as file:
            number, rest = int.from_bytes(file.read(_NUMBER_BYTES), sys.byteorder) - 1, file.read()
    except OSError:
        return None, None
    if number < 0:
        return None, None
    with suppress(ValueError):  # no suspect has been reached
        described, where = unpack(rest)
        if described == number:
            return number, where
    return number, None
