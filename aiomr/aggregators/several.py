"""How the engine runs `Aggregates`: its members' states travel side by side, as the fields of one column.

Merging leaves most members with one state for a key, but `Top` and `CountDistinct` with many. Where there is such a
member, shorter fields are padded with None, and a further field for each member says which of its rows are real.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.aggregators.reductions import Reduction
from aiomr.columns import arrays, objects
from aiomr.columns.arrays import Column, Vector
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import Combine


class Several(Reduction):
    def __init__(self, members: dict[str, Reduction]) -> None:
        self.names, self.members = list(members), list(members.values())
        self.combines = all(member.combines for member in self.members)
        self.merges_to_one = all(member.merges_to_one for member in self.members)
        self.keeps_first = any(member.keeps_first for member in self.members)
        self._is_padded = self.combines and not self.merges_to_one

    @property
    def needs_input_order(self) -> bool:
        return any(member.needs_input_order for member in self.members)

    def lift(self, values: Column) -> Column:
        real = [objects.constant(True, len(values))] * len(self.members) if self._is_padded else []
        return objects.tuples([*(member.lift(values) for member in self.members), *real])

    def share(self, block: PairBlock, number: int) -> PairBlock:
        """Return the block with one member's states as its values. Part of a group may have none of them."""
        states = block.values.field(number)
        if not self._is_padded:
            return replace(block, values=states)
        rows = np.flatnonzero(arrays.to_numpy(block.values.field(len(self.members) + number)))
        states = arrays.take(states, rows)
        # The padding has made the field a union, which kernels would decline.
        kinds = [part for part in objects.variants(states)[1] if len(part)]
        return replace(block, values=kinds[0] if len(kinds) == 1 else states, bounds=rows.searchsorted(block.offsets))

    def _shares(self, block: PairBlock) -> Iterator[tuple[Reduction, PairBlock]]:
        return ((member, self.share(block, number)) for number, member in enumerate(self.members))

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        if not self.merges_to_one:
            return None
        fields = _all(
            member.merge_kernel(field, ids, groups) for member, field in zip(self.members, objects.fields(states))
        )
        return None if fields is None else objects.tuples(fields)

    def merge_each(self, fallbacks: list[Combine], block: PairBlock, room: int) -> tuple[Column, Vector] | None:
        """Merge each member's states by its kernel, or else by its function in `fallbacks`. This is a `Combine`."""
        merged = []
        for (member, share), fallback in zip(self._shares(block), fallbacks):
            if (found := _merge_share(member, fallback, share, room)) is None:
                return None
            merged.append(found)
            room -= found[0].nbytes
        counts = np.max([each for _, each in merged], axis=0)
        if not self._is_padded:
            return objects.tuples([states for states, _ in merged]), counts
        places = np.arange(counts.sum()) - np.repeat(arrays.offsets_of(counts)[:-1], counts)  # within each group
        real = [places < np.repeat(each, counts) for _, each in merged]
        fields = [_padded(states, mask) for (states, _), mask in zip(merged, real)]
        return objects.tuples([*fields, *map(arrays.from_numpy, real)]), counts

    def result_kernel(self, block: PairBlock) -> Column | None:
        if not all(name.isprintable() for name in self.names):  # such a name cannot be that of a field
            return None
        fields = _all(member.result_kernel(share) for member, share in self._shares(block))
        return None if fields is None else objects.dicts(fields, self.names)

    def groups(self, block: PairBlock) -> Iterator[Any]:
        """Give what `result` takes for each group: for each member, the result if a kernel has it, or the states."""
        columns: list[Iterator[Any]] = []
        for member, share in self._shares(block):
            if (results := member.result_kernel(share)) is not None:
                columns.append((True, result) for result in objects.iterate(results))
            else:
                states = (
                    member.groups(share)
                    if isinstance(member, Several)
                    else objects.in_groups(share.values, share.bounds)
                )
                columns.append((False, each) for each in states)
        return zip(*columns)

    def result(self, states: Iterable[Any]) -> Any:
        return {
            name: item if is_result else member.result(item)
            for name, member, (is_result, item) in zip(self.names, self.members, states)
        }


def _all(columns: Iterable[Column | None]) -> list[Column] | None:
    """Return the columns, or None as soon as a kernel has declined."""
    found = []
    for column in columns:
        if column is None:
            return None
        found.append(column)
    return found


def _merge_share(member: Reduction, fallback: Combine, share: PairBlock, room: int) -> tuple[Column, Vector] | None:
    counts = share.counts
    if counts.max() <= 1:
        return share.values, counts
    filled = np.flatnonzero(counts)
    share = share if len(filled) == len(share) else share.take(filled)
    states = member.merge_kernel(share.values, share.per_value(np.arange(len(share))), len(share))
    if (found := fallback(share, room) if states is None else (states, np.ones(len(share), np.int64))) is None:
        return None
    counts[filled] = found[1]
    return found[0], counts


def _padded(states: Column, is_real: Vector) -> Column:
    if is_real.all():
        return states
    return arrays.take(objects.concat([states, pa.nulls(1)]), np.where(is_real, np.cumsum(is_real) - 1, len(states)))
