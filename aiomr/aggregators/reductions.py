"""How the engine runs the built-in aggregators.

Each is defined by plain Python (`merge` and `result`), which handles any type. Kernels do the same for whole
columns of numbers, and return None to leave anything else, or any risk of overflow, to Python.
"""

from __future__ import annotations

import heapq
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import reduce
from itertools import chain, islice, pairwise
from typing import Any, ClassVar

import numpy as np

from aiomr.columns import arrays, folds, foreign, keys, objects
from aiomr.columns.arithmetic import UNORDERED, divide, rank, summable, total
from aiomr.columns.arrays import BOOL, FLOAT, INT, Column, Vector
from aiomr.columns.collect import to_column
from aiomr.errors import UsageError, brief
from aiomr.shuffle import order
from aiomr.shuffle.block import PairBlock


class Reduction:
    """An aggregator in the form that the engine runs, which works on columns of states.

    The map task turns each value into a *state*, which is a partial result, such as a sum and a count for `Mean`.
    States go through the shuffle, are merged on the way, and give the result in the reduce task.
    """

    # Whether states can be merged before the reduce task.
    combines: bool = True
    # Whether it can be the combiner of a user's reducer, which is so only if its states are ordinary values.
    serves_as_combiner: bool = False
    # Whether it orders the values itself. If so, a group that is too large for memory is sorted on disk and
    # given to `result_of_sorted`.
    needs_sorted_values: bool = False

    # Whether `merge` always leaves a single state.
    merges_to_one: bool = True
    # Whether it keeps the first of equal values, so that their order matters if they differ, as 1 and 1.0 do.
    keeps_first: bool = False

    @property
    def needs_input_order(self) -> bool:
        """Whether states must meet in input order. If so, a cluster's nodes do not merge their map output."""
        return False

    def lift(self, values: Column) -> Column:
        """Turn each value into a state."""
        return values

    def merge(self, states: Iterable[Any]) -> list[Any]:
        """Merge one key's states into fewer that stand for the same values."""
        raise NotImplementedError

    def result(self, states: Iterable[Any]) -> Any:
        """Return the result for all the states of one key."""
        return self.merge(states)[0]

    def result_of_sorted(self, columns: Iterator[Column], count: int) -> Any:
        """Return the result for `count` states that come in order. Only used with `needs_sorted_values`."""
        raise NotImplementedError

    def thin_kernel(self, block: PairBlock) -> tuple[Column, Vector] | None:
        """Drop the states that cannot affect a result. Returns those that are left, and how many each group has."""
        return None

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        """Merge a column of states into one for each group. `ids` gives the group of each state."""
        return None

    def result_kernel(self, block: PairBlock) -> Column | None:
        """Return the result for each group of a block."""
        if block.bounds is None:
            return block.values
        return self.merge_kernel(block.values, block.per_value(np.arange(len(block))), len(block))


def _numbers(values: Column) -> Column:
    if values.type in (INT, FLOAT):
        return values
    if values.type == BOOL:
        return values.cast(INT)
    if objects.class_of(values) is tuple:
        return objects.tuples([_numbers(field) for field in objects.fields(values)])
    return to_column(map(summable, objects.iterate(values)))


def _magnitude(numbers: Vector) -> int:
    return max(-int(numbers.min(initial=0)), int(numbers.max(initial=0)))


class Sum(Reduction):
    """A state is a sum."""

    serves_as_combiner = True

    def lift(self, values: Column) -> Column:
        return _numbers(values)

    def merge(self, states: Iterable[Any]) -> list[Any]:
        return [total(states)]

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        if objects.class_of(states) is tuple:
            sums = [self.merge_kernel(field, ids, groups) for field in objects.fields(states)]
            return None if any(each is None for each in sums) else objects.tuples(sums)
        if states.type not in (INT, FLOAT):
            return None
        numbers = arrays.to_numpy(states)
        if states.type == INT and _magnitude(numbers) * len(numbers) >= 2**63:
            return None
        totals = np.full(groups, -0.0, numbers.dtype)  # unlike 0.0, it leaves every float as it is
        with np.errstate(all="ignore"):
            np.add.at(totals, ids, numbers)
        return arrays.from_numpy(totals)


