"""The page's timeline, which has a lane for each worker and a bar for each attempt."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from aiomr.history import Attempt, History
from aiomr.report.figures import (
    chart,
    consumed,
    duration,
    elapsed,
    label_of,
    panel,
    percent,
    plural,
    style_of,
    swatch,
    ticks,
)
from aiomr.report.lanes import Lane, lanes_of
from aiomr.report.markup import Html, tag

_LEGEND = {
    "map": "map",
    "merge": "merge",
    "reduce": "reduce",
    "backup": "backup",
    "split": "split",
    "running": "running",
    "failed": "failed",
    "killed": "killed by speculation",
    "lost": "lost",
    "cancelled": "cancelled",
}
_ORDINARY = ("map", "merge", "reduce")
_MOST_BARS = 12_000  # beyond this many attempts, neighbours of one colour share a bar
_SHARED_BARS = 3000  # about how many bars there are then
_ZOOMS = (1, 4, 16)
_STOPS = 400  # places that the zoomed chart can scroll to
_PIXELS = 900  # the rough width of the chart when it is not zoomed
_TALLEST_LANE, _TALLEST_CHART, _TEXT_HEIGHT, _AXIS_HEIGHT = 30, 560, 15, 22


@dataclass
class _Bar:
    attempts: list[Attempt]
    style: str
    start: float
    end: float


def timeline(history: History) -> Html:
    lanes, span = lanes_of(history), elapsed(history)
    lane_height = min(_TALLEST_LANE, _TALLEST_CHART / len(lanes))
    height = lane_height * len(lanes)
    is_crowded = len(history.attempts) > _MOST_BARS
    least = span * len(lanes) / _SHARED_BARS if is_crowded else 0
    # Unusual attempts keep bars of their own, unless they alone would crowd the page.
    is_all_crowded = sum(style_of(attempt) not in _ORDINARY for attempt in history.attempts) > _SHARED_BARS
    shared = tuple(_LEGEND) if is_all_crowded else _ORDINARY
    below: list[Html] = []
    above: list[Html] = []  # unusual attempts are drawn last, so that ordinary ones cannot hide them
    for row, lane in enumerate(lanes):
        for count, bar in enumerate(_bars(lane, span, least, shared)):
            drawn = _draw(bar, span, row * lane_height, lane_height, is_shaded=count % 2 == 1 and not is_crowded)
            (below if bar.style in _ORDINARY else above).append(drawn)
    drawing = chart("Timeline of attempts", height + _AXIS_HEIGHT, _axes(span, height), below, above)
    names = tag("div", _names(lanes, lane_height), class_="lanes")
    note = "A lane for each worker and its replacements. Point at a bar for its details."
    note += " Neighbouring tasks share a bar." * is_crowded
    # A browser stays snapped to the same stop when the layout changes, so zooming keeps the middle with no script.
    stops = tag("div", [tag("i")] * _STOPS, class_="stops")
    return panel("Timeline", note, tag("form", _controls(history), names, tag("div", drawing, stops, class_="scroll")))


def _bars(lane: Lane, span: float, least: float, shared: tuple[str, ...]) -> list[_Bar]:
    """Return a lane's bars. One under `least` seconds absorbs the next attempt, if both have one `shared` style."""
    bars: list[_Bar] = []
    for attempt in lane.attempts:
        style, end = style_of(attempt), span if attempt.ended is None else attempt.ended
        last = bars[-1] if bars and style in shared else None
        if last and last.style == style and last.end - last.start < least and _touch(last, attempt, span):
            last.attempts.append(attempt)
            last.end = end
        else:
            bars.append(_Bar([attempt], style, attempt.started, end))
    return bars


def _touch(bar: _Bar, attempt: Attempt, span: float) -> bool:
    """Whether the gap between a bar and the next attempt is too small to see."""
    return attempt.started - bar.end < span / _PIXELS


