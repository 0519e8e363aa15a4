"""Run the real scheduler on made-up or recorded tasks, in virtual time."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from aiomr.checks import Number
from aiomr.errors import UsageError, brief
from aiomr.faults import Fault
from aiomr.history import History
from aiomr.lab.cluster import SimulatedCluster, SimulatedJob
from aiomr.lab.model import MOST_SECONDS, Node, Work
from aiomr.lab.replay import Recording
from aiomr.scheduler import events as e
from aiomr.scheduler.fleet import USUAL_STARTUP
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import RunSettings

MOST_WORKERS = 10_000
MOST_TASKS = 1_000_000

_REAL_HEARTBEAT = 0.05
# A large job gets a slower heartbeat by default, so that it has no more reports or heartbeats than these.
_MOST_REPORTS = 500_000
_MOST_BEATS = 20_000


def simulate(
    maps: Iterable[float | Work] | History,
    reduces: Iterable[float | Work] = (),
    *,
    workers: int | None = None,
    nodes: Iterable[Node] | None = None,
    speculation: bool | Speculation | None = None,
    faults: Fault | Sequence[Fault] | None = None,
    max_attempts: int = 4,
    task_timeout: float = 600,
    combines: bool = False,
    startup: float = USUAL_STARTUP,
    heartbeat: float | None = None,
) -> History:
    """Run the real scheduler on made-up tasks in virtual time, and return the job's History, even if it failed.

    The same arguments always give the same history. Given a History, it replays that job or pipeline, and `workers`,
    `speculation` and `faults` are as they were in that run unless you pass them.

    Args:
        maps: For each map task, the seconds that it takes a healthy worker, or an `aiomr.lab.Work`. Or a History.
        reduces: The same for each reduce task. With none, the job is map-only.
        workers: How many workers the one machine has. The default is 2.
        nodes: Several machines, each an `aiomr.lab.Node`, in place of `workers`.
        speculation: Whether slow tasks are backed up and split, or a `Speculation` that says how. The
            default is True.
        faults: Faults to inject, from `aiomr.faults`.
        max_attempts: How many times a task is tried before the job fails.
        task_timeout: How many seconds an attempt may make no progress before it is redone.
        combines: Whether each node merges its map output before the reduce phase.
        startup: The seconds that it takes to start a worker. The first ones are ready when the job begins.
        heartbeat: The seconds between progress reports. The default is 0.05, as in a real pool, or more if the job is
            so large that this would take long to simulate.

    Example:
        history = aiomr.simulate([1.25] * 8, [0.3] * 2, faults=aiomr.faults.SlowWorker(task="map-0"))
        print(history.seconds, history.stats.backups)
    """
    options = {"speculation": speculation, "faults": faults, "max_attempts": max_attempts, "task_timeout": task_timeout}
    if not isinstance(maps, History):
        workload = SimulatedJob(_tasks("maps", maps), _tasks("reduces", reduces), RunSettings.parse(options), combines)
        return _simulate(workload, _nodes(workers, nodes), startup, heartbeat)
    if _tasks("reduces", reduces):
        raise UsageError("a history has its own reduce tasks, so leave out reduces")
    machines = None if workers is None and nodes is None else _nodes(workers, nodes)
    replays = []
    for job in (*maps.earlier, maps):
        was = Recording(job)
        unchanged = {name: getattr(was, name) for name in ("speculation", "faults") if options[name] is None}
        workload = SimulatedJob(was.maps, was.reduces, RunSettings.parse(options | unchanged), combines or was.combines)
        workload.history.name, workload.lead = job.name, was.lead
        replays.append(_simulate(workload, machines or was.nodes, startup, heartbeat))
        if replays[-1].state != "succeeded":
            break
    replays[-1].earlier = replays[:-1]
    return replays[-1]


def _simulate(workload: SimulatedJob, nodes: Sequence[Node], startup: float, heartbeat: float | None) -> History:
    task_timeout = workload.settings.task_timeout
    if task_timeout == math.inf:
        raise UsageError("a simulation needs a task_timeout, or a stalled task would keep it running for ever")
    if heartbeat is None:
        effort = sum(work.seconds for work in (*workload.maps, *workload.reduces))
        slots = sum(node.workers for node in nodes)
        heartbeat = max(_REAL_HEARTBEAT, min(effort / min(_MOST_REPORTS, slots * _MOST_BEATS), task_timeout / 10))
    heartbeat = Number(0.001, MOST_SECONDS).check("heartbeat", heartbeat)
    startup = Number(most=MOST_SECONDS).check("startup", startup)
    return play(SimulatedCluster(heartbeat=heartbeat, startup=startup), nodes, workload)


@dataclass(frozen=True)
class Workload:
    """Made-up tasks, which `aiomr.compare` simulates in place of running a job.

    Args:
        maps: The map tasks, as for `aiomr.simulate`, or a function that draws them from the `random.Random` that it is
            given. Each of the `seeds=` then has its own tasks.
        reduces: The same for the reduce tasks.
        nodes, combines, startup, heartbeat: As for `aiomr.simulate`.

    Example:
        tasks = Workload(lambda rng: [rng.uniform(8, 12) for _ in range(40)], [5] * 4)
        print(await aiomr.compare(tasks, workers=[4, 8], seeds=10))
    """

    maps: Iterable[float | Work] | Callable[[random.Random], Iterable[float | Work]]
    reduces: Iterable[float | Work] | Callable[[random.Random], Iterable[float | Work]] = ()
    _: KW_ONLY
    nodes: Iterable[Node] | None = None
    combines: bool = False
    startup: float = USUAL_STARTUP
    heartbeat: float | None = None

    def __post_init__(self) -> None:
        for name in ("maps", "reduces"):  # every run reads them, so an iterator must not be used up by the first
            if not callable(given := getattr(self, name)):
                object.__setattr__(self, name, _tasks(name, given))
        if self.nodes is not None:
            object.__setattr__(self, "nodes", _nodes(None, self.nodes))

    def simulate(self, seed: int, **settings: Any) -> History:
        """Simulate the tasks that `seed` draws, with further keywords of `aiomr.simulate`."""
        rng = random.Random(seed)
        maps, reduces = (each(rng) if callable(each) else each for each in (self.maps, self.reduces))
        model: dict[str, Any] = {name: getattr(self, name) for name in ("nodes", "combines", "startup", "heartbeat")}
        return simulate(maps, reduces, **model, **settings)


def play(cluster: SimulatedCluster, nodes: Sequence[Node], workload: SimulatedJob) -> History:
    """Start the workers, then run one job on them and return its history."""
    named = {f"node-{number}": node for number, node in enumerate(nodes)}
    for name, node in named.items():
        if not node.joins:
            cluster.join(name, node)
    cluster.run()
    for name, node in named.items():
        if node.joins:
            cluster.at(cluster.now + node.joins, partial(cluster.join, name, node))
        if node.leaves is not None:
            cluster.at(cluster.now + node.leaves, partial(cluster.leave, name))
    job = cluster.submit(workload)
    for event in (e.SplitsAdded(job, [work.size for work in workload.maps]), e.InputClosed(job)):
        cluster.at(cluster.now + workload.lead, partial(cluster.feed, event))
    cluster.run()
    return workload.history


def _tasks(name: str, given: Iterable[float | Work]) -> list[Work]:
    if not isinstance(given, Iterable):
        raise UsageError(f"{name} lists the seconds that each task takes, such as [1.5] * 8, not {brief(given)}")
    tasks: list[Work] = []
    for task in given:
        if len(tasks) == MOST_TASKS:
            raise UsageError(f"a simulation takes at most {MOST_TASKS:,} {name}")
        tasks.append(task if isinstance(task, Work) else Work(task))
    return tasks


def _nodes(workers: int | None, nodes: Iterable[Node] | None) -> list[Node]:
    if nodes is not None and workers is not None:
        raise UsageError("give workers= for one machine or nodes= for several, not both")
    if nodes is None:
        nodes = [Node(2 if workers is None else workers)]
    listed = list(nodes) if isinstance(nodes, Iterable) else [nodes]
    if not listed or not all(isinstance(node, Node) for node in listed):
        raise UsageError(f"nodes is a list such as [aiomr.lab.Node(workers=4)] * 10, not {brief(nodes)}")
    Number(1, MOST_WORKERS, is_whole=True).check("workers", sum(node.workers for node in listed))
    return listed
