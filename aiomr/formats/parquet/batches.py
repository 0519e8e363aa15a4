"""Reads a Parquet row group as batches of a few MB, however far its encodings expand.

Arrow reads a given number of rows at a time, whatever their size, and a file's footer gives only the encoded size of
each column. A dictionary, a shared prefix or a run of equal values can make that a tiny part of the size in memory.
So the number of rows is chosen from the most that they could take. Where the footer sets no useful limit on that,
a few rows are read at a time and then put together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aiomr.columns import arrays, foreign
from aiomr.errors import InputError, brief
from aiomr.formats.containers import grouped
from aiomr.sizes import format_size

Reopen: TypeAlias = Callable[..., pq.ParquetFile]  # gives another reader of the file, with other options

_BATCH_BYTES = 4 << 20
_MOST_BYTES = 16 << 20  # the most that one read should take
_STEP_BYTES = 1 << 16  # A smaller read would spend most of its time on the overhead of the call.
_STEP_ROWS = 128
_SLOT = 8  # bytes for any value: a number, an offset, or a pointer once it is in Python
_PROBED_ROWS = 256


class _LeafType(NamedTuple):
    """What the file's schema says about a leaf column."""

    path: str
    physical_type: str
    width: int
    is_repeated: bool


@dataclass
class _Leaf:
    """What is known of the size in memory of one column of a row group. A nested column has several leaves."""

    path: str
    values: int
    stored: int  # bytes, encoded but not compressed
    width: int  # bytes for each value, apart from its text
    is_repeated: bool
    is_text: bool
    has_dictionary: bool = False  # whether it is text that can repeat only through a dictionary
    longest: int = 0  # the most bytes that one value can repeat from elsewhere in the column
    is_measured: bool = True  # whether `longest` is the length of a real value, and not just an upper limit


class Columns:
    """The columns to read from a file. What all its row groups have in common is worked out once."""

    def __init__(self, file: pq.ParquetFile, reopen: Reopen, names: list[str] | None) -> None:
        self._file, self._reopen, self._names = file, reopen, names
        prefixes = tuple(f"{name}." for name in names or ()) or ""
        found = enumerate(map(file.schema.column, range(len(file.schema))))
        self._kinds = {
            index: _LeafType(
                path, column.physical_type, max(column.length or 0, _SLOT), column.max_repetition_level > 0
            )
            for index, column in found
            if f"{(path := column.path)}.".startswith(prefixes)
        }
        self._int96 = [kind.path for kind in self._kinds.values() if kind.physical_type == "INT96"]

    def batches(self, group: int, most_rows: int, max_record_size: float = math.inf) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a row group, in batches of about `most_rows` at most."""
        file, reopen, about = self._file, self._reopen, self._file.metadata.row_group(group)
        if not (rows := about.num_rows):
            return
        leaves = [_leaf(kind, about.column(index)) for index, kind in self._kinds.items()]
        if sum(leaf.stored for leaf in leaves) // rows >= max_record_size:
            raise InputError(
                f"the rows of row group {group} are larger than {format_size(int(max_record_size))}. "
                "If the file really has such rows, raise max_record_size="
            )
        _measure(_worth_measuring(leaves, rows, most_rows), reopen, group)
        step = _rows_per_read(leaves, rows, most_rows)
        if self._int96 and _needs_nanoseconds(file, reopen, group, self._int96, step):
            file = reopen(coerce_int96_timestamp_unit="ns")

        def size(batch: pa.RecordBatch) -> int:
            return int(max(batch.get_total_buffer_size(), len(batch) * _BATCH_BYTES // most_rows))

        read = file.iter_batches(step, [group], self._names, use_threads=False)
        for some in grouped(read, size, _BATCH_BYTES // 2):
            for batch in pa.Table.from_batches(some).combine_chunks().to_batches() if len(some) > 1 else some:
                yield from foreign.in_pieces(batch, 2 * _BATCH_BYTES)


def _leaf(kind: _LeafType, chunk: Any) -> _Leaf:
    is_text, stored = kind.physical_type == "BYTE_ARRAY", chunk.total_uncompressed_size
    leaf = _Leaf(kind.path, chunk.num_values, stored, kind.width, kind.is_repeated, is_text)
    encodings = chunk.encodings if is_text else ()
    shares_prefixes = "DELTA_BYTE_ARRAY" in encodings
    if shares_prefixes or "RLE_DICTIONARY" in encodings or "PLAIN_DICTIONARY" in encodings:
        leaf.has_dictionary, leaf.longest, leaf.is_measured = not shares_prefixes, stored, False
    return leaf


def _worth_measuring(leaves: list[_Leaf], rows: int, most_rows: int) -> list[_Leaf]:
    """Return the leaves whose dictionaries could make one read too large, as far as the footer can tell."""
    share = _MOST_BYTES / max(len(leaves), 1) * max(rows / most_rows, 1)
    return [leaf for leaf in leaves if leaf.has_dictionary and leaf.longest * leaf.values > share]


def _rows_per_read(leaves: list[_Leaf], rows: int, most_rows: int) -> int:
    """Choose how many rows to ask Arrow for at a time.

    `safe` rows fit in memory however the data lies. Where that number is too small to read quickly, `few` rows are
    read instead: enough to make the call worth its overhead.
    """

    def fitting(budget: int, total: float) -> int:
        """Return how many rows take `budget` bytes, if all of them take `total`."""
        return max(int(budget * rows / (total + 1)), 1)

    usual = sum(leaf.stored + leaf.values * leaf.width for leaf in leaves)
    measured = sum(leaf.values * leaf.longest for leaf in leaves if leaf.is_measured)
    possible = sum(leaf.values * leaf.longest for leaf in leaves)
    # The items of lists, and text that is stored in full, could all lie in a few rows.
    uneven = sum(
        leaf.values * (leaf.width + leaf.longest) * leaf.is_repeated + leaf.stored * leaf.is_text for leaf in leaves
    )
    safe = fitting(_MOST_BYTES, possible) if uneven <= 3 * _MOST_BYTES else 1
    few = min(_STEP_ROWS, fitting(_STEP_BYTES, usual), fitting(_MOST_BYTES, measured))
    few = min([few, *(fitting(_STEP_ROWS, leaf.values) for leaf in leaves if not leaf.is_measured)])
    return min(most_rows, fitting(_BATCH_BYTES, usual), max(safe, few))


def _measure(leaves: list[_Leaf], reopen: Reopen, group: int) -> None:
    """Find the longest value in each leaf's dictionary. Arrow returns the whole dictionary when one row is read."""
    if not leaves:
        return
    paths = [leaf.path for leaf in leaves]
    for batch in islice(
        reopen(read_dictionary=tuple(paths)).iter_batches(1, [group], paths, use_threads=False), _PROBED_ROWS
    ):
        found = [leaf for each in batch.columns for leaf in _leaves_of(each) if isinstance(leaf, pa.DictionaryArray)]
        if len(found) != len(leaves):  # Arrow gives no dictionary for some types, such as decimals
            return
        for leaf, array in zip(leaves, found):
            if len(array.dictionary) and not leaf.is_measured:  # an empty list comes with no dictionary
                leaf.longest, leaf.is_measured = int(np.max(foreign.row_sizes(array.dictionary))), True
        if all(leaf.is_measured for leaf in leaves):
            return


