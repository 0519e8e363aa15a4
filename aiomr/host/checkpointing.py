"""Save a job's finished tasks in a checkpoint, and find those that an earlier run has saved.

A map task is reused if its *key* and its input are the same. The key stands for the code and the settings. A reduce
task's key also names the very map outputs that it read, so that two versions of a random mapper are never mixed.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from aiomr.errors import OutputError
from aiomr.formats.splits import Segment
from aiomr.host.preparation import Prepared
from aiomr.scheduler import events as e
from aiomr.shipping.fingerprint import Fingerprint, digest_of_data
from aiomr.storage import checkpoints
from aiomr.storage.checkpoints import CheckpointFolder
from aiomr.storage.files import File
from aiomr.version import __version__
from aiomr.worker.protocol import Output

SLICE_SECONDS = 10.0

# Takes a number that no other task has, and a saved task's files by name. Puts them where a running task would have,
# and returns their paths by name.
Restore = Callable[[int, dict[str, File]], dict[str, str]]


@dataclass
class _Record:
    """What is saved of a task besides its files."""

    index: int  # of its split or partition
    low: bytes | None
    piece: e.Reused
    input: str  # for a map task, a digest of what it read


class JobCheckpoint:
    """One job's part of a checkpoint. `open` and the methods that find tasks run in a thread."""

    def __init__(self, folder: CheckpointFolder, prepared: Prepared, partitions: int, restore: Restore) -> None:
        self._folder, self._prepared, self._partitions, self._restore = folder, prepared, partitions, restore
        self._saved_maps: dict[int, list[tuple[str, _Record]]] = defaultdict(list)
        self._inputs: dict[int, list[tuple[str, Segment]]] = {}  # for each split, its segments with their identities
        self._entries: dict[int, str] = {}  # by attempt
        self._maps: dict[tuple[int, int], str] = {}  # the names of the committed map tasks' entries, by place
        self._reduce_key: str | None = None
        self._needs: set[Any] = set()  # the classes and functions that the input's records refer to
        self._needs_digest = ""
        self._numbers = count()

    def open(self) -> None:
        assert self._prepared.fingerprints
        mapping, self._reducing = (each.digest() for each in self._prepared.fingerprints)
        self._map_key = _digest(__version__, mapping, self._partitions)
        for entry, record in self._folder.records(self._map_key):
            self._saved_maps[record.index].append((entry, record))

    # Saving

    def new_entry(self, launch: e.Launch, cuts: list[bytes | None]) -> str | None:
        """Return where an attempt is to keep its files."""
        if launch.attempt.kind == "merge":
            return None
        key = self._map_key if launch.attempt.kind == "map" else self._key_of_reduces(cuts)
        entry = self._entries[launch.attempt.id] = self._folder.new_entry(key)
        return entry

    def note_commit(self, commit: e.Commit) -> Callable[[], None] | None:
        """Take note of a task's output. Return a function that completes its entry, unless that is complete."""
        attempt, output = commit.attempt, commit.succeeded.output
        if attempt.kind == "merge":
            return None
        entry = self._entries[attempt.id] = output.entry
        if attempt.kind == "map":
            self._maps[commit.index, attempt.start], self._reduce_key = os.path.basename(entry), None
        if self._is_final(attempt.kind):
            self._folder.entry_of.update(dict.fromkeys(output.paths, os.path.basename(entry)))
        if attempt.origin == "reused":
            return None
        read = self._input_of(commit.index, attempt.start, attempt.size) if attempt.kind == "map" else ""
        piece = e.Reused(attempt.start, commit.is_last, commit.high, commit.succeeded)
        return lambda: checkpoints.write_record(entry, _Record(commit.index, commit.low, piece, read))

    def discard(self, attempt: int) -> None:
        if entry := self._entries.pop(attempt, None):
            checkpoints.discard(entry)

    def _key_of_reduces(self, cuts: list[bytes | None]) -> str:
        self._reduce_key = self._reduce_key or _digest(self._map_key, self._reducing, sorted(self._maps.items()), cuts)
        return self._reduce_key

    def _is_final(self, kind: str) -> bool:
        return kind == ("reduce" if self._partitions else "map")

    # Finding

    def find_maps(
        self, splits: list[list[Segment]], first: int, source: int, needs: set[Any], *, divisible: bool
    ) -> list[list[e.Reused]]:
        """Return the saved pieces of each split, whose numbers start at `first`. Its records refer to `needs`."""
        if needs != self._needs:
            self._needs, self._needs_digest = needs, Fingerprint(needs).digest()
        files = {each.path: each for split in splits for each in split}
        versions = {path: self._version_of(segment) for path, segment in files.items()}
        for index, split in enumerate(splits, first):
            self._inputs[index] = [
                (_digest(source, self._needs_digest, versions[each.path], _reading_of(each)), each) for each in split
            ]
        return [list(self._saved_of_split(index, divisible)) for index in range(first, first + len(splits))]

    def _saved_of_split(self, index: int, divisible: bool) -> Iterator[e.Reused]:
        reached, width = 0, sum(segment.width for _, segment in self._inputs[index])
        saved = self._saved_maps.pop(index, [])
        for entry, record in sorted(saved, key=lambda each: (each[1].piece.start, -each[1].piece.succeeded.size)):
            start, size = record.piece.start, record.piece.succeeded.size
            fits = start >= reached and (divisible or size == width)  # a program can tell where its task ends
            is_same = fits and record.input == self._input_of(index, start, size)
            if is_same and (piece := self._restored(entry, record.piece, "map")):
                reached = start + size
                yield replace(piece, is_last=reached == width)

    def find_reduces(self, cuts: list[bytes | None]) -> dict[int, list[e.Reused]]:
        """Return, for each partition, the saved pieces that run on from its first key."""
        saved = defaultdict(list)
        for entry, record in self._folder.records(self._key_of_reduces(cuts)):
            saved[record.index, record.low].append((entry, record.piece))

        def first_intact(partition: int, low: bytes | None) -> e.Reused | None:
            return next(filter(None, (self._restored(*each, "reduce") for each in saved[partition, low])), None)

        found: dict[int, list[e.Reused]] = defaultdict(list)
        for partition in range(self._partitions):
            low, start = None, 0
            while piece := first_intact(partition, low):
                found[partition].append(replace(piece, start=start))
                if piece.is_last:
                    break
                low, start = piece.high, start + piece.succeeded.size
        return found

    def _restored(self, entry: str, piece: e.Reused, kind: str) -> e.Reused | None:
        output: Output = piece.succeeded.output
        if (files := checkpoints.verified(entry, output.checksums)) is None:
            return None
        try:
            paths = self._restore(next(self._numbers), files) if self._is_final(kind) else files
        except OSError as error:
            raise OutputError(
                f"saved work cannot be copied out of {self._folder.path} ({error}). Mend that, and run the job again"
            ) from None
        output = replace(output, paths=[str(paths[name]) for name in list(files)[: len(output.paths)]], entry=entry)
        return replace(piece, succeeded=replace(piece.succeeded, output=output))

    def _input_of(self, index: int, start: int, size: int) -> str:
        """Sum up what a range of a split holds."""
        covered, end = [], start + size
        for identity, segment in self._inputs[index]:
            if start < segment.width and end > 0:
                covered.append((identity, segment.start + max(start, 0), segment.start + min(end, segment.width)))
            start, end = start - segment.width, end - segment.width
        overshoots = end > 0  # the split has shrunk since the range was saved
        return _digest(covered, overshoots)

    def _version_of(self, segment: Segment) -> object:
        """Return something that changes whenever the bytes of a segment's file do."""
        file = File(segment.path)
        if not segment.is_scratch:
            return segment.path, segment.size, segment.version, file.change_mark()
        if entry := self._folder.entry_of.get(file):
            return entry
        with file.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def _reading_of(segment: Segment) -> object:
    """Return what decides the records at a segment's positions, besides the bytes of its file."""
    detail = segment.detail if isinstance(segment.detail, int | None) else digest_of_data(segment.detail)
    return detail, segment.extract and (segment.extract.offset, segment.extract.size, segment.extract.problem)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="surrogatepass")).hexdigest()
