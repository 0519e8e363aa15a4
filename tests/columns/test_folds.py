"""A fold that is applied to whole columns must give what calling it gives."""

import math
import operator
import random
from functools import reduce

import numpy as np
import pytest

from aiomr.aggregators.reductions import Associative
from aiomr.columns import objects
from aiomr.columns.collect import to_column

calls = []


def unpacking(a, b):
    (total, (low, high)), (more, (lower, higher)) = a, b
    total += more
    return total, (min(low, lower), max(higher, high))


def by_kernel(fold, groups):
    ids = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    values = to_column(value for group in groups for value in group)
    merged = Associative(fold).merge_kernel(values, ids, len(groups))
    return None if merged is None else objects.to_list(merged)


@pytest.mark.parametrize(
    ("fold", "make"),
    [
        *((fold, lambda number: number()) for fold in (operator.add, min, max, lambda a, b: b + a)),
        (lambda a, b: (a[0] + b[0], a[-1] + b[1]), lambda number: (number(), 1)),
        (unpacking, lambda number: (number(), (number(), number()))),
    ],
)
@pytest.mark.parametrize(
    ("numbers", "is_ordinary"),
    [
        ([1, -7, 2**40], True),
        ([0.1, 1e16, -1e16, 3.3, math.inf], True),
        ([2**62, 5], False),
        ([0.0, -0.0], False),
        ([1.0, 2.0, math.nan], False),
        ([1, 1.0, True], False),
    ],
)
def test_a_kernel_gives_exactly_what_calls_give(fold, make, numbers, is_ordinary):
    rng = random.Random(0)
    groups = [[make(lambda: rng.choice(numbers)) for _ in range(rng.randint(1, 6))] for _ in range(50)]
    found = by_kernel(fold, groups)
    if is_ordinary or found is not None:
        assert repr(found) == repr([reduce(fold, group) for group in groups])


@pytest.mark.parametrize(
    "fold",
    [
        operator.add,  # which joins tuples
        min,  # which compares them whole
        lambda a, b: (a[0] + b[1], a[1] + b[0]),
        lambda a, b: (a[1] + b[1], a[0] + b[0]),
        lambda a, b: (a[0] + a[0], a[1] + b[1]),
        lambda a, b: (a[0] + b[0] + 1, a[1] + b[1]),
        lambda a, b: (a[0] + b[0], a[1]),
        lambda a, b: (a[0] + b[0],),
        lambda a, b: [a[0] + b[0], a[1] + b[1]],
        lambda a, b: (a[0] + b[0], a[1] + b[1]) if a != b else a,
        lambda a, b: ((a[0] + b[0], a[1] + b[1]), a)[a == b],
        lambda a, b: (calls.append(1), (a[0] + b[0], a[1] + b[1]))[1],
        lambda a, b, min=max: (min(a[0], b[0]), a[1] + b[1]),
        eval("lambda a, b: (min(a[0], b[0]), a[1] + b[1])", {"min": operator.mul}),
    ],
)
def test_any_other_fold_is_left_to_be_called(fold):
    assert by_kernel(fold, [[(1, 2), (3, 4)]]) is None
    assert calls == []
