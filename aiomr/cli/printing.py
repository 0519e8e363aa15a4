"""Run a job, and print its output as one file, a piece at a time as the tasks finish."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO, cast

from aiomr.errors import Error, printable
from aiomr.formats.base import Format
from aiomr.formats.csv.format import csv
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.memory.stored import StoredFile
from aiomr.history import History
from aiomr.host.blocking import LoopThread
from aiomr.host.coordinator import to_the_end
from aiomr.host.outlet import Outlet
from aiomr.host.running import Running
from aiomr.job import Chainable
from aiomr.pool import Pool, run_sync
from aiomr.result import SyncResult
from aiomr.scheduler.events import Committed
from aiomr.settings import RunOptions, divide
from aiomr.storage.files import File

_COPY_BYTES = 1 << 20


def is_piecewise(output: Format) -> bool:
    """Whether an output's first rows can be printed before its last are known. A table's columns may depend on them."""
    return output.has_fixed_columns if isinstance(output, csv) else isinstance(output, StreamFormat)


class Printer:
    """Prints one job's output to `stream`. `folder` is for scratch. If `holds_back`, it prints only at the end."""

    def __init__(self, output: Format, stream: BinaryIO, folder: str, *, holds_back: bool) -> None:
        self._output, self._folder, self._holds_back = output, folder, holds_back
        self._screen = _Screen(stream)
        self._running: Running | SyncResult | None = None

    @property
    def history(self) -> History | None:
        return self._running.history if self._running else None

    def run(self, job: Chainable, source: Any, **options: Any) -> None:
        output, whole = self._output, File(os.path.join(self._folder, "whole"))
        target = whole if self._holds_back else _Printed(whole, self._screen)
        try:
            if options.get("checkpoint"):  # a stream takes none, so the job runs to its end first
                with run_sync(job, source, **options) as result:
                    self._running = result
                    output.write(target, result._columns())
            # Plain lines can be laid end to end, so the workers write them.
            elif isinstance(output, StreamFormat) and not isinstance(output, csv) and not output.codec:
                output.paths = [os.path.join(self._folder, "output")]
                outlet = _PartOutlet(output, self._folder)
                parts = self._blocks(job, source, options | {"output": output}, outlet)
                with closing(parts), target.create() as file:
                    for part in parts:
                        _move(part, file)
            else:
                with closing(self._blocks(job, source, options, Outlet())) as blocks:
                    output.write(target, blocks)
        except Error as error:
            error.history = error.history or self.history
            if self._screen.size:
                printed = "The output is incomplete: only its start was printed before this failure."
                message = re.sub(r"No output was published\. ?", "", str(error)).rstrip()
                error.args = (f"{message}\n{printed}",)
            raise
        if whole.exists():
            _move(whole, cast(BinaryIO, self._screen))
        if isinstance(output, StreamFormat) and output.codec and not self._screen.size:
            self._screen.write(output.codec.compress(b""))  # no bytes at all would be a damaged stream
        self._screen.finish()

    def _blocks(self, job: Chainable, source: Any, options: Any, outlet: Outlet) -> Any:
        """Run the job, and yield what its outlet gives. Closing the generator cancels the job."""
        for_pool, for_run = divide(options)
        pool, thread = Pool(**for_pool), LoopThread()

        async def submit() -> None:
            running = pool._submit(job, source, cast(RunOptions, for_run), is_awaited=True, outlet=outlet)
            self._running = running
            outlet.follow(running)

        async def close() -> None:
            try:
                await to_the_end(outlet.close())
            finally:
                await pool.close()

        try:
            thread.call(submit())
            while blocks := thread.call(outlet.take()):
                yield from blocks
        finally:
            try:
                thread.call(close())
            finally:
                thread.stop()


class _PartOutlet(Outlet):
    """Gives the files that tasks have written in the output's format, in place of blocks of pairs."""

    def __init__(self, output: Format, folder: str) -> None:
        super().__init__()
        self._output, self._waiting = output, folder

    def _place(self, committed: Committed, number: int) -> File:
        return File(os.path.join(self._waiting, f"part-{committed.attempt}-{number}"))

    def put(self, committed: Committed | None) -> None:
        if committed:  # the job removes its unpublished output when it ends, which may be before that is printed
            for number, path in enumerate(committed.output.paths):
                os.rename(path, self._place(committed, number))
        super().put(committed)

    def _read(self, committed: Committed) -> Iterator[Any]:
        for number in range(len(committed.output.paths)):
            part = self._place(committed, number)
            if committed.output.is_piece:  # a reduce task that was split leaves its pairs unformatted
                stored, part = part, part.with_suffix(".text")
                pairs = self._reader([StoredFile(stored, committed.output.records, committed.output.size)]).pairs()
                self._output.write(part, pairs)
                stored.remove()
            if part.exists():
                yield part


def _move(part: File, to: BinaryIO) -> None:
    with part.open() as file:
        shutil.copyfileobj(file, to, _COPY_BYTES)
    part.remove()


class _Screen(io.RawIOBase):
    """Standard output. It holds no line back, and it stays open when a format closes it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        self._unended: list[bytes] = []
        self.size = 0

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if self._is_terminal:  # whole lines only, so that no character is cut in two
            lines, ending, rest = bytes(data).rpartition(b"\n")
            if ending:
                self._show(b"".join([*self._unended, lines, ending]))
                self._unended.clear()
            self._unended.append(rest)
        else:
            self._stream.write(data)
        self._stream.flush()
        self.size += size
        return size

    def finish(self) -> None:
        self._show(b"".join(self._unended))
        self._stream.flush()

    def _show(self, lines: bytes) -> None:
        for line in io.BytesIO(lines):  # a terminal would obey any escape codes in the data
            self._stream.write("\t".join(map(printable, line.decode(errors="replace").split("\t"))).encode())

    def close(self) -> None:
        pass


class _Printed(File):
    """A file whose bytes go to standard output."""

    _screen: _Screen

    def __new__(cls, path: str, screen: _Screen) -> _Printed:
        file = super().__new__(cls, path)
        file._screen = screen
        return file

    def create(self) -> BinaryIO:
        return cast(BinaryIO, self._screen)
