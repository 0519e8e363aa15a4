"""Pass records through a mapper and its steps. Neighbouring per-record functions run as one loop."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from aiomr.columns.arrays import Column
from aiomr.columns.batches import as_mask, pairs_from_batch, records_from_batch
from aiomr.columns.collect import Collector, PairCollector
from aiomr.columns.keys import Use
from aiomr.errors import InputError, brief
from aiomr.formats.base import BlockChunk, Chunk, Pairs
from aiomr.halving import in_halves
from aiomr.history import Skipped
from aiomr.job import Program, is_async
from aiomr.steps import Filter, MapperStep, Step
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import Blamed, blaming, shortage_in, summarize, without_whole
from aiomr.worker.calls import Caller
from aiomr.worker.feeds import Feed, InputFeed, OutputFeed, Pass
from aiomr.worker.fusing import MOST_STEPS, StepsCaller

Where = dict[str, Any]  # the keywords of `Blamed`


def through(steps: Sequence[Step], feed: Feed, attempt: WorkerAttempt, key_use: Use | None) -> Pairs:
    """Yield what the steps make of the feed's records: pairs whose keys have `key_use`, or with None any records."""
    groups = _grouped(steps)
    if not groups or (key_use and _takes_chunks(last := groups[-1][0]) and not isinstance(last, MapperStep)):
        groups.append([])  # a loop of no steps, which checks that the records are pairs
    for group in groups[:-1]:
        feed = OutputFeed(_run(group, feed, attempt, None), attempt, feed)
    return _run(groups[-1], feed, attempt, key_use)


def _takes_chunks(step: Step) -> bool:
    return step.is_batched or isinstance(step.fn, Program)


def _grouped(steps: Sequence[Step]) -> list[list[Step]]:
    groups: list[list[Step]] = []
    for step in steps:
        if not groups or _takes_chunks(step) or _takes_chunks(groups[-1][0]) or len(groups[-1]) == MOST_STEPS:
            groups.append([])
        groups[-1].append(step)
    return groups


def _run(group: list[Step], feed: Feed, attempt: WorkerAttempt, key_use: Use | None) -> Pairs:
    if not group or not _takes_chunks(group[0]):
        return _by_record(group, feed, attempt, key_use)
    if isinstance(program := group[0].fn, Program):
        return _by_program(program, feed, attempt)
    return _by_batch(group[0], feed, attempt, key_use or Use.VALUE)


def _by_program(program: Program, feed: Feed, attempt: WorkerAttempt) -> Pairs:
    with blaming(lambda: {"path": attempt.context.path}):
        yield from program.map(feed.chunks(program.form))


def _by_record(steps: list[Step], feed: Feed, attempt: WorkerAttempt, key_use: Use | None) -> Pairs:
    ends_in_mapper = bool(steps) and isinstance(steps[-1], MapperStep)
    if ends_in_mapper or key_use:
        collector: Collector = PairCollector("mapper" if ends_in_mapper else None, key_use or Use.VALUE)
    else:
        collector = Collector()
    is_alone = ends_in_mapper and len(steps) == 1
    with Caller(steps[0].fn, "mapper", attempt) if is_alone else StepsCaller(steps, attempt) as caller:

        def locate(current: Pass, error: BaseException | None = None) -> Where:
            return _record_at(attempt, current) | {"step": caller.failed_step(error or sys.exception())}

        def skip(current: Pass, error: Exception) -> None:
            _skip(attempt, locate(current, error), error)

        caller.setup()
        if isinstance(feed, InputFeed):
            caller.note = attempt.start_note(can_skip=not any(is_async(step.fn) for step in steps))
        for current in feed.passes():
            on_error = partial(skip, current) if attempt.plan.most_skipped else None
            plain_type = partial(feed.plain_type, current.chunk)
            with blaming(partial(locate, current)):
                collect = partial(caller.collect, collector, current.cursor, on_error=on_error)
                if note := caller.note:
                    where = partial(_record_at, attempt, current)
                    items = note.each(current.items, where, partial(_skip_killer, attempt, current))
                    yield from note.paused_between(collect(items, plain_type=lambda: None))
                else:
                    yield from collect(current.items, plain_type=plain_type)
        yield from caller.finish(collector)


