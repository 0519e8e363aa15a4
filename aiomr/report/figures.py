"""Numbers as a page shows them, and the small pieces that several of its parts share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from aiomr.history import Attempt, History
from aiomr.report.markup import Content, Html, escape, table, tag
from aiomr.sizes import format_size


def duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def compact(number: float) -> str:
    """Abbreviate a number whose unit is given elsewhere, as in "1.5M"."""
    return format_size(number).removesuffix("B").replace(" ", "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(part: float, whole: float) -> str:
    """Return a share as a percentage. As a coordinate, it stretches with the page while text keeps its size."""
    return f"{100 * part / whole if whole else 0:.3f}%"


def ticks(most: float, about: int = 6) -> list[float]:
    """Return about `about` round numbers from 0 up to `most`, for an axis."""
    if most <= 0:
        return [0]
    power = 10.0 ** math.floor(math.log10(most / about))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * about >= most * 0.75)
    return [step * count for count in range(int(most / step) + 1)]


def elapsed(history: History) -> float:
    """Return how long a job has run. `history.seconds` is set only when the job ends."""
    return max([history.seconds, history.as_of, *(each.started + each.seconds for each in history.attempts)])


def seconds_of(attempt: Attempt, history: History) -> float:
    """Return how long an attempt ran, or has run so far."""
    return max(history.as_of - attempt.started, 0) if attempt.ended is None else attempt.seconds


def consumed(attempt: Attempt) -> float:
    """Return how much of its input an attempt got through."""
    if attempt.outcome == "committed":
        return attempt.size
    return attempt.trace[-1][1] if attempt.trace else 0


def style_of(attempt: Attempt) -> str:
    """Return the CSS class that colours an attempt.

    That is its outcome unless it committed, "backup" or "split" if it began as one, and otherwise its kind.
    """
    if attempt.outcome == "committed":
        return attempt.origin if attempt.origin in ("backup", "split") else attempt.kind
    return "killed" if attempt.outcome == "killed by speculation" else attempt.outcome


def label_of(attempt: Attempt) -> str:
    return attempt.task + (f" {attempt.origin}" if attempt.origin != "first" else "")


def chart(description: str, height: float, *marks: Content) -> Html:
    # The height is a style, since notebooks have a rule of their own that would override an attribute.
    return tag("svg", marks, style=f"height:{height:.0f}px", role="img", aria_label=description)


def swatch(style: str, text: str) -> Html:
    """Draw a small square in the colour of a CSS class, followed by text."""
    return tag("span", tag("i", class_=style), text, class_="swatch")


def meter(part: float, whole: float, style: str) -> Html:
    """Draw a bar whose length is `part` of `whole`."""
    return tag("div", tag("i", class_=style, style=f"width:{percent(part, whole)}"), class_="meter")


def tiles(figures: dict[str, str]) -> Html:
    """Draw a row of large numbers, each above its name."""
    return tag("div", (tag("div", tag("b", value), name) for name, value in figures.items()), class_="tiles")


def panel(title: str, note: str, *content: Content) -> Html:
    return tag("section", tag("h3", title), tag("p", note, class_="note") if note else None, content)


def long_table(
    headings: Sequence[str], rows: Sequence[Sequence[Content]], kinds: Sequence[str | None], shown: int = 10
) -> Html:
    """Draw a table, with the rows after the first `shown` folded away."""
    if len(rows) <= shown + 2:
        return table(headings, rows, kinds)
    rest = tag("details", tag("summary", f"{len(rows) - shown:,} more"), table(headings, rows[shown:], kinds))
    return escape([table(headings, rows[:shown], kinds), rest])
