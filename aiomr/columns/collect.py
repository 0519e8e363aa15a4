"""Turn a stream of Python objects into columns, as each is yielded.

The work is done by a loop that `loops` generates for the stream's shape (see `shapes`). When an item does not fit, the
shape widens and a new loop takes over. The loop appends to one list for each field. The lists hold only immutable
scalars and pickles, so a value that its producer goes on changing is kept as it was when yielded.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from itertools import chain, islice
from sys import getsizeof
from types import CoroutineType, GeneratorType
from typing import Any

import pyarrow as pa

from aiomr.columns import keys, objects
from aiomr.columns.arrays import Column
from aiomr.columns.inference import PIECE, Known
from aiomr.columns.keys import Use
from aiomr.columns.loops import ANY_PAIR, BLOCK_BYTES, FULL, count_lists, most_rows, plain_loop
from aiomr.columns.rewriting import Inlined
from aiomr.columns.shapes import Anything, Fields, Same, Scalar, Shape, shape_of, widen
from aiomr.errors import UsageError, brief
from aiomr.shipping import ValuePickler

_MOST_WIDENINGS = 16  # each compiles a loop, and a row of many optional fields could ask for hundreds
_MOST_ARRAYS = 24  # in a column of mixed types. Each array slows every later step, so beyond this we pickle
_LONGEST_SHORT = 4096  # characters. One such record cannot yield too much by looping over its own pieces
_MOST_IN_PIECES = 1 << 22  # characters that the lists may hold in pieces of records, which are not measured
_PAUSE_SECONDS = 0.001  # how long a thread of the host collects before it lets the others run
_VALUE = Use.VALUE  # a member of an enum is slow to look up
_IN_TUPLES = objects.SCALARS - {datetime}  # a datetime may have a zone, which its column would drop


class Collector:
    """Makes columns of single items. One collector serves a whole stream, in as many calls as it takes."""

    def __init__(self, use: Use = Use.VALUE) -> None:
        self._use = use
        self._shape: Shape | None = None
        self._widenings = 0
        self._rows_per_block = 1024  # an estimate, from the row size of the last block
        self._pickler: ValuePickler | None = None
        self._filling: list[Any] = []

    def rows_held(self) -> int:
        """How many items wait to become a column. Another thread may ask, to see whether the stream is moving."""
        return len(self._filling)

    def columns(self, items: Iterable[Any]) -> Iterator[Column]:
        items = iter(items)
        pending: tuple[Any, ...] = ()
        while pending := pending or tuple(islice(items, 1)):
            shape = self._fit(pending[0])
            self._widenings += shape != self._shape
            self._shape = shape if self._widenings <= _MOST_WIDENINGS else _without_fields(shape)
            loop, lists = plain_loop(self._shape), self._new_lists()
            loop(pending, lists, self._hold, 0)
            del pending  # user code may rely on the item being freed now
            # The loop does not measure ints, which can be of any size, so estimate their memory from the first row.
            rows = min(self._limit, 16 * BLOCK_BYTES // sum(getsizeof(each[0]) for each in lists))
            pending = loop(islice(items, rows), lists, self._hold, 0) or ()
            yield self._empty(lists)

    @property
    def _limit(self) -> int:
        assert self._shape
        return min(self._rows_per_block, most_rows(self._shape))

    def _new_lists(self) -> list[list[Any]]:
        assert self._shape
        lists: list[list[Any]] = [[] for _ in range(count_lists(self._shape))]
        self._filling = lists[0]
        return lists

    def _empty(self, lists: list[list[Any]]) -> Column:
        """Turn the contents of the lists into a column, and clear them."""
        assert self._shape
        column = _build(self._shape, iter(lists), len(lists[0]))
        for each in lists:
            each.clear()
        row_bytes = column.get_total_buffer_size() // len(column) + 1
        self._rows_per_block = BLOCK_BYTES // row_bytes
        return column

    def blocks(self, items: Iterable[Any]) -> Iterator[tuple[Column | None, Column]]:
        """Yield the items as blocks of output. Records have no column of keys."""
        return ((None, column) for column in self.columns(items))

    def column(self, items: Iterable[Any]) -> Column:
        return objects.concat(list(self.columns(items)) or [pa.nulls(0)])

    def _fit(self, item: Any) -> Shape:
        """Return the stream's shape, widened if need be to fit the item."""
        return shape_of(item, self._use, stored=True) if self._shape is None else widen(self._shape, item)

    def _hold(self, item: Any, use: Use) -> Any:
        """Return what to store for an item of no fixed shape: the item if it is immutable, or else its pickle."""
        if (kind := type(item)) is bytes or (kind is tuple and _is_small_and_flat(item)):
            return item
        if use is not _VALUE:
            keys.encode(item, use)  # refuse a bad key now, while its record is the current one
        self._pickler = self._pickler or ValuePickler()
        return pickled(item, self._pickler)


