"""The events that the scheduler is told of, and the instructions that it gives in return."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aiomr.history import Attempt, History, Kind, Skipped
from aiomr.scheduler.speculation import Speculation

# Events


@dataclass(frozen=True, slots=True)
class NodeJoined:
    node: str
    slots: int
    has_reserve: bool = True


@dataclass(frozen=True, slots=True)
class NodeLost:
    node: str
    reason: str = "left the cluster"


@dataclass(frozen=True, slots=True)
class WorkerReady:
    worker: int


@dataclass(frozen=True, slots=True)
class WorkerLost:
    worker: int
    reason: str  # such as "exited with status 3"
    record: int | None = None  # the record that user code was working on, if its attempt had a `Watch`
    detail: Any = None  # where that record is, if it was a suspect; the scheduler only hands it on
    passed_limit: bool = False  # it was killed for passing its job's `memory_limit`


@dataclass(frozen=True, slots=True)
class JobSubmitted:
    job: int
    history: History  # the scheduler fills it in
    partitions: int  # 0 for a map-only job
    speculation: Speculation = field(default_factory=Speculation)
    max_attempts: int = 4
    task_timeout: float = math.inf
    most_skipped: int = 0
    combines: bool = False  # whether a combiner runs and takes any order, so each node can merge its map output
    async_stages: Collection[tuple[Kind, int]] = ()  # the kind and source of each stage whose code is async
    splits_reduces: bool = False  # whether its output is the same wherever its reduce tasks are cut
    slice_seconds: float = math.inf  # how often its tasks must commit their work, whatever `speculation` says
    is_streamed: bool = False  # whether its output is wanted task by task, through `Deliver`
    priority: float = 0
    max_workers: float = math.inf
    memory_limit: int | None = None


@dataclass(frozen=True, slots=True)
class SplitsAdded:
    """A job has more input. Splits are numbered in the order added, which is the order of the input."""

    job: int
    sizes: Sequence[int]
    source: int = 0
    divisible: bool = True
    reused: Sequence[Sequence[Reused]] = ()  # for each split, if the job has a checkpoint


@dataclass(frozen=True, slots=True)
class InputClosed:
    """A job will get no more splits."""

    job: int
    reused: Mapping[int, Sequence[Reused]] = field(default_factory=dict)  # by partition


@dataclass(frozen=True, slots=True)
class OutputTaken:
    """The consumer of a streamed job has reached the output of the split or partition `index`."""

    job: int
    index: int


@dataclass(frozen=True, slots=True)
class JobCancelled:
    job: int


@dataclass(frozen=True, slots=True)
class Progressed:
    """A running attempt has consumed `done` of its `size`."""

    attempt: int
    done: float
    size: int  # a reduce task learns its size only once it runs
    ticks: int = 0  # rises with work that consumes no input
    cpu_seconds: float = 0.0
    setup_seconds: float = 0.0  # how long the `setup()` of its functions took; infinity until it has ended


@dataclass(frozen=True, slots=True)
class Delayed:
    """An attempt's process has been kept from running for `seconds` more, in a way that another worker would not be."""

    attempt: int
    seconds: float
    stopped: bool  # as by SIGSTOP; otherwise it was waiting for a core


@dataclass(frozen=True, slots=True)
class SplitAnswered:
    """A worker has answered a `ProposeSplit`. If it agreed, its range has already shrunk."""

    attempt: int
    end: int | None  # where the attempt now stops; None if it refused
    cut: bytes | None = None  # for a reduce task, the least sort bytes that it has given up


@dataclass(frozen=True, slots=True)
class Succeeded:
    attempt: int
    size: int  # how much input it covered
    output: Any = None  # the scheduler only hands it on
    digest: int = 0  # a checksum of a map task's output
    key_type: str = ""  # the type of a map task's keys (with values for Min, Max, Top), or "mixed" if equals differ
    cpu_seconds: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    hot_keys: dict[str, int] = field(default_factory=dict)
    skipped: Sequence[Skipped] = ()
    spoils_worker: bool = False  # it changed its process in a way that no other job should meet


