"""Build HTML and SVG. Every string is escaped, unless it is already `Html`."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from typing import TypeAlias

from aiomr.errors import printable

# Even if some text did get through as markup, the browser would neither run it nor fetch anything for it.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_VOID = {"input", "meta"}


class Html(str):
    """Markup that is safe as it stands."""

    __slots__ = ()


Content: TypeAlias = "str | float | Iterable[Content] | None"


def escape(content: Content) -> Html:
    """Return the markup for text, a number, or any nesting of those and of `Html`. None gives nothing."""
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(content if content.isprintable() else printable(content)))
    if isinstance(content, Iterable):
        return Html("".join(map(escape, content)))
    return Html("" if content is None else content)


def tag(element: str, /, *children: Content, **attributes: str | float | None) -> Html:
    """Build an element. Write `class_` for class and `text_anchor` for text-anchor. None omits an attribute."""
    opening = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(round(value, 2) if isinstance(value, float) else str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Html(f"<{opening}>" if element in _VOID else f"<{opening}>{escape(children)}</{element}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]], kinds: Sequence[str | None] = ()) -> Html:
    """Build a table. `kinds` gives each of the first columns a CSS class: "number", "code", "wide" or None."""
    classes = [*kinds, *[None] * len(headings)]

    def row(cell: str, contents: Sequence[Content]) -> Html:
        return tag("tr", (tag(cell, content, class_=kind) for content, kind in zip(contents, classes)))

    return tag("table", tag("thead", row("th", headings)), tag("tbody", (row("td", each) for each in rows)))


def fragment(*content: Content) -> Html:
    """Wrap content with its styles, for a notebook. The styles affect nothing outside it."""
    # The last two classes keep a notebook from reading dollar signs as mathematics.
    return tag("div", tag("style", _styles()), content, class_="aiomr tex2jax_ignore mathjax_ignore")


def page(title: str, *content: Content) -> Html:
    """Build a whole document that needs no other file."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="color-scheme", content="light dark"),
        tag("title", title),
    )
    return Html("<!doctype html>" + tag("html", head, tag("body", fragment(content), class_="aiomr-page"), lang="en"))


@cache
def _styles() -> Html:
    return Html(resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
