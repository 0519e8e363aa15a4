"""What a job computes. How it runs is in `settings`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from types import MethodType
from typing import Any, ClassVar, Literal, TypeAlias

from aiomr.aggregators import Aggregator
from aiomr.columns.arrays import Column, Vector
from aiomr.columns.keys import CMP_KEY, NO_CMP_TO_KEY
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Form, Pairs
from aiomr.shuffle.block import PairBlock


class Program:
    """A mapper, combiner or reducer that takes a task's whole stream at once, such as an external command.

    It sees where its task begins and ends, so its input is never packed with other files or split further.
    """

    form: ClassVar[Form] = "lines"

    def map(self, chunks: Iterator[Chunk]) -> Pairs:
        raise NotImplementedError

    def combine(self, blocks: Iterator[PairBlock]) -> Pairs:
        """Called with the sorted blocks of one partition of one spill."""
        raise NotImplementedError

    def reduce(self, blocks: Iterator[PairBlock]) -> Pairs:
        raise NotImplementedError


class KeyColumns:
    """A partitioner or `sort_key` that takes a whole column of keys at once."""

    def partitions(self, keys: Column, count: int) -> Vector:
        raise NotImplementedError

    def ranks(self, keys: Column) -> Column:
        raise NotImplementedError


class batched:
    """Marks a mapper that takes a batch of records, as Arrow data, and returns `(keys, values)` as columns."""

    def __init__(self, mapper: Callable[[Any], Any]) -> None:
        _check_function("batch mapper", mapper)
        if is_async(mapper):
            raise UsageError("a batch mapper cannot be async; make it a plain function, or map record by record")
        functools.update_wrapper(self, mapper, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        self.mapper = mapper

    def __call__(self, *batch: Any) -> Any:
        return self.mapper(*batch)

    def __get__(self, instance: object, owner: type | None = None) -> batched:
        return self if instance is None else batched(MethodType(self.mapper, instance))


def identity(key: Any, values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """The reducer that passes pairs through, which makes a job a sort."""
    for value in values:
        yield key, value


@dataclass(frozen=True)
class TotalOrder:
    """Partitions by ranges of keys, so that the parts, taken in order, are sorted."""


@dataclass(frozen=True)
class Join:
    """Reduces named sources to `(key, (left, right))` for each match, with None for a side that has none."""

    how: Literal["inner", "left", "outer"] = "inner"

    def __post_init__(self) -> None:
        if self.how not in ("inner", "left", "outer"):
            raise UsageError(f"a Join is 'inner', 'left' or 'outer', not {brief(self.how)}")


Mapper: TypeAlias = Callable[[Any], Any] | Program
Reducer: TypeAlias = Callable[[Any, Iterator[Any]], Any] | Aggregator | Program


@dataclass(frozen=True)
class Job:
    """A mapper, or a dict of one for each named source; a reducer, or None for a map-only job; and the rest."""

    mapper: Mapper | Mapping[str, Mapper]
    reducer: Reducer | Join | None = None
    _: KW_ONLY
    combiner: Reducer | None = None
    partitioner: Callable[[Any, int], int] | TotalOrder | KeyColumns | None = None
    sort_key: Callable[[Any], Any] | KeyColumns | None = None
    sort_values: Callable[[Any], Any] | bool | None = None

    def __post_init__(self) -> None:
        if not self.mappers:
            raise UsageError("the dict of mappers is empty")
        for mapper in self.mappers:
            _check_function("mapper", mapper, Program)
        if self.reducer is None:
            for name in ("combiner", "partitioner", "sort_key", "sort_values"):
                if getattr(self, name) not in (None, False):
                    raise UsageError(
                        f"a job with no reducer has no shuffle, so it cannot have a {name}. "
                        "To shuffle the pairs and pass them through, use aiomr.identity as the reducer"
                    )
            return
        _check_function("reducer", self.reducer, Aggregator, Program, Join)
        if isinstance(self.reducer, Join) and (len(self.mappers) < 2 or self.combiner or self.sort_values):
            raise UsageError("a Join takes a dict of two or more mappers, and neither a combiner nor sort_values")
        if self.combiner is not None:
            self._check_combiner()
        if self.partitioner is not None:
            _check_function("partitioner", self.partitioner, TotalOrder, KeyColumns)
        for name, order, other in (("sort_key", self.sort_key, KeyColumns), ("sort_values", self.sort_values, bool)):
            if isinstance(order, CMP_KEY):
                raise UsageError(NO_CMP_TO_KEY)
            if order is not None and not inspect.isclass(order):  # `int` and `aiomr.desc` are good functions
                _check_function(name, order, other)
        for role, part in self.parts():
            if role not in ("mapper", "reducer") and is_async(part):
                raise UsageError(f"only mappers and reducers can be async, not the {role}")

    def _check_combiner(self) -> None:
        _check_function("combiner", self.combiner, Aggregator, Program)
        if isinstance(self.reducer, Aggregator):
            raise UsageError(f"{self.reducer} does its own combining, where that is possible; leave out combiner=")
        if isinstance(self.combiner, Aggregator) and not self.combiner.serves_as_combiner:
            raise UsageError(
                f"{self.combiner} would give a wrong answer as a combiner, which may run any number of times. "
                "Make it the reducer, or combine with Sum(), Min(), Max() or Associative(fn)"
            )

    @property
    def mappers(self) -> list[Mapper]:
        return list(self.mapper.values()) if isinstance(self.mapper, Mapping) else [self.mapper]

    @property
    def by_range(self) -> bool:
        """Whether the partitions are ranges of keys."""
        return isinstance(self.partitioner, TotalOrder) or (self.partitioner is None and self.sort_key is not None)

    @property
    def active_combiner(self) -> Reducer | None:
        """What combines the pairs: the combiner, or else a reducer that brings its own."""
        if isinstance(self.reducer, Aggregator):
            return self.reducer if self.reducer.combines else None
        return self.combiner

    @property
    def name(self) -> str:
        """Such as "words -> Sum"."""
        stages = [", ".join(map(_name, self.mappers))] + ([] if self.reducer is None else [_name(self.reducer)])
        return " -> ".join(stages)

    def parts(self) -> list[tuple[str, object]]:
        """The user's code, by role."""
        roles = ("reducer", "combiner", "partitioner", "sort_key", "sort_values")
        others = [(role, getattr(self, role)) for role in roles if getattr(self, role) is not None]
        return [*(("mapper", mapper) for mapper in self.mappers), *others]

    def __or__(self, following: Job | Pipeline) -> Pipeline:
        return Pipeline((self,)) | following


