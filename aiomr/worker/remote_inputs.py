"""The files of a map task that are in stores: fetch the small ones before their turn, and see that none has changed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from aiomr.formats.base import Source
from aiomr.formats.splits import Segment
from aiomr.storage.fetching import AHEAD_BYTES, AHEAD_FILES, SMALL
from aiomr.storage.growth import changed
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import REQUESTS, Entry, Store
from aiomr.storage.urls import is_url

Part = tuple[Segment, int, int]  # a segment, and the positions in its file between which it is to be read


class RemoteInputs:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._threads: ThreadPoolExecutor | None = None
        self._unchecked: dict[Store, list[tuple[str, Entry]]] = defaultdict(list)

    def opened(self, parts: Iterable[Part]) -> Iterator[Segment]:
        """Yield the parts' segments in order. The path of each that is in a store is now its `File`."""
        waiting, held = deque[tuple[Segment, int]](), 0
        for segment, start, end in parts:
            waiting.append(self._open(segment, start, end) if is_url(segment.path) else (segment, 0))
            held += waiting[-1][1]
            while waiting and (not held or held + SMALL > AHEAD_BYTES or len(waiting) > AHEAD_FILES):
                held -= waiting[0][1]
                yield waiting.popleft()[0]
        while waiting:
            yield waiting.popleft()[0]

    def _open(self, segment: Segment, start: int, end: int) -> tuple[Segment, int]:
        """Also returns the number of bytes that are now on their way."""
        url = str(segment.path)
        file = RemoteFile(url, self._source.storage.store(url), Entry(segment.size, segment.version))
        self._threads = self._threads or ThreadPoolExecutor(REQUESTS, "aiomr-fetch")
        file.blocks = blocks = file.new_blocks(self._threads)
        if not segment.extract:
            blocks.window = self._source.first_read(segment.size, start, end)
        if is_small := 0 < len(blocks.window) <= SMALL:
            blocks.fetch_window()
        return replace(segment, path=file), len(blocks.window) * is_small

    def note_begun(self, file: RemoteFile) -> None:
        assert file.known
        self._unchecked[file.store].append((str(file), file.known))

    def check_unchanged(self) -> None:
        """Raise unless every file that has been begun is as it was listed. No read can then have mixed versions.

        Doing so once, before the task commits, spares a request for each file.
        """
        while self._unchecked:
            store, files = self._unchecked.popitem()
            if found := store.changed_among(files):
                raise changed(found[0], "was removed" if found[1] else "changed")

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
