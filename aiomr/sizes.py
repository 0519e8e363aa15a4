"""Parses and prints sizes in bytes, such as 64MB."""

from __future__ import annotations

import re
from decimal import Decimal

from aiomr.errors import UsageError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in a number, or in text such as "64MB" (10**6) or "64MiB" (2**20)."""
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if parsed := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return parsed
    raise UsageError(f'{size!r} is not a size; give a positive number of bytes, or text such as "64MB" or "64MiB"')


def format_setting(size: int) -> str:
    """Write a size as its user probably did: in MB if it is a whole number of those, and otherwise in MiB."""
    return f"{size // 10**6}MB" if size % 10**6 == 0 and size % 2**20 else f"{size / 2**20:g}MiB"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
