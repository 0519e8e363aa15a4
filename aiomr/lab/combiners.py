"""Test that a job's answer does not depend on how often its combiner runs."""

from __future__ import annotations

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from aiomr.aggregators import Aggregator
from aiomr.columns import keys
from aiomr.errors import TaskFailed, UsageError, brief
from aiomr.formats.memory.items import items
from aiomr.formats.sources import as_source
from aiomr.job import Job
from aiomr.lab.agreement import Reference
from aiomr.lab.model import check
from aiomr.lab.sampling import PLACES, Sample
from aiomr.pool import Pool

Pairs: TypeAlias = list[tuple[Any, Any]]

_SHUFFLES = 3


@dataclass(frozen=True)
class CombinerCheck:
    """True if the answer never changed. That is evidence from a sample, not a proof."""

    pairs: int  # in the sample
    keys: int
    problem: str | None = None
    key: Any = None  # one whose output differs
    expected: list[Any] | None = None  # its values with no combiner
    found: list[Any] | None = None

    def __bool__(self) -> bool:
        return self.problem is None

    def __repr__(self) -> str:
        if self.problem:
            return f"The combiner is not safe: {self.problem}"
        return (
            "The combiner left the answer unchanged, applied zero, one and many times "
            f"to {self.pairs:,} pairs with {self.keys:,} keys."
        )


async def check_combiner(job: Job, source: Any, *, sample: int = 50_000, pool: Pool | None = None) -> CombinerCheck:
    """Reduce up to `sample` of the mapper's pairs, with the combiner applied zero, one and many times."""
    if not isinstance(job, Job):
        raise UsageError(f"check_combiner takes one aiomr.Job, not {brief(job)}. Check a pipeline job by job")
    if job.active_combiner is None:
        raise UsageError(f"the job {job.name!r} has no combiner to check; give it one with Job(..., combiner=...)")
    check("sample", sample, 2, whole=True)
    async with AsyncExitStack() as stack:
        pool = pool or await stack.enter_async_context(Pool(workers=2))
        pairs = await _draw(pool, job, source, sample)
        counts = await asyncio.to_thread(lambda: Counter(keys.encode(key) for key, _ in pairs))
        if len(counts) == len(pairs):
            raise UsageError(
                f"no key has two values among the {len(pairs):,} pairs sampled, so there is nothing to combine. "
                "Raise sample=, or give input in which keys repeat"
            )
        return await _judge(_Trials(pool, job, pairs), partial(CombinerCheck, len(pairs), len(counts)))


async def _draw(pool: Pool, job: Job, source: Any, count: int) -> Pairs:
    def sampled(given: Any) -> Sample:
        return Sample(as_source(given).snapshot(), count // PLACES + 1)

    is_named = isinstance(job.mapper, Mapping) and isinstance(source, Mapping)
    source = {name: sampled(each) for name, each in source.items()} if is_named else sampled(source)
    async with await pool.run(Job(job.mapper), source, speculation=False) as result:
        total = int(result.stats.map.records_out)
        return await asyncio.to_thread(_choose, iter(result), total, count)


def _choose(pairs: Iterator[tuple[Any, Any]], total: int, count: int) -> Pairs:
    """Unbroken stretches, because the pairs of one key often lie together."""
    if total <= count:
        return list(pairs)
    chosen: Pairs = []
    for _ in range(PLACES):
        chosen += islice(pairs, count // PLACES or 1)
        gap = (total - count) // PLACES
        next(islice(pairs, gap, gap), None)
    return chosen


async def _judge(trials: _Trials, verdict: Callable[..., CombinerCheck]) -> CombinerCheck:
    reference = None
    for how, trial in trials.each():
        try:
            output = await trial()
        except TaskFailed as error:
            return verdict(f"with the combiner {how}, {error}")
        if reference is None:
            reference = await asyncio.to_thread(Reference, output)
        elif differs := await asyncio.to_thread(reference.difference, output):
            problem = (
                f"the key {brief(differs.key)} gives {brief(differs.expected)} with no combiner, "
                f"but {brief(differs.found)} with the combiner {how}"
            )
            return verdict(problem, differs.key, differs.expected, differs.found)
    return verdict()


def _echo(pair: tuple[Any, Any]) -> Iterator[tuple[Any, Any]]:
    yield pair


class _Trials:
    """Each runs on real workers, so a combiner of any kind is treated just as in a job."""

    def __init__(self, pool: Pool, job: Job, pairs: Pairs) -> None:
        self._pool, self._job, self._pairs = pool, replace(job, mapper=_echo), pairs

    def each(self) -> Iterator[tuple[str, Callable[[], Awaitable[Pairs]]]]:
        yield "left out", partial(self._run, self._job, self._pairs)
        # A real run also enforces the rules, such as keeping the key, that the trials below take for granted.
        yield "applied once, in one map task", partial(self._in_map_tasks, 1)
        combiner = self._job.active_combiner
        if not isinstance(combiner, Aggregator) or combiner.serves_as_combiner:  # else its states are not values
            yield "applied once, to every key", self._once
            for seed in range(_SHUFFLES):
                yield "applied many times, to uneven parts of the values in another order", partial(self._many, seed)
        yield "applied in each of five map tasks", partial(self._in_map_tasks, 5)

    async def _in_map_tasks(self, count: int) -> Pairs:
        return await self._run(self._job, self._pairs, combine=True, split_size=len(self._pairs) // count + 1)

    async def _once(self) -> Pairs:
        return await self._run(self._job, await self._combine(self._pairs))

    async def _many(self, seed: int) -> Pairs:
        most, some, raw = await asyncio.to_thread(_deal, self._pairs, seed)
        combined = await self._combine(await self._combine(most) + await self._combine(some))
        return await self._run(self._job, raw + combined if seed % 2 else combined + raw)

    async def _combine(self, pairs: Pairs) -> Pairs:
        # As the reducer, it runs exactly once on each key.
        return await self._run(Job(_echo, self._job.active_combiner), pairs)

    async def _run(self, job: Job, pairs: Pairs, *, combine: bool = False, split_size: int | None = None) -> Pairs:
        running = self._pool.run(job, items(pairs), combine=combine, split_size=split_size, speculation=False)
        async with await running as result:
            return await asyncio.to_thread(list, result)


def _deal(pairs: Pairs, seed: int) -> tuple[Pairs, Pairs, Pairs]:
    """Share out each key's values. Even shares would hide a mean of means, so the last gets only one."""
    rng, seen = random.Random(seed), Counter[bytes]()
    hands: tuple[Pairs, Pairs, Pairs] = ([], [], [])
    opening = (0, 2, 0, 1)
    for pair in rng.sample(pairs, len(pairs)):
        earlier = seen[name := keys.encode(pair[0])]
        seen[name] += 1
        hands[opening[earlier] if earlier < len(opening) else rng.random() < 0.3].append(pair)
    return hands
