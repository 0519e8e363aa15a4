"""Seeded schedules in which some records kill their workers, among chance deaths, backups and splits."""

import random
from collections import Counter
from dataclasses import replace

from aiomr import faults
from aiomr.history import Skipped
from aiomr.lab.cluster import SimulatedCluster, SimulatedJob
from aiomr.lab.model import Node, Work
from aiomr.scheduler import events as e
from aiomr.settings import RunSettings

SIZE = 1000


class Poisoned(SimulatedCluster):
    """Each position is one record. Those in `killers`, as (split, position), kill the worker that reaches them."""

    def __init__(self, killers, rng):
        super().__init__(heartbeat=0.05, startup=0.05)
        self.killers, self.rng, self.launches = killers, rng, {}
        self.chance = rng.sample(range(SIZE), 3)  # no record is hit by chance twice

    def feed(self, event):
        super().feed(replace(event, most_skipped=len(self.killers)) if isinstance(event, e.JobSubmitted) else event)

    def carry_out(self, instruction):
        super().carry_out(instruction)
        if isinstance(instruction, e.Launch):
            self.launches[instruction.attempt.id] = instruction
            worker, start = self.workers[instruction.attempt.worker], instruction.attempt.start
            known = instruction.watch.killers if instruction.watch else {}
            fatal = [at for split, at in self.killers if split == instruction.index]
            fatal += [self.chance.pop()] if self.chance and self.rng.random() < 0.3 else []
            for record in [at - start for at in fatal if at >= start and at - start not in known]:
                if record < worker.running.curve.size:
                    self._during(worker, worker.running.curve.reaches(record), self.death_at(record))

    def death_at(self, record):
        def die(worker, running):
            if record < running.curve.size:
                self._stop(worker.id)
                self.reply(worker, e.WorkerLost(worker.id, "died", record if running.launch.watch else None))

        return die

    def reply(self, sender, event):
        if isinstance(event, e.Succeeded) and (launch := self.launches[event.attempt]).watch:
            places = [(launch.index, launch.attempt.start + at) for at in launch.watch.killers if at < event.size]
            event = replace(event, skipped=[Skipped(None, place, "", "died") for place in places])
        super().reply(sender, event)


def test_exactly_the_killers_are_skipped_and_each_once():
    origins = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        killers = {(rng.randrange(3), rng.randrange(SIZE)) for _ in range(rng.randint(1, 6))}
        cluster = Poisoned(killers, rng)
        cluster.join("node", Node(rng.randint(1, 5)))
        settings = RunSettings(max_attempts=10, faults=[faults.SlowAttempt(probability=0.2, seed=seed)])
        job = SimulatedJob([Work(rng.uniform(0.2, 2), size=SIZE) for _ in range(3)], [], settings)
        number = cluster.submit(job)
        cluster.feed(e.SplitsAdded(number, [SIZE] * 3))
        cluster.feed(e.InputClosed(number))
        cluster.run()

        committed = [attempt for attempt in job.history.attempts if attempt.outcome == "committed"]
        assert job.history.state == "succeeded", (seed, job.history.error)
        assert sorted(each.place for attempt in committed for each in attempt.skipped) == sorted(killers), seed
        origins.update(attempt.origin for attempt in job.history.attempts)
    assert origins["backup"] and origins["split"]
