"""Decide whether two outputs hold the same pairs, in any order, with floats allowed to differ in the last digits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, TypeAlias

Pairs: TypeAlias = Iterable[tuple[Any, Any]]  # that can be read more than once

_PAIRS_PER_PASS = 1 << 20
_SCALARS = (str, int, float, bytes, type(None), Enum, type)


@dataclass(frozen=True)
class Difference:
    key: Any
    expected: list[Any]  # the values that each output has for the key
    found: list[Any]


class Reference:
    """The output that others are held against."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._fingerprint = _fingerprint(pairs)

    def difference(self, other: Pairs) -> Difference | None:
        """A key on which they disagree, if there is one. Only then, or for inexact floats, are pairs held in memory."""
        if (fingerprint := _fingerprint(other)) == self._fingerprint:
            return None
        passes = max(fingerprint[0], self._fingerprint[0]) // _PAIRS_PER_PASS + 1
        for turn in range(passes):
            ours, theirs = _grouped(self._pairs, turn, passes), _grouped(other, turn, passes)
            for name, (key, _) in (ours | theirs).items():
                expected, found = (side.get(name, (key, []))[1] for side in (ours, theirs))
                if not _close(*(tuple(sorted(map(_plain, values), key=_rough)) for values in (expected, found))):
                    return Difference(key, expected, found)
        return None


def _fingerprint(pairs: Pairs) -> tuple[int, int]:
    count = total = 0
    for pair in pairs:
        count, total = count + 1, total + hash(_rough(_plain(pair), exact=True))
    return count, total


def _grouped(pairs: Pairs, turn: int, passes: int) -> dict[str, tuple[Any, list[Any]]]:
    groups: dict[str, tuple[Any, list[Any]]] = {}
    for key, value in pairs:
        if hash(name := _rough(_plain(key))) % passes == turn:
            groups.setdefault(name, (key, []))[1].append(value)
    return groups


def _plain(value: Any) -> Any:
    """Nested tuples of scalars, in which sets and dicts have one order."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, Set | Mapping):
        return tuple(sorted(map(_plain, value.items() if isinstance(value, Mapping) else value), key=_rough))
    if hasattr(value, "tolist"):  # NumPy's repr leaves out the middle of an array
        return _plain(value.tolist())
    if hasattr(value, "to_dict"):  # as does that of pandas
        return _plain(value.to_dict())
    if is_dataclass(value):
        return tuple(_plain(getattr(value, field.name)) for field in fields(value) if field.compare)
    if repr(value) == object.__repr__(value):  # which shows only an address
        return _plain(value.__getstate__())
    return value


def _rough(plain: Any, *, exact: bool = False) -> str:
    """A name that is the same for values that are close."""
    if isinstance(plain, tuple):
        return f"({','.join(_rough(each, exact=exact) for each in plain)})"
    if type(plain) is int:
        return hex(plain)  # `repr` refuses very long ones
    return f"{plain:.7g}" if isinstance(plain, float) and not exact else repr(plain)


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
    return (a == b) is True or _rough(a, exact=True) == _rough(b, exact=True)
