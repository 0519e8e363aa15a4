"""Hadoop's KeyFieldBasedPartitioner and KeyFieldBasedComparator, working on a whole column of keys at a time."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from aiomr.columns import arrays, objects
from aiomr.columns.arrays import BYTES, Column, Vector
from aiomr.columns.keys import desc
from aiomr.errors import UsageError, brief
from aiomr.formats.sequencefile.writables import lengths_of
from aiomr.hadoop.fields import Rows, as_text, separator_bytes
from aiomr.hadoop.hashing import Hasher, partitions_by, slices, string_hashes
from aiomr.job import KeyColumns

_KEY_SPEC = re.compile(r"(\d{1,9})(?:\.(\d{1,9}))?([nr]*)(?:,(\d{1,9})(?:\.(\d{1,9}))?([nr]*))?")
_NUMBER = r"^(?P<sign>-?)0*(?P<whole>[0-9]*)(?:\.(?P<fraction>[0-9]*[1-9]))?"
_MANY_DIGITS = 120  # from here on, the count of digits does not fit in a number's first byte


@dataclass(frozen=True)
class _KeySpec:
    """One `-k` option, which selects some bytes of a key. Fields and bytes count from 1."""

    field: int = 1
    byte: int = 1
    last_field: int = 0  # 0 means up to the key's end
    last_byte: int = 0  # 0 means up to the last field's end
    flags: str = ""

    def locate(self, rows: Rows) -> tuple[Vector, Vector]:
        """Find where the selected bytes start and stop in each row. In a row that lacks them, both are its end."""
        starts = np.minimum(rows.start_of(self.field) + (self.byte - 1), rows.ends)
        if not self.last_field:
            return starts, rows.ends
        stops = rows.start_of(self.last_field) + self.last_byte if self.last_byte else rows.end_of(self.last_field)
        return starts, np.clip(stops, starts, rows.ends)

    def ranks(self, rows: Rows) -> Column:
        """Give each row a value that sorts as this option asks."""
        starts, stops = self.locate(rows)
        text, is_present = rows.between(starts, stops).view(BYTES), starts < rows.ends
        ranks = _number_ranks(text) if "n" in self.flags else arrays.join(b"+", text)
        if not is_present.all():  # a missing field sorts before an empty one, which has at least the +
            ranks = pc.if_else(arrays.from_numpy(is_present), ranks, arrays.literal(b""))
        return objects.instances(desc, objects.dicts([ranks], ["value"])) if "r" in self.flags else ranks


class KeyFields(KeyColumns):
    """A partitioner or `sort_key` given by options like those of `sort`, such as "-k2,2n -k3,3nr".

    It partitions and orders keys as Hadoop's KeyFieldBasedPartitioner and KeyFieldBasedComparator do. A key that is
    not a str is converted to text first, and the items of a tuple become its fields.

    Args:
        options: Any number of `-kF[.C][nr][,F[.C][nr]]`. Each selects the key's bytes from field F, byte C, up to the
            second field and byte, counted from 1. `n` compares numbers, and `r` reverses the order. A bare `-n`, `-r`
            or `-nr` applies to each `-k` that has no letter of its own. With no options, the whole key is used.
        separator: What separates the fields of a key.

    Example:
        by_second_number = aiomr.KeyFields("-k2,2n", separator=".")
        job = aiomr.Job(lambda address: [(address, 1)], aiomr.Sum(), sort_key=by_second_number)
    """

    def __init__(self, options: str = "", separator: str = "\t") -> None:
        if not isinstance(options, str):
            raise UsageError(f'KeyFields takes options such as "-k1,1 -k2,2nr", not {brief(options)}')
        self.options, self.separator = options, separator
        self._separator = separator_bytes(separator, "the separator of key fields")
        self._specs = _parse(options)

    def __repr__(self) -> str:
        return f"KeyFields({self.options!r}, separator={self.separator!r})"

    def partitions(self, keys: Column, count: int) -> Vector:
        return partitions_by(self._hashes if self.options else string_hashes, as_text(keys, self._separator), count)

    def _hashes(self, text: Column) -> Vector:
        rows = Rows.of_column(text, self._separator)
        hasher, hashes = Hasher(rows.data.view(np.int8)), np.zeros(len(text), np.uint32)
        for each in self._specs:
            hashes = hasher.extend(hashes, *each.locate(rows))
        return hashes

    def ranks(self, keys: Column) -> Column:
        pieces = (Rows.of_column(piece, self._separator) for piece in slices(as_text(keys, self._separator)))
        return objects.concat([objects.tuples([each.ranks(rows) for each in self._specs]) for rows in pieces])


def _parse(options: str) -> list[_KeySpec]:
    specs, shared_flags = [], ""
    words = iter(options.split())
    for word in words:
        if word.startswith("-k"):
            specs.append(_parse_spec(word[2:] or next(words, "")))
        elif word in ("-n", "-r", "-nr"):
            shared_flags += word[1:]
        else:
            message = "%r in the key field options %r has no effect, as in Hadoop, which knows -k, -n, -r and -nr"
            logging.getLogger(__package__).warning(message, word, options)
    return [replace(each, flags=each.flags or shared_flags) for each in specs or [_KeySpec()]]


def _parse_spec(text: str) -> _KeySpec:
    if match := _KEY_SPEC.fullmatch(text):
        field, byte, flags, last_field, last_byte, last_flags = match.groups("")
        parsed = _KeySpec(int(field), int(byte or 1), int(last_field or 0), int(last_byte or 0), flags + last_flags)
        if parsed.field and parsed.byte:
            return parsed
    raise UsageError(
        f"{brief('-k' + text)} is not a range of key fields. Write -kF[.C][nr][,F[.C][nr]], "
        "counting fields F and bytes C from 1, as in -k2,2nr"
    )


def _number_ranks(text: Column) -> Column:
    """Encode the decimal number at the start of each text as bytes that sort in its exact numeric order.

    The bytes are the count of digits before the point, then all the digits, then a byte that is below any digit. For a
    negative number they are all inverted. Text that starts with no number counts as zero.
    """
    coded = text.dictionary_encode()
    signs, wholes, fractions = objects.fields(pc.extract_regex(coded.dictionary, _NUMBER))
    counts = lengths_of(wholes)
    heads = [arrays.from_matrix((130 + np.minimum(counts, _MANY_DIGITS)).astype(np.uint8))]
    if counts.max() >= _MANY_DIGITS:
        heads.append(arrays.from_bytes([b"%010d" % count * (count >= _MANY_DIGITS) for count in counts.tolist()]))
    ranks = arrays.join(*heads, wholes, fractions, b"/")
    is_negative = (lengths_of(signs) > 0) & (counts + lengths_of(fractions) > 0)
    if is_negative.any():
        offsets, data = arrays.spans(ranks)
        ranks = pc.if_else(arrays.from_numpy(is_negative), arrays.from_spans(BYTES, offsets, ~data), ranks)
    return ranks.take(coded.indices)
