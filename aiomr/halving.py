"""Finds the bad records in a batch that can only be processed whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_halves(
    rows: range,
    process: Callable[[range], T],
    on_bad: Callable[[int, Exception], None],
    errors: type[Exception] | tuple[type[Exception], ...],
) -> Iterator[T]:
    """Yield `process(rows)` or, if that raises one of `errors`, the results of the two halves of `rows` in turn.

    A single row that fails goes to `on_bad` with its error. That function raises, or returns to have the row skipped.
    """
    if not rows:
        return
    try:
        result = process(rows)
    except errors as error:
        if len(rows) == 1:
            on_bad(rows[0], error)
            return
    else:
        yield result
        return
    yield from in_halves(rows[: len(rows) // 2], process, on_bad, errors)
    yield from in_halves(rows[len(rows) // 2 :], process, on_bad, errors)
