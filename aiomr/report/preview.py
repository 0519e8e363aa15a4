"""How a Result shows itself in a notebook: its first pairs, beside its statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiomr.errors import brief
from aiomr.history import History
from aiomr.report import data
from aiomr.report.figures import duration, panel, plural
from aiomr.report.markup import Html, fragment, table, tag


def preview(history: History, head: Sequence[tuple[Any, Any]], total: int, whereabouts: str) -> Html:
    """Draw `head`, the first of `total` pairs. `whereabouts` follows the count, as in " in out/" or " (closed)"."""
    stats = history.stats
    facts = [plural(total, "pair") + whereabouts, duration(history.total_seconds)]
    counts = {"map task": stats.map_tasks, "reduce task": stats.reduce_tasks, "backup": stats.backups}
    counts |= {"split": stats.splits, "retried attempt": stats.retries, "skipped record": len(history.skipped)}
    facts += [plural(count, noun) for noun, count in counts.items() if count]
    pairs = table(("Key", "Value"), ((brief(key), brief(value)) for key, value in head), ("code", "code"))
    first = panel("Pairs" if len(head) == total else f"First {len(head)} pairs", "", pairs) if head else None
    heading = tag("header", tag("h2", history.name), tag("p", " · ".join(facts), class_="note"))
    return fragment(heading, tag("div", first, tag("div", data.flows(stats), data.counters(history)), class_="columns"))
