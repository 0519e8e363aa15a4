"""What the coordinator and a worker say to each other: msgpack frames, each after its length.

The coordinator sends `Assignment` and `ProposeSplit`. A worker answers with the scheduler's own events, and `Log`.
No bulk data travels this way: an order names files.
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
from aiomr.formats.base import Format, Segment, Source
from aiomr.history import Kind, Skipped
from aiomr.job import Job
from aiomr.scheduler.events import Failed, Progressed, ProposeSplit, SplitAnswered, Succeeded, WorkerLost, WorkerReady
from aiomr.shipping.environment import HostEnvironment
from aiomr.shipping.shipment import Shipment
from aiomr.shuffle.runs import Run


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

    job: Job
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
    partitions: int = 0  # known only once the pool has its workers, so it comes with each order


@dataclass
class Input:
    """The runs of one committed attempt."""

    attempt: int
    node: str
    paths: list[str]


@dataclass
class Assignment:
    """Run one attempt."""

    attempt: int
    task: str
    kind: Kind
    number: int
    job: int
    submission: str | Submission  # its file or, within one process, itself
    partitions: int
    broadcasts: dict[str, str]  # token -> file
    folder: str  # for the worker to make and fill
    target: str | None  # the file for its final pairs, if it is of the last stage
    target_is_shared: bool = False  # it is a part of the output, at a path that every node sees
    injection: Injection | None = None
    shipments: list[str] = field(default_factory=list)  # files: of the code that the records turned out to need
    # A map task reads `start <= position < end` of its split's segments, laid end to end.
    source: int = 0
    split: int = 0
    segments: list[Segment] = field(default_factory=list)
    start: int = 0
    end: int = 0
    # A reduce task reads one partition of its inputs or, with ranges, the sort bytes between two cuts.
    inputs: list[Input] = field(default_factory=list)
    partition: int = 0
    key_range: list[bytes | None] | None = None

    def share_of(self, run: Run) -> Run:
        return run.between(*self.key_range) if self.key_range else run.partition(self.partition)


@dataclass
class Output:
    """What an attempt made: runs, or its target."""

    paths: list[str]
    records: int = 0
    size: int = 0
    samples: list[Any] = field(default_factory=list)  # [sort bytes, weight], to cut ranges by


@dataclass
class Failure:
    """The detail of a `Failed`."""

    path: str | None = None
    place: str | None = None
    record: str | None = None
    key: str | None = None
    frames: list[Any] = field(default_factory=list)  # of user code: [file, line number, function, source line]
    exception: bytes | None = None


@dataclass
class Log:
    job: int
    record: dict[str, Any]


Request: TypeAlias = Assignment | ProposeSplit
Reply: TypeAlias = WorkerReady | Progressed | SplitAnswered | Succeeded | Failed | Log

_LENGTH = struct.Struct("<Q")
_CLASSES: list[Any] = [
    *(Assignment, ProposeSplit, WorkerReady, Progressed, SplitAnswered, Succeeded, Failed, Log),
    *(Input, Output, Failure, Segment, Injection, Skipped, WorkerLost),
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
    """Bytes in, messages out."""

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
