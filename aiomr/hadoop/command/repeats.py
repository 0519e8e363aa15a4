"""Sends a line that a mapper prints many times through the shuffle once, with a count. Most counting jobs gain.

Such a pair's value is the printed value, a CR and the count. No printed value holds a CR, since that ends a line.
The reducer or combiner reads exactly the lines that it would have read anyway, in the same order.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, INT, TEXT, Column
from aiomr.formats.base import Pairs
from aiomr.formats.sequencefile.writables import lengths_of
from aiomr.hadoop.command.program import Command
from aiomr.hadoop.fields import Rows, slice_bounds, whole_lines
from aiomr.shuffle.block import PairBlock
from aiomr.task_context import context

_WINDOW_BYTES = 1 << 22
_MARK = b"\r"


class CountingMapper(Command):
    """A mapper whose repeated lines are counted, in one window of its output at a time."""

    def _pairs(self, printed: Iterator[bytes]) -> Pairs:
        pause = skip = 0  # back off: each window that fails doubles the number that are not tried
        for lines in whole_lines(printed, _WINDOW_BYTES):
            if skip:
                skip -= 1
            elif counted := self._count_repeats(lines):
                pause = 0
                yield counted
                continue
            else:
                skip = pause = 2 * pause + 1
            yield self._cut(lines)

    def _count_repeats(self, lines: bytes) -> tuple[Column, Column] | None:
        """Give a pair for each distinct line, or None if few lines repeat or some key's values would change order."""
        data = np.frombuffer(lines, np.uint8)
        whole = arrays.from_spans(BYTES, np.append(0, np.flatnonzero(data == 10) + 1), data)
        distinct, counts = objects.fields(pc.value_counts(whole))
        if 2 * len(distinct) > len(whole):
            return None
        keys, values = self._cut(arrays.spans(distinct)[1].tobytes())
        if len(pc.unique(values)) > 1 and len(pc.unique(keys)) < len(keys):
            return None
        context().count("map.out", len(whole) - len(distinct), 0)
        return keys, arrays.join(values, _MARK, counts.cast(TEXT)).view(TEXT)


class RepeatingReducer(Command):
    """A reducer or combiner that repeats each of a CountingMapper's lines as often as it was printed."""

    def _lines(self, block: PairBlock) -> Iterator[memoryview]:
        if not (arrays.spans(block.values)[1] == _MARK[0]).any():
            yield from super()._lines(block)
            return
        keys, counted = block.pairs()
        values, digits = Rows.of_column(counted, _MARK).cut(1)
        counts = np.maximum(
            arrays.to_numpy(arrays.join(b"0", digits).cast(INT)), 1
        )  # a value without a count is one line
        context().count("combine.in" if context().partition is None else "reduce.in", int(counts.sum()) - len(keys), 0)
        lines = arrays.join(keys, self._input_separator, values, b"\n")
        for start, stop in slice_bounds(arrays.offsets_of(lengths_of(lines) * counts)):
            yield arrays.spans(pc.binary_repeat(lines[start:stop], arrays.from_numpy(counts[start:stop])))[1].data
