"""Compresses and decompresses bytes. One registry of codecs serves input, the shuffle and output.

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
from aiomr.storage.urls import split_member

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
    """Return the codec with a given name. Raise a UsageError if there is none, or if its library is not installed.

    Args:
        name: A name such as "zstd", a name and a level such as "zstd:9", an extension such as "gz", or a Codec.
        level: The compression level. It overrides any level in `name`.

    Example:
        packed = aiomr.codecs.get("zstd", 9).compress(b"some data")
    """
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
    """Return the codec that a file's extension stands for, or None if there is none.

    Args:
        path: The file's name, in any letter case. The file is not opened.

    Example:
        assert aiomr.codecs.for_path("log.txt.GZ").name == "gzip"
    """
    codec = _by_suffix.get(os.path.splitext(split_member(os.fspath(path))[0])[1].lower())
    return codec and get(codec)


def names() -> list[str]:
    """Return the names of all codecs, both built in and registered."""
    return list(_by_name)


def register(codec: Codec) -> None:
    """Make a codec available for input, output and the shuffle. Each later job carries it to the workers.

    Args:
        codec: An instance of a subclass of Codec. It replaces any codec that has the same name or extension.

    Example:
        aiomr.codecs.register(Lzma())  # help(aiomr.codecs.Codec) shows this class
        await aiomr.run(job, "old.lzma", shuffle_codec="lzma")
    """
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
    """Return the codecs that were added with `register`."""
    return [codec for codec in list(_by_name.values()) if codec not in _BUILT_IN]
