"""The requests that publishing makes of a store, beyond those that a `File` needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar

from aiomr.storage.stores import REQUESTS, S3Store, Store, StoreError, StoreUnavailable

T = TypeVar("T")
R = TypeVar("R")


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
    try:
        return bytes(store.call(url, lambda: store.fs.cat_file(store.path(url)))).decode(errors="replace")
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
