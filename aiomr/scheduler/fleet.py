"""The nodes and their workers, as the scheduler sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from aiomr.scheduler.events import Instruction, KillWorker, StartWorker

USUAL_STARTUP = 0.01  # seconds to fork a worker from a template process that is already running


@dataclass(eq=False, slots=True)
class NodeState:
    """A machine. It runs `slots` attempts at a time, and can run one more on its reserve worker."""

    name: str
    slots: int
    has_reserve: bool
    starting: dict[int, float] = field(default_factory=dict)  # worker -> since when
    idle: list[int] = field(default_factory=list)
    busy: int = 0  # how many slots are in use
    reserve_busy: bool = False
    failed_starts: int = 0  # in a row
    warm_since: float = math.inf  # when its first worker was ready

    @property
    def workers(self) -> int:
        return len(self.starting) + len(self.idle) + self.busy + self.reserve_busy

    @property
    def vacancies(self) -> int:
        return min(len(self.idle), self.slots - self.busy)

    @property
    def is_broken(self) -> bool:
        """Whether so many workers in a row have failed to start that no more are tried."""
        return self.failed_starts >= self.slots + 4


class Fleet:
    """Tracks which workers are starting, idle or busy, and starts a new one for each that is lost."""

    def __init__(self, instruct: Callable[[Instruction], None]) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.vacant: dict[str, NodeState] = {}  # the nodes that have a vacancy
        self.node_of: dict[int, NodeState] = {}  # for each live worker
        self.slots = 0
        self.startup = USUAL_STARTUP  # seconds that the latest replacement or reserve worker took to start
        self.start_failure = ""  # what became of the last worker that never got ready
        self.complaint: str | None = None  # why there are no workers, once every node has failed to start any
        self._instruct = instruct
        self._ids = count()

    def add(self, name: str, slots: int, has_reserve: bool, now: float) -> None:
        self.nodes[name] = NodeState(name, slots, has_reserve)
        self.slots += slots
        self._replenish(self.nodes[name], now)

    def remove(self, name: str) -> list[int]:
        """Take a node out of use, and return its workers. The caller must `forget` each of them."""
        node = self.nodes.pop(name)
        self.slots -= node.slots
        self._update_vacant(node)
        return [worker for worker, home in self.node_of.items() if home is node]

    def try_again(self, now: float) -> None:
        """Start workers on the broken nodes again, since whatever stopped them may have been mended."""
        for node in self.nodes.values():
            if node.is_broken:
                node.failed_starts = 0
                self._replenish(node, now)

    def with_spare_reserve(self) -> Iterator[NodeState]:
        """Yield the nodes whose slots are all busy, and whose reserve is not."""
        return (
            node
            for node in self.nodes.values()
            if node.has_reserve and node.busy == node.slots and not node.reserve_busy and not node.is_broken
        )

    def call_reserve(self, node: NodeState, now: float) -> bool:
        """Start the node's reserve worker if it is not there, and return whether it can take an attempt now."""
        self._replenish(node, now, reserve=True)
        return bool(node.idle)

    def _replenish(self, node: NodeState, now: float, *, reserve: bool = False) -> None:
        """Start workers until there is one for each slot and, if asked or in use, the reserve."""
        while node.workers < node.slots + (reserve or node.reserve_busy) and not node.is_broken:
            worker = next(self._ids)
            node.starting[worker] = now
            self.node_of[worker] = node
            self._instruct(StartWorker(worker, node.name))

    def ready(self, worker: int, now: float) -> None:
        if (node := self.node_of.get(worker)) is not None:
            # A node's first workers wait for Python and its libraries to load, which later ones need not do.
            if (began := node.starting.pop(worker)) >= node.warm_since:
                self.startup = now - began
            node.warm_since = min(node.warm_since, now)
            node.failed_starts, self.complaint = 0, None
            node.idle.insert(0, worker)
            self._update_vacant(node)

    def claim(self, node: NodeState, *, reserve: bool) -> int:
        """Take an idle worker. The one that was busy last is chosen, as it is warm and known to be healthy."""
        if reserve:
            node.reserve_busy = True
        else:
            node.busy += 1
        worker = node.idle.pop()
        self._update_vacant(node)
        return worker

    def release(self, worker: int, *, reserve: bool) -> None:
        node = self.node_of[worker]
        if reserve:
            node.reserve_busy = False
        else:
            node.busy -= 1
        node.idle.append(worker)
        self._update_vacant(node)

    def kill(self, worker: int, now: float) -> None:
        self._instruct(KillWorker(worker))
        self.forget(worker, now)

    def forget(self, worker: int, now: float, reason: str = "") -> None:
        """Drop a worker that is not running an attempt, and start another in its place."""
        node = self.node_of.pop(worker)
        if node.starting.pop(worker, None) is None:
            node.idle.remove(worker)
        else:
            node.failed_starts, self.start_failure = node.failed_starts + 1, reason
        self._update_vacant(node)
        if node.name in self.nodes:
            self._replenish(node, now)

    def _update_vacant(self, node: NodeState) -> None:
        if node.vacancies > 0 and self.nodes.get(node.name) is node:
            self.vacant[node.name] = node
        else:
            self.vacant.pop(node.name, None)
