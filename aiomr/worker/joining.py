"""The reducer behind `Join`. Its values are `(source, value)`, and come in the order of the sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiomr.errors import OutputError, brief
from aiomr.formats.lines.fields import spread_value
from aiomr.job import Join
from aiomr.worker.spool import Spool, Spooler
from aiomr.worker.streamed import StreamedValues


def _rows(sides: list[Any]) -> Iterable[tuple[Any, ...]]:
    """Yield the product of the sides, which hold 1-tuples. `itertools.product` would load every side into memory."""
    if len(sides) == 1:
        return sides[0]  # type: ignore[no-any-return]
    return (row + value for row in _rows(sides[:-1]) for value in sides[-1])


def _filter_reducer(wanted: int, spooler: Spooler) -> Callable[[Any, Iterator[Any]], Iterator[Any]]:
    """Make a reducer that gives the first source's values if exactly `wanted` of the other sources have the key."""

    def reduce(key: Any, values: Iterator[Any]) -> Iterator[Any]:
        left: Any = Spool(spooler) if type(values) is StreamedValues else []
        others = set()
        for side, value in values:
            if side:
                others.add(side)
            else:
                left.append((value,))
        if len(others) == wanted:
            for (value,) in left:
                yield key, value
        if isinstance(left, Spool):
            left.release()

    return reduce


def _require_one_field(value: tuple[Any, ...]) -> None:
    if len(spread_value(value)) != 1:
        raise OutputError(
            f"the Join's value {brief(value)} is several fields of text, but a key that its source lacks has just one "
            "None there, so the later fields would shift. Write aiomr.jsonl(...), or add a step after the Join that "
            "fills in the missing side, such as aiomr.Map(lambda p: (p[0], (p[1][0] or (None, None), p[1][1])))"
        )


def join_reducer(
    join: Join, sources: int, spooler: Spooler, *, is_text: bool = False
) -> Callable[[Any, Iterator[Any]], Iterator[Any]]:
    """Make the reducer for a Join. The sides of a streamed group may not fit in memory, so they go into spools.

    `is_text` says that its pairs go straight to text output, where a field is known only by its place in the line.
    """
    if join.filters:
        return _filter_reducer(sources - 1 if join.how == "semi" else 0, spooler)
    last = sources - 1
    required = {"inner": range(sources), "left": [0], "right": [last], "outer": []}[join.how]
    absent = [[] if side in required else [(None,)] for side in range(sources)]

    def reduce(key: Any, values: Iterator[Any]) -> Iterator[Any]:
        sides: list[Any] = absent[:last]
        is_streamed, matched = type(values) is StreamedValues, False
        for side, value in values:
            if side == last:  # the last side comes last, so it need not be stored
                matched = True
                for row in _rows(sides):
                    yield key, (*row, value)
                continue
            if sides[side] is absent[side]:
                sides[side] = Spool(spooler) if is_streamed else []
            if is_text and absent[side] and isinstance(value, tuple):
                _require_one_field(value)
            sides[side].append((value,))
        if not matched and absent[last]:
            for row in _rows(sides):
                yield key, (*row, None)
        if is_streamed:
            for spool in sides:
                if isinstance(spool, Spool):
                    spool.release()

    return reduce
