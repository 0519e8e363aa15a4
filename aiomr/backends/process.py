"""One worker subprocess: in a process group of its own, with two pipes for messages and one for a lifeline."""

from __future__ import annotations

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from aiomr import system
from aiomr.backends.pipes import Pipes
from aiomr.scheduler.events import WorkerLost, WorkerReady
from aiomr.shipping.ownership import standard_library_first
from aiomr.worker import protocol
from aiomr.worker.preparation import THREAD_LIMITS

# The worker finds its libraries where the host did. It needs no `__main__` of the host's.
_BOOT = "import sys; sys.path[:] = sys.argv[5:]; from aiomr.worker.main import main; main(*map(int, sys.argv[1:5]))"
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_SEARCH_PATH = standard_library_first([*(os.path.abspath(each) for each in sys.path), _PACKAGE_PARENT])
# With one allocator, Arrow and NumPy reuse each other's freed memory, which lowers the peak by a quarter. Keeping
# that memory, in huge pages, is much quicker than having the kernel map and clear it again.
_ALLOCATOR = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_LEAST_START_SECONDS = 60

# Workers share one seed, so that a partitioner which calls hash() sends a key to one place.
HASH_SEED = (
    seed if (seed := os.environ.get("PYTHONHASHSEED", "")).isdigit() else str(random.SystemRandom().getrandbits(32))
)


class WorkerProcess:
    """Starts a worker when it is made. `ended` completes once the process is reaped and WorkerLost is reported."""

    def __init__(
        self, worker: int, listener: Callable[[protocol.Reply | WorkerLost], None], hash_seed: str = HASH_SEED
    ) -> None:
        self.kill_reason: str | None = None
        self._worker = worker
        self._listener = listener
        self._hash_seed = hash_seed
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes: Pipes | None = None
        self._unframer = protocol.Unframer()
        self._is_ready = False
        self._host = os.getpid()
        self._heard = time.monotonic()
        self.ended = asyncio.create_task(self._live())

    def send(self, request: protocol.Request) -> None:
        if self._pipes:
            self._heard = time.monotonic()
            self._pipes.write(protocol.frame(request))

    def kill(self, reason: str = "was killed") -> None:
        self.kill_reason = self.kill_reason or reason
        self._kill_group()

    def check(self, timeout: float) -> None:
        """Kill the worker if it is frozen. Silence alone shows nothing: a long call may be holding the GIL."""
        silence = time.monotonic() - self._heard
        if silence > timeout and self._process and not self.kill_reason:
            import psutil

            with suppress(psutil.Error):
                if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                    self.kill(f"was frozen for {timeout:g} s (worker_timeout)")
            if not self._is_ready and silence > _LEAST_START_SECONDS:
                self.kill(f"was not ready after {silence:.0f} s")

    def _on_data(self, data: bytes) -> None:
        self._heard = time.monotonic()
        for reply in self._unframer.feed(data):
            self._is_ready |= isinstance(reply, WorkerReady)
            self._listener(reply)

    def _kill_group(self) -> None:
        if self._process and os.getpid() == self._host:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _live(self) -> None:
        try:
            status = await self._run()
            reason = self.kill_reason or system.describe_exit(status)
        except OSError as error:
            reason = f"could not be run ({error})"
        self._listener(WorkerLost(self._worker, reason))

    async def _run(self) -> int:
        with ExitStack() as ours:
            with ExitStack() as theirs:
                requests, request_end = _pipe(theirs, ours)
                reply_end, replies = _pipe(ours, theirs)
                lifeline, lifeline_end = _pipe(theirs, ours)
                ours.enter_context(system.kept_from_forks(request_end, reply_end, lifeline_end))
                process = self._process = self._spawn(requests, replies, lifeline)
            try:
                self._pipes = ours.enter_context(Pipes(reply_end, request_end, self._on_data))
                if self.kill_reason:
                    self._kill_group()
                await system.until_exit(process)
            finally:
                self._kill_group()  # its children too, and before its id can be given to another process
                self._process = self._pipes = None
                process.wait()
        return process.returncode

    def _spawn(self, *descriptors: int) -> subprocess.Popen[bytes]:
        # Popen and not asyncio's subprocess, which under uvloop forks the host's whole heap.
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, *map(str, (self._worker, *descriptors)), *_SEARCH_PATH],
            stdin=subprocess.DEVNULL,
            stdout=2,  # the host's own stdout may be carrying results
            pass_fds=descriptors,
            start_new_session=True,
            env=THREAD_LIMITS | _ALLOCATOR | dict(os.environ) | {"PYTHONHASHSEED": self._hash_seed},
        )


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Each end is closed by the stack that is given for it."""
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end
