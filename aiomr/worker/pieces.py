"""Write a reduce attempt's output so that its task can still be split.

Few formats' files can be joined. So while an attempt writes its part, it keeps a copy of the pairs. If its task is
split, the copy is its output, and the host writes the part from the copies of all the pieces.
"""

from __future__ import annotations

import time
from contextlib import ExitStack

from aiomr.columns.arrays import Column
from aiomr.formats.base import Format, Pairs
from aiomr.formats.memory.stored import store_block
from aiomr.shuffle.runs import RunWriter
from aiomr.storage.files import File
from aiomr.storage.output_folder import OutputFolder
from aiomr.worker.key_range import KeyRangeReader

_HELD_BYTES = 8 << 20
# Above this rate of output a copy would cost more than 1% of the task's time. Little is lost by keeping such a task
# whole: much of its time goes on writing the part, which pieces could not share.
_BYTES_PER_SECOND = 8 << 20
_FASTEST_WRITING = 100 << 20  # bytes per second, for a format that holds rows back and so seems to take no time


def write_divisibly(output: Format, keys: KeyRangeReader, folder: OutputFolder, pairs: Pairs) -> list[File]:
    """Write the pairs, and return the files of the part or, if `keys.is_piece` by then, the file of the piece."""
    with _Copy(folder) as copy:
        if not keys.is_piece:
            files = output.write_folder(folder, _while_whole(pairs, copy, keys))
            if not keys.is_piece and keys.keep_whole():
                return files
        for block in pairs:
            copy.add(block)
        return [copy.flush()]


def _while_whole(pairs: Pairs, copy: _Copy, keys: KeyRangeReader) -> Pairs:
    """Pass on the pairs until the task is split, and copy them for as long as it may be."""
    began = time.monotonic()
    for block in pairs:
        is_costly = copy.size + _size_of(block) > _HELD_BYTES + _BYTES_PER_SECOND * (time.monotonic() - began)
        if (is_costly or not keys.is_divisible) and not keys.is_piece and keys.keep_whole():
            copy.drop()
        else:
            copy.add(block)
        if keys.is_piece:
            return
        before = time.monotonic()
        yield block
        keys.seconds_at_stake += max(time.monotonic() - before, _size_of(block) / _FASTEST_WRITING)


def _size_of(block: tuple[Column, Column]) -> int:
    return sum(column.get_total_buffer_size() for column in block if column is not None)


class _Copy(ExitStack):
    """Blocks of pairs: in memory at first, and in a file once there are many."""

    def __init__(self, folder: OutputFolder) -> None:
        super().__init__()
        self.size = 0
        self._folder = folder
        self._held: list[tuple[Column, Column]] = []
        self._run: RunWriter | None = None

    def add(self, block: tuple[Column, Column]) -> None:
        self._held.append(block)
        self.size += _size_of(block)
        if self.size > _HELD_BYTES:
            self.flush()

    def flush(self) -> File:
        self._run = self._run or self.enter_context(RunWriter(self._folder.new_file().with_suffix(".piece")))
        for keys, values in self._held:
            store_block(self._run, keys, values)
        self._held.clear()
        return File(self._run.path)

    def drop(self) -> None:
        self._held.clear()
        if self._run:
            self.close()
            File(self._run.path).remove()
            self._run = None