class Count(Sum):
    """A state is a count."""

    serves_as_combiner = False

    def lift(self, values: Column) -> Column:
        return objects.constant(1, len(values))


class Mean(Sum):
    """A state is a sum and a count."""

    serves_as_combiner = False

    def lift(self, values: Column) -> Column:
        return objects.tuples([_numbers(values), objects.constant(1, len(values))])

    def result(self, states: Iterable[Any]) -> Any:
        return divide(*total(states))

    def result_kernel(self, block: PairBlock) -> Column | None:
        merged = super().result_kernel(block)
        if merged is None or objects.class_of(merged) is not tuple or merged.field(0).type not in (INT, FLOAT):
            return None
        totals, counts = map(arrays.to_numpy, objects.fields(merged))
        return None if totals.dtype == np.int64 and _magnitude(totals) > 2**53 else arrays.from_numpy(totals / counts)


class _Extreme(Reduction):
    """The base of Min and Max.

    The first NaN or NaT wins, whereas with Python's own `min` and `max` the result would depend on the order of the
    values.
    """

    serves_as_combiner = keeps_first = True
    _beats: ClassVar[Callable[[Any, Any], Any]]
    _ufunc: ClassVar[np.ufunc]

    def merge(self, states: Iterable[Any]) -> list[Any]:
        beats, best, best_rank = type(self)._beats, None, UNORDERED
        for state in states:
            if (state_rank := rank(state)) is UNORDERED:
                return [state]
            if best_rank is UNORDERED or beats(state_rank, best_rank):
                best, best_rank = state, state_rank
        return [best]

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        if states.type not in arrays.DTYPES:
            return None
        numbers = arrays.to_numpy(states)
        if states.type == FLOAT and np.signbit(numbers[numbers == 0]).any():
            return None  # of 0.0 and -0.0, the first must win
        best = np.empty(groups, numbers.dtype)
        best[ids] = numbers
        with np.errstate(invalid="ignore"):
            self._ufunc.at(best, ids, numbers)
        return arrays.from_numpy(best, states.type)


class Min(_Extreme):
    """A state is the smallest value so far."""

    _beats = operator.lt
    _ufunc = np.minimum


class Max(_Extreme):
    """A state is the largest value so far."""

    _beats = operator.gt
    _ufunc = np.maximum


@dataclass(frozen=True)
class Associative(Reduction):
    """A state is what `fn` has returned."""

    fn: Callable[[Any, Any], Any]
    serves_as_combiner = True

    def merge(self, states: Iterable[Any]) -> list[Any]:
        return [reduce(self.fn, states)]

    def merge_kernel(self, states: Column, ids: Vector, groups: int) -> Column | None:
        operations = folds.operations_of(self.fn, states)
        return None if operations is None else _apply_to_fields(operations, states, ids, groups)


def _apply_to_fields(operations: folds.Operations, values: Column, ids: Vector, groups: int) -> Column | None:
    if isinstance(operations, tuple):
        fields = [_apply_to_fields(*each, ids, groups) for each in zip(operations, objects.fields(values))]
        return None if any(each is None for each in fields) else objects.tuples(fields)
    if operations == "add":
        return Sum().merge_kernel(values, ids, groups)
    if np.isnan(arrays.to_numpy(values)).any():  # Python's own `min` and `max` do not always let NaN win
        return None
    return (Min() if operations == "min" else Max()).merge_kernel(values, ids, groups)


@dataclass(frozen=True)
class Top(Reduction):
    """A state is a value, and merging keeps the `n` largest."""

    n: int
    key: Callable[[Any], Any] | None = None
    merges_to_one = False
    keeps_first = True

    @property
    def needs_input_order(self) -> bool:
        return self.key is not None

    def merge(self, states: Iterable[Any]) -> list[Any]:
        nans: list[Any] = []
        key = self.key

        def comparable() -> Iterator[Any]:
            for state in states:
                if (state_rank := rank(state if key is None else key(state))) is not UNORDERED:
                    yield state_rank, state
                elif len(nans) < self.n:
                    nans.append(state)

        # Given a key, `nlargest` is stable and compares nothing else.
        largest = heapq.nlargest(self.n, comparable(), operator.itemgetter(0))
        return (nans + [state for _, state in largest])[: self.n]

    def result(self, states: Iterable[Any]) -> Any:
        return self.merge(states)

    def result_kernel(self, block: PairBlock) -> Column | None:
        return None


