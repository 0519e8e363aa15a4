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

The same lines can also stand in for each `yield` of a user's function, inside a loop over its arguments.

A loop takes `(items, lists, hold, row_cost)`. `hold(item, use)` gives what to store for an item with no fixed
shape. The loop subtracts the size of each large item from `room`, and the lists are full when that is used up. An
inlined `yield` inside one of the user's own loops also subtracts `row_cost`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, NoneType
from typing import Any

from aiomr.columns.inlining import PREFIX, assigned_anywhere, nested_code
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


class _Writer:
    """Writes the source of a loop.

    In that source `$` stands for `PREFIX`, and the lists are `$list0`, `$list1` and so on.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.constants: dict[str, Any] = {"$type": type, "$len": len, "$tuple": tuple, "$small": _SMALL, "$full": FULL}

    def head(self, name: str) -> list[str]:
        # As default arguments, the constants are local variables, which are the quickest to load.
        lists = ", ".join(f"$list{number}" for number in range(count_lists(self._shape)))
        parameters = ", ".join(["$items", "$lists", "$hold", "$row_cost", *self.constants])
        return [f"def {name}({parameters}):", f" {lists}, = $lists", f" $room = {BLOCK_BYTES}", " $live = True"]

    def keep(self, misfit: str, unpacked: set[str]) -> tuple[list[str], bool]:
        """Return statements that check the item `$x` and append its parts, and whether they subtract from `$room`.

        The parts of `$x` are `$x_0`, `$x_1` and so on. Those of the tuples in `unpacked` are assigned already.
        """
        checks: list[str] = []
        stores: list[str] = []
        leaves = list(self._check(self._shape, "$x", misfit, unpacked, checks))
        strings = sum(isinstance(shape, Scalar) and shape.kind in (str, bytes) for shape, _ in leaves)
        for number, (shape, x) in enumerate(leaves):
            if isinstance(shape, Anything):
                held = f"{x} = $hold({x}, {self._name(shape.use)})"
                size = f"$len({x}) * {_OBJECT_BYTES} if $type({x}) is $tuple else $len({x})"
                stores.append(f"if $type({x}) not in $small: {held}; $room -= {size}")
            elif shape.kind in (str, bytes):
                stores.append(f"if $len({x}) > {_SHORT_CHARACTERS // strings}: $room -= $len({x})")
            stores.append(f"$list{number}.append({x})")
        return checks + stores, len(stores) > len(leaves)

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
        self, shape: Shape, x: str, misfit: str, unpacked: set[str], checks: list[str]
    ) -> Iterator[tuple[Scalar | Anything, str]]:
        """Add the checks of `x`, and give the parts of it that are to be stored."""
        if isinstance(shape, Same):
            checks.append(f"if {x} is not {self._name(shape.value)}: {misfit}")
        elif isinstance(shape, Fields):
            parts = [f"{x}_{position}" for position in range(len(shape.parts))]
            if x not in unpacked:
                if shape.cls is ANY_PAIR:
                    checks.append(f"if not {self._name(isinstance)}({x}, {self._name((tuple, list))}): {misfit}")
                else:
                    checks.append(f"if $type({x}) is not {self._name(shape.cls)}: {misfit}")
                if shape.names is not None:
                    checks.append(f"$d = {x}" if shape.cls is dict else f"$d = {x}.__dict__")
                    checks.append(f"if $tuple($d) != {self._name(shape.names)}: {misfit}")
                checks.append(f"try: {', '.join(parts)}, = {x if shape.names is None else '$d.values()'}")
                checks.append(f"except {self._name(ValueError)}: {misfit}")
            for part_shape, part in zip(shape.parts, parts):
                yield from self._check(part_shape, part, misfit, unpacked, checks)
        else:
            if isinstance(shape, Scalar):
                odd = f" or {x}.tzinfo or {x}.fold" if shape.kind is datetime else ""
                checks.append(f"if $type({x}) is not {self._name(shape.kind)}{odd}: {misfit}")
            yield shape, x

    def _name(self, value: object) -> str:
        name = next((name for name, held in self.constants.items() if held is value), f"$c{len(self.constants)}")
        self.constants[name] = value
        return name


def _parse(lines: list[str]) -> list[Any]:
    return ast.parse("\n".join(lines).replace("$", PREFIX)).body


def _code_of(definition: ast.stmt, file: str, name: str) -> CodeType:
    compiled = compile(ast.fix_missing_locations(ast.Module([definition], [])), file, "exec", dont_inherit=True)
    return next(code for code in nested_code(compiled) if code.co_name == name)


@lru_cache(maxsize=128)
def plain_loop(shape: Shape) -> Callable[..., tuple[Any] | None]:
    """Compile the loop for a shape.

    The loop returns a misfit in a 1-tuple, or None when the items have ended or the lists are full.
    """
    writer = _Writer(shape)
    statements, uses_room = writer.keep("return $x,", set())
    statements += writer.forget()
    body = [" for $x in $items:", *(f"  {line}" for line in statements), *["  if $room < 0: return"] * uses_room]
    code = _code_of(_parse(writer.head("collect") + body)[0], f"{__file__} (written out)", "collect")
    return FunctionType(code, {}, None, tuple(writer.constants.values()))


@dataclass(frozen=True)
class Inlined:
    """A user's generator function, with the syntax tree that `inlining.inlinable` returned for it."""

    function: FunctionType
    definition: ast.FunctionDef

    @cached_property
    def yields(self) -> int:
        """How many `yield` statements the function has."""
        return sum(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(self.definition))

    def loop(self, shape: Shape) -> Callable[..., Iterator[Any]]:
        """Compile the function into the loop for a shape.

        The loop is a generator. It yields FULL whenever its lists are full. From the first misfit on, it stores nothing
        more, and yields each item instead.
        """
        original = self.function.__code__
        code, constants = _inline(self.definition, shape, original.co_filename, original.co_freevars)
        cells = dict(zip(original.co_freevars, self.function.__closure__ or ()))
        closure = tuple(cells[name] for name in code.co_freevars)
        return FunctionType(code, self.function.__globals__, None, constants, closure)


