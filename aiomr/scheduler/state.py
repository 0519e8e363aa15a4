"""What the scheduler knows of jobs, tasks and running attempts."""

from __future__ import annotations

import statistics
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from aiomr.history import Attempt, Kind, Origin, Progress
from aiomr.scheduler.events import Committed, JobSubmitted, SplitsAdded
from aiomr.scheduler.pace import Pace

RECENT = 128  # finished tasks that a stage remembers, so that the cost of a decision does not grow with the job
SLOW_NODE = 0.5  # share of the median rate


@dataclass(eq=False, slots=True)
class StageState:
    """Tasks whose rates can be compared."""

    kind: Kind
    source: int = 0
    total: int = 0
    queued: int = 0
    finished: int = 0
    running: dict[str, TaskState] = field(default_factory=dict)
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    silences: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    next_round: float = 0.0

    def remember(self, running: AttemptState) -> None:
        """Add an attempt that has committed to the peers."""
        attempt = running.attempt
        self.durations.append(attempt.seconds)
        self.silences.append(running.pace.longest_silence)
        # The rest of a split task is the least typical input, and can come in many pieces.
        if attempt.size and attempt.seconds > 0 and running.task.costly_since is None:
            self.rates.append(attempt.size / attempt.seconds)


@dataclass(eq=False, slots=True)
class TaskState:
    name: str
    stage: StageState
    index: int = 0  # which split a map task reads, or which partition a reduce task
    start: int = 0
    end: int = 0
    divisible: bool = False
    members: tuple[TaskState, ...] = ()  # of a merge task: the map tasks whose output it stands for
    node: str = ""  # of a merge task: where that output lies
    is_merged: bool = False  # its output is among the members of its node's merge
    origin: Origin = "first"  # of its next attempt
    reason: str = ""
    launched: int = 0
    failures: int = 0
    signatures: tuple[str, ...] = ()
    costly_since: float | None = None
    active: list[AttemptState] = field(default_factory=list)  # the original, then any backup
    winner: Attempt | None = None
    output: Committed | None = None  # None again once the winner's output is lost
    digest: int = 0


@dataclass(eq=False, slots=True)
class AttemptState:
    """An attempt that is running."""

    job: JobState
    task: TaskState
    attempt: Attempt
    pace: Pace
    on_reserve: bool
    proposed: float | None = None  # when a split was proposed that it has not answered
    next_proposal: float = 0.0
    split_reason: str = ""


