"""Escape characters in CSV, as in the \\" that Spark writes for a quote.

An escape acts on a quote or on another escape and, in a file without quoting, on the delimiter. Before anything else
it is text, as in C:\\data. So it never reaches past the end of a line, and files split as they do without one.
"""

from __future__ import annotations

import re

import numpy as np

from aiomr.columns.arrays import Vector

ADVICE = "If \\\" stands for a quote, as in Spark's files, pass escape='\\\\'"


def masked(text: Vector, escape: int) -> Vector:
    """Return whole lines in which each escaped quote has been replaced by the escape, which counts as plain text."""
    escapes = np.flatnonzero(text == escape)
    order = np.arange(len(escapes))
    run_starts = np.maximum.accumulate(np.where(np.diff(escapes, prepend=-2) > 1, order, 0))
    escaped = escapes[(order - run_starts) & 1 == 0] + 1
    text = text.copy()
    text[escaped[text[escaped] == ord('"')]] = escape
    return text


def doubled(data: bytes, escape: str, delimiter: str | None) -> bytes:
    """Double each escape that is text, since parsers drop every single one. Give `delimiter` if it can be escaped."""
    if not escape or escape.encode() not in data:
        return data
    text, code = np.frombuffer(data, np.uint8), ord(escape)
    escapes = np.flatnonzero(text == code)
    firsts = np.flatnonzero(np.diff(escapes, prepend=-2) > 1)
    lengths = np.diff(firsts, append=len(escapes))
    afters = (escapes[firsts] + lengths)[lengths & 1 == 1]
    is_text = ~np.isin(text.take(afters, mode="clip"), [ord('"'), ord(delimiter or '"')])
    return np.insert(text, afters[is_text], code).tobytes()


def may_be_escaped(row: bytes, delimiter: bytes) -> bool:
    """Whether a row, as it was cut without escapes, holds \\" and could be the start of rows written with them.

    Standard CSV also has \\", in a path that ends a field or in JSON. A row that is well formed as standard CSV is
    taken to be that, unless it is also a whole row with escapes.
    """
    if b'\\"' not in row.replace(b"\\\\", b"\0"):
        return False
    edges = re.escape(delimiter[:1]) + rb"\r\n"

    def consists_of(quoted: bytes, text: bytes) -> bool:
        field = rb'(?: *"%s|[^"%s]*+)' % (quoted, edges)
        return bool(re.fullmatch(rb"%s(?:[%s]%s)*+" % (field, edges, field), text))

    is_standard = consists_of(rb'(?:[^"]++|"")*+"', row)
    return consists_of(rb'[^"]*+"' if is_standard else rb'[^"]*+(?:"|\Z)', re.sub(rb'\\[\\"]', b"\0", row))
