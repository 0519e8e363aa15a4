"""Shuffle a line that a mapper prints many times as one pair and a count, as most counting jobs allow.

A folded value is the value, a CR and the count. No printed value holds a CR, since that ends a line. The reducer or
combiner reads exactly the lines that it would have read anyway, in the same order.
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


class FoldingMapper(Command):
    def _pairs(self, printed: Iterator[bytes]) -> Pairs:
        pause = skip = 0  # after a window that does not fold, ever more are passed over
        for lines in whole_lines(printed, _WINDOW_BYTES):
            if skip:
                skip -= 1
            elif folded := self._fold(lines):
                pause = 0
                yield folded
                continue
            else:
                skip = pause = 2 * pause + 1
            yield self._cut(lines)

    def _fold(self, lines: bytes) -> tuple[Column, Column] | None:
        """None if too few lines repeat, or if folding would change the order of some key's values."""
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


class UnfoldingReducer(Command):
    """A reducer or combiner for the pairs of a FoldingMapper."""

    def _lines(self, block: PairBlock) -> Iterator[memoryview]:
        if not (arrays.spans(block.values)[1] == _MARK[0]).any():
            yield from super()._lines(block)
            return
        keys, folded = block.pairs()
        values, digits = Rows.of_column(folded, _MARK).cut(1)
        counts = np.maximum(arrays.to_numpy(arrays.join(b"0", digits).cast(INT)), 1)  # no count stands for one
        context().count("combine.in" if context().partition is None else "reduce.in", int(counts.sum()) - len(keys), 0)
        lines = arrays.join(keys, self._input_separator, values, b"\n")
        for start, stop in slice_bounds(arrays.offsets_of(lengths_of(lines) * counts)):
            yield arrays.spans(pc.binary_repeat(lines[start:stop], arrays.from_numpy(counts[start:stop])))[1].data
