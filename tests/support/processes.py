"""A job that never ends, and ways to watch its processes."""

import os
import re
import subprocess

import psutil

import aiomr
from aiomr import Job


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stuck_in_c(folder):
    """A job whose mapper starts a child, notes both ids in `folder`, and never returns."""

    def mapper(_):
        child = subprocess.Popen(["sleep", "600"])
        for pid in (os.getpid(), child.pid):
            (folder / f"{pid}.pid").touch()
        re.match("(a*)*b", "a" * 99)

    return Job(mapper, aiomr.Sum())


def noted_ids(folder):
    found = [int(path.stem) for path in folder.glob("*.pid")]
    return found if len(found) >= 2 else None
