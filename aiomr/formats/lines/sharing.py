"""Let every worker share a compressed file that can only be unpacked from its start.

A thread of the host unpacks the file once, into scratch files of whole records. These *extracts* are plain, so tasks
read and split them like any plain file. They are made in *rounds*, and each round is divided evenly among the workers,
which map it while the next is unpacked. Where the extracts are cut depends only on the unpacked bytes and the number
of workers, never on timing.

A pipe is shared in the same way. If its records are wanted at once, a round also ends whenever its writer pauses.
"""

from __future__ import annotations

import asyncio
import heapq
import os
import threading
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Protocol, TypeAlias

from aiomr.codecs.base import Codec, sliced
from aiomr.errors import InputError, no_scratch
from aiomr.formats.base import Span
from aiomr.formats.lines.pieces import Piece
from aiomr.formats.lines.reader import count_endings
from aiomr.formats.splits import Extract, Planning, Segment, pack
from aiomr.storage.files import File
from aiomr.storage.stores import StoreUnavailable

# Takes bytes that start with a record, and whether they start the file. Returns the offset of the last record that is
# certain to start among them or at their end, or else 0.
Cutter: TypeAlias = Callable[[bytes, bool], int]

# The first round is small, so that the workers start soon. Later ones are large, since each task has a fixed cost.
_FIRST_ROUND, _LARGEST_ROUND, _GROWTH = 16 << 20, 128 << 20, 4
# A pipe that may never end has smaller rounds, so that its first output comes soon and it needs little scratch.
_FIRST_EAGER_ROUND, _LARGEST_EAGER_EXTRACT = 1 << 20, 16 << 20
_BLOCK_BYTES = 1 << 18
_USUAL_RATIO = 4
_EVEN_ENOUGH = 1.15
_UNNOTICED = 2 << 20  # so many bytes more for each worker are not worth weighing
_READ_ATTEMPTS = 3


class Stream(Protocol):
    """What this module needs of a `StreamFormat`."""

    max_record_size: int

    def codec_for(self, path: File) -> Codec | None: ...
    def splittable(self, path: File) -> bool: ...
    def cutter(self, span: Span) -> Cutter: ...
    def unpacked_from(self, span: Span, offset: int) -> Iterator[Piece]: ...


class Reading(Protocol):
    """The unpacked bytes of a file or a pipe."""

    @property
    def reached(self) -> int:
        """How many of the stored bytes have been read."""

    def pieces(self) -> Iterator[bytes | None]:
        """Yield the bytes. None says that those so far should not wait for more."""


class Pipe(Reading, Protocol):
    cutter: Cutter
    stopped: threading.Event  # once it is set, `pieces` no longer waits for the writer


class _Records(NamedTuple):
    """Some whole records of a file that is being unpacked."""

    data: bytes
    reached: int  # how many of the stored bytes have been read
    is_last: bool = False
    problem: str = ""  # as in an Extract
    is_due: bool = False  # a pipe's writer has paused after them


def worth_sharing(source: Stream, files: list[Segment], planning: Planning) -> set[str]:
    """Return the paths of the files that the host should unpack: none, if whole files keep the workers busy."""
    codecs = {file.path: codec for file in files if (codec := source.codec_for(File(file.path)))}

    def work(segment: Segment) -> int:
        return segment.width * (_USUAL_RATIO if segment.path in codecs else 1)

    share = sum(map(work, files)) / planning.workers
    large = [file for file in files if not file.divisible and work(file) > share / 8]
    # A plain file that could be split, but is not, can be read only from its start, as a member of a zip can.
    large = [file for file in large if file.path in codecs or source.splittable(File(file.path))]
    if not large:
        return set()
    loads = [0] * planning.workers
    for split in pack(files, planning.size_for(sum(file.width for file in files))):
        heapq.heapreplace(loads, loads[0] + sum(map(work, split)))
    # One thread can feed only so many workers. If more would be busy anyway, it would hold them back.
    feeds = (
        1.5 if any(file.path in codecs and codecs[file.path].name == "xz" for file in large) else planning.host_feeds
    )
    keeps_up = sum(map(work, large)) <= feeds * (max(loads) + _UNNOTICED)
    return {file.path for file in large} if keeps_up and max(loads) > _EVEN_ENOUGH * share else set()


