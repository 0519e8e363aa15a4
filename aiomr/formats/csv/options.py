"""The options that are particular to CSV, as the reader and the writer get them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from aiomr.formats.csv.header import Dialect


@dataclass(frozen=True)
class CsvOptions:
    """The arguments of `aiomr.csv` once they have been checked."""

    dialect: Dialect
    columns: list[Any] | None
    types: dict[str, pa.DataType]
    python_types: dict[str, type]  # the columns that were given as Decimal or datetime
    decimal: str
    raw: bool
    null_values: list[str]
    converters: dict[str, Callable[[str], Any]]  # `types` has these columns as text
