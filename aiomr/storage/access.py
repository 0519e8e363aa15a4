"""Turn a path or a URL into a `File`, by way of a format's storage options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from aiomr.errors import UsageError
from aiomr.storage.archives import Archive
from aiomr.storage.files import File
from aiomr.storage.remote import RemoteFile
from aiomr.storage.stores import Entry, S3Store, Store
from aiomr.storage.urls import (
    ARCHIVES,
    WEB,
    Secrets,
    from_file_url,
    is_remote,
    scheme_of,
    split_member,
    without_secrets,
)
from aiomr.storage.web import WebStore

StorageOptions = Mapping[str, Any]

_ORIGIN = re.compile(r"[\w+.-]+://[^/]*")


class Storage:
    """A format's way to its files. It holds the storage options and the secrets of the URLs, and never shows them.

    It travels to workers with its format. Making one, or a `File` from one, contacts no store and imports nothing.
    """

    def __init__(self, options: StorageOptions | None = None) -> None:
        if options is not None and not (isinstance(options, Mapping) and all(type(name) is str for name in options)):
            raise UsageError(
                "storage_options= is a dict of options for fsspec, such as {'anon': True}, "
                f"not this {type(options).__name__}"
            )
        self._options, self._secrets = _copied(options or {}), Secrets()
        self._stores: dict[str, Store] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def admit(self, path: str) -> str:
        """Keep a URL's secrets, and return it as it is shown. The other methods take it in that form."""
        return self._secrets.hide(path)

    def file(self, path: str, known: Entry | None = None) -> File:
        return RemoteFile(path, self.store(path), known) if is_remote(path) else File(from_file_url(path))

    def store(self, url: str) -> Store:
        """Return the store that holds a URL."""
        if not (origin := _ORIGIN.match(url)):
            if "::" in url.partition("/")[0]:
                raise UsageError(f"the URL {url} is a chain. Only zip:// and tar:// can stand before another URL")
            raise UsageError(f"the URL {url} has lost a slash, as it does in a pathlib.Path. Give it as a str")
        archive = split_member(url)[1]
        if (key := scheme_of(url) + archive if archive else origin[0]) not in self._stores:
            self._stores.setdefault(key, Archive(url, self.file(archive[2:])) if archive else self._new_store(url))
        return self._stores[key]

    def _new_store(self, url: str) -> Store:
        scheme = scheme_of(url)
        if scheme == "memory":
            raise UsageError(
                f"{url} is in one process's memory, which workers cannot see. "
                "Pass aiomr.items(data) as a source, or leave out output= to get the result in memory"
            )
        if scheme == "file":
            raise UsageError(f"{url} is a URL of another machine's file. For one on this machine, write file:///path")
        if scheme in ARCHIVES:
            raise UsageError(f"the URL {url} names no archive. Put that after it, as in '{scheme}://*.csv::a.{scheme}'")
        is_s3 = scheme in ("s3", "s3a")
        # As in fsspec's chained URLs, the options may be given under the name of their scheme.
        named = (self._options.get(name) for name in (scheme, "s3" if is_s3 else scheme))
        common = {name: value for name, value in self._options.items() if name != "s3"}
        options = next((each for each in named if isinstance(each, dict)), common)
        return (S3Store if is_s3 else WebStore if scheme in WEB else Store)(url, options, self._secrets)

    def __fingerprint__(self) -> object:
        """Return what decides which files the URLs name. Credentials do not, but a query may."""
        return without_secrets(self._options), [query for _, query in self._secrets.taken.values()]


def _copied(options: StorageOptions) -> dict[str, Any]:
    return {name: _copied(value) if isinstance(value, Mapping) else value for name, value in options.items()}