class SharedCollector(Collector):
    """Passes columns to `write`, under a reentrant `lock`. While one thread collects, another may `flush`."""

    def __init__(self, write: Callable[[Column], None], lock: AbstractContextManager[Any]) -> None:
        super().__init__()
        self._write, self._lock = write, lock
        self._lists: list[list[Any]] = [[]]
        self._flushed = 0  # how many rows of the lists have been written already

    def collect(self, items: Iterable[Any]) -> None:
        paused = time.monotonic()
        for _ in self.columns(items):
            # A write frees the GIL too briefly for the event loop to take it, and yet restarts the loop's wait for it.
            if time.monotonic() - paused > _PAUSE_SECONDS:
                time.sleep(1e-6)
                paused = time.monotonic()

    def rows_held(self) -> int:
        return len(self._lists[-1]) - self._flushed  # a row is whole once its last field has been appended

    def flush(self) -> None:
        """Write the rows that have been collected so far, even if the collecting thread is blocked or has failed."""
        with self._lock:
            if rows := self.rows_held():
                assert self._shape
                start, stop = self._flushed, self._flushed + rows
                self._write(_build(self._shape, (each[start:stop] for each in self._lists), rows))
                self._flushed = stop

    def _new_lists(self) -> list[list[Any]]:
        self._lists = super()._new_lists()
        return self._lists

    def _empty(self, lists: list[list[Any]]) -> Column:
        with self._lock:
            column = super()._empty(lists)
            flushed, self._flushed = self._flushed, 0
            if flushed < len(column):
                self._write(column.slice(flushed) if flushed else column)
        return column


def _without_fields(shape: Shape) -> Shape:
    """Return the shape with each tuple, dict or instance in it stored whole, so that it stops widening."""
    if not isinstance(shape, Fields):
        return shape
    return (
        replace(shape, parts=tuple(map(_without_fields, shape.parts))) if shape.use is Use.PAIR else Anything(shape.use)
    )


def _is_small_and_flat(item: tuple[Any, ...]) -> bool:
    for part in item:
        if (kind := type(part)) not in _IN_TUPLES or (kind in (str, bytes) and len(part) > 128):
            return False
        if kind is int and part.bit_length() > 64:
            return False
    return 0 < len(item) <= 8


def pickled(item: Any, pickler: ValuePickler) -> objects.Pickle:
    try:
        return objects.Pickle(pickler(item))
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(item, CoroutineType):
            item.close()
            raise UsageError(
                f"{brief(item)} was never awaited. Define the function with `async def`, and await it"
            ) from None
        hint = ". Make it a list, or use FlatMap in place of Map" if isinstance(item, GeneratorType) else ""
        raise UsageError(f"{brief(item)} cannot be pickled, so it cannot leave this process: {error}{hint}") from error


