"""Work out, from the history of a job, the tasks, machines and mishaps with which `simulate` can replay it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from aiomr.errors import UsageError
from aiomr.faults import Crash, Fault, LostRun, SlowAttempt, Stall
from aiomr.history import Attempt, History
from aiomr.lab.model import LAUNCH_SECONDS, Node, UnevenWork, Work
from aiomr.scheduler.recording import restored
from aiomr.scheduler.speculation import Speculation

_TOO_BRIEF = 0.3  # a task of under this many seconds has too few progress reports to show where its cost lies
_THINNED = 1 / 16  # a trace may leave out reports over this share of an attempt's age, so only a longer gap is a pause
_SURELY_SPLIT = 1.0  # a task that runs for this many seconds beside an idle worker is split, if it can be


class Recording:
    """One job's history, read as the input of a simulation.

    A task costs what its committed attempts took. Attempts that went wrong become faults.
    """

    def __init__(self, history: History) -> None:
        if history.state != "succeeded":
            raise UsageError(
                f"the job {history.name!r} has the state {history.state!r}, so the cost of some tasks is unknown; "
                "replay one that succeeded"
            )
        if any(attempt.origin == "reused" for attempt in history.attempts):
            raise UsageError(
                f"the job {history.name!r} was resumed, so the cost of some tasks is unknown; replay a clean run"
            )
        self._history = history
        committed = history.committed
        maps = _rejoined([each for each in committed if each.kind == "map"])
        by_partition: dict[int, list[Attempt]] = defaultdict(list)
        for attempt in committed:
            if attempt.kind == "reduce":
                by_partition[attempt.partition or 0].append(attempt)
        reduces = [sorted(by_partition[each], key=lambda piece: piece.start) for each in sorted(by_partition)]
        self.maps, self.reduces = self._works(maps), self._works(reduces)
        self.combines = any(each.kind == "merge" for each in committed)
        self.lead = min((each.started for each in history.attempts), default=0.0)  # planning, and starting workers
        self._tasks = {  # by its name in the history, each task's name in the replay and its cost
            pieces[0].task: (f"{kind}-{number}", work)
            for kind, tasks, works in (("map", maps, self.maps), ("reduce", reduces, self.reduces))
            for number, (pieces, work) in enumerate(zip(tasks, works))
        }

    @property
    def nodes(self) -> list[Node]:
        """As many machines as did any work, with the pool's workers shared evenly among them."""
        count = len({each.node for each in self._history.attempts}) or 1
        each, extra = divmod(max(self._history.workers, count), count)
        return [Node(each + (number < extra)) for number in range(count)]

    @property
    def speculation(self) -> Speculation | bool:
        """The job's own setting. A history of version 1 has none, so it is taken to be on if it did anything."""
        if self._history.speculation:
            return restored(self._history.speculation)
        return any(each.origin in ("backup", "split") for each in self._history.attempts)

    @property
    def faults(self) -> list[Fault]:
        """The faults that would make the attempts that did not commit go wrong again."""
        return [
            fault
            for attempt in self._history.attempts
            if attempt.task in self._tasks and attempt.origin != "backup"
            for fault in _mishaps(attempt, *self._tasks[attempt.task])
        ]

    def _works(self, tasks: list[list[Attempt]]) -> list[Work]:
        ends = sorted((piece.started + piece.seconds for pieces in tasks for piece in pieces), reverse=True)
        workers = max(self._history.workers, 1)
        idle_from = ends[workers - 1] if len(ends) >= workers else 0.0
        setting = self._history.speculation
        # The other built-in policies never ask for a split, so their runs do not show whether a task would refuse one.
        could_split = setting.get("split", False) and (setting.get("policy") or {}).get("name", "Default") == "Default"
        works = []
        for pieces in tasks:
            first = pieces[0]
            beside_idle = first.started + first.seconds - max(idle_from, first.started)
            refused = could_split and len(pieces) == 1 and first.origin != "backup" and beside_idle > _SURELY_SPLIT
            works.append(_work(pieces, divisible=not refused, in_steps=not self._history.simulated))
        return works


def _work(pieces: list[Attempt], *, divisible: bool, in_steps: bool) -> Work:
    """Join the pieces of a task. Their progress reports show where in its input the cost lies.

    A real task advances `in_steps`, a record or a key at a time, and the scheduler is slower to judge one that does.
    """
    seconds = max(sum(piece.seconds - LAUNCH_SECONDS for piece in pieces), 1e-6)
    size = int(sum(piece.size for piece in pieces))
    if seconds < _TOO_BRIEF or not size:
        return Work(seconds, size=max(size, 1), divisible=divisible)
    positions, times = [0.0], [0.0]
    for piece in pieces:
        start, spent = positions[-1], times[-1]
        for time, done in [*piece.trace, (piece.started + piece.seconds, piece.size)]:
            elapsed = min(time - piece.started, piece.seconds)
            if in_steps:
                positions.append(positions[-1])
                times.append(max(spent + elapsed * (1 - _THINNED), times[-1]))
            positions.append(max(start + min(done, piece.size), positions[-1]))
            times.append(max(spent + elapsed, times[-1]))
    evened = [size * time / times[-1] for time in times]
    return UnevenWork(seconds, size=size, divisible=divisible, positions=positions, evened=evened)


def _number(attempt: Attempt) -> int:
    return int(attempt.task.rpartition("-")[2])


def _rejoined(attempts: list[Attempt]) -> list[list[Attempt]]:
    """Group map attempts by the split that they were cut from, in input order. A piece begins where another ends."""
    tasks: list[list[Attempt]] = []
    ending_at: dict[tuple[int, int], list[list[Attempt]]] = defaultdict(list)
    for attempt in sorted(attempts, key=lambda each: (each.start, _number(each))):
        if attempt.start and (before := ending_at[attempt.source, attempt.start]):
            pieces = before.pop(0)
        else:
            tasks.append(pieces := [])
        pieces.append(attempt)
        ending_at[attempt.source, attempt.start + attempt.size].append(pieces)
    return tasks


def _mishaps(attempt: Attempt, task: str, work: Work) -> Iterator[Fault]:
    number, seconds = attempt.number, max(attempt.seconds, 1e-6)
    if attempt.outcome == "lost" and attempt.kind == "map":
        yield LostRun(task=task, attempt=number)
    elif attempt.outcome == "failed":
        yield Crash(task=task, attempt=number, at=min(seconds / work.seconds, 1))
        if seconds > work.seconds:
            yield SlowAttempt(task=task, attempt=number, speed=work.seconds / seconds)
    elif attempt.outcome == "killed by speculation":
        done = max((consumed for _, consumed in attempt.trace), default=0)
        advanced = next((time for time, consumed in attempt.trace if consumed == done), attempt.started)
        share = min(done / work.size, 1)
        if not done or attempt.started + seconds - advanced > min(seconds, work.seconds) / 2:
            yield Stall(task=task, attempt=number, at=share)
        elif (speed := share * work.seconds / seconds) < 1:
            yield SlowAttempt(task=task, attempt=number, speed=speed)