def _draw(bar: _Bar, span: float, top: float, lane_height: float, *, is_shaded: bool) -> Html:
    is_ordinary = bar.style in _ORDINARY
    height = lane_height * 0.84 if lane_height >= 5 else lane_height if is_ordinary else max(lane_height, 2)
    box: dict[str, str | float] = {"x": percent(bar.start, span), "width": percent(bar.end - bar.start, span)}
    box |= {"y": top + (lane_height - height) / 2, "height": height}
    classes = bar.style + (" shaded" * is_shaded if is_ordinary else " unusual")
    tip = tag("title", _describe(bar))
    if lane_height < _TEXT_HEIGHT or len(bar.attempts) > 1 or (bar.end - bar.start) * _PIXELS * _ZOOMS[1] <= 50 * span:
        return tag("rect", tip, class_=classes, **box)
    label = label_of(bar.attempts[0]) + " running" * (bar.style == "running")
    fits = (bar.end - bar.start) * _PIXELS > (6.2 * len(label) + 8) * span
    text = tag("text", label, x=5, y="50%", class_="label" if fits else "label zoomed")
    # An svg of its own clips the label to the bar.
    return tag("g", tip, tag("rect", class_=classes, **box), tag("svg", text, **box))


def _describe(bar: _Bar) -> str:
    first, last = bar.attempts[0], bar.attempts[-1]
    when = f"from {duration(bar.start)}, for {duration(bar.end - bar.start)}"
    if first is not last:
        return f"{len(bar.attempts):,} attempts, {first.task} to {last.task}\n{when}"
    where = f"worker {first.worker}" + f" of {first.node}" * (first.node != "local")
    lines = [f"{label_of(first)}: {first.outcome}", f"attempt {first.number} on {where}, {when}"]
    if first.partition is not None:
        lines.append(f"partition {first.partition}")
    if first.outcome == "running" and first.size:
        lines.append(f"{consumed(first) / first.size:.0%} of its input read so far")
    if first.lost_at is not None:
        lines.append(f"output lost at {duration(first.lost_at)}")
    lines += [f"{name}: {text[:300]}" for name, text in (("began", first.reason), ("ended", first.error)) if text]
    return "\n".join(lines)


def _axes(span: float, height: float) -> Iterator[Html]:
    for zoom in _ZOOMS:
        marks = []
        for tick in ticks(span, 8 * zoom):
            x = percent(tick, span)
            marks.append(tag("line", x1=x, x2=x, y1=0, y2=height + 4, class_="grid"))
            if tick <= span * (1 - 0.03 / zoom):
                marks.append(tag("text", f"{tick:,.6g} s", x=x, y=height + 16, text_anchor="middle" if tick else None))
        yield tag("g", marks, class_=f"axis x{zoom}")


def _names(lanes: list[Lane], lane_height: float) -> Iterator[Html]:
    has_nodes = len({lane.node for lane in lanes}) > 1
    every = 1 if lane_height >= _TEXT_HEIGHT else math.ceil(2 * _TEXT_HEIGHT / lane_height)
    for row in range(0, len(lanes), every):
        lane = lanes[row]
        ids = lane.workers if len(lane.workers) <= 3 else [lane.workers[0], "…", lane.workers[-1]]
        name = f"{lane.node + ' ·' if has_nodes else 'worker'} {' → '.join(map(str, ids))}"
        height = lane_height * min(every, len(lanes) - row)
        size = f"height:{height:.2f}px;line-height:{max(lane_height, _TEXT_HEIGHT):.2f}px"
        yield tag("div", name, title=f"{name} ({plural(len(lane.attempts), 'attempt')})", style=size)


def _controls(history: History) -> Html:
    counts = Counter(map(style_of, history.attempts))
    legend = (swatch(style, f"{name} {counts[style]:,}") for style, name in _LEGEND.items() if counts[style])
    zooms = (
        tag("label", tag("input", type="radio", name="zoom", value=zoom, checked="" if zoom == 1 else None), f"{zoom}×")
        for zoom in _ZOOMS
    )
    return tag("div", legend, tag("span", zooms, class_="zoom"), class_="legend")
