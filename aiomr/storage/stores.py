"""Talk to one fsspec file system: connect, try again after a passing fault, and word its errors without secrets.

Every call blocks, and the first imports fsspec, so the host makes them in a thread.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar

from aiomr.errors import InputError, OutputError, UsageError
from aiomr.storage.urls import Secrets, scheme_of

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0)  # the seconds between tries
REQUESTS = 16  # how many one task makes at once
UPLOAD_PART_BYTES = 8 << 20

_KEPT_CONNECTIONS = 8
_FEW = 4  # objects, which are quicker to ask about one by one
_ENVIRONMENT = ("AWS_", "FSSPEC_", "GOOGLE_", "GCSFS_", "AZURE_", "BOTO_")
# The names under which file systems give something that changes with a file, the most telling first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "sha", "mtime", "Last-Modified")
_TIME_FIELDS = ("LastModified", "last_modified", "modificationTime", "updated", "modify")
# These are known by name, so that none of their libraries has to be imported.
_PASSING_TYPES = {
    *("ConnectionError", "TimeoutError", "EOFError", "gaierror", "IncompleteRead", "IncompleteReadError"),
    *("HTTPClientError", "ResponseParserError", "FlexibleChecksumError", "ClientConnectionError", "ClientPayloadError"),
}
_LASTING_TYPES = {"SSLError", "ClientSSLError", "NoCredentialsError"}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "InternalError", "XAmzContentSHA256Mismatch", "BadDigest"}
_DENIED_TYPES = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}
_SIGNING_LOGGERS = ("botocore.auth", "botocore.endpoint", "aiobotocore.endpoint", "s3fs")
_CREDENTIALS = re.compile(r"Credential=|security-token|customer-?key", re.IGNORECASE)

_connections: dict[tuple[object, ...], Any] = {}
_connecting = threading.Lock()
_jitter = random.SystemRandom()  # the shared generator is the user's, who may have seeded it


class StoreError(InputError, OutputError):
    """A store refuses a request. It is no OSError, so that no format takes it for damage to a file."""


class StoreUnavailable(StoreError):
    """A store has kept failing in a way that usually passes, so the task is worth another attempt."""


class Entry(NamedTuple):
    """What a store says of a file or a folder."""

    size: int
    version: int  # changes whenever the file is written, or is 0 if the store cannot tell
    is_folder: bool = False
    has_ranges: bool = True  # a part of it can be read without all that comes before


FOLDER = Entry(0, 0, is_folder=True)


def version_from(*facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8]) >> 1


def entry_from(info: Mapping[str, Any]) -> Entry:
    """Convert fsspec's description of a file."""
    if info.get("type") == "directory":
        return FOLDER
    mark = next(filter(None, map(info.get, (*_VERSION_FIELDS, *_TIME_FIELDS))), "")
    return Entry(int(info["size"]), version_from(str(mark).strip('"')) if mark else 0)


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call a function that waits on a store for each item, several at a time. The earliest item's error wins."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(REQUESTS, "aiomr-store") as threads:
        return list(threads.map(function, items))


