"""Seeded schedules of faults for the simulator, and a referee that checks the scheduler's promises at every step.

The referee keeps its own books, from the events and instructions alone.
"""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from aiomr import Speculation, faults, policies
from aiomr.history import Attempt
from aiomr.lab import Node, Work
from aiomr.lab.cluster import SimulatedCluster, SimulatedJob
from aiomr.scheduler import events as e
from aiomr.settings import RunSettings

LONGEST = 3000  # virtual seconds; a schedule that is still going then is stuck


class Saved(NamedTuple):
    """Stands for the launch of an attempt that an earlier run has made."""

    job: int
    attempt: Attempt
    index: int
    low: bytes | None
    high: bytes | None


class Referee(SimulatedCluster):
    """Messages take up to `latency` seconds. Those of one worker stay in order, but overtake other workers'."""

    def __init__(self, rng, *, latency=0.0, heartbeat=0.25):
        super().__init__(heartbeat=heartbeat, startup=0.25)
        self.rng, self.latency = rng, latency
        self.seen = Counter()  # what happened, so that a test can show that its schedules were eventful
        self.workloads, self.endings = {}, {}
        self.launches, self.versions = {}, {}  # by attempt
        self.slots, self.homes = {}, {}  # the nodes and workers that the scheduler has been told of
        self.running = {}  # by worker
        self.discarded = set()
        self.cuts = {}  # where each reduce attempt that was split now ends
        self.cursed = set()  # nodes on which workers do not start
        self._arrivals = defaultdict(float)

    def submit(self, workload):
        self.workloads[len(self.workloads)] = workload
        return super().submit(workload)

    def saved_pieces(self, rng, work, kind):
        """Make up what an earlier run has left of a split or a partition. Only a split's pieces may have gaps."""
        cuts = sorted(rng.sample(range(1, work.size), min(rng.randint(0, 3), work.size - 1))) if work.divisible else []
        ranges = list(pairwise([0, *cuts, work.size]))
        kept = [each for each in ranges if rng.random() < 0.6] if kind == "map" else ranges[: rng.randint(0, 4)]
        return [
            e.Reused(start, end == work.size, None if is_open else end.to_bytes(8), e.Succeeded(-1, end - start))
            for start, end in kept
            for is_open in [kind == "map" or end == work.size]
        ]

    def reply(self, sender, event):
        if isinstance(event, e.Succeeded) and self._is_piece(event.attempt) and self.rng.random() < 0.1:
            event = e.Failed(event.attempt, "it read its partition", must_be_whole=True)
        self._later(("from", sender and sender.id), partial(self.feed, event))

    def _is_piece(self, attempt):
        return attempt in self.cuts or self.launches[attempt].low is not None

    def carry_out(self, instruction):
        if isinstance(instruction, e.Launch):
            instruction = replace(
                instruction, attempt=replace(instruction.attempt)
            )  # as it is now, as a real worker would get it
            self._later(("to", instruction.attempt.worker), partial(super().carry_out, instruction))
        elif isinstance(instruction, e.ProposeSplit | e.KillWorker):
            self._later(("to", instruction.worker), partial(super().carry_out, instruction))
        else:
            super().carry_out(instruction)

    def finish_starting(self, worker):
        if worker.node not in self.cursed:
            super().finish_starting(worker)
        elif worker.id in self.workers:
            self.crash(worker)

    def _later(self, pipe, action):
        arrives = self._arrivals[pipe] = max(self._arrivals[pipe], self.now + self.latency * self.rng.random() ** 4)
        self.at(arrives, action)

    def feed(self, event):
        assert self.now < LONGEST, "a job never ended"
        instructions = self.scheduler.step(event, self.now)
        if not isinstance(event, e.Progressed):
            self._note_event(event)
            self.running = {w: launch for w, launch in self.running.items() if launch.attempt.outcome == "running"}
            for instruction in instructions:
                self._check(instruction)
                self.carry_out(instruction)

    def _note_event(self, event):
        match event:
            case e.NodeJoined():
                self.slots[event.node] = event.slots
            case e.NodeLost():
                del self.slots[event.node]
                self.homes = {worker: node for worker, node in self.homes.items() if node != event.node}
            case e.WorkerLost():
                self.homes.pop(event.worker, None)
            case e.Succeeded():
                self.versions[event.attempt] = event.digest
                self.seen["late success"] += self.launches[event.attempt].attempt.outcome != "committed"
            case e.SplitAnswered():
                self.seen["refusal"] += event.end is None
                if event.cut:
                    self.cuts[event.attempt] = event.cut

    def _check(self, instruction):
        match instruction:
            case e.StartWorker():
                self.homes[instruction.worker] = instruction.node
                assert Counter(self.homes.values())[instruction.node] <= self.slots[instruction.node] + 1, (
                    "too many workers"
                )
            case e.KillWorker():
                self.homes.pop(instruction.worker, None)
            case e.Launch():
                self._check_launch(instruction)
            case e.ProposeSplit():
                launch = self.running[instruction.worker]
                assert launch.attempt.id == instruction.attempt
                assert len(self._rivals(launch)) == 1, "a split was proposed while a backup ran"
                workload = self.workloads[launch.job]
                assert workload.settings.speculation.split or "slice_seconds" in workload.sharing
            case e.Commit() if (attempt := instruction.attempt).origin == "reused":
                self.seen[f"{attempt.kind} reused"] += 1
                self.launches[attempt.id] = Saved(
                    instruction.job, attempt, instruction.index, instruction.low, instruction.high
                )
                self.versions[attempt.id], self._outputs[attempt.id] = instruction.succeeded.digest, Work(0.1)
            case e.Discard():
                assert instruction.attempt.id not in self.discarded
                self.discarded.add(instruction.attempt.id)
            case e.JobSucceeded() | e.JobFailed():
                assert self.endings.setdefault(instruction.job, instruction) is instruction, "a job ended twice"
                if isinstance(instruction, e.JobSucceeded):
                    self._check_output(instruction)

    def _in_stage(self, launch):
        return [r for r in self.running.values() if (r.job, r.attempt.kind) == (launch.job, launch.attempt.kind)]

    def _rivals(self, launch):
        return [each.attempt for each in self._in_stage(launch) if each.attempt.task == launch.attempt.task]

    def _check_launch(self, launch):
        attempt, workload = launch.attempt, self.workloads[launch.job]
        rivals, controls = self._rivals(launch), workload.settings.speculation
        self.seen[attempt.origin] += 1
        self.seen[attempt.kind] += 1
        self.seen[f"{attempt.kind} {attempt.origin}"] += 1
        self.seen["rejoined"] += "its partition" in attempt.reason
        assert attempt.id not in self.launches and attempt.worker not in self.running
        assert self.homes[attempt.worker] == attempt.node
        assert len(rivals) == (attempt.origin == "backup")
        self.launches[attempt.id] = self.running[attempt.worker] = launch
        assert sum(each.job == launch.job for each in self.running.values()) <= workload.sharing.get("max_workers", 99)
        busy = sum(each.attempt.node == attempt.node for each in self.running.values())
        assert busy <= self.slots[attempt.node] + 1
        self.seen["reserve"] += busy > self.slots[attempt.node]
        if rivals:
            assert {"map": controls.maps, "reduce": controls.reduces}[attempt.kind]
            assert len(self.slots) == 1 or rivals[0].node != attempt.node
            stage = self._in_stage(launch)
            tasks = len({each.attempt.task for each in stage})
            total = self.scheduler.jobs[launch.job].stages[attempt.kind, 0].total
            cap = max(controls.min_backups, controls.cap_running * tasks, controls.cap_total * total)
            assert len(stage) - tasks <= cap
        if attempt.kind == "merge":
            assert {each.node for each in launch.inputs} == {attempt.node}
        if attempt.kind == "reduce":
            assert all(each.node in (*self.slots, "") and each.attempt not in self.discarded for each in launch.inputs)
            self._check_tiling(workload, self._maps_behind(launch))

    def _maps_behind(self, launch):
        """The map attempts whose output it reads, itself or through a merge."""
        if launch.attempt.kind == "map":
            return [launch]
        return [found for each in launch.inputs for found in self._maps_behind(self.launches[each.attempt])]

    def _check_tiling(self, workload, maps):
        reached = dict.fromkeys(range(len(workload.maps)), 0)
        for launch in sorted(maps, key=lambda launch: launch.attempt.start):
            assert launch.attempt.start == reached[launch.index], "the ranges have a gap or an overlap"
            reached[launch.index] += launch.attempt.size
        assert list(reached.values()) == [work.size for work in workload.maps]

    def _check_output(self, success):
        workload = self.workloads[success.job]
        outputs = [self.launches[each.attempt] for each in success.outputs]
        committed = workload.history.committed
        assert not self.discarded & {attempt.id for attempt in committed}
        assert {launch.attempt.id for launch in outputs} <= {attempt.id for attempt in committed}
        tasks = {attempt.task for attempt in workload.history.attempts if attempt.kind == "map"}
        tasks |= {launch.attempt.task for launch in outputs}
        assert sorted(attempt.task for attempt in committed if attempt.kind != "merge") == sorted(tasks)
        maps = [self.launches[attempt.id] for attempt in committed if attempt.kind == "map"]
        self._check_tiling(workload, maps)
        if not workload.reduces:
            assert outputs == sorted(maps, key=lambda launch: (launch.index, launch.attempt.start))
            return
        reached = (0, None)
        for launch in outputs:
            assert (launch.index, launch.low) == reached, "the pieces have a gap or an overlap, or are out of order"
            high = self.cuts.get(launch.attempt.id, launch.high)
            reached = (launch.index + (high is None), high)
        assert reached == (len(workload.reduces), None)
        for launch in outputs:
            if isinstance(launch, Saved):  # it read the saved map output, so none of that may have been done again
                assert all(isinstance(each, Saved) for each in maps), "versions were mixed"
                continue
            assert self._versions_of(self._maps_behind(launch)) == self._versions_of(maps), "versions were mixed"

    def _versions_of(self, maps):
        return {launch.attempt.task: self.versions[launch.attempt.id] for launch in maps}


