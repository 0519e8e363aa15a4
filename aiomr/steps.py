"""Steps transform records that have no key. They add no stage: each runs inside the tasks of a job beside it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from aiomr.aggregators.base import Aggregator
from aiomr.errors import UsageError, brief
from aiomr.job import (
    Chainable,
    Job,
    Join,
    Pipeline,
    Program,
    TotalOrder,
    batched,
    check_function,
    hook_of,
    identity,
    is_async,
    is_batch_mapper,
    name_of,
)


@dataclass(frozen=True)
class Step(Chainable):
    """The base of `Map`, `FlatMap` and `Filter`."""

    fn: Callable[[Any], Any]
    number: int = field(default=0, init=False, repr=False, compare=False)  # among the steps of its pipeline

    def __post_init__(self) -> None:
        check_function(f"function of a {type(self).__name__}", self.fn, *[type] * _converts(self.fn))
        call = self.fn if inspect.isroutine(self.fn) else type(self.fn).__call__
        if isinstance(self, Map | Filter) and (inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call)):
            raise UsageError(f"{self.name} takes a function that returns. For one that yields, use aiomr.FlatMap")

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({name_of(self.fn)})"

    @property
    def label(self) -> str:
        """How an error names the step."""
        return f"{self.name}, step {self.number}"

    @property
    def is_batched(self) -> bool:
        return is_batch_mapper(self.fn)


def _converts(fn: object) -> bool:
    """Whether this is a class whose instances are records, such as `int`, and not a forgotten pair of parentheses."""
    return inspect.isclass(fn) and not any("__call__" in vars(base) for base in fn.__mro__)


class Map(Step):
    """A step that turns each record into another. Join steps and jobs with `|`, and run them as you would a job.

    Args:
        fn: Takes a record, and returns a record. It may be async, or an object with `__call__` and optionally `setup`
            and `finish`. With `batched(fn)` it takes Arrow data, and returns a RecordBatch, a Table, a DataFrame or
            one column.

    Example:
        >>> list(aiomr.run_sync(aiomr.Map(str.upper) | aiomr.Map(list), aiomr.items(["ab"])))
        [['A', 'B']]
    """


class FlatMap(Step):
    """A step that turns each record into any number of records.

    Args:
        fn: Takes a record, and yields records, or returns an iterable of them or None. It may take the same forms as
            the function of a `Map`.

    Example:
        >>> list(aiomr.run_sync(aiomr.FlatMap(str.split), aiomr.items(["to be", "or"])))
        ['to', 'be', 'or']
    """

    fn: Callable[[Any], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any] | None] | None]


class Filter(Step):
    """A step that keeps the records for which a function is true.

    Args:
        fn: Takes a record, and returns a truth value. It may take the same forms as the function of a `Map`. With
            `batched(fn)` it returns a column of booleans.

    Example:
        >>> list(aiomr.run_sync(aiomr.Filter(str.isdigit), aiomr.items(["1", "a", "2"])))
        ['1', '2']
    """


class MapperStep(Step):
    """A job's mapper, as one of the steps of its map tasks."""

    def __post_init__(self) -> None:
        pass

    @property
    def label(self) -> str:
        return f"the mapper {name_of(self.fn)}"