@lru_cache(maxsize=128)
def _inline(
    definition: ast.FunctionDef, shape: Shape, file: str, free: tuple[str, ...]
) -> tuple[CodeType, tuple[Any, ...]]:
    writer = _Writer(shape)
    body = _Rewriter(writer, shape).visit(copy.deepcopy(definition)).body
    parameters = ", ".join(each.arg for each in (*definition.args.posonlyargs, *definition.args.args))
    (loop,) = _parse([*writer.head(definition.name), f" for {parameters} in $items: pass"])
    if assigned := sorted(assigned_anywhere(definition.body)):  # a call would free their memory as it ended
        (guarded,) = _placed(_parse(["try: pass", f"finally: {' = '.join(assigned)} = None"]), definition.body[-1])
        guarded.body, body = body, [guarded]
    # The function around it only makes the same names free variables as in the original.
    (around,) = _parse([f"def $around({', '.join(free)}): pass"])
    for node in (*ast.walk(loop), *ast.walk(around)):
        ast.copy_location(node, definition)
    loop.body[-1].body, loop.name, around.body = body, f"{PREFIX}loop", [loop]
    code = _code_of(around, file, loop.name).replace(co_name=definition.name, co_qualname=definition.name)
    return code, tuple(writer.constants.values())


class _Rewriter(ast.NodeTransformer):
    """Turns `return` into `continue`, and each `yield` into the statements that keep its item."""

    def __init__(self, writer: _Writer, shape: Shape) -> None:
        self._writer, self._shape = writer, shape
        self._loops = 0

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        self._loops += 1
        self.generic_visit(node)
        self._loops -= 1
        return node

    visit_While = visit_For

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.copy_location(ast.Continue(), node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.YieldFrom):
            (loop,) = _placed(_parse(["for $each in 0: yield $each"]), node)
            loop.iter = node.value.value
            return self.visit(loop)
        if not isinstance(node.value, ast.Yield) or not node.value.value:
            return node
        assignments: list[ast.stmt] = []
        unpacked: set[str] = set()

        def assign(x: str, value: ast.expr, shape: Shape) -> str:
            """Evaluate a tuple's parts in order without making the tuple. Gives the text that would make it."""
            is_tuple = isinstance(shape, Fields) and shape.cls in (tuple, ANY_PAIR)
            parts = value.elts if isinstance(value, ast.Tuple) else []
            if is_tuple and len(parts) == len(shape.parts) and not any(isinstance(p, ast.Starred) for p in parts):  # type: ignore[union-attr]
                unpacked.add(x)
                made = (assign(f"{x}_{at}", part, shape.parts[at]) for at, part in enumerate(parts))  # type: ignore[union-attr]
                return f"({', '.join(made)},)"
            assignments.extend(_placed(_parse([f"{x} = 0"]), node))
            assignments[-1].value = value  # type: ignore[attr-defined]
            return x

        item = assign("$x", node.value.value, self._shape)
        misfit = f"$live = False; yield {item}; break"
        statements, uses_room = self._writer.keep(misfit, unpacked)
        if self._loops:  # outside a loop, the caller bounds the items by the number of records that it gives
            statements.append("$room -= $row_cost")
        if self._loops or uses_room:
            statements.append(f"if $room < 0: $room = {BLOCK_BYTES}; yield $full")
        lines = ["while True:", f" if not $live: {misfit}", *(f" {line}" for line in statements), " break"]
        return assignments + _placed(_parse(lines), node)


def _placed(statements: list[Any], place: ast.AST) -> list[Any]:
    """Give generated statements the position of `place`, so that a traceback shows the user's own line."""
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
