"""Run the real scheduler on made-up tasks, in virtual time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

from aiomr.errors import UsageError, brief
from aiomr.faults import Fault
from aiomr.history import History
from aiomr.lab.cluster import Cluster, Workload
from aiomr.lab.model import Node, Work, check
from aiomr.scheduler import events as e
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import RunSettings

MOST_WORKERS = 10_000
MOST_TASKS = 1_000_000

_REAL_HEARTBEAT = 0.05
_MOST_REPORTS = 500_000
_MOST_BEATS = 20_000


def simulate(
    maps: Iterable[float | Work],
    reduces: Iterable[float | Work] = (),
    *,
    workers: int | None = None,
    nodes: Iterable[Node] | None = None,
    speculation: bool | Speculation = True,
    faults: Fault | Sequence[Fault] | None = None,
    max_attempts: int = 4,
    task_timeout: float = 600,
    combines: bool = False,
    startup: float = 0.25,
    heartbeat: float | None = None,
) -> History:
    """The history of a job whose tasks take a healthy worker these many seconds each. A failed job gives one too.

    It runs on one machine with `workers` (default: 2), or on `nodes`. A worker takes `startup` seconds to replace.
    Workers report, and the scheduler reviews them, every `heartbeat` seconds: by default 0.05, as in a real pool,
    or less often where the job is so large that this would take long to simulate.
    """
    options = {"speculation": speculation, "faults": faults, "max_attempts": max_attempts, "task_timeout": task_timeout}
    workload = Workload(_tasks("maps", maps), _tasks("reduces", reduces), RunSettings.parse(options), combines)
    if workload.settings.task_timeout == math.inf:
        raise UsageError("a simulation needs a task_timeout, or a stalled task would keep it running for ever")
    machines = _machines(workers, nodes)
    if heartbeat is None:
        effort = sum(work.seconds for work in (*workload.maps, *workload.reduces))
        slots = sum(node.workers for node in machines)
        heartbeat = max(_REAL_HEARTBEAT, min(effort / min(_MOST_REPORTS, slots * _MOST_BEATS), task_timeout / 10))
    check("heartbeat", heartbeat, 0.001)
    check("startup", startup, 0)
    return play(Cluster(heartbeat=heartbeat, startup=startup), machines, workload)


def play(cluster: Cluster, machines: Sequence[Node], workload: Workload) -> History:
    """Warm the pool, then run one job on it."""
    named = {f"node-{number}": node for number, node in enumerate(machines)}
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
    cluster.feed(e.SplitsAdded(job, [work.size for work in workload.maps]))
    cluster.feed(e.InputClosed(job))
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


def _machines(workers: int | None, nodes: Iterable[Node] | None) -> list[Node]:
    if nodes is not None and workers is not None:
        raise UsageError("give workers= for one machine or nodes= for several, not both")
    machines = list(nodes) if isinstance(nodes, Iterable) else [nodes]
    if nodes is None:
        machines = [Node(2 if workers is None else workers)]
    if not machines or not all(isinstance(node, Node) for node in machines):
        raise UsageError(f"nodes is a list such as [aiomr.lab.Node(workers=4)] * 10, not {brief(nodes)}")
    checked = [node for node in machines if node]
    check("the number of workers", sum(node.workers for node in checked), 1, MOST_WORKERS, whole=True)
    return checked
