"""The names of Hive's `name=value` folders, as Hive, Spark, DuckDB, Polars and pyarrow write and read them."""

from __future__ import annotations

import re
from urllib.parse import unquote

NULL_NAME = "__HIVE_DEFAULT_PARTITION__"  # stands for None
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")  # Hive's own list


def escape(text: str) -> str:
    """Return a column's name or value as it stands in a folder's name: `a/b` becomes `a%2Fb`."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", text)


def unescape(text: str) -> str:
    """Undo `escape`, and the escaping of other tools, which may also give the bytes of UTF-8 as `%C3%A9`."""
    return unquote(text, errors="surrogateescape")
