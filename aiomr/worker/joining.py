"""The reducer behind `Join`. Its values are `(source, value)`, and come in the order of the sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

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


def join_reducer(join: Join, sources: int, spooler: Spooler) -> Callable[[Any, Iterator[Any]], Iterator[Any]]:
    """Make the reducer for a Join. The sides of a streamed group may not fit in memory, so they go into spools."""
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
            sides[side].append((value,))
        if not matched and absent[last]:
            for row in _rows(sides):
                yield key, (*row, None)
        if is_streamed:
            for spool in sides:
                if isinstance(spool, Spool):
                    spool.release()

    return reduce
