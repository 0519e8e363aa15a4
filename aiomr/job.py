"""What a job computes. How it runs is in `settings`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from types import MethodType, NoneType
from typing import Any, ClassVar, Literal, TypeAlias

from aiomr.aggregators.base import Aggregator, check_methods
from aiomr.aggregators.choosing import reduction_of
from aiomr.aggregators.several import Several
from aiomr.columns.arrays import Column, Vector
from aiomr.columns.keys import CMP_KEY, NO_CMP_TO_KEY
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Form, Pairs
from aiomr.shuffle.block import PairBlock


class Program:
    """A mapper, combiner or reducer that takes a task's whole stream at once, such as an external command.

    It can tell where its task begins and ends, so its input is never packed with other files or split further.
    """

    form: ClassVar[Form] = "lines"

    def map(self, chunks: Iterator[Chunk]) -> Pairs:
        raise NotImplementedError

    def combine(self, blocks: Iterator[PairBlock]) -> Pairs:
        """Combine the sorted blocks of one partition of one spill."""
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
    """Mark a mapper that takes many records at once as Arrow data, so that no Python runs for each record.

    Args:
        mapper: A function of one batch, which is an Arrow array of lines or a `RecordBatch` of rows. It returns
            `(keys, values)` as two columns of equal length, or None.

    Example:
        @aiomr.batched
        def sales(rows):
            return rows["city"], rows["amount"]
    """

    def __init__(self, mapper: Callable[[Any], Any]) -> None:
        check_function("batch mapper", mapper)
        if is_async(mapper):
            raise UsageError("a batch mapper cannot be async; make it a plain function, or map record by record")
        functools.update_wrapper(self, mapper, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        self.mapper = mapper

    def __call__(self, *batch: Any) -> Any:
        return self.mapper(*batch)

    def __get__(self, instance: object, owner: type | None = None) -> batched:
        return self if instance is None else batched(MethodType(self.mapper, instance))


def identity(key: Any, values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each pair unchanged. As a reducer, this makes a job a sort."""
    for value in values:
        yield key, value


@dataclass(frozen=True)
class TotalOrder:
    """A partitioner that gives each partition a range of keys, so that the parts, taken in order, are sorted.

    Example:
        sort = aiomr.Job(mapper, aiomr.identity, partitioner=aiomr.TotalOrder())
    """


@dataclass(frozen=True)
class Join:
    """A reducer that matches the keys of named sources, and yields `(key, (left, right))` for each match.

    With more than two sources, the tuple has a value from each.

    Args:
        how: "inner" keeps the keys that every source has, "left" all keys of the first, "right" all keys of the last,
            and "outer" all keys. A source that lacks the key gives None. "semi" and "anti" yield `(key, left)` once for
            each value of the first source whose key is in all the other sources, or in none of them.

    Example:
        job = aiomr.Job({"users": by_id, "orders": by_user}, aiomr.Join("left"))
        result = aiomr.run_sync(job, {"users": "users.txt", "orders": "orders.txt"})
    """

    how: Literal["inner", "left", "right", "outer", "semi", "anti"] = "inner"

    def __post_init__(self) -> None:
        if self.how not in ("inner", "left", "right", "outer", "semi", "anti"):
            raise UsageError(f"a Join is 'inner', 'left', 'right', 'outer', 'semi' or 'anti', not {brief(self.how)}")

    @property
    def filters(self) -> bool:
        """Whether it gives only the first source's values, so that the others matter only for their keys."""
        return self.how in ("semi", "anti")


Pair: TypeAlias = tuple[Any, Any]
Emitted: TypeAlias = Iterable[Pair] | AsyncIterable[Pair] | Awaitable[Iterable[Pair] | None] | None
Mapper: TypeAlias = Callable[[Any], Emitted] | batched | Program
Reducer: TypeAlias = Callable[[Any, Iterator[Any]], Emitted] | Aggregator | Program

_AGGREGATOR_FOR: list[tuple[object, str]] = [(sum, "Sum"), (min, "Min"), (max, "Max"), (len, "Count")]


