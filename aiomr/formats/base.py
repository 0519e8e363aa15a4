"""What a format is: a way to read a span of a file as chunks of records, and to write pairs to a file."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, starmap
from typing import Any, BinaryIO, Literal, NoReturn, Self, TypeAlias

from aiomr import codecs
from aiomr.codecs.unpacking import Unpacked, is_from_decompressor
from aiomr.columns import batches
from aiomr.columns.arrays import Column
from aiomr.columns.collect import to_column
from aiomr.errors import InputError, OutputError, UsageError, brief
from aiomr.formats.records import is_pair, iterate
from aiomr.formats.splits import Extract, Planning, Segment, pack
from aiomr.storage.access import Storage, StorageOptions
from aiomr.storage.files import File
from aiomr.storage.growth import Log
from aiomr.storage.listing import Search, list_files
from aiomr.storage.output_folder import OutputFolder
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import in_parallel

# What a mapper takes: a list of objects; Arrow data; or, for a Program, bytes in which every line ends in LF.
# A format that has no lines of its own gives records when asked for them.
Form: TypeAlias = Literal["records", "batch", "lines"]
# A job's output, a block at a time: a column of keys and one of values. Steps give records, which have None for the
# keys, and for the values either a column or a RecordBatch whose Arrow types must be kept.
Pairs: TypeAlias = Iterator[tuple[Column, Column]]
PathArgument: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CHUNK_RECORDS = 4096
_CHUNK_BYTES = 1 << 18


class BadRecord(InputError):
    """Stands for one record that a format cannot read, though it can read those after it.

    A format yields it from `read_records`, or passes it to `Span.reject`. The job then fails with its place, unless
    `skip_bad_records` allows it to be passed over.

    Args:
        place: Where the record is in its file, such as "line 12".
        record: The record as it was found. A shortened repr of it is shown.
        problem: What is wrong with it.
    """

    def __init__(self, place: str, record: object, problem: str) -> None:
        super().__init__(problem)
        self.place = place
        self.record = brief(record)


def _raise(bad: BadRecord) -> NoReturn:
    raise bad


@dataclass
class Span:
    """The part of a file that `Format.read` is to read: the records that begin in `start <= position < end`.

    A format chooses what a record's position is. It only has to lie in `range(size)`, and not fall from one record
    to the next. `end` shrinks when the task is split, though never below the `end` of a chunk already given, so a
    reader looks at it afresh after each chunk.

    Args:
        path: The file's path or URL. `span.file` opens it.
        size: The file's size in bytes.
        start: The first position to read.
        end: The first position not to read.
        form: What the mapper takes: "records", a "batch" of Arrow data, or "lines" as bytes. See `convert`.
        reject: Takes a `BadRecord`. It raises, or returns if the record may be skipped.
        detail: What the source noted about this part of the file when the job was planned.
        log: For aiomr's own formats of lines, how far to read a file that may grow during the job.
        extract: For aiomr's own formats of lines, the unpacked records to read in place of the file.
    """

    path: str
    size: int
    start: int
    end: int
    form: Form = "records"
    reject: Callable[[BadRecord], None] = _raise
    detail: Any = None
    log: Log | None = None
    extract: Extract | None = None

    @property
    def opens_file(self) -> bool:
        """Whether the position 0 is the file's very start, where a byte-order mark may stand."""
        return not (self.extract and self.extract.offset)

    @property
    def file(self) -> File:
        """The file to read, as in `with span.file.open() as stream`."""
        return File(self.path)

    def for_head(self) -> Span:
        """Return a span of the whole file, for a reader that must look at its first lines."""
        log = self.log and replace(self.log, is_binding=False)
        size = self.file.size() if self.extract else self.size
        return replace(self, size=size, start=0, end=size, form="records", log=log, extract=None)

    def convert(self, records: list[Any]) -> Any:
        """Return a list of Python objects in the form that the mapper takes."""
        return batches.to_batch(to_column(records)) if self.form == "batch" else records


@dataclass
class Chunk:
    """Some records, a few hundred kB of them, as `Format.read` yields them.

    Args:
        data: The records, as `Span.convert` returns them.
        end: A position beyond these records, and beyond any others that the reader is now bound to yield.
        place: Says where the record at an index is, such as "line 12". It is called only for errors.
        positions: Returns the position of each record. With it, a task can be split within the chunk.
    """

    data: Any
    end: int
    place: Callable[[int], str]
    positions: Callable[[], Sequence[int]] | None = None


