"""How a Result shows itself in a notebook: its first pairs or records, beside its statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiomr.errors import brief
from aiomr.history import History
from aiomr.report import data
from aiomr.report.figures import duration, panel, plural
from aiomr.report.markup import Html, fragment, table, tag

_MOST_COLUMNS = 12


def preview(history: History, head: Sequence[Any], total: int, noun: str, whereabouts: str) -> Html:
    """Draw `head`, the first of `total` of what `noun` names. `whereabouts` follows the count, as in " (closed)"."""
    stats = history.stats
    facts = [plural(total, noun) + whereabouts, duration(history.total_seconds)]
    counts = {"map task": stats.map_tasks, "reduce task": stats.reduce_tasks, "backup": stats.backups}
    counts |= {"split": stats.splits, "retried attempt": stats.retries, "skipped record": len(history.skipped)}
    counts["reused task"] = stats.reused_tasks
    facts += [plural(count, noun) for noun, count in counts.items() if count]
    title = f"{noun.title()}s" if len(head) == total else f"First {len(head)} {noun}s"
    first = panel(title, "", _table(head, noun)) if head else None
    heading = tag("header", tag("h2", history.name), tag("p", " · ".join(facts), class_="note"))
    return fragment(heading, tag("div", first, tag("div", data.flows(stats), data.counters(history)), class_="columns"))


def _table(head: Sequence[Any], noun: str) -> Html:
    """Lay pairs out as keys and values, dicts that have the same few keys as columns, and other records whole."""
    names: Sequence[str]
    if noun == "pair":
        names, rows = ("Key", "Value"), head
    elif all(type(row) is dict and row.keys() == head[0].keys() for row in head) and 0 < len(head[0]) <= _MOST_COLUMNS:
        names, rows = list(map(str, head[0])), [[row[name] for name in head[0]] for row in head]
    else:
        names, rows = ("Record",), [[record] for record in head]
    return table(names, (list(map(brief, row)) for row in rows), ["code"] * len(names))
