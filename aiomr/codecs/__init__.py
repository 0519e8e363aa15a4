"""Compression. One registry serves input, the shuffle and output.

Every worker imports this package, so a codec imports its library only when it is used.
"""

from __future__ import annotations

import os

from aiomr.codecs.base import Block, Codec, Damaged, TooLarge
from aiomr.codecs.bzip2 import Bzip2
from aiomr.codecs.framing import HadoopLz4, HadoopLzo, HadoopSnappy, Lz4, Snappy
from aiomr.codecs.lzop import Lzop
from aiomr.codecs.members import Deflate, Gzip, Xz, Zstd
from aiomr.errors import UsageError, brief

__all__ = ["Block", "Codec", "Damaged", "TooLarge", "for_path", "get", "names", "register", "registered"]

_BUILT_IN = [
    Gzip(),
    Deflate(),
    Bzip2(),
    Lzop(),
    Snappy(),
    Lz4(),
    Zstd(),
    Xz(),
    HadoopSnappy(),
    HadoopLz4(),
    HadoopLzo(),
]
_by_name = {codec.name: codec for codec in _BUILT_IN}
_by_suffix = {suffix: codec for codec in reversed(_BUILT_IN) for suffix in (codec.suffix, *codec.other_suffixes)}


def get(name: str | Codec, level: int | None = None) -> Codec:
    """The codec with a name such as "zstd", or "zstd:9" to set its level. An extension, such as "gz", names it too."""
    if isinstance(name, Codec):
        codec = name
    else:
        plain, colon, digits = str(name).lower().partition(":")
        found = _by_name.get(plain) or _by_suffix.get("." + plain.removeprefix("."))
        if found is None or (colon and not digits.isdecimal()):
            raise UsageError(f"there is no codec {brief(name)}. Choose from {', '.join(names())}")
        codec = found.at_level(int(digits)) if colon else found
    codec.require()
    return codec if level is None else codec.at_level(level)


def for_path(path: str | os.PathLike[str]) -> Codec | None:
    """The codec that a file's extension stands for, in any letter case."""
    codec = _by_suffix.get(os.path.splitext(path)[1].lower())
    return codec and get(codec)


def names() -> list[str]:
    return list(_by_name)


def register(codec: Codec) -> None:
    """Make a codec known by its name and its extensions, in place of any that had them."""
    if not isinstance(codec, Codec):
        raise UsageError(f"register() takes an instance of a subclass of aiomr.codecs.Codec, not {brief(codec)}")
    if codec.name.lower() in ("", "none") or ":" in codec.name:
        raise UsageError(f"{type(codec).__name__} needs a name with no colon in it, such as name = 'brotli'")
    suffixes = [suffix.lower() for suffix in (codec.suffix, *codec.other_suffixes)]
    if not all(suffix.rfind(".") == 0 for suffix in suffixes):
        raise UsageError(f"{type(codec).__name__} needs a suffix that is one extension, such as suffix = '.br'")
    _by_name[codec.name.lower()] = codec
    _by_suffix.update(dict.fromkeys(suffixes, codec))


def registered() -> list[Codec]:
    """The codecs that the program has added. A job carries them to its workers."""
    return [codec for codec in list(_by_name.values()) if codec not in _BUILT_IN]
