"""Java's ways of printing, adding and comparing values, where they differ from Python's."""

from __future__ import annotations

import numpy as np


def float_text(number: float | np.floating) -> str:
    """Print the fewest digits that identify the number, as in 3.0. Outside [0.001, 1e7), use the form 1.0E7."""
    plain = float(number)
    if not np.isfinite(plain):
        return "NaN" if np.isnan(plain) else "Infinity" if plain > 0 else "-Infinity"
    if plain == 0 or 1e-3 <= abs(plain) < 1e7:
        return np.format_float_positional(number, trim="0")
    digits, exponent = np.format_float_scientific(number, trim="0").split("e")
    return f"{digits}E{int(exponent)}"


def as_long(number: int) -> int:
    """Wrap a number round, as Java's 64-bit integers do."""
    return (number + 2**63) % 2**64 - 2**63


def string_order(text: str) -> bytes:
    """A sort key that orders strings as Java does, by their UTF-16 code units."""
    return text.encode("utf-16-be", "surrogatepass")
