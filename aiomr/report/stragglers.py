"""The page's panels about slow and failed tasks: their progress, and what the scheduler did about them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from aiomr.history import Attempt, History
from aiomr.report.figures import (
    chart,
    compact,
    consumed,
    duration,
    label_of,
    long_table,
    panel,
    percent,
    seconds_of,
    style_of,
    swatch,
    ticks,
)
from aiomr.report.markup import Content, Html, tag

_CUTS = ("split", "slice")
_MOST_LINES = 100  # a chart has this many for ordinary attempts, and as many again for backups, splits and failures
_MOST_LABELS = 4
_MOST_OTHER_EVENTS = 1000  # besides the backups, which are all listed
_HEIGHT = 170
_GRID = 1000  # lines are drawn on a square grid, which the browser stretches


def progress(history: History) -> Html | None:
    """Draw a chart for each stage, with a line for the progress of each attempt and one for the median rate."""
    stages: dict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for attempt in history.attempts:
        if (seconds := seconds_of(attempt, history)) > 0:
            so_far = replace(attempt, ended=attempt.started + seconds) if attempt.ended is None else attempt
            stages[attempt.kind, attempt.source].append(so_far)
    has_sources = any(source for _, source in stages)
    charts = [
        _chart(kind + f", source {source + 1}" * (has_sources and kind == "map"), attempts)
        for (kind, source), attempts in sorted(stages.items())
    ]
    note = "Input consumed (bytes, or items) since each attempt began. A line flatter than the dashed one is slow."
    return panel("Progress against the median", note, tag("div", charts, class_="columns")) if charts else None


def _chart(title: str, attempts: list[Attempt]) -> Html:
    committed = [each for each in attempts if each.outcome == "committed" and each.size]
    # The many pieces of one slow task would outvote its peers, and make it look ordinary.
    whole = [each for each in committed if each.origin not in _CUTS]
    rates = [each.size / each.seconds for each in whole or committed]
    ordinary = [each for each in attempts if style_of(each) == each.kind]
    unusual = _sample([each for each in attempts if style_of(each) != each.kind])
    shown = _sample(ordinary) + unusual
    curves = [_curve(attempt) for attempt in shown]
    longest = max(attempt.seconds for attempt in shown) * 1.02
    most = max(done for curve in curves for _, done in curve) * 1.08 or 1

    def line(curve: list[tuple[float, float]], style: str, tip: str) -> Html:
        points = dict.fromkeys(f"{x / longest * _GRID:.0f},{(1 - y / most) * _GRID:.0f}" for x, y in curve)
        return tag("polyline", tag("title", tip), points=" ".join(points), class_=style)

    lines = [
        line(curve, style_of(each) + " faint" * (style_of(each) == each.kind), f"{label_of(each)}: {each.outcome}")
        for each, curve in zip(shown, curves)
    ]
    caption = f"{len(shown):,} of {len(attempts):,} attempts, from quickest to slowest" * (len(shown) < len(attempts))
    if rates:
        median = statistics.median(rates)
        end = min(longest, most / median)
        lines.append(line([(0, 0), (end, end * median)], "median", "the median rate"))
        caption = f"median {compact(median)}/s" + f" · {caption}" * bool(caption)
    plot = tag("svg", lines, viewBox=f"0 0 {_GRID} {_GRID}", preserveAspectRatio="none")
    labels = _labels(unusual, longest, most)
    drawing = chart(f"Progress of {title} tasks", _HEIGHT, _axes(longest, most), plot, labels)
    return tag("figure", tag("figcaption", tag("b", title), " ", caption), tag("div", drawing, class_="plot"))


def _sample(attempts: list[Attempt]) -> list[Attempt]:
    """Choose up to `_MOST_LINES` attempts, spread evenly from the quickest to the slowest."""
    if len(attempts) <= _MOST_LINES:
        return attempts
    ranked = sorted(attempts, key=lambda attempt: attempt.seconds)
    return [ranked[step * (len(ranked) - 1) // (_MOST_LINES - 1)] for step in range(_MOST_LINES)]


def _curve(attempt: Attempt) -> list[tuple[float, float]]:
    """Return (seconds since it began, input consumed) for each point of an attempt's line."""
    points = [
        (0.0, 0.0),
        *((min(max(time - attempt.started, 0), attempt.seconds), done) for time, done in attempt.trace),
    ]
    return [*points, (attempt.seconds, consumed(attempt))]


