"""Runs a reduce attempt: merges one partition of every run, and hands each group to the reducer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from aiomr.aggregators.base import Aggregator
from aiomr.aggregators.choosing import reduction_of
from aiomr.aggregators.reductions import Reduction
from aiomr.aggregators.several import Several
from aiomr.columns import objects
from aiomr.columns.collect import PairCollector
from aiomr.columns.keys import Use
from aiomr.columns.purity import is_plain_column
from aiomr.formats.base import Pairs
from aiomr.formats.text import text
from aiomr.job import Join, Program, identity
from aiomr.shuffle import secondary
from aiomr.shuffle.block import PairBlock
from aiomr.shuffle.grouping import whole_groups
from aiomr.shuffle.merge import Merger
from aiomr.shuffle.runs import Run
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import OWN_WORK, about_key, blaming
from aiomr.worker.calls import Caller
from aiomr.worker.cursor import Cursor
from aiomr.worker.feeds import OutputFeed
from aiomr.worker.joining import join_reducer
from aiomr.worker.key_range import Groups, KeyRangeReader
from aiomr.worker.mapping import through
from aiomr.worker.notes import Note
from aiomr.worker.pieces import write_divisibly
from aiomr.worker.protocol import Output
from aiomr.worker.shuffling import shuffle_for, value_ranker
from aiomr.worker.spool import Spooler
from aiomr.worker.streamed import Streamer

_MOST_LISTED = 1 << 15  # a key with more values than this has them streamed, and not made into one list


def open_inputs(attempt: WorkerAttempt, open_run: Callable[[str], Run] = Run.open) -> Iterator[Run]:
    for source in attempt.assignment.inputs:
        for path in source.paths:
            attempt.context.keep_alive()
            yield open_run(path)


class ReduceTask:
    def __init__(self, attempt: WorkerAttempt) -> None:
        self._attempt = attempt
        self._job = attempt.plan.job
        self._shuffle = shuffle_for(attempt)
        self._collector = PairCollector("reducer", Use.VALUE)
        self._streamer = Streamer(self._shuffle)
        self._keys = KeyRangeReader(attempt)
        self._note: Note | None = None
        self._low = self._high = 0.0  # the progress before and after the latest block

    def run(self) -> Output:
        attempt, keys = self._attempt, self._keys
        attempt.context.read_partition, attempt.on_proposal = keys.partition, keys.propose
        self._note = attempt.start_note()
        try:
            output = self._deliver(self._pairs())
        finally:
            keys.close()
            attempt.on_proposal, attempt.context.read_partition = None, lambda: None  # they would make a cycle
            keys.check()
            self._streamer.check()
        self._count_input()
        return output

    def _pairs(self) -> Pairs:
        """Return the output of the reducer and of any steps after it."""
        pairs, fused = self._reduce(self._blocks()), self._attempt.plan.fused
        if not fused.after:
            return pairs
        feed = OutputFeed(pairs, self._attempt)
        return through(fused.after, feed, self._attempt, None if fused.gives_records else Use.VALUE)

    def _deliver(self, pairs: Pairs) -> Output:
        attempt, keys = self._attempt, self._keys
        if not attempt.plan.output or not (keys.is_divisible or keys.is_piece):
            return attempt.deliver("reduce", pairs)
        output = attempt.deliver("reduce", pairs, partial(write_divisibly, attempt.plan.output, keys))
        if keys.is_piece:  # the host counts the part's bytes, once it has written them
            output.is_piece, attempt.metrics.figures["reduce.out.bytes"] = True, 0
        return output

    def _count_input(self) -> None:
        figures = self._attempt.metrics.figures
        if self._keys.is_piece:  # the merge has read past the cut, and so has counted records of the next piece
            with OWN_WORK:
                figures["shuffle.out.records"], figures["shuffle.out.bytes"] = self._keys.measure()
        else:
            figures["shuffle.out.bytes"] = self._attempt.size

    def _blocks(self) -> Iterator[PairBlock]:
        attempt = self._attempt
        with attempt.metrics.phase("merge"):
            runs = self._keys.runs = list(open_inputs(attempt, attempt.assignment.key_range.open))
        size = attempt.size = attempt.size or sum(run.size for run in runs)
        merger = Merger(runs, self._shuffle)
        with OWN_WORK:
            for block in merger.blocks():
                self._low, self._high = self._high, merger.share_done * size
                attempt.reach(self._low)
                yield block

    def _reduce(self, blocks: Iterator[PairBlock]) -> Pairs:
        reducer, attempt = self._job.reducer, self._attempt
        # Other aggregators' states are not the user's values, and their results do not depend on the order.
        has_values = not isinstance(reducer, Aggregator) or reduction_of(reducer).serves_as_combiner
        if self._job.sort_values and has_values:
            blocks = secondary.sort_values(blocks, value_ranker(attempt, self._job.sort_values), self._shuffle)
        if isinstance(reducer, Program) or reducer is identity:
            attempt.diverge()  # for the steps after it
        if isinstance(reducer, Program):
            yield from reducer.reduce(self._keys.counted(blocks))
        elif reducer is identity:
            yield from _with_first_keys(self._keys.within(whole_groups(blocks)))
        elif isinstance(reducer, Aggregator):
            yield from self._aggregate(reduction_of(reducer), blocks)
        elif isinstance(reducer, Join):
            with Spooler(attempt.assignment.folder) as spooler:
                is_text = isinstance(attempt.plan.output, text) and not attempt.plan.fused.after
                joined = join_reducer(reducer, len(self._job.mappers), spooler, is_text=is_text)
                yield from self._call_each(joined, blocks)
        else:
            yield from self._call_each(reducer, blocks)

    def _call_each(self, reducer: Any, blocks: Iterator[PairBlock]) -> Pairs:
        with Caller(reducer, "reducer", self._attempt) as caller:
            caller.setup()
            self._attempt.diverge()
            for whole in self._keys.within(whole_groups(blocks)):
                yield from self._call(caller, whole)
            yield from caller.finish(self._collector)

    def _call(self, caller: Caller, whole: Groups) -> Pairs:
        if not isinstance(whole, PairBlock):
            yield from self._call_streamed(caller, whole)
        elif len(whole) == 1 and len(whole.values) > _MOST_LISTED:
            yield from self._call_streamed(caller, iter([whole]))
        else:
            yield from self._call_listed(caller, whole)
        self._attempt.safepoint()

    def _call_listed(self, caller: Caller, block: PairBlock) -> Pairs:
        if block.bounds is not None and not block.counts.all():  # a combiner has dropped some keys
            block = block.take(np.flatnonzero(block.counts))
            if not len(block):
                return iter(())
        values = objects.in_groups(block.values, block.bounds)
        if block.bounds is not None:
            values = self._attempt.metrics.watch_each("values", values, at_once=None if caller.is_async else 1)
        are_plain = is_plain_column(block.keys) and is_plain_column(block.values)
        return self._collect(caller, block, values, are_plain=are_plain)

    def _call_streamed(self, caller: Caller, group: Iterator[PairBlock]) -> Pairs:
        first, pieces = _open_group(group)
        if pieces:
            yield from self._collect(caller, first, iter([self._streamer.open(pieces)]), are_plain=False)
            self._streamer.move_on()

    def _collect(self, caller: Caller, block: PairBlock, values: Iterator[Iterator[Any]], *, are_plain: bool) -> Pairs:
        cursor = self._attempt.cursor(objects.to_list(block.keys), self._low, self._high)
        caller.note, locate = self._note, partial(_current_key, cursor)
        collect = partial(caller.collect, self._collector, cursor)
        with blaming(locate):
            for unread in self._keys.passes(block, cursor):
                if note := self._note:
                    yield from note.paused_between(collect(note.each(unread, locate), values, plain_type=lambda: None))
                else:
                    yield from collect(unread, values, plain_type=lambda: object if are_plain else None)

    def _aggregate(self, reduction: Reduction, blocks: Iterator[PairBlock]) -> Pairs:
        def reduce(key: Any, states: Iterator[Any]) -> Iterator[Any]:
            yield key, reduction.result(states)

        self._attempt.diverge()
        caller = Caller(reduce, "reducer", self._attempt)
        for whole in self._keys.within(whole_groups(blocks, self._shuffle.buffer_bytes // 8)):
            if not isinstance(whole, PairBlock):
                yield from self._aggregate_large(reduction, whole)
            elif (results := reduction.result_kernel(whole)) is not None:
                yield whole.keys, results
            elif not isinstance(reduction, Several):
                yield from self._call(caller, whole)
            elif len(whole) == 1 and len(whole.values) > _MOST_LISTED:
                yield from self._aggregate_large(reduction, iter([whole]))
            else:
                yield from self._collect(caller, whole, reduction.groups(whole), are_plain=False)
                self._attempt.safepoint()

    def _aggregate_large(self, reduction: Reduction, group: Iterator[PairBlock]) -> Pairs:
        first, pieces = _open_group(group)
        assert pieces
        [key] = objects.to_list(first.keys)
        locate = partial(about_key, key)
        with blaming(locate):
            keys = self._note.each(iter([key]), locate) if self._note else [key]
            pairs = list(self._collector.pairs([(each, self._result_of_large(reduction, pieces)) for each in keys]))
        yield from pairs
        self._attempt.safepoint()

    def _result_of_large(self, reduction: Reduction, pieces: Iterator[PairBlock]) -> Any:
        """Return the result for one group whose states may not fit in memory."""
        if isinstance(reduction, Several):
            with OWN_WORK, self._shuffle.new_run() as writer:  # each member reads the group in its turn
                for piece in pieces:
                    writer.write(piece)
            run, results = Run(writer.path, self._shuffle.codec, writer.entries), {}
            for number, (name, member) in enumerate(zip(reduction.names, reduction.members)):
                shares = (reduction.share(piece, number) for piece in run.blocks())
                results[name] = self._result_of_large(member, (share for share in shares if len(share.values)))
            os.unlink(run.path)
            return results
        if reduction.needs_sorted_values:
            _, count, ordered = secondary.sort_on_disk(pieces, value_ranker(self._attempt, True), self._shuffle)
            return reduction.result_of_sorted(ordered, count)
        return reduction.result(self._streamer.open(pieces))


def _current_key(cursor: Cursor) -> dict[str, Any]:
    return about_key(cursor.items[cursor.current])


def _open_group(pieces: Iterator[PairBlock]) -> tuple[PairBlock, Iterator[PairBlock] | None]:
    """Return a group's first piece, which has its key, and those of its pieces that have values, if any do."""
    first = next(pieces)
    filled = (piece for piece in chain([first], pieces) if len(piece.values))
    head = next(filled, None)
    return first, None if head is None else chain([head], filled)


def _with_first_keys(wholes: Iterator[Groups]) -> Pairs:
    """Yield the pairs unchanged, except that a group which spans blocks keeps the key of its first piece.

    Equal keys can differ, as 1 and 1.0 do, and the output must not depend on where blocks end.
    """
    for whole in wholes:
        if isinstance(whole, PairBlock):
            yield whole.pairs()
            continue
        keys = None
        for piece in whole:
            keys = piece.keys if keys is None else keys
            yield PairBlock(keys, piece.values, piece.bounds).pairs()
