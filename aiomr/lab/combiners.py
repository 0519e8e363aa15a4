"""Test that a job's answer does not depend on how often its combiner runs."""

from __future__ import annotations

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice, pairwise
from typing import Any, TypeAlias

from aiomr.aggregators.base import Aggregator, creator, set_up
from aiomr.aggregators.choosing import reduction_of
from aiomr.checks import Number
from aiomr.columns import keys
from aiomr.errors import TaskFailed, UsageError, brief
from aiomr.formats.memory.items import items
from aiomr.formats.sources import SourceLike, as_source
from aiomr.host.running import Sources
from aiomr.job import Job
from aiomr.lab.agreement import ReferenceOutput
from aiomr.lab.sampling import PLACES, SampledSource
from aiomr.pool import Pool

PairList: TypeAlias = list[tuple[Any, Any]]

_SHUFFLES = 3


@dataclass(frozen=True)
class CombinerCheck:
    """What `check_combiner` found. It is true if the answer never changed, which is evidence but not proof.

    Attributes:
        pairs: How many pairs the sample had.
        keys: How many distinct keys it had.
        problem: What went wrong, or None.
        key: A key whose output differed, if one did.
        expected: That key's values with no combiner.
        found: Its values with the combiner.
    """

    pairs: int
    keys: int
    problem: str | None = None
    key: Any = None
    expected: list[Any] | None = None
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


async def check_combiner(job: Job, source: Sources, *, sample: int = 50_000, pool: Pool | None = None) -> CombinerCheck:
    """Test whether a job's combiner can change its answer. The result is true if it did not; print it to see why.

    A sample of the mapper's pairs is reduced with the combiner left out, applied once, and applied repeatedly to
    uneven, shuffled parts of each key's values. For an aggregator, the states of uneven parts are merged.

    Args:
        job: A job that has a combiner, or whose reducer is an aggregator that combines.
        source: The input, as for `aiomr.run`.
        sample: The most pairs to test with.
        pool: The pool to run on. By default, two workers are started for the check.

    Raises:
        UsageError: If the job has no combiner, or no key in the sample has two values.

    Example:
        check = await aiomr.check_combiner(aiomr.Job(lengths, mean, combiner=mean), "book.txt")
        if not check:
            print(check.problem)
    """
    if not isinstance(job, Job):
        raise UsageError(f"check_combiner takes one aiomr.Job, not {brief(job)}. Check a pipeline job by job")
    if job.active_combiner is None:
        raise UsageError(f"the job {job.name!r} has no combiner to check; give it one with Job(..., combiner=...)")
    sample = Number(2, is_whole=True).check("sample", sample)
    async with AsyncExitStack() as stack:
        pool = pool or await stack.enter_async_context(Pool(workers=2))
        pairs = await _sample_pairs(pool, job, source, sample)
        counts = await asyncio.to_thread(lambda: Counter(keys.encode(key) for key, _ in pairs))
        if len(counts) == len(pairs):
            raise UsageError(
                f"no key has two values among the {len(pairs):,} pairs sampled, so there is nothing to combine. "
                "Raise sample=, or give input in which keys repeat"
            )
        return await _judge(_Trials(pool, job, pairs), partial(CombinerCheck, len(pairs), len(counts)))


