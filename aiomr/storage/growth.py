"""Tell a log that has only grown from a file that has changed in another way, and settle how much of it is read.

A job reads a file no further than its size at the start. If a line had no ending then, it is either the file's real
last line or half of one that is being written, and only later growth tells which. So the first attempt to reach that
*tail* looks, and leaves its verdict in the job's scratch folder for retries and backups to follow.
"""

from __future__ import annotations

import hashlib
import os
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass

from aiomr.errors import InputError
from aiomr.storage.files import File

_SAMPLE_BYTES = 1 << 12
_SETTLING_SECONDS = 0.05


@dataclass(frozen=True)
class LogMark:
    """What is noted about a file of lines when a job is planned."""

    lines_end: int  # the offset after its last line ending
    fingerprint: int
    verdict: str  # the path of a link that will say whether the tail is read, or "" if there is no tail


def mark(path: str, size: int, longest: int, folder: str) -> LogMark | None:
    """Note the first `size` bytes of a file. Returns None if it must not grow: it is unreadable, or is not of lines."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        descriptor, end = file.fileno(), size
        if not size and os.pread(descriptor, 1, 0) and not os.fstat(descriptor).st_size:
            return None  # as in /proc, its size says nothing
        while end > 0:
            if size - end > longest:
                return None
            start = max(end - _SAMPLE_BYTES, 0)
            data = os.pread(descriptor, end - start, start)
            end = start + (found := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1)
            if found:
                break
        verdict = "" if end == size else os.path.join(folder, f"tail-{hashlib.sha256(os.fsencode(path)).hexdigest()}")
        return LogMark(end, _fingerprint(descriptor, size), verdict)
    return None


def _fingerprint(descriptor: int, size: int) -> int:
    """Sum up which file this is, and both ends of its first `size` bytes. To sum them all would read it twice."""
    checksum = zlib.crc32(b"%d" % os.fstat(descriptor).st_ino)
    for start in dict.fromkeys([0, max(size - _SAMPLE_BYTES, 0)]):
        checksum = zlib.crc32(os.pread(descriptor, min(size, _SAMPLE_BYTES), start), checksum)
    return checksum


def check_unchanged(path: str, size: int, version: int, log: LogMark | None) -> None:
    """Raise unless the file is as it was or, if it is marked as a log, has only grown."""
    if (now := File(path).version()) == (size, version):
        return
    if log and now and now[0] == size:
        time.sleep(_SETTLING_SECONDS)  # an append sets the file's time just before its size
        now = File(path).version()
    if log and now and now[0] > size:
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            if _fingerprint(file.fileno(), size) == log.fingerprint:
                return
    raise changed(path, "changed" if now else "was removed")


def changed(path: str, happened: str) -> InputError:
    return InputError(f"the input {path} {happened} while the job ran. Run it again, on a copy if need be")


@dataclass(frozen=True)
class Log:
    """One attempt's view of a marked file, which had `size` bytes at the start."""

    path: str
    size: int
    mark: LogMark
    is_first_attempt: bool
    is_binding: bool = True  # false for a look at the file's first lines, which gives no records

    def has_grown(self) -> bool:
        return File(self.path).size() > self.size

    def reads_tail(self) -> bool:
        """Whether the bytes after the last line ending are a line. Once that is settled, it holds for the whole job."""
        if not (verdict := self.mark.verdict):
            return False
        is_line = not self.has_grown()
        if not os.path.isdir(os.path.dirname(verdict)):
            # This is another machine than the host, so what an earlier attempt saw cannot be known.
            if not is_line and not self.is_first_attempt:
                raise changed(self.path, "grew in the middle of a line")
            return is_line
        if self.is_binding:
            with suppress(FileExistsError):
                os.symlink("line" if is_line else "part", verdict)  # a link is made whole, and only once
        return os.readlink(verdict) == "line" if os.path.islink(verdict) else is_line
