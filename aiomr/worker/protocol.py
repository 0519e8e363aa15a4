"""What the coordinator and a worker say to each other: msgpack frames, each after its length.

The coordinator sends `Assignment` and `ProposeSplit`. A worker answers with the scheduler's own events, and `Log`.
No bulk data travels this way: an assignment names files.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import msgpack

from aiomr.codecs import Codec
from aiomr.faults import Injection
from aiomr.formats.base import Format, Source
from aiomr.formats.splits import Segment
from aiomr.history import Kind, Skipped
from aiomr.job import Job
from aiomr.scheduler.events import (
    Delayed,
    Failed,
    Progressed,
    ProposeSplit,
    SplitAnswered,
    Succeeded,
    Watch,
    WorkerLost,
    WorkerReady,
)
from aiomr.shipping.environment import HostEnvironment
from aiomr.shipping.shipment import Shipment
from aiomr.shuffle.runs import Run
from aiomr.steps import FusedJob


@dataclass
class Submission:
    """A job as it was when it was submitted. A worker process reads it from a file."""

    environment: HostEnvironment
    shipment: Shipment  # of the Plan
    # An inline job runs in its caller's context, and its attempts list here the classes that its pairs name by token.
    context: Context | None = None
    classes: set[type] = field(default_factory=set)


@dataclass
class Plan:
    """All that the tasks of one job have in common."""

    fused: FusedJob
    readers: list[Source]  # one for each mapper
    output: Format | None
    memory: int
    codec: str
    combine: bool
    most_skipped: int
    concurrency: int
    codecs: list[Codec] = field(default_factory=list)  # that the host has registered
    source_texts: dict[str, str] = field(default_factory=dict)  # the text of the files that define the user's functions
    position: int = 0  # in its pipeline
    partitions: int = 0  # known only once the pool has its workers, so it comes with each assignment

    @property
    def job(self) -> Job:
        return self.fused.job


@dataclass
class Input:
    """The runs of one committed attempt."""

    attempt: int
    node: str
    paths: list[str]


@dataclass
class SplitRange:
    """What a map attempt reads: the records that begin in `start <= position < end` of a split.

    Positions count through the split's segments, laid end to end. They are bytes, or records for data in memory.
    """

    source: int  # which of the job's sources the split belongs to
    segments: list[Segment]
    start: int
    end: int


@dataclass
class KeyRange:
    """What a reduce attempt reads: the keys of one partition with `low <= sort bytes < high`. None is no bound."""

    partition: int
    low: bytes | None = None
    high: bytes | None = None
    start: int = 0  # once a task has been split, about which bytes of its input each piece has
    end: int = 0  # it equals `start` if the size is not known
    is_divisible: bool = False

    @property
    def is_piece(self) -> bool:
        return self.start > 0 or self.end > 0

    def open(self, path: str) -> Run:
        """Open the blocks of a run that may hold keys of this range."""
        return Run.open(path, self.partition).between(self.low, self.high)


@dataclass
class Assignment:
    """Tells a worker to run one attempt."""

    attempt: int
    task: str
    kind: Kind
    number: int  # of the attempt, within its task
    job: int
    submission: str | Submission  # its file or, within one process, itself
    partitions: int
    broadcasts: dict[str, str]  # token -> file
    folder: str  # in scratch, for the worker to make and fill
    index: int = 0  # of the task's split or partition
    range: SplitRange | KeyRange | None = None  # None for a merge, which reads its inputs whole
    inputs: list[Input] = field(default_factory=list)
    # An attempt of the last stage has one of these two. Any other attempt leaves runs in `folder`.
    output_folder: str | None = None  # for its files of the job's output, at a path that every node sees
    result_file: str | None = None  # for its pairs, if the job has no output
    injection: Injection | None = None
    shipments: list[str] = field(default_factory=list)  # files of the code that the records turned out to need
    watch: Watch | None = None
    entry: str | None = None  # a folder of the checkpoint, for the worker to make and keep its output in

    @property
    def split_range(self) -> SplitRange:
        assert isinstance(self.range, SplitRange)
        return self.range

    @property
    def key_range(self) -> KeyRange:
        assert isinstance(self.range, KeyRange)
        return self.range

    @property
    def target(self) -> str | None:
        """Where the job's final pairs go, if this attempt makes them."""
        return self.output_folder or self.result_file


@dataclass
class Output:
    """The files that an attempt has made: runs, or the job's final pairs."""

    paths: list[str]
    records: int = 0
    size: int = 0
    samples: list[Any] = field(default_factory=list)  # [sort bytes, weight], to cut ranges by
    is_piece: bool = False  # its one file holds pairs, which the host writes to a part along with other pieces
    entry: str = ""  # where a checkpoint has the files, with those of `paths` first
    checksums: dict[str, int] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)  # the output's required columns that none of its records has


@dataclass
class Failure:
    """Where and why user code failed. It travels as the detail of a `Failed`."""

    path: str | None = None
    place: str | None = None
    record: str | None = None
    key: str | None = None
    step: str | None = None
    frames: list[Any] = field(default_factory=list)  # of user code: [file, line number, function, source line]
    # From a worker process these two come pickled, and are None if that failed. Inline, they are the very objects.
    exception: Any = None
    whole: Any = None  # the record or the key


@dataclass
class Log:
    """A record that user code has logged, for the host's handlers."""

    job: int
    record: dict[str, Any]


Request: TypeAlias = Assignment | ProposeSplit
Reply: TypeAlias = WorkerReady | Progressed | Delayed | SplitAnswered | Succeeded | Failed | Log

_LENGTH = struct.Struct("<Q")
_CLASSES: list[Any] = [
    *(Assignment, ProposeSplit, WorkerReady, Progressed, Delayed, SplitAnswered, Succeeded, Failed, Log),
    *(SplitRange, KeyRange, Input, Output, Failure, Segment, Injection, Skipped, WorkerLost, Watch),
]
_FIELDS = {cls: (code, [each.name for each in fields(cls)]) for code, cls in enumerate(_CLASSES)}
_PICKLE = 127


def pack(message: object) -> bytes:
    packed: bytes = msgpack.packb(message, default=_extend, strict_types=True, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, unicode_errors="surrogatepass", strict_map_key=False)


def _extend(obj: object) -> msgpack.ExtType:
    if type(obj) not in _FIELDS:
        return msgpack.ExtType(_PICKLE, pickle.dumps(obj))
    code, names = _FIELDS[type(obj)]
    return msgpack.ExtType(code, pack([getattr(obj, name) for name in names]))


def _restore(code: int, data: bytes) -> Any:
    return pickle.loads(data) if code == _PICKLE else _CLASSES[code](*unpack(data))


def frame(message: Request | Reply) -> bytes:
    body = pack(message)
    return _LENGTH.pack(len(body)) + body


class Unframer:
    """Turns the bytes that arrive on a pipe, in pieces of any size, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
            yield unpack(body)
