"""The record of a run: every attempt of every task. Statistics, counters and reports all derive from it."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

from aiomr.errors import InputError, InputNotFound, OutputError

FORMAT_VERSION = 1

Kind: TypeAlias = Literal["map", "merge", "reduce"]
Origin: TypeAlias = Literal["first", "retry", "backup", "split"]
Outcome: TypeAlias = Literal[
    "running",
    "committed",
    "failed",
    "killed by speculation",
    "cancelled",  # its job ended
    "lost",  # its output, or its input, went missing, through no fault of its own
]
State: TypeAlias = Literal["running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Skipped:
    """A record that `skip_bad_records` passed over."""

    path: str | None
    place: str
    record: str
    error: str


@dataclass(slots=True)
class Attempt:
    """One run of one task on one worker. Times are seconds since the job began."""

    id: int
    task: str  # such as "map-3"
    kind: Kind
    number: int  # among its task's attempts, from 0
    origin: Origin
    worker: int
    node: str
    started: float
    ended: float | None = None
    outcome: Outcome = "running"
    reason: str = ""  # why it was launched, for a backup, a split or a retry
    error: str = ""  # why it did not commit
    source: int = 0  # which named source a map task reads
    partition: int | None = None
    start: int = 0  # where a map task begins within its split
    size: int = 0  # of its input: bytes, or items of an iterable
    cpu_seconds: float = 0.0
    trace: list[tuple[float, float]] = field(default_factory=list)  # (time, input consumed), thinned
    figures: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    hot_keys: dict[str, int] = field(default_factory=dict)  # repr -> at least this many values
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return 0.0 if self.ended is None else self.ended - self.started


@dataclass(frozen=True)
class Flow:
    """What went into and came out of one stage. Bytes are on disk for input, shuffle and output; else in memory."""

    records_in: int
    bytes_in: int
    records_out: int
    bytes_out: int


@dataclass(frozen=True)
class Stats:
    """Totals over the attempts that committed. What the others cost is in the `wasted_` fields."""

    seconds: float
    map: Flow
    combine: Flow  # from the mappers, to the reducers: every round of combining together
    shuffle: Flow  # in: written to runs by map tasks. out: read from runs by reduce tasks
    reduce: Flow
    spills: int
    merge_passes: int  # extra passes, made when there were too many runs to merge at once
    phases: dict[str, float]  # seconds, summed over workers
    map_tasks: int
    reduce_tasks: int
    retries: int
    backups: int
    splits: int
    cpu_seconds: float
    wasted_attempts: int
    wasted_seconds: float
    wasted_cpu_seconds: float
    bytes_saved_on_nodes: int  # by combining each node's map output before it crossed the network


@dataclass(frozen=True)
class Progress:
    """A job at one moment. `map` and `reduce` run from 0 to 1."""

    phase: Literal["map", "reduce", "done"]
    map: float
    reduce: float
    fraction: float  # of the whole job or pipeline
    seconds: float
    tasks_done: int
    tasks_running: int
    tasks_total: int


@dataclass
class History:
    name: str = ""
    state: State = "running"
    seconds: float = 0.0
    error: str = ""
    workers: int = 0
    partitions: int = 0
    simulated: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    earlier: list[History] = field(default_factory=list)  # the jobs before this one in a pipeline

    @property
    def committed(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == "committed"]

    @property
    def total_seconds(self) -> float:
        """Of the whole pipeline."""
        return sum(job.seconds for job in (*self.earlier, self))

    @property
    def counters(self) -> dict[str, float]:
        """What tasks passed to `increment`, over the whole pipeline."""
        totals: Counter[str] = Counter()
        for history in (*self.earlier, self):
            for attempt in history.committed:
                totals.update(attempt.counters)
        return dict(sorted(totals.items()))

    @property
    def skipped(self) -> list[Skipped]:
        return [each for job in (*self.earlier, self) for attempt in job.committed for each in attempt.skipped]

    @property
    def stats(self) -> Stats:
        """Of this job alone. The jobs before it in a pipeline have their own, in `earlier`."""
        committed = self.committed
        wasted = [attempt for attempt in self.attempts if attempt.outcome != "committed"]
        origins = Counter(attempt.origin for attempt in self.attempts)
        kinds = Counter(attempt.kind for attempt in committed)
        sums: Counter[str] = Counter()
        for attempt in committed:
            sums.update(attempt.figures)

        def flow(into: str, out_of: str) -> Flow:
            return Flow(*(sums[f"{name}.{unit}"] for name in (into, out_of) for unit in ("records", "bytes")))

        return Stats(
            seconds=self.seconds,
            map=flow("map.in", "map.out"),
            combine=flow("combine.in", "reduce.in") if sums["combine.in.records"] else Flow(0, 0, 0, 0),
            shuffle=flow("shuffle.in", "shuffle.out"),
            reduce=flow("reduce.in", "reduce.out"),
            spills=sums["spills"],
            merge_passes=sums["merge_passes"],
            phases={name.removeprefix("seconds."): sums[name] for name in sums if name.startswith("seconds.")},
            map_tasks=kinds["map"],
            reduce_tasks=kinds["reduce"],
            retries=origins["retry"],
            backups=origins["backup"],
            splits=origins["split"],
            cpu_seconds=sum(attempt.cpu_seconds for attempt in committed),
            wasted_attempts=len(wasted),
            wasted_seconds=sum(attempt.seconds for attempt in wasted),
            wasted_cpu_seconds=sum(attempt.cpu_seconds for attempt in wasted),
            bytes_saved_on_nodes=sums["node.in.bytes"] - sums["node.out.bytes"],
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as JSON, which `History.load` reads in this and every later version."""
        document = {"format": "aiomr history", "version": FORMAT_VERSION, **_fields_of(self)}
        try:
            Path(path).write_text(json.dumps(document, default=_fields_of), encoding="utf-8")
        except OSError as error:
            raise OutputError(f"cannot write the history to {path} ({error.strerror})") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> History:
        try:
            document = json.loads(Path(path).read_bytes())
            if document.pop("format") != "aiomr history":
                raise ValueError("it has another format")
            if (version := document.pop("version")) > FORMAT_VERSION:
                raise InputError(f"{path} is a history of version {version}, from a newer aiomr; upgrade to read it")
            return _history_from(document)
        except OSError as error:
            raise InputNotFound(f"cannot read the history {path} ({error.strerror})") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a history saved by aiomr ({error!r})") from None

    def __repr__(self) -> str:
        return f"<History of {self.name!r}: {self.state}, {len(self.attempts)} attempts, {self.seconds:.2f} s>"


def _fields_of(instance: Any) -> Any:
    if hasattr(instance, "item"):  # a NumPy number, from the description of a simulated job
        return instance.item()
    return {each.name: getattr(instance, each.name) for each in fields(instance)}  # `asdict` would copy every trace


def _history_from(document: dict[str, Any]) -> History:
    history = History(**document)
    history.earlier = [_history_from(earlier) for earlier in document["earlier"]]
    history.attempts = [
        Attempt(**raw | {"trace": list(map(tuple, raw["trace"])), "skipped": [Skipped(**s) for s in raw["skipped"]]})
        for raw in document["attempts"]
    ]
    return history
