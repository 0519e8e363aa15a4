"""The host's handle on a template process, from which workers are forked in a few milliseconds.

The host itself is never forked: it may have threads, locks and a large heap. The template takes as long to import
NumPy and Arrow as the host does, so `start_early` lets the two do that at the same time. This module must therefore
import nothing heavy.
"""

from __future__ import annotations

import atexit
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from aiomr import system
from aiomr.worker.launch import HASH_SEED, launch

CAN_FORK = sys.platform == "linux"  # elsewhere, system libraries are not safe to use after a fork
_PATIENCE_SECONDS = 10  # for which a template waits for a pool to use it

_early: list[Template] = []


class Template:
    """Starts the process when it is made. See `worker/template` for what is said over `socket`."""

    def __init__(self, hash_seed: str) -> None:
        self._inherited = _inherited(hash_seed)
        self._host = os.getpid()
        with ExitStack() as stack:
            self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(self.socket)
            stack.enter_context(system.kept_from_forks(self.socket.fileno()))
            with theirs:
                theirs.setblocking(True)
                # It prints nothing. If it fails, a worker is started without it, and that one shows the error.
                self.process = launch(
                    "aiomr.worker.template", [_PATIENCE_SECONDS], [theirs.fileno()], hash_seed, subprocess.DEVNULL
                )
            self.socket.setblocking(False)
            self._open = stack.pop_all()

    @classmethod
    def obtain(cls, hash_seed: str) -> Template:
        """Take the template that was started early, if a new one would be no different. Otherwise start one."""
        with suppress(IndexError):
            early = _early.pop()
            if early._inherited == _inherited(hash_seed) and early.process.poll() is None:
                return early
            early.close()
        return cls(hash_seed)

    def close(self) -> None:
        """End the process. Workers that were forked from it live on."""
        self._open.close()
        if self._host == os.getpid():
            self.process.kill()
            self.process.wait()


def start_early() -> None:
    """Start a template for the first pool, in a program that is about to import the engine."""
    if CAN_FORK and not _early and not hasattr(sys, "frozen"):  # a frozen program's executable is not Python
        with suppress(OSError):
            _early.append(Template(HASH_SEED))


def _inherited(hash_seed: str) -> object:
    return os.getpid(), hash_seed, sys.executable, dict(os.environ), system.inherited_state()


@atexit.register
def _close_unused() -> None:
    while _early:
        _early.pop().close()