def erratic(rng):
    """A policy that asks for anything at any time. No policy may be able to break a promise."""

    def policy(stage):
        for task in stage.running:
            if task.attempt.elapsed < 3 and stage.total < 16 and rng.random() < 0.4:
                backup = policies.Backup(task.name, "why not", reserve=rng.random() < 0.5)
                split = policies.Split(task.name, "why not", rng.random())
                yield rng.choice([backup, backup, split, policies.DropBackup(task.name, "why not")])

    return policy


def _works(rng, count):
    return [
        Work(
            rng.uniform(0.3, 1.0) * rng.choice([1, 1, 1, 1, 4]),
            size=rng.choice([1, 3, 1000, 1000, 1000, 1000]),
            sorting=rng.choice([0, 0, 0.3]),
            spills=rng.randint(1, 2),
            divisible=rng.random() < 0.8,
        )
        for _ in range(count)
    ]


def _faults(rng):
    kinds = [
        partial(faults.SlowWorker, speed=0.2, replacements=rng.random() < 0.2),
        partial(faults.SlowAttempt, speed=0.15),
        partial(faults.Stall, at=rng.choice([0, 0.5, 1]), seconds=rng.choice([None, 1, 3])),
        partial(faults.Crash, at=rng.choice([0, 0.5, 1])),
        faults.LostRun,
        partial(faults.DamagedRun, cut=rng.random() < 0.3),
    ]
    return [kind(probability=rng.uniform(0, 0.25), seed=rng.getrandbits(32)) for kind in rng.sample(kinds, 3)]


