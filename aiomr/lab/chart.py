"""Draw horizontal bars, in panels side by side, as an SVG that needs no other file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from aiomr.report.markup import Html, tag

# In pixels: the heights of a row, of the titles and of a bar, and the widths of a bar's value and of a letter.
_ROW, _TOP, _BAR, _VALUE, _LETTER = 26, 30, 14, 72, 6.9
_LONGEST_LABEL = 56
# Inside a report, the colours follow its light or dark theme.
_INK = "var(--ink, #1b2230)"


@dataclass(frozen=True)
class Panel:
    """One figure, with a bar for each row of the chart."""

    title: str
    values: Sequence[float]
    format: Callable[[float], str]
    colour: str
    width: int = 80  # of the longest bar
    spreads: Sequence[tuple[float, float]] = ()  # the low and high end of a whisker on each bar


def bars(labels: Sequence[str], panels: Sequence[Panel]) -> Html:
    shown = [label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…" for label in labels]
    left = _LETTER * max(map(len, shown)) + 20
    parts = [_text(left - 12, row, label, text_anchor="end") for row, label in enumerate(shown)]
    for panel in panels:
        parts += _panel(panel, left)
        left += panel.width + _VALUE
    height = _TOP + _ROW * len(labels)
    return tag(
        "svg",
        tag("title", ", ".join(panel.title for panel in panels)),
        parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {left:.0f} {height}",
        width=round(left),
        role="img",
        style="max-width:100%;height:auto;font-family:system-ui,sans-serif;background:var(--card, #fff)",
    )


def _panel(panel: Panel, left: float) -> Iterator[Html]:
    scale = panel.width / (max([*panel.values, *(high for _, high in panel.spreads)]) or 1)
    yield _text(left, -1, panel.title, font_weight=600)
    for row, value in enumerate(panel.values):
        middle, reach = _middle(row), panel.spreads[row][1] if panel.spreads else value
        width = max(value * scale, 1)
        yield tag("rect", x=left, y=middle - _BAR / 2, width=width, height=_BAR, rx=2, style=f"fill:{panel.colour}")
        yield _text(left + reach * scale + 6, row, panel.format(value))
    for row, spread in enumerate(panel.spreads):
        low, high = (f"{left + end * scale:.1f} {_middle(row) - 4}" for end in spread)
        whisker = f"M{low} v8 M{high} v8 M{low} m0 4 h{(spread[1] - spread[0]) * scale:.1f}"
        yield tag("path", d=whisker, style=f"fill:none;stroke:{_INK}")


def _middle(row: int) -> float:
    return _TOP + _ROW * (row + 0.5)


def _text(x: float, row: int, text: str, **attributes: str | float) -> Html:
    return tag("text", text, x=x, y=_middle(row) + 4, style=f"fill:{_INK};font-size:12px", **attributes)