async def _sample_pairs(pool: Pool, job: Job, source: Sources, count: int) -> PairList:
    def sampled(given: SourceLike) -> SampledSource:
        return SampledSource(as_source(given).snapshot(), count // PLACES + 1)

    if isinstance(job.mapper, Mapping) and isinstance(source, Mapping):
        source = {name: sampled(each) for name, each in source.items()}
    else:
        source = sampled(source)
    async with await pool.run(Job(job.mapper), source, speculation=False) as result:
        total = int(result.stats.map.records_out)
        return await asyncio.to_thread(_choose, iter(result), total, count)


def _choose(pairs: Iterator[tuple[Any, Any]], total: int, count: int) -> PairList:
    """Take up to `count` of the pairs, in a few unbroken stretches, because those of one key often lie together."""
    if total <= count:
        return list(pairs)
    chosen: PairList = []
    places = min(PLACES, count // 2)
    for _ in range(places):
        chosen += islice(pairs, count // places)
        gap = (total - count) // places
        next(islice(pairs, gap, gap), None)
    return chosen


async def _judge(trials: _Trials, verdict: Callable[..., CombinerCheck]) -> CombinerCheck:
    """Run each trial, and compare its output with that of the first, which has no combiner."""
    reference = None
    for how, trial in trials.each():
        try:
            output = await trial()
        except TaskFailed as error:
            return verdict(f"with the combiner {how}, {error}")
        if reference is None:
            reference = await asyncio.to_thread(ReferenceOutput, output)
        elif differs := await asyncio.to_thread(reference.difference, output):
            problem = (
                f"the key {brief(differs.key)} gives {brief(differs.expected)} with no combiner, "
                f"but {brief(differs.found)} with the combiner {how}"
            )
            return verdict(problem, differs.key, differs.expected, differs.found)
    return verdict()


def _echo(pair: tuple[Any, Any]) -> Iterator[tuple[Any, Any]]:
    yield pair


class _InParts:
    """A reducer that gives each of a few uneven parts of the values its own state, and merges neighbours at random."""

    def __init__(self, aggregator: Aggregator, seed: int) -> None:
        self._aggregator, self._seed = aggregator, seed

    def setup(self) -> None:
        set_up(self._aggregator)
        self._create, self._rng = creator(self._aggregator), random.Random(self._seed)
        self._keeps_order = reduction_of(self._aggregator).needs_input_order

    def __call__(self, key: Any, unread: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        aggregator, rng, values = self._aggregator, self._rng, list(unread)
        if not self._keeps_order:
            rng.shuffle(values)
        cuts = sorted(rng.sample(range(1, len(values)), min(len(values) - 1, self._seed + 1)))
        states = [reduce(aggregator.add, values[a:b], self._create()) for a, b in pairwise([0, *cuts, len(values)])]
        while len(states) > 1:
            at = rng.randrange(len(states) - 1)
            states[at : at + 2] = [aggregator.merge(states[at], states[at + 1])]
        yield key, aggregator.result(states[0])


class _Trials:
    """The ways to apply a combiner. Each runs on real workers, so that the combiner is treated just as in a job."""

    def __init__(self, pool: Pool, job: Job, pairs: PairList) -> None:
        self._pool, self._job, self._pairs = pool, replace(job, mapper=_echo), pairs

    def each(self) -> Iterator[tuple[str, Callable[[], Awaitable[PairList]]]]:
        """Yield a description of each trial, and a function that runs it."""
        yield "left out", partial(self._run, self._job, self._pairs)
        # A real run also enforces the rules, such as keeping the key, that the trials below take for granted.
        yield "applied once, in one map task", partial(self._in_map_tasks, 1)
        combiner = self._job.active_combiner
        if not isinstance(combiner, Aggregator) or reduction_of(combiner).serves_as_combiner:
            yield "applied once, to every key", self._once
            for seed in range(_SHUFFLES):
                yield "applied many times, to uneven parts of the values in another order", partial(self._many, seed)
        else:  # its states are not values, so they cannot be fed back as input
            for seed in range(_SHUFFLES):
                job = Job(_echo, _InParts(combiner, seed))
                yield "merging the states of uneven parts of the values", partial(self._run, job, self._pairs)
        yield "applied in each of five map tasks", partial(self._in_map_tasks, 5)

    async def _in_map_tasks(self, count: int) -> PairList:
        return await self._run(self._job, self._pairs, combine=True, split_size=len(self._pairs) // count + 1)

    async def _once(self) -> PairList:
        return await self._run(self._job, await self._combine(self._pairs))

    async def _many(self, seed: int) -> PairList:
        most, some, raw = await asyncio.to_thread(_divide_unevenly, self._pairs, seed)
        combined = await self._combine(await self._combine(most) + await self._combine(some))
        return await self._run(self._job, raw + combined if seed % 2 else combined + raw)

    async def _combine(self, pairs: PairList) -> PairList:
        # As the reducer, it runs exactly once on each key.
        return await self._run(Job(_echo, self._job.active_combiner), pairs)

    async def _run(
        self, job: Job, pairs: PairList, *, combine: bool = False, split_size: int | None = None
    ) -> PairList:
        running = self._pool.run(job, items(pairs), combine=combine, split_size=split_size, speculation=False)
        async with await running as result:
            return await asyncio.to_thread(list, result)


def _divide_unevenly(pairs: PairList, seed: int) -> tuple[PairList, PairList, PairList]:
    """Shuffle the pairs, and divide each key's values into a large part, a small part and a single value.

    Equal parts would hide a common mistake: a mean of their means is the true mean.
    """
    rng, seen = random.Random(seed), Counter[bytes]()
    parts: tuple[PairList, PairList, PairList] = ([], [], [])
    opening = (0, 2, 0, 1)  # the parts that get a key's first four values
    for pair in rng.sample(pairs, len(pairs)):
        earlier = seen[name := keys.encode(pair[0])]
        seen[name] += 1
        parts[opening[earlier] if earlier < len(opening) else rng.random() < 0.3].append(pair)
    return parts
