"""A stand-in for the coordinator and the workers, which drives the real scheduler in virtual time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from aiomr.faults import FaultPlanner, Injection
from aiomr.history import History
from aiomr.lab.model import Course, Node, Work
from aiomr.scheduler import events as e
from aiomr.scheduler.core import Scheduler
from aiomr.settings import RunSettings

_HEALTHY = Injection()
_MERGE_SHARE = 0.1  # of the time of the map tasks whose output is merged


@dataclass(eq=False)
class Workload:
    maps: Sequence[Work]
    reduces: Sequence[Work]
    settings: RunSettings
    combines: bool = False
    deterministic: bool = True  # whether a map task that is redone gives the same output
    history: History = field(default_factory=lambda: History("simulation", simulated=True))


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    node: str
    task: Assignment | None = None


@dataclass(eq=False, slots=True)
class Assignment:
    launch: e.Launch
    work: Work
    course: Course
    injection: Injection
    inputs: frozenset[int]  # the attempts whose output it reads


class Cluster:
    """A subclass can watch or delay every message, in `feed`, `carry_out` and `reply`."""

    def __init__(self, *, heartbeat: float, startup: float) -> None:
        self.now = 0.0
        self.scheduler = Scheduler()
        self.nodes: dict[str, Node] = {}
        self.workers: dict[int, Worker] = {}
        self._heartbeat, self._startup = heartbeat, startup
        self._jobs: list[tuple[Workload, FaultPlanner]] = []
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._tiebreak = count()
        self._is_beating = False
        self._busy: dict[int, Worker] = {}
        self._outputs: dict[int, Work] = {}  # of map and merge attempts: what it takes to merge each
        self._held_by: dict[str, list[int]] = {}
        self._missing: set[int] = set()
        self._flipped: set[int] = set()  # which only a reader of the last partition notices
        self._latest_inputs: tuple[Sequence[e.Committed], frozenset[int]] = ((), frozenset())

    def at(self, time: float, action: Callable[[], None]) -> None:
        if time < math.inf:
            heapq.heappush(self._agenda, (time, next(self._tiebreak), action))

    def run(self) -> None:
        """Until every job has ended, and nothing more is due."""
        while self._agenda:
            self.now, _, action = heapq.heappop(self._agenda)
            action()

    def join(self, name: str, node: Node) -> None:
        self.nodes[name] = node
        self.feed(e.NodeJoined(name, node.workers))

    def leave(self, name: str) -> None:
        del self.nodes[name]
        for worker in [worker for worker in self.workers.values() if worker.node == name]:
            self._stop(worker.id)
        self._missing.update(self._held_by.pop(name, ()))
        self.reply(None, e.NodeLost(name))

    def submit(self, workload: Workload) -> int:
        """The caller goes on to feed it SplitsAdded and InputClosed."""
        job, settings = len(self._jobs), workload.settings
        self._jobs.append((workload, FaultPlanner(settings.faults, self.scheduler.fleet.slots)))
        limits = (settings.speculation, settings.max_attempts, settings.task_timeout)
        self.feed(e.JobSubmitted(job, workload.history, len(workload.reduces), *limits, combines=workload.combines))
        self._keep_beating()
        return job

    def crash(self, worker: Worker) -> None:
        self._stop(worker.id)
        self.reply(worker, e.WorkerLost(worker.id, "was killed by SIGKILL"))

    # Messages

    def feed(self, event: e.Event) -> None:
        for instruction in self.scheduler.step(event, self.now):
            self.carry_out(instruction)

    def reply(self, sender: Worker | None, event: e.Event) -> None:
        self.feed(event)

    def carry_out(self, instruction: e.Instruction) -> None:
        match instruction:
            case e.StartWorker() if instruction.node in self.nodes:
                self.workers[instruction.worker] = Worker(instruction.worker, instruction.node)
                self.at(self.now + self._startup, partial(self.come_up, self.workers[instruction.worker]))
            case e.KillWorker():
                self._stop(instruction.worker)
            case e.Launch() if worker := self.workers.get(instruction.attempt.worker):
                self._begin(worker, instruction)
            case e.ProposeSplit() if (worker := self.workers.get(instruction.worker)) and (task := worker.task):
                self._during(worker, task.course.wakes(self.now), partial(self._answer, instruction.end))
            case e.Discard() if instruction.attempt.id in self._outputs:
                self._missing.add(instruction.attempt.id)

    def _keep_beating(self) -> None:
        if self.scheduler.jobs and not self._is_beating:
            self._is_beating = True
            self.at(self.now + self._heartbeat, self._beat)

    def _beat(self) -> None:
        for worker in self._busy.values():
            assert worker.task
            done, cpu = worker.task.course.at(self.now)
            self.reply(worker, e.Progressed(worker.task.launch.attempt.id, done, worker.task.course.size, 0, cpu))
        self.feed(e.Tick())
        self._is_beating = False
        self._keep_beating()

    # Workers

    def come_up(self, worker: Worker) -> None:
        if worker.id in self.workers:
            self.reply(worker, e.WorkerReady(worker.id))

    def _stop(self, worker: int) -> None:
        if stopped := self.workers.pop(worker, None):
            self._release(stopped)

    def _release(self, worker: Worker) -> None:
        worker.task = None
        self._busy.pop(worker.id, None)

    def _begin(self, worker: Worker, launch: e.Launch) -> None:
        attempt, (workload, injector) = launch.attempt, self._jobs[launch.job]
        if attempt.kind == "merge":
            members = [self._outputs[each.attempt] for each in launch.inputs]
            work = Work(_MERGE_SHARE * sum(each.seconds for each in members), size=sum(each.size for each in members))
        else:
            work = (workload.maps if attempt.kind == "map" else workload.reduces)[launch.index]
        if launch.inputs and launch.inputs is not self._latest_inputs[0]:  # a job's reduce tasks share one list
            self._latest_inputs = launch.inputs, frozenset(each.attempt for each in launch.inputs)
        inputs = self._latest_inputs[1] if launch.inputs else frozenset()
        injection = injector.injection(attempt.task, attempt.number, worker.id) or _HEALTHY
        size = attempt.size if attempt.kind == "map" else work.size
        course = Course(work, size, self.now, self.nodes[worker.node].speed, injection)
        worker.task = Assignment(launch, work, course, injection, inputs)
        self._busy[worker.id] = worker
        if inputs:
            is_last = attempt.kind == "merge" or launch.index == len(workload.reduces) - 1
            self._during(worker, course.reaches(0), partial(self._read, self._missing))
            for spoiled in [self._missing, self._flipped] if is_last else [self._missing]:
                self._during(worker, course.reaches(size / 2), partial(self._read, spoiled))
        if injection.crash_at is not None:
            self._during(worker, course.reaches(injection.crash_at * size), lambda worker, _: self.crash(worker))
        self._during(worker, course.ends, self._finish)

    def _during(self, worker: Worker, time: float, action: Callable[[Worker, Assignment], None]) -> None:
        """Do something at `time`, if the worker is still on its present attempt."""
        task = worker.task
        self.at(time, lambda: action(worker, task) if task and worker.task is task else None)

    def _read(self, spoiled: set[int], worker: Worker, task: Assignment) -> None:
        if found := spoiled & task.inputs:
            self._release(worker)
            error, cpu = "a run was missing or damaged", task.course.at(self.now)[1]
            self.reply(worker, e.Failed(task.launch.attempt.id, error, lost_input=min(found), cpu_seconds=cpu))

    def _answer(self, proposed: int, worker: Worker, task: Assignment) -> None:
        attempt, course = task.launch.attempt, task.course
        size = max(proposed - attempt.start, int(course.at(self.now)[0]) + 1)
        if accepts := task.work.divisible and size < course.size:
            course.size = size
            self._during(worker, max(course.ends, self.now), self._finish)
        self.reply(worker, e.SplitAnswered(attempt.id, attempt.start + size if accepts else None))

    def _finish(self, worker: Worker, task: Assignment) -> None:
        attempt, size, workload = task.launch.attempt, task.course.size, self._jobs[task.launch.job][0]
        if task.injection.crash_at is not None:  # the task was split short of the place
            self.crash(worker)
            return
        self._release(worker)
        if attempt.kind != "reduce" and workload.reduces:
            self._outputs[attempt.id] = task.work
            self._held_by.setdefault(worker.node, []).append(attempt.id)
            if task.injection.run:
                (self._flipped if task.injection.run == "flip" else self._missing).add(attempt.id)
        figures: dict[str, float] = {} if attempt.kind == "merge" else {f"{attempt.kind}.in.bytes": size}
        digest, cpu = 0 if workload.deterministic else attempt.id, task.course.at(self.now)[1]
        self.reply(worker, e.Succeeded(attempt.id, size, digest=digest, cpu_seconds=cpu, figures=figures))