def _needs_nanoseconds(file: pq.ParquetFile, reopen: Reopen, group: int, paths: list[str], step: int) -> bool:
    """Whether any INT96 time would lose digits in microseconds. Raise if a far date also rules out nanoseconds."""

    def counts(reader: pq.ParquetFile) -> Iterator[arrays.Vector]:
        for batch in reader.iter_batches(step, [group], paths, use_threads=False):
            for leaf in _leaves_of(batch.to_struct_array()):
                if pa.types.is_timestamp(leaf.type):
                    yield arrays.to_numpy(leaf.drop_null().view(pa.int64()))

    exact = reopen(coerce_int96_timestamp_unit="ns")
    if not any((fine % 1000).any() for fine in counts(exact)):
        return False
    is_cut = is_far = False
    for fine, coarse in zip(counts(exact), counts(file)):
        is_cut |= bool((fine != coarse * 1000).any())  # both sides wrap round alike
        is_far |= bool((fine // 1000 != coarse).any())
    if is_cut and is_far:
        raise InputError(
            f"the times in {brief(paths)} have nanoseconds, and also dates outside the years 1678 to 2261. "
            "No Arrow type holds both. Leave one such column out with columns="
        )
    return is_cut


def _children(array: pa.Array) -> list[pa.Array]:
    """Return the fields of a struct, or the items of a list or a map."""
    if isinstance(array, pa.StructArray):
        return list(array.flatten())
    if isinstance(array, pa.ListArray | pa.LargeListArray):  # `flatten` does not work on a map
        start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return [array.values.slice(start, stop - start)]
    return [array.flatten()] if isinstance(array, pa.FixedSizeListArray) else []


def _leaves_of(array: pa.Array) -> list[pa.Array]:
    return [leaf for child in _children(array) for leaf in _leaves_of(child)] or [array]
