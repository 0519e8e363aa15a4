"""Which bytes of a CSV file lie inside quotes, without reading the file from its start.

Quotes come in runs. One of even length changes nothing: it is an empty field, or escaped quotes. One of odd length
at the start of a field opens the field, or closes one whose text ends in a delimiter, so it toggles the state.
Anywhere else it either closes a field or is a stray, as in 5" disk. Both leave the state outside, whatever it was.
So a span looks back only as far as the last such run, which in a file with quotes is rarely far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from aiomr.shuffle.arrays import Vector

_QUOTE, _CR, _LF = b'"\r\n'
_FIRST_WINDOW = 1 << 14
_WIDEST_WINDOW = 1 << 22


class Quoting:
    """Of whole lines, the last of which has its ending. `inside` is the state before them.

    With no `delimiter`, quotes are just text. One that ends in a space stands for any number of spaces after it.
    """

    def __init__(self, data: bytes, delimiter: bytes | None, inside: bool) -> None:
        self._data, self._text, self._inside = data, np.frombuffer(data, np.uint8), inside
        self._marks = np.zeros(0, np.int64)  # where the state may change
        self.strays = self._marks  # where a field goes on after its closing quote
        self._states: Vector | None = None  # after each mark; None if they simply alternate
        self._padding = None
        if delimiter and len(delimiter) > 1:
            self._padding = _spaces_after(self._text, delimiter[0])
            self._text, delimiter = np.where(self._padding, delimiter[0], self._text), delimiter[:1]
        if delimiter and b'"' in data:
            self._marks = quotes = np.flatnonzero(self._text == _QUOTE)
            is_edge = _edges(delimiter + b'"')
            opening, closing = quotes[int(inside) :: 2], quotes[int(not inside) :: 2]
            # The byte "before" the first is the last, a line ending, which serves.
            if not (is_edge[self._text[opening - 1]].all() and is_edge[self._text[closing + 1]].all()):
                self._follow_runs(quotes, _edges(delimiter))

    def _follow_runs(self, quotes: Vector, is_edge: Vector) -> None:
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        starts, lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
        is_odd, starts_field = lengths % 2 == 1, is_edge[self._text[starts - 1]]
        toggles = np.cumsum(is_odd & starts_field) + self._inside
        states = (toggles - np.maximum.accumulate(np.where(is_odd & ~starts_field, toggles, 0))) % 2 == 1
        closes = ~states & (starts_field | np.append(self._inside, states[:-1]))
        self._marks, self._states = starts, states
        self.strays = starts[closes & ~is_edge[self._text[starts + lengths]]]

    def _are_inside(self, positions: Vector) -> Vector:
        passed = self._marks.searchsorted(positions)
        if self._states is None:
            return np.asarray((passed + self._inside) % 2 == 1)
        return np.append(self._inside, self._states)[passed]

    @property
    def ends_inside(self) -> bool:
        return bool(self._are_inside(np.array([len(self._data)]))[0])

    def unpadded(self) -> bytes:
        """The data, less the spaces that are part of a delimiter."""
        if self._padding is None:
            return self._data
        spaces = np.flatnonzero(self._padding)
        return np.delete(np.frombuffer(self._data, np.uint8), spaces[~self._are_inside(spaces)]).tobytes()

    def line_ends(self) -> Vector:
        """The offset after each line."""
        is_end = self._text == _LF
        if b"\r" in self._data:
            is_end |= (self._text == _CR) & np.append(~is_end[1:], True)
        return np.flatnonzero(is_end) + 1

    def row_ends(self) -> Vector:
        """The offset after each line that ends a row."""
        if self._inside and not len(self._marks):
            return self._marks
        ends = self.line_ends()
        return np.asarray(ends[~self._are_inside(ends)])


def _spaces_after(text: Vector, delimiter: int) -> Vector:
    is_space = text == ord(" ")
    last_other = np.maximum.accumulate(np.where(is_space, 0, np.arange(len(text), dtype=np.int32)))
    return np.asarray(is_space & (text[last_other] == delimiter))


@cache
def _edges(others: bytes) -> Vector:
    return np.isin(np.arange(256), [_CR, _LF, *others])


def starts_inside(position: int, lines: Callable[[int, int], Iterator[bytes]], delimiter: bytes, longest: int) -> bool:
    """Whether the first line at `position` goes on with a quoted field. `lines` gives those between two positions."""
    outcomes = [False, True]  # at `position`, for each state that there may be at `end`
    end, window, unended = position, _FIRST_WINDOW, 0
    # If being inside at `end` would make a row longer than any may be, the state there is outside.
    while end > 0 and outcomes[0] != outcomes[1] and unended <= longest:
        start, states, size, has_ended = max(end - window, 0), [False, True], 0, False
        for data in lines(start, end):
            followed = [Quoting(data, delimiter, state) for state in states]
            has_ended = has_ended or bool(len(followed[1].row_ends()))
            states, size = [each.ends_inside for each in followed], size + len(data)
        outcomes, unended = [outcomes[state] for state in states], 0 if has_ended else unended + size
        end, window = start, min(4 * window, _WIDEST_WINDOW)
    return outcomes[0]
