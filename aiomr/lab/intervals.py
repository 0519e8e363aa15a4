"""Confidence intervals for the mean of a few measurements, by Student's t."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import cache


def mean_interval(times: Sequence[float], confidence: float) -> tuple[float, float]:
    """Return the ends of the interval for the mean of some times. Both are NaN if there is only one time."""
    if len(times) < 2:
        return math.nan, math.nan
    mean = statistics.fmean(times)
    margin = critical_t(confidence, len(times) - 1) * statistics.stdev(times) / math.sqrt(len(times))
    return max(mean - margin, 0.0), mean + margin


@cache
def critical_t(confidence: float, freedom: int) -> float:
    """Return the t such that Student's distribution has the share `confidence` between -t and t."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """Return the share between -t and t, where t is sqrt(freedom) * tan(angle). The series is finite and exact."""
    is_odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
