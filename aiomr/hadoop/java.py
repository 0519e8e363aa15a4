"""Values as Java prints them."""

from __future__ import annotations

import numpy as np


def float_text(number: float | np.floating) -> str:
    """The shortest digits that identify the number, at its own precision: 3.0, but 1.0E7 outside [0.001, 1e7)."""
    plain = float(number)
    if not np.isfinite(plain):
        return "NaN" if np.isnan(plain) else "Infinity" if plain > 0 else "-Infinity"
    if plain == 0 or 1e-3 <= abs(plain) < 1e7:
        return np.format_float_positional(number, trim="0")
    digits, exponent = np.format_float_scientific(number, trim="0").split("e")
    return f"{digits}E{int(exponent)}"


def as_long(number: int) -> int:
    """Java's 64-bit integers wrap around."""
    return (number + 2**63) % 2**64 - 2**63


def string_order(text: str) -> bytes:
    """Java compares strings by their UTF-16 code units."""
    return text.encode("utf-16-be", "surrogatepass")
