"""Generates the one loop that touches every pair, specialised to the shape of the pairs seen so far.

For pairs of a str and a (float, 1), it is in essence:

    for x in items:
        if type(x) is not tuple: return misfit
        key, value = x
        if type(key) is not str or type(value) is not tuple: return misfit
        total, count = value
        if type(total) is not float or count is not one: return misfit
        keys.append(key)
        totals.append(total)

A *misfit* is an item that does not fit the shape.

`rewriting` puts the same lines in place of each `yield` of a user's function.

A loop takes `(items, lists, hold, most)`. `hold(item, use)` gives what to store for an item with no fixed shape. The
loop subtracts the size of each large item from `room`, and the lists are full when that is used up. An inlined loop
also finds them full when they have more than `most` rows.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from functools import lru_cache
from types import CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

from aiomr.columns.inference import Known
from aiomr.columns.inlining import PREFIX, nested_code
from aiomr.columns.shapes import Anything, Fields, Same, Scalar, Shape

BLOCK_BYTES = 1 << 20
FULL = object()  # what an inlined loop yields when its lists should become columns

ANY_PAIR: type = Sequence  # the class in the shape of pairs that have come as more than one kind of tuple or list

_SMALL = frozenset({int, float, bool, NoneType, date})
_MOST_ROWS = 8192  # few enough that the objects are still in cache when they become columns
# Adding up the length of every string would slow the loop. Short ones are bounded by the number of rows instead.
_SHORT_CHARACTERS = 256  # in all the strings of one row
_MOST_UNCHARGED = 16 << 20
_OBJECT_BYTES = 96  # what a small object and its place in a list take, at most


def _parts(shape: Shape) -> Iterator[Shape]:
    """Yield the shape and all the shapes within it."""
    yield shape
    for part in shape.parts if isinstance(shape, Fields) else ():
        yield from _parts(part)


def count_lists(shape: Shape) -> int:
    return sum(isinstance(part, Scalar | Anything) for part in _parts(shape))


@lru_cache(maxsize=128)
def most_rows(shape: Shape) -> int:
    """Return how many rows the lists may hold. This bounds the memory of small objects, which are not measured."""
    return min(_MOST_ROWS, _MOST_UNCHARGED // (_OBJECT_BYTES * count_lists(shape)))


class Keeping(NamedTuple):
    """The statements that keep one item."""

    statements: list[str]
    can_misfit: bool
    uses_room: bool


class LoopWriter:
    """Writes the source of a loop.

    In that source `$` stands for `PREFIX`, and the lists are `$list0`, `$list1` and so on.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.constants: dict[str, Any] = {"$type": type, "$len": len, "$tuple": tuple, "$small": _SMALL, "$full": FULL}

    def head(self, name: str, *more: str) -> list[str]:
        # As default arguments, the constants are local variables, which are the quickest to load.
        lists = ", ".join(f"$list{number}" for number in range(count_lists(self._shape)))
        parameters = ", ".join(["$items", "$lists", "$hold", "$most", *self.constants, *more])
        return [f"def {name}({parameters}):", f" {lists}, = $lists", f" $room = {BLOCK_BYTES}", " $live = True"]

    def keep(self, misfit: str, unpacked: set[str], known: Known | None = None) -> Keeping:
        """Write the statements that check the item `$x` and append its parts. What is `known` needs no check.

        The parts of `$x` are `$x_0`, `$x_1` and so on. Those of the tuples in `unpacked` are assigned already.
        """
        checks: list[str] = []
        stores: list[str] = []
        leaves = list(self._check(self._shape, "$x", known, misfit, unpacked, checks))
        strings = sum(isinstance(shape, Scalar) and shape.kind in (str, bytes) for shape, _, _ in leaves)
        for number, (shape, x, is_piece) in enumerate(leaves):
            if isinstance(shape, Anything):
                held = f"{x} = $hold({x}, {self.name(shape.use)})"
                size = f"$len({x}) * {_OBJECT_BYTES} if $type({x}) is $tuple else $len({x})"
                stores.append(f"if $type({x}) is {self.name(str)}: $room -= $len({x})")
                stores.append(f"elif $type({x}) not in $small: {held}; $room -= {size}")
            elif shape.kind in (str, bytes) and not is_piece:
                stores.append(f"if $len({x}) > {_SHORT_CHARACTERS // strings}: $room -= $len({x})")
            stores.append(f"$list{number}.append({x})")
        return Keeping(checks + stores, any(misfit in check for check in checks), len(stores) > len(leaves))

    def forget(self) -> list[str]:
        """Return statements that drop the references to the item, if user code could notice when it is freed."""

        def containers(shape: Shape, x: str) -> Iterator[str]:
            if isinstance(shape, Fields):
                yield x
                for position, part in enumerate(shape.parts):
                    yield from containers(part, f"{x}_{position}")

        if any(isinstance(part, Anything) or (isinstance(part, Fields) and part.names) for part in _parts(self._shape)):
            return [" = ".join(["$d", *containers(self._shape, "$x"), "None"])]
        return []

    def _check(
        self, shape: Shape, x: str, known: Known | None, misfit: str, unpacked: set[str], checks: list[str]
    ) -> Iterator[tuple[Scalar | Anything, str, bool]]:
        """Add the checks of `x`. Yield each part of it that is to be stored, and whether that is a record's piece."""
        if isinstance(shape, Same):
            if not (known and known.is_always(shape.value)):
                checks.append(f"if {x} is not {self.name(shape.value)}: {misfit}")
        elif isinstance(shape, Fields):
            parts = [f"{x}_{position}" for position in range(len(shape.parts))]
            fits = known and known.kind is tuple and shape.cls in (tuple, ANY_PAIR) and len(known.parts) == len(parts)
            if x not in unpacked:
                checks += [f"{', '.join(parts)}, = {x}"] if fits else self._unpacking(shape, x, parts, misfit)
            for at, part in enumerate(parts):
                known_part = known.parts[at] if known and fits else None
                yield from self._check(shape.parts[at], part, known_part, misfit, unpacked, checks)
        else:
            if isinstance(shape, Scalar) and not (known and known.kind is shape.kind):
                odd = f" or {x}.tzinfo or {x}.fold" if shape.kind is datetime else ""
                checks.append(f"if $type({x}) is not {self.name(shape.kind)}{odd}: {misfit}")
            yield shape, x, bool(known and known.is_piece)

    def _unpacking(self, shape: Fields, x: str, parts: list[str], misfit: str) -> Iterator[str]:
        if shape.cls is ANY_PAIR:
            yield f"if not {self.name(isinstance)}({x}, {self.name((tuple, list))}): {misfit}"
        else:
            yield f"if $type({x}) is not {self.name(shape.cls)}: {misfit}"
        if shape.names is not None:
            yield f"$d = {x}" if shape.cls is dict else f"$d = {x}.__dict__"
            yield f"if $tuple($d) != {self.name(shape.names)}: {misfit}"
        yield f"try: {', '.join(parts)}, = {x if shape.names is None else '$d.values()'}"
        yield f"except {self.name(ValueError)}: {misfit}"

    def name(self, value: object) -> str:
        """Return the name by which the loop knows a constant."""
        name = next((name for name, held in self.constants.items() if held is value), f"$c{len(self.constants)}")
        self.constants[name] = value
        return name


def parse(lines: list[str]) -> list[Any]:
    return ast.parse("\n".join(lines).replace("$", PREFIX)).body


def code_of(definition: ast.stmt, file: str, name: str) -> CodeType:
    compiled = compile(ast.fix_missing_locations(ast.Module([definition], [])), file, "exec", dont_inherit=True)
    return next(code for code in nested_code(compiled) if code.co_name == name)


@lru_cache(maxsize=128)
def plain_loop(shape: Shape) -> Callable[..., tuple[Any] | None]:
    """Compile the loop for a shape.

    The loop returns a misfit in a 1-tuple, or None when the items have ended or the lists are full.
    """
    writer = LoopWriter(shape)
    statements, _, uses_room = writer.keep("return $x,", set())
    statements += writer.forget()
    body = [" for $x in $items:", *(f"  {line}" for line in statements), *["  if $room < 0: return"] * uses_room]
    code = code_of(parse(writer.head("collect") + body)[0], f"{__file__} (written out)", "collect")
    return FunctionType(code, {}, None, tuple(writer.constants.values()))
