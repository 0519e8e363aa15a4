"""Details of Python, NumPy and pandas that `columns/` relies on, and that their documentation does not promise."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from aiomr import UsageError
from aiomr.columns import arithmetic, foreign, keys


@dataclass(frozen=True, order=True)
class Generated:
    x: float


@dataclass(frozen=True)
class Written:
    x: float

    def __eq__(self, other):
        return True


@dataclass
class Mutable:
    x: float


def test_the_methods_that_dataclass_generates_are_told_from_written_ones():
    assert keys.encode(Generated(1), keys.Use.RANK) < keys.encode(Generated(2), keys.Use.RANK)
    with pytest.raises(UsageError, match="cannot be a key"):
        keys.encode(Written(1))


def test_the_options_of_a_dataclass_can_be_read():
    assert keys.encode(Generated(1)) == keys.encode(Generated(1.0))
    with pytest.raises(UsageError, match="cannot be a key"):
        keys.encode(Mutable(1))
    assert arithmetic.rank(Generated(float("nan"))) is arithmetic.UNORDERED
    assert arithmetic.rank(Mutable(float("nan"))) is not arithmetic.UNORDERED


@pytest.mark.parametrize("value", [pd.NA, pd.NaT, np.ma.masked], ids=str)
def test_missing_values_are_known_by_the_names_of_their_classes(value):
    assert foreign.is_missing(value)
