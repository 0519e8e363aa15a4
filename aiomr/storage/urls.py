"""Recognise URLs, take them apart, and keep the secrets in them and in storage options out of sight.

A URL is *shown* with `***@` before its host, in place of any password and any query. A format keeps only shown URLs
among its paths, so nothing that names a file can give a secret away.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

ARCHIVES = ("zip", "tar")
WEB = ("http", "https")

_URL = re.compile(r"(?:[a-zA-Z][a-zA-Z0-9+.-]+::?)+/")  # with one slash too, since pathlib drops the second
_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))", re.IGNORECASE)
_MEMBER = re.compile(rf"((?:{'|'.join(ARCHIVES)})://.*?)(::.+)", re.DOTALL)
# A password may hold a slash, as the keys of AWS do. Digits alone after the colon are a port.
_PARTS = re.compile(r"((?:\w+::)*([\w+.-]+)://?)([^/?]*@|[^/:?\[]+:(?!\d*(?:[/?]|$))[^@]*@)?(.*)", re.DOTALL)
_SIGNED = re.compile(r"\?(?:[^/]*&)?[\w-]*(?:sig|signature|token|credential|key)=", re.IGNORECASE)
_STAND_IN = re.compile(r"(?<=/)\*\*\*\d*@")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|sig|connection_string|header|cookie|param", re.I)


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def from_file_url(given: str) -> str:
    """The path that a `file:` URL of this machine stands for. Anything else is returned as it is."""
    scheme = _FILE_URL.match(given)
    return unquote(given[scheme.end() :], errors="surrogateescape") if scheme else given


def is_remote(path: str) -> bool:
    """Whether a path is read or written through fsspec."""
    return is_url(from_file_url(path))


def scheme_of(url: str) -> str:
    return url.partition(":")[0].lower()


def split_member(path: str) -> tuple[str, str]:
    """Split "zip://a.csv::b.zip" into "zip://a.csv", which ends in the file's own name, and "::b.zip" or else ""."""
    match = _MEMBER.fullmatch(path)
    return (match[1], match[2]) if match else (path, "")


def outermost(path: str) -> str:
    """Return the file that holds a path's bytes: the outermost archive around it, or else the path itself."""
    archive = split_member(path)[1]
    return outermost(archive.removeprefix("::")) if archive else path


def absolute(path: str, folder: str | None) -> str:
    """Give a local archive in a URL its whole path. Other paths are returned as they are."""
    member, archive = split_member(path)
    if not archive:
        return path
    if is_url(archive := from_file_url(archive[2:])):
        return f"{member}::{absolute(archive, folder)}"
    return f"{member}::{os.path.join(folder or os.getcwd(), os.path.expanduser(archive))}"


class Secrets:
    """What has been taken out of some URLs: for each stand-in, a user with a password, and a query."""

    def __init__(self) -> None:
        self.taken: dict[str, tuple[str, str]] = {}
        self._stand_ins: dict[tuple[str, str], str] = {}

    def hide(self, url: str) -> str:
        """Return the URL as it is shown."""
        member, archive = split_member(url)
        if archive:
            return f"{member}::{self.hide(archive[2:])}"
        if is_remote(url):  # a scheme may be in capitals, but fsspec knows only the lower case
            url = scheme_of(url) + url[url.index(":") :]
        if not is_remote(url) or _STAND_IN.search(url) or not (parts := _PARTS.fullmatch(url)):
            return url
        start, scheme, user, rest = parts.groups("")
        is_web = scheme.lower() in WEB
        at = rest.find("?") if is_web else signed.start() if (signed := _SIGNED.search(rest)) else -1
        rest, query = (rest, "") if at < 0 else (rest[:at], rest[at:])
        # Elsewhere than on the web, a name alone is no secret. For Azure it is the container.
        if not query and not (user and (is_web or ":" in user)):
            return url
        stand_in = self._stand_ins.setdefault((user, query), f"***{len(self.taken) + 1 if self.taken else ''}@")
        self.taken[stand_in] = user, query
        return start + stand_in + rest

    def reveal(self, shown: str) -> str:
        """Return the real URL of a shown one, or of a file below it."""
        if not (found := _STAND_IN.search(shown)) or found[0] not in self.taken:
            return shown
        user, query = self.taken[found[0]]
        return shown[: found.start()] + user + shown[found.end() :] + query

    def scrub(self, text: str, options: Mapping[str, Any]) -> str:
        """Blot out, in a library's message, these secrets and those among the options."""
        secrets = set(_secrets_in(options))
        for user, query in self.taken.values():
            secrets |= {user[:-1], user[:-1].partition(":")[2], query[1:]}
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        # A library may have encoded a URL in its own way.
        return re.sub(r"(?<=://)[^/\s]*@", "***@", re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", text))


def shown(url: str) -> str:
    """Return a path or a URL in a form that is safe to print."""
    return Secrets().hide(url)


def is_secret_option(name: str) -> bool:
    return bool(_SECRET_OPTION.search(name))


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the storage options that say where a store is, and none of those that let one in."""
    return {
        name: without_secrets(value) if isinstance(value, Mapping) else shown(value) if type(value) is str else value
        for name, value in sorted(options.items())
        if not is_secret_option(name)
    }


def _secrets_in(value: object, *, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets_in(each, is_secret=is_secret or is_secret_option(str(name)))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _secrets_in(each, is_secret=is_secret)
    elif is_secret and isinstance(value, str):
        yield value
