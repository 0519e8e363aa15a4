"""Files on web servers. Each URL names one file, which can only be read.

fsspec's own reads trust a server to honour `Range`, and many do not, so these requests are made through its session.
"""

from __future__ import annotations

import os
import re
import tempfile
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiomr.storage.stores import Entry, ReadOnlyStore, entry_from

T = TypeVar("T")

_PIECE_BYTES = 1 << 18
_SILENT_SECONDS = 60


class _Copy:
    """A whole file, in a nameless one on this machine."""

    def __init__(self, url: str) -> None:
        self.url, self.file = url, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class WebStore(ReadOnlyStore):
    has_folders = False
    _copy: _Copy | None = None  # of the last large file that the server would send only whole

    def entry(self, url: str) -> Entry | None:
        async def describe(answer: Any) -> Entry:
            total = re.search(r"/(\d+)$", answer.headers.get("Content-Range", ""))
            if answer.status == 416:  # it has no first byte
                size = 0
            elif answer.status == 206 and total:
                size = int(total[1])
            elif answer.status == 206:
                raise OSError("the server does not say how large the file is")
            elif (size := answer.content_length) is None or "Content-Encoding" in answer.headers:
                size = sum([len(piece) async for piece in answer.content.iter_chunked(_PIECE_BYTES)])
            marks = {name: answer.headers.get(name) for name in ("ETag", "Last-Modified")}
            return entry_from(marks | {"size": size})._replace(has_ranges=answer.status == 206)

        try:
            # A signed URL is good for one method only, so this is no HEAD.
            return self.call(url, self._get, url, 0, 1, describe)
        except FileNotFoundError:
            return None

    def _read(self, url: str, start: int, end: int) -> bytes:
        async def receive(answer: Any) -> bytes | _Copy:
            if answer.status == 416:
                return b""
            if answer.status == 206 or (start, end) == (0, answer.content_length):
                return bytes(await answer.read())
            copy = _Copy(url)
            async for piece in answer.content.iter_chunked(_PIECE_BYTES):
                copy.file.write(piece)
            copy.file.flush()
            return copy

        got = copy if (copy := self._copy) and copy.url == url else self._get(url, start, end, receive)
        if isinstance(got, bytes):
            return got
        data = os.pread(got.file.fileno(), end - start, start)
        self._copy = got if len(data) == end - start else None
        return data

    def _get(self, url: str, start: int, end: int, receive: Callable[[Any], Awaitable[T]]) -> T:
        fs, real = self.fs, self._secrets.reveal(url)
        from fsspec.asyn import sync

        async def get() -> T:
            options, session = dict(fs.kwargs), await fs.set_session()
            headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            if "timeout" not in fs.client_kwargs:  # the default would cut any download short after five minutes
                timeout = type(session.timeout)(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
                options.setdefault("timeout", timeout)
            # A URL that needs no escapes is sent as it is, because its signature may depend on every one that it has.
            target = type(fs.encode_url(real))(real, encoded=bool(re.fullmatch(r"[!$-~]+", real)))
            async with session.get(target, headers=headers, **options) as answer:
                if answer.status != 416:
                    fs._raise_not_found_for_status(answer, url)
                return await receive(answer)

        result: T = sync(fs.loop, get)
        return result
