"""Save a pipe to a file, for a format that must seek in its input or a command that reads it several times."""

from __future__ import annotations

import asyncio
import copy
import os
import shutil
from collections.abc import Iterator
from functools import partial

from aiomr.formats.base import Format
from aiomr.formats.limited import LimitedSource
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.piped import Piped, save_as_stored, stand_in
from aiomr.formats.lines.pipes import RawPipe
from aiomr.formats.lines.recognition import recognise
from aiomr.formats.splits import Planning
from aiomr.storage.files import File

_READ_BYTES = 1 << 20


def save(source: Format, number: int, folder: str, limit: int | None) -> str:
    """Save the pipe that is the source's path of this number, and return the file's path.

    With a `limit`, a pipe of lines is read only until it has given that many records.
    """
    saved = stand_in(folder, number, path := source.paths[number])
    if limit is not None and isinstance(source, StreamFormat) and source.can_share:
        save_as_stored(source, saved, _contents(asyncio.run(_first_extracts(source, path, saved, limit))))
        return saved
    with RawPipe(path) as pipe, saved.create() as file:
        pipe.rewind()
        shutil.copyfileobj(pipe, file, _READ_BYTES)
    suffix = os.path.basename(path).partition(os.path.basename(saved))[2]  # of the codec that its name shows
    if not suffix and isinstance(source, StreamFormat):
        with saved.open() as file:
            suffix = (kind.suffix or "") if (kind := recognise(file)) else ""
    os.rename(saved, saved + suffix)
    return saved + suffix


async def _first_extracts(source: StreamFormat, path: str, saved: File, limit: int) -> list[str]:
    alone = copy.copy(source)
    alone.paths = [path]
    os.mkdir(folder := saved + ".extracts")
    planning = Planning(1, None, False, folder, asyncio.to_thread, asyncio.to_thread, limit)
    rounds = LimitedSource(Piped(alone, folder, "records", is_live=True), "records").splits([], planning)
    segments = [segment async for splits in rounds for split in splits for segment in split]
    return list(dict.fromkeys(segment.extract.path for segment in segments if segment.extract))


def _contents(paths: list[str]) -> Iterator[bytes]:
    for path in paths:
        with File(path).open() as file:
            yield from iter(partial(file.read, _READ_BYTES), b"")
