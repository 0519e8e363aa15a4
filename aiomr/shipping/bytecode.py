"""Reads from compiled code which variables, attributes and modules it uses."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")

DottedName = tuple[str, ...]  # a variable and its attributes, such as ("os", "path", "join")


class Import(NamedTuple):
    module: str  # with a leading dot for each level of a relative import
    names: tuple[str, ...]  # those after `from ... import`


@dataclass
class Uses:
    """What one code object uses, together with the functions and classes that it defines."""

    globals: set[DottedName] = field(default_factory=set)
    variables: set[DottedName] = field(default_factory=set)  # local variables, and those of enclosing functions
    imports: set[Import] = field(default_factory=set)
    imported_as: set[str] = field(default_factory=set)  # the variables that its imports assign
    assigned: set[DottedName] = field(default_factory=set)  # the globals and attributes that it sets or deletes
    names: set[str] = field(default_factory=set)  # every global and attribute that it mentions
    texts: set[str] = field(default_factory=set)  # its string constants


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    for each in _nested(code):
        uses.names.update(each.co_names)
        uses.texts.update(constant for constant in each.co_consts if isinstance(constant, str))
        _read([instruction for instruction in dis.get_instructions(each) if instruction.opname != "EXTENDED_ARG"], uses)
    return uses


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _read(instructions: list[dis.Instruction], uses: Uses) -> None:
    for at, instruction in enumerate(instructions):
        kind = instruction.opname
        if kind == "IMPORT_NAME":
            level, names = instructions[at - 2].argval, instructions[at - 1].argval
            uses.imports.add(Import("." * level + instruction.argval, names or ()))
        elif kind.startswith("STORE_") and instructions[at - 1].opname in ("IMPORT_NAME", "IMPORT_FROM"):
            uses.imported_as.add(instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval)
        if kind in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            uses.assigned.add((instruction.argval,))
            uses.globals.add((instruction.argval,))
        elif kind in _GLOBAL or "LOAD_FAST" in kind or kind == "LOAD_DEREF":
            # One instruction can handle two variables, and any attributes then belong to the second.
            path = [instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval]
            while (following := instructions[at + len(path)]).opname in _ATTRIBUTE:
                path.append(following.argval)
            if following.opname in ("STORE_ATTR", "DELETE_ATTR"):
                path.append(following.argval)
                uses.assigned.add(tuple(path))
            (uses.globals if kind in _GLOBAL else uses.variables).add(tuple(path))
