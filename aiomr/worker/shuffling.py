"""Adapt a job's combiner, partitioner and orderings to the shuffle, which speaks only of columns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np

from aiomr.errors import UsageError, brief
from aiomr.job import KeyColumns, Program, TotalOrder
from aiomr.shuffle import columns, keys
from aiomr.shuffle.aggregate import Aggregator
from aiomr.shuffle.arrays import PICKLED, Column, Vector
from aiomr.shuffle.block import Block
from aiomr.shuffle.collect import Collector
from aiomr.shuffle.grouping import Combiner
from aiomr.shuffle.keys import Use
from aiomr.shuffle.sorter import Shuffle
from aiomr.worker.attempt import Attempt
from aiomr.worker.blame import blaming
from aiomr.worker.calls import yielded


def shuffle_for(attempt: Attempt) -> Shuffle:
    plan, job = attempt.plan, attempt.plan.job
    shuffle = Shuffle(attempt.order.folder, plan.memory, plan.codec, plan.partitions, job.by_range, tally=attempt.tally)
    if isinstance(job.partitioner, KeyColumns):
        shuffle.partitioner = job.partitioner.partitions
    elif job.partitioner is not None and not isinstance(job.partitioner, TotalOrder):
        shuffle.partitioner = partial(_partitions, attempt, job.partitioner)
    if isinstance(job.sort_key, KeyColumns):
        shuffle.ranker = job.sort_key.ranks
    elif job.sort_key is not None:
        shuffle.ranker = partial(_ranks, attempt, job.sort_key)
    combiner = job.active_combiner if plan.combine else None
    if isinstance(combiner, Program):
        shuffle.stream_combiner = combiner.combine
    elif combiner is not None:
        if combiner is not job.reducer or attempt.order.kind != "reduce":  # else it is set up as the reducer
            getattr(combiner, "setup", lambda: None)()
        kernel = combiner.merge_kernel if isinstance(combiner, Aggregator) else None
        shuffle.combiner = Combiner(partial(_combine, attempt, combiner, Collector()), kernel)
    return shuffle


def _for_each_key(attempt: Attempt, column: Column, use: Callable[[Iterator[Any]], Any]) -> Iterator[Any]:
    """`use` of an iterator over each stretch of the keys. An error is blamed on the key last drawn."""
    for start in range(0, len(column), 4096):
        listed = columns.to_list(column.slice(start, 4096))
        unread = iter(listed)
        with blaming(partial(_latest_key, listed, unread)), attempt.tally.phase("user keys"):
            done = use(unread)
        attempt.context.keep_alive()
        yield done


def _latest_key(listed: list[Any], unread: Iterator[Any]) -> dict[str, str | None]:
    return {"key": brief(listed[max(len(listed) - operator.length_hint(unread) - 1, 0)])}


def _partitions(attempt: Attempt, partitioner: Callable[[Any, int], Any], column: Column, count: int) -> Vector:
    def numbers(keys: Iterator[Any]) -> Iterator[Any]:
        for key in keys:
            number = partitioner(key, count)
            if not (type(number) is int or isinstance(number, int | np.integer | np.bool_)) or not 0 <= number < count:
                raise UsageError(
                    f"the partitioner returned {brief(number)}, but with {count} partitions "
                    f"it must return an int from 0 to {count - 1}"
                )
            yield number

    return np.concatenate(list(_for_each_key(attempt, column, lambda keys: np.fromiter(numbers(keys), np.int64))))


def _ranks(attempt: Attempt, sort_key: Callable[[Any], Any], column: Column) -> Column:
    collector = Collector(Use.RANK)
    ranks = _for_each_key(attempt, column, lambda keys: collector.column(sort_key(key) for key in keys))
    return columns.concat(list(ranks))


def value_ranker(sort_values: Callable[[Any], Any] | bool) -> Callable[[Block], Column]:
    collector = Collector(Use.RANK)

    def rank(block: Block) -> Column:
        if not callable(sort_values) and _is_orderable(block.values):
            return block.values
        seen = 0

        def ranks() -> Iterator[Any]:
            nonlocal seen
            for seen, value in enumerate(columns.iterate(block.values)):  # noqa: B007 - read by `owner`
                yield sort_values(value) if callable(sort_values) else value

        def owner() -> dict[str, str | None]:
            group = int(block.offsets.searchsorted(seen, "right")) - 1
            return {"key": brief(columns.to_list(block.keys.slice(group, 1))[0])}

        with blaming(owner):
            return collector.column(ranks())

    return rank


def _is_orderable(column: Column) -> bool:
    """Whether the column is sure to hold only what can be ordered."""
    cls = columns.class_of(column)
    if column.type == PICKLED or (cls is not None and not issubclass(cls, tuple)):
        return False
    return all(map(_is_orderable, columns.fields(column)))


def _combine(attempt: Attempt, combiner: Any, collector: Collector, block: Block) -> tuple[Column, Vector]:
    listed, counts = columns.to_list(block.keys), list[int]()
    groups = zip(unread := iter(listed), block.value_iterators())

    def merged() -> Iterator[Any]:
        for _, values in groups:
            counts.append(len(states := combiner.merge(values)))
            yield from states

    def combined() -> Iterator[Any]:
        for key, values in groups:
            count, pairs = 0, combiner(key, values)
            for pair in pairs if type(pairs) is GeneratorType else yielded(pairs, "combiner"):
                if type(pair) is not tuple or len(pair) != 2 or pair[0] is not key:
                    _check_combined(key, pair)
                count += 1
                yield pair[1]
            counts.append(count)

    with blaming(partial(_latest_key, listed, unread)), attempt.tally.phase("combine"):
        values = collector.column(merged() if isinstance(combiner, Aggregator) else combined())
    attempt.context.keep_alive()
    return values, np.array(counts)


def _check_combined(key: Any, pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"the combiner must yield (key, value) pairs, but it yielded {brief(pair)}")
    if keys.encode(pair[0]) != keys.encode(key):
        raise UsageError(
            f"the combiner changed the key {brief(key)} to {brief(pair[0])}. A combiner must keep the key, "
            "because it runs after the pairs are partitioned and sorted. Change keys in the mapper or the reducer"
        )