class Chainable:
    """A job, a step or a pipeline: something that can be run, and that `|` can join to another."""

    def __or__(self, following: Chainable) -> Pipeline:
        if not isinstance(following, Chainable):
            hint = ". For a function, use aiomr.Map(...)" * callable(following)
            raise UsageError(f"only a Job or a step can follow in a pipeline, not {brief(following)}{hint}")
        return Pipeline(tuple(member for each in (self, following) for member in getattr(each, "members", [each])))


@dataclass(frozen=True)
class Job(Chainable):
    """A computation: map each record to `(key, value)` pairs, group the pairs by key, and reduce each group.

    `first | second` makes a `Pipeline`. Any of the functions may be called more than once for the same data.

    Args:
        mapper: `mapper(record)` yields or returns pairs. It may be async, `batched`, a `Command`, or an object with
            `__call__` and optionally `setup` and `finish`. None means that the records are pairs already. A dict of
            mappers reads a dict of sources.
        reducer: `reducer(key, values)` yields or returns the final pairs; `values` is an iterator. It may also be an
            aggregator such as `Sum()`, a `Join` or a `Command`. Without one, the mapper's pairs are the output.
        combiner: Shrinks a key's values before they reach the reducer. It has a reducer's form, must keep the key,
            and may run any number of times, or not at all.
        partitioner: `partitioner(key, count)` returns the key's partition, from 0 to `count - 1`. It may also be
            `TotalOrder()` or `KeyFields`. By default a hash of the key decides.
        sort_key: `sort_key(key)` returns what to order the keys by. Without a partitioner it implies `TotalOrder()`.
        sort_values: True sorts each key's values for the reducer, and a function sorts them by what it returns.

    Example:
        def words(line):
            for word in line.split():
                yield word, 1

        job = aiomr.Job(words, aiomr.Sum())
    """

    mapper: Mapper | Mapping[str, Mapper | None] | None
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
            check_function("mapper", mapper, Program, NoneType)
        if self.reducer is None:
            for name in ("combiner", "partitioner", "sort_key", "sort_values"):
                if getattr(self, name) not in (None, False):
                    raise UsageError(
                        f"a job with no reducer has no shuffle, so it cannot have a {name}. "
                        "To shuffle the pairs and pass them through, use aiomr.identity as the reducer"
                    )
            return
        check_function("reducer", self.reducer, Aggregator, Program, Join)
        if instead := next((name for builtin, name in _AGGREGATOR_FOR if self.reducer is builtin), None):
            raise UsageError(
                f"a reducer takes (key, values) and yields pairs, which {name_of(self.reducer)} does not. "
                f"Use aiomr.{instead}() in its place"
            )
        if isinstance(self.reducer, Join) and (len(self.mappers) < 2 or self.combiner or self.sort_values):
            raise UsageError("a Join takes a dict of two or more mappers, and neither a combiner nor sort_values")
        if isinstance(self.reducer, Aggregator):
            self._check_aggregator(self.reducer)
        if self.combiner is not None:
            self._check_combiner()
        if self.partitioner is not None:
            check_function("partitioner", self.partitioner, TotalOrder, KeyColumns)
        for name, order, other in (("sort_key", self.sort_key, KeyColumns), ("sort_values", self.sort_values, bool)):
            if isinstance(order, CMP_KEY):
                raise UsageError(NO_CMP_TO_KEY)
            if order is not None and not inspect.isclass(order):  # `int` and `aiomr.desc` are good functions
                check_function(name, order, other)
        for role, part in self.parts():
            if role not in ("mapper", "reducer") and is_async(part):
                raise UsageError(f"only mappers and reducers can be async, not the {role}")

    def _check_aggregator(self, aggregator: Aggregator) -> None:
        check_methods(aggregator)
        reduction = reduction_of(aggregator)
        if self.sort_values and (reduction.needs_input_order or isinstance(reduction, Several)):
            raise UsageError(
                f"{aggregator} takes its values in input order, before they could be sorted. "
                "Leave out sort_values=, or make the reducer a function"
            )

    def _check_combiner(self) -> None:
        check_function("combiner", self.combiner, Aggregator, Program)
        if isinstance(self.reducer, Aggregator):
            raise UsageError(f"{self.reducer} does its own combining, where that is possible; leave out combiner=")
        if isinstance(self.combiner, Aggregator) and not reduction_of(self.combiner).serves_as_combiner:
            raise UsageError(
                f"{self.combiner} would give a wrong answer as a combiner, which may run any number of times. "
                "Make it the reducer, or combine with Sum(), Min(), Max() or Associative(fn)"
            )

    @property
    def mappers(self) -> list[Mapper | None]:
        return list(self.mapper.values()) if isinstance(self.mapper, Mapping) else [self.mapper]

    @property
    def by_range(self) -> bool:
        """Whether the partitions are ranges of keys."""
        return isinstance(self.partitioner, TotalOrder) or (self.partitioner is None and self.sort_key is not None)

    @property
    def active_combiner(self) -> Reducer | None:
        """The combiner or, failing that, a reducer that does its own combining."""
        if isinstance(self.reducer, Aggregator):
            return self.reducer if reduction_of(self.reducer).combines else None
        return self.combiner

    @property
    def combines_in_any_order(self) -> bool:
        """Whether there is a combiner, and it may meet the values out of input order."""
        combiner = self.active_combiner
        return (
            not reduction_of(combiner).needs_input_order if isinstance(combiner, Aggregator) else combiner is not None
        )

    @property
    def name(self) -> str:
        """A name for messages and reports, such as "words -> Sum"."""
        stages = [", ".join(map(name_of, self.mappers))] + ([] if self.reducer is None else [name_of(self.reducer)])
        return " -> ".join(stages)

    def parts(self) -> list[tuple[str, object]]:
        """List the user's functions, each with its role, such as "mapper"."""
        roles = ("reducer", "combiner", "partitioner", "sort_key", "sort_values")
        others = [(role, getattr(self, role)) for role in roles if getattr(self, role) is not None]
        return [*(("mapper", mapper) for mapper in self.mappers if mapper is not None), *others]


