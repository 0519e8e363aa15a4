"""Draw panels of horizontal bars, one above another and each with an axis, as an SVG that needs no other file.

Colours and sizes are literal and the background is drawn, since programs other than browsers know no CSS variables.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from aiomr.errors import printable
from aiomr.report.markup import Html, tag

# In pixels. The chart is narrow enough to keep its size in a window of 700.
_WIDTH, _MARGIN, _VALUES, _LINE, _BAR, _LETTER = 620, 12, 84, 15, 14, 7.4
_LETTERS_PER_LINE = 32
_INK, _GRID = "#1b2230", "#dde1e8"


@dataclass(frozen=True)
class Panel:
    """One figure, with a bar for each row of the chart."""

    title: str
    unit: str  # what the axis counts
    values: Sequence[float]
    format: Callable[[float], str]
    colour: str
    spreads: Sequence[tuple[float, float]] = ()  # the low and high end of a whisker on each bar


def bars(labels: Sequence[str], panels: Sequence[Panel]) -> Html:
    """Draw the chart. Labels are wrapped and never cut, so rows that differ never read alike."""
    wrapped = [_wrapped(printable(label)) for label in labels]
    left = 2 * _MARGIN + _LETTER * max(_letters(line) for lines in wrapped for line in lines)
    edges = [32]  # of the rows, from the top of a panel
    for lines in wrapped:
        edges.append(edges[-1] + _LINE * len(lines) + 10)
    pitch = edges[-1] + 46
    height = pitch * len(panels)
    return tag(
        "svg",
        tag("title", ", ".join(panel.title for panel in panels)),
        tag("rect", width=_WIDTH, height=height, style="fill:#ffffff"),
        (
            tag("g", _panel(panel, wrapped, left, edges), transform=f"translate(0 {pitch * number})")
            for number, panel in enumerate(panels)
        ),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        width=_WIDTH,
        height=height,
        role="img",
        font_family="Helvetica, Arial, sans-serif",
        style="max-width:100%;height:auto",
    )


def _panel(panel: Panel, labels: Sequence[Sequence[str]], left: float, edges: Sequence[int]) -> Iterator[Html]:
    ticks = _ticks(max([*panel.values, *(high for _, high in panel.spreads)]))
    if all(isinstance(value, int) for value in panel.values) and not panel.spreads:  # counts have no fractions
        ticks = ticks if ticks[1] >= 1 else list(map(float, range(math.ceil(ticks[-1]) + 1)))
    length, bottom = _WIDTH - _VALUES - left, edges[-1]
    scale = length / ticks[-1]
    yield _text(_MARGIN, 22, panel.title, font_weight="bold")
    for tick in ticks:
        yield _line(f"M{left + tick * scale:.1f} {edges[0]} V{bottom + 4}", _GRID)
        yield _text(left + tick * scale, bottom + 17, _tick_label(tick), text_anchor="middle")
    yield _text(left + length / 2, bottom + 33, panel.unit, text_anchor="middle")
    for row, (lines, value) in enumerate(zip(labels, panel.values)):
        middle = (edges[row] + edges[row + 1]) / 2
        for number, line in enumerate(lines):
            yield _text(left - _MARGIN, edges[row] + 17 + _LINE * number, line, text_anchor="end")
        yield tag("rect", x=left, y=middle - _BAR / 2, width=value * scale, height=_BAR, style=f"fill:{panel.colour}")
        # Values have a column of their own: beside a whisker, one would seem to be the value at its tip.
        yield _text(_WIDTH - _MARGIN, middle + 4, panel.format(value), text_anchor="end")
        if panel.spreads:
            low, high = (f"{left + end * scale:.1f}" for end in panel.spreads[row])
            yield _line(f"M{low} {middle - 4} v8 M{high} {middle - 4} v8 M{low} {middle} H{high}", _INK)
    yield _line(f"M{left:.1f} {edges[0]} V{bottom} h{length:.1f}", _INK)


def _ticks(largest: float) -> list[float]:
    """Return up to six round numbers, evenly spaced from 0 to `largest` or beyond."""
    largest = largest or 1
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(power * each for each in (1, 2, 5, 10, 20) if 5 * power * each >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


def _tick_label(tick: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if tick >= size:
            return f"{tick / size:g}{suffix}"
    return f"{tick:g}"


def _wrapped(label: str) -> list[str]:
    """Break a label into lines after a space or an opening bracket, and inside a word only if it fills a line."""
    lines = [""]
    for word in re.split(r"(?<=[ (])", label):
        for piece in [word] if _letters(word) <= _LETTERS_PER_LINE else word:
            if _letters(lines[-1] + piece) > _LETTERS_PER_LINE:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def _letters(text: str) -> int:
    """Return how many ordinary letters would be as wide as the text."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _line(path: str, colour: str) -> Html:
    return tag("path", d=path, style=f"fill:none;stroke:{colour}")


def _text(x: float, y: float, text: str, **attributes: str | float) -> Html:
    return tag("text", text, x=x, y=y, style=f"fill:{_INK};font-size:12px", **attributes)
