"""Time jobs, real or simulated, on several inputs and under several settings."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import MISSING, dataclass, fields, is_dataclass
from itertools import islice, product
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack

from aiomr.checks import COUNT, POSITIVE_COUNT, Number
from aiomr.errors import Error, UsageError, brief
from aiomr.faults import Fault
from aiomr.formats.base import Format
from aiomr.formats.sources import as_output
from aiomr.history import History, Progress
from aiomr.host.running import Sources
from aiomr.job import Chainable
from aiomr.lab.agreement import ReferenceOutput
from aiomr.lab.findings import Comparison, Variant
from aiomr.lab.simulation import Workload, simulate
from aiomr.pool import Pool
from aiomr.result import Result
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import DaskClient, Options, PoolSettings, RunSettings, divide, documents

MOST_VARIANTS = 256
MOST_SEEDS = 10_000

_SIMULATED_SETTINGS = ("workers", "speculation", "faults", "max_attempts", "task_timeout")

T = TypeVar("T")
Varied: TypeAlias = T | Sequence[T] | Mapping[str, T]  # one value, a list of alternatives, or a dict that names them


class VariedOptions(TypedDict, total=False):
    """The keywords of `compare`, for type checkers and editors. A test checks that they match those of `run`."""

    output: Varied[str | os.PathLike[str] | Format | None]
    overwrite: Varied[bool]
    checkpoint: Varied[str | os.PathLike[str] | None]
    limit: Varied[int | None]
    partitions: Varied[int | None]
    split_size: Varied[int | str | None]
    combine: Varied[bool]
    shuffle_codec: Varied[str | None]
    speculation: Varied[bool | Speculation]
    max_attempts: Varied[int]
    task_timeout: Varied[float | None]
    skip_bad_records: Varied[int]
    concurrency: Varied[int]
    name: Varied[str | None]
    priority: Varied[float]
    max_workers: Varied[int | None]
    memory_limit: Varied[int | str | None]
    faults: Varied[Fault | Sequence[Fault] | None]
    progress: Varied[bool | Callable[[Progress], object] | None]
    workers: Varied[int | None]
    worker_memory: Varied[int | str]
    scratch: Varied[str | os.PathLike[str] | None]
    worker_timeout: Varied[float | None]
    backend: Varied[str | DaskClient]
    start_method: Varied[str]


class OutputsDiffer(Error):
    """Two runs of one job gave different pairs."""


@documents(Options)
async def compare(
    job: Chainable | Workload | History | Mapping[str, Chainable] | Mapping[str, Workload | History],
    source: Sources | None = None,
    *,
    sources: Mapping[str, Sources] | None = None,
    repeats: int | None = None,
    seeds: int | Iterable[int] | None = None,
    confidence: float = 0.95,
    check: bool = True,
    pool: Pool | None = None,
    **settings: Unpack[VariedOptions],
) -> Comparison:
    """Time a job under every combination of the settings that are given as lists, and return a table of the figures.

    Each combination runs once untimed, to warm its workers. Then the combinations take turns.

    Args:
        job: The job or pipeline, an `aiomr.lab.Workload` to simulate, or a History to replay. A dict names several.
        source: The input, as for `aiomr.run`. Every run reads it, so it cannot be a one-shot iterator.
        sources: Several inputs to compare, by name, in place of `source`.
        repeats: How many timed runs each combination gets, all with the same faults. The default is 3.
        seeds: A number of seeds, or a list of them, in place of `repeats`. Each combination gets one run for each
            seed, which draws the faults that have a `probability` afresh.
        confidence: The level of the confidence interval for each mean time.
        check: Whether to raise an `aiomr.Error` if two runs of one job on one input give different pairs.
        pool: The pool to run on. By default there is one for each combination of pool settings.
        **settings: Any of the settings below, as one value, a list of alternatives, or a dict that names the
            alternatives. Faults that act together go in a tuple.

    Example:
        found = await aiomr.compare(wordcount, "book.txt", combine=[True, False], workers=[1, 2])
        print(found)
        found.save("comparison.html")
    """
    confidence = Number(0.5, 0.9999).check("confidence", confidence)
    variants = list(_variants(job, source, sources, settings))
    if any(isinstance(variant.job, Workload | History) for variant in variants):
        if repeats not in (None, 1):
            raise UsageError("a simulation gives the same result each time, so give seeds= in place of repeats=")
        rounds = _rounds(repeats, seeds, usual=1)
        for variant in variants:
            _check_simulated(variant, pool)
        for seed, variant in product(rounds, variants):
            await _simulate(variant, seed)
        return Comparison(variants, checked=False, confidence=confidence)
    if source is None and sources is None:
        raise UsageError("compare needs an input: give a source, or sources={name: source} for several")
    await _run(variants, _rounds(repeats, seeds, usual=3), pool, check=check)
    return Comparison(variants, checked=check, confidence=confidence)


def _rounds(repeats: int | None, seeds: int | Iterable[int] | None, *, usual: int) -> Sequence[int | None]:
    """Return the seed of each round of runs. None leaves the faults as they were given."""
    if seeds is None:
        return [None] * int(POSITIVE_COUNT.check("repeats", usual if repeats is None else repeats))
    if repeats is not None:
        raise UsageError("each seed gets one run, so give seeds= or repeats=, not both")
    if not isinstance(seeds, Iterable):
        return range(Number(1, MOST_SEEDS, is_whole=True).check("seeds", seeds))
    listed = [COUNT.check("seeds", seed) for seed in islice(seeds, MOST_SEEDS + 1)]
    if not 0 < len(listed) <= MOST_SEEDS or len(set(listed)) < len(listed):
        raise UsageError(f"seeds={brief(seeds)} will not do: list from 1 to {MOST_SEEDS:,} different seeds")
    return listed


def _seeded(options: Mapping[str, Any], seed: int | None) -> dict[str, Any]:
    """Return a copy of the options, with the faults that `seed` draws."""
    if seed is None or not options.get("faults"):
        return dict(options)
    faults = RunSettings.parse({"faults": options["faults"]}).faults
    return {**options, "faults": tuple(fault.redrawn(seed) for fault in faults)}


def _check_simulated(variant: Variant, pool: Pool | None) -> None:
    if not isinstance(variant.job, Workload | History):
        raise UsageError("real and simulated jobs cannot share a comparison; make one for each kind")
    if variant.source is not None or pool:
        raise UsageError("a simulation has no input and no pool, so leave out the source and pool=")
    for name in variant.settings:
        if name not in _SIMULATED_SETTINGS:
            raise UsageError(f"a simulation has no setting {name!r}; it takes {', '.join(_SIMULATED_SETTINGS)}")
    RunSettings.parse(divide(variant.settings)[1])


async def _simulate(variant: Variant, seed: int | None) -> None:
    job, options = variant.job, _seeded(variant.settings, seed)
    if isinstance(job, History):
        history = await asyncio.to_thread(simulate, job, **options)
    else:
        history = await asyncio.to_thread(job.simulate, seed or 0, **options)
    if history.state != "succeeded":  # the time until it failed would pass for a fast run
        seeded = "" if seed is None else f" and seed {seed}"
        error = Error(f"the simulation with {variant}{seeded} failed: {history.error}. Try a higher max_attempts")
        error.history = history
        raise error
    variant.record(seed, history.total_seconds, history)


async def _run(variants: list[Variant], rounds: Sequence[int | None], pool: Pool | None, *, check: bool) -> None:
    async with AsyncExitStack() as stack:
        pools: dict[PoolSettings, Pool] = {}
        candidates = []
        for variant in variants:
            for_pool, for_run = divide(variant.settings)
            RunSettings.parse(for_run)  # a mistake in the last variant should not wait for the others to run
            if pool and for_pool:
                raise UsageError(f"{next(iter(for_pool))}= is a setting of the pool, so leave out either it or pool=")
            if (which := PoolSettings.parse(for_pool)) not in pools:
                pools[which] = pool or Pool(**for_pool)
                if not pool:
                    stack.push_async_callback(pools[which].close)
            candidates.append(_Candidate(variant, pools[which], for_run))
        timer = _Timer(stack, check=check)
        for candidate in candidates:
            await timer.warm_up(candidate, rounds[0])
        for turn, seed in enumerate(rounds):
            first = turn % len(candidates)  # each round starts with another variant, so that none is always first
            for candidate in candidates[first:] + candidates[:first]:
                await timer.time(candidate, seed)


@dataclass
class _Candidate:
    """A variant, with the pool that it runs on and its other settings."""

    variant: Variant
    pool: Pool
    options: dict[str, Any]


class _Timer:
    """Runs the job under each variant, and checks each output against the first run's."""

    def __init__(self, stack: AsyncExitStack, *, check: bool) -> None:
        self._stack, self._check = stack, check
        self._firsts: dict[object, tuple[Variant, ReferenceOutput]] = {}  # by `Variant.question`
        self._written: set[str] = set()

    async def warm_up(self, candidate: _Candidate, seed: int | None) -> None:
        """Run a variant untimed. Any `output` is left out, so that the Result has pairs to check."""
        variant, options = candidate.variant, _seeded(candidate.options | {"output": None}, seed)
        result = await candidate.pool.run(variant.job, variant.source, **options)
        if self._check and variant.question not in self._firsts:
            await self._stack.enter_async_context(result)
            self._firsts[variant.question] = variant, await asyncio.to_thread(ReferenceOutput, result)
        else:
            await self._check_and_close(variant, result)

    async def time(self, candidate: _Candidate, seed: int | None) -> None:
        variant, options = candidate.variant, _seeded(candidate.options, seed)
        if (output := options.get("output")) is not None:
            if (folder := as_output(output).paths[0]) in self._written:
                options["overwrite"] = True
            self._written.add(folder)
        await candidate.pool.start()  # the run before may have had workers killed
        began = time.perf_counter()
        result = await candidate.pool.run(variant.job, variant.source, **options)
        variant.record(seed, time.perf_counter() - began, result.history)
        await self._check_and_close(variant, result)

    async def _check_and_close(self, variant: Variant, result: Result) -> None:
        async with result:
            if not self._check or result.output:
                return
            first, reference = self._firsts[variant.question]
            if differs := await asyncio.to_thread(reference.difference, result):
                subject = "the records include" if differs.is_record else f"the key {brief(differs.key)} has"
                raise OutputsDiffer(
                    f"the runs disagree: {subject} {brief(differs.expected)} with {first}, "
                    f"but {brief(differs.found)} with {variant}. If the job has a combiner, try aiomr.check_combiner. "
                    "If it is meant to be random, pass check=False"
                )


