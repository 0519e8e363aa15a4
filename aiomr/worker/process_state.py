"""Undoes what an attempt has done to its worker's process-wide state, so that the next job does not inherit it."""

from __future__ import annotations

import gc
import logging
import os
import resource
import signal
import sys
import threading
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from aiomr.shipping.environment import Accessors, loggers


def _attribute(owner: object, name: str) -> Accessors:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


def _settings() -> list[Accessors]:
    limits = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    signals = [each for each in signal.Signals if signal.getsignal(each) is not None]
    timers = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    settings: list[Accessors] = [
        *((partial(signal.getitimer, each), lambda _, each=each: signal.setitimer(each, 0)) for each in timers),
        *((partial(resource.getrlimit, each), partial(resource.setrlimit, each)) for each in limits),
        *((partial(signal.getsignal, each), partial(signal.signal, each)) for each in signals),
        (partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()), partial(signal.pthread_sigmask, signal.SIG_SETMASK)),
        (partial(os.getpriority, os.PRIO_PROCESS, 0), partial(os.setpriority, os.PRIO_PROCESS, 0)),
        (_umask, os.umask),
        *(_attribute(sys, name) for name in ("stdin", "stdout", "stderr", "excepthook", "unraisablehook")),
        (sys.gettrace, sys.settrace),
        (sys.getprofile, sys.setprofile),
        (sys.getswitchinterval, sys.setswitchinterval),
        (gc.isenabled, lambda _: gc.enable()),
        (gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
        (lambda: list(warnings.filters), _set_warning_filters),
        _attribute(warnings, "showwarning"),
        (logging.getLogRecordFactory, logging.setLogRecordFactory),
        (np.get_printoptions, lambda options: np.set_printoptions(**options)),
        (pa.cpu_count, pa.set_cpu_count),
    ]
    if sys.platform == "linux":
        settings.append((partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)))
    return settings


class ProcessState:
    """A snapshot of the process-wide state, which can be restored many times."""

    def __init__(self) -> None:
        self._settings = [(read, change, read()) for read, change in _settings()]
        self._descriptors = {number: os.dup(number) for number in (0, 1, 2)}
        self._handlers = list(logging.root.handlers)

    def restore(self) -> bool:
        """Restore the snapshot, and return whether that worked. A lowered hard limit, for example, cannot be raised."""
        is_restored = True
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()
        for read, change, value in self._settings:
            if read() != value:
                try:
                    change(value)
                except (OSError, ValueError, TypeError):
                    is_restored = False
        for number, original in self._descriptors.items():
            os.dup2(original, number)
        for logger in loggers().values():
            logger.handlers, logger.filters, logger.propagate, logger.disabled = [], [], True, False
        logging.root.handlers = list(self._handlers)
        return is_restored and not any(stream.closed for stream in (sys.stdin, sys.stdout, sys.stderr))


def has_threads_in(namespaces: list[dict[str, Any]]) -> bool:
    """Whether another thread is running code of these modules, or has a timer set."""
    if threading.active_count() <= 2:  # the worker has two threads of its own
        return False
    wanted = set(map(id, namespaces))
    for thread, top in sys._current_frames().items():
        frame = None if thread == threading.get_ident() else top
        while frame:
            if id(frame.f_globals) in wanted:
                return True
            frame = frame.f_back
    return any(isinstance(thread, threading.Timer) for thread in threading.enumerate())
