"""The reducer behind `Join`. Its values are `(source, value)`, and come in the order of the sources."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiomr.job import Join
from aiomr.shipping import Freezer

_MOST_HELD = 4096


class _Overflow:
    """One side's values for a key that has too many to hold. It can be read again and again."""

    def __init__(self, folder: str, held: list[Any]) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed with this object
        self._freeze = Freezer()
        self._count = 0
        for value in held:
            self.append(value)

    def append(self, value: Any) -> None:
        self._file.write(self._freeze(value))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __del__(self) -> None:
        self._file.close()


def _rows(sides: list[Any]) -> Iterable[tuple[Any, ...]]:
    """Like `itertools.product`, which would hold every side in memory."""
    if len(sides) == 1:
        return zip(sides[0])
    return ((*row, value) for row in _rows(sides[:-1]) for value in sides[-1])


def join_reducer(join: Join, sources: int, folder: str) -> Callable[[Any, Iterator[Any]], Iterator[Any]]:
    last = sources - 1
    absent = [[None] if join.how == "outer" or (join.how == "left" and side) else [] for side in range(sources)]

    def reduce(key: Any, values: Iterator[Any]) -> Iterator[Any]:
        sides: list[Any] = absent[:last]
        matched = False
        for side, value in values:
            if side == last:  # the last side is streamed
                matched = True
                for row in _rows(sides):
                    yield key, (*row, value)
            elif sides[side] is absent[side]:
                sides[side] = [value]
            else:
                sides[side].append(value)
                if len(sides[side]) == _MOST_HELD:
                    sides[side] = _Overflow(folder, sides[side])
        if not matched and absent[last]:
            for row in _rows(sides):
                yield key, (*row, None)

    return reduce
