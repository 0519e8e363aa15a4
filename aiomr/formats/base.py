"""What a format is: a way to read a span of a file as chunks of records, and to write pairs to a file."""

from __future__ import annotations

import copy
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Literal, NoReturn, Self, TypeAlias

from aiomr.columns import batches, objects
from aiomr.columns.arrays import Column
from aiomr.columns.collect import to_column
from aiomr.errors import InputError, UsageError, brief
from aiomr.storage.files import File, OutputFolder
from aiomr.storage.listing import list_files

# What a mapper takes: a list of objects; Arrow data; or, for a Program, bytes in which every line ends in LF.
# A format that has no lines of its own gives records when asked for them.
Form: TypeAlias = Literal["records", "batch", "lines"]
Pairs: TypeAlias = Iterator[tuple[Column, Column]]  # keys and values, a block at a time
PathArgument: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

LARGEST_SPLIT = 64 << 20
_CHUNK_RECORDS = 4096
_CHUNK_BYTES = 1 << 18


class BadRecord(InputError):
    """One record cannot be read, but those after it can."""

    def __init__(self, place: str, record: object, problem: str) -> None:
        super().__init__(problem)
        self.place = place  # such as "line 12"
        self.record = brief(record)


def _raise(bad: BadRecord) -> NoReturn:
    raise bad


@dataclass
class Span:
    """The part of a file to read: the records that begin in `start <= position < end`.

    A format chooses what a record's position is. It only has to lie in `range(size)`, and not fall from one record
    to the next. `end` shrinks when the task is split, though never below the `end` of a chunk already given, so a
    reader looks at it afresh after each chunk.
    """

    path: str
    size: int
    start: int
    end: int
    form: Form = "records"
    reject: Callable[[BadRecord], None] = _raise  # returns if the record may be skipped
    detail: Any = None  # what the source put in the Segment

    @property
    def file(self) -> File:
        """The file to read, as in `with span.file.open() as stream`."""
        return File(self.path)

    def convert(self, records: list[Any]) -> Any:
        """Python objects in the form that is asked for."""
        return batches.to_batch(to_column(records)) if self.form == "batch" else records


@dataclass
class Chunk:
    """Some records, a few hundred kB of them, in the form that the span asks for."""

    data: Any
    end: int  # the records so far, and all that the reader has committed itself to, lie before this position
    place: Callable[[int], str]  # where the record at an index is, such as "line 12"; called only for errors
    positions: Callable[[], Sequence[int]] | None = None  # of each record; lets a task be split within the chunk


@dataclass(frozen=True)
class Segment:
    """A part of one file. A split is a list of segments."""

    path: str
    size: int
    start: int
    end: int
    divisible: bool = True
    is_scratch: bool = False  # the host wrote the file for this job, so users do not know it and nodes do not see it
    version: int = 0  # changes whenever a user's file is written
    detail: Any = None  # for the source's own use

    @property
    def width(self) -> int:
        """Its share of the split's range. An empty file takes up room too, so that it belongs to one task."""
        return max(self.end - self.start, 1)