@dataclass(frozen=True)
class Pipeline(Chainable):
    """Jobs and steps in a row, made with `|`. After a job, a record is one of its `(key, value)` pairs.

    Args:
        members: The jobs and steps, in the order in which they run.

    Example:
        frequencies = aiomr.Job(words, aiomr.Sum()) | aiomr.Job(lambda pair: [(pair[1], 1)], aiomr.Sum())
    """

    members: tuple[Chainable, ...]

    def __post_init__(self) -> None:
        if any(isinstance(member, Job) and isinstance(member.mapper, Mapping) for member in self.members[1:]):
            raise UsageError("only the first job of a pipeline can have named sources; pass a Result as one instead")


def hook_of(function: object, name: str) -> Any:
    """Return the `setup` or `finish` method of a user's function, as bound to its object, or None if it has none."""
    owner = function.mapper if isinstance(function, batched) else function
    method = getattr(owner, name, None)
    return method if callable(method) and not inspect.isclass(owner) else None


def is_batch_mapper(mapper: Any) -> bool:
    return isinstance(mapper, batched) or isinstance(inspect.getattr_static(mapper, "__call__", None), batched)


def is_async(function: Any) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, getattr(function, "__call__", None))  # noqa: B004 - wanted as a function
    )


def name_of(part: object) -> str:
    if part is None:
        return "pairs"
    if isinstance(part, functools.partial):
        return name_of(part.func)
    return str(part) if isinstance(part, Program) else getattr(part, "__name__", type(part).__name__)


def check_function(role: str, part: object, *or_types: type) -> None:
    if inspect.isclass(part) and type not in or_types:
        raise UsageError(f"the {role} is the class {part.__name__}; pass an instance, as in {part.__name__}()")
    if not callable(part) and not isinstance(part, or_types):
        hint = f"; to run a program, pass aiomr.Command({part!r})" if isinstance(part, str) else ""
        raise UsageError(f"the {role} must be a function, not {brief(part)}{hint}")