def _labels(attempts: list[Attempt], longest: float, most: float) -> Iterator[Html]:
    """Name the longest of the attempts at the ends of their lines, where there is room."""
    taken: list[tuple[float, float]] = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.seconds, reverse=True)[:_MOST_LABELS]:
        x, y = attempt.seconds / longest, min(_curve(attempt)[-1][1] / most, 1)
        if all(abs(x - other_x) > 0.3 or abs(y - other_y) > 0.1 for other_x, other_y in taken):
            taken.append((x, y))
            place = {"x": percent(x, 1), "y": percent(1 - y, 1), "text_anchor": "end" if x > 0.7 else "start"}
            yield tag("text", label_of(attempt), dy=-5, class_="named", **place)


def _axes(longest: float, most: float) -> Iterator[Html]:
    for tick in ticks(most, 4):
        y = percent(most - tick, most)
        yield tag("line", x1=0, x2="100%", y1=y, y2=y, class_="grid")
        yield tag("text", compact(tick), x=-6, y=y, dy=4, text_anchor="end")
    for tick in ticks(longest, 5):
        yield tag("text", duration(tick), x=percent(tick, longest), y="100%", dy=16, text_anchor="middle")


def events(history: History) -> Html | None:
    """List the backups, splits and failures, each with its reason and with how its task ended."""
    backups = [attempt for attempt in history.attempts if attempt.origin == "backup"]
    timed = [(each.started, each, "backup", each.reason) for each in backups]
    others: list[tuple[float, Attempt, str, str]]
    others = [(each.started, each, each.origin, each.reason) for each in history.attempts if each.origin in _CUTS]
    others += [
        (each.started + each.seconds, each, each.outcome, each.error)
        for each in history.attempts
        if each.outcome in ("failed", "lost") and each.lost_at is None
    ]
    others += [(each.lost_at, each, "lost", each.error) for each in history.attempts if each.lost_at is not None]
    # The latest are kept, since it is they that end a job. Slices are routine, and must not crowd out the rest.
    timed += sorted(others, key=lambda event: (event[2] != "slice", event[0]))[-_MOST_OTHER_EVENTS:]
    winners = {attempt.task: attempt for attempt in history.committed if attempt.lost_at is None}
    unfinished = "not finished yet" if history.state == "running" else "never finished"
    rows: list[list[Content]] = [
        [duration(time), attempt.task, _event(attempt, what), why, _result_of(attempt, what, winners, unfinished)]
        for time, attempt, what, why in sorted(timed, key=lambda event: event[0])
    ]
    left_out = len(others) - _MOST_OTHER_EVENTS
    note = f"Every backup is listed; {left_out:,} earlier splits and failures are not." * (left_out > 0)
    listing = long_table(("At", "Task", "Event", "Why", "Result"), rows, ("number", None, None, "wide"))
    return panel("Backups, splits and failures", note, listing) if rows else None


def _event(attempt: Attempt, what: str) -> Html:
    """Name an event, in the colour of its bar. A slice is routine, so it has the colour of its stage."""
    return swatch(attempt.kind if what == "slice" else what, what)


def _result_of(attempt: Attempt, what: str, winners: dict[str, Attempt], unfinished: str) -> str:
    winner = winners.get(attempt.task)
    if attempt is winner:
        return f"{'won' if what == 'backup' else 'done'} in {duration(attempt.seconds)}"
    if winner:
        return f"attempt {winner.number} {'won' if what == 'backup' else 'succeeded'}"
    return "running" if attempt.outcome == "running" else unfinished
