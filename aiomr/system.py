"""Everything that is particular to Linux, each with a portable POSIX way beside it."""

from __future__ import annotations

import asyncio
import fcntl
import math
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.02


def usable_cores() -> int:
    """The cores that this process may really use: its affinity, capped by its container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    root = Path("/sys/fs/cgroup")
    limits = [[root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        limits += [[root / group / "cpu.max"] for group in (own, *own.parents)]
    for files in limits:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def die_with(lifeline: int) -> None:
    """Have this whole process group killed once the other end of the pipe `lifeline` is closed.

    It must work while user code holds the GIL, so no thread of ours can do it.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:
        subprocess.Popen(["/bin/sh", "-c", "read line; kill -9 0"], stdin=lifeline)


def enlarge_pipe(descriptor: int, size: int) -> None:
    """Let a pipe hold `size` bytes, where the system allows it."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)


async def until_exit(process: subprocess.Popen[bytes]) -> None:
    """Wait for a child to end, with no signal handler, child watcher or thread."""
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        while process.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
        return
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(handle, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + (" (often a sign that memory ran out)" if name == "SIGKILL" else "")
