"""Find which bytes of a CSV file lie inside quotes, without reading the file from its start.

The *state* at a byte is whether it lies inside a quoted field. Quotes come in runs of one or more:

- A run of even length changes nothing. It is an empty field, or escaped quotes.
- A run of odd length after an *edge* (a delimiter or a line ending) toggles the state. It opens a field, or closes
  one whose text ends in an edge.
- A run of odd length anywhere else closes a field or is plain text, as in 5" disk. Either way the state after it is
  outside, whatever it was before.

So a span looks back only as far as the last run of the third kind, which in a file with quotes is rarely far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np

from aiomr.columns.arrays import Vector
from aiomr.formats.csv import escapes

_QUOTE, _CR, _LF = b'"\r\n'
_FIRST_WINDOW = 1 << 14
_WIDEST_WINDOW = 1 << 22


class Quoting:
    """The quoting of some whole lines, the last of which has its ending. `inside` is the state before them.

    With no `delimiter`, quotes are just text. A delimiter that ends in a space matches any number of spaces there.
    A quote that `escape` acts on is text too.
    """

    def __init__(self, data: bytes, delimiter: bytes | None, inside: bool, escape: str = "") -> None:
        self._data, self._text, self._inside = data, np.frombuffer(data, np.uint8), inside
        if escape and delimiter and escape.encode() in data:
            self._text = escapes.masked(self._text, ord(escape))
        self._delimiter, self._padding = delimiter[0] if delimiter else 0, None
        if delimiter and len(delimiter) > 1:
            self._padding = _spaces_after(self._text, self._delimiter)
            self._text = np.where(self._padding, self._delimiter, self._text)
        self._has_quotes = bool(delimiter) and b'"' in data
        self.ends_inside = inside
        self.strays: Vector = np.zeros(0, np.int64)  # where a field goes on after its closing quote
        if self._has_quotes:
            is_regular, self.ends_inside = _by_parity(self._text, self._delimiter, inside)
            if not is_regular:
                _, states, self.strays = self._runs
                self.ends_inside = bool(states[-1])

    @cached_property
    def _runs(self) -> tuple[Vector, Vector, Vector]:
        """Three arrays: where each run of quotes starts, the state before the first and after each, and `strays`."""
        is_edge, text = _edges(self._delimiter), self._text
        quotes = np.flatnonzero(text == _QUOTE)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        starts, lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
        # For a run at offset 0 this looks at text[-1], which is a line ending and so gives the right answer.
        is_odd, starts_field = lengths & 1 == 1, is_edge[text[starts - 1]]
        toggles = np.cumsum(is_odd & starts_field) + self._inside
        since_reset = toggles - np.maximum.accumulate(np.where(is_odd & ~starts_field, toggles, 0))
        states = np.append(self._inside, since_reset & 1 == 1)
        closes = ~states[1:] & (starts_field | states[:-1])
        return starts, states, starts[closes & ~is_edge[text[starts + lengths]]]

    def _are_inside(self, offsets: Vector) -> Vector:
        if not self._has_quotes:
            return np.full(len(offsets), self._inside)
        starts, states, _ = self._runs
        return states[starts.searchsorted(offsets)]

    def unpadded(self) -> bytes:
        """Return the data without the spaces that are part of a delimiter."""
        if self._padding is None:
            return self._data
        spaces = np.flatnonzero(self._padding)
        return np.delete(np.frombuffer(self._data, np.uint8), spaces[~self._are_inside(spaces)]).tobytes()

    def line_ends(self) -> Vector:
        """Return the offset after each line."""
        is_end = self._text == _LF
        if b"\r" in self._data:
            is_end |= (self._text == _CR) & np.append(~is_end[1:], True)
        return np.flatnonzero(is_end) + 1

    def row_ends(self) -> Vector:
        """Return the offset after each line that ends a row."""
        if self._inside and not self._has_quotes:
            return np.zeros(0, np.int64)
        ends = self.line_ends()
        return np.asarray(ends[~self._are_inside(ends)])


def _by_parity(text: Vector, delimiter: int, inside: bool) -> tuple[bool, bool]:
    """Return whether every quote simply toggles the state, as in a well-formed file, and if so the state at the end.

    That holds if each quote that would open a field, or close one, has an edge or another quote on its outer side.
    This runs on every block, so it works on masks with a bit for each byte.
    """

    def bits(is_set: Vector) -> Vector:
        packed = np.packbits(is_set, bitorder="little")
        return np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")

    quotes = bits(text == _QUOTE)
    edges = quotes | bits(text == delimiter) | bits(text == _LF) | bits(text == _CR)
    states = quotes.copy()  # the state after each byte is a running XOR, first within words and then across them
    for shift in (1, 2, 4, 8, 16, 32):
        states ^= states << shift
    carries = np.bitwise_xor.accumulate(np.append(np.uint64(inside), states >> 63))
    states ^= -carries[:-1]
    follows_edge = edges << 1 | np.append(np.uint64(1), edges[:-1] >> 63)
    precedes_edge = edges >> 1 | np.append(edges[1:] << 63, np.uint64(0))
    return not (quotes & ~(states & follows_edge | ~states & precedes_edge)).any(), bool(carries[-1])


def _spaces_after(text: Vector, delimiter: int) -> Vector:
    """Mark the runs of spaces that follow a delimiter."""
    is_space = text == ord(" ")
    last_other = np.maximum.accumulate(np.where(is_space, 0, np.arange(len(text), dtype=np.int32)))
    return np.asarray(is_space & (text[last_other] == delimiter))


@cache
def _edges(delimiter: int) -> Vector:
    return np.isin(np.arange(256), [_CR, _LF, delimiter])


def starts_inside(
    position: int, lines: Callable[[int, int], Iterator[bytes]], delimiter: bytes, longest: int, escape: str = ""
) -> bool:
    """Whether the first line at `position` starts inside a quoted field. `lines` reads between two positions.

    It reads backwards in growing windows, until the answer no longer depends on the state at the window's start.
    """
    outcomes = [False, True]  # the state at `position`, for each possible state at `end`
    end, window, unended = position, _FIRST_WINDOW, 0
    # If being inside at `end` would make a row longer than any may be, the state there is outside.
    while end > 0 and outcomes[0] != outcomes[1] and unended <= longest:
        start, states, size, has_ended = max(end - window, 0), [False, True], 0, False
        for data in lines(start, end):
            followed = [Quoting(data, delimiter, state, escape) for state in states]
            has_ended = has_ended or bool(len(followed[1].row_ends()))
            states, size = [each.ends_inside for each in followed], size + len(data)
        outcomes, unended = [outcomes[state] for state in states], 0 if has_ended else unended + size
        end, window = start, min(4 * window, _WIDEST_WINDOW)
    return outcomes[0]
