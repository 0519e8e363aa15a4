"""Say whether a function, given plain data, can run only Python's own operations on plain data.

Plain data is made of the built-in scalars and containers. It has no finalisers and takes no weak references, so nothing
can tell when it is released. A function that reaches nothing else also calls no code that could look at its frame.
"""

from __future__ import annotations

import ast
import builtins
import gc
import json
import math
import re
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from inspect import getattr_static, getclosurevars
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

import pyarrow as pa

from aiomr.columns import objects
from aiomr.columns.arrays import PICKLED, Column
from aiomr.columns.inlining import assigned_anywhere
from aiomr.task_context import increment

PLAIN_SCALARS = frozenset({NoneType, bool, int, float, str, bytes, date, timedelta, Decimal, re.Pattern})
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_MOST_OBJECTS = 100_000  # to examine in one global. The limit also ends the search of a cycle
_BUILT_IN = """abs all any bool bytes chr dict divmod enumerate filter float format frozenset int isinstance iter len
    list map max min next ord pow range repr reversed round set sorted str sum tuple zip
    Exception ArithmeticError IndexError KeyError LookupError TypeError ValueError ZeroDivisionError"""
_FUNCTIONS = (
    *(getattr(builtins, name) for name in _BUILT_IN.split()),
    *(function for function in vars(math).values() if isinstance(function, BuiltinFunctionType)),
    *(re.findall, re.finditer, re.fullmatch, re.match, re.search, re.split, re.sub),
    *(date, datetime, timedelta, Decimal, json.loads, json.dumps, increment),
)
_PLAIN_ATTRIBUTES = frozenset(
    name for kind in (*PLAIN_SCALARS, *_CONTAINERS, datetime, re.Match) for name in dir(kind) if name[0] != "_"
)
_UNKNOWN = object()


def outside_names(function: FunctionType) -> dict[str, Any]:
    """Return all that the function can reach by name, besides its own variables."""
    return vars(builtins) | function.__globals__ | dict(getclosurevars(function).nonlocals)


def bound_names(trees: Sequence[ast.AST]) -> set[str]:
    """Return every name that these trees assign or take as a parameter, in any scope within them."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}


def is_pure(function: FunctionType, definition: ast.FunctionDef, *instance: object) -> bool:
    """Whether all that the body reaches, besides its arguments, is plain data or a function known to keep it so.

    A method's `instance` may be used only to read and set attributes that it holds itself.
    """
    try:
        outside = outside_names(function)
    except ValueError:  # a variable of the enclosing function has not been assigned
        return False
    code = function.__code__
    own = assigned_anywhere(definition.body).union(code.co_varnames[: code.co_argcount])
    selves = code.co_varnames[: len(instance)]
    # A name that a comprehension or a lambda binds may mean a global elsewhere in the body, so both are checked.
    bound = bound_names(definition.body)

    def reached(node: ast.AST) -> Iterator[Any]:
        match node:
            case ast.Attribute(ast.Name(name), member) if name in selves:
                yield _own_attribute(instance[0], member)
            case ast.Name(name) | ast.arg(name) if name in selves:
                yield _UNKNOWN
            case ast.Attribute(ast.Name(name), member, ast.Load()) if type(outside.get(name)) is ModuleType and (
                name not in (*bound, *code.co_varnames)
            ):
                yield vars(outside[name]).get(member, _UNKNOWN)
            case ast.Attribute(_, member) if member not in _PLAIN_ATTRIBUTES:
                yield _UNKNOWN
            case ast.Name(name) if name not in own:
                yield outside.get(name, None if name in bound else _UNKNOWN)
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from reached(child)

    found = (each for statement in definition.body for each in reached(statement))
    return all(any(each is known for known in _FUNCTIONS) or _is_plain(each) for each in found)


def _own_attribute(instance: object, name: str) -> object:
    """Return an attribute of an instance, provided that reading or setting it runs no code."""
    cls = type(instance)
    has_hooks = any(getattr(cls, hook) is not getattr(object, hook) for hook in ("__getattribute__", "__setattr__"))
    in_class = getattr_static(cls, name, _UNKNOWN)
    if has_hooks or hasattr(type(in_class), "__get__") or hasattr(type(in_class), "__set__"):
        return _UNKNOWN
    return getattr(instance, "__dict__", {}).get(name, in_class)


def _is_plain(data: object) -> bool:
    level, seen = [data], 0
    while level:
        if not (PLAIN_SCALARS | _CONTAINERS).issuperset(map(type, level)):
            return False
        containers: list[Any] = [each for each in level if type(each) in _CONTAINERS]
        seen += sum(map(len, containers))
        if seen > _MOST_OBJECTS:
            return False
        level = gc.get_referents(*containers)
    return True


def is_plain_column(column: Column) -> bool:
    """Whether the column's rows become plain data."""
    if column.type == PICKLED or objects.class_of(column) not in (None, tuple, dict):
        return False
    return not isinstance(column, pa.StructArray | pa.UnionArray) or all(map(is_plain_column, objects.fields(column)))
