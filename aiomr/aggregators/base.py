"""The base of all aggregators, and the check that a user's subclass is complete."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

from aiomr.errors import UsageError

METHODS = {"create": (), "add": ("state", "value"), "merge": ("a", "b"), "result": ("state",)}


class Aggregator:
    """The base of reducers that fold each key's values into a *state*, and so can combine on the map side.

    A subclass defines `create`, `add` and `merge`, and `result` unless the state itself is the result. The answer must
    not depend on where a key's values are cut into parts, which `aiomr.check_combiner` tests. Values and states come in
    input order. A state can be anything picklable, and `add` and `merge` may change it in place before returning it.
    An optional `setup()` runs at the start of each task.

    Example:
        >>> class Spread(aiomr.Aggregator):
        ...     def create(self):
        ...         return float("inf"), float("-inf")
        ...     def add(self, state, value):
        ...         return self.merge(state, (value, value))
        ...     def merge(self, a, b):
        ...         return min(a[0], b[0]), max(a[1], b[1])
        ...     def result(self, state):
        ...         return state[1] - state[0]
        >>> job = aiomr.Job(lambda n: [("odd" if n % 2 else "even", n)], Spread())
        >>> aiomr.run_sync(job, aiomr.items([1, 2, 3, 4, 11]), partitions=1).to_dict()
        {'even': 2, 'odd': 10}
    """

    def create(self) -> Any:
        """Return a new state, which stands for no values."""
        raise NotImplementedError

    def add(self, state: Any, value: Any) -> Any:
        """Return the state with one more value in it."""
        raise NotImplementedError

    def merge(self, a: Any, b: Any) -> Any:
        """Return a state that stands for the values of `a`, followed by those of `b`."""
        raise NotImplementedError

    def result(self, state: Any) -> Any:
        """Return a key's result, given the state that stands for all its values."""
        return state

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def set_up(aggregator: Aggregator) -> None:
    getattr(aggregator, "setup", lambda: None)()


def creator(aggregator: Aggregator) -> Callable[[], Any]:
    """Return a function that makes a new state, even if `create` returns the same list, set or dict every time."""
    state = aggregator.create()
    try:
        hash(state)  # such a state is immutable, or is a marker that must keep its identity
    except TypeError:
        if aggregator.create() is state:
            return partial(deepcopy, state)
    return aggregator.create


def overridden(aggregator: Aggregator, base: type[Aggregator]) -> set[str]:
    """Return the names of the methods that the aggregator does not take from `base`."""
    return {name for name in METHODS if getattr(getattr(aggregator, name), "__func__", None) is not getattr(base, name)}


def check_methods(aggregator: Aggregator) -> None:
    """Refuse an aggregator with a method that is missing, or that could not work. Small inputs may never call it."""
    owner, defined = type(aggregator).__name__, overridden(aggregator, Aggregator)
    for name, arguments in METHODS.items():
        method, form = getattr(aggregator, name), f"{name}({', '.join(('self', *arguments))})"
        if not callable(method) or (name not in defined and name != "result"):
            raise UsageError(f"the aggregator {owner} has no {name} method; define {form}")
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise UsageError(f"{owner}.{name} cannot be async; make it a plain method")
        if inspect.isgeneratorfunction(method):
            raise UsageError(f"{owner}.{name} must return its answer, not yield it")
        try:
            inspect.signature(method, follow_wrapped=False).bind(*arguments)
        except ValueError:  # some built-in functions have no signature
            pass
        except TypeError:
            raise UsageError(f"{owner}.{name} has the wrong arguments; define it as {form}") from None
        if name in ("add", "merge") and _returns_only_none(method):
            raise UsageError(f"{owner}.{name} returns nothing; it must return the state, even one changed in place")


def _returns_only_none(function: Any) -> bool:
    if not hasattr(function, "__code__"):
        return False
    are_none = [
        last.argval is None
        if last.opname == "RETURN_CONST"
        else before.opname == "LOAD_CONST" and before.argval is None and not last.is_jump_target
        for before, last in pairwise(dis.get_instructions(function.__code__))
        if last.opname in ("RETURN_CONST", "RETURN_VALUE")
    ]
    return bool(are_none) and all(are_none)