class Store:
    """One file system, as a format's options reach it. Methods take URLs as they are shown.

    A missing file raises FileNotFoundError. Any other failure is a StoreError, which has no cause, since a library's
    exceptions hold whole URLs and headers.
    """

    has_folders = True
    has_prefixes = False  # it can list just the names that start in a certain way
    has_latency = True  # it is worth asking for several things at once

    def __init__(self, url: str, options: Mapping[str, Any], secrets: Secrets) -> None:
        self._url, self._options, self._secrets = url, options, secrets
        self._fs: Any = None
        self._key: tuple[object, ...] = ()

    # Connecting

    @property
    def fs(self) -> Any:
        """The fsspec file system. It keeps no listings. Use it through `call`."""
        if self._fs is None:
            self._fs = self._connected()
        return self._fs

    def _connected(self) -> Any:
        kind = file_system_class(self._url)
        for name in _SIGNING_LOGGERS:
            logging.getLogger(name).addFilter(_has_no_credentials)
        options = {**kind._get_kwargs_from_urls(self._secrets.reveal(self._url)), **self._options}
        # fsspec's own cache would give a warm worker the credentials from an earlier job's environment.
        environment = sorted(item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT))
        self._key = (os.getpid(), kind, repr(options), repr(environment))
        with _connecting:
            fs = _connections.get(self._key)
        if fs is None:
            fs = self.call(self._url, self._connect, kind, options | {"skip_instance_cache": True})
            with _connecting:
                fs = _connections.setdefault(self._key, fs)
                if len(_connections) > _KEPT_CONNECTIONS:
                    del _connections[next(iter(_connections))]
        return fs

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        return kind(**options | {"use_listings_cache": False})

    def path(self, url: str) -> str:
        """The file system's own name for a URL. It may hold secrets."""
        return str(self.fs._strip_protocol(self._secrets.reveal(url)))

    def call(self, url: str, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs) -> T:
        """Call a function that uses the store, again if need be, so it must be safe to repeat. Errors name `url`."""
        pauses = iter(PAUSES)
        while True:
            try:
                return function(*args, **keywords)
            except (StoreError, UsageError, MemoryError):
                raise
            except Exception as error:
                is_passing = _is_passing(error)
                pause = next(pauses, None) if is_passing else None
                failure = self._worded(url, error, is_passing=is_passing)
            if pause is None:
                raise failure
            time.sleep(pause * _jitter.uniform(0.75, 1.25))

    def ask(self, method: str, url: str, *args: Any, **options: Any) -> Any:
        """`call` a method of the file system whose first argument is a path."""
        return self.call(url, lambda: getattr(self.fs, method)(self.path(url), *args, **options))

    def _worded(self, url: str, error: Exception, *, is_passing: bool) -> Exception:
        *_, root = causes = list(_causes(error))
        statuses, codes = zip(*map(_answer_in, causes))
        said = self._secrets.scrub(f"{type(root).__name__}: {root}", self._options)
        if is_passing:
            return StoreUnavailable(
                f"the store of {url} failed {len(PAUSES) + 1} times in a row ({said}). "
                "Check that it is running, and its address in storage_options= or the environment"
            )
        if "NoSuchBucket" in codes:
            return StoreError(f"the bucket of {url} does not exist. Check its name and the endpoint, or create it")
        if {401, 403} & set(statuses) or _DENIED_TYPES & _type_names(causes):
            with _connecting:  # the user may mend a file of credentials, which only a new connection would read
                _connections.pop(self._key, None)
            return StoreError(
                f"access to {url} is denied ({said}). Check the credentials in storage_options= or the environment"
            )
        if isinstance(error, FileNotFoundError) and set(statuses) <= {None, 404, 410}:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        if isinstance(error, NotADirectoryError):
            return NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(url))
        if isinstance(error, FileExistsError):
            return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(url))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE):
            return OSError(error.errno, os.strerror(error.errno))
        return StoreError(f"{url} cannot be used ({said}). Check the URL and storage_options=")

    # Files

    def entry(self, url: str) -> Entry | None:
        """Ask about a file or a folder. Returns None if there is none."""
        try:
            return self.call(url, lambda: entry_from(self.fs.info(self.path(url))))
        except FileNotFoundError:
            return None

    def listing(self, folder: str, prefix: str = "", *, is_deep: bool = False) -> Iterator[tuple[str, Entry]]:
        """Yield what is in a folder, or all below it, by its path from there. A missing folder is empty."""
        path = self.path(folder).rstrip("/")

        def infos() -> Any:
            return self.fs.find(path, detail=True).values() if is_deep else self.fs.ls(path or "/", detail=True)

        with suppress(FileNotFoundError, NotADirectoryError):
            for info in self.call(folder, infos):
                if (name := f"/{info['name'].lstrip('/')}").startswith(start := f"/{path}/".replace("//", "/")):
                    yield name.removeprefix(start), entry_from(info)

    def changed_among(self, files: Sequence[tuple[str, Entry]]) -> tuple[str, bool] | None:
        """Return the first of these files that is no longer as it was, and whether it is gone."""
        for (url, was), now in zip(files, self._entries([url for url, _ in files])):
            if now is None or (now.size, now.version) != (was.size, was.version):
                return url, now is None
        return None

    def _entries(self, urls: list[str]) -> list[Entry | None]:
        return in_parallel(self.entry, urls)

    def change_mark(self, entry: Entry) -> int:
        """Return a number that is the same in a later job only if the file is."""
        return entry.version or _jitter.getrandbits(63)

    def read(self, url: str, start: int, end: int) -> bytes:
        """Return exactly these bytes of a file."""

        def exactly() -> bytes:
            if len(data := self._read(url, start, end)) != end - start:
                if (entry := self.entry(url)) is None or entry.size < end:
                    raise StoreError(f"{url} became shorter while it was read. Run the job again")
                raise EOFError(f"{len(data)} bytes came in place of {end - start}")
            return data

        return self.call(url, exactly) if start < end else b""

    def _read(self, url: str, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(self.path(url), start=start, end=end))

    def make_parent(self, url: str) -> None:
        """Make the folders that a new file needs."""
        self.call(url, lambda: self.fs.makedirs(self.fs._parent(self.path(url)), exist_ok=True))

    def upload(self, local: str, url: str) -> None:
        """Copy a local file to the store. If that fails, no part of it is left there."""
        try:
            self.make_parent(url)
            self.call(url, lambda: self.fs.put_file(local, self.path(url)))
        except BaseException:
            with suppress(Exception):
                self.fs.rm_file(self.path(url))
            raise

    def copy(self, url: str, new: str) -> None:
        """Have the store copy a file. In S3 it may have 5 GB at most."""
        self.make_parent(new)
        self.ask("cp_file", url, self.path(new))

    def remove(self, url: str) -> None:
        self.ask("rm_file", url)


