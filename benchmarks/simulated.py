"""Straggler policies, the MapReduce paper's sort, and the scheduler's own cost, all in the simulator.

Every figure is in virtual time, and the same on any machine, except those of `cost`, which are real CPU time.
"""

import random
import statistics
import time
from collections import Counter

from aiomr import Speculation, faults, policies, simulate
from aiomr.lab import Node, Work
from aiomr.lab.cluster import SimulatedCluster, SimulatedJob
from aiomr.lab.simulation import play
from aiomr.settings import RunSettings
from benchmarks import harness

# All share the default caps and waits. Hadoop's own waits, of 15 s and 1 s, would only slow it on tasks this short.
POLICIES = {
    "none": False,
    "Spark": Speculation(policy=policies.Spark()),
    "Hadoop": Speculation(policy=policies.Hadoop()),
    "LATE": Speculation(policy=policies.Late()),
    "aiomr, no splits": Speculation(split=False),
    "aiomr": True,
}


def about(rng, seconds, count):
    return [seconds * rng.uniform(0.8, 1.2) for _ in range(count)]


def scenarios(seed, machines):
    """Four workers to a machine, four waves of 10 s map tasks, and one wave of 10 s reduce tasks."""
    rng, workers = random.Random(seed), 4 * machines
    maps = about(rng, 10, 4 * workers)
    job = {"maps": maps, "reduces": about(rng, 10, workers * 9 // 10), "nodes": [Node(4)] * machines}
    slow_machines = [Node(4, speed=0.2)] * (machines // 10) + [Node(4)] * (machines - machines // 10)
    costly = set(rng.sample(range(len(maps)), len(maps) // 50))
    return {
        "healthy": job,
        "slow workers": job | {"faults": faults.SlowWorker(probability=0.05, speed=0.1, seed=seed)},
        "slow machines": job | {"nodes": rng.sample(slow_machines, machines)},
        "stalls": job | {"faults": faults.Stall(probability=0.02, at=0.5, seconds=120, seed=seed)},
        "skew": job | {"maps": [each * 20 if number in costly else each for number, each in enumerate(maps)]},
        "heavy tail": job | {"maps": [min(10 / 3 * rng.paretovariate(1.5), 500) for _ in maps]},
    }


def finished(history):
    assert history.state == "succeeded", history.error
    return history


def waste(history):
    """Worker time in attempts that did not count, as a share of that in those that did."""
    return history.stats.wasted_seconds / sum(attempt.seconds for attempt in history.committed)


def compare_policies(scale):
    machines, seeds = max(round(10 * scale), 2), range(max(round(5 * scale), 1))
    print(f"Simulated seconds (and wasted worker time) on {4 * machines} workers; means over {len(seeds)} seeds\n")
    drawn, rows = [scenarios(seed, machines) for seed in seeds], []
    for name in drawn[0]:
        row = [name]
        for speculation in POLICIES.values():
            runs = [finished(simulate(**each[name], speculation=speculation, heartbeat=0.25)) for each in drawn]
            row.append(
                f"{statistics.fmean(run.seconds for run in runs):.0f} ({statistics.fmean(map(waste, runs)):.0%})"
            )
        rows.append(row)
    harness.table(["scenario", *POLICIES], rows)


def paper_sort(scale):
    """Dean and Ghemawat (2004), section 5: 15,000 maps and 4,000 reduces on 1,746 workers.

    The paper gives no task times or machine speeds. Those below are chosen to fit its first two runs, so those rows
    test nothing; the third is a prediction. The network is not modelled: the shuffle is part of a reduce task.
    """
    rng, startup = random.Random(0), 60
    workers, slow, killed = (max(round(count * scale), 1) for count in (1746, 5, 200))
    maps = [Work(seconds, divisible=False) for seconds in about(rng, 15, round(15_000 * scale))]
    reduces = [Work(seconds, divisible=False) for seconds in about(rng, 220, round(4000 * scale))]
    speeds = rng.sample([0.25] * slow + [1] * (workers - slow), workers)
    machines = [Node(speed=speed) for speed in speeds]
    # Only the processes die. They come back on the same machines, without their map output.
    restarted = [Node(speed=speed, leaves=180 - startup) for speed in speeds[:killed]] + machines[killed:]
    restarted += [Node(speed=speed, joins=185 - startup) for speed in speeds[:killed]]
    runs = {
        "normal": (891, machines, True),
        "no backups": (1283, machines, False),
        "200 killed": (933, restarted, True),
    }
    rows, normal = [], None
    for name, (reported, nodes, speculation) in runs.items():
        history = finished(simulate(maps, reduces, nodes=nodes, speculation=speculation, heartbeat=2))
        seconds, stats = startup + history.seconds, history.stats
        normal = normal or seconds
        paper, ours = f"{reported} ({reported / 891 - 1:+.0%})", f"{seconds:.0f} ({seconds / normal - 1:+.0%})"
        rows.append([name, paper, ours, stats.backups, stats.retries])
    harness.table(["the paper's sort", "paper, s", "simulated, s", "backups", "tasks redone"], rows)


class Metered(SimulatedCluster):
    """Counts the events that the scheduler takes, and times it alone."""

    def __init__(self, heartbeat):
        super().__init__(heartbeat=heartbeat, startup=0.25)
        self.events, self.seconds = Counter(), Counter()

    def feed(self, event):
        began = time.perf_counter()
        instructions = self.scheduler.step(event, self.now)
        self.seconds[type(event).__name__] += time.perf_counter() - began
        self.events[type(event).__name__] += 1
        for instruction in instructions:
            self.carry_out(instruction)

    def microseconds(self, kind):
        return 1e6 * self.seconds[kind] / self.events[kind]


def metered(tasks, seconds, nodes):
    cluster, maps = Metered(0.05), [Work(each) for each in about(random.Random(0), seconds, tasks)]
    return cluster, finished(play(cluster, nodes, SimulatedJob(maps, [], RunSettings())))


def cost(scale):
    print("The scheduler's real time, in microseconds; 100 workers, tasks of 0.2 s\n")
    rows = []
    for tasks in (max(round(count * scale), 100) for count in (1000, 10_000, 100_000)):
        cluster, _ = metered(tasks, 0.2, [Node(4)] * 25)
        kinds = [cluster.microseconds(kind) for kind in ("Progressed", "Succeeded", "Tick")]
        spent = 1e6 * cluster.seconds.total()
        rows.append([f"{tasks:,}", *kinds, spent / cluster.events.total(), spent / tasks])
    harness.table(["tasks", "progress", "success", "tick", "per event", "per task"], rows)

    print("What one coordinator takes in, with tasks of 5 s. The share leaves out decoding and transport\n")
    rows = []
    for machines in (max(round(count * scale), 1) for count in (5, 25, 250)):
        cluster, history = metered(12 * machines, 5, [Node(4)] * machines)
        busy = sum(attempt.seconds for attempt in history.attempts) / (4 * machines)
        rate, share = cluster.events.total() / busy, cluster.seconds.total() / busy
        rows.append([4 * machines, f"{rate:,.0f}", f"{cluster.microseconds('Tick') / 1000:.2f}", f"{share:.1%}"])
    harness.table(["busy workers", "events a second (simulated)", "ms a tick", "scheduler's share of a core"], rows)


CASES = {"policies": compare_policies, "sort": paper_sort, "cost": cost}

if __name__ == "__main__":
    arguments = harness.arguments(__doc__)
    for case in arguments.only or CASES:
        CASES[case](arguments.scale)
