"""`-reducer aggregate`: each key names how its values are to be reduced, as in `LongValueSum:word`."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce

from aiomr.errors import InputError, brief
from aiomr.hadoop.java import as_long, float_text, string_order


def _total(numbers: Iterator[float]) -> float:
    return reduce(operator.add, numbers, 0.0)  # from Python 3.12, `sum` rounds differently from Java


def _histogram(values: Iterator[str]) -> str:
    """Give the number of distinct items, then the minimum, median, maximum, mean and deviation of their counts."""
    totals: Counter[str] = Counter()
    for value in values:
        item, _, count = value.rpartition("\t") if "\t" in value else (value, "", "1")
        totals[item] += int(count)
    counts = sorted(totals.values())
    mean = sum(counts) / len(counts)
    deviation = math.sqrt(_total((count - mean) * (count - mean) for count in counts) / len(counts))
    figures = len(counts), counts[0], counts[len(counts) // 2], counts[-1], float_text(mean), float_text(deviation)
    return "\t".join(map(str, figures))


_AGGREGATORS: dict[str, Callable[[Iterator[str]], object]] = {
    "LongValueSum": lambda values: as_long(sum(map(int, values))),
    "LongValueMax": lambda values: max(map(int, values)),
    "LongValueMin": lambda values: min(map(int, values)),
    "StringValueMax": lambda values: max(values, key=string_order),
    "StringValueMin": lambda values: min(values, key=string_order),
    "DoubleValueSum": lambda values: float_text(_total(map(float, values))),
    "UniqValueCount": lambda values: len(set(values)),
    "ValueHistogram": _histogram,
}
_BY_LOWER_CASE = {name.lower(): aggregator for name, aggregator in _AGGREGATORS.items()}


def aggregate(key: str, values: Iterator[str]) -> Iterator[tuple[str, str]]:
    kind, colon, name = key.partition(":")
    aggregator = _BY_LOWER_CASE.get(kind.lower())
    if aggregator is None or not colon:
        raise InputError(
            f"the mapper printed the key {brief(key)}, but -reducer aggregate takes TYPE:KEY, "
            f"where TYPE is one of {', '.join(_AGGREGATORS)}"
        )
    try:
        reduced = aggregator(values)
    except ValueError as error:
        raise InputError(f"{kind} takes numbers, but the mapper printed something else ({error})") from None
    yield name, str(reduced)
