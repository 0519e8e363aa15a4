"""Note which record user code is working on, in a file that outlives the worker.

The file begins with the record's number plus one, or 0 between records. That part is mapped into memory, so it costs
no system call and survives SIGKILL. Then comes a byte that says whether the record could be skipped. Finding a record's
line can be slow, so only a suspect's is written after that. To a note, a batch or a reducer's key is one record too.
"""

from __future__ import annotations

import mmap
import os
import sys
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from aiomr.scheduler.events import Watch
from aiomr.worker.blame import Found, without_whole
from aiomr.worker.protocol import Failure, pack, unpack

T = TypeVar("T")

_NAME = "note"
_NUMBER_BYTES = 8


class Note:
    """The note of one attempt that has a `Watch`."""

    def __init__(self, folder: str, watch: Watch, *, can_skip: bool) -> None:
        self._path = os.path.join(folder, _NAME)
        self._suspects, self._killers, self._wanted = set(watch.suspects), watch.killers, watch.wanted
        self._records = 0
        with open(self._path, "w+b", buffering=0) as file:
            file.write(bytes(_NUMBER_BYTES) + bytes([can_skip]))
            self._current = memoryview(mmap.mmap(file.fileno(), _NUMBER_BYTES)).cast("Q")

    def each(
        self, records: Iterator[T], locate: Callable[[], dict[str, Any]], skip: Callable[[str], None] | None = None
    ) -> Iterator[T]:
        """Yield the records, each noted until the next is asked for. For a known killer, call `skip` instead."""
        for record in records:
            number = self._records
            self._records += 1
            if self._wanted is not None:
                if number == self._wanted:
                    raise Found(**locate())
                continue
            if skip and number in self._killers:
                skip(self._killers[number])
                continue
            if number in self._suspects:
                with open(self._path, "r+b") as file:
                    file.seek(_NUMBER_BYTES + 1)
                    file.write(pack([number, Failure(**without_whole(locate()))]))
                    file.truncate()
            self._current[0] = number + 1
            yield record
            self._current[0] = 0

    async def following(self, work: Coroutine[Any, Any, None]) -> None:
        """Run one of several coroutines that take turns, and note its own record again whenever its turn comes."""

        @types.coroutine
        def turns() -> Generator[Any, Any, None]:
            own, resume = 0, partial(work.send, None)
            while True:
                self._current[0] = own
                try:
                    awaited = resume()
                except StopIteration:
                    return
                finally:
                    own, self._current[0] = self._current[0], 0
                try:
                    resume = partial(work.send, (yield awaited))
                except BaseException as error:
                    resume = partial(work.throw, error)

        await turns()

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


def read_note(folder: str, *, to_skip: bool = True) -> tuple[int | None, Failure | None]:
    """Return the number of the record on which an attempt died, and its place. Either is None if it is not known.

    With `to_skip`, only a record that a later attempt could skip is given.
    """
    try:
        with open(os.path.join(folder, _NAME), "rb") as file:
            number, rest = int.from_bytes(file.read(_NUMBER_BYTES), sys.byteorder) - 1, file.read()
    except OSError:
        return None, None
    if number < 0 or (to_skip and rest[:1] != b"\1"):
        return None, None
    with suppress(ValueError):  # no suspect has been reached
        described, where = unpack(rest[1:])
        if described == number:
            return number, where
    return number, None
