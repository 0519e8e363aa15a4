"""What the scheduler knows of jobs, tasks and running attempts."""

from __future__ import annotations

import math
import statistics
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from aiomr.history import Attempt, Kind, Origin, Progress
from aiomr.scheduler.deaths import Deaths
from aiomr.scheduler.events import Committed, JobSubmitted, Reused
from aiomr.scheduler.pace import Pace

RECENT = 128  # finished tasks that a stage remembers, so that the cost of a decision does not grow with the job
SLOW_NODE = 0.5  # a node is slow if its attempts run below this share of the median rate
_KINDS: tuple[Kind, ...] = ("map", "merge", "reduce")


@dataclass(eq=False, slots=True)
class StageState:
    """A job's tasks of one kind and one source. They are each other's peers, so their rates can be compared."""

    kind: Kind
    source: int = 0
    total: int = 0
    queued: int = 0
    finished: int = 0
    running: dict[str, TaskState] = field(default_factory=dict)
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    silences: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    next_round: float = 0.0  # when the policy is next asked about this stage

    def remember(self, running: AttemptState) -> None:
        """Record how an attempt that committed went, for running tasks to be compared with."""
        attempt = running.attempt
        self.durations.append(attempt.seconds)
        self.silences.append(running.pace.longest_silence)
        # Costly input is not typical, and splitting can cut it into enough tasks to drag the median down.
        if attempt.size and attempt.seconds > 0 and running.task.costly_since is None:
            self.rates.append(attempt.size / attempt.seconds)


@dataclass(eq=False, slots=True)
class TaskState:
    """A range of one split or partition, from `start` to `end`, and the attempts at it."""

    name: str
    stage: StageState
    index: int  # which split a map task reads, or which partition a reduce task reads
    start: int = 0
    end: int = 0  # 0 for a reduce task whose size only its attempts find out
    # Where a reduce task was cut from its neighbours. These decide its keys; `start` and `end` only estimate its size.
    low: bytes | None = None
    high: bytes | None = None
    is_last: bool = True  # whether its range reaches the end of its split or partition
    weight: float = 1  # how much it counts in its phase's progress; a map task counts its size
    divisible: bool = False
    members: tuple[TaskState, ...] = ()  # for a merge task, the map tasks whose output it merges
    node: str = ""  # for a merge task, the node that holds that output
    is_merged: bool = False  # whether it is a member of its node's merge task
    origin: Origin = "first"  # of its next attempt
    reason: str = ""
    launched: int = 0
    failures: int = 0
    deaths: Deaths | None = None  # for a map task, once a worker has died on it
    signatures: tuple[str, ...] = ()  # of its failures so far; see `Failed.signature`
    costly_since: float | None = None  # see `TaskView.costly_since`
    active: list[AttemptState] = field(default_factory=list)  # the original, then any backup
    winner: Attempt | None = None
    output: Committed | None = None  # None again once the winner's output is lost
    digest: int = 0

    @property
    def following(self) -> tuple[int, int]:
        """The `index` and `start` of the task whose output comes next."""
        return (self.index + 1, 0) if self.is_last else (self.index, self.end)


@dataclass(eq=False, slots=True)
class AttemptState:
    """An attempt that is running."""

    job: JobState
    task: TaskState
    attempt: Attempt
    pace: Pace
    on_reserve: bool
    proposed: float | None = None  # when it was asked to split, if it has not yet answered
    next_proposal: float = 0.0
    rest_origin: Origin = "split"  # of the task that will take what it gives up
    rest_reason: str = ""
    sliced_at: float = -math.inf  # when it was asked to stop as soon as it can
    setup_seconds: float = math.inf

    def can_split(self, now: float) -> bool:
        """Whether it may be asked to give up the end of its range."""
        has_rest = self.task.divisible and self.attempt.size - self.pace.done >= 2
        return has_rest and len(self.task.active) == 1 and self.proposed is None and now >= self.next_proposal


