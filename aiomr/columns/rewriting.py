"""Compile a user's function into the loop that collects its pairs.

`inlining` and `purity` say when that is safe. Each `yield` becomes the statements that `loops` writes for the shape,
less the checks that `inference` shows to be needless. A call of `json.loads` goes to a quicker parser that agrees.
"""

from __future__ import annotations

import ast
import builtins
import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from aiomr.columns.inference import BUILT_INS, Inference, Known
from aiomr.columns.inlining import PREFIX, assigned_anywhere
from aiomr.columns.loops import ANY_PAIR, BLOCK_BYTES, LoopWriter, code_of, parse
from aiomr.columns.purity import bound_names, outside_names
from aiomr.columns.shapes import Fields, Same, Scalar, Shape

_REPORT_FULL = f"$room = {BLOCK_BYTES}; yield $full"


@dataclass(frozen=True)
class Inlined:
    """A user's function, with the syntax tree that `inlining.inlinable` returned for it."""

    function: FunctionType
    definition: ast.FunctionDef
    instance: tuple[object, ...] = ()  # holds the `self` of a method

    @cached_property
    def yields(self) -> int:
        """How many `yield` statements the function has."""
        return sum(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(self.definition))

    @cached_property
    def has_loop(self) -> bool:
        return any(isinstance(node, ast.For | ast.While | ast.YieldFrom) for node in ast.walk(self.definition))

    @cached_property
    def _familiar(self) -> frozenset[str]:
        """The names by which the function reaches `json.loads`, and the built-ins whose names it has not reused."""
        own = bound_names([self.definition])
        outside = {name: value for name, value in outside_names(self.function).items() if name not in own}
        return frozenset(
            [name for name in BUILT_INS if outside.get(name) is getattr(builtins, name)]
            + [name for name, value in outside.items() if value is json.loads and name not in BUILT_INS]
            + [f"{name}.loads" for name, value in outside.items() if value is json]
        )

    def loop(self, shape: Shape, record: Known | None) -> Callable[..., Iterator[Any]]:
        """Compile the function into the loop for a shape, given what is known of its first argument.

        The loop is a generator. It yields FULL whenever its lists are full. From the first misfit on, it stores nothing
        more, and yields each item instead.
        """
        original = self.function.__code__
        code, constants = _inline(
            self.definition,
            len(self.instance),
            shape,
            record,
            self._familiar,
            original.co_filename,
            original.co_freevars,
        )
        cells = dict(zip(original.co_freevars, self.function.__closure__ or ()))
        closure = tuple(cells[name] for name in code.co_freevars)
        return FunctionType(code, self.function.__globals__, None, constants + self.instance, closure)


