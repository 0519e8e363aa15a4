"""Decide whether two outputs hold the same pairs or records, in any order. Floats may differ in their last digits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, TypeAlias

Output: TypeAlias = Iterable[Any]  # it must be possible to read it more than once

_PAIRS_PER_PASS = 1 << 20
_RECORD = "record "  # starts the name of a group of records, and never the text of a key
_SCALARS = (str, int, float, bytes, type(None), Enum, type)


@dataclass(frozen=True)
class Difference:
    """A key for which two outputs have different values.

    A record that is not a pair is its own key, and also the one value of that key each time it comes.
    """

    key: Any
    expected: list[Any]  # the values that each output has for the key
    found: list[Any]
    is_record: bool = False


class ReferenceOutput:
    """An output that others are compared with."""

    def __init__(self, pairs: Output) -> None:
        self._pairs = pairs
        self._fingerprint = _fingerprint(pairs)

    def difference(self, other: Output) -> Difference | None:
        """Return a key on which the outputs disagree, or None.

        Outputs that are exactly equal need no memory. Others are compared key by key, about a million pairs at a time.
        """
        if (fingerprint := _fingerprint(other)) == self._fingerprint:
            return None
        passes = max(fingerprint[0], self._fingerprint[0]) // _PAIRS_PER_PASS + 1
        for this_pass in range(passes):
            ours, theirs = _grouped(self._pairs, this_pass, passes), _grouped(other, this_pass, passes)
            for name, (key, _) in (ours | theirs).items():
                expected, found = (side.get(name, (key, []))[1] for side in (ours, theirs))
                if not _close(*(tuple(sorted(map(_normalised, values), key=_text)) for values in (expected, found))):
                    return Difference(key, expected, found, name.startswith(_RECORD))
        return None


def _fingerprint(pairs: Output) -> tuple[int, int]:
    """Return the number of pairs, and a hash of them that does not depend on their order."""
    count = total = 0
    for pair in pairs:
        count, total = count + 1, total + hash(_text(_normalised(pair), exact=True))
    return count, total


def _grouped(pairs: Output, this_pass: int, passes: int) -> dict[str, tuple[Any, list[Any]]]:
    """Return the key and the values for each key that belongs to this pass, by the key's text."""
    groups: dict[str, tuple[Any, list[Any]]] = {}
    for name, key, value in _named(pairs):
        if hash(name) % passes == this_pass:
            groups.setdefault(name, (key, []))[1].append(value)
    return groups


def _named(output: Output) -> Iterator[tuple[str, Any, Any]]:
    for record in output:
        if type(record) is tuple and len(record) == 2:
            yield _text(_normalised(record[0])), *record
        else:
            yield _RECORD + _text(_without_floats(_normalised(record))), record, record


def _without_floats(value: Any) -> Any:
    """Blank the floats in a normalised value, since even rounding can part two that are close."""
    return (
        tuple(map(_without_floats, value)) if isinstance(value, tuple) else 0.0 if isinstance(value, float) else value
    )


def _normalised(value: Any) -> Any:
    """Convert a value to nested tuples of scalars, with the members of sets and dicts sorted."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_normalised, value))
    if isinstance(value, Set | Mapping):
        return tuple(sorted(map(_normalised, value.items() if isinstance(value, Mapping) else value), key=_text))
    if hasattr(value, "tolist"):  # NumPy's repr leaves out the middle of an array
        return _normalised(value.tolist())
    if hasattr(value, "to_dict"):  # the repr of pandas does too
        return _normalised(value.to_dict())
    if is_dataclass(value):
        return tuple(_normalised(getattr(value, field.name)) for field in fields(value) if field.compare)
    if repr(value) == object.__repr__(value):  # the default repr shows only an address
        return _normalised(value.__getstate__())
    return value


def _text(value: Any, *, exact: bool = False) -> str:
    """Return a normalised value as text to sort and group by. Unless `exact`, floats are rounded to seven digits."""
    if isinstance(value, tuple):
        return f"({','.join(_text(each, exact=exact) for each in value)})"
    if type(value) is int:
        return hex(value)  # `repr` refuses very long ones
    return f"{value:.7g}" if isinstance(value, float) and not exact else repr(value)


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
    return (a == b) is True or _text(a, exact=True) == _text(b, exact=True)