@dataclass(eq=False)
class JobState:
    """A job's tasks and their queues."""

    spec: JobSubmitted
    began: float
    stages: dict[tuple[Kind, int], StageState] = field(default_factory=dict)
    tasks: dict[Kind, list[TaskState]] = field(default_factory=lambda: {kind: [] for kind in _KINDS})
    merges: dict[str, TaskState] = field(default_factory=dict)  # by node
    queues: dict[Kind, deque[TaskState]] = field(default_factory=lambda: {kind: deque() for kind in _KINDS})
    unfinished: Counter[Kind] = field(default_factory=Counter)
    active: dict[int, AttemptState] = field(default_factory=dict)
    winners: dict[int, TaskState] = field(default_factory=dict)  # by attempt id
    held_by: dict[str, dict[TaskState, None]] = field(default_factory=dict)  # the map output on each node
    slow_nodes: set[str] = field(default_factory=set)  # judged by the attempt that last ended on each
    splits: int = 0
    input_closed: bool = False
    reused_reduces: Mapping[int, Sequence[Reused]] = field(default_factory=dict)
    shuffling: bool = False  # the map phase has been complete at least once
    key_types: set[str] = field(default_factory=set)
    weight: dict[Kind, float] = field(default_factory=lambda: dict.fromkeys(_KINDS, 0))  # of all tasks
    weight_done: dict[Kind, float] = field(default_factory=lambda: dict.fromkeys(_KINDS, 0))  # of those finished
    skipped: int = 0
    records: int = 0  # that its finished map tasks have read
    # For a streamed job. A task is known here by its `index` and `start`.
    undelivered: dict[tuple[int, int], TaskState] = field(default_factory=dict)  # those that have committed
    due: tuple[int, int] = (0, 0)  # the task whose output is to be delivered next
    last_wanted: float = 0  # later splits must wait for the consumer
    worked: float = 0.0  # the seconds that its attempts which have ended took
    last_served: int = 0  # the id of its latest attempt
    idle_since: float = 0.0  # when it last had an attempt running in a slot
    _numbers: Counter[Kind] = field(default_factory=Counter)  # how many tasks have been named
    _reduce_inputs: list[Committed] | None = None

    def add_split(self, size: int, source: int, *, divisible: bool) -> TaskState:
        task = self.add_task("map", self.splits, source=source, weight=size)
        task.end, task.divisible = size, divisible
        self.splits += 1
        return task

    def add_task(self, kind: Kind, index: int, *, source: int = 0, weight: float = 1, first: bool = False) -> TaskState:
        """Make a task, and queue it last or, with `first`, ahead of the others."""
        stage = self.stages.get((kind, source)) or self.stages.setdefault((kind, source), StageState(kind, source))
        task = TaskState(f"{kind}-{self._numbers[kind]}", stage, index, weight=weight)
        self._numbers[kind] += 1
        self.tasks[kind].append(task)
        stage.total += 1
        self.unfinished[kind] += 1
        self.weight[kind] += weight
        self.enqueue(task, first=first)
        return task

    def remove_task(self, task: TaskState) -> None:
        """Forget a task that is not queued, running or finished. Its weight must go to another."""
        self.tasks[task.stage.kind].remove(task)
        task.stage.total -= 1
        self.unfinished[task.stage.kind] -= 1

    def shrink(self, task: TaskState, end: int, cut: bytes | None) -> TaskState:
        """Make a task's range stop at `end`. Return a new task for the rest, which goes first in the queue."""
        rest = self.add_task(task.stage.kind, task.index, source=task.stage.source, weight=0, first=True)
        rest.start, rest.end = end, task.end
        rest.divisible, rest.costly_since = task.divisible, task.costly_since
        rest.weight = task.weight * (task.end - end) / (task.end - task.start)
        rest.low, rest.high, rest.is_last, task.is_last = cut, task.high, task.is_last, False
        task.end, task.high, task.weight = end, cut, task.weight - rest.weight
        return rest

    def enqueue(self, task: TaskState, *, first: bool = False) -> None:
        queue = self.queues[task.stage.kind]
        queue.appendleft(task) if first else queue.append(task)
        task.stage.queued += 1

    def dequeue(self, task: TaskState) -> None:
        self.queues[task.stage.kind].remove(task)
        task.stage.queued -= 1

    @property
    def room(self) -> float:
        """How many more attempts it may run at once."""
        return self.spec.max_workers - len(self.active)

    def wanted(self) -> int:
        """Return how many more workers it could use now."""
        return int(min(len(self.queues["map"] or self.queues["reduce"]), self.room))

    def next_task(self, nodes: Collection[str]) -> tuple[TaskState, str] | None:
        """Return the queued task that should run next and one of `nodes` to run it on, or None if none can run."""
        if self.room < 1:
            return None
        if self.queues["map"]:
            queue = self.queues["map"]
        elif self.unfinished["map"]:
            return None
        elif self.unfinished["merge"]:
            return next(((task, task.node) for task in self.queues["merge"] if task.node in nodes), None)
        else:
            queue = self.queues["reduce"]
        if not queue or not nodes or queue[0].index > self.last_wanted:
            return None
        return queue[0], next((node for node in nodes if node not in self.slow_nodes), next(iter(nodes)))

    def judge_node(self, running: AttemptState) -> None:
        """Mark an attempt's node as slow, or as no longer slow, by the rate at which the attempt ended."""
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
        # Only shuffle data can be lost with a node. A job's final output leaves its node before it is committed.
        if kind == "map" and self.spec.partitions:
            if output:
                self.held_by.setdefault(output.node, {})[task] = None
            elif task.output:
                del self.held_by[task.output.node][task]
        if kind == "map" and task.winner:
            self.records += step * int(task.winner.figures.get("map.in.records", 0))
        if output and self.spec.is_streamed and kind == ("reduce" if self.spec.partitions else "map"):
            self.undelivered[task.index, task.start] = task
        task.output = output
        task.stage.finished += step
        self.unfinished[kind] -= step
        self.weight_done[kind] += step * task.weight
        if kind != "reduce":
            self._reduce_inputs = None

    def in_order(self, kind: Kind) -> list[TaskState]:
        """Return the tasks of one kind in the order of their output: by split or partition, and then by range."""
        return sorted(self.tasks[kind], key=lambda task: (task.index, task.start))

    def reduce_inputs(self) -> list[Committed]:
        """Return the map outputs in input order. A merge task's output takes the place of its members' outputs."""
        if self._reduce_inputs is None:
            merged = {member: task for task in self.merges.values() if task.output for member in task.members}
            tasks = dict.fromkeys(merged.get(task, task) for task in self.in_order("map"))
            self._reduce_inputs = [task.output for task in tasks if task.output]
        return self._reduce_inputs

    def progress(self, now: float) -> Progress:
        leading: dict[TaskState, float] = {}  # for each running task, the weight that its furthest attempt has done
        for running in self.active.values():
            task = running.task
            leading[task] = max(
                leading.get(task, 0), task.weight * min(running.pace.done / max(running.attempt.size, 1), 1)
            )
        done = dict(self.weight_done)
        for task, weight in leading.items():
            done[task.stage.kind] += weight
        mapped = done["map"] / self.weight["map"] if self.weight["map"] else float(self.input_closed)
        reduced = done["reduce"] / max(self.weight["reduce"], 1)
        total = sum(stage.total for stage in self.stages.values()) + (0 if self.shuffling else self.spec.partitions)
        return Progress(
            phase="reduce" if self.shuffling and not self.unfinished["map"] else "map",
            map=mapped,
            reduce=reduced,
            fraction=(2 * mapped + reduced) / 3 if self.spec.partitions else mapped,
            seconds=now - self.began,
            tasks_done=sum(stage.finished for stage in self.stages.values()),
            tasks_running=len(leading),
            tasks_total=total,
            records=self.records,
        )