@lru_cache(maxsize=128)
def _inline(
    definition: ast.FunctionDef,
    bound: int,
    shape: Shape,
    record: Known | None,
    familiar: frozenset[str],
    file: str,
    free: tuple[str, ...],
) -> tuple[CodeType, tuple[Any, ...]]:
    writer, names = LoopWriter(shape), [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    inference = Inference(definition, dict.fromkeys(names) | {names[bound]: record}, familiar & BUILT_INS)
    rewriter = _Rewriter(writer, shape, inference, familiar - BUILT_INS)
    body = rewriter.visit(copy.deepcopy(definition)).body
    if rewriter.can_misfit:  # then every `yield` must allow for it, even those that come earlier
        body = rewriter.visit(copy.deepcopy(definition)).body
    parameters = ", ".join(names[bound:])
    # The `yield from` keeps it a generator even if no item can misfit or fill the lists.
    (loop,) = parse(
        [*writer.head(definition.name, *names[:bound]), " yield from ()", f" for {parameters} in $items: pass"]
    )
    # A call would free its variables as it ended. What is known to be small can wait for the next record.
    if assigned := sorted(name for name in assigned_anywhere(definition.body) if not rewriter.is_small(name)):
        (guarded,) = _placed(parse(["try: pass", f"finally: {' = '.join(assigned)} = None"]), definition.body[-1])
        guarded.body, body = body, [guarded]
    # The function around it only makes the same names free variables as in the original.
    (around,) = parse([f"def $around({', '.join(free)}): pass"])
    for node in (*ast.walk(loop), *ast.walk(around)):
        ast.copy_location(node, definition)
    loop.body[-1].body, loop.name, around.body = body, f"{PREFIX}loop", [loop]
    code = code_of(around, file, loop.name).replace(co_name=definition.name, co_qualname=definition.name)
    return code, tuple(writer.constants.values())


class _Rewriter(ast.NodeTransformer):
    """Turns `return` into `continue`, and each `yield` into the statements that keep its item."""

    def __init__(self, writer: LoopWriter, shape: Shape, inference: Inference, json_loads: frozenset[str]) -> None:
        self.can_misfit = False
        self._writer, self._shape, self._inference, self._json_loads = writer, shape, inference, json_loads
        self._loops: list[bool] = []  # for each loop around the current node, whether the record limits its length

    def is_small(self, variable: str) -> bool:
        known = self._inference.of(ast.Name(variable))
        return bool(known and (known.is_piece or known.kind in (bool, float)))

    def _is_simple(self, value: ast.expr, shape: Shape) -> bool:
        """Whether the value is a variable or a literal that needs no check, and so is only ever appended."""
        known = self._inference.of(value) if isinstance(value, ast.Name | ast.Constant) else None
        if isinstance(shape, Same):
            return bool(known and known.is_always(shape.value))
        return bool(known and isinstance(shape, Scalar) and known.kind is shape.kind)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        items = self._inference.of(node.iter) if isinstance(node, ast.For) else None
        self._loops.append(is_short := bool(items and items.is_piece and not self._loops))
        self.generic_visit(node)
        self._loops.pop()
        if not is_short:
            return node
        # One look at the lists after a short loop does for all its items.
        return [node, *_placed(parse([f"if $len($list0) > $most: {_REPORT_FULL}"]), node)]

    visit_While = visit_For

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.copy_location(ast.Continue(), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if len(node.args) == 1 and not node.keywords and ast.unparse(node.func) in self._json_loads:
            from aiomr.columns import quick_json

            node.func = _placed(parse([self._writer.name(quick_json.loads)]), node.func)[0].value
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.YieldFrom):
            (loop,) = _placed(parse(["for $each in 0: yield $each"]), node)
            loop.iter = node.value.value
            return self.visit(loop)
        if not isinstance(node.value, ast.Yield) or not node.value.value:
            return self.generic_visit(node)
        known = self._inference.of(node.value.value)
        assignments: list[ast.stmt] = []
        unpacked: set[str] = set()
        simple: dict[str, ast.expr] = {}  # parts that need no variable of their own

        def assign(x: str, value: ast.expr, shape: Shape) -> str:
            """Evaluate a tuple's parts in order without making the tuple. Return the text that would make it."""
            is_tuple = isinstance(shape, Fields) and shape.cls in (tuple, ANY_PAIR)
            parts = value.elts if isinstance(value, ast.Tuple) else []
            if is_tuple and len(parts) == len(shape.parts) and not any(isinstance(p, ast.Starred) for p in parts):  # type: ignore[union-attr]
                unpacked.add(x)
                made = (assign(f"{x}_{at}", part, shape.parts[at]) for at, part in enumerate(parts))  # type: ignore[union-attr]
                return f"({', '.join(made)},)"
            if self._is_simple(value, shape):
                simple[x.replace("$", PREFIX)] = value
            else:
                assignments.extend(_placed(parse([f"{x} = 0"]), node))
                assignments[-1].value = value  # type: ignore[attr-defined]
            return x

        item = assign("$x", self.visit(node.value.value), self._shape)
        misfit = f"$live = False; yield {item}; break"
        lines, can_misfit, uses_room = self._writer.keep(misfit, unpacked, known)
        self.can_misfit |= can_misfit
        # Outside any loop, the caller limits the rows by the number of records that it gives.
        if signs := ["$room < 0"] * uses_room + ["$len($list0) > $most"] * (self._loops not in ([], [True])):
            lines.append(f"if {' or '.join(signs)}: {_REPORT_FULL}")
        if self.can_misfit:
            lines = ["while True:", f" if not $live: {misfit}", *(f" {line}" for line in lines), " break"]
        return assignments + _placed([_Substitution(simple).visit(each) for each in parse(lines)], node)


@dataclass
class _Substitution(ast.NodeTransformer):
    values: dict[str, ast.expr]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.copy(self.values.get(node.id, node))


def _placed(statements: list[Any], place: ast.AST) -> list[Any]:
    """Give generated statements the position of `place`, so that a traceback shows the user's own line."""
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
