"""Compression. One registry serves input, the shuffle and output."""

from __future__ import annotations

from aiomr.errors import UsageError


class Codec:
    def compress(self, data: bytes) -> bytes:
        raise NotImplementedError

    def decompress(self, data: bytes, size: int) -> bytes:
        raise NotImplementedError


_registry: dict[str, Codec] = {}


def get(name: str) -> Codec:
    if name not in _registry:
        raise UsageError(f"there is no codec {name!r}")
    return _registry[name]
