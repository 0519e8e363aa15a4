"""Time one job under several settings."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import MISSING, dataclass, fields, is_dataclass
from itertools import product
from typing import Any

from aiomr.errors import Error, UsageError, brief
from aiomr.formats.sources import as_output
from aiomr.job import Job, Pipeline
from aiomr.lab import model
from aiomr.lab.agreement import Reference
from aiomr.lab.findings import Comparison, Variant
from aiomr.pool import Pool
from aiomr.result import Result
from aiomr.settings import PoolSettings, RunSettings, divide

MOST_VARIANTS = 256


class OutputsDiffer(Error):
    """Two runs of one job gave different pairs."""


async def compare(
    job: Job | Pipeline, source: Any, *, repeats: int = 3, check: bool = True, pool: Pool | None = None, **settings: Any
) -> Comparison:
    """Run the job with every combination of the settings that are given as lists, `repeats` times each.

    A dict in place of a list names its alternatives. The variants take turns, on warm workers, after one run each
    that is not timed. With `check`, a run whose pairs differ from the first's raises OutputsDiffer.
    """
    model.check("repeats", repeats, 1, whole=True)
    variants = list(_variants(settings))
    async with AsyncExitStack() as stack:
        pools: dict[PoolSettings, Pool] = {}
        entrants = []
        for variant in variants:
            for_pool, for_run = divide(variant.settings)
            RunSettings.parse(for_run)  # a mistake in the last variant should not wait for the others to run
            if pool and for_pool:
                raise UsageError(f"{next(iter(for_pool))}= is a setting of the pool, so leave out either it or pool=")
            if (which := PoolSettings.parse(for_pool)) not in pools:
                pools[which] = pool or Pool(**for_pool)
                if not pool:
                    stack.push_async_callback(pools[which].close)
            entrants.append(_Entrant(variant, pools[which], for_run))
        race = _Race(job, source, stack, check=check)
        for entrant in entrants:
            await race.warm_up(entrant)
        for turn in range(repeats):
            first = turn % len(entrants)  # so that none always follows the same other
            for entrant in entrants[first:] + entrants[:first]:
                await race.time(entrant)
    return Comparison(variants, checked=check)


@dataclass
class _Entrant:
    variant: Variant
    pool: Pool
    options: dict[str, Any]


class _Race:
    def __init__(self, job: Job | Pipeline, source: Any, stack: AsyncExitStack, *, check: bool) -> None:
        self._job, self._source, self._stack, self._check = job, source, stack, check
        self._first: tuple[Variant, Reference] | None = None
        self._written: set[str] = set()

    async def warm_up(self, entrant: _Entrant) -> None:
        """With no `output`, so that there are pairs to check."""
        options: dict[str, Any] = entrant.options | {"output": None}
        result = await entrant.pool.run(self._job, self._source, **options)
        if self._first:
            await self._hold_against_first(entrant.variant, result)
            return
        await self._stack.enter_async_context(result)
        if self._check:
            self._first = entrant.variant, await asyncio.to_thread(Reference, result)

    async def time(self, entrant: _Entrant) -> None:
        options = dict(entrant.options)
        if (output := options.get("output")) is not None:
            if (folder := as_output(output).paths[0]) in self._written:
                options["overwrite"] = True
            self._written.add(folder)
        await entrant.pool.start()  # the run before may have had workers killed
        began = time.perf_counter()
        result = await entrant.pool.run(self._job, self._source, **options)
        entrant.variant.seconds.append(time.perf_counter() - began)
        entrant.variant.histories.append(result.history)
        await self._hold_against_first(entrant.variant, result)

    async def _hold_against_first(self, variant: Variant, result: Result) -> None:
        async with result:
            if not self._first or result.output:
                return
            first, reference = self._first
            if differs := await asyncio.to_thread(reference.difference, result):
                raise OutputsDiffer(
                    f"the runs disagree: the key {brief(differs.key)} has {brief(differs.expected)} with {first}, "
                    f"but {brief(differs.found)} with {variant}. If the job has a combiner, try aiomr.check_combiner. "
                    "If it is meant to be random, pass check=False"
                )


def _variants(settings: Mapping[str, Any]) -> Iterator[Variant]:
    varied = {name: choices for name, given in settings.items() if (choices := _choices(name, given)) is not None}
    if (count := math.prod(map(len, varied.values()))) > MOST_VARIANTS:
        raise UsageError(f"those settings make {count:,} combinations, and the limit is {MOST_VARIANTS}")
    for chosen in product(*varied.values()):
        labels = {name: label for name, (label, _) in zip(varied, chosen)}
        yield Variant(labels, {**settings, **{name: value for name, (_, value) in zip(varied, chosen)}})


def _choices(name: str, given: Any) -> list[tuple[str, Any]] | None:
    """A setting's alternatives with their labels, if it has any. A tuple of faults is one value."""
    if not isinstance(given, Mapping | list | range | tuple) or (name == "faults" and isinstance(given, tuple)):
        return None
    if not 0 < len(given) <= MOST_VARIANTS:
        raise UsageError(f"{name}= lists {len(given):,} alternatives; give from 1 to {MOST_VARIANTS}")
    if isinstance(given, Mapping):
        return [(str(label), value) for label, value in given.items()]
    return [(_label(value), value) for value in given]


def _label(value: Any) -> str:
    """Such as `Speculation(policy=Late())`, with the defaults left out."""
    if isinstance(value, list | tuple):
        return " + ".join(map(_label, value)) or "None"
    if not is_dataclass(value):
        return getattr(value, "__name__", None) or str(value)
    given = [each for each in fields(value) if each.default is MISSING or each.default != getattr(value, each.name)]
    return f"{type(value).__name__}({', '.join(f'{each.name}={_label(getattr(value, each.name))}' for each in given)})"
