"""The requests that publishing makes of a store, beyond those that a `File` needs."""

from __future__ import annotations

import io
import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from typing import Any, BinaryIO, TypeVar

from aiomr.storage.stores import REQUESTS, UPLOAD_PART_BYTES, Entry, S3Store, Store, StoreError, StoreUnavailable

T = TypeVar("T")
R = TypeVar("R")

COPY_PART_BYTES = 32 << 20

_MOST_PARTS = 10_000
_TOKEN = "aiomr-upload"


def concurrently(
    function: Callable[[T], R], items: Iterable[T], meanwhile: Callable[[], object] = lambda: None, most: int = REQUESTS
) -> list[R]:
    """Call a function for each item, in threads, and call `meanwhile` now and then in this one.

    If either raises, no more calls are begun. Those in progress end first, so none can write behind a clean-up.
    """
    threads = ThreadPoolExecutor(most, "aiomr-store")
    try:
        futures = [threads.submit(function, item) for item in items]
        pending = set(futures)
        while pending:
            meanwhile()
            done, pending = wait(pending, 0.25, FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in futures]
    finally:
        threads.shutdown(cancel_futures=True)


def names_in(store: Store, folder: str) -> list[str]:
    """List a folder, but not its subfolders."""
    return [name.rstrip("/") for name, _ in store.listing(folder) if name]


def files_below(store: Store, folder: str) -> dict[str, Entry]:
    """Describe the files at any depth in a folder, by their paths from it. Objects that mark folders are left out."""
    found = store.listing(folder, is_deep=True)
    return {path: entry for path, entry in found if path.rpartition("/")[2] and not entry.is_folder}


def read_text(store: Store, url: str) -> str | None:
    options = {"max_concurrency": 1} if isinstance(store, S3Store) else {}  # or s3fs would first ask for the size
    try:
        return bytes(store.ask("cat_file", url, **options)).decode(errors="replace")
    except FileNotFoundError:
        return None


def write_text(store: Store, url: str, text: str, **options: Any) -> None:
    store.make_parent(url)
    store.ask("pipe_file", url, text.encode(), **options)


def claim(store: Store, url: str, name: str) -> str:
    """Write a name to a file unless it has one already, and return the name that it has then."""
    # Only reading it can tell who won: a write whose answer was lost is made again, and is then refused.
    while (holder := read_text(store, url)) is None:
        try:
            write_text(store, url, name, mode="create")
        except FileExistsError:
            pass
        except StoreUnavailable:
            raise
        except StoreError as error:
            if "NotImplemented" in str(error):  # this store has no conditional writes
                write_text(store, url, name)
            elif "ConditionalRequestConflict" not in str(error):  # which means that another is writing it now
                raise
    return holder


def remove(store: Store, folder: str, names: Iterable[str], meanwhile: Callable[[], object] = lambda: None) -> None:
    """Remove those of these files that exist and, if the store has real folders, any that this leaves empty."""

    def remove_one(name: str) -> None:
        with suppress(FileNotFoundError):
            store.remove(f"{folder}/{name}")

    concurrently(remove_one, names := list(names), meanwhile)
    subfolders = {each for name in names for each in accumulate(name.split("/")[:-1], "{}/{}".format)}
    for subfolder in sorted(subfolders, reverse=True):
        remove_if_empty(store, f"{folder}/{subfolder}")


def remove_if_empty(store: Store, folder: str) -> None:
    if not isinstance(store, S3Store):
        with suppress(OSError, StoreError):
            if not store.ask("ls", folder):
                store.ask("rmdir", folder)


def is_uploaded_in_parts(local: str) -> bool:
    return os.path.getsize(local) >= 2 * UPLOAD_PART_BYTES


def upload_in_parts(store: S3Store, local: str, url: str) -> None:
    """Upload a large file to S3. s3fs would start all over again if one part failed, and so might never finish."""

    def send(start: int, end: int, part: dict[str, Any]) -> Any:
        with open(local, "rb") as file:
            part |= store.address(url)
            # Each try needs a new slice, since the last one has been read.
            return store.call(url, lambda: store.fs.call_s3("upload_part", Body=_Slice(file, start, end), **part))

    _write_in_parts(store, url, os.path.getsize(local), UPLOAD_PART_BYTES, send, at_once=4)


class _Slice(io.RawIOBase):
    """A range of a file, as a stream of its own, so that a part need not be held in memory."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._start + self._position)
        self._position += len(data)
        return data


def copy_in_parts(store: S3Store, url: str, new: str, size: int, meanwhile: Callable[[], object]) -> None:
    """Copy a large object within S3. s3fs would copy one part after another."""

    def send(start: int, end: int, part: dict[str, Any]) -> Any:
        meanwhile()
        part |= {"CopySource": store.address(url), "CopySourceRange": f"bytes={start}-{end - 1}"}
        return store.request("upload_part_copy", new, **part)["CopyPartResult"]

    _write_in_parts(store, new, size, COPY_PART_BYTES, send, at_once=8)


def _write_in_parts(
    store: S3Store, url: str, size: int, step: int, send: Callable[[int, int, dict[str, Any]], Any], at_once: int
) -> None:
    """Make one multipart upload. If it fails, it is left for `abort_uploads`."""
    step, token = max(step, size // _MOST_PARTS + 1), uuid.uuid4().hex
    upload = {"UploadId": store.request("create_multipart_upload", url, Metadata={_TOKEN: token})["UploadId"]}

    def send_part(start: int) -> dict[str, Any]:
        numbered = {"PartNumber": start // step + 1}
        return numbered | {"ETag": send(start, min(start + step, size), upload | numbered)["ETag"]}

    parts = concurrently(send_part, range(0, size, step), most=at_once)
    try:
        store.request("complete_multipart_upload", url, MultipartUpload={"Parts": parts}, **upload)
    except (FileNotFoundError, StoreError):
        # If an answer was lost, the request was made again, and then found no such upload.
        if store.entry(url) is None or store.ask("metadata", url).get(_TOKEN) != token:
            raise


def abort_uploads(store: Store, url: str) -> None:
    """Abort the multipart uploads to a URL that were never finished. S3 would keep them, unlisted, and bill them."""
    if not isinstance(store, S3Store):
        return
    bucket, _, key = store.path(url).partition("/")
    found = store.call(url, store.fs.call_s3, "list_multipart_uploads", Bucket=bucket, Prefix=key)
    for upload in found.get("Uploads", ()):
        if upload["Key"] == key:
            with suppress(FileNotFoundError):
                store.call(url, store.fs.abort_mpu, bucket, key, upload["UploadId"])