def _workload(rng):
    chosen = [None] * 5 + [erratic(rng)] * 3 + [policies.Hadoop(), policies.Late(), policies.Spark(), policies.Never()]
    speculation = Speculation(
        maps=rng.random() < 0.9,
        reduces=rng.random() < 0.9,
        split=rng.random() < 0.8,
        min_backups=rng.choice([0, 1, 1, 10, 10]),
        cap_running=rng.choice([0.1, 0.5]),
        policy=rng.choice(chosen),
    )
    settings = RunSettings(
        speculation=speculation, max_attempts=rng.choice([1, 4, 8, 8]), task_timeout=4, faults=tuple(_faults(rng))
    )
    maps, reduces = _works(rng, rng.randint(0, 6)), _works(rng, rng.randint(0, 3))
    chances = {"priority": rng.choice([-1, 1]), "max_workers": rng.choice([1, 2]), "slice_seconds": 0.5}
    sharing = {name: value for name, value in chances.items() if rng.random() < 0.15}
    return SimulatedJob(maps, reduces, settings, rng.random() < 0.6, rng.random() < 0.5, sharing=sharing)


def _submit(cluster, rng, workload):
    job, arrives = cluster.submit(workload), cluster.now
    saved = rng.choice([None] * 4 + ["map", "reduce"])  # the phase in which an earlier run was stopped
    for work in workload.maps:
        arrives += rng.choice([0, 0, 0, 0.3])
        pieces = cluster.saved_pieces(rng, work, "map") if saved == "map" else []
        if saved == "reduce":
            pieces = [e.Reused(0, True, None, e.Succeeded(-1, work.size))]
        cluster.at(arrives, partial(cluster.feed, e.SplitsAdded(job, [work.size], reused=[pieces])))
    reduces = enumerate(workload.reduces if saved == "reduce" else ())
    reused = {partition: cluster.saved_pieces(rng, work, "reduce") for partition, work in reduces}
    cluster.at(arrives, partial(cluster.feed, e.InputClosed(job, reused)))
    if rng.random() < 0.08:
        cluster.at(cluster.now + rng.uniform(0, 3), partial(cluster.feed, e.JobCancelled(job)))


