"""Hadoop's output formats."""

from __future__ import annotations

from itertools import chain

from aiomr.formats.base import Format, Pairs
from aiomr.formats.lines.fields import field_text
from aiomr.formats.lines.format import StreamFormat
from aiomr.hadoop.fields import lines_of
from aiomr.storage.files import File


class TextOutputFormat(StreamFormat):
    """Writes a line of key, separator and value for each pair. Unlike `aiomr.text`, it refuses no bytes in them."""

    def __init__(self, path: str, separator: str, codec: str | None) -> None:
        super().__init__(path, codec=codec)
        self._separator = field_text(separator)

    def write(self, path: File, pairs: Pairs) -> None:
        self.write_part(path, (lines_of(keys, values, self._separator) for keys, values in pairs))


class LazyOutputFormat(Format):
    """Wraps another format, so that a task with no pairs writes no part."""

    def __init__(self, inner: Format) -> None:
        super().__init__(inner.paths)
        self._inner = inner

    @property
    def suffix(self) -> str:
        return self._inner.suffix

    def write(self, path: File, pairs: Pairs) -> None:
        if first := next(pairs, None):
            self._inner.write(path, chain([first], pairs))
