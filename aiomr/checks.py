"""The one check of the numbers that users give as settings and options."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

from aiomr.errors import UsageError, brief


@dataclass(frozen=True)
class Number:
    """The numbers from `least` to `most`. With `is_whole` they are ints, and with `above` they exclude `least`."""

    least: float = 0
    most: float = math.inf
    is_whole: bool = False
    above: bool = False

    def __str__(self) -> str:
        start = f"above {self.least:g}" if self.above else f"from {self.least:g}"
        end = f" to {self.most:g}" if self.most < math.inf else "" if self.above else " up"
        return f"a {'whole ' * self.is_whole}number {start}{end}"

    def check(self, name: str, value: Any) -> Any:
        """Return the value as a plain int or float, or raise a UsageError that names the option."""
        kind = numbers.Integral if self.is_whole else numbers.Real
        number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
        if not self.least <= number <= self.most or (self.above and number == self.least):
            raise UsageError(f"{name}={brief(value)} will not do: give {self}")
        return int(number) if isinstance(number, numbers.Integral) else float(number)


def check_fields(instance: object, **allowed: Number) -> None:
    """Check the named fields of a frozen dataclass, and store each as a plain int or float."""
    for name, number in allowed.items():
        object.__setattr__(instance, name, number.check(name, getattr(instance, name)))


COUNT = Number(is_whole=True)
POSITIVE_COUNT = Number(1, is_whole=True)
POSITIVE = Number(above=True)
SHARE = Number(most=1)
