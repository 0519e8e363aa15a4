"""Read a map task's range, and give up its unread end when the scheduler asks."""

from __future__ import annotations

import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, takewhile

from aiomr.formats.base import BadRecord, Chunk, Form, Span
from aiomr.formats.splits import Extract, Segment
from aiomr.history import Skipped
from aiomr.scheduler.events import SplitAnswered
from aiomr.storage.fetching import Blocks
from aiomr.storage.files import File
from aiomr.storage.growth import Log, check_unchanged
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import StoreError, StoreUnavailable
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.blame import OWN_WORK, Blamed
from aiomr.worker.cursor import Cursor
from aiomr.worker.remote_inputs import Part, RemoteInputs


class RangeReader:
    """Gives the chunks of a map attempt's range.

    It converts between two kinds of position: in a file, and in the split, whose segments lie end to end.
    """

    def __init__(self, attempt: WorkerAttempt, form: Form) -> None:
        self._attempt = attempt
        self._form = form
        assigned = attempt.assignment.split_range
        self._source = attempt.plan.readers[assigned.source]
        self._remote = RemoteInputs(self._source)
        self._segments = assigned.segments
        self._bases = [0, *accumulate(segment.width for segment in assigned.segments)]
        self._end = assigned.end
        self._shift = 0  # from a position in the current file to the task's
        self._span = Span("", 0, 0, 0)
        self._is_cut = False  # within a chunk, so the reader has gone too far to be resumed
        self.low = self.high = 0  # the progress before and after the current chunk

    def chunks(self) -> Iterator[Chunk]:
        with closing(self._remote):
            yield from self._chunks()

    def _part(self, at: int) -> Part:
        segment, shift = self._segments[at], self._bases[at] - self._segments[at].start
        return segment, max(self._attempt.start - shift, segment.start), min(self._end - shift, segment.end)

    def _chunks(self) -> Iterator[Chunk]:
        attempt = self._attempt
        numbers = range(bisect_right(self._bases, attempt.start) - 1, len(self._segments))
        parts = map(self._part, takewhile(lambda at: self._bases[at] < self._end, numbers))
        for at, segment in zip(numbers, self._remote.opened(parts)):
            if self._bases[at] >= self._end:  # the task has been split since this was fetched
                break
            self._shift = self._bases[at] - segment.start
            _, first, last = self._part(at)
            size = segment.extract.size if segment.extract else segment.size
            self._span = Span(segment.path, size, first, last, self._form, self._reject, segment.detail)
            if segment.log:
                self._span.log = Log(segment.path, segment.size, segment.log, attempt.assignment.number == 0)
            attempt.context.path = None if segment.is_scratch else str(segment.path)
            attempt.context.span = None if segment.is_scratch else (first, last)
            try:
                yield from self._read(segment)
            finally:
                if blocks := self._blocks:
                    blocks.release()
            if not segment.is_scratch:
                attempt.metrics.count("map.in", 0, _stored(segment, self._span.end) - _stored(segment, first))
        self._remote.check_unchanged()
        attempt.reach(attempt.size)

    def _read(self, segment: Segment) -> Iterator[Chunk]:
        attempt = self._attempt
        if isinstance(segment.path, RemoteFile):
            self._remote.note_begun(segment.path)
        _check_unchanged(segment)
        if extract := segment.extract:
            self._span.extract = extract if extract.path else self._restored(segment, extract)
        chunks = self._source.read(self._span)
        with closing(attempt.timed("read", chunks)) as timed:  # type: ignore[type-var]
            while not self._is_cut:
                try:
                    chunk = next(timed, None)
                except Exception as error:
                    _check_unchanged(segment)  # the likelier cause
                    if not isinstance(cause := self._store_failure or error, StoreUnavailable):
                        self._remote.check_unchanged()
                    raise Blamed(cause, path=attempt.context.path) from None
                if chunk is None:
                    break
                self.low = self.high
                self.high = max(self.low, min(chunk.end + self._shift, self._end) - attempt.start)
                yield chunk
                self.answer(chunk, None)
        if failure := self._store_failure:
            raise Blamed(failure, path=attempt.context.path)
        _check_unchanged(segment)

    def _restored(self, segment: Segment, extract: Extract) -> Extract:
        """Unpack an extract again. The host dropped it when this task first committed, but that output was lost."""
        folder = self._attempt.assignment.folder
        with OWN_WORK:
            os.makedirs(folder, exist_ok=True)
            with (path := File(os.path.join(folder, "extract"))).create() as file:
                for data in self._source.restore(segment):
                    file.write(data)
                    self._attempt.context.keep_alive()
        # It is kept for as long as any chunk is, since a chunk reads it to give a line's number.
        weakref.finalize(restored := replace(extract, path=str(path)), path.discard)
        return restored

    @property
    def _blocks(self) -> Blocks | None:
        return file.blocks if isinstance(file := self._span.path, RemoteFile) else None

    @property
    def _store_failure(self) -> StoreError | None:
        """Why the current file could not be fetched. A format may have taken that for damage, or for the file's end."""
        return blocks.failure if (blocks := self._blocks) else None

    def _reject(self, bad: BadRecord) -> None:
        if failure := self._store_failure:
            raise failure
        self._attempt.skip(Skipped(self._attempt.context.path, bad.place, bad.record, str(bad)), bad)

    def answer(self, chunk: Chunk, cursor: Cursor | None) -> int | None:
        """Reply to a proposal to split, if there is one. Return the index in `chunk` to stop at, or None."""
        attempt = self._attempt
        proposed, stop = attempt.proposal, None
        if proposed is None:
            return None
        attempt.proposal = None
        read = chunk.end + self._shift
        end = max(proposed, read)
        if proposed < read and cursor and cursor.items and chunk.positions:
            positions = chunk.positions()
            # After the first record and every one begun, and after any that shares a position with one of those.
            kept = positions[max(cursor.started, 1) - 1]
            index = max(bisect_left(positions, proposed - self._shift), bisect_right(positions, kept))
            if index < len(positions):
                end, stop = positions[index] + self._shift, index
        if stop is None and end < self._end:
            at = bisect_right(self._bases, end) - 1
            if not self._segments[at].divisible and end > self._bases[at]:
                end = self._bases[at + 1]
            elif end == self._bases[at] and end <= self._span.start + self._shift:
                end = self._end  # the current file has been begun
        if not attempt.start < end < self._end or (stop is not None and not self._is_divisible(end)):
            attempt.send(SplitAnswered(attempt.assignment.attempt, None))
            return None
        # The range shrinks before the answer leaves, so no record can belong to both tasks.
        self._end, attempt.size = end, end - attempt.start
        self._span.end = min(self._span.end, end - self._shift)
        if blocks := self._blocks:
            blocks.window = range(blocks.window.start, min(blocks.window.stop, self._span.end))
        self._is_cut |= stop is not None
        attempt.send(SplitAnswered(attempt.assignment.attempt, end))
        return stop

    def _is_divisible(self, position: int) -> bool:
        return self._segments[bisect_right(self._bases, position) - 1].divisible


def _stored(segment: Segment, position: int) -> int:
    """Convert a position to a number of bytes as they are stored, which is what the statistics count."""
    return segment.extract.stored * position // segment.extract.size if segment.extract else position


def _check_unchanged(segment: Segment) -> None:
    if not segment.is_scratch and not isinstance(segment.path, RemoteFile):
        check_unchanged(segment.path, segment.size, segment.version, segment.log)
