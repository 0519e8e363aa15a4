"""The nodes and their workers, as the scheduler sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from aiomr.scheduler.events import Instruction, KillWorker, StartWorker


@dataclass(eq=False, slots=True)
class NodeState:
    """It runs `slots` attempts at a time, and one more on its reserve."""

    name: str
    slots: int
    has_reserve: bool
    starting: dict[int, float] = field(default_factory=dict)  # worker -> since when
    idle: list[int] = field(default_factory=list)
    busy: int = 0  # slots
    reserve_busy: bool = False
    failed_starts: int = 0  # in a row

    @property
    def workers(self) -> int:
        return len(self.starting) + len(self.idle) + self.busy + self.reserve_busy

    @property
    def vacancies(self) -> int:
        return min(len(self.idle), self.slots - self.busy)

    @property
    def is_broken(self) -> bool:
        return self.failed_starts >= self.slots + 4


class Fleet:
    def __init__(self, instruct: Callable[[Instruction], None]) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.open: dict[str, NodeState] = {}  # the nodes that have a vacancy
        self.homes: dict[int, NodeState] = {}  # of each live worker
        self.slots = 0
        self.startup = 0.3  # seconds that the latest worker took to start
        self.start_failure = ""  # what became of the last worker that never got ready
        self.complaint: str | None = None  # why there are no workers
        self._instruct = instruct
        self._ids = count()

    def add(self, name: str, slots: int, has_reserve: bool, now: float) -> None:
        self.nodes[name] = NodeState(name, slots, has_reserve)
        self.slots += slots
        self._replenish(self.nodes[name], now)

    def remove(self, name: str) -> list[int]:
        """Take a node out of use. Gives its workers, which the caller has to `forget`."""
        node = self.nodes.pop(name)
        self.slots -= node.slots
        self._review(node)
        return [worker for worker, home in self.homes.items() if home is node]

    def try_again(self, now: float) -> None:
        """Whatever stopped workers from starting may have been mended."""
        for node in self.nodes.values():
            if node.is_broken:
                node.failed_starts = 0
                self._replenish(node, now)

    def with_spare_reserve(self) -> Iterator[NodeState]:
        """The nodes whose slots are all busy, and whose reserve is not."""
        return (
            node
            for node in self.nodes.values()
            if node.has_reserve and node.busy == node.slots and not node.reserve_busy and not node.is_broken
        )

    def call_reserve(self, node: NodeState, now: float) -> bool:
        """Whether the node's reserve worker can take an attempt now. If it is not there yet, this starts it."""
        self._replenish(node, now, reserve=True)
        return bool(node.idle)

    def _replenish(self, node: NodeState, now: float, *, reserve: bool = False) -> None:
        """Start workers until there is one for each slot and, if asked or in use, the reserve."""
        while node.workers < node.slots + (reserve or node.reserve_busy) and not node.is_broken:
            worker = next(self._ids)
            node.starting[worker] = now
            self.homes[worker] = node
            self._instruct(StartWorker(worker, node.name))

    def ready(self, worker: int, now: float) -> None:
        if (node := self.homes.get(worker)) is not None:
            self.startup = now - node.starting.pop(worker)
            node.failed_starts, self.complaint = 0, None
            node.idle.insert(0, worker)
            self._review(node)

    def claim(self, node: NodeState, *, reserve: bool) -> int:
        """The worker that was busy most recently: it is warm, and it has just shown that it is healthy."""
        if reserve:
            node.reserve_busy = True
        else:
            node.busy += 1
        worker = node.idle.pop()
        self._review(node)
        return worker

    def release(self, worker: int, *, reserve: bool) -> None:
        node = self.homes[worker]
        if reserve:
            node.reserve_busy = False
        else:
            node.busy -= 1
        node.idle.append(worker)
        self._review(node)

    def kill(self, worker: int, now: float) -> None:
        self._instruct(KillWorker(worker))
        self.forget(worker, now)

    def forget(self, worker: int, now: float, reason: str = "") -> None:
        """Replace a worker that is not running an attempt."""
        node = self.homes.pop(worker)
        if node.starting.pop(worker, None) is None:
            node.idle.remove(worker)
        else:
            node.failed_starts, self.start_failure = node.failed_starts + 1, reason
        self._review(node)
        if node.name in self.nodes:
            self._replenish(node, now)

    def _review(self, node: NodeState) -> None:
        if node.vacancies > 0 and self.nodes.get(node.name) is node:
            self.open[node.name] = node
        else:
            self.open.pop(node.name, None)
