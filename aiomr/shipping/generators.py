"""Reseeds random generators, whose copies would otherwise draw the same numbers in every task."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=256)
def _is_generator_type(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")  # NumPy loads it only when it is first used
    return issubclass(kind, random.Random) or (
        numpy is not None
        and issubclass(kind, (numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence))
    )


is_generator_type: Callable[[type], bool] = _is_generator_type  # mypy does not take a class for Hashable


def reseed_libraries() -> None:
    """Give the global generators fresh entropy, whatever an earlier task has seeded them with."""
    for name in ("random", "numpy.random", "torch"):
        if name in sys.modules:
            sys.modules[name].seed()


class GeneratorCopy:
    """A worker's copy of one of the user's random generators."""

    def __init__(self, generator: Any) -> None:
        self._generator = getattr(generator, "bit_generator", generator)
        self._first_state = self._generator.__reduce__()[2]

    def rewind(self) -> None:
        """Go back to the state that the host sent. A generator in a broadcast is used by many tasks."""
        self._generator.__setstate__(self._first_state)

    def diverge(self, task: str) -> None:
        """Reseed from the generator's state and `task` alone, so that tasks differ but a retry draws the same."""
        generator = self._generator
        is_seeded_when_made = hasattr(generator, "spawn")  # NumPy's: only `__init__` also reseeds what they spawn
        if hasattr(generator, "generate_state"):
            drawn = generator.generate_state(8).tolist()
        else:
            drawn = [generator.random_raw() if is_seeded_when_made else generator.random() for _ in range(4)]
        seed = hashlib.sha256(f"{task} {drawn}".encode()).digest()
        if is_seeded_when_made:
            generator.__init__(list(seed))
        else:
            generator.seed(seed if isinstance(generator, random.Random) else list(seed))
