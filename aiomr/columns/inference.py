"""Work out which types an inlined function's expressions are certain to have, so that its loop need not check them.

Only pure functions are inlined (see `purity`), so every value is of an exact built-in type, and `float(x)` can give
nothing but a float. Each variable gets one type for the whole function: what all its assignments have in common.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

CONVERSIONS: dict[str, type] = {"bool": bool, "float": float, "int": int, "len": int, "str": str}
BUILT_INS = frozenset({*CONVERSIONS, "enumerate", "zip"})
_CUTTING = frozenset(
    ["casefold", "lower", "lstrip", "removeprefix", "removesuffix", "rstrip", "strip", "title", "upper"]
)
_SPLITTING = frozenset({"rsplit", "split", "splitlines"})


@dataclass(frozen=True)
class Known:
    """What is certain about a value. Where nothing is, None stands in its place."""

    kind: type
    parts: tuple[Known | None, ...] = ()  # the fields of a tuple, or the one type of a list's or an iterator's items
    # The record's length limits its own: it is a piece of the record's text, or a list or iterator over such pieces.
    is_piece: bool = False
    literal: tuple[Any, ...] = ()  # holds the value, if that is written in the source

    def is_always(self, value: object) -> bool:
        return bool(self.literal) and self.literal[0] is value


PIECE = Known(str, is_piece=True)


class Inference:
    """`arguments` has what is known of each argument. `built_ins` are the names that have no other use."""

    def __init__(
        self, definition: ast.FunctionDef, arguments: dict[str, Known | None], built_ins: frozenset[str]
    ) -> None:
        self._built_ins = built_ins
        nodes = [node for statement in definition.body for node in ast.walk(statement)]
        self._variables = dict(arguments)
        only_read = {id(each) for node in nodes for each in self._only_read_by(node)}
        names = [node for node in nodes if isinstance(node, ast.Name)]
        self._may_change = {each.id for each in names if isinstance(each.ctx, ast.Load) and id(each) not in only_read}
        # Each pass follows the source, in which a variable is assigned before it is read. Types only ever widen.
        stores = sorted((node for node in nodes if isinstance(node, ast.Assign | ast.For)), key=_position)
        before = None
        while before != self._variables:
            before, self._followed = dict(self._variables), set[int]()
            for node in stores:
                if isinstance(node, ast.For):
                    self._assign(node.target, _item(self.of(node.iter)))
                elif len(node.targets) == 1:  # two names for one list could not be followed
                    self._assign(node.targets[0], self.of(node.value))
            unfollowed = (each for each in names if isinstance(each.ctx, ast.Store) and id(each) not in self._followed)
            self._variables |= {each.id: None for each in unfollowed}

    def of(self, node: ast.expr) -> Known | None:
        match node:
            case ast.Constant(value):
                return Known(type(value), literal=(value,))
            case ast.Name(name):
                return self._variables.get(name)
            case ast.JoinedStr():
                return Known(str)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return _tuple(*map(self.of, items))
            case ast.IfExp(_, one, other):
                return _common(self.of(one), self.of(other))
            case ast.Subscript(whole, index) if known := self.of(whole):
                return _subscript(known, index)
            case ast.Call(ast.Attribute(owner, method)) if (known := self.of(owner)) and known.kind is str:
                text = Known(str, is_piece=known.is_piece)
                if method in _SPLITTING:
                    return Known(list, (text,), known.is_piece)
                if method in ("partition", "rpartition"):
                    return _tuple(text, Known(str), text)
                return text if method in _CUTTING else None
            case ast.Call(ast.Name(name), arguments) if name in self._built_ins:
                if name in CONVERSIONS:
                    return Known(CONVERSIONS[name])
                if arguments and not any(isinstance(each, ast.Starred) for each in arguments):
                    given = list(map(self.of, arguments))
                    fields = map(_item, given) if name == "zip" else (Known(int), _item(given[0]))
                    return Known(Iterator, (_tuple(*fields),), bool(given[0] and given[0].is_piece))
        return None

    def _assign(self, target: ast.expr, known: Known | None) -> None:
        if isinstance(target, ast.Name):
            self._followed.add(id(target))
            if known and known.kind is list and target.id in self._may_change:
                known = None
            self._variables[target.id] = _common(known, self._variables.get(target.id, known))
        elif isinstance(target, ast.Tuple | ast.List) and not any(isinstance(t, ast.Starred) for t in target.elts):
            is_tuple = known and known.kind is tuple and len(known.parts) == len(target.elts)
            for position, each in enumerate(target.elts):
                self._assign(each, known.parts[position] if known and is_tuple else _item(known))

    def _only_read_by(self, node: ast.AST) -> list[ast.expr]:
        """List the operands of a node that it can neither change nor pass on, if they are lists."""
        match node:
            case ast.Subscript(whole, _, ast.Load()) | ast.For(_, whole) | ast.Assign([ast.Tuple()], whole):
                return [whole]
            case ast.If(test) | ast.UnaryOp(_, test):
                return [test]
            case ast.Call(ast.Name(name), arguments) if name in self._built_ins:
                return arguments
        return []


def _position(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _tuple(*parts: Known | None) -> Known:
    # A list could be changed through the tuple that holds it.
    return Known(tuple, tuple(None if part and part.kind is list else part for part in parts))


def _item(whole: Known | None) -> Known | None:
    """What is known of the items that iterating over a value gives."""
    if whole and whole.kind is str:
        return Known(str, is_piece=whole.is_piece)
    return whole.parts[0] if whole and whole.kind in (list, Iterator) else None


def _subscript(whole: Known, index: ast.expr) -> Known | None:
    if whole.kind is tuple and isinstance(index, ast.Constant) and index.value in range(len(whole.parts)):
        return whole.parts[index.value] if type(index.value) is int else None
    if whole.kind is list and isinstance(index, ast.Slice):
        return whole
    is_number = isinstance(index.operand if isinstance(index, ast.UnaryOp) else index, ast.Constant)
    return _item(whole) if is_number or whole.kind is str else None


def _common(one: Known | None, other: Known | None) -> Known | None:
    if not one or not other or (one.kind, len(one.parts)) != (other.kind, len(other.parts)):
        return None
    literal = one.literal if one.literal and other.literal and one.literal[0] is other.literal[0] else ()
    return Known(one.kind, tuple(map(_common, one.parts, other.parts)), one.is_piece and other.is_piece, literal)
