"""Carry out the faults that `faults=` has aimed at an attempt."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from aiomr.faults import Injection
from aiomr.shuffle.runs import Run

_WORK_SLICE = 0.002
_REPORT_SECONDS = 0.05


class InjectedCrash(BaseException):
    """Stands for the death of an inline worker."""


class FaultInjector:
    """A stall stands for a stopped process, and a slow attempt for a starved one.

    The system would show both as mere sleep, so `report(seconds, stopped)` is told of the time that they take.
    """

    def __init__(
        self,
        injection: Injection,
        abandoned: threading.Event,
        report: Callable[[float, bool], None],
        *,
        own_process: bool,
    ) -> None:
        self._report, self._unreported = report, 0.0
        self._injection = injection
        self._abandoned = abandoned
        self._own_process = own_process
        self._awake_since = time.monotonic()

    def inject(self, share_done: float) -> None:
        """Crash, stall or slow down, if that is due once this share of the attempt is done."""
        injection = self._injection
        if injection.crash_at is not None and share_done >= injection.crash_at:
            if self._own_process:
                os.kill(os.getpid(), signal.SIGKILL)
            raise InjectedCrash
        if injection.stall_at is not None and share_done >= injection.stall_at:
            self._injection = replace(injection, stall_at=None)
            self._sleep(injection.stall_seconds or math.inf, stopped=True)
            self._report(0.0, False)  # it runs again
        if injection.speed < 1 and (worked := time.monotonic() - self._awake_since) >= _WORK_SLICE:
            self._sleep(worked * (1 / injection.speed - 1), stopped=False)

    def _sleep(self, seconds: float, *, stopped: bool) -> None:
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until and not self._abandoned.wait(min(until - now, _REPORT_SECONDS)):
            self._unreported += time.monotonic() - now
            if self._unreported >= _REPORT_SECONDS:
                self._report(self._unreported, stopped)
                self._unreported = 0.0
        self._awake_since = time.monotonic()

    def spoil(self, runs: list[str]) -> None:
        """Delete, truncate or corrupt the attempt's first run, if the injection asks for that."""
        if not runs or not self._injection.run:
            return
        if self._injection.run == "lose":
            os.unlink(runs[0])
        elif self._injection.run == "cut":
            os.truncate(runs[0], os.path.getsize(runs[0]) // 2)
        else:
            # Flip a bit in the last partition, so that other reduce tasks may finish before the damage is found.
            middle = sum(entry.offset + entry.length // 2 for entry in Run.open(runs[0]).entries[-1:])
            with open(runs[0], "r+b") as file:
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)
