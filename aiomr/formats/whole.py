"""Files that are each one record: the `files` format, and the size limit that it shares with `text`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from aiomr.errors import InputError
from aiomr.formats.base import Chunk, Format, PathArgument, Span
from aiomr.sizes import format_size, parse_size
from aiomr.storage.access import StorageOptions

WHOLE_FILE = "the whole file"  # the place of such a record, in messages
_READ_BYTES = 1 << 20


class files(Format):
    """Files of any kind, as a source. Each file is one `bytes` record, and `aiomr.context().path` is its path.

    A batch mapper gets a binary array that holds one file.

    Args:
        *paths: The files, folders or globs to read.
        decompress: Whether to unpack a file that has a codec's extension, such as ".gz". By default, the record is
            exactly the bytes that are stored.
        max_record_size: The largest file that may be read, in bytes or as text. It applies to the unpacked size.
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        digests = aiomr.Job(lambda data: [(hashlib.sha256(data).hexdigest(), aiomr.context().path)])
        aiomr.run_sync(digests, aiomr.files("photos/**/*.jpg"))
    """

    def __init__(
        self,
        *paths: PathArgument,
        decompress: bool = False,
        max_record_size: int | str = "64MB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(*paths, storage_options=storage_options)
        self.decompress, self.max_record_size = decompress, parse_size(max_record_size)

    def read_records(self, file: BinaryIO) -> Iterator[bytes]:
        yield joined(iter(partial(file.read, _READ_BYTES), b""), self.max_record_size)

    def read(self, span: Span) -> Iterator[Chunk]:
        return (replace(chunk, place=lambda _: WHOLE_FILE) for chunk in super().read(span))


def joined(pieces: Iterable[bytes], limit: int) -> bytes:
    """Join the pieces of a file into one record. Raises as soon as they come to more than `limit` bytes."""
    held, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            raise InputError(
                f"the file is larger than {format_size(limit)}. "
                "To read it as one record all the same, raise max_record_size="
            )
        held.append(piece)
    return b"".join(held)
