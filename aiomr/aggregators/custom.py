"""How the engine runs a user's aggregator, or a built-in one that has a method overridden."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from aiomr.aggregators.base import Aggregator, creator
from aiomr.aggregators.reductions import Reduction
from aiomr.columns import objects
from aiomr.columns.arrays import Column, Vector
from aiomr.shuffle.block import PairBlock


class Custom(Reduction):
    """Calls the aggregator's four methods.

    The shuffle carries `(False, value)` or `(True, state)`. So values stay in their columns until several of one key
    have met, and a state is made only then. Each state is rebuilt from a column, so no two keys or tasks share one.
    """

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator

    @property
    def needs_input_order(self) -> bool:
        return True

    @cached_property
    def _create(self) -> Callable[[], Any]:
        return creator(self._aggregator)

    def lift(self, values: Column) -> Column:
        return objects.tuples([objects.constant(False, len(values)), values])

    def merge(self, states: Iterable[Any]) -> list[Any]:
        return [(True, self._fold(states))]

    def result(self, states: Iterable[Any]) -> Any:
        return self._aggregator.result(self._fold(states))

    def result_kernel(self, block: PairBlock) -> None:
        return None

    def _fold(self, rows: Iterable[Any]) -> Any:
        add, merge, rows = self._aggregator.add, self._aggregator.merge, iter(rows)
        is_state, first = next(rows)
        state = first if is_state else add(self._create(), first)
        for is_state, item in rows:
            state = merge(state, item) if is_state else add(state, item)
        return state


class OwnResult(Reduction):
    """A built-in reduction whose merged state goes to a subclass's `result`. Merging still uses the kernels."""

    def __init__(self, inner: Reduction, result: Callable[[Any], Any]) -> None:
        self._inner, self._result = inner, result
        self.merges_to_one, self.keeps_first = inner.merges_to_one, inner.keeps_first

    @property
    def needs_input_order(self) -> bool:
        return self._inner.needs_input_order

    def lift(self, values: Column) -> Column:
        return self._inner.lift(values)

    def merge(self, states: Iterable[Any]) -> list[Any]:
        return self._inner.merge(states)

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        return self._inner.merge_kernel(states, ids, groups)

    def result(self, states: Iterable[Any]) -> Any:
        merged = self.merge(states)
        return self._result(merged[0] if self.merges_to_one else merged)

    def result_kernel(self, block: PairBlock) -> None:
        return None
