"""A source of text, CSV or JSON Lines whose paths include pipes. Their records are mapped while they are still open.

A pipe is cut into extracts, like a compressed file. Its first lines are also saved as its *head*. That file stands
for the pipe in a segment, and is where every task finds a CSV header or the columns of a batch.
"""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial
from itertools import chain, groupby
from typing import Self

from aiomr import codecs
from aiomr.errors import InputError, no_scratch
from aiomr.formats.base import Chunk, Form, Format, Span
from aiomr.formats.lines import sharing
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.pipes import STANDARD_INPUT, PipeReader, is_pipe, name_of
from aiomr.formats.lines.reader import after_last_ending
from aiomr.formats.splits import Planning, Segment
from aiomr.storage.files import File

_READ_BYTES = 1 << 20


def stand_in(folder: str, number: int, path: str) -> File:
    """Name the file that stands for the pipe at `path`, which is a source's path of this number."""
    name = "stdin" if path in STANDARD_INPUT else os.path.basename(path)
    os.makedirs(own := os.path.join(folder, f"pipe-{number}"), exist_ok=True)
    return File(os.path.join(own, os.path.splitext(name)[0] if codecs.for_path(name) else name))


def save_as_stored(source: StreamFormat, path: File, pieces: Iterator[bytes]) -> None:
    """Write whole lines from a pipe to a file, in the encoding and the codec that `source` will read it with."""
    if source.is_transcoded:
        pieces = iter([b"".join(pieces).decode(errors="surrogatepass").encode(source.encoding, "replace")])
    with path.create() as file:
        source.codec.write(file, pieces) if source.codec else file.writelines(pieces)


