"""Runs a map attempt: passes records through the mapper into sorted runs or, in a map-only job, into the output."""

from __future__ import annotations

from functools import partial
from typing import Any

import pyarrow as pa

from aiomr.aggregators.base import Aggregator
from aiomr.aggregators.choosing import reduction_of
from aiomr.aggregators.reductions import Reduction
from aiomr.columns import objects
from aiomr.columns.arrays import FLOAT, PICKLED, Column
from aiomr.columns.keys import Use
from aiomr.formats.base import Pairs
from aiomr.job import Join
from aiomr.shuffle.sorter import Sorter
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import blaming
from aiomr.worker.feeds import InputFeed
from aiomr.worker.mapping import through
from aiomr.worker.protocol import Output
from aiomr.worker.shuffling import key_at, shuffle_for, to_block


class MapTask:
    def __init__(self, attempt: WorkerAttempt) -> None:
        self._attempt = attempt
        self._job = attempt.plan.job
        combiner = self._job.combiner if attempt.plan.combine else None
        aggregator = self._job.reducer if combiner is None else combiner
        self._reduction = reduction_of(aggregator) if isinstance(aggregator, Aggregator) else None
        self.digest = 0
        self.key_types: set[str] = set()

    def run(self) -> Output:
        attempt = self._attempt
        attempt.context.split = attempt.assignment.index
        pairs = self._output()
        if self._job.reducer is None:
            return attempt.deliver("map", pairs)
        sorter = Sorter(shuffle_for(attempt), attempt.assignment.index)
        for keys, values in attempt.timed("map", pairs):
            if len(keys):
                attempt.metrics.count("map.out", len(keys), keys.nbytes + values.nbytes)
                with attempt.metrics.phase("sort"):
                    values = self._prepare(keys, values)
                    # A node's merge reorders pairs, which shows wherever the first of equal things is kept.
                    keeps_first = self._reduction is not None and self._reduction.keeps_first
                    self.key_types.add(_key_type(objects.tuples([keys, values]) if keeps_first else keys))
                    sorter.add(to_block(keys, values))
                attempt.safepoint()
        sorter.finish()
        self.digest = hash(tuple(run.digest for run in sorter.runs))
        return Output([run.path for run in sorter.runs], samples=list(map(list, sorter.samples)))

    def _prepare(self, keys: Column, values: Column) -> Column:
        """Return the values as the shuffle carries them: tagged with their source for a Join, or as states."""
        if isinstance(self._job.reducer, Join):
            source = self._attempt.assignment.split_range.source
            is_only_looked_up = source > 0 and self._job.reducer.filters
            carried = pa.nulls(len(values)) if is_only_looked_up else values
            return objects.tuples([objects.constant(source, len(values)), carried])
        if self._reduction is None:
            return values
        refused = partial(_first_refused, self._reduction, keys, values)
        with blaming(lambda: refused() | self._only_file()):
            return self._reduction.lift(values)

    def _only_file(self) -> dict[str, Any]:
        """Name the task's file for an error. If it reads several, a block of pairs may come from any of them."""
        is_alone = len(self._attempt.assignment.split_range.segments) == 1
        return {"path": self._attempt.context.path} if is_alone else {}

    def _output(self) -> Pairs:
        attempt, fused = self._attempt, self._attempt.plan.fused
        key_use = Use.KEY if self._job.reducer is not None else None if fused.gives_records else Use.VALUE
        return through(fused.map_steps(attempt.assignment.split_range.source), InputFeed(attempt), attempt, key_use)


def _key_type(keys: Column) -> str:
    """Name the type of some keys, or return "mixed" if keys can be equal but not identical, like 0.0 and -0.0."""
    if keys.type in (PICKLED, FLOAT) or isinstance(keys, pa.UnionArray):
        return "mixed"
    return "mixed" if "mixed" in map(_key_type, objects.fields(keys)) else str(keys.type)


def _first_refused(reduction: Reduction, keys: Column, values: Column) -> dict[str, Any]:
    """Find the first key whose value the aggregator refuses, for the error message."""
    for row in range(len(keys)):
        try:
            reduction.lift(values.slice(row, 1))
        except Exception:
            return key_at(keys, row)
    return {}