class Median(Reduction):
    """A state is a value, and none can be dropped."""

    combines = merges_to_one = False
    needs_sorted_values = True

    def lift(self, values: Column) -> Column:
        numbers = _numbers(values)
        return numbers if numbers.type in (INT, FLOAT) else to_column(map(for_median, objects.iterate(numbers)))

    def result(self, states: Iterable[Any]) -> Any:
        values = list(states)
        if any(value != value for value in values):
            return math.nan
        return self._middle(iter(sorted(values, key=rank)), len(values))

    def result_of_sorted(self, columns: Iterator[Column], count: int) -> Any:
        return self._middle(chain.from_iterable(map(objects.iterate, columns)), count)

    def _middle(self, values: Iterator[Any], count: int) -> Any:
        """Return the median of `count` values that come in order, apart from any NaNs."""
        middle = []
        for position, value in enumerate(islice(values, count)):
            if value != value:
                return math.nan
            if (count - 1) // 2 <= position <= count // 2:
                middle.append(value)
        return middle[0] if count % 2 else divide(total(middle), 2)

    def result_kernel(self, block: PairBlock) -> Column | None:
        if block.values.type not in (INT, FLOAT):
            return None
        numbers, bounds, counts = arrays.to_numpy(block.values), block.offsets, block.counts
        if block.values.type == INT and _magnitude(numbers) > 2**52:
            return None
        if len(numbers) > 64 * len(block):
            numbers, edges = numbers.copy(), bounds.tolist()
            for start, stop in pairwise(edges):
                numbers[start:stop].sort()
        else:
            numbers = numbers[order.sort_within(block.per_value(np.arange(len(block))), numbers)]
        low, high, even = numbers[bounds[:-1] + (counts - 1) // 2], numbers[bounds[:-1] + counts // 2], counts % 2 == 0
        with np.errstate(all="ignore"):
            means = (low + high) / 2
        if block.values.type == INT:
            return objects.mixed(even.view(np.int8), [arrays.from_numpy(low[~even]), arrays.from_numpy(means[even])])
        return arrays.from_numpy(np.where(np.isnan(numbers[bounds[1:] - 1]), np.nan, np.where(even, means, low)))


def for_median(value: Any) -> Any:
    if type(value) is int or type(value) is float:
        return value
    if foreign.is_missing(value) or (isinstance(value, Decimal) and value.is_nan()):
        return math.nan
    if not isinstance(value, int | float | np.floating | Decimal | timedelta | np.timedelta64):
        raise UsageError(f"Median() takes ints, floats, Decimals or timedeltas, not {brief(value)}")
    return value


class CountDistinct(Reduction):
    """A state is the sort bytes that a value would have as a key, and merging drops the repeats."""

    merges_to_one = False
    needs_sorted_values = True

    def lift(self, values: Column) -> Column:
        if not keys.is_encodable(values):
            try:
                values = to_column(objects.iterate(values), keys.Use.KEY)
            except UsageError as error:
                raise UsageError(f"CountDistinct() takes only values that could be keys, and {error}") from None
        return keys.canonical(values)

    def thin_kernel(self, block: PairBlock) -> tuple[Column, Vector]:
        distinct, codes, counts = self._distinct(block)
        return arrays.take(distinct, codes), counts

    def result_kernel(self, block: PairBlock) -> Column:
        return arrays.from_numpy(self._distinct(block)[2])

    def _distinct(self, block: PairBlock) -> tuple[Column, Vector, Vector]:
        """Return the block's distinct states, the positions among them of each group's, and how many each group has."""
        coded = block.values.dictionary_encode()
        size = len(coded.dictionary)
        pairs = arrays.distinct(block.per_value(np.arange(len(block))) * size + arrays.to_numpy(coded.indices))
        return coded.dictionary, pairs % size, np.bincount(pairs // size, minlength=len(block))

    def result_of_sorted(self, columns: Iterator[Column], count: int) -> int:
        found, last = 0, None
        for column in filter(len, columns):
            found += len(column.unique()) - (column[0].as_py() == last)
            last = column[-1].as_py()
        return found
