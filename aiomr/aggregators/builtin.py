"""The built-in aggregators, as users see them.

The four methods of each are what a subclass builds on. Unless one is overridden, the engine runs the equivalent in
`reductions`, which works on whole columns.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from aiomr.aggregators import reductions
from aiomr.aggregators.base import Aggregator, check_methods, creator, set_up
from aiomr.checks import POSITIVE_COUNT
from aiomr.columns import keys
from aiomr.columns.arithmetic import divide, summable, total
from aiomr.errors import UsageError, brief


def _plus(a: Any, b: Any) -> Any:
    """Add two sums. The 0 that a sum starts from cannot be added to a tuple or a timedelta."""
    return b if type(a) is int and a == 0 else a if type(b) is int and b == 0 else total([a, b])


@dataclass(frozen=True)
class Sum(Aggregator):
    """A reducer that adds up each key's values. It can also be the combiner of another reducer.

    Ints and Decimals are added exactly, tuples field by field, and other types with `+`. Text and None are refused.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Sum())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 6, 'odd': 15}
    """

    def create(self) -> Any:
        return 0

    def add(self, state: Any, value: Any) -> Any:
        return _plus(state, summable(value))

    def merge(self, a: Any, b: Any) -> Any:
        return _plus(a, b)


@dataclass(frozen=True)
class Count(Sum):
    """A reducer that counts each key's values, whatever they are.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Count())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 2, 'odd': 3}
    """

    def add(self, state: Any, value: Any) -> Any:
        return state + 1


@dataclass(frozen=True)
class Mean(Aggregator):
    """A reducer that gives the sum of each key's values divided by their count. It takes what `Sum` takes.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Mean())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 3.0, 'odd': 5.0}
    """

    def create(self) -> Any:
        return 0, 0

    def add(self, state: Any, value: Any) -> Any:
        return _plus(state[0], summable(value)), state[1] + 1

    def merge(self, a: Any, b: Any) -> Any:
        return _plus(a[0], b[0]), a[1] + b[1]

    def result(self, state: Any) -> Any:
        return divide(*state)


class _Empty(enum.Enum):
    """The state before the first value. None could be a value, and an Enum stays itself when it is pickled."""

    STATE = enum.auto()


class _Pairwise(Aggregator):
    """The base of the aggregators whose state is itself a value."""

    def create(self) -> Any:
        return _Empty.STATE

    def add(self, state: Any, value: Any) -> Any:
        return self.merge(state, value) if state is not _Empty.STATE else value

    def merge(self, a: Any, b: Any) -> Any:
        return b if a is _Empty.STATE else a if b is _Empty.STATE else self._of_two(a, b)

    def result(self, state: Any) -> Any:
        return None if state is _Empty.STATE else state  # a subclass's `add` may have passed over every value

    def _of_two(self, a: Any, b: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Min(_Pairwise):
    """A reducer that gives each key's smallest value. It can also be the combiner of another reducer.

    If any value is or contains NaN, NaT or `pandas.NA`, the result is the first such value.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Min())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 2, 'odd': 1}
    """

    def _of_two(self, a: Any, b: Any) -> Any:
        return reductions.Min().result([a, b])


@dataclass(frozen=True)
class Max(_Pairwise):
    """A reducer that gives each key's largest value. It can also be the combiner of another reducer.

    If any value is or contains NaN, NaT or `pandas.NA`, the result is the first such value.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Max())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 4, 'odd': 11}
    """

    def _of_two(self, a: Any, b: Any) -> Any:
        return reductions.Max().result([a, b])


@dataclass(frozen=True)
class Associative(_Pairwise):
    """A reducer that merges each key's values two at a time. It can also be the combiner of another reducer.

    Args:
        fn: Takes two values and returns one. It must be associative and commutative, because it is also applied to
            partial results. It is not called for a key that has one value.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Associative(lambda a, b: a * b))
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 8, 'odd': 33}
    """

    fn: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"Associative takes a function of two values, not {brief(self.fn)}")

    def _of_two(self, a: Any, b: Any) -> Any:
        return self.fn(a, b)


@dataclass(frozen=True)
class Top(Aggregator):
    """A reducer that gives a list of each key's largest values, the largest first.

    NaN and NaT count as larger than any other value.

    Args:
        n: The most values to give for a key. It must be at least 1.
        key: `key(value)` returns what to compare in place of the value. Ties keep their input order, and the values
            themselves are never compared.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Top(2))
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': [4, 2], 'odd': [11, 3]}
    """

    n: int
    key: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", POSITIVE_COUNT.check("Top's n", self.n))
        if self.key is not None and (not callable(self.key) or inspect.iscoroutinefunction(self.key)):
            raise UsageError(f"Top's key must be a plain function of one value, not {brief(self.key)}")

    def create(self) -> Any:
        return []

    def add(self, state: Any, value: Any) -> Any:
        return self.merge(state, [value])

    def merge(self, a: Any, b: Any) -> Any:
        return reductions.Top(self.n, self.key).merge([*a, *b])


@dataclass(frozen=True)
class Median(Aggregator):
    """A reducer that gives the exact median of each key's values, as `statistics.median` does.

    It takes ints, floats, Decimals or timedeltas, and gives NaN if any value is NaN. It has no combiner, so every value
    goes through the shuffle. A key's values need not fit in memory.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], aiomr.Median())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 3.0, 'odd': 3}
    """

    def create(self) -> Any:
        return []

    def add(self, state: Any, value: Any) -> Any:
        state.append(reductions.for_median(summable(value)))
        return state

    def merge(self, a: Any, b: Any) -> Any:
        a.extend(b)
        return a

    def result(self, state: Any) -> Any:
        return reductions.Median().result(state) if state else None


@dataclass(frozen=True)
class CountDistinct(Aggregator):
    """A reducer that counts each key's distinct values exactly. They need not fit in memory.

    It takes the values that could be keys, and tells them apart in the same way: `1`, `1.0` and `True` are one value,
    all NaNs are one value, and None counts.

    Example:
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n > 2)], aiomr.CountDistinct())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 2, 'odd': 2}
    """

    def create(self) -> Any:
        return {}

    def add(self, state: Any, value: Any) -> Any:
        state.setdefault(keys.encode(value), value)
        return state

    def merge(self, a: Any, b: Any) -> Any:
        for name, value in b.items():
            a.setdefault(name, value)
        return a

    def result(self, state: Any) -> Any:
        return len(state)


class Aggregates(Aggregator):
    """A reducer that runs several aggregators over each key's values in one pass, and gives a dict of their results.

    Args:
        **members: The aggregators, built-in or your own, each under the name that its result will have.

    Example:
        >>> both = aiomr.Aggregates(n=aiomr.Count(), most=aiomr.Max())
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], both)
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': {'n': 2, 'most': 4}, 'odd': {'n': 3, 'most': 11}}
    """

    def __init__(self, /, **members: Aggregator) -> None:
        if not members:
            raise UsageError("Aggregates needs at least one aggregator, as in Aggregates(n=aiomr.Count())")
        for name, member in members.items():
            if not isinstance(member, Aggregator):
                hint = f"; pass an instance, as in {member.__name__}()" if inspect.isclass(member) else ""
                raise UsageError(f"{name}= of Aggregates must be an aggregator, not {brief(member)}{hint}")
            check_methods(member)
        self.members = members

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={each!r}' for name, each in self.members.items())})"

    def setup(self) -> None:
        for member in self.members.values():
            set_up(member)

    def create(self) -> Any:
        return {name: creator(member)() for name, member in self.members.items()}

    def add(self, state: Any, value: Any) -> Any:
        # Each member has its own copy of the value, which it may keep as its state and then change.
        return {name: member.add(state[name], deepcopy(value)) for name, member in self.members.items()}

    def merge(self, a: Any, b: Any) -> Any:
        return {name: member.merge(a[name], b[name]) for name, member in self.members.items()}

    def result(self, state: Any) -> Any:
        return {name: member.result(state[name]) for name, member in self.members.items()}
