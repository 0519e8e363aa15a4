"""Read a small sample of a source, for `check_combiner`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import replace

from aiomr.formats.base import Chunk, Source, Span
from aiomr.formats.splits import Planning, Segment

PLACES = 8


class SampledSource(Source):
    """Reads about `records` records from the start of each of `PLACES` splits of another source.

    The splits of files are spread over the whole input. Those of a stream of items are its first ones.
    """

    def __init__(self, source: Source, records: int) -> None:
        self._source, self._records, self.storage = source, records, source.storage

    def files(self) -> list[Segment]:
        return self._source.files()

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        wanted = PLACES
        async with aclosing(self._source.splits(files, replace(planning, workers=PLACES))) as stream:  # type: ignore[type-var]
            async for splits in stream:
                chosen = splits[:: len(splits) // wanted or 1][:wanted]
                yield [self._head(split) for split in chosen]
                if not (wanted := wanted - len(chosen)):
                    return

    def _head(self, split: list[Segment]) -> list[Segment]:
        """Return the first segments of a split, enough to hold the sample if a record is at most a kilobyte."""
        width = 0
        for count, segment in enumerate(split, 1):
            if (width := width + segment.width) >= 1000 * self._records:
                return split[:count]
        return split

    def reader(self) -> Source:
        return SampledSource(self._source.reader(), self._records)

    def read(self, span: Span) -> Iterator[Chunk]:
        left = self._records
        for chunk in self._source.read(span):
            yield chunk
            if (left := left - (chunk.data.count(b"\n") if isinstance(chunk.data, bytes) else len(chunk.data))) <= 0:
                return
