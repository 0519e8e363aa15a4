"""Turn a stream of Python objects into columns, as each is yielded.

This is the one loop that touches every pair, so it is written out for the shape that the stream has shown.
For pairs of a str and a (float, 1), it is in essence:

    for x in islice(items, limit):
        if type(x) is not tuple: return misfit
        key, value = x
        if type(key) is not str or type(value) is not tuple: return misfit
        total, count = value
        if type(total) is not float or count is not one: return misfit
        keys.append(key)
        totals.append(total)

A misfit widens the shape. The lists hold immutable scalars and pickles only, so a value that its producer goes
on changing is kept as it was when yielded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime
from functools import lru_cache
from itertools import chain, count, islice
from types import NoneType
from typing import Any

import pyarrow as pa

from aiomr.errors import UsageError, brief
from aiomr.shipping import Freezer
from aiomr.shuffle import columns, keys
from aiomr.shuffle.arrays import Column
from aiomr.shuffle.keys import Use
from aiomr.shuffle.shapes import Anything, Fields, Same, Scalar, Shape, shape_of, widen

_MOST_ROWS = 8192  # the objects are still in cache when they become columns
_BLOCK_BYTES = 1 << 20
_SMALL = frozenset({int, float, bool, NoneType, date})

_Loop = Callable[[Iterator[Any], list[list[Any]], Callable[[Any, Use], Any]], tuple[Any, ...] | None]


class Collector:
    """Makes columns of single items. One collector serves a whole stream, in as many calls as it takes."""

    def __init__(self, use: Use = Use.VALUE) -> None:
        self._use = use
        self._shape: Shape | None = None
        self._limit = 1024
        self._freeze: Freezer | None = None

    def columns(self, items: Iterable[Any]) -> Iterator[Column]:
        items = iter(items)
        pending: tuple[Any, ...] = ()
        while pending := pending or tuple(islice(items, 1)):
            self._shape = self._fit(pending[0])
            loop, list_count = _compile(self._shape)
            lists: list[list[Any]] = [[] for _ in range(list_count)]
            loop(iter(pending), lists, self._hold)
            pending = loop(islice(items, self._limit), lists, self._hold) or ()
            column = _build(self._shape, iter(lists), len(lists[0]))
            row_bytes = column.get_total_buffer_size() // len(column) + 1
            self._limit = min(_MOST_ROWS, _BLOCK_BYTES // row_bytes)
            yield column

    def column(self, items: Iterable[Any]) -> Column:
        return columns.concat(list(self.columns(items)) or [pa.nulls(0)])

    def _fit(self, item: Any) -> Shape:
        return shape_of(item, self._use, stored=True) if self._shape is None else widen(self._shape, item)

    def _hold(self, item: Any, use: Use) -> Any:
        """What stands for an item of no fixed shape: something immutable that has a length."""
        if type(item) is str or type(item) is bytes:
            return item
        if use is not Use.VALUE:
            keys.encode(item, use)  # refuse a bad key now, while its record is the current one
        self._freeze = self._freeze or Freezer()
        try:
            return columns.Pickle(self._freeze(item))
        except Exception as error:
            raise UsageError(f"{brief(item)} cannot be pickled, so it cannot leave this process: {error}") from error


class PairCollector(Collector):
    """Makes a key column and a value column. `key_use` is VALUE where the keys will not be sorted."""

    def __init__(self, producer: str, key_use: Use) -> None:
        super().__init__(key_use)
        self._producer = producer

    def pairs(self, pairs: Iterable[Any]) -> Iterator[tuple[Column, Column]]:
        for column in self.columns(pairs):
            yield column.field(0), column.field(1)

    def _fit(self, item: Any) -> Shape:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UsageError(f"the {self._producer} must yield (key, value) pairs, but it yielded {brief(item)}")
        key, value = item
        if isinstance(self._shape, Fields):
            parts = widen(self._shape.parts[0], key), widen(self._shape.parts[1], value)
        else:
            parts = shape_of(key, self._use, stored=True), shape_of(value, Use.VALUE)
        # Following the pair's own type keeps a stream of lists or namedtuples on the quick path.
        return Fields(type(item), None, parts, Use.PAIR)


def to_column(items: Iterable[Any], use: Use = Use.VALUE) -> Column:
    return Collector(use).column(items)


def snapshot(item: Any) -> Any:
    """A copy that later changes to `item` do not reach, for an item that must wait before it is collected."""
    if type(item) in columns.SCALARS:
        return item
    if type(item) is tuple:
        return item if columns.SCALARS.issuperset(map(type, item)) else tuple(map(snapshot, item))
    try:
        return copy.deepcopy(item)
    except Exception:
        return item  # the collector will say what is wrong with it


def _build(shape: Shape, lists: Iterator[list[Any]], length: int) -> Column:
    match shape:
        case Same(_, value):
            return columns.constant(value, length)
        case Scalar(kind, _):
            return columns.from_scalars(next(lists), kind)
        case Fields(cls, names, parts, use):
            built = [_build(part, lists, length) for part in parts]
            contents = columns.tuples(built) if names is None else columns.dicts(built, names)
            return contents if cls in (tuple, dict) or use is Use.PAIR else columns.instances(cls, contents)
    return columns.from_mixture(next(lists))


@lru_cache(maxsize=128)
def _compile(shape: Shape) -> tuple[_Loop, int]:
    """The loop for `shape`, and how many lists it fills. The loop returns a misfit in a 1-tuple."""
    constants: dict[str, Any] = {"type": type, "len": len, "tuple": tuple, "small": _SMALL}
    checks: list[str] = []
    stores: list[str] = []
    sized: list[str] = []
    lists: list[str] = []
    numbers = count()

    def name_of(value: object) -> str:
        name = f"c{next(numbers)}"
        constants[name] = value
        return name

    def visit(shape: Shape, x: str) -> None:
        if isinstance(shape, Same):
            checks.append(f"if {x} is not {name_of(shape.value)}: return x,")
            return
        if isinstance(shape, Fields):
            parts = [f"{x}_{position}" for position in range(len(shape.parts))]
            checks.append(f"if type({x}) is not {name_of(shape.cls)}: return x,")
            if shape.names is not None:
                checks.append(f"d = {x}" if shape.cls is dict else f"d = {x}.__dict__")
                checks.append(f"if tuple(d) != {name_of(shape.names)}: return x,")
            checks.append(f"try: {', '.join(parts)}, = {x if shape.names is None else 'd.values()'}")
            checks.append("except ValueError: return x,")
            for part_shape, part in zip(shape.parts, parts):
                visit(part_shape, part)
            return
        if isinstance(shape, Anything):
            stores.append(f"if type({x}) not in small: {x} = hold({x}, {name_of(shape.use)}); room -= len({x})")
            sized.append("if room < 0: return")
        else:
            odd = f" or {x}.tzinfo or {x}.fold" if shape.kind is datetime else ""
            checks.append(f"if type({x}) is not {name_of(shape.kind)}{odd}: return x,")
            if shape.kind in (str, bytes) and shape.use is Use.VALUE:
                sized.append(f"if len({x}) > 1024 and (room := room - len({x})) < 0: return")
        lists.append(f"list_{x}")
        stores.append(f"list_{x}.append({x})")

    visit(shape, "x")
    # As default arguments the constants are local variables, the quickest to load.
    head = f"def loop(items, lists, hold, {', '.join(f'{name}={name}' for name in constants)}):"
    start = [f"{', '.join(lists)}, = lists", f"room = {_BLOCK_BYTES}", "for x in items:"]
    body = ("    " + line for line in chain(checks, stores, dict.fromkeys(sized)))
    exec(compile("\n    ".join([head, *start, *body]), __file__ + " (written out)", "exec"), constants)
    return constants["loop"], len(lists)
