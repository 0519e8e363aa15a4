"""Read a user's function or method, and say whether its body can run inside a loop of ours.

Making a generator for each record, resuming it and unpacking its tuples can cost more than the body does. So where
it is certain to change nothing, `loops` puts the body in a loop over the records. It is certain only if:

- the source at hand compiles to exactly the code that would otherwise run;
- every local is assigned before it is read, so that no record can see what the one before it left behind;
- no closure holds a local;
- each `yield` is a statement of its own, outside any `try`, and no `return` stands in a loop. A function that has no
  `yield` may return lists that it writes out, if making one item cannot change another;
- it touches only plain data, so that no other code runs which could see its frame. See `purity`.

Any other function is simply called.
"""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, MethodType

PREFIX = "_aiomr_"  # of every name that we add to a user's function
_MUTATORS = {*dir(list), *dir(dict), *dir(set)} - {*dir(tuple), *dir(frozenset), "get", "items", "keys", "values"}
_LAZY = (ast.Lambda, ast.GeneratorExp)


class _Unsuitable(Exception):
    pass


def unbound(given: object) -> tuple[FunctionType | None, tuple[object, ...]]:
    """Return the Python function that calling an object would run, if any, and the `self` that it would be given."""
    if isinstance(given, FunctionType):
        return given, ()
    method = given if isinstance(given, MethodType) else getattr(given, "__call__", None)  # noqa: B004
    if isinstance(method, MethodType) and isinstance(method.__func__, FunctionType):
        return method.__func__, (method.__self__,)
    return None, ()


@lru_cache(maxsize=32)
def inlinable(code: CodeType, source: str, arguments: int) -> ast.FunctionDef | None:
    """Return the syntax tree of a function, as a generator, if it can be inlined, and otherwise None.

    `source` is the text of the function's file, and `arguments` is how many it will be called with.
    """
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or (code.co_argcount, code.co_kwonlyargcount) != (
        arguments,
        0,
    ):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has seen them already
            tree = ast.parse(source)
            compiled = compile(tree, code.co_filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        found = [
            node for node in _functions(tree) if (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno)
        ]
        if len(found) != 1 or code not in nested_code(compiled):
            return None
        for node in ast.walk(found[0]):
            # In a class, Python rewrites names that start with two underscores.
            name = getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "attr", "")
            if name.startswith((PREFIX, "__")) or (code.co_cellvars and isinstance(node, _LAZY)):
                return None
        if not code.co_flags & inspect.CO_GENERATOR:
            if any(getattr(node, "attr", None) in _MUTATORS for node in ast.walk(found[0])):
                return None  # a later item of a list could change an earlier one, after that had been yielded
            _ReturnsAsYields().visit(found[0])
        parameters = frozenset(code.co_varnames[:arguments])
        _Flow(assigned_anywhere(found[0].body) | parameters).block(found[0].body, parameters)
    except (SyntaxError, ValueError, RecursionError, _Unsuitable):
        return None
    return found[0]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        yield from _functions(child)


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def assigned_anywhere(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """Return the local variables that these statements bind."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            names.add(node.name)
        if not isinstance(node, ast.comprehension):  # its variables are its own
            names |= assigned_anywhere(list(ast.iter_child_nodes(node)))
    return frozenset(names)


class _ReturnsAsYields(ast.NodeTransformer):
    """Makes a generator of a function that returns list displays or list comprehensions."""

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        steps: list[ast.stmt]
        match node.value:
            case None | ast.Constant(None):
                steps = []
            case ast.List(items) if not any(isinstance(item, ast.Starred) for item in items):
                steps = [ast.Expr(ast.Yield(item)) for item in items]
            case ast.ListComp(item, [ast.comprehension(target, iterable, conditions)]):
                own, inside = assigned_anywhere([target]), ast.Tuple([item, target, *conditions])
                for each in ast.walk(inside):
                    if isinstance(each, ast.Name) and each.id in own:
                        each.id = f"{PREFIX}{each.id}_"  # so that it stays apart from the function's variables
                    elif isinstance(each, ast.Lambda | ast.comprehension):
                        raise _Unsuitable
                steps = [ast.Expr(ast.Yield(item))]
                for condition in reversed(conditions):
                    steps = [ast.If(condition, steps, [])]
                steps = [ast.For(target, iterable, steps, [])]
            case _:
                raise _Unsuitable
        return [ast.fix_missing_locations(ast.copy_location(each, node)) for each in (*steps, ast.Return(None))]


class _Flow:
    """Tracks which locals are certain to be assigned. Raises _Unsuitable at any statement that might be unsafe."""

    def __init__(self, locals_: frozenset[str], *, in_loop: bool = False, in_try: bool = False) -> None:
        self._locals, self._in_loop, self._in_try = locals_, in_loop, in_try

    def block(self, body: Sequence[ast.stmt], assigned: frozenset[str]) -> frozenset[str]:
        for statement in body:
            assigned = self._statement(statement, assigned)
        return assigned

    def _statement(self, statement: ast.stmt, assigned: frozenset[str]) -> frozenset[str]:
        loop = _Flow(self._locals, in_loop=True, in_try=self._in_try)
        match statement:
            case ast.Expr(ast.Yield(value) | ast.YieldFrom(value)) if value and not self._in_try:
                self._read(assigned, value)
            case ast.Expr(value):
                self._read(assigned, value)
            case ast.Assign(targets, value):
                self._read(assigned, value, *targets)
                return assigned | assigned_anywhere(targets)
            case ast.AnnAssign(target, _, value) if value:
                self._read(assigned, value, target)
                return assigned | assigned_anywhere([target])
            case ast.AugAssign(target, _, value) if assigned_anywhere([target]) <= assigned:
                self._read(assigned, value, target)
            case ast.Assert(test, message):
                self._read(assigned, test, message)
            case ast.If(test, body, otherwise):
                self._read(assigned, test)
                return self.block(body, assigned) & self.block(otherwise, assigned)
            case ast.For(target, iterable, body, []):
                self._read(assigned, iterable, target)
                loop.block(body, assigned | assigned_anywhere([target]))
            case ast.While(test, body, []):
                self._read(assigned, test)
                loop.block(body, assigned)
            case ast.Try(body, handlers, otherwise, []) if not any(handler.name for handler in handlers):
                self._read(assigned, *(handler.type for handler in handlers))
                guarded = _Flow(self._locals, in_loop=self._in_loop, in_try=True)
                after = self.block(otherwise, guarded.block(body, assigned))
                return after.intersection(*(guarded.block(handler.body, assigned) for handler in handlers))
            case ast.Raise(error, cause):
                self._read(assigned, error, cause)
                return self._locals  # nothing follows, so anything may be assumed
            case ast.Return(None) if not self._in_loop:
                return self._locals
            case ast.Break() | ast.Continue():
                return self._locals
            case ast.Pass():
                pass
            case _:
                raise _Unsuitable
        return assigned

    def _read(self, assigned: frozenset[str], *expressions: ast.expr | None) -> None:
        for node in (node for expression in expressions if expression for node in ast.walk(expression)):
            if isinstance(node, ast.Yield | ast.YieldFrom | ast.NamedExpr):
                raise _Unsuitable
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in self._locals - assigned:
                raise _Unsuitable
