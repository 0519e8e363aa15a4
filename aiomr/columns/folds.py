"""Find out whether a user's fold only adds, or takes the `min` or `max` of, matching fields of its two arguments.

Such a fold can be applied to whole columns. Its bytecode is first checked to be straight-line arithmetic that reaches
nothing outside it. It is then called once, on stand-ins that record what is done to them.
"""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias

from aiomr.columns import objects
from aiomr.columns.arrays import FLOAT, INT, Column
from aiomr.columns.purity import outside_names

# "add", "min" or "max" for a column of numbers, and a tuple of these for a column of tuples.
Operations: TypeAlias = "str | tuple[Operations, ...]"

_HARMLESS = (
    *("BINARY_", "BUILD_TUPLE", "CALL", "LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_SMALL_INT", "NOP"),
    *("PRECALL", "PUSH_NULL", "RESUME", "RETURN_VALUE", "STORE_FAST", "SWAP", "UNPACK_SEQUENCE"),
)


@dataclass(frozen=True)
class _Number:
    """Stands for one number of one of the two arguments."""

    argument: int
    place: tuple[int, ...]  # its indices in the nested tuples

    def __add__(self, other: object) -> _Applied:
        return _apply("add", self, other)


@dataclass(frozen=True)
class _Applied:
    operation: str
    place: tuple[int, ...]


def _apply(operation: str, one: object, other: object) -> _Applied:
    if not isinstance(one, _Number) or other != _Number(1 - one.argument, one.place):
        raise TypeError("the operands are not the same field of both arguments")
    return _Applied(operation, one.place)


_STAND_INS = {min: partial(_apply, "min"), max: partial(_apply, "max")}


def operations_of(fold: Callable[[Any, Any], Any], values: Column) -> Operations | None:
    """Return what the fold does to each field of values like these, or None if it may do anything else."""
    try:
        traceable = _traceable(fold)
        return _read(traceable(_stand_in(values, 0, ()), _stand_in(values, 1, ())), values, ()) if traceable else None
    except Exception:  # it will be called on the values themselves, and any real error will show then
        return None


def _traceable(fold: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any] | None:
    if not isinstance(fold, FunctionType):
        return fold if fold is operator.add else _STAND_INS[fold] if fold is min or fold is max else None
    if not all(each.opname.startswith(_HARMLESS) for each in dis.get_instructions(fold)):
        return None
    outside = outside_names(fold)
    return FunctionType(fold.__code__, {name: _STAND_INS[outside[name]] for name in fold.__code__.co_names})


def _stand_in(values: Column, argument: int, place: tuple[int, ...]) -> Any:
    if objects.class_of(values) is tuple:
        return tuple(_stand_in(field, argument, (*place, at)) for at, field in enumerate(objects.fields(values)))
    if values.type not in (INT, FLOAT):
        raise TypeError("only numbers have kernels")
    return _Number(argument, place)


def _read(result: object, values: Column, place: tuple[int, ...]) -> Operations:
    if type(result) is tuple and objects.class_of(values) is tuple:
        parts = zip(result, objects.fields(values), strict=True)
        return tuple(_read(part, field, (*place, at)) for at, (part, field) in enumerate(parts))
    if not isinstance(result, _Applied) or result.place != place:
        raise TypeError("the result is not laid out as the arguments are")
    return result.operation