@dataclass(frozen=True)
class FusedJob:
    """A job with the steps that run in its tasks: `before` its mapper, and `after` its last function."""

    job: Job
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    is_only_steps: bool = False

    def __post_init__(self) -> None:
        for source in range(len(self.job.mappers)):
            _refuse_shared_state([step.fn for step in self.map_steps(source)])
        _refuse_shared_state([self.job.reducer, *(step.fn for step in self.after)])

    def map_steps(self, source: int) -> list[Step]:
        """List all that the map tasks of one source run, in order."""
        mapper: Any = self.job.mappers[source]
        own = [] if mapper is None else [MapperStep(mapper)]
        return [*self.before, *own, *(self.after if self.job.reducer is None else ())]

    @property
    def gives_records(self) -> bool:
        """Whether its output may be other than pairs."""
        return self.is_only_steps or any(not isinstance(step, Filter) for step in self.after)

    @property
    def name(self) -> str:
        job = [] if self.is_only_steps else [self.job.name]
        return " | ".join([*(step.name for step in self.before), *job, *(step.name for step in self.after)])

    def parts(self) -> list[tuple[str, object]]:
        """List the user's functions, each with its role."""
        return [*self.job.parts(), *((f"{type(step).__name__} step", step.fn) for step in (*self.before, *self.after))]

    def is_async(self, source: int | None) -> bool:
        """Whether the map tasks of a source, or with None the reduce tasks, await anything."""
        if source is None:
            return self.job.reducer is not None and (is_async(self.job.reducer) or _any_async(self.after))
        return _any_async(self.map_steps(source))

    def can_split_reduces(self, *, has_partitions: bool) -> bool:
        """Whether a reduce task may be cut between any two keys.

        User code may carry state from key to key. That is of use only to an object with state of its own, or to
        a function whose caller has chosen the number of partitions or which keys meet in one.
        """
        reducer, functions = self.job.reducer, [step.fn for step in self.after]
        if reducer is not identity and not isinstance(reducer, Aggregator | Join):
            functions.append(reducer)  # type: ignore[arg-type]
        is_left_to_aiomr = not has_partitions and isinstance(self.job.partitioner, TotalOrder | None)
        return not functions or (is_left_to_aiomr and all(map(_is_plain_function, functions)))


def _is_plain_function(function: object) -> bool:
    if isinstance(function, batched | functools.partial):
        return _is_plain_function(function.mapper if isinstance(function, batched) else function.func)
    owner = getattr(function, "__self__", None)
    is_routine = inspect.isroutine(function) and (owner is None or inspect.ismodule(owner))
    return (is_routine or _converts(function)) and not any(hook_of(function, name) for name in ("setup", "finish"))


def _refuse_shared_state(functions: Sequence[object]) -> None:
    """Refuse an object with hooks that one task would use twice. What its `finish` gave could feed it for ever."""
    seen = set()
    for function in functions:
        if all(hook_of(function, name) is None for name in ("setup", "finish")):
            continue
        owner = function.mapper if isinstance(function, batched) else function
        if id(owner) in seen:
            raise UsageError(
                f"one {name_of(owner)} object, which has setup() or finish(), is used in two places that run in the "
                "same task, so they would share its state. Make a separate object for each place"
            )
        seen.add(id(owner))


def _any_async(steps: Sequence[Step]) -> bool:
    return any(is_async(step.fn) for step in steps)


def _is_only_a_mapper(member: Chainable) -> TypeGuard[Job]:
    return isinstance(member, Job) and member.reducer is None and not isinstance(member.mapper, Mapping | Program)


def fuse(work: Chainable, *, is_streamed: bool = False) -> list[FusedJob]:
    """Give each step to the job that follows it or, if none does, to the last job.

    In a stream, a map-only job that another follows counts as a step, since the next could not wait for its end.
    """
    if not isinstance(work, Chainable):
        hint = "aiomr.Job(mapper, reducer) or aiomr.Map(function)"
        raise UsageError(f"the first argument must be an aiomr.Job or a step, as in {hint}, not {brief(work)}")
    jobs: list[FusedJob] = []
    steps: list[Step] = []
    count = 0
    members = work.members if isinstance(work, Pipeline) else (work,)
    for at, member in enumerate(members, 1):
        if is_streamed and _is_only_a_mapper(member) and any(isinstance(later, Job) for later in members[at:]):
            steps += FusedJob(member).map_steps(0)
        elif isinstance(member, Job):
            jobs.append(FusedJob(member, tuple(steps)))
            steps.clear()
        else:
            assert isinstance(member, Step)
            steps.append(replace(member))  # a copy, since one step may stand in several places
            object.__setattr__(steps[-1], "number", count := count + 1)
    if not jobs:
        return [FusedJob(Job(None), tuple(steps), is_only_steps=True)]
    return [*jobs[:-1], replace(jobs[-1], after=tuple(steps))]
