"""Text files: a record is a line, and a pair is written as fields between tabs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from aiomr.formats.base import Chunk, Format, Pairs, PathArgument, Span
from aiomr.formats.fields import tab_separated
from aiomr.formats.lines import parse_lines
from aiomr.shuffle import arrays
from aiomr.sizes import parse_size


class text(Format):
    """Lines, without their endings."""

    def __init__(
        self, *paths: PathArgument, encoding: str = "utf-8", errors: str = "strict", max_record_size: int | str = "64MB"
    ) -> None:
        super().__init__(*paths)
        self.encoding, self.errors, self.max_record_size = encoding, errors, parse_size(max_record_size)

    def splittable(self, path: str) -> bool:
        return True

    def read(self, span: Span) -> Iterator[Chunk]:
        parsers: dict[str, Any] = {"records": self._records, "batch": self._batch, "lines": bytes}
        return parse_lines(span, self.max_record_size, parsers[span.form])

    def _decode(self, data: bytes) -> str:
        try:
            return data.decode(self.encoding, self.errors)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"the line is not valid {self.encoding} ({error.reason}). Name the file's encoding, as in "
                "aiomr.text(path, encoding='cp1252'), or pass errors='replace'"
            ) from None

    def _records(self, data: bytes) -> list[str]:
        lines = self._decode(data).split("\n")
        lines.pop()
        return lines

    def _batch(self, data: bytes) -> arrays.Column:
        return arrays.from_terminated(arrays.TEXT, data if data.isascii() else self._decode(data).encode(), b"\n")

    def write(self, path: str, pairs: Pairs) -> None:
        with open(path, "wb") as file:
            for keys, values in pairs:
                file.write(tab_separated(keys, values))
