"""Recognise compressed and other binary files by their first bytes, so that they are never read as text."""

from __future__ import annotations

import re
from typing import BinaryIO, NamedTuple

from aiomr import codecs
from aiomr.codecs.base import PIECE_BYTES, checked
from aiomr.errors import Error

_HEAD_BYTES = 1 << 10
_HADOOP_FRAMING = rb"\0(?!\0\0\0)...\0"


class Kind(NamedTuple):
    """A kind of binary file, and what to tell a user who tries to read one as text."""

    description: str
    advice: str
    signature: bytes  # a regular expression
    suffix: str | None = None  # the extension of its codec
    trial_codec: str | None = None  # text can have this signature too, so this codec must also unpack the file's start


def _compressed(name: str, suffix: str, signature: bytes, *, needs_trial: bool = False) -> Kind:
    advice = f"Give the file the extension {suffix}, or unpack it first"
    return Kind(f"compressed with {name}", advice, signature, suffix, name if needs_trial else None)


_KINDS = [
    _compressed("gzip", ".gz", rb"\x1f\x8b\x08[\0-\x1f]"),
    _compressed("xz", ".xz", rb"\xfd7zXZ\0"),
    _compressed("lzo", ".lzo", rb"\x89LZO\0\r\n\x1a\n"),
    _compressed("snappy", ".snappy", rb"\xff\x06\0\0sNaPpY"),
    _compressed("bzip2", ".bz2", rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)", needs_trial=True),
    _compressed("zstd", ".zst", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", needs_trial=True),
    _compressed("lz4", ".lz4", rb"\x04\x22\x4d\x18|[\x50-\x5f]\x2a\x4d\x18", needs_trial=True),
    _compressed("deflate", ".deflate", rb"\x78[\x01\x5e\x9c\xda]", needs_trial=True),
    _compressed("hadoop-snappy", ".snappy", _HADOOP_FRAMING, needs_trial=True),
    _compressed("hadoop-lz4", ".lz4", _HADOOP_FRAMING, needs_trial=True),
    _compressed("hadoop-lzo", ".lzo_deflate", _HADOOP_FRAMING, needs_trial=True),
    Kind(
        "a compressed zip archive or spreadsheet",
        "Unpack it, or save it as text. The files in a zip are read as 'zip://*.csv::export.zip'",
        rb"PK\x03\x04.\0",
    ),
    Kind("a compressed 7z archive", "Unpack it first", rb"7z\xbc\xaf\x27\x1c"),
    Kind("compressed with the Unix compress tool", "Unpack it first", rb"\x1f\x9d[\x89-\x90]"),
    Kind("a Parquet file", "Read it with aiomr.parquet(...)", rb"PAR1\x15[\0-\x06]"),
    Kind("an Avro file", "Read it with aiomr.avro(...)", rb"Obj\x01.*?[\x14\x16]avro\.(?:codec|schema)"),
    Kind(
        "a SequenceFile",
        "Read it with aiomr.sequencefile(...), or in Streaming with -inputformat SequenceFileAsTextInputFormat",
        rb"SEQ\x06.\w+\.",
    ),
]
_ANY_SIGNATURE = re.compile(b"|".join(kind.signature for kind in _KINDS), re.DOTALL)


def has_signature(start: bytes) -> bool:
    """Whether a file that starts with these bytes may be one that `recognise` knows."""
    return bool(_ANY_SIGNATURE.match(start))


def recognise(file: BinaryIO) -> Kind | None:
    """Return the kind of a file that is clearly not text, or else None. The file is left at any position."""
    file.seek(0)
    if _ANY_SIGNATURE.match(head := file.read(_HEAD_BYTES)):
        for kind in _KINDS:
            if re.match(kind.signature, head, re.DOTALL) and (not kind.trial_codec or _unpacks(file, kind.trial_codec)):
                return kind
    return None


def _unpacks(file: BinaryIO, codec: str) -> bool:
    file.seek(0)
    size = 0
    try:
        for piece in checked(codecs.get(codec).read(file)):
            if (size := size + len(piece)) >= PIECE_BYTES:
                break
    except Error:  # the data is not of this codec, or the codec's library is not installed
        return False
    return True
