"""Choose how an aggregator is run, such that no kernel ever stands in for a method that a subclass has overridden."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiomr.aggregators import builtin, reductions
from aiomr.aggregators.base import Aggregator, overridden
from aiomr.aggregators.custom import Custom, OwnResult
from aiomr.aggregators.reductions import Reduction
from aiomr.aggregators.several import Several

_BUILT_IN: dict[type[Aggregator], Callable[[Any], Reduction]] = {
    builtin.Sum: lambda _: reductions.Sum(),
    builtin.Count: lambda _: reductions.Count(),
    builtin.Mean: lambda _: reductions.Mean(),
    builtin.Min: lambda _: reductions.Min(),
    builtin.Max: lambda _: reductions.Max(),
    builtin.Median: lambda _: reductions.Median(),
    builtin.CountDistinct: lambda _: reductions.CountDistinct(),
    builtin.Associative: lambda given: reductions.Associative(given.fn),
    builtin.Top: lambda given: reductions.Top(given.n, given.key),
    builtin.Aggregates: lambda given: Several({name: reduction_of(each) for name, each in given.members.items()}),
}


def reduction_of(aggregator: Aggregator) -> Reduction:
    base = next((cls for cls in type(aggregator).__mro__ if cls in _BUILT_IN), None)
    if base is None:
        return Custom(aggregator)
    reduction, changed = _BUILT_IN[base](aggregator), overridden(aggregator, base)
    if not changed:
        return reduction
    # These three never build the state that their `result` method takes.
    if changed == {"result"} and base not in (builtin.Median, builtin.CountDistinct, builtin.Aggregates):
        return OwnResult(reduction, aggregator.result)
    return Custom(aggregator)