async def shared_splits(
    source: Stream, files: list[Segment], shared: set[str], planning: Planning
) -> AsyncIterator[list[list[Segment]]]:
    """Yield the splits of `files` a round at a time, with extracts in place of the files whose paths are `shared`."""
    unpacker = _Unpacker(source, planning, threading.Event())
    segments = (each for file in files for each in (unpacker.of_file(file) if file.path in shared else [file]))
    async with aclosing(unpacker.splits(segments)) as stream:
        async for splits in stream:
            planning.note_planned(unpacker.planned / sum(file.size for file in files))
            yield splits


def piped_splits(
    source: Stream, head: Segment, pipe: Pipe, planning: Planning, *, is_eager: bool
) -> AsyncIterator[list[list[Segment]]]:
    """Yield the splits of a pipe a round at a time. `head` is the file that stands for it."""
    unpacker = _Unpacker(source, planning, pipe.stopped)
    if is_eager:
        unpacker.round_size = _FIRST_EAGER_ROUND
        unpacker.largest_round = min(_LARGEST_EAGER_EXTRACT * planning.workers, _LARGEST_ROUND)
    return unpacker.splits(unpacker.extracts(head, pipe, pipe.cutter, is_pipe=True))


class _Unpacker:
    """Makes the extracts of one source. It does its work in a thread."""

    def __init__(self, source: Stream, planning: Planning, stopped: threading.Event) -> None:
        self._source, self._planning, self._stopped = source, planning, stopped
        self.round_size, self.largest_round = _FIRST_ROUND, _LARGEST_ROUND
        self.planned = 0  # how many of the files' stored bytes have been dealt with
        self._is_due = False  # the latest extract ends its round
        self._line_size = 0  # the mean in that extract. A smaller split would likely have no record

    async def splits(self, segments: Iterator[Segment]) -> AsyncGenerator[list[list[Segment]], None]:
        steps, step, in_thread = self._rounds(segments), None, self._planning.in_thread
        try:
            # A step makes one extract, so that other jobs get their turn at the host's threads.
            while True:
                step = asyncio.ensure_future(in_thread(lambda: next(steps, None)))
                if (splits := await asyncio.shield(step)) is None:
                    return
                if splits:
                    yield splits
        finally:
            self._stopped.set()
            if step:  # the job's folder is about to be removed, so the thread must have left it
                await asyncio.gather(step, return_exceptions=True)
            steps.close()

    def _rounds(self, segments: Iterator[Segment]) -> Generator[list[list[Segment]], None, None]:
        """After each extract, yield the splits of the round that it completes, or else an empty list."""
        waiting: list[Segment] = []
        unpacked = 0

        def splits() -> list[list[Segment]]:
            size = self._planning.size_for(sum(segment.width for segment in waiting))
            return pack(waiting, max(size, self._line_size) if self._is_due else size)

        for segment in segments:
            waiting.append(segment)
            self.planned += segment.extract.stored if segment.extract else segment.size
            if not segment.extract:
                continue
            if segment.extract.problem:  # the job will fail, so the rest is not needed
                break
            if (unpacked := unpacked + segment.extract.size) < self.round_size and not self._is_due:
                yield []
                continue
            yield splits()
            if unpacked >= self.round_size:
                self.round_size = min(_GROWTH * self.round_size, self.largest_round)
            waiting, unpacked = [], 0
        yield splits()

    def of_file(self, file: Segment) -> Iterable[Segment]:
        span = Span(file.path, file.size, 0, file.size, detail=file.detail)
        try:
            return self.extracts(file, _Reading(self._source, span), self._source.cutter(span), is_pipe=False)
        except (InputError, OSError, ValueError):
            return [file]  # a task will meet the same trouble, and knows how to report it

    def extracts(self, file: Segment, reading: Reading, cutter: Cutter, *, is_pipe: bool) -> Iterator[Segment]:
        """Unpack one file. If it cannot be read to its end, the last extract says why, and its task reports that."""
        offset = lines = stored = 0
        with closing(self._whole_records(reading, cutter)) as blocks:
            while True:
                path = File(os.path.join(self._planning.folder, f"extract-{uuid.uuid4().hex}"))
                size = endings = 0
                try:
                    with path.create() as scratch:
                        for block in blocks:
                            size += scratch.write(block.data)
                            endings += 0 if block.problem else count_endings(block.data)  # no extract follows that one
                            if block.is_due or size >= self.round_size / self._planning.workers:
                                break
                except OSError as error:
                    raise no_scratch(self._planning.folder, error) from None
                if not size and not (is_pipe and block.problem):
                    path.remove()
                    if not offset:  # the file is empty, or fails at once
                        yield file
                    return
                self._is_due, self._line_size = block.is_due, -(-size // max(endings, 1))
                reached = file.size if block.is_last and not is_pipe else block.reached
                extract = Extract(str(path), offset, size, lines, reached - stored, block.problem)
                yield replace(file, end=size, divisible=not block.problem, extract=extract)
                if block.is_last:
                    return
                offset, lines, stored = offset + size, lines + endings, reached

    def _whole_records(self, reading: Reading, cutter: Cutter) -> Generator[_Records, None, None]:
        """Yield the file's unpacked bytes in blocks that each end with a record."""
        held, size, tried, is_first, problem = [], 0, 0, True, ""
        ready = b""  # a block waits for the next, so that the file's last extract is not a scrap
        # A record's end may show only once the next line is whole, which may be as long again.
        most = 2 * self._source.max_record_size + _BLOCK_BYTES
        try:
            for block in _in_blocks(reading.pieces()):
                if self._stopped.is_set():
                    raise InputError("the job has ended")
                held.append(block)
                # Each search starts afresh, so in a long record the next one waits for twice as much.
                size += len(block)
                if block and size < (min(2 * tried, most) if tried <= most else tried + most // 4):
                    continue
                data = b"".join(held)
                cut = cutter(data.removesuffix(b"\r"), is_first)  # an LF may follow
                held, size, tried = [data[cut:]], size - cut, 0 if cut else size
                if cut:
                    if ready:
                        yield _Records(ready, reading.reached)
                    ready, is_first = data[:cut], False
                if ready and not block:
                    yield _Records(ready, reading.reached, is_due=True)
                    ready = b""
                if cut:
                    continue
                # Readers count a CRLF as one byte. It is counted by the block, so that the GIL is soon free again.
                blocks = range(0, size, _BLOCK_BYTES)
                if size > most and size - sum(data.count(b"\r\n", at, at + _BLOCK_BYTES + 1) for at in blocks) > most:
                    problem = "a record is too long. If the file really has such records, raise max_record_size="
                    break
        except InputError as error:
            held, problem = [], str(error)
        yield _Records(b"".join([ready, *held]), reading.reached, True, problem)


def _in_blocks(pieces: Iterator[bytes | None]) -> Iterator[bytes]:
    """Yield the same bytes in blocks of one size. At a pause, yield what there is, and then an empty block."""
    for is_pause, run in groupby(pieces, lambda piece: piece is None):
        blocks = (piece or b"" for piece in run)
        yield from blocks if is_pause else sliced(blocks, _BLOCK_BYTES)


class _Reading:
    """Reads a file's unpacked bytes. After an error of the disk or the network it starts again, as a task would."""

    def __init__(self, source: Stream, span: Span) -> None:
        self._source, self._span = source, span
        self.reached = 0  # in the stored file

    def pieces(self) -> Iterator[bytes]:
        given = 0
        for attempt in range(1, _READ_ATTEMPTS + 1):
            try:
                for data, _, end in self._source.unpacked_from(self._span, given):
                    given, self.reached = given + len(data), max(self.reached, min(end, self._span.size))
                    yield data
                return
            except (OSError, StoreUnavailable) as error:
                if attempt == _READ_ATTEMPTS:
                    raise InputError(f"{self._span.path} cannot be read: {error}") from error
