"""Find out, before any work, whether another machine can reach a job's stores."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from aiomr.errors import Error
from aiomr.storage.access import Storage
from aiomr.storage.urls import WEB, is_remote, outermost, scheme_of


class Probe(str):
    """The URL of a file that exists. Unlike a `File`, it takes its storage options along when it is pickled."""

    storage: Storage

    def __new__(cls, url: str, storage: Storage) -> Self:
        probe = super().__new__(cls, url)
        probe.storage = storage
        return probe

    def __reduce__(self) -> tuple[Any, ...]:
        return Probe, (str(self), self.storage)

    def problem(self) -> str | None:
        """Say why this process cannot find the file, or return None if it can."""
        try:
            return None if self.storage.file(str(self)).exists() else f"it finds no {self}"
        except (Error, OSError) as error:
            return str(error)


def to_be_seen(paths: Iterable[str], storage: Storage) -> list[str]:
    """Return what a machine must see to use these files: each local one, and a Probe for each store."""
    local, in_stores = [], {}
    for path in map(outermost, paths):
        if not is_remote(path):
            local.append(path)
        elif scheme_of(path) not in WEB:  # where a server has no ranges, asking about a file fetches all of it
            in_stores[tuple(path.split("/")[:3])] = path
    return [*local, *(Probe(url, storage) for url in in_stores.values())]
