"""Work out which Source or Format a user's argument stands for."""

from __future__ import annotations

import os
from typing import Any

from aiomr.errors import UsageError
from aiomr.formats.base import Format, Source
from aiomr.formats.memory.frames import Frame, is_frame
from aiomr.formats.text import text


def as_source(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if is_frame(given):
        return Frame(given)
    if hasattr(given, "as_source"):  # a Result
        source: Source = given.as_source()
        return source
    if isinstance(given, dict):
        raise UsageError("named sources need a dict of mappers. For a dict's pairs, pass aiomr.items(data.items())")
    return text(given)


def as_output(given: str | os.PathLike[str] | Format) -> Format:
    output = given if isinstance(given, Format) else text(given)
    if len(output.paths) != 1:
        raise UsageError(f"an output is one folder, but {output!r} names {len(output.paths)}")
    return output