class PairCollector(Collector):
    """Makes a key column and a value column. `key_use` is VALUE where the keys will not be sorted."""

    def __init__(self, producer: str | None, key_use: Use) -> None:
        super().__init__(key_use)
        self._producer = producer

    def pairs(self, pairs: Iterable[Any]) -> Iterator[tuple[Column, Column]]:
        for column in self.columns(pairs):
            yield column.field(0), column.field(1)

    def blocks(self, items: Iterable[Any]) -> Iterator[tuple[Column, Column]]:
        return self.pairs(items)

    @property
    def has_shape(self) -> bool:
        return self._shape is not None

    def inlined_pairs(
        self, producer: Inlined, arguments: Iterator[Any], count: int, texts: list[str] | None = None
    ) -> Iterator[tuple[Column, Column]]:
        """Do what `pairs` does, for all that an inlined function yields for `count` arguments.

        `texts` lists the arguments, if each is a str. A piece of a short one needs neither checking nor measuring.
        """
        # Without a loop, the function can yield each record only a few times, so a chunk's pieces cannot be too large.
        longest = max(map(len, texts)) if texts and producer.has_loop else 0
        record = None if texts is None else PIECE if longest <= _LONGEST_SHORT else Known(str)
        while count > 0:
            assert self._shape
            lists = self._new_lists()
            most = min(self._limit, _MOST_IN_PIECES // (len(lists) * longest + 1)) if record is PIECE else self._limit
            # `islice` costs time for each argument, so let the lists run somewhat over if a whole chunk then fits.
            step = min(self._rows_per_block, 3 * most_rows(self._shape)) // producer.yields + 1
            some, count = arguments if count <= step else islice(arguments, step), count - step
            signals = producer.loop(self._shape, record)(some, lists, self._hold, most)
            for signal in chain(signals, [FULL]):
                if lists[0]:
                    column = self._empty(lists)
                    yield column.field(0), column.field(1)
                if signal is not FULL:
                    yield from self.pairs(chain([signal], signals))

    def _fit(self, item: Any) -> Shape:
        key, value = as_pair(item, self._producer)
        if isinstance(self._shape, Fields):
            parts = widen(self._shape.parts[0], key), widen(self._shape.parts[1], value)
        else:
            parts = shape_of(key, self._use, stored=True), shape_of(value, Use.VALUE)
        # One exact class is the quickest to check. Like any part of a shape, it only ever widens.
        is_mixed = isinstance(self._shape, Fields) and self._shape.cls is not type(item)
        return Fields(ANY_PAIR if is_mixed else type(item), None, parts, Use.PAIR)


def as_pair(item: Any, producer: str | None) -> tuple[Any, Any]:
    """Check what a mapper or a reducer has yielded or, with no `producer`, a record that is taken to be a pair."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    if producer is None:
        raise UsageError(
            f"a job with no mapper takes (key, value) pairs, but it got {brief(item)}. "
            "Give it a mapper, or make pairs with aiomr.Map"
        )
    hint = "use aiomr.Map or aiomr.FlatMap" if producer == "mapper" else "put aiomr.Map after the job"
    raise UsageError(
        f"the {producer} must yield (key, value) pairs, but it yielded {brief(item)}. For records with no key, {hint}"
    )


def to_column(items: Iterable[Any], use: Use = Use.VALUE) -> Column:
    return Collector(use).column(items)


def _build(shape: Shape, lists: Iterator[list[Any]], length: int) -> Column:
    """Make a column of this shape from the lists that its loop has filled."""
    match shape:
        case Same(_, value):
            return objects.constant(value, length)
        case Scalar(kind, _):
            return objects.from_scalars(next(lists), kind)
        case Fields(cls, names, parts, use):
            built = [_build(part, lists, length) for part in parts]
            contents = objects.tuples(built) if names is None else objects.dicts(built, names)
            return contents if cls in (tuple, dict) or use is Use.PAIR else objects.instances(cls, contents)
    items = next(lists)
    column = objects.from_mixture(items)
    if _count_arrays(column.type) <= _MOST_ARRAYS:
        return column
    pickles = [item if type(item) is objects.Pickle else pickle.dumps(item) for item in items]
    return objects.from_scalars(pickles, objects.Pickle)


def _count_arrays(kind: pa.DataType) -> int:
    return 1 + sum(_count_arrays(kind.field(position).type) for position in range(kind.num_fields))