@dataclass(frozen=True)
class Pipeline:
    """Jobs in a row, made with `|`. Each later mapper gets the `(key, value)` pairs of the job before it."""

    jobs: tuple[Job, ...]

    def __or__(self, following: Job | Pipeline) -> Pipeline:
        if not isinstance(following, Job | Pipeline):
            raise UsageError(f"only a Job can follow a Job in a pipeline, not {brief(following)}")
        jobs = following.jobs if isinstance(following, Pipeline) else (following,)
        if isinstance(jobs[0].mapper, Mapping):
            raise UsageError("only the first job of a pipeline can have named sources; pass a Result as one instead")
        return Pipeline(self.jobs + jobs)


def is_batch_mapper(mapper: Any) -> bool:
    return isinstance(mapper, batched) or isinstance(inspect.getattr_static(mapper, "__call__", None), batched)


def is_async(function: Any) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, getattr(function, "__call__", None))  # noqa: B004 - wanted as a function
    )


def _name(part: object) -> str:
    if isinstance(part, functools.partial):
        return _name(part.func)
    return str(part) if isinstance(part, Program) else getattr(part, "__name__", type(part).__name__)


def _check_function(role: str, part: object, *or_types: type) -> None:
    if inspect.isclass(part):
        raise UsageError(f"the {role} is the class {part.__name__}; pass an instance, as in {part.__name__}()")
    if not callable(part) and not isinstance(part, or_types):
        hint = f"; to run a program, pass aiomr.Command({part!r})" if isinstance(part, str) else ""
        raise UsageError(f"the {role} must be a function, not {brief(part)}{hint}")
