"""What the scheduler knows of jobs, tasks and running attempts."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field

from aiomr.history import Attempt, Kind, Origin, Progress
from aiomr.scheduler.events import Committed, JobSubmitted
from aiomr.scheduler.pace import Pace

RECENT = 128  # finished tasks that a stage remembers, so that the cost of a decision does not grow with the job


@dataclass(eq=False, slots=True)
class Stage:
    """Tasks whose rates can be compared."""

    kind: Kind
    source: int = 0
    total: int = 0
    queued: int = 0
    finished: int = 0
    running: dict[str, Task] = field(default_factory=dict)
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    silences: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    node_rates: dict[str, float] = field(default_factory=dict)  # of the attempt that last ended on each node
    next_round: float = 0.0


@dataclass(eq=False, slots=True)
class Task:
    name: str
    stage: Stage
    split: int = 0  # of a reduce task: its partition
    start: int = 0
    end: int = 0
    divisible: bool = False
    members: tuple[Task, ...] = ()  # of a merge task: the map tasks whose output it stands for
    node: str | None = None  # of a merge task: where that output lies
    origin: Origin = "first"  # of its next attempt
    reason: str = ""
    launched: int = 0
    failures: int = 0
    signatures: tuple[str, ...] = ()
    costly_since: float | None = None
    runs: list[Run] = field(default_factory=list)  # the original, then any backup
    winner: Attempt | None = None
    output: Committed | None = None  # None again once the winner's output is lost
    digest: int = 0


@dataclass(eq=False, slots=True)
class Run:
    """An attempt that is running."""

    job: Job
    task: Task
    attempt: Attempt
    pace: Pace
    on_reserve: bool
    proposed: float | None = None  # when a split was proposed that it has not answered
    next_proposal: float = 0.0
    split_reason: str = ""


@dataclass(eq=False)
class Job:
    spec: JobSubmitted
    began: float
    stages: dict[tuple[Kind, int], Stage] = field(default_factory=dict)
    maps: list[Task] = field(default_factory=list)
    merges: list[Task] = field(default_factory=list)
    reduces: list[Task] = field(default_factory=list)
    queues: dict[Kind, deque[Task]] = field(default_factory=lambda: {k: deque() for k in ("map", "merge", "reduce")})
    unfinished: Counter[Kind] = field(default_factory=Counter)
    runs: dict[int, Run] = field(default_factory=dict)
    winners: dict[int, Task] = field(default_factory=dict)  # by attempt id
    splits: int = 0
    input_closed: bool = False
    shuffling: bool = False  # the map phase has been complete at least once
    key_types: set[str] = field(default_factory=set)
    input_size: int = 0
    input_done: int = 0
    skipped: int = 0
    last_served: int = 0
    idle_since: float = 0.0  # when it last had an attempt running
    _reduce_inputs: list[Committed] | None = None

    def add_task(self, kind: Kind, source: int = 0, *, first: bool = False) -> Task:
        stage = self.stages.setdefault((kind, source), Stage(kind, source))
        tasks = {"map": self.maps, "merge": self.merges, "reduce": self.reduces}[kind]
        task = Task(f"{kind}-{len(tasks)}", stage)
        tasks.append(task)
        stage.total += 1
        self.unfinished[kind] += 1
        self.enqueue(task, first=first)
        return task

    def enqueue(self, task: Task, *, first: bool = False) -> None:
        queue = self.queues[task.stage.kind]
        queue.appendleft(task) if first else queue.append(task)
        task.stage.queued += 1

    def dequeue(self, task: Task) -> None:
        self.queues[task.stage.kind].remove(task)
        task.stage.queued -= 1

    def next_task(self, node: str) -> Task | None:
        """The queued task that should run next on `node`, if any can."""
        if self.queues["map"]:
            return self.queues["map"][0]
        if self.unfinished["map"] or not self.input_closed:
            return None
        if self.unfinished["merge"]:
            return next((task for task in self.queues["merge"] if task.node == node), None)
        return self.queues["reduce"][0] if self.queues["reduce"] else None

    def set_output(self, task: Task, output: Committed | None) -> None:
        """Commit a task's output, or with None take it back."""
        step = -1 if output is None else 1
        task.output = output
        task.stage.finished += step
        self.unfinished[task.stage.kind] -= step
        if task.stage.kind == "map":
            self.input_done += step * (task.end - task.start)
        if task.stage.kind != "reduce":
            self._reduce_inputs = None

    def maps_in_order(self) -> list[Task]:
        return sorted(self.maps, key=lambda task: (task.split, task.start))

    def reduce_inputs(self) -> list[Committed]:
        """The map outputs in input order, with a node's merged output in place of those that it stands for."""
        if self._reduce_inputs is None:
            merged = {member: task for task in self.merges if task.output for member in task.members}
            tasks = dict.fromkeys(merged.get(task, task) for task in self.maps_in_order())
            self._reduce_inputs = [task.output for task in tasks if task.output]
        return self._reduce_inputs

    def progress(self, now: float) -> Progress:
        leading: dict[Task, float] = {}
        for run in self.runs.values():
            done = run.pace.done if run.attempt.kind == "map" else run.pace.done / max(run.attempt.size, 1)
            leading[run.task] = max(leading.get(run.task, 0), done)
        under_way = {kind: sum(d for task, d in leading.items() if task.stage.kind == kind) for kind in self.queues}
        mapped = (self.input_done + under_way["map"]) / self.input_size if self.input_size else float(self.input_closed)
        reduced = (len(self.reduces) - self.unfinished["reduce"] + under_way["reduce"]) / max(len(self.reduces), 1)
        total = len(self.maps) + len(self.merges) + self.spec.partitions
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