def _record_at(attempt: WorkerAttempt, current: Pass) -> Where:
    chunk, index = current.chunk, current.cursor.current
    record = chunk.data[index]
    return {"path": attempt.context.path, "place": chunk.place(index), "record": brief(record), "whole": record}


def _skip_killer(attempt: WorkerAttempt, current: Pass, error: str) -> None:
    attempt.skip(Skipped(**without_whole(_record_at(attempt, current)), error=error), InputError(error))


def _skip(attempt: WorkerAttempt, where: Where, error: Exception) -> None:
    step, whole = where.pop("step"), where.pop("whole")
    attempt.skip(Skipped(**where, error=summarize(error)), error, step, whole)


def _by_batch(step: Step, feed: Feed, attempt: WorkerAttempt, key_use: Use) -> Pairs:
    """Call a batch function on each chunk. If records may be skipped, halve a batch that fails to find the bad ones."""
    context, is_mapper = attempt.context, isinstance(step, MapperStep)
    convert = partial(pairs_from_batch, key_use=key_use) if is_mapper else partial(records_from_batch, who=step.name)

    def locate(chunk: Chunk, rows: range) -> Where:
        batch = chunk.data.slice(rows.start, len(rows))
        record = brief(batch.slice(0, 1).to_pylist()[0]) + f" and {len(rows) - 1} more" * (len(rows) > 1)
        label = None if is_mapper else step.label
        return {"path": context.path, "place": feed.place(chunk, rows), "record": record, "step": label, "whole": batch}

    def call(chunk: Chunk, rows: range) -> tuple[range, Any]:
        context.keep_alive()
        counters, batch = dict(context.counters), chunk.data.slice(rows.start, len(rows))
        try:
            returned = caller.function(batch)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) or not attempt.plan.most_skipped or shortage_in(error):
                raise Blamed(error, **locate(chunk, rows)) from error
            context.counters = counters  # the halves will count these records again
            raise
        return rows, returned

    def skip(chunk: Chunk, row: int, error: Exception) -> None:
        _skip(attempt, locate(chunk, range(row, row + 1)), error)

    def kept(chunk: Chunk, rows: range, mask: Column) -> Iterator[Any]:
        if not isinstance(chunk, BlockChunk):
            return convert(chunk.data.slice(rows.start, len(rows)).filter(mask))
        keys, values = chunk.rows(rows.start, rows.stop)
        return iter([(None if keys is None else keys.filter(mask), values.filter(mask))])

    def outputs(chunk: Chunk) -> Iterator[Any]:
        for rows, returned in in_halves(range(len(chunk.data)), partial(call, chunk), partial(skip, chunk), Exception):
            with blaming(partial(locate, chunk, rows)):
                if isinstance(step, Filter):
                    yield from kept(chunk, rows, as_mask(returned, len(rows), step.name))
                elif returned is not None:
                    yield from convert(returned)

    with Caller(step.fn, "mapper", attempt) as caller:
        caller.setup()
        note = attempt.start_note() if isinstance(feed, InputFeed) else None
        for chunk in feed.chunks("batch"):
            if note and len(chunk.data):
                for _ in note.each(iter([chunk]), partial(locate, chunk, range(len(chunk.data)))):
                    yield from note.paused_between(outputs(chunk))
            elif not attempt.only_locates:
                yield from outputs(chunk)
        last = caller.hook("finish")
        if is_mapper and not isinstance(last, tuple) and not hasattr(last, "shape"):
            yield from PairCollector("mapper", key_use).pairs(caller.checked(last))
        elif last is not None:
            yield from convert(last)
