"""The nodes and their workers, as the scheduler sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from aiomr.scheduler.events import Command, KillWorker, StartWorker


@dataclass(eq=False, slots=True)
class Node:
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
    def __init__(self, order: Callable[[Command], None]) -> None:
        self.nodes: dict[str, Node] = {}
        self.open: dict[str, Node] = {}  # the nodes that have a vacancy
        self.homes: dict[int, Node] = {}  # of each live worker
        self.startup = 0.3  # seconds that the latest worker took to start
        self.complaint: str | None = None  # why there are no workers
        self._order = order
        self._ids = count()

    @property
    def slots(self) -> int:
        return sum(node.slots for node in self.nodes.values())

    def replenish(self, node: Node, now: float, *, reserve: bool = False) -> None:
        """Start workers until there is one for each slot and, if asked or in use, the reserve."""
        while node.workers < node.slots + (reserve or node.reserve_busy) and not node.is_broken:
            worker = next(self._ids)
            node.starting[worker] = now
            self.homes[worker] = node
            self._order(StartWorker(worker, node.name))

    def ready(self, worker: int, now: float) -> None:
        if (node := self.homes.get(worker)) is not None:
            self.startup = now - node.starting.pop(worker)
            node.failed_starts, self.complaint = 0, None
            node.idle.insert(0, worker)
            self._review(node)

    def claim(self, node: Node, *, reserve: bool) -> int:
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
        self._order(KillWorker(worker))
        self.forget(worker, now)

    def forget(self, worker: int, now: float) -> None:
        """Replace a worker that is not running an attempt."""
        node = self.homes.pop(worker)
        if node.starting.pop(worker, None) is None:
            node.idle.remove(worker)
        else:
            node.failed_starts += 1
        self._review(node)
        if node.name in self.nodes:
            self.replenish(node, now)

    def _review(self, node: Node) -> None:
        if node.vacancies > 0 and self.nodes.get(node.name) is node:
            self.open[node.name] = node
        else:
            self.open.pop(node.name, None)
