"""The requests that publishing makes of a store, beyond those that a `File` needs."""

from __future__ import annotations

import io
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from typing import Any, BinaryIO, TypeVar

from aiomr.storage.stores import REQUESTS, S3Store, Store, StoreError, StoreUnavailable

T = TypeVar("T")
R = TypeVar("R")

# A file that would fill two parts is written in parts.
UPLOAD_PART_BYTES = 8 << 20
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
    try:
        paths = store.call(folder, lambda: store.fs.ls(store.path(folder), detail=False))
    except FileNotFoundError:
        return []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def files_below(store: Store, folder: str) -> dict[str, Mapping[str, Any]]:
    """Describe the files at any depth in a folder, by their paths from it. Objects that mark folders are left out."""
    start = f"{store.path(folder).rstrip('/')}/"
    try:
        found = store.call(folder, lambda: store.fs.find(store.path(folder), detail=True))
    except FileNotFoundError:
        return {}
    return {
        path.removeprefix(start): info
        for path, info in found.items()
        if path.startswith(start) and not path.endswith("/") and info.get("type") != "directory"
    }


def read_text(store: Store, url: str) -> str | None:
    options = {"max_concurrency": 1} if isinstance(store, S3Store) else {}  # or s3fs would first ask for the size
    try:
        return bytes(store.call(url, lambda: store.fs.cat_file(store.path(url), **options))).decode(errors="replace")
    except FileNotFoundError:
        return None


def write_text(store: Store, url: str, text: str, **options: Any) -> None:
    if not isinstance(store, S3Store):
        store.call(url, lambda: store.fs.makedirs(store.fs._parent(store.path(url)), exist_ok=True))
    store.call(url, lambda: store.fs.pipe_file(store.path(url), text.encode(), **options))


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
            if not store.call(folder, lambda: store.fs.ls(store.path(folder))):
                store.call(folder, lambda: store.fs.rmdir(store.path(folder)))


def upload_in_parts(store: Store, local: str, url: str) -> None:
    """Upload a large file to S3. s3fs would start all over again if one part failed, and so might never finish."""

    def send(start: int, end: int, part: dict[str, Any]) -> Any:
        with open(local, "rb") as file:
            return store.call(url, lambda: store.fs.call_s3("upload_part", Body=_Slice(file, start, end), **part))

    _write_in_parts(store, url, os.path.getsize(local), UPLOAD_PART_BYTES, send, at_once=4)


def copy_whole(store: Store, url: str, new: str) -> None:
    if isinstance(store, S3Store):  # s3fs would first ask for the size
        store.call(new, store.fs.call_s3, "copy_object", CopySource=_address(store, url), **_address(store, new))
    else:
        store.copy(url, new)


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


def copy_in_parts(store: Store, url: str, new: str, size: int, meanwhile: Callable[[], object]) -> None:
    """Copy a large object within S3. s3fs would copy one part after another."""
    source = _address(store, url)

    def send(start: int, end: int, part: dict[str, Any]) -> Any:
        meanwhile()
        part |= {"CopySource": source, "CopySourceRange": f"bytes={start}-{end - 1}"}
        return store.call(new, store.fs.call_s3, "upload_part_copy", **part)["CopyPartResult"]

    _write_in_parts(store, new, size, COPY_PART_BYTES, send, at_once=8)


def _write_in_parts(
    store: Store, url: str, size: int, step: int, send: Callable[[int, int, dict[str, Any]], Any], at_once: int
) -> None:
    """Make one multipart upload. If it fails, it is left for `abort_uploads`."""
    step, token = max(step, size // _MOST_PARTS + 1), uuid.uuid4().hex
    upload = _address(store, url)
    begun = store.call(url, store.fs.call_s3, "create_multipart_upload", Metadata={_TOKEN: token}, **upload)
    upload["UploadId"] = begun["UploadId"]

    def send_part(start: int) -> dict[str, Any]:
        numbered = {"PartNumber": start // step + 1}
        return numbered | {"ETag": send(start, min(start + step, size), upload | numbered)["ETag"]}

    parts = concurrently(send_part, range(0, size, step), most=at_once)
    try:
        store.call(url, store.fs.call_s3, "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
    except (FileNotFoundError, StoreError):
        # If an answer was lost, the request was made again, and then found no such upload.
        if store.entry(url) is None or store.call(url, store.fs.metadata, store.path(url)).get(_TOKEN) != token:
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


def _address(store: Store, url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), store.path(url).split("/", 1)))