class Piped(Format):
    """Reads the paths of `source`, for one job. Heads are saved in `folder`, and tasks take records in `form`.

    If the job `is_live`, each of its tasks' output is used at once, so records go to a task as soon as the writer
    pauses. A job that `has_reducer` may have to redo a map task that has committed, so its records stay in `folder`.
    """

    def __init__(
        self, source: StreamFormat, folder: str, form: Form, *, is_live: bool, has_reducer: bool = False
    ) -> None:
        super().__init__(source.paths)
        self._source, self._form, self._is_live = source.snapshot(), form, is_live
        self._has_reducer, self.storage = has_reducer, self._source.storage
        self.heads = {at: stand_in(folder, at, path) for at, path in enumerate(self.paths) if is_pipe(path)}
        self._listed: dict[int, list[Segment]] = {}  # each run of paths between pipes, by the number of its first

    @property
    def one_off_name(self) -> str | None:
        return next((name_of(self.paths[at]) for at in self.heads), None)

    def files(self) -> list[Segment]:
        for are_pipes, run in groupby(range(len(self.paths)), self.heads.__contains__):
            if not are_pipes:
                numbers, part = list(run), copy.copy(self._source)
                part.paths = [self.paths[at] for at in numbers]
                self._listed[numbers[0]] = part.files()
        return list(chain.from_iterable(self._listed.values()))

    async def splits(self, files: list[Segment], planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        for at in sorted([*self.heads, *self._listed]):
            stream = (
                self._of_pipe(at, planning) if at in self.heads else self._source.splits(self._listed[at], planning)
            )
            async with aclosing(stream):  # type: ignore[type-var]
                async for splits in stream:
                    yield splits

    async def _of_pipe(self, at: int, planning: Planning) -> AsyncIterator[list[list[Segment]]]:
        planning.note_planned(0)  # there is no telling how much is to come
        is_eager = self._is_live or planning.limit is not None
        reader = PipeReader(self.paths[at], self._source, is_eager=is_eager)
        pipe = _Pipe(self._source, reader, self.heads[at], name_of(self.paths[at]), self._form)
        opening = asyncio.ensure_future(planning.in_thread(partial(pipe.open, planning.limit)))
        try:
            head = await asyncio.shield(opening)
            stream = sharing.piped_splits(self._source, head, pipe, planning, is_eager=is_eager)
            async with aclosing(stream):  # type: ignore[type-var]
                async for splits in stream:
                    if self._has_reducer:
                        await planning.in_thread(partial(_keep, splits))
                    yield splits
        finally:
            reader.stopped.set()
            await asyncio.gather(opening, return_exceptions=True)

    def reader(self) -> Self:
        light = super().reader()
        light._source, light._listed = self._source.reader(), {}
        return light

    def read(self, span: Span) -> Iterator[Chunk]:
        return self._source.read(span)

    def restore(self, segment: Segment) -> Iterator[bytes]:
        if segment.path not in self.heads.values():
            yield from self._source.restore(segment)
        else:
            with _kept(segment).open() as file:
                yield from iter(partial(file.read, _READ_BYTES), b"")


def _kept(segment: Segment) -> File:
    assert segment.extract
    return File(f"{segment.path}.from-{segment.extract.offset}")


def _keep(splits: list[list[Segment]]) -> None:
    """Give each extract a second name, since its first is removed once it has been mapped."""
    for segment in chain.from_iterable(splits):
        if segment.extract and not segment.start and not (kept := _kept(segment)).exists():
            try:
                os.link(segment.extract.path, kept)
            except OSError:  # the file system has no hard links
                with File(segment.extract.path).open() as file, kept.create() as copied:
                    copied.writelines(iter(partial(file.read, _READ_BYTES), b""))


class _Pipe:
    """One pipe, as `sharing` reads it. A slow writer's head is short, so what it showed is checked as more arrives."""

    cutter: sharing.Cutter

    def __init__(self, source: StreamFormat, reader: PipeReader, head: File, name: str, form: Form) -> None:
        self._source, self._reader, self._head, self._name = source, reader, head, name
        self._wanted = source.head_lines(form)
        self._rest = reader.pieces()
        self._start, self._lines = bytearray(), 0  # the first bytes, and how many of their lines are not blank
        self._counted = 0
        self._guess: object = None
        self._has_ended = self._has_paused = False
        self.stopped = reader.stopped

    @property
    def reached(self) -> int:
        return self._reader.reached

    @property
    def _has_whole_head(self) -> bool:
        return self._has_ended or self._lines >= self._wanted or len(self._start) > self._source.max_record_size

    def open(self, limit: int | None) -> Segment:
        """Wait until the first lines show how the pipe is to be read, and save them. Returns the head."""
        while not self._has_whole_head and not self._has_paused:
            if self._take() is None and not self._has_ended:
                self._guess = self._layout()
                self._has_paused = self._guess is not None or (limit is not None and self._lines > limit)
        span = self._saved(self._head)
        try:
            self.cutter = self._source.cutter(span)
        except (InputError, ValueError) as error:
            raise InputError(f"{self._name} cannot be read: {error}") from None
        return Segment(self._head, span.size, 0, span.size, version=os.stat(self._head).st_mtime_ns)

    def pieces(self) -> Iterator[bytes | None]:
        yield bytes(self._start)
        if self._has_paused:
            yield None
        while not self._has_whole_head:
            piece = self._take()
            if piece and self._guess is not None and self._layout() not in (self._guess, None):
                raise InputError(
                    "its later rows suggest another header or delimiter than its first did. "
                    "Name them with skip_rows= and delimiter="
                )
            yield piece
        self._start.clear()
        yield from self._rest

    def _take(self) -> bytes | None:
        """Return the next piece, and add it to the first bytes."""
        try:
            piece = next(self._rest)
        except StopIteration:
            self._has_ended = True
            return None
        if piece:
            self._start += piece
            if cut := after_last_ending(piece):
                end = len(self._start) - len(piece) + cut
                self._lines += sum(map(bool, map(bytes.strip, bytes(self._start[self._counted : end]).splitlines())))
                self._counted = end
        return piece

    def _layout(self) -> object:
        return self._source.guess_layout(self._saved(self._head.with_suffix(".trial")), self._lines)

    def _saved(self, path: File) -> Span:
        is_all = self._has_ended or (not self._counted and len(self._start) > self._source.max_record_size)
        try:
            save_as_stored(self._source, path, iter([bytes(self._start[: None if is_all else self._counted])]))
        except OSError as error:
            raise no_scratch(os.path.dirname(path), error) from None
        return Span(path, size := path.size(), 0, size)
