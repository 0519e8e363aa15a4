"""Let every worker share a compressed file that can only be unpacked from its start.

A thread of the host unpacks the file once, into scratch files of whole records. These *extracts* are plain, so tasks
read and split them like any plain file. They are made in *rounds*, and each round is divided evenly among the workers,
which map it while the next is unpacked. Where the extracts are cut depends only on the unpacked bytes and the number
of workers, never on timing.
"""

from __future__ import annotations

import asyncio
import heapq
import os
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

from aiomr.codecs.base import Codec, sliced
from aiomr.errors import InputError, no_scratch
from aiomr.formats.base import Extract, Planning, Segment, Span, pack
from aiomr.formats.lines.pieces import Piece
from aiomr.formats.lines.reader import count_endings
from aiomr.storage.files import File

# Takes bytes that start with a record, and whether they start the file. Returns the offset of the last record that is
# certain to start among them or at their end, or else 0.
Cutter: TypeAlias = Callable[[bytes, bool], int]

# The first round is small, so that the workers start soon. Later ones are large, since each task has a fixed cost.
_FIRST_ROUND, _LARGEST_ROUND, _GROWTH = 16 << 20, 128 << 20, 4
_BLOCK_BYTES = 1 << 18
_USUAL_RATIO = 4
_EVEN_ENOUGH = 1.15
_UNNOTICED = 2 << 20  # so many bytes more for each worker are not worth weighing
_READ_ATTEMPTS = 3


class Stream(Protocol):
    """What this module needs of a `StreamFormat`."""

    max_record_size: int

    def codec_for(self, path: File) -> Codec | None: ...
    def cutter(self, span: Span) -> Cutter: ...
    def unpacked_from(self, span: Span, offset: int) -> Iterator[Piece]: ...


class _Records(NamedTuple):
    """Some whole records of a file that is being unpacked."""

    data: bytes
    reached: int  # how many of the stored bytes have been read
    is_last: bool = False
    problem: str = ""  # as in an Extract


def worth_sharing(source: Stream, files: list[Segment], planning: Planning) -> set[str]:
    """Return the paths of the files that the host should unpack: none, if whole files keep the workers busy."""
    codecs = {file.path: codec for file in files if (codec := source.codec_for(File(file.path)))}

    def work(segment: Segment) -> int:
        return segment.width * (_USUAL_RATIO if segment.path in codecs else 1)

    share = sum(map(work, files)) / planning.workers
    large = [file for file in files if file.path in codecs and not file.divisible and work(file) > share / 8]
    if not large:
        return set()
    loads = [0] * planning.workers
    for split in pack(files, planning.size_for(sum(file.width for file in files))):
        heapq.heapreplace(loads, loads[0] + sum(map(work, split)))
    # One thread can feed only so many workers. If more would be busy anyway, it would hold them back.
    feeds = 1.5 if any(codecs[file.path].name == "xz" for file in large) else planning.host_feeds
    keeps_up = sum(map(work, large)) <= feeds * (max(loads) + _UNNOTICED)
    return {file.path for file in large} if keeps_up and max(loads) > _EVEN_ENOUGH * share else set()


async def shared_splits(
    source: Stream, files: list[Segment], shared: set[str], planning: Planning
) -> AsyncIterator[list[list[Segment]]]:
    """Yield the splits of `files` a round at a time, with extracts in place of the files whose paths are `shared`."""
    unpacker = _Unpacker(source, planning)
    steps = unpacker.rounds(files, shared)
    step = None
    try:
        # A step makes one extract, so that other jobs get their turn at the host's threads.
        while (splits := await asyncio.shield(step := planning.in_thread(lambda: next(steps, None)))) is not None:
            if splits:
                planning.note_planned(unpacker.planned / sum(file.size for file in files))
                yield splits
    finally:
        unpacker.stopped.set()
        if step:  # the job's folder is about to be removed, so the thread must have left it
            await asyncio.gather(step, return_exceptions=True)
        steps.close()