@dataclass(frozen=True, slots=True)
class Reused:
    """A range of a split or partition that an earlier run has finished. No node holds its output: all can read it."""

    start: int
    is_last: bool
    high: bytes | None
    succeeded: Succeeded


@dataclass(frozen=True, slots=True)
class Failed:
    attempt: int
    error: str
    signature: str | None = None  # equal for the same exception on the same record
    fatal: bool = False  # no retry could help
    lost_input: int | None = None  # the attempt whose output it could not read
    detail: Any = None  # the scheduler only hands it on
    cpu_seconds: float = 0.0
    spoils_worker: bool = False
    must_be_whole: bool = False  # it is a piece of a reduce task, which has turned out not to be divisible


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed."""


Event: TypeAlias = (
    NodeJoined
    | NodeLost
    | WorkerReady
    | WorkerLost
    | JobSubmitted
    | SplitsAdded
    | InputClosed
    | OutputTaken
    | JobCancelled
    | Progressed
    | Delayed
    | SplitAnswered
    | Succeeded
    | Failed
    | Tick
)

# Instructions


@dataclass(frozen=True, slots=True)
class Committed:
    """The output of an attempt that counts."""

    attempt: int
    node: str
    output: Any
    index: int = 0  # of its split or partition


@dataclass(frozen=True, slots=True)
class Watch:
    """Tells an attempt to note each record before user code gets it, because its worker may be killed there.

    That is so once a worker has died on a map task, and for every attempt of a job that has a memory limit.
    Records are numbered from the start of the task's range, which no split moves.
    """

    suspects: list[int]  # a worker has died on each of these
    killers: dict[int, str]  # the records to skip, each with what it did to its workers
    memory_limit: int | None = None
    wanted: int | None = None  # if set, the attempt calls no user code, and only fails with this record's place


@dataclass(frozen=True, slots=True)
class StartWorker:
    worker: int
    node: str


@dataclass(frozen=True, slots=True)
class KillWorker:
    worker: int


@dataclass(frozen=True, slots=True)
class Launch:
    """Start an attempt. A map attempt reads its range of the split `index`, and the others read `inputs` in order."""

    job: int
    attempt: Attempt
    index: int = 0
    inputs: Sequence[Committed] = ()
    watch: Watch | None = None
    low: bytes | None = None  # these two are set where a reduce task has been cut
    high: bytes | None = None
    divisible: bool = False


@dataclass(frozen=True, slots=True)
class ProposeSplit:
    """Ask a running attempt to stop at `end`, so that a new task can take the rest of its range."""

    worker: int
    attempt: int
    end: int


@dataclass(frozen=True, slots=True)
class Commit:
    """An attempt's output now counts. If that output is later lost, its task commits again."""

    job: int
    attempt: Attempt
    index: int  # of its split or partition
    succeeded: Succeeded
    is_last: bool  # whether its range reaches the end of that
    low: bytes | None  # as in a `Launch`
    high: bytes | None


@dataclass(frozen=True, slots=True)
class Deliver:
    """Give the next output of a streamed job to its consumer. It can no longer be taken back."""

    job: int
    committed: Committed


@dataclass(frozen=True, slots=True)
class Discard:
    """Remove the files of an attempt that does not count."""

    job: int
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class JobSucceeded:
    job: int
    outputs: Sequence[Committed]  # in order of partition or, for a map-only job, of input


@dataclass(frozen=True, slots=True)
class JobFailed:
    job: int
    summary: str
    task: str | None = None  # None if no task is to blame
    detail: Any = None


Instruction: TypeAlias = (
    StartWorker | KillWorker | Launch | ProposeSplit | Commit | Deliver | Discard | JobSucceeded | JobFailed
)
