"""Run a program as a filter. One loop serves its three pipes, so none of them can block the others."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Self

from aiomr import system
from aiomr.task_context import context

_PIPE_BYTES = 1 << 20
_READ_BYTES = 1 << 18
_POLL_SECONDS = 0.05
# Most programs read and write 4 kB at a time. Sleeping after a small transfer lets the next one be larger.
_SMALL_STEP = 1 << 14
_SLEEP_SECONDS = 0.001
# How long a program's own children may go on printing after it exits, as `sort` does in `cmd > >(sort)`.
_GRACE_SECONDS = 1.0
# Hadoop buffers this much, so a program that ignores a shorter input never breaks its pipe.
_MAY_GO_UNREAD = 1 << 17


@contextmanager
def _process_group() -> Iterator[int]:
    """Make a process group that is killed when the `with` block ends, or when this process dies.

    Its leader is a shell that waits for a pipe from this process to close, and then kills the group.
    """
    watch = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -9 0"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            _kill(leader.pid)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # all of its processes have exited already
        os.killpg(group, signal.SIGKILL)


class Child:
    """A running program. Leaving the `with` block kills it, and whatever it started."""

    def __init__(self, words: Sequence[str], folder: str | None, environment: Mapping[str, str]) -> None:
        self.left_input_unread = False
        self._unsent = memoryview(b"")
        self._offered = 0
        with ExitStack() as stack:
            self._group = stack.enter_context(_process_group())
            pipe = subprocess.PIPE
            self._process = process = subprocess.Popen(
                words,
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=folder,
                env=environment,
                process_group=self._group,
            )
            stack.enter_context(process)
            stack.callback(process.kill)  # it may have left the group
            self._close = stack.pop_all().close
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._poller = select.poll()
        for file, event in (
            (self._stdin, select.POLLOUT),
            (self._stdout, select.POLLIN),
            (self._stderr, select.POLLIN),
        ):
            os.set_blocking(file.fileno(), False)
            self._poller.register(file, event)
        system.enlarge_pipe(self._stdout.fileno(), _PIPE_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def status(self) -> int:
        return self._process.returncode

    def filter(self, source: Iterator[bytes | memoryview], on_stderr: Callable[[bytes], None]) -> Iterator[bytes]:
        """Feed `source` to the program as fast as it reads, and yield its standard output until it ends."""
        task, deadline = context(), None
        while deadline is None or (self._is_printing and time.monotonic() < deadline):
            if self._is_printing or not self._stdin.closed:
                self._poller.poll(_POLL_SECONDS * 1000)
            else:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_SECONDS)
            sent, printed, logged = self._send(source), self._receive(self._stdout), self._receive(self._stderr)
            if logged:
                on_stderr(logged)
            if printed:
                yield printed
            if step := sent + len(printed) + len(logged):
                task.keep_alive()
            if 0 < step < _SMALL_STEP:
                time.sleep(_SLEEP_SECONDS)
            task.safepoint()
            if deadline is None and self._process.poll() is not None:
                deadline = time.monotonic() + _GRACE_SECONDS
        _kill(self._group)
        self._give_up_sending(source)
        # Read no more than a pipe can hold, in case a process that has left the group is still writing.
        on_stderr(self._receive(self._stderr, _PIPE_BYTES))
        if printed := self._receive(self._stdout, _PIPE_BYTES):
            yield printed

    @property
    def _is_printing(self) -> bool:
        return not (self._stdout.closed and self._stderr.closed)

    def _send(self, source: Iterator[bytes | memoryview]) -> int:
        """Write as much input as the pipe takes without blocking, and return the number of bytes."""
        while not self._unsent and not self._stdin.closed:
            if (data := next(source, None)) is None:
                self._shut(self._stdin)
                break
            if self._offered > _MAY_GO_UNREAD:  # enlarged earlier, the pipe would hide that nothing reads it
                system.enlarge_pipe(self._stdin.fileno(), _READ_BYTES)
            self._unsent = memoryview(data)
            self._offered += len(data)
        if self._stdin.closed:
            return 0
        try:
            sent = self._stdin.write(self._unsent) or 0
        except BrokenPipeError:
            self._give_up_sending(source)
            return 0
        self._unsent = self._unsent[sent:]
        return sent

    def _give_up_sending(self, source: Iterator[bytes | memoryview]) -> None:
        """Close standard input, and note whether so much input was left that Hadoop would see a broken pipe."""
        if self._stdin.closed:
            return
        self._shut(self._stdin)
        unsent = len(self._unsent)
        while not (unsent and self._offered > _MAY_GO_UNREAD):
            if (data := next(source, None)) is None:
                return
            unsent += len(data)
            self._offered += len(data)
        self.left_input_unread = True

    def _receive(self, pipe: IO[bytes], most: int = _READ_BYTES) -> bytes:
        data = None if pipe.closed else pipe.read(most)
        if data == b"":
            self._shut(pipe)
        return data or b""

    def _shut(self, pipe: IO[bytes]) -> None:
        self._poller.unregister(pipe)
        pipe.close()
