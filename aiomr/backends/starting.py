"""The two ways to start a worker: fork it from a template process, or spawn a fresh interpreter."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from aiomr import system
from aiomr.backends.template import Template
from aiomr.worker.launch import launch

_OUTPUT = 2  # workers print to standard error, because the host's standard output may be carrying results
_POLL_SECONDS = 0.02
_IMPORT_SECONDS = 60  # for a template's first answer
_ANSWER_SECONDS = 5  # for any later one


@dataclass
class Started:
    """A worker that has not been reaped. It leads a process group of its own."""

    pid: int
    parent: Template | subprocess.Popen[bytes]  # which of them can tell its exit status


class Starter:
    """Starts and reaps the workers of one back end. Whenever the template fails, it spawns a worker instead."""

    def __init__(self, hash_seed: str, *, forks: bool) -> None:
        self._hash_seed, self._forks = hash_seed, forks
        self._template: Template | None = None
        self._has_answered = False
        self._is_closing = False
        self._turn = asyncio.Lock()

    async def start(self, worker: int, pipes: Sequence[int]) -> Started:
        if self._forks:
            async with self._turn:
                if not self._template and not self._is_closing:
                    self._template, self._has_answered = Template.obtain(self._hash_seed), False
                if (template := self._template) and (pid := await self._ask(b"fork %d" % worker, *pipes, _OUTPUT)):
                    return Started(pid, template)
        if self._is_closing:
            raise OSError("the pool is closing")
        process = launch("aiomr.worker.main", [worker], pipes, self._hash_seed, _OUTPUT)
        return Started(process.pid, process)

    async def reap(self, started: Started) -> int | None:
        """Return the exit status of a worker that has ended, or None if it was lost with its template."""
        if isinstance(started.parent, subprocess.Popen):
            return started.parent.wait()
        async with self._turn:
            return await self._ask(b"reap %d" % started.pid) if started.parent is self._template else None

    def stop_starting(self) -> None:
        """Make any `start` that is waiting for the template's imports fail at once."""
        self._is_closing = True
        if self._template and not self._has_answered:
            self._template.process.kill()

    async def close(self) -> None:
        if template := self._template:
            try:
                template.process.kill()
                if template.process.returncode is None:
                    await until_exit(template.process.pid)
            finally:
                self._drop_template()

    async def _ask(self, request: bytes, *descriptors: int) -> int | None:
        """Return the template's answer. If it gives none, it is ended, and the next worker gets a new one."""
        assert self._template
        answer, connection = b"", self._template.socket
        try:
            with suppress(OSError):
                socket.send_fds(connection, [request], descriptors)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ANSWER_SECONDS if self._has_answered else _IMPORT_SECONDS):
                        await _until_readable(connection.fileno())
                answer = connection.recv(64)  # even after a timeout, since the loop itself may have been held up
        finally:
            if not answer:
                self._drop_template()
        self._has_answered = True
        return int(answer) if answer else None

    def _drop_template(self) -> None:
        if self._template:
            self._template.close()
            self._template = None


async def until_exit(pid: int) -> None:
    """Wait for a process to end, without reaping it, and with no signal handler, child watcher or thread."""
    try:
        handle = os.pidfd_open(pid)
    except (AttributeError, OSError):
        import psutil

        with suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(_POLL_SECONDS)
        return
    try:
        with system.kept_from_forks(handle):
            await _until_readable(handle)
    finally:
        os.close(handle)


async def _until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
