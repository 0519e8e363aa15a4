"""Time one job under several settings."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import MISSING, dataclass, fields, is_dataclass
from itertools import product
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack

from aiomr.checks import POSITIVE_COUNT
from aiomr.errors import Error, UsageError, brief
from aiomr.faults import Fault
from aiomr.formats.base import Format
from aiomr.formats.sources import as_output
from aiomr.history import Progress
from aiomr.host.running import Sources
from aiomr.job import Chainable
from aiomr.lab.agreement import ReferenceOutput
from aiomr.lab.findings import Comparison, Variant
from aiomr.pool import Pool
from aiomr.result import Result
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import DaskClient, Options, PoolSettings, RunSettings, divide, documents

MOST_VARIANTS = 256

T = TypeVar("T")
Varied: TypeAlias = T | Sequence[T] | Mapping[str, T]  # one value, a list of alternatives, or a dict that names them


class VariedOptions(TypedDict, total=False):
    """The keywords of `compare`, for type checkers and editors. A test checks that they match those of `run`."""

    output: Varied[str | os.PathLike[str] | Format | None]
    overwrite: Varied[bool]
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
    job: Chainable,
    source: Sources,
    *,
    repeats: int = 3,
    check: bool = True,
    pool: Pool | None = None,
    **settings: Unpack[VariedOptions],
) -> Comparison:
    """Time a job under every combination of the settings that are given as lists, and return a table of the figures.

    Each combination runs once untimed, to warm its workers. Then the combinations take turns.

    Args:
        job: The job or pipeline.
        source: The input, as for `aiomr.run`. Every run reads it, so it cannot be a one-shot iterator.
        repeats: How many timed runs each combination gets.
        check: Whether to raise an `aiomr.Error` if two runs give different pairs.
        pool: The pool to run on. By default there is one for each combination of pool settings.
        **settings: Any of the settings below, as one value, a list of alternatives, or a dict that names the
            alternatives. Faults that act together go in a tuple.

    Example:
        found = await aiomr.compare(wordcount, "book.txt", combine=[True, False], workers=[1, 2])
        print(found)
        found.save("comparison.html")
    """
    POSITIVE_COUNT.check("repeats", repeats)
    variants = list(_variants(settings))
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
        timer = _Timer(job, source, stack, check=check)
        for candidate in candidates:
            await timer.warm_up(candidate)
        for turn in range(repeats):
            first = turn % len(candidates)  # each round starts with another variant, so that none is always first
            for candidate in candidates[first:] + candidates[:first]:
                await timer.time(candidate)
    return Comparison(variants, checked=check)


@dataclass
class _Candidate:
    """A variant, with the pool that it runs on and its other settings."""

    variant: Variant
    pool: Pool
    options: dict[str, Any]


class _Timer:
    """Runs the job under each variant, and checks each output against the first run's."""

    def __init__(self, job: Chainable, source: Sources, stack: AsyncExitStack, *, check: bool) -> None:
        self._job, self._source, self._stack, self._check = job, source, stack, check
        self._firsts: dict[int | None, tuple[Variant, ReferenceOutput]] = {}  # by `limit`, which changes the answer
        self._written: set[str] = set()

    async def warm_up(self, candidate: _Candidate) -> None:
        """Run a variant untimed. Any `output` is left out, so that the Result has pairs to check."""
        options: dict[str, Any] = candidate.options | {"output": None}
        result = await candidate.pool.run(self._job, self._source, **options)
        if self._check and (limit := options.get("limit")) not in self._firsts:
            await self._stack.enter_async_context(result)
            self._firsts[limit] = candidate.variant, await asyncio.to_thread(ReferenceOutput, result)
        else:
            await self._check_and_close(candidate.variant, result)

    async def time(self, candidate: _Candidate) -> None:
        options = dict(candidate.options)
        if (output := options.get("output")) is not None:
            if (folder := as_output(output).paths[0]) in self._written:
                options["overwrite"] = True
            self._written.add(folder)
        await candidate.pool.start()  # the run before may have had workers killed
        began = time.perf_counter()
        result = await candidate.pool.run(self._job, self._source, **options)
        candidate.variant.seconds.append(time.perf_counter() - began)
        candidate.variant.histories.append(result.history)
        await self._check_and_close(candidate.variant, result)

    async def _check_and_close(self, variant: Variant, result: Result) -> None:
        async with result:
            if not self._check or result.output:
                return
            first, reference = self._firsts[variant.settings.get("limit")]
            if differs := await asyncio.to_thread(reference.difference, result):
                subject = "the records include" if differs.is_record else f"the key {brief(differs.key)} has"
                raise OutputsDiffer(
                    f"the runs disagree: {subject} {brief(differs.expected)} with {first}, "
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
