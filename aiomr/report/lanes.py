"""Put attempts into the lanes of a timeline.

A worker that is killed never comes back, and its replacement has a new id. With a lane for every id, a job with
many failures would be a staircase. So a replacement carries on in the lane of the worker that it replaced.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field

from aiomr.history import Attempt, History


@dataclass
class Lane:
    node: str
    workers: list[int] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)  # in order, and never overlapping


def lanes_of(history: History) -> list[Lane]:
    """Return the lanes of a job's timeline, with those of one node together."""
    by_worker: dict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for attempt in sorted(history.attempts, key=lambda attempt: (attempt.started, attempt.id)):
        by_worker[attempt.node, attempt.worker].append(attempt)
    lanes: list[Lane] = []
    # Each node has two heaps of (free since, lane number). A lane is vacated if its last attempt did not commit, since
    # its worker was then probably killed. Otherwise it is idle.
    vacated: dict[str, list[tuple[float, int]]] = defaultdict(list)
    idle: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for (node, worker), attempts in by_worker.items():
        # An idle worker is probably still there, so its lane is reused only once every worker and a reserve have one.
        heaps = [vacated[node], idle[node]] if len(lanes) > history.workers else [vacated[node]]
        if free := next((heap for heap in heaps if heap and heap[0][0] <= attempts[0].started), None):
            _, number = heapq.heappop(free)
        else:
            number = len(lanes)
            lanes.append(Lane(node))
        lanes[number].workers.append(worker)
        lanes[number].attempts += attempts
        last = attempts[-1]
        since = math.inf if last.ended is None else last.ended
        heapq.heappush((idle if last.outcome == "committed" else vacated)[node], (since, number))
    # By length first, so that node-2 comes before node-10.
    return sorted(lanes, key=lambda lane: (len(lane.node), lane.node, lane.workers[0]))
