"""Adapts a job's combiner, partitioner and orderings to the shuffle, which handles only columns and sort bytes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np

from aiomr.aggregators.base import Aggregator, set_up
from aiomr.aggregators.choosing import reduction_of
from aiomr.aggregators.reductions import Reduction
from aiomr.aggregators.several import Several
from aiomr.columns import keys, objects
from aiomr.columns.arrays import TEXT, Column, Vector
from aiomr.columns.collect import Collector
from aiomr.columns.keys import Use
from aiomr.errors import UsageError, brief
from aiomr.job import KeyColumns, Program, TotalOrder
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import Combine, Combiner, weight
from aiomr.shuffle.sorter import Shuffle
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import about_key, blaming
from aiomr.worker.calls import yielded


def to_block(key_column: Column, values: Column) -> PairBlock:
    """Make a block of some pairs, with the sort bytes of their keys."""
    return PairBlock(key_column, values, None, None if key_column.type == TEXT else keys.canonical(key_column))


def shuffle_for(attempt: WorkerAttempt) -> Shuffle:
    plan, job = attempt.plan, attempt.plan.job
    shuffle = Shuffle(
        attempt.assignment.folder, plan.memory, plan.codec, plan.partitions, job.by_range, metrics=attempt.metrics
    )
    if isinstance(job.partitioner, KeyColumns):
        shuffle.partitioner = job.partitioner.partitions
    elif job.partitioner is not None and not isinstance(job.partitioner, TotalOrder):
        shuffle.partitioner = partial(_partitions, attempt, job.partitioner)
    if isinstance(job.sort_key, KeyColumns):
        ranks = job.sort_key.ranks
        shuffle.ranker = lambda column: map(keys.as_fields, map(ranks, objects.in_slices(column)))
    elif (sort_key := job.sort_key) is not None:
        shuffle.ranker = lambda column: map(keys.as_fields, _ranks(attempt, sort_key, column))
    combiner = job.active_combiner if plan.combine else None
    for aggregator in (job.reducer, job.combiner):
        if isinstance(aggregator, Aggregator):
            set_up(aggregator)
    if isinstance(combiner, Aggregator):
        reduction = reduction_of(combiner)
        shuffle.combiner = Combiner(_state_merger(attempt, reduction), reduction.merge_kernel)
    elif isinstance(combiner, Program):
        shuffle.stream_combiner = partial(_combine_by_program, combiner)
    elif combiner is not None:
        if combiner is not job.reducer or attempt.assignment.kind != "reduce":  # else it is set up as the reducer
            getattr(combiner, "setup", lambda: None)()
        shuffle.combiner = Combiner(partial(_combine, attempt, combiner, Collector()))
    return shuffle


class _Rows:
    """Hands a column's rows to user code. Each row taken counts as progress, and an error is blamed on the latest."""

    def __init__(self, attempt: WorkerAttempt) -> None:
        self._listed = 0  # the number of rows up to the end of the current list
        self._unread: Iterator[Any] = iter(())
        attempt.metrics.watch("rows", lambda: (id(self), self.latest))

    def of(self, column: Column) -> Iterator[Any]:
        return chain.from_iterable(map(self._begin, objects.in_lists(column)))

    def _begin(self, rows: list[Any]) -> Iterator[Any]:
        self._listed, self._unread = self._listed + len(rows), iter(rows)
        return self._unread

    @property
    def latest(self) -> int:
        return max(self._listed - operator.length_hint(self._unread) - 1, 0)


def key_at(column: Column, row: int) -> dict[str, Any]:
    return about_key(objects.to_list(column.slice(row, 1))[0])


def _partitions(attempt: WorkerAttempt, partitioner: Callable[[Any, int], Any], column: Column, count: int) -> Vector:
    def numbers(keys: Iterator[Any]) -> Iterator[Any]:
        for key in keys:
            number = partitioner(key, count)
            if not (type(number) is int or isinstance(number, int | np.integer | np.bool_)) or not 0 <= number < count:
                raise UsageError(
                    f"the partitioner returned {brief(number)}, but with {count} partitions "
                    f"it must return an int from 0 to {count - 1}"
                )
            yield number

    rows = _Rows(attempt)
    with blaming(lambda: key_at(column, rows.latest)), attempt.metrics.phase("user keys"):
        return np.fromiter(numbers(rows.of(column)), np.int64)


def _ranks(attempt: WorkerAttempt, sort_key: Callable[[Any], Any], column: Column) -> Iterator[Column]:
    rows = _Rows(attempt)
    with blaming(lambda: key_at(column, rows.latest)):
        yield from attempt.timed("user keys", Collector(Use.RANK).columns(sort_key(key) for key in rows.of(column)))


def value_ranker(
    attempt: WorkerAttempt, sort_values: Callable[[Any], Any] | bool
) -> Callable[[PairBlock], Iterator[Column]]:
    """Return a function that yields the sort bytes for a block's values, as `sort_values` asks."""
    collector = Collector(Use.RANK)

    def rank(block: PairBlock) -> Iterator[Column]:
        if not callable(sort_values) and keys.is_encodable(block.values):
            yield from objects.in_slices(block.values)
            return
        rows = _Rows(attempt)
        values = rows.of(block.values)
        with blaming(lambda: key_at(block.keys, int(block.offsets.searchsorted(rows.latest, "right")) - 1)):
            # Not `map`, which would take a StopIteration from the function for the end of the values.
            yield from collector.columns((sort_values(value) for value in values) if callable(sort_values) else values)

    return lambda block: map(keys.as_fields, rank(block))


def _combine_by_program(program: Program, blocks: Iterator[PairBlock]) -> Iterator[PairBlock]:
    return (to_block(*printed) for printed in program.combine(blocks) if len(printed[0]))


def _state_merger(attempt: WorkerAttempt, reduction: Reduction) -> Combine:
    """Return the function that merges the states of each group, where `merge_kernel` has declined them."""
    if isinstance(reduction, Several):
        return partial(reduction.merge_each, [_state_merger(attempt, member) for member in reduction.members])
    collector = Collector()
    return lambda block, room: reduction.thin_kernel(block) or _combine(attempt, reduction, collector, block, room)


def _combine(
    attempt: WorkerAttempt, combiner: Any, collector: Collector, block: PairBlock, room: int
) -> tuple[Column, Vector] | None:
    """Run a Python combiner on each group of a block. See `Combiner` for the result."""
    rows, counts = _Rows(attempt), list[int]()
    iterators = objects.in_groups(block.values, block.bounds)
    groups = zip(rows.of(block.keys), attempt.metrics.watch_each("combined values", iterators))
    attempt.metrics.watch("combined pairs", collector.rows_held)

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

    outputs = []
    with blaming(lambda: key_at(block.keys, rows.latest)), attempt.metrics.phase("combine"):
        for output in collector.columns(merged() if isinstance(combiner, Reduction) else combined()):
            outputs.append(output)
            attempt.context.keep_alive()
            if (room := room - weight(output)) < 0:
                return None
    attempt.context.keep_alive()
    return objects.concat(outputs or [block.values[:0]]), np.array(counts)


def _check_combined(key: Any, pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"the combiner must yield (key, value) pairs, but it yielded {brief(pair)}")
    if keys.encode(pair[0]) != keys.encode(key):
        raise UsageError(
            f"the combiner changed the key {brief(key)} to {brief(pair[0])}. A combiner must keep the key, "
            "because it runs after the pairs are partitioned and sorted. Change keys in the mapper or the reducer"
        )
