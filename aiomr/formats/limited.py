"""Apply `limit=` to a source of files, whose positions say nothing of how many records lie before them.

The host reads the source from its start, and counts the records of each segment until it has enough. Those records
then get evenly spaced positions of their own. So tasks can share them, even within one compressed file, and every
attempt agrees on which they are. A record that cannot be read counts like any other.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aiomr.errors import InputError, UsageError
from aiomr.formats.base import BadRecord, BlockChunk, Chunk, Form, Source, Span
from aiomr.formats.splits import Planning, Segment, pack
from aiomr.storage.growth import Log
from aiomr.storage.remote import RemoteFile
from aiomr.task_context import context


class _Counted(NamedTuple):
    """The `detail` of a segment whose record `i` has the position `i * stride`."""

    original: Segment
    stride: int  # the mean bytes of a record, so that `split_size` and the statistics are still in bytes


class LimitedSource(Source):
    """The first `Planning.limit` records of another source, which tasks will read in the given `form`."""

    def __init__(self, source: Source, form: Form) -> None:
        self._source, self._form, self.storage = source, form, source.storage

    def needs(self) -> Sequence[Any]:
        return self._source.needs()

    def files(self) -> list[Segment]:
        return self._source.files()

    def reader(self) -> Source:
        return LimitedSource(self._source.reader(), self._form)

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        counted, left = [], planning.limit or 0
        async with aclosing(self._segments(files, planning)) as segments:  # type: ignore[type-var]
            while left and (segment := await anext(segments, None)):
                count, stride = await self._count(segment, left, planning)
                if count := min(count, left):
                    # A task reads past the records before its own, which would be costly for many small tasks.
                    divisible = segment.divisible or not planning.split_size
                    detail = _Counted(segment, stride)
                    counted.append(replace(segment, start=0, end=count * stride, divisible=divisible, detail=detail))
                    left -= count
                if segment.extract and counted:  # it is from a pipe, whose next records may be long in coming
                    yield _packed(counted, planning)
                    counted = []
        yield _packed(counted, planning)

    async def _segments(self, files: list[Segment], planning: Planning) -> AsyncIterator[Segment]:
        async with aclosing(self._source.splits(files, planning)) as stream:  # type: ignore[type-var]
            async for splits in stream:
                for split in splits:
                    for segment in split:
                        yield segment

    async def _count(self, segment: Segment, enough: int, planning: Planning) -> tuple[int, int]:
        """Count a segment's records until there are `enough`. Returns the count, and the mean size of a record."""
        count, end = 0, segment.start

        def reject(_: BadRecord) -> None:
            nonlocal count
            if (count := count + 1) >= enough:  # or a file of bad records would be read to its end
                raise _Enough

        log = Log(segment.path, segment.size, segment.log, is_first_attempt=True) if segment.log else None
        size = segment.extract.size if segment.extract else segment.size
        blocks = None
        if isinstance(path := segment.path, RemoteFile):
            path = RemoteFile(path, path.store, path.known)
            path.blocks = blocks = path.new_blocks()
        like = Span(path, size, 0, 0, self._form, reject, log=log, extract=segment.extract)
        chunks = self._read_original(segment, like)
        try:
            # One chunk at a time, so that the job can be cancelled.
            while count < enough and (chunk := await planning.in_thread(partial(next, chunks, None))):
                count, end = count + _length(chunk.data), min(chunk.end, segment.end)
        except _Enough:
            pass
        except UsageError:
            raise
        except Exception as error:
            if count < enough:
                raise InputError(f"{segment.path} cannot be read: {error}") from error
        finally:
            with suppress(ValueError):  # after a cancellation a thread may still be in it
                chunks.close()
        if blocks and blocks.failure:  # the format has taken it for a bad record, or for the file's end
            raise blocks.failure
        return count, max((end - segment.start) // max(count, 1), 1)

    def _read_original(self, segment: Segment, like: Span) -> Generator[Chunk, None, None]:
        """Read the whole of one of the source's own segments, in the manner of the span `like`."""
        yield from self._source.read(replace(like, start=segment.start, end=segment.end, detail=segment.detail))

    def first_read(self, size: int, start: int, end: int) -> range:
        return range(0)  # these positions are not the file's

    def restore(self, segment: Segment) -> Iterator[bytes]:
        return self._source.restore(segment)

    def read(self, span: Span) -> Iterator[Chunk]:
        original, stride = span.detail
        seen = 0

        def own() -> range:
            """The numbers of the span's records. They are fewer once the task has been split."""
            return range(-(-span.start // stride), -(-span.end // stride))

        def reject(bad: BadRecord) -> None:
            nonlocal seen
            if (seen := seen + 1) - 1 in own():
                span.reject(bad)
            if seen >= own().stop:
                raise _Enough

        with suppress(_Enough):
            for chunk in self._read_original(original, replace(span, reject=reject)) if own() else ():
                first, seen = seen, seen + _length(chunk.data)
                if (start := max(first, own().start)) < (stop := min(seen, own().stop)):
                    data, place = _sliced(chunk.data, start - first, stop - first), chunk.place
                    positions = partial(range, start * stride, stop * stride, stride)
                    parts = data, min(stop * stride, span.end), partial(_shifted, place, start - first), positions
                    if isinstance(chunk, BlockChunk):
                        yield BlockChunk(*parts, chunk.rows(start - first, stop - first))
                    else:
                        yield Chunk(*parts)
                if seen >= own().stop:
                    return
                context().keep_alive()


def _packed(counted: list[Segment], planning: Planning) -> list[list[Segment]]:
    size = planning.split_size or -(-sum(segment.width for segment in counted) // planning.workers)
    return pack(counted, size, separate=planning.separate_files)


class _Enough(BaseException):
    """Stops a reader whose last wanted record is a bad one. Readers catch every Exception, to find bad records."""


def _length(data: Any) -> int:
    return data.count(b"\n") if isinstance(data, bytes) else len(data)


def _sliced(data: Any, start: int, stop: int) -> Any:
    if stop - start == _length(data):
        return data
    return b"\n".join([*data.split(b"\n")[start:stop], b""]) if isinstance(data, bytes) else data[start:stop]


def _shifted(place: Callable[[int], str], skipped: int, index: int) -> str:
    return place(skipped + index)
