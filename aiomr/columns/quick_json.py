"""`json.loads`, but several times as quick. Its module is imported only by jobs that read JSON."""

from __future__ import annotations

import json
from typing import Any

import msgspec

# Whatever this accepts, `json` reads as the same value. It refuses NaN, 1e999 and lone surrogates, which `json` takes.
decode = msgspec.json.Decoder().decode
REFUSALS = (ValueError, TypeError, RecursionError, msgspec.MsgspecError)


def loads(text: Any) -> Any:
    """Return or raise exactly what `json.loads` would."""
    try:
        return decode(text)
    except REFUSALS:
        pass
    return json.loads(text)
