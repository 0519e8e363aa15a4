"""A *shape* describes the types and structure that all the items of a stream have had in common so far.

A shape only ever widens: Same to Scalar to Anything, or Fields to Anything. So a stream changes shape a few
times at most, however irregular it is.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace
from datetime import datetime
from types import NoneType
from typing import Any, TypeAlias

from aiomr.columns.keys import Use, desc
from aiomr.columns.objects import SCALARS

_MOST_FIELDS = 64
_DEEPEST = 5
_TUPLE_HOOKS = ("__eq__", "__lt__", "__iter__")
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__new__")


@dataclass(frozen=True)
class Same:
    """The very same object every time, such as the 1 of a count. Nothing needs to be stored for it."""

    kind: type
    value: Any


@dataclass(frozen=True)
class Scalar:
    """Values of exactly one built-in type, which has an Arrow type of its own."""

    kind: type
    use: Use


@dataclass(frozen=True)
class Fields:
    """A container with a shape for each part.

    `names` is None for a tuple or namedtuple, but not for a dict or dataclass.
    """

    cls: type
    names: tuple[str, ...] | None
    parts: tuple[Shape, ...]
    use: Use


@dataclass(frozen=True)
class Anything:
    """Items that have nothing in common. Those that are not scalars or small tuples are pickled."""

    use: Use


Shape: TypeAlias = Same | Scalar | Fields | Anything


def shape_of(item: Any, use: Use, depth: int = 0, *, stored: bool = False) -> Shape:
    """Return the narrowest shape that fits `item`.

    With `stored`, it is not made of `Same` alone, so that at least one list grows with each item and counts the rows.
    """
    kind = type(item)
    is_singleton = kind in (bool, NoneType) or (kind is int and -5 <= item <= 256)
    if is_singleton and use is Use.VALUE and not stored:
        return Same(kind, item)
    if kind in SCALARS and not (kind is datetime and (item.tzinfo or item.fold)):
        return Scalar(kind, use)
    names, contents = _contents(item, use)
    if not 0 < len(contents) <= _MOST_FIELDS or depth >= _DEEPEST:
        return Anything(use)
    parts = [shape_of(part, use, depth + 1, stored=stored and not at) for at, part in enumerate(contents)]
    shape = Fields(kind, names, tuple(parts), use)
    return shape if _leaves(shape) <= 4 * _MOST_FIELDS else Anything(use)


def _leaves(shape: Shape) -> int:
    return sum(map(_leaves, shape.parts)) if isinstance(shape, Fields) else 1


def widen(shape: Shape, item: Any) -> Shape:
    """Return the narrowest shape that fits `item` as well as all that `shape` fits."""
    match shape:
        case Same(kind, value):
            return shape if item is value else widen(Scalar(kind, Use.VALUE), item)
        case Scalar(_, use):
            return shape if shape_of(item, use, stored=True) == shape else Anything(use)
        case Fields(cls, names, parts, use):
            item_names, contents = _contents(item, use)
            if (type(item), item_names, len(contents)) != (cls, names, len(parts)):
                return Anything(use)
            return replace(shape, parts=tuple(map(widen, parts, contents)))
    return shape


def _contents(item: Any, use: Use) -> tuple[tuple[str, ...] | None, tuple[Any, ...]]:
    """Return the names and values from which an item can be rebuilt, or `(None, ())` if it cannot be."""
    kind = type(item)
    if kind is tuple or (_is_plain_namedtuple(kind) and not hasattr(item, "__dict__")):
        return None, item
    if (use is Use.RANK and kind is desc) or (use is Use.VALUE and _is_plain_dataclass(kind)):
        item = vars(item)
    elif not (use is Use.VALUE and kind is dict):
        return None, ()
    if len(item) > _MOST_FIELDS or not all(type(name) is str and name.isprintable() for name in item):
        return None, ()
    return tuple(item), tuple(item.values())


def _is_plain_namedtuple(kind: type) -> bool:
    """Whether this is a namedtuple that compares and iterates as a tuple does.

    Columns are grouped and ordered field by field, so any other must be stored whole.
    """
    return kind.__bases__ == (tuple,) and hasattr(kind, "_fields") and vars(kind).keys().isdisjoint(_TUPLE_HOOKS)


def _is_plain_dataclass(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind)
        and not hasattr(kind, "__slots__")
        and all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in _PICKLE_HOOKS)
    )
