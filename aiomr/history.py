"""The record of a job: every attempt of every task. Statistics, counters and reports all derive from it."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from aiomr.errors import InputError, InputNotFound, OutputError, UsageError

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 2

Kind: TypeAlias = Literal["map", "merge", "reduce"]
Origin: TypeAlias = Literal["first", "retry", "backup", "split", "slice", "reused"]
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
    """A record that `skip_bad_records` passed over.

    Attributes:
        path: Its file, or None.
        place: Where it is in its file or iterable.
        record: The record, as text.
        error: What went wrong with it.
    """

    path: str | None
    place: str
    record: str
    error: str


@dataclass(slots=True)
class Attempt:
    """One try at one task, on one worker. Times are seconds since the job began."""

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
    reason: str = ""  # why it was launched, for a backup, a split, a slice or a retry
    error: str = ""  # why it did not commit
    source: int = 0  # which named source a map task reads
    partition: int | None = None
    start: int = 0  # where its task's range begins
    size: int = 0  # of its input: bytes, or items of an iterable
    cpu_seconds: float = 0.0
    trace: list[tuple[float, float]] = field(default_factory=list)  # a sample of (time, input consumed)
    figures: dict[str, float] = field(default_factory=dict)  # what Stats adds up, such as "map.in.bytes"
    counters: dict[str, float] = field(default_factory=dict)
    hot_keys: dict[str, int] = field(default_factory=dict)  # each key's repr, and a lower bound on its values
    skipped: list[Skipped] = field(default_factory=list)
    lost_at: float | None = None  # when the output that it had committed went missing

    @property
    def seconds(self) -> float:
        """How long it ran; 0 while it is still running."""
        return 0.0 if self.ended is None else self.ended - self.started


@dataclass(frozen=True)
class Flow:
    """What went into and came out of map, combine, shuffle or reduce.

    Bytes are those on disk for the input, the shuffle and the output, and those in memory elsewhere.
    """

    records_in: int
    bytes_in: int
    records_out: int
    bytes_out: int


@dataclass(frozen=True)
class Stats:
    """A job's totals, as `result.stats` gives them. They cover the attempts that committed, unless they say otherwise.

    Attributes:
        seconds: How long the job took.
        map: The `records_in`, `bytes_in`, `records_out` and `bytes_out` of the mappers.
        combine: The same for all rounds of combining together: in from the mappers, and out to the reducers.
        shuffle: The same for the temporary files: in is what map tasks wrote, and out is what reduce tasks read.
        reduce: The same for the reducers.
        spills: How many sorted temporary files, called runs, were written.
        merge_passes: Extra passes over the data, made when there were too many runs to merge at once.
        phases: The seconds spent in each phase of the work, summed over the workers.
        map_tasks: How many map tasks there were.
        reduce_tasks: How many reduce tasks there were.
        retries: How many attempts were started to redo a task, whatever became of them.
        backups: How many were started as the backup of a slow task.
        splits: How many were started on input that a slow task gave up.
        slices: How many were started on the rest of a task that was stopped early.
        reused_tasks: How many tasks a checkpoint spared, in this job and those before it in a pipeline.
        cpu_seconds: The CPU time used.
        wasted_attempts: How many attempts ended without their output counting.
        wasted_seconds: How long those ran.
        wasted_cpu_seconds: The CPU time that those used.
        bytes_saved_on_nodes: On a cluster, the bytes that combining each node's map output kept off the network.

    Example:
        stats = (await aiomr.run(job, "logs/")).stats
        print(stats.map.records_in, "records in", stats.seconds, "s")
    """

    seconds: float
    map: Flow
    combine: Flow
    shuffle: Flow
    reduce: Flow
    spills: int
    merge_passes: int
    phases: dict[str, float]
    map_tasks: int
    reduce_tasks: int
    retries: int
    backups: int
    splits: int
    slices: int
    reused_tasks: int
    cpu_seconds: float
    wasted_attempts: int
    wasted_seconds: float
    wasted_cpu_seconds: float
    bytes_saved_on_nodes: int


@dataclass(frozen=True)
class Progress:
    """How far a job has got, as `progress=` and `Running.progress()` report it.

    Attributes:
        phase: "map", "reduce" or "done".
        map: The share of the map phase that is done, from 0 to 1.
        reduce: The share of the reduce phase that is done.
        fraction: The share of the whole job or pipeline that is done. It is 0 while the input's length is unknown.
        seconds: The time since it began.
        tasks_done: How many tasks have finished.
        tasks_running: How many are running.
        tasks_total: How many are known so far. It grows as input is read and tasks are split.
        records: How many records of the current job's input have been mapped, by tasks that have finished.

    Example:
        await aiomr.run(job, "logs/", progress=lambda progress: print(f"{progress.fraction:.0%}"))
    """

    phase: Literal["map", "reduce", "done"]
    map: float
    reduce: float
    fraction: float
    seconds: float
    tasks_done: int
    tasks_running: int
    tasks_total: int
    records: int = 0


@dataclass
class History:
    """Every attempt of every task of a job. A Result, a Running and an Error each have one, as `history`.

    Attributes:
        name: The job's name.
        state: "running", "succeeded", "failed" or "cancelled".
        seconds: How long the job took; 0 until it ends.
        error: Why it failed, if it did.
        workers: How many workers the pool had when the job began.
        partitions: How many partitions it had; 0 for a map-only job.
        speculation: The fields of its `Speculation`, as plain data, for replays.
        simulated: Whether it comes from `aiomr.simulate`.
        attempts: The attempts, in the order that they began.
        earlier: The histories of the jobs before this one in a pipeline.
        later: The names of the jobs after this one in a pipeline, which have not started.
        as_of: How long the job had been running when the scheduler last looked at it.

    Example:
        result.history.save("job.json")
        for attempt in aiomr.History.load("job.json").attempts:
            print(attempt.task, attempt.outcome, attempt.seconds)
    """

    name: str = ""
    state: State = "running"
    seconds: float = 0.0
    error: str = ""
    workers: int = 0
    partitions: int = 0
    speculation: dict[str, Any] = field(default_factory=dict, kw_only=True)
    simulated: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    earlier: list[History] = field(default_factory=list)
    later: list[str] = field(default_factory=list)
    as_of: float = 0.0

    @property
    def committed(self) -> list[Attempt]:
        """The attempts whose output counts."""
        return [attempt for attempt in self.attempts if attempt.outcome == "committed"]

    @property
    def total_seconds(self) -> float:
        """How long this job and those before it in a pipeline took."""
        return sum(job.seconds for job in (*self.earlier, self))

    @property
    def counters(self) -> dict[str, float]:
        """The totals of what tasks passed to `increment`, over the whole pipeline."""
        totals: Counter[str] = Counter()
        for history in (*self.earlier, self):
            for attempt in history.committed:
                totals.update(attempt.counters)
        return dict(sorted(totals.items()))

    @property
    def skipped(self) -> list[Skipped]:
        """The records that `skip_bad_records` passed over, in the whole pipeline."""
        return [each for job in (*self.earlier, self) for attempt in job.committed for each in attempt.skipped]

    @property
    def stats(self) -> Stats:
        """The totals of this job alone. The jobs before it in a pipeline have their own, in `earlier`."""
        committed = self.committed
        wasted = [attempt for attempt in self.attempts if attempt.outcome not in ("committed", "running")]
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
            slices=origins["slice"],
            reused_tasks=sum(each.origin == "reused" for job in (*self.earlier, self) for each in job.committed),
            cpu_seconds=sum(attempt.cpu_seconds for attempt in committed),
            wasted_attempts=len(wasted),
            wasted_seconds=sum(attempt.seconds for attempt in wasted),
            wasted_cpu_seconds=sum(attempt.cpu_seconds for attempt in wasted),
            bytes_saved_on_nodes=sums["node.in.bytes"] - sums["node.out.bytes"],
        )

    def shorten(self, count: int) -> None:
        """Keep only the latest `count` attempts, and any still running. The counters and figures stay exact."""
        old = [attempt for attempt in self.attempts[:-count] if attempt.outcome == "committed"]
        running = [attempt for attempt in self.attempts[:-count] if attempt.outcome == "running"]
        for attempt in old[1:]:
            for totals, more in ((old[0].figures, attempt.figures), (old[0].counters, attempt.counters)):
                totals.update({name: totals.get(name, 0) + amount for name, amount in more.items()})
            old[0].skipped += attempt.skipped
            old[0].cpu_seconds += attempt.cpu_seconds
        self.attempts = [*old[:1], *running, *self.attempts[-count:]]

    def to_pandas(self) -> pandas.DataFrame:
        """Return a DataFrame with a row for each attempt, of this job and of those before it in a pipeline.

        The columns are `job` (its place in the pipeline), `job_name`, the plain fields of `Attempt`, `seconds`, the
        number of records `skipped`, and then each figure, such as `map.in.bytes`, and each `counter.NAME`.
        """
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas() needs pandas: pip install pandas") from None
        jobs = (*self.earlier, self)
        plain = [each.name for each in fields(Attempt) if each.default_factory not in (list, dict)] + ["seconds"]
        placed = [(place, attempt) for place, job in enumerate(jobs) for attempt in job.attempts]
        frame = pandas.DataFrame(
            [(n, jobs[n].name, *(getattr(each, name) for name in plain), len(each.skipped)) for n, each in placed],
            columns=["job", "job_name", *plain, "skipped"],
        ).astype({"partition": "Int64", "ended": float})
        figures = [each.figures | {f"counter.{name}": n for name, n in each.counters.items()} for _, each in placed]
        return frame.join(pandas.DataFrame(figures))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as JSON, which `History.load` reads in this and every later version.

        Args:
            path: The file to write. One that exists is replaced.
        """
        document = {"format": "aiomr history", "version": FORMAT_VERSION, **_fields_of(self)}
        try:
            Path(path).write_text(json.dumps(document, default=_fields_of), encoding="utf-8")
        except OSError as error:
            raise OutputError(f"cannot write the history to {path} ({error.strerror})") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> History:
        """Read a history that `save` wrote.

        Args:
            path: The file to read.

        Raises:
            InputError: If the file cannot be read, is not a history, or comes from a newer version of aiomr.
        """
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


def _fields_of(instance: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(instance)}  # `asdict` would copy every trace


def _history_from(document: dict[str, Any]) -> History:
    history = History(**document)
    history.earlier = [_history_from(earlier) for earlier in document["earlier"]]
    history.attempts = [
        Attempt(**raw | {"trace": list(map(tuple, raw["trace"])), "skipped": [Skipped(**s) for s in raw["skipped"]]})
        for raw in document["attempts"]
    ]
    return history