def _variants(job: Any, source: Any, sources: Any, settings: Mapping[str, Any]) -> Iterator[Variant]:
    if isinstance(job, list | tuple):
        raise UsageError('name the jobs to compare in a dict, such as {"plain": job, "tuned": other}')
    if sources is not None and (source is not None or not isinstance(sources, Mapping)):
        raise UsageError('give one source, or in its place a dict such as sources={"even": "a.txt", "skewed": "b.txt"}')
    # A list or a dict as `source` is one input, of several files or of a join's sides.
    axes = {"job": job, "source": sources, **settings}
    varied = {name: choices for name, given in axes.items() if (choices := _choices(name, given)) is not None}
    if (count := math.prod(map(len, varied.values()))) > MOST_VARIANTS:
        raise UsageError(f"those settings make {count:,} combinations, and the limit is {MOST_VARIANTS}")
    for chosen in product(*varied.values()):
        labels = {name: label for name, (label, _) in zip(varied, chosen)}
        values = {**axes, "source": source, **{name: value for name, (_, value) in zip(varied, chosen)}}
        yield Variant(labels, values.pop("job"), values.pop("source"), values)


def _choices(name: str, given: Any) -> list[tuple[str, Any]] | None:
    """Return a setting's labelled alternatives, or None if it has one value. A tuple of faults is one value."""
    if not isinstance(given, Mapping | list | range | tuple) or (name == "faults" and isinstance(given, tuple)):
        return None
    if not 0 < len(given) <= MOST_VARIANTS:
        raise UsageError(f"{name}= lists {len(given):,} alternatives; give from 1 to {MOST_VARIANTS}")
    if isinstance(given, Mapping):
        return [(str(label), value) for label, value in given.items()]
    return [(_label(value), value) for value in given]


def _label(value: Any) -> str:
    """Return a short label for a value, such as `Speculation(policy=Late())`. Default fields are left out."""
    if isinstance(value, list | tuple):
        return " + ".join(map(_label, value)) or "None"
    if not is_dataclass(value):
        return getattr(value, "__name__", None) or str(value)
    given = [each for each in fields(value) if each.default is MISSING or each.default != getattr(value, each.name)]
    return f"{type(value).__name__}({', '.join(f'{each.name}={_label(getattr(value, each.name))}' for each in given)})"
