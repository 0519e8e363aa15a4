"""How a job's input is divided: segments of files, the splits that they make up, and how large those should be."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from aiomr.storage.growth import LogMark

LARGEST_SPLIT = 64 << 20
_STREAM_DIVISOR = 8  # a stream runs a few splits ahead of its consumer, so they are this many times smaller


@dataclass(frozen=True)
class Extract:
    """Some whole records of a compressed file, which the host has unpacked into a scratch file.

    A segment or a span that has one counts its positions from the extract's start.
    """

    path: str  # of the scratch file, or "" once that has been dropped
    offset: int  # where it starts in the unpacked file
    size: int
    lines: int  # the number of line endings before it
    stored: int  # how many of the compressed bytes it stands for
    problem: str = ""  # why the file cannot be read beyond it


@dataclass(frozen=True)
class Segment:
    """A part of one file. A split is a list of segments. In the host, the path of a file in a store is its `File`."""

    path: str
    size: int
    start: int
    end: int
    divisible: bool = True
    is_scratch: bool = False  # the host wrote the file for this job, so users do not know it and nodes do not see it
    version: int = 0  # changes whenever a user's file is written
    detail: Any = None  # for the source's own use
    log: LogMark | None = None  # set if the file may grow while the job runs
    extract: Extract | None = None  # set if the host has unpacked this part of the file

    @property
    def width(self) -> int:
        """The segment's share of its split's range. An empty file takes up room too, so that it has one task."""
        return max(self.end - self.start, 1)

    def with_extract_at(self, path: str) -> Segment:
        """Return the segment with its extract, if it has one, in another scratch file. "" stands for none."""
        return replace(self, extract=replace(self.extract, path=path)) if self.extract else self


async def _at_once() -> None:
    pass


@dataclass(frozen=True)
class Planning:
    """What a source is told when it is cut into splits.

    In a map-only job, a scratch segment's file in `folder` is removed once its splits have been mapped. So all the
    splits that share such a file must be yielded together.
    """

    workers: int
    split_size: int | None
    separate_files: bool  # no split may hold more than one file
    folder: str  # for files of its own
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]
    in_callers_thread: Callable[[Callable[[], Any]], Awaitable[Any]]  # where the caller is blocked; else in a daemon
    limit: int | None = None  # on the number of records
    host_feeds: float = 0  # how many workers one thread of the host can unpack for, or 0 if it should not unpack
    note_planned: Callable[[float], None] = lambda share: None  # takes the share of the input that is in splits so far
    is_streamed: bool = False  # a consumer is waiting for each split's output
    paced_size: Callable[[], int] = lambda: 1  # in a stream, how many records the next split should have
    until_needed: Callable[[], Awaitable[None]] = _at_once  # waits until the job has no map task queued
    is_checkpointed: bool = False  # splits should stay as they are when the input changes a little

    def within_limit(self, records: int) -> int:
        """How many records to take from a source that has this many."""
        return records if self.limit is None else min(records, self.limit)

    def size_for(self, total: int, largest: int = LARGEST_SPLIT) -> int:
        """The split size asked for, or else the one that gives each worker an equal number of equal splits."""
        if self.is_streamed:
            largest = largest // _STREAM_DIVISOR + 1
        rounds = -(-total // (self.workers * largest)) or 1
        size = -(-total // (self.workers * rounds)) or 1
        step = 1 << max(size.bit_length() - 4, 0) if self.is_checkpointed else 1
        return self.split_size or -(-size // step) * step


def pack(files: Iterable[Segment], size: int, *, separate: bool = False) -> list[list[Segment]]:
    """Make splits of about `size`, by cutting large files and putting small ones together."""
    splits: list[list[Segment]] = []
    room = 0
    for file in files:
        start = file.start
        while True:
            if room <= 0 or (start == file.start and (separate or (not file.divisible and file.width > 2 * room))):
                splits.append([])
                room = size
            end = min(start + room, file.end) if file.divisible else file.end
            segment = replace(file, start=start, end=end)
            splits[-1].append(segment)
            room -= segment.width
            if (start := end) >= file.end:
                break
    return splits
