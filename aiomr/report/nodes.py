"""The page's panel about the nodes of a cluster, which names the slow ones."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict

from aiomr.history import History
from aiomr.report.figures import consumed, long_table, meter, panel, seconds_of
from aiomr.report.markup import Content, Html

_SLOW = 0.5  # of the median speed
_MOST_NAMED = 5


def speeds(history: History) -> dict[str, float]:
    """Return each node's speed, as a multiple of the median rate of the stages that it worked on.

    Attempts that did not commit count too, since a slow node's attempts are the ones that lose to their backups.
    """
    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    for attempt in history.committed:
        if attempt.size and attempt.seconds > 0:
            rates[attempt.kind, attempt.source].append(attempt.size / attempt.seconds)
    medians = {stage: statistics.median(each) for stage, each in rates.items()}
    due: dict[str, float] = defaultdict(float)
    taken: dict[str, float] = defaultdict(float)
    for attempt in history.attempts:
        # An attempt that failed, or whose input was lost, says nothing about speed.
        is_broken = attempt.outcome in ("failed", "lost") and attempt.lost_at is None
        if not is_broken and (median := medians.get((attempt.kind, attempt.source))):
            due[attempt.node] += consumed(attempt) / median
            taken[attempt.node] += seconds_of(attempt, history)
    return {node: due[node] / seconds for node, seconds in taken.items() if seconds > 0}


def nodes(history: History) -> Html | None:
    """List the nodes from the slowest to the quickest, with what became of their attempts."""
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for attempt in history.attempts:
        outcomes[attempt.node][attempt.outcome] += 1
    if len(outcomes) < 2:
        return None
    speed = speeds(history)
    ranked = sorted(outcomes, key=lambda node: speed.get(node, math.inf))
    slow = [node for node in ranked if speed.get(node, math.inf) < _SLOW]
    quickest = max(speed.values(), default=0)
    rows: list[list[Content]] = [
        [
            *(node, f"{outcomes[node].total():,}"),
            *(f"{outcomes[node][outcome]:,}" for outcome in ("killed by speculation", "failed", "lost")),
            f"{speed[node]:.2f}×" if node in speed else "unknown",
            meter(speed[node], quickest, "failed" if speed[node] < _SLOW else "map") if node in speed else None,
        ]
        for node in ranked
    ]
    note = "Slowest first, against the median rate."
    if slow:
        others = f" and {len(slow) - _MOST_NAMED:,} more" * (len(slow) > _MOST_NAMED)
        note += f" Under half of it: {', '.join(slow[:_MOST_NAMED])}{others}."
    headings = ("Node", "Attempts", "Killed", "Failed", "Lost", "Speed", "")
    return panel("Nodes", note, long_table(headings, rows, ("code", *["number"] * 5, "wide"), shown=5))