def _kill_any(cluster, rng):
    if cluster.workers:
        cluster.crash(rng.choice(list(cluster.workers.values())))


def play_schedule(seed):
    """Everything about the schedule follows from its seed. Gives the referee, once the last job has ended."""
    rng = random.Random(seed)
    cluster = Referee(rng, latency=rng.choice([0, 0.05, 0.6]))
    nodes = rng.choice([1, 1, 2, 3, 4])
    for number in range(nodes):
        name, joins = f"node-{number}", rng.uniform(0, 3) if number and rng.random() < 0.25 else 0
        node = Node(rng.randint(1, 3 if nodes == 1 else 2), speed=rng.choice([1, 1, 1, 0.3]))
        cluster.at(joins, partial(cluster.join, name, node))
        if nodes > 1 and rng.random() < 0.25:
            cluster.at(joins + rng.uniform(0, 5), partial(cluster.leave, name))
        if rng.random() < 0.04:
            cluster.at(rng.uniform(0, 3), partial(cluster.cursed.add, name))
    for _ in range(rng.choice([1, 1, 2, 3])):
        cluster.at(rng.uniform(0, 1.5), partial(_submit, cluster, rng, _workload(rng)))
    for _ in range(rng.choice([0, 0, 2])):
        cluster.at(rng.uniform(0, 4), partial(_kill_any, cluster, rng))
    cluster.run()
    _check_at_rest(cluster)
    return cluster


def _check_at_rest(cluster):
    assert not cluster.scheduler.jobs and not cluster.running
    assert not any(worker.running for worker in cluster.workers.values()), "a worker is still busy"
    for job, workload in cluster.workloads.items():
        history = workload.history
        cluster.seen[history.state] += 1
        assert (job in cluster.endings) == (history.state in ("succeeded", "failed"))
        for attempt in history.attempts:
            cluster.seen[attempt.outcome] += 1
            cluster.seen["random mapper redone"] += "other output" in attempt.reason
            cluster.seen["output lost with its node"] += "output was on the node" in attempt.reason
            was_merged = attempt.kind == "merge" and attempt.id in cluster.versions  # removed with the job's folder
            assert attempt.outcome == "committed" or attempt.id in cluster.discarded or was_merged
        if history.state == "failed":
            _check_failure(cluster, workload, cluster.endings[job])


def _check_failure(cluster, workload, failure):
    """A job may fail only for want of workers, or when a task has used up its attempts."""
    if failure.task is None:
        assert cluster.cursed or "no nodes" in failure.summary, failure.summary
    else:
        tried = sum(attempt.task == failure.task for attempt in workload.history.attempts)
        assert tried >= workload.settings.max_attempts, failure.summary
