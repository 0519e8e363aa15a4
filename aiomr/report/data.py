"""The page's panels about data: records and bytes, partitions, hottest keys, counters and skipped records.

A function that draws a panel returns None if it has nothing to show.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict

from aiomr.history import History, Stats
from aiomr.report.figures import chart, compact, duration, long_table, meter, panel, percent
from aiomr.report.markup import Content, Html, table, tag
from aiomr.sizes import format_size

_MOST_COLUMNS = 200
_NOTABLE_SECONDS = 0.3
_MOST_KEYS = 8
_MOST_SKIPPED = 1000


def flows(stats: Stats) -> Html | None:
    named = {"map": stats.map, "combine": stats.combine, "shuffle": stats.shuffle, "reduce": stats.reduce}
    most = max(flow.records_out for flow in named.values())
    rows: list[list[Content]] = [
        [
            *(name, f"{flow.records_in:,.0f}", format_size(flow.bytes_in)),
            *(f"{flow.records_out:,.0f}", format_size(flow.bytes_out)),
            meter(flow.records_out, most, "reduce" if name == "reduce" else "map"),
        ]
        for name, flow in named.items()
        if flow.records_in  # a simulation counts no records
    ]
    headings = ("Flow", "Records in", "Bytes in", "Records out", "Bytes out", "")
    listing = table(headings, rows, (None, *["number"] * 4, "wide"))
    note = "Combine spans both sides of the shuffle." * bool(stats.combine.records_in)
    if stats.shuffle.records_out > stats.shuffle.records_in:
        note += " Some of the shuffle was read more than once, as it is by the pieces of a split partition."
    return panel("Records and bytes", note.strip(), listing) if rows else None


def phases(stats: Stats) -> Html | None:
    ranked = sorted(stats.phases.items(), key=lambda phase: phase[1], reverse=True)
    rows = [(name, duration(seconds), meter(seconds, ranked[0][1], "cancelled")) for name, seconds in ranked]
    listing = table(("Phase", "Time, over all workers", ""), rows, (None, "number", "wide"))
    return panel("Where the time went", "", listing) if rows else None


def partitions(history: History) -> Html | None:
    """Chart the size of each partition: in values or, where none were counted, as in a simulation, in bytes."""
    values: Counter[int] = Counter()
    stored: Counter[int] = Counter()
    tasks: dict[int, list[float]] = defaultdict(list)  # the seconds of each piece of a partition
    for attempt in history.committed:
        if attempt.partition is not None:
            values[attempt.partition] += int(attempt.figures.get("reduce.in.records", 0))
            stored[attempt.partition] += attempt.size
            tasks[attempt.partition].append(attempt.seconds)
    unit, known = ("values", values) if any(values.values()) else ("bytes", stored)
    if not any(known.values()):
        return None
    sizes = [known.get(number, 0) for number in range(max(history.partitions, max(known) + 1))]
    largest, mean = max(sizes), statistics.fmean(known.values())
    per_column = math.ceil(len(sizes) / _MOST_COLUMNS)
    width = min(per_column / len(sizes), 1 / 8)
    marks = []
    for column, first in enumerate(range(0, len(sizes), per_column)):
        number = max(range(first, min(first + per_column, len(sizes))), key=sizes.__getitem__)
        size, on_disk = sizes[number], format_size(stored[number]) if number in stored else "not finished"
        took = f", {_time_of(tasks[number])}" if number in tasks else ""
        tip = tag("title", f"partition {number}: {size:,.0f} {unit} ({on_disk}){took}")
        box = {
            "x": percent(column * width, 1),
            "y": percent(largest - size, largest),
            "width": percent(width * 0.86, 1),
        }
        marks.append(tag("rect", tip, height=percent(size, largest), class_="reduce", **box))
        if column % math.ceil(1 / width / 8) == 0:
            middle = percent((column + 0.43) * width, 1)
            marks.append(tag("text", first, x=middle, y="100%", dy=16, text_anchor="middle"))
    level = percent(largest - mean, largest)
    marks.append(tag("line", tag("title", "the mean"), x1=0, x2="100%", y1=level, y2=level, class_="median"))
    marks += [tag("text", compact(at), x=-6, y=y, dy=4, text_anchor="end") for at, y in ((largest, 0), (0, "100%"))]
    note = f"The largest, number {sizes.index(largest)}, has {largest:,.0f} {unit}: {largest / mean:.2f}× the mean."
    # Equal sizes would suggest an even load, though some keys may cost far more than others.
    costliest = max(tasks, key=lambda number: sum(tasks[number]))
    if sum(tasks[costliest]) > max(2 * statistics.median_low(map(sum, tasks.values())), _NOTABLE_SECONDS):
        note += f" The slowest, number {costliest}, took {_time_of(tasks[costliest])}."
    note += f" Each column is the largest of {per_column}." * (per_column > 1)
    return panel("Partitions", note, tag("div", chart("Partition sizes", 180, marks), class_="plot"))


def _time_of(pieces: list[float]) -> str:
    return duration(sum(pieces)) + f" over {len(pieces):,} tasks" * (len(pieces) > 1)


def hottest_keys(history: History) -> Counter[str]:
    """Return a lower bound on how many values the mappers gave each frequent key, before any combining."""
    totals: Counter[str] = Counter()
    for attempt in history.committed:
        if attempt.kind == "map":
            totals.update(attempt.hot_keys)
    return totals


def hot_keys(history: History) -> Html | None:
    ranked = hottest_keys(history).most_common(_MOST_KEYS)
    rows = [(key, f"{count:,}", meter(count, ranked[0][1], "reduce")) for key, count in ranked]
    listing = table(("Key", "Values, at least", ""), rows, ("code", "number", "wide"))
    return panel("Hottest keys", "", listing) if rows else None


def counters(history: History) -> Html | None:
    """List the counters' totals. A pipeline has a column for each job that counted anything."""
    by_job: dict[str, Counter[str]] = {}
    for name, job in _named_jobs(history):
        for attempt in job.committed:
            if name and attempt.counters:
                by_job.setdefault(name, Counter()).update(attempt.counters)
    rows = [
        (name, *(f"{each[name]:,}" if name in each else "" for each in by_job.values()), f"{total:,}")
        for name, total in history.counters.items()
    ]
    listing = long_table(("Counter", *by_job, "Total"), rows, ("code", *["number"] * (len(by_job) + 1)))
    return panel("Counters", "", listing) if rows else None


def skipped(history: History) -> Html | None:
    records = [(name, bad) for name, job in _named_jobs(history) for each in job.committed for bad in each.skipped]
    first = 0 if history.earlier or history.later else 1  # only a pipeline has the column for the job
    rows = [
        (name, ", ".join(filter(None, (bad.path, bad.place))), bad.record, bad.error)[first:]
        for name, bad in records[:_MOST_SKIPPED]
    ]
    note = f"The first {len(rows):,} of {len(records):,}." * (len(rows) < len(records))
    listing = long_table(("Job", "Where", "Record", "Error")[first:], rows, ("code", "code", "code", "wide")[first:])
    return panel("Skipped records", note, listing) if rows else None


def _named_jobs(history: History) -> list[tuple[str, History]]:
    """Return each job of a pipeline with its number and name. A job on its own needs no name."""
    if not history.earlier and not history.later:
        return [("", history)]
    return [(f"{number}: {job.name}", job) for number, job in enumerate((*history.earlier, history), 1)]