@dataclass(eq=False)
class JobState:
    spec: JobSubmitted
    began: float
    stages: dict[tuple[Kind, int], StageState] = field(default_factory=dict)
    maps: list[TaskState] = field(default_factory=list)
    merges: dict[str, TaskState] = field(default_factory=dict)  # by node
    reduces: list[TaskState] = field(default_factory=list)
    queues: dict[Kind, deque[TaskState]] = field(
        default_factory=lambda: {k: deque() for k in ("map", "merge", "reduce")}
    )
    unfinished: Counter[Kind] = field(default_factory=Counter)
    active: dict[int, AttemptState] = field(default_factory=dict)
    winners: dict[int, TaskState] = field(default_factory=dict)  # by attempt id
    held_by: dict[str, dict[TaskState, None]] = field(
        default_factory=dict
    )  # the map output that each node would take along
    slow_nodes: set[str] = field(default_factory=set)  # judged by the attempt that last ended on each
    splits: int = 0
    input_closed: bool = False
    shuffling: bool = False  # the map phase has been complete at least once
    key_types: set[str] = field(default_factory=set)
    input_size: int = 0
    input_done: int = 0
    skipped: int = 0
    last_served: int = 0
    idle_since: float = 0.0  # when it last had an attempt running in a slot
    _reduce_inputs: list[Committed] | None = None

    def add_splits(self, event: SplitsAdded) -> None:
        for size in event.sizes:
            self.add_map(event.source, self.splits, 0, size, divisible=event.divisible)
            self.splits += 1
            self.input_size += size

    def add_map(
        self, source: int, split: int, start: int, end: int, *, divisible: bool, first: bool = False
    ) -> TaskState:
        task = self.add_task("map", len(self.maps), source, first=first)
        task.index, task.start, task.end, task.divisible = split, start, end, divisible
        self.maps.append(task)
        return task

    def add_task(self, kind: Kind, number: int, source: int = 0, *, first: bool = False) -> TaskState:
        stage = self.stages.get((kind, source)) or self.stages.setdefault((kind, source), StageState(kind, source))
        task = TaskState(f"{kind}-{number}", stage, index=number)
        stage.total += 1
        self.unfinished[kind] += 1
        self.enqueue(task, first=first)
        return task

    def enqueue(self, task: TaskState, *, first: bool = False) -> None:
        queue = self.queues[task.stage.kind]
        queue.appendleft(task) if first else queue.append(task)
        task.stage.queued += 1

    def dequeue(self, task: TaskState) -> None:
        self.queues[task.stage.kind].remove(task)
        task.stage.queued -= 1

    def next_task(self, nodes: Collection[str]) -> tuple[TaskState, str] | None:
        """The queued task that should run next, and on which of the `nodes`, if any can."""
        if self.queues["map"]:
            queue = self.queues["map"]
        elif self.unfinished["map"]:
            return None
        elif self.unfinished["merge"]:
            return next(((task, task.node) for task in self.queues["merge"] if task.node in nodes), None)
        else:
            queue = self.queues["reduce"]
        if not queue or not nodes:
            return None
        return queue[0], next((node for node in nodes if node not in self.slow_nodes), next(iter(nodes)))

    def judge_node(self, running: AttemptState) -> None:
        rate, rates = running.pace.measured_rate(), running.task.stage.rates
        if rate is None or not rates or running.task.costly_since is not None:
            return
        if rate < SLOW_NODE * statistics.median(rates):
            self.slow_nodes.add(running.attempt.node)
        else:
            self.slow_nodes.discard(running.attempt.node)

    def set_output(self, task: TaskState, output: Committed | None) -> None:
        """Commit a task's output, or with None take it back."""
        kind, step = task.stage.kind, -1 if output is None else 1
        # The output of a map-only job, like a reduce task's, leaves its node before it is committed.
        if kind == "map" and self.spec.partitions:
            if output:
                self.held_by.setdefault(output.node, {})[task] = None
            elif task.output:
                del self.held_by[task.output.node][task]
        task.output = output
        task.stage.finished += step
        self.unfinished[kind] -= step
        if kind == "map":
            self.input_done += step * (task.end - task.start)
        if kind != "reduce":
            self._reduce_inputs = None

    def maps_in_order(self) -> list[TaskState]:
        return sorted(self.maps, key=lambda task: (task.index, task.start))

    def reduce_inputs(self) -> list[Committed]:
        """The map outputs in input order, with a node's merged output in place of those that it stands for."""
        if self._reduce_inputs is None:
            merged = {member: task for task in self.merges.values() if task.output for member in task.members}
            tasks = dict.fromkeys(merged.get(task, task) for task in self.maps_in_order())
            self._reduce_inputs = [task.output for task in tasks if task.output]
        return self._reduce_inputs

    def progress(self, now: float) -> Progress:
        leading: dict[TaskState, float] = {}
        for running in self.active.values():
            done = (
                running.pace.done if running.attempt.kind == "map" else running.pace.done / max(running.attempt.size, 1)
            )
            leading[running.task] = max(leading.get(running.task, 0), done)
        under_way = {kind: sum(d for task, d in leading.items() if task.stage.kind == kind) for kind in self.queues}
        mapped = (self.input_done + under_way["map"]) / self.input_size if self.input_size else float(self.input_closed)
        reduced = (len(self.reduces) - self.unfinished["reduce"] + under_way["reduce"]) / max(len(self.reduces), 1)
        total = sum(stage.total for stage in self.stages.values()) + self.spec.partitions - len(self.reduces)
        return Progress(
            phase="reduce" if self.shuffling and not self.unfinished["map"] else "map",
            map=mapped,
            reduce=reduced,
            fraction=(2 * mapped + reduced) / 3 if self.spec.partitions else mapped,
            seconds=now - self.began,
            tasks_done=sum(stage.finished for stage in self.stages.values()),
            tasks_running=len(leading),
            tasks_total=total,
        )
