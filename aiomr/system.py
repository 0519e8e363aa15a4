"""Everything that is particular to Linux, each with a portable POSIX way beside it."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2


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


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. Returns False, having done nothing, if the system cannot do that."""
    return _rename(one, other, _RENAME_EXCHANGE)


def rename_to_new(source: Path, target: Path) -> None:
    """Rename a folder, but raise an OSError if anything is at `target`."""
    if not _rename(source, target, _RENAME_NOREPLACE):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
        os.rename(source, target)  # which replaces at worst an empty folder that has just appeared


def _rename(source: Path, target: Path, flag: int) -> bool:
    """Call renameat2. Returns False if the C library, the kernel or the file system does not support the flag."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if call is None:
        return False
    sys.audit("os.rename", source, target, -1, -1)
    if call(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flag) == 0:
        return True
    # A container's filter gives EPERM for a call that it does not know. A real refusal comes again from os.rename.
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        return False
    raise OSError(number, os.strerror(number), str(target))


def is_mount_point(path: Path) -> bool:
    """Whether something is mounted at this real path. `os.path.ismount` alone would miss a bind mount."""
    with suppress(OSError):
        escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(path))
        if any(line.split(b" ")[4] == escaped for line in _MOUNTS.read_bytes().split(b"\n") if line):
            return True
    return os.path.ismount(path)


def set_attribute(path: Path, name: str, value: bytes) -> None:
    """Give a file an extended attribute, where the file system allows it."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, name, value)


def get_attribute(path: Path, name: str) -> bytes | None:
    """Return a file's extended attribute, or None if it has none of that name."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, name)
    return None


_kept_from_forks: set[int] = set()


@contextmanager
def kept_from_forks(*descriptors: int) -> Iterator[None]:
    """Meanwhile, a fork of this process gets /dev/null in place of each descriptor.

    It could otherwise read a worker's replies, keep the worker alive after the host's death, or take the descriptor
    out of the event loop, whose state in the kernel it shares.
    """
    _kept_from_forks.update(descriptors)
    try:
        yield
    finally:
        _kept_from_forks.difference_update(descriptors)


def _disconnect_fork() -> None:
    with open(os.devnull, "r+b") as nothing:
        while _kept_from_forks:
            os.dup2(nothing.fileno(), _kept_from_forks.pop(), inheritable=False)


os.register_at_fork(after_in_child=_disconnect_fork)


def inherited_state() -> list[str]:
    """Describe what a child would inherit now: its user, privileges, limits, cores and namespaces."""
    state = [str(os.getpriority(os.PRIO_PROCESS, 0))]
    with suppress(OSError):
        own = Path("/proc/self")
        state += re.findall(r"(?m)^(?:Umask|[UG]id|Groups|Cap|NoNew|Seccomp|Cpus_).*", (own / "status").read_text())
        state += [(own / name).read_text() for name in ("limits", "cgroup")]
        state += map(os.readlink, sorted((own / "ns").iterdir()))
    return state


def is_stopped(pid: int) -> bool:
    """Whether a process is stopped, as by SIGSTOP."""
    if sys.platform == "linux":
        with suppress(OSError, IndexError):
            # The state follows the program's name, which may itself hold brackets.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def seconds_queued(pid: int) -> float:
    """Return how long a process's main thread has waited for a core in all, or 0 if the system does not say."""
    with suppress(OSError, IndexError, ValueError):
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def is_handicapped(pid: int) -> bool:
    """Whether a process has fewer cores, a lower priority or another control group than this one."""
    if sys.platform == "linux":
        with suppress(OSError):
            own = os.getpid()
            return (
                not os.sched_getaffinity(pid) >= os.sched_getaffinity(own)
                or os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, own)
                or os.sched_getscheduler(pid) == os.SCHED_IDLE != os.sched_getscheduler(own)
                or Path(f"/proc/{pid}/cgroup").read_bytes() != Path("/proc/self/cgroup").read_bytes()
            )
    return False


def resident_size(pid: int) -> int:
    """Return how many bytes of a process are in memory, or 0 if it has gone."""
    if sys.platform == "linux":
        with suppress(OSError, IndexError):
            return int(_read(f"/proc/{pid}/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return 0
    import psutil

    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def private_size(pid: int) -> int:
    """Return how many of those bytes it shares with no other process. This is much slower to find out."""
    import psutil

    try:
        process = psutil.Process(pid)
        # Between vfork and exec, a child has its parent's very address space, and would be charged for all of it.
        # If it has since called exec, the later look sees the new program, so the order of these matters.
        if _is_in_vfork(parent := process.ppid()) and process.memory_info() == psutil.Process(parent).memory_info():
            return 0
        return int(process.memory_full_info().uss)
    except psutil.Error:
        return resident_size(pid)


def _is_in_vfork(pid: int) -> bool:
    """Whether a thread of the process may be waiting in vfork, which is a sleep that no signal interrupts."""
    with suppress(OSError, IndexError):
        threads = os.listdir(f"/proc/{pid}/task")
        return any(_read(f"/proc/{pid}/task/{each}/stat").rpartition(b")")[2].split()[0] == b"D" for each in threads)
    return False


def descendants(pid: int) -> list[int]:
    """Return the children of a process, their children, and so on."""
    if not _LISTS_CHILDREN:
        import psutil

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        return []
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                found += map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
    return found[1:]


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + (" (often a sign that memory ran out)" if name == "SIGKILL" else "")