class _Unpacker:
    """Makes the extracts of one source. It runs in a thread."""

    def __init__(self, source: Stream, planning: Planning) -> None:
        self._source, self._planning = source, planning
        self._round_size = _FIRST_ROUND
        self.stopped = threading.Event()
        self.planned = 0  # how many of the files' stored bytes have been dealt with

    def rounds(self, files: list[Segment], shared: set[str]) -> Generator[list[list[Segment]], None, None]:
        """After each extract, yield the splits of the round that it completes, or else an empty list."""
        waiting: list[Segment] = []
        unpacked = 0

        def splits() -> list[list[Segment]]:
            return pack(waiting, self._planning.size_for(sum(segment.width for segment in waiting)))

        for file in files:
            for segment in self._extracts(file) if file.path in shared else [file]:
                waiting.append(segment)
                self.planned += segment.extract.stored if segment.extract else file.size
                if not segment.extract:
                    continue
                if segment.extract.problem:  # the job will fail, so the rest is not needed
                    yield splits()
                    return
                if (unpacked := unpacked + segment.extract.size) < self._round_size:
                    yield []
                    continue
                yield splits()
                waiting, unpacked = [], 0
                self._round_size = min(_GROWTH * self._round_size, _LARGEST_ROUND)
        yield splits()

    def _extracts(self, file: Segment) -> Iterator[Segment]:
        """Unpack one file. If it cannot be read to its end, the last extract says why, and its task reports that."""
        span = Span(file.path, file.size, 0, file.size, detail=file.detail)
        try:
            blocks = self._whole_records(span, self._source.cutter(span))
        except (InputError, OSError, ValueError):
            yield file  # a task will meet the same trouble, and knows how to report it
            return
        offset = lines = stored = 0
        with closing(blocks):
            while True:
                path = File(os.path.join(self._planning.folder, f"extract-{uuid.uuid4().hex}"))
                size = endings = 0
                try:
                    with path.create() as scratch:
                        for block in blocks:
                            size, endings = size + scratch.write(block.data), endings + count_endings(block.data)
                            if size >= self._round_size / self._planning.workers:
                                break
                except OSError as error:
                    raise no_scratch(self._planning.folder, error) from None
                if not size:  # the file is empty, or fails at once
                    path.remove()
                    yield file
                    return
                extract = Extract(str(path), offset, size, lines, block.reached - stored, block.problem)
                yield replace(file, end=size, divisible=not block.problem, extract=extract)
                if block.is_last:
                    return
                offset, lines, stored = offset + size, lines + endings, block.reached

    def _whole_records(self, span: Span, cutter: Cutter) -> Generator[_Records, None, None]:
        """Yield the file's unpacked bytes in blocks that each end with a record."""
        held, size, tried, is_first, problem = [], 0, 0, True, ""
        ready = b""  # a block waits for the next, so that the file's last extract is not a scrap
        # A record's end may show only once the next line is whole, which may be as long again.
        most = 2 * self._source.max_record_size + _BLOCK_BYTES
        reading = _Reading(self._source, span)
        try:
            for block in sliced(reading.pieces(), _BLOCK_BYTES):
                if self.stopped.is_set():
                    raise InputError("the job has ended")
                held.append(block)
                # Each search starts afresh, so in a long record the next one waits for twice as much.
                if (size := size + len(block)) < (min(2 * tried, most) if tried <= most else tried + most // 4):
                    continue
                data = b"".join(held)
                cut = cutter(data.removesuffix(b"\r"), is_first)  # an LF may follow
                held, size, tried = [data[cut:]], size - cut, 0 if cut else size
                if cut:
                    if ready:
                        yield _Records(ready, reading.reached)
                    ready, is_first = data[:cut], False
                    continue
                # Readers count a CRLF as one byte. It is counted by the block, so that the GIL is soon free again.
                blocks = range(0, size, _BLOCK_BYTES)
                if size > most and size - sum(data.count(b"\r\n", at, at + _BLOCK_BYTES + 1) for at in blocks) > most:
                    problem = "a record is too long. If the file really has such records, raise max_record_size="
                    break
        except InputError as error:
            held, problem = [], str(error)
        yield _Records(b"".join([ready, *held]), span.size, True, problem)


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
            except OSError as error:
                if attempt == _READ_ATTEMPTS:
                    raise InputError(f"{self._span.path} cannot be read: {error}") from error