@dataclass(frozen=True)
class Planning:
    """What a source is told when it is cut into splits."""

    workers: int
    split_size: int | None
    separate_files: bool  # no split may hold more than one file
    folder: str  # for files of its own
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]
    in_callers_thread: Callable[[Callable[[], Any]], Awaitable[Any]]  # where the caller is blocked; else in any thread

    def size_for(self, total: int, largest: int = LARGEST_SPLIT) -> int:
        """The split size asked for, or else the one that gives each worker an equal number of equal splits."""
        rounds = -(-total // (self.workers * largest)) or 1
        return self.split_size or -(-total // (self.workers * rounds)) or 1


class Source:
    """Where records come from."""

    def snapshot(self) -> Source:
        """The source as it is now, which later changes in the host do not reach. It is called at `submit`."""
        return self

    def needs(self) -> Sequence[Any]:
        """The user's classes that its records are known to hold, and that must therefore travel with the job."""
        return ()

    def files(self) -> list[Segment]:
        """The user's files that it will read, each whole. Raises if any is missing. Runs in a thread."""
        return []

    def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        """Its splits in input order, some at a time. The next are asked for when the workers run short."""
        raise NotImplementedError

    def reader(self) -> Source:
        """What workers get in its place: enough to `read`, and no data."""
        return self

    def read(self, span: Span) -> Iterator[Chunk]:
        raise NotImplementedError


class Format(Source):
    """Files of one kind, as a source or as an output.

    A subclass gives `read_records`, `write_pairs` or both, which deal in Python objects. To split a file between
    tasks or to work on columns, it gives `read` or `write` in their place.
    """

    _folder: str | None = None  # from which relative paths start, if not the working folder

    def __init__(self, *paths: PathArgument) -> None:
        self.paths = [_path(path) for given in paths for path in (given if _is_collection(given) else [given])]  # type: ignore[union-attr]

    def splittable(self, path: File) -> bool:
        """Whether `read` can start and stop inside this file. If not, its span is always the whole of it."""
        return False

    @property
    def suffix(self) -> str:
        """Of the parts that it writes."""
        return ""

    def read_records(self, file: BinaryIO) -> Iterable[Any]:
        """The records of a whole file. A BadRecord among them stands for one that could not be read."""
        raise UsageError(f"{type(self).__name__} can be written, but not read")

    def write_pairs(self, file: BinaryIO, pairs: Iterator[tuple[Any, Any]]) -> None:
        raise UsageError(f"{type(self).__name__} can be read, but not written")

    def read(self, span: Span) -> Iterator[Chunk]:
        def chunk(end: int) -> Chunk:
            return Chunk(span.convert(records), end, partial(numbered, "record", number - len(records)))

        records: list[Any] = []
        number = given = 0
        # The second handle tells the position even after the format has closed the first.
        with open(span.path, "rb", buffering=0) as raw, open(raw.fileno(), "rb", closefd=False) as file:
            for record in self.read_records(file):
                is_bad, position = isinstance(record, BadRecord), raw.tell()
                if records and (is_bad or len(records) >= _CHUNK_RECORDS or position - given > _CHUNK_BYTES):
                    yield chunk(given := position)
                    records = []
                span.reject(record) if is_bad else records.append(record)
                number += 1
        if records:
            yield chunk(span.end)

    def write(self, path: File, pairs: Pairs) -> None:
        with path.create() as file:
            self.write_pairs(file, chain.from_iterable(zip(*map(objects.iterate, block)) for block in pairs))

    def write_folder(self, folder: OutputFolder, pairs: Pairs) -> list[File]:
        """Write one attempt's share of an output, and return the files that were made. There may be none."""
        self.write_draft(file := folder.new_file(), pairs)
        return [file] if file.exists() else []

    def write_draft(self, path: File, pairs: Pairs) -> None:
        """Write one part of an output. `reconcile` sees it before it is published, so it need not be final."""
        self.write(path, pairs)

    def reconcile(self, parts: Sequence[File]) -> None:
        """Make the written parts one dataset, before they are published. It may rewrite or delete any of them.

        It runs in a thread of the host, so it should not hold a whole part in memory.
        """

    def snapshot(self) -> Self:
        frozen = copy.copy(self)
        frozen.paths, frozen._folder = list(self.paths), os.getcwd()
        return frozen

    def files(self) -> list[Segment]:
        if not self.paths:
            raise UsageError("no input was named. For no records at all, pass aiomr.items([])")
        return [
            Segment(path, stat.st_size, 0, stat.st_size, self.splittable(File(path)), version=stat.st_mtime_ns)
            for path, stat in list_files(self.paths, self._folder)
        ]

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        size = planning.size_for(sum(file.width for file in files))
        yield await planning.in_thread(lambda: pack(files, size, separate=planning.separate_files))

    def reader(self) -> Self:
        light = copy.copy(self)
        light.paths = []
        return light

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(brief, self.paths[:3]))}{', ...' * (len(self.paths) > 3)})"


def numbered(noun: str, before: int, index: int) -> str:
    """The place of a chunk's record, given how many come before the chunk."""
    return f"{noun} {before + index + 1}"


def pack(files: Iterable[Segment], size: int, *, separate: bool = False) -> list[list[Segment]]:
    """Splits of about `size`: large files are cut, and small ones are put together."""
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


def _is_collection(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes)


def _path(path: object) -> str:
    if isinstance(path, Source) or hasattr(path, "as_source"):
        raise UsageError(
            "a list holds paths only. To read several sources, give the job a dict of mappers, one for each"
        )
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{brief(path)} is not a path. To use data in memory as the records, pass aiomr.items(data)")
    # A library's cloud path would give the name of a local copy, and so hide that it is a URL.
    return str(path) if "://" in str(path) else os.fspath(path)