@dataclass
class BlockChunk(Chunk):
    """A chunk that was made from a block of output. A batch shows pairs and tuples as rows, so a filter needs both."""

    block: tuple[Column, Column] = (None, None)

    def rows(self, start: int, stop: int) -> tuple[Column, Column]:
        keys, values = self.block
        return None if keys is None else keys.slice(start, stop - start), values.slice(start, stop - start)


class Source:
    """Where records come from."""

    obeys_limit = False  # its `splits` stop at `Planning.limit`. Any other source is wrapped in a LimitedSource
    counts_items = False  # it takes `split_size` as a number of records, and not of bytes
    storage = Storage()  # how its URLs are reached

    @property
    def is_tied_to_thread(self) -> bool:
        """Whether only the caller's thread can read it, even when that thread has a stream to consume."""
        return False

    @property
    def one_off_name(self) -> str | None:
        """What to call it, such as "a generator", if it can be read only once."""
        return None

    def snapshot(self) -> Source:
        """Return a copy that later changes in the host do not reach. It is called at `submit`."""
        return self

    def needs(self) -> Sequence[Any]:
        """List the user's classes that the records are known to hold, which must travel with the job."""
        return ()

    def files(self) -> list[Segment]:
        """List the user's files as whole segments, or raise if one is missing. It runs in a thread."""
        return []

    def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        """Yield the splits in input order, some at a time. More are asked for when the workers run short."""
        raise NotImplementedError

    def reader(self) -> Source:
        """Return what workers get in place of this source: enough to `read`, and no data."""
        return self

    def read(self, span: Span) -> Iterator[Chunk]:
        """Yield the records of a span. It runs in a worker."""
        raise NotImplementedError

    def first_read(self, size: int, start: int, end: int) -> range:
        """Return the bytes that `read` will want for a span of a file of this size, so that a store can send ahead."""
        return range(start, end)

    def restore(self, segment: Segment) -> Iterator[bytes]:
        """Yield the bytes of a segment's extract again, a piece at a time. Some pieces may be empty."""
        raise NotImplementedError


