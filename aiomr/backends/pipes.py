"""Two pipes to a child, served by the event loop.

Not asyncio's pipe transports: uvloop's close their descriptor twice, and by the second time its number can belong to
a file that another thread has just opened.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from typing import Self


class Pipes:
    """The caller owns the descriptors. A pipe that breaks is ignored, since the child's exit is reported anyway."""

    def __init__(self, incoming: int, outgoing: int, on_data: Callable[[bytes], None]) -> None:
        self._incoming, self._outgoing, self._on_data = incoming, outgoing, on_data
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()

    def __enter__(self) -> Self:
        os.set_blocking(self._incoming, False)
        os.set_blocking(self._outgoing, False)
        self._loop.add_reader(self._incoming, self._read)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._incoming)
        self._loop.remove_writer(self._outgoing)

    def write(self, data: bytes) -> None:
        is_waiting = bool(self._unsent)
        self._unsent += data
        if not is_waiting:
            self._send()
            if self._unsent:
                self._loop.add_writer(self._outgoing, self._send_more)

    def _send_more(self) -> None:
        self._send()
        if not self._unsent:
            self._loop.remove_writer(self._outgoing)

    def _send(self) -> None:
        try:
            del self._unsent[: os.write(self._outgoing, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()

    def _read(self) -> None:
        try:
            data = os.read(self._incoming, 1 << 16)
        except BlockingIOError:
            return
        if data:
            self._on_data(data)
        else:
            self._loop.remove_reader(self._incoming)
