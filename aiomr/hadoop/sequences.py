"""Reads SequenceFiles for a Streaming job, which sees each Writable as the text of its Java `toString()`."""

from __future__ import annotations

import numpy as np

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, FLOAT, NONE, TEXT, Column
from aiomr.errors import InputError
from aiomr.formats.base import Chunk, Span
from aiomr.formats.containers import Container
from aiomr.formats.sequencefile.format import sequencefile
from aiomr.formats.sequencefile.layout import SequenceReader
from aiomr.hadoop.fields import LONGEST_RECORD
from aiomr.hadoop.inputs import InputFormat, Records
from aiomr.hadoop.java import float_text
from aiomr.hadoop.properties import Properties


class SequenceFileInputFormat(InputFormat):
    """With `as_text`, a BytesWritable becomes hex digits. Otherwise the script gets its bytes unchanged."""

    format: sequencefile

    def __init__(self, patterns: list[str], properties: Properties, *, as_text: bool) -> None:
        super().__init__(patterns, properties)
        self.format = sequencefile(max_record_size=LONGEST_RECORD)
        self._as_text = as_text

    def records(self, span: Span) -> Records:
        with span.file.open() as file:
            reader = SequenceReader(Container(file, span.size, LONGEST_RECORD), raw=False)
            classes = reader.header.key_class, reader.header.value_class
            if span.form == "batch" and not self._as_text and classes != ("Text", "Text"):
                raise InputError(
                    "with no -mapper, SequenceFileInputFormat is supported for Text keys and values, but this file "
                    "has {} and {}. Use -inputformat SequenceFileAsTextInputFormat".format(*classes)
                )
            for read in reader.read(span):
                keys, values = map(self._text, (read.keys, read.values), classes)
                yield Chunk(None, read.end, read.place), keys, values

    def _text(self, column: Column, writable: str) -> Column:
        if column.type == NONE:
            return objects.constant("(null)", len(column))
        if column.type == FLOAT:
            numbers = arrays.to_numpy(column).astype(np.float32 if writable == "FloatWritable" else np.float64)
            return objects.from_scalars(list(map(float_text, numbers)), str)
        if column.type == BYTES and self._as_text:
            return objects.from_scalars([item.hex(" ") for item in column.to_pylist()], str)
        return column.view(TEXT) if column.type == BYTES else column.cast(TEXT)
