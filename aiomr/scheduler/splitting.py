"""Ask a running attempt to give up the end of its range, and queue what it gives up as a new task."""

from __future__ import annotations

import math

from aiomr.history import Origin
from aiomr.scheduler.events import ProposeSplit, SplitAnswered
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.state import AttemptState


class Splitter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def split(self, running: AttemptState, reason: str, share: float) -> None:
        """Ask for a share of the attempt's unread input, for an idle worker."""
        size = running.attempt.size
        self._propose(running, size - math.floor((size - running.pace.done) * share), "split", reason)

    def slice(self, running: AttemptState, reason: str) -> None:
        """Ask the attempt to stop as soon as it can."""
        running.sliced_at = self._ledger.now
        self._propose(running, math.floor(running.pace.done) + 1, "slice", reason)

    def _propose(self, running: AttemptState, size: int, origin: Origin, reason: str) -> None:
        attempt = running.attempt
        if 0 < size < attempt.size:
            running.proposed, running.rest_origin, running.rest_reason = self._ledger.now, origin, reason
            self._ledger.instruct(ProposeSplit(attempt.worker, attempt.id, attempt.start + size))

    def answered(self, running: AttemptState, answer: SplitAnswered) -> None:
        """Queue the part of its range that an attempt has given up. If it refused, do not ask again for a while."""
        job, task, attempt, now = running.job, running.task, running.attempt, self._ledger.now
        running.proposed = None
        if answer.end is None:
            running.next_proposal, running.sliced_at = now + max(0.25, (now - running.pace.started) / 4), -math.inf
            return
        task.end = attempt.start + attempt.size  # a reduce task that was whole has had no end until now
        rest = job.shrink(task, answer.end, answer.cut)
        rest.origin, rest.reason = running.rest_origin, running.rest_reason
        attempt.size = answer.end - task.start
        # A backup that was launched while the answer was on its way still covers the old range.
        for rival in [other for other in task.active if other is not running]:
            self._ledger.kill(rival, "killed by speculation", "its task was split")