class Format(Source):
    """Files of one kind, as a source or as an output. Subclass it to add a format of your own.

    A subclass defines any of `read_records`, `write_records` and `write_pairs`, which deal in Python objects. To let
    tasks share a file, it defines `splittable` and `read` instead.

    `read_records` gets the unpacked bytes of a file that has a codec's extension, such as ".gz". A subclass that sets
    `decompress = False` gets every file as it is stored, and so does `read`.

    Args:
        *paths: As a source, files, folders or globs, or lists of them. As an output, one folder. Each may be a URL.
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        class Words(aiomr.Format):
            def read_records(self, file):
                for line in file:
                    yield from line.decode().split()

        result = aiomr.run_sync(job, Words("books/*.txt"))
    """

    decompress = True  # whether `read_records` gets the unpacked bytes of a compressed file
    takes_records = False  # it is the output of steps, so its blocks may have no keys
    _folder: str | None = None  # from which relative paths start, if not the working folder

    def __init__(self, *paths: PathArgument, storage_options: StorageOptions | None = None) -> None:
        self.storage = Storage(storage_options)
        named = [path for given in paths for path in (given if _is_collection(given) else [given])]  # type: ignore[union-attr]
        self.paths = [self.storage.admit(_path(path)) for path in named]

    def splittable(self, path: File) -> bool:
        """Whether `read` can start and stop inside this file. If not, its span is always the whole of it."""
        return False

    @property
    def suffix(self) -> str:
        """The end of the name of each part that is written, such as ".csv"."""
        return ""

    def read_records(self, file: BinaryIO) -> Iterable[Any]:
        """Yield the records of a whole file. A BadRecord among them stands for one that could not be read."""
        raise UsageError(f"{type(self).__name__} can be written, but not read")

    def write_pairs(self, file: BinaryIO, pairs: Iterator[tuple[Any, Any]]) -> None:
        """Write the `(key, value)` pairs of one part to a file. By default they go to `write_records`, as tuples."""
        self.write_records(file, pairs)

    def write_records(self, file: BinaryIO, records: Iterator[Any]) -> None:
        """Write the records of one part to a file. A row of a batch comes as a dict."""
        raise UsageError(f"{type(self).__name__} can be read, but not written")

    def read(self, span: Span) -> Iterator[Chunk]:
        if self.decompress and (codec := codecs.for_path(span.path)):
            with span.file.open() as file:
                if (yield from self._read_unpacked(span, file, codec)):
                    return
        with span.file.open() as file:
            yield from _in_chunks(span, self.read_records(file), lambda: 0 if file.closed else file.tell())

    def _read_unpacked(self, span: Span, file: BinaryIO, codec: codecs.Codec) -> Generator[Chunk, None, bool]:
        """Yield the records of a compressed file. Returns False, with none given, if the format unpacks it itself."""
        unpacked, has_begun = Unpacked(file, codec), False

        def records() -> Iterator[Any]:
            nonlocal has_begun
            for record in self.read_records(io.BufferedReader(unpacked, _CHUNK_BYTES)):
                has_begun = True
                yield record

        try:
            for chunk in _in_chunks(span, records(), lambda: unpacked.position):
                yield replace(chunk, end=min(file.tell(), span.end))
            unpacked.verify()
        except codecs.Damaged as error:
            raise InputError(
                f"{span.path} cannot be read as {codec.name}: {error}. "
                f"If {type(self).__name__} should get the file as it is stored, set its decompress to False"
            ) from error.__cause__
        except Exception as error:
            # Only this sign will do. After any other error, the stored bytes might be taken for records.
            if has_begun or not is_from_decompressor(error):
                raise
            return False
        return True

    def write(self, path: File, pairs: Pairs) -> None:
        """Write a finished file from blocks of Arrow columns."""
        records = chain.from_iterable(starmap(iterate, pairs))
        with path.create() as file:
            if not self.takes_records:
                self.write_pairs(file, records)
            elif type(self).write_pairs is Format.write_pairs:
                self.write_records(file, records)
            else:
                first = list(islice(records, 1))
                if type(self).write_records is Format.write_records or any(map(is_pair, first)):
                    self.write_pairs(file, map(self._require_pair, chain(first, records)))
                else:
                    self.write_records(file, chain(first, records))

    def _require_pair(self, record: Any) -> Any:
        if not is_pair(record):
            raise OutputError(
                f"{type(self).__name__}.write_pairs cannot take the record {brief(record)}, which is not a pair. "
                "Give only (key, value) tuples, or define write_records(file, records) in its place"
            )
        return record

    def _required_columns(self) -> set[str]:
        """Return the output's columns that some record must have, since one that none has is probably misspelt."""
        return set()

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
        frozen.storage = copy.copy(self.storage)  # without what an earlier job has opened
        return frozen

    def files(self) -> list[Segment]:
        return self._list(Search)

    def _list(self, search: Callable[[str, Storage], Search]) -> list[Segment]:
        if not self.paths:
            raise UsageError("no input was named. For no records at all, pass aiomr.items([])")

        def splittable(file: RemoteFile) -> bool:
            return bool(file.known and file.known.has_ranges) and self.splittable(file)

        listed = list(list_files(self.paths, self._folder, search, self.storage))
        remote = [path for path, _ in listed if isinstance(path, RemoteFile)]
        asked: dict[str, bool] = dict(zip(remote, in_parallel(splittable, remote)))  # each may take a request
        return [
            Segment(path, size, 0, size, asked[path] if path in asked else self.splittable(File(path)), version=version)
            for path, (size, version, *_) in listed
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


def _in_chunks(span: Span, found: Iterable[Any], tell: Callable[[], int]) -> Iterator[Chunk]:
    """Gather a whole file's records into chunks, and reject the bad ones. `tell` gives the number of bytes read."""

    def chunk(end: int) -> Chunk:
        return Chunk(span.convert(records), end, partial(numbered, "record", before))

    records: list[Any] = []
    before = given = 0
    for number, record in enumerate(found):
        is_bad, position = isinstance(record, BadRecord), tell() or given
        if records and (is_bad or len(records) >= _CHUNK_RECORDS or position - given > _CHUNK_BYTES):
            yield chunk(given := position)
            records = []
        if not records:
            before = number
        span.reject(record) if is_bad else records.append(record)
    if records:
        yield chunk(span.end)


def numbered(noun: str, before: int, index: int) -> str:
    """Name the place of a chunk's record, given how many records come before the chunk."""
    return f"{noun} {before + index + 1}"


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
