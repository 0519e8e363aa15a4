"""A stand-in for the coordinator and the workers, which drives the real scheduler in virtual time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from aiomr.faults import FaultPlanner, Injection
from aiomr.history import History
from aiomr.lab.model import Node, ProgressCurve, Work
from aiomr.scheduler import events as e
from aiomr.scheduler.core import Scheduler
from aiomr.settings import RunSettings

_HEALTHY = Injection()
_MERGE_SHARE = 0.1  # a merge task takes this share of the time of the map tasks that it merges


@dataclass(eq=False)
class SimulatedJob:
    """The cost of each task of a job, its settings, and the history that the scheduler fills in."""

    maps: Sequence[Work]
    reduces: Sequence[Work]
    settings: RunSettings
    combines: bool = False
    deterministic: bool = True  # whether a map task that is redone gives the same output
    sharing: dict[str, Any] = field(default_factory=dict, kw_only=True)  # further fields of its `JobSubmitted`
    lead: float = field(default=0.0, kw_only=True)  # the seconds before its input is known
    history: History = field(default_factory=lambda: History("simulation", simulated=True))


@dataclass(eq=False, slots=True)
class SimulatedWorker:
    id: int
    node: str
    running: SimulatedAttempt | None = None


@dataclass(eq=False, slots=True)
class SimulatedAttempt:
    launch: e.Launch
    work: Work
    curve: ProgressCurve
    injection: Injection
    inputs: frozenset[int]  # the attempts whose output it reads


class SimulatedCluster:
    """Carries out the scheduler's instructions on made-up workers, and feeds it the events that they would cause.

    A subclass can watch or delay every message, in `feed`, `carry_out` and `reply`.
    """

    def __init__(self, *, heartbeat: float, startup: float) -> None:
        self.now = 0.0
        self.scheduler = Scheduler()
        self.nodes: dict[str, Node] = {}
        self.workers: dict[int, SimulatedWorker] = {}
        self._heartbeat, self._startup = heartbeat, startup
        self._jobs: list[tuple[SimulatedJob, FaultPlanner]] = []
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._tiebreak = count()
        self._is_beating = False
        self._busy: dict[int, SimulatedWorker] = {}
        self._outputs: dict[int, Work] = {}  # the Work of each finished map or merge attempt
        self._held_by: dict[str, list[int]] = {}  # the attempts whose output is on each node
        self._missing: set[int] = set()  # the attempts whose output is gone
        self._flipped: set[int] = set()  # those with a flipped bit, which only the last partition's reader notices
        self._latest_inputs: tuple[Sequence[e.Committed], frozenset[int]] = ((), frozenset())

    def at(self, time: float, action: Callable[[], None]) -> None:
        """Arrange for `action` to be called at a virtual time."""
        if time < math.inf:
            heapq.heappush(self._timers, (time, next(self._tiebreak), action))

    def run(self) -> None:
        """Advance virtual time until every job has ended and nothing more is due."""
        while self._timers:
            self.now, _, action = heapq.heappop(self._timers)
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

    def submit(self, workload: SimulatedJob) -> int:
        """Submit a job and return its id. The caller must then feed it SplitsAdded and InputClosed."""
        job, settings = len(self._jobs), workload.settings
        self._jobs.append((workload, FaultPlanner(settings.faults, self.scheduler.fleet.slots)))
        limits = (settings.speculation, settings.max_attempts, settings.task_timeout)
        submitted = e.JobSubmitted(job, workload.history, len(workload.reduces), *limits, combines=workload.combines)
        self.feed(
            replace(submitted, splits_reduces=any(work.divisible for work in workload.reduces), **workload.sharing)
        )
        self._keep_beating()
        return job

    def crash(self, worker: SimulatedWorker) -> None:
        self._stop(worker.id)
        self.reply(worker, e.WorkerLost(worker.id, "was killed by SIGKILL"))

    # Messages

    def feed(self, event: e.Event) -> None:
        for instruction in self.scheduler.step(event, self.now):
            self.carry_out(instruction)

    def reply(self, sender: SimulatedWorker | None, event: e.Event) -> None:
        self.feed(event)

    def carry_out(self, instruction: e.Instruction) -> None:
        match instruction:
            case e.StartWorker() if instruction.node in self.nodes:
                self.workers[instruction.worker] = SimulatedWorker(instruction.worker, instruction.node)
                self.at(self.now + self._startup, partial(self.finish_starting, self.workers[instruction.worker]))
            case e.KillWorker():
                self._stop(instruction.worker)
            case e.Launch() if worker := self.workers.get(instruction.attempt.worker):
                self._begin(worker, instruction)
            case e.ProposeSplit() if (worker := self.workers.get(instruction.worker)) and (running := worker.running):
                self._during(worker, running.curve.wakes(self.now), partial(self._answer, instruction.end))
            case e.Discard() if instruction.attempt.id in self._outputs:
                self._missing.add(instruction.attempt.id)

    def _keep_beating(self) -> None:
        if self.scheduler.jobs and not self._is_beating:
            self._is_beating = True
            self.at(self.now + self._heartbeat, self._beat)

    def _beat(self) -> None:
        """Report every busy worker's progress, and let the scheduler review it."""
        for worker in self._busy.values():
            assert worker.running
            done, cpu = worker.running.curve.at(self.now)
            self.reply(worker, e.Progressed(worker.running.launch.attempt.id, done, worker.running.curve.size, 0, cpu))
            stopped, speed = worker.running.curve.wakes(self.now) > self.now, worker.running.injection.speed
            if stopped or speed < 1:
                lost = self._heartbeat * (1 if stopped else 1 - speed)
                self.reply(worker, e.Delayed(worker.running.launch.attempt.id, lost, stopped))
        self.feed(e.Tick())
        self._is_beating = False
        self._keep_beating()

    # Workers

    def finish_starting(self, worker: SimulatedWorker) -> None:
        if worker.id in self.workers:
            self.reply(worker, e.WorkerReady(worker.id))

    def _stop(self, worker: int) -> None:
        if stopped := self.workers.pop(worker, None):
            self._release(stopped)

    def _release(self, worker: SimulatedWorker) -> None:
        worker.running = None
        self._busy.pop(worker.id, None)

    def _begin(self, worker: SimulatedWorker, launch: e.Launch) -> None:
        attempt, (workload, planner) = launch.attempt, self._jobs[launch.job]
        if attempt.kind == "merge":
            members = [self._outputs[each.attempt] for each in launch.inputs]
            work = Work(_MERGE_SHARE * sum(each.seconds for each in members), size=sum(each.size for each in members))
        else:
            work = (workload.maps if attempt.kind == "map" else workload.reduces)[launch.index]
        if launch.inputs and launch.inputs is not self._latest_inputs[0]:  # a job's reduce tasks share one list
            self._latest_inputs = launch.inputs, frozenset(each.attempt for each in launch.inputs)
        inputs = self._latest_inputs[1] if launch.inputs else frozenset()
        injection = planner.injection(attempt.task, attempt.number, worker.id) or _HEALTHY
        size = attempt.size or work.size  # a whole reduce task has no size until it runs
        curve = ProgressCurve(work, size, self.now, self.nodes[worker.node].speed, injection, attempt.start)
        worker.running = SimulatedAttempt(launch, work, curve, injection, inputs)
        self._busy[worker.id] = worker
        if inputs:
            is_last = attempt.kind == "merge" or launch.index == len(workload.reduces) - 1
            self._during(worker, curve.reaches(0), partial(self._read, self._missing))
            for unreadable in [self._missing, self._flipped] if is_last else [self._missing]:
                self._during(worker, curve.reaches(size / 2), partial(self._read, unreadable))
        if injection.crash_at is not None:
            self._during(worker, curve.reaches(injection.crash_at * size), lambda worker, _: self.crash(worker))
        self._during(worker, curve.ends, self._finish)

    def _during(
        self, worker: SimulatedWorker, time: float, action: Callable[[SimulatedWorker, SimulatedAttempt], None]
    ) -> None:
        """Do something at `time`, if the worker is still on its present attempt."""
        running = worker.running
        self.at(time, lambda: action(worker, running) if running and worker.running is running else None)

    def _read(self, unreadable: set[int], worker: SimulatedWorker, running: SimulatedAttempt) -> None:
        """Fail the attempt if any of its inputs is among the `unreadable` ones."""
        if found := unreadable & running.inputs:
            self._release(worker)
            error, cpu = "a run was missing or damaged", running.curve.at(self.now)[1]
            self.reply(worker, e.Failed(running.launch.attempt.id, error, lost_input=min(found), cpu_seconds=cpu))

    def _answer(self, proposed: int, worker: SimulatedWorker, running: SimulatedAttempt) -> None:
        """Answer a proposal to split as a real worker does, which gives up only what it has not read."""
        attempt, curve = running.launch.attempt, running.curve
        size = max(proposed - attempt.start, int(curve.at(self.now)[0]) + 1)
        if accepts := running.work.divisible and size < curve.size:
            curve.size = size
            self._during(worker, max(curve.ends, self.now), self._finish)
        end = attempt.start + size  # a made-up key is its own position
        cut = end.to_bytes(8) if accepts and attempt.kind == "reduce" else None
        self.reply(worker, e.SplitAnswered(attempt.id, end if accepts else None, cut))

    def _finish(self, worker: SimulatedWorker, running: SimulatedAttempt) -> None:
        attempt, size, workload = running.launch.attempt, running.curve.size, self._jobs[running.launch.job][0]
        if running.injection.crash_at is not None:  # a split made it end before the place of the crash
            self.crash(worker)
            return
        self._release(worker)
        if attempt.kind != "reduce" and workload.reduces:
            self._outputs[attempt.id] = running.work
            self._held_by.setdefault(worker.node, []).append(attempt.id)
            if running.injection.run:
                (self._flipped if running.injection.run == "flip" else self._missing).add(attempt.id)
        figures: dict[str, float] = {} if attempt.kind == "merge" else {f"{attempt.kind}.in.bytes": size}
        digest, cpu = 0 if workload.deterministic else attempt.id, running.curve.at(self.now)[1]
        self.reply(worker, e.Succeeded(attempt.id, size, digest=digest, cpu_seconds=cpu, figures=figures))