class ReadOnlyStore(Store):
    def upload(self, local: str, url: str) -> None:
        raise UsageError(f"{url} can only be read. Write to a folder, or to an object store")

    def remove(self, url: str) -> None:
        self.upload(url, url)


class S3Store(Store):
    """S3, or a store that speaks its protocol."""

    has_prefixes = True

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        from fsspec.config import apply_config

        options = apply_config(kind, options)
        # botocore and s3fs each try five times. On top of `call`, a wrong address would take many minutes to fail.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 2 * REQUESTS}
        fs = super()._connect(kind, options | {"config_kwargs": config | (options.get("config_kwargs") or {})})
        fs.retries = 1
        if "session" not in options:
            fs.connect()
            fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        return fs

    def path(self, url: str) -> str:
        if "?versionId=" in url:  # s3fs would cut the key there, and so reach another object
            raise StoreError(f"{url} cannot be used, since s3fs takes no key that holds '?versionId='. Rename it")
        return super().path(url)

    def address(self, url: str) -> dict[str, str]:
        """Return a URL's bucket and key, as S3's requests take them."""
        bucket, _, key = self.path(url).partition("/")
        return {"Bucket": bucket, "Key": key}

    def request(self, operation: str, url: str, **fields: Any) -> Any:
        """`call` an operation of S3's own on an object."""
        return self.call(url, lambda: self.fs.call_s3(operation, **self.address(url), **fields))

    def listing(self, folder: str, prefix: str = "", *, is_deep: bool = False) -> Iterator[tuple[str, Entry]]:
        start = os.path.join(self.address(folder)["Key"], "")
        for page in self._pages(folder, Prefix=start + prefix, **{} if is_deep else {"Delimiter": "/"}):
            yield from ((each["Prefix"].removeprefix(start), FOLDER) for each in page.get("CommonPrefixes", ()))
            for key, entry in _objects_in(page):
                if not key.endswith("_$folder$"):  # how Amazon's Hadoop marks a folder
                    yield key.removeprefix(start), entry

    def _pages(self, url: str, **asked: Any) -> Iterator[dict[str, Any]]:
        """List objects a page at a time, so that a fault costs only that page."""
        asked |= {"Bucket": self.address(url)["Bucket"], **self.fs.req_kw}
        while True:
            yield (page := self.call(url, self.fs.call_s3, "list_objects_v2", **asked))
            if not page.get("IsTruncated"):
                return
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def _entries(self, urls: list[str]) -> list[Entry | None]:
        # A task's objects are mostly neighbours, so one page of a listing does the work of up to a thousand requests.
        keys = {self.address(url)["Key"]: url for url in urls}
        found: dict[str, Entry | None] = {}
        if len(keys) > _FEW:
            first, prefix = min(keys), os.path.commonprefix(list(keys))
            with suppress(StoreError):  # the user may have no right to list
                for page in self._pages(urls[0], Prefix=prefix, StartAfter=first, MaxKeys=min(len(keys), 1000)):
                    wanted = {keys[key]: entry for key, entry in _objects_in(page) if key in keys}
                    found |= wanted
                    if len(wanted) <= _FEW or len(keys) - len(found) <= _FEW:
                        break
        rest = [url for url in urls if url not in found]
        found |= zip(rest, super()._entries(rest))
        return [found[url] for url in urls]

    def make_parent(self, url: str) -> None:
        """S3 has no real folders."""

    def upload(self, local: str, url: str) -> None:
        # An object appears whole or not at all. S3 takes 10,000 parts at most, and s3fs would hold ten of 50 MiB.
        part = max(UPLOAD_PART_BYTES, os.path.getsize(local) // 9000)
        self.call(url, lambda: self.fs.put_file(local, self.path(url), chunksize=part, max_concurrency=2))

    def copy(self, url: str, new: str) -> None:
        self.request("copy_object", new, CopySource=self.address(url))  # s3fs would first ask for the size


def _parse_time(stated: Any) -> Any:
    """Parse the usual form quickly. botocore's parser, which takes any form, is most of the cost of a listing."""
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(stated)
    return import_module("botocore.utils").parse_timestamp(stated)


def _objects_in(page: Mapping[str, Any]) -> Iterator[tuple[str, Entry]]:
    return ((each["Key"], entry_from(each | {"size": each["Size"]})) for each in page.get("Contents", ()))


def file_system_class(url: str) -> Any:
    """Import the fsspec class for a URL's scheme, or say which package is missing."""
    scheme = scheme_of(url)
    advice = {"s3": "aiomr[s3]", "s3a": "aiomr[s3]", "http": "fsspec[http]", "https": "fsspec[http]"}.get(scheme)
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        missing = getattr(error.__cause__ or error, "name", None) or "that fsspec uses for it"
        remedy = f"Run: pip install '{advice or missing}'" if advice or missing == "fsspec" else str(error)
        raise UsageError(f"the URL {url} needs the package {missing}, which is not installed. {remedy}") from None
    except ValueError:
        raise UsageError(f"the URL {url} has a scheme that fsspec does not know. Install its package") from None


def _has_no_credentials(record: logging.LogRecord) -> bool:
    """At the level DEBUG, botocore logs the headers of each request that fsspec's thread makes."""
    return record.threadName != "fsspecIO" or not _CREDENTIALS.search(record.getMessage())


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__


def _type_names(errors: list[BaseException]) -> set[str]:
    return {kind.__name__ for error in errors for kind in type(error).__mro__}


def _answer_in(error: BaseException) -> tuple[int | None, str | None]:
    """Return the HTTP status and the store's own code, where an exception has them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
    found = (getattr(each, name, None) for each in (error, response) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None), None


def _is_passing(error: BaseException) -> bool:
    causes = list(_causes(error))
    for status, code in map(_answer_in, causes):
        if code in _PASSING_CODES or status in (408, 429, 500, 502, 503, 504):
            return True
    names = _type_names(causes)
    return bool(names & _PASSING_TYPES) and not names & _LASTING_TYPES
