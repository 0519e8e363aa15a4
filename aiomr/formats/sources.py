"""Work out which Source or Format a user's argument stands for."""

from __future__ import annotations

import os
from typing import Protocol, TypeAlias, cast

from aiomr.errors import UsageError
from aiomr.formats.base import Format, PathArgument, Source
from aiomr.formats.memory.frames import Frame, FrameLike, is_frame
from aiomr.formats.text import text


class ResultLike(Protocol):
    """The result of an earlier job. That class lies in a higher layer, so it cannot be named here."""

    def as_source(self) -> Source: ...


# What a job can read: a format or `items`, the paths of text files, a frame, or an earlier job's result.
SourceLike: TypeAlias = Source | PathArgument | FrameLike | ResultLike


def as_source(given: SourceLike) -> Source:
    """Return the Source that a job's input stands for. Plain paths are text files."""
    if isinstance(given, Source):
        return given
    if is_frame(given):
        return Frame(given)
    if hasattr(given, "as_source"):
        return given.as_source()
    if isinstance(given, dict):
        raise UsageError("named sources need a dict of mappers. For a dict's pairs, pass aiomr.items(data.items())")
    return text(cast(PathArgument, given))


def as_output(given: str | os.PathLike[str] | Format) -> Format:
    """Return the Format that `output=` stands for. A plain path is a folder of text files."""
    output = given if isinstance(given, Format) else text(given)
    if len(output.paths) != 1:
        raise UsageError(f"an output is one folder, but {output!r} names {len(output.paths)}")
    return output
