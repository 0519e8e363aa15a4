"""The host's process-wide settings that user code relies on. A job takes them at `submit`, and workers adopt them."""

from __future__ import annotations

import csv
import decimal
import locale
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read a setting, and how to change it

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")


def _dialects() -> dict[str, dict[str, Any]]:
    return {name: {key: getattr(csv.get_dialect(name), key) for key in _DIALECT} for name in csv.list_dialects()}


def _set_dialects(dialects: dict[str, dict[str, Any]]) -> None:
    for name in csv.list_dialects():
        csv.unregister_dialect(name)
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def _set_locale(name: str) -> None:
    with suppress(locale.Error):  # a node of a cluster may not have it
        locale.setlocale(locale.LC_ALL, name)


def loggers() -> dict[str, logging.Logger]:
    """Every logger that exists, by name."""
    found = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in found.items() if isinstance(each, logging.Logger)}


def _log_levels() -> dict[str, int]:
    return {name: each.level for name, each in loggers().items() if each.level}


def _set_log_levels(levels: dict[str, int]) -> None:
    for name in _log_levels() | levels:
        if (logger := logging.getLogger(name)).level != (level := levels.get(name, logging.NOTSET)):
            logger.setLevel(level)


_SHAPING: list[Accessors] = [
    (lambda: decimal.getcontext().copy(), lambda context: decimal.setcontext(context.copy())),
    (lambda: locale.setlocale(locale.LC_ALL), _set_locale),
    (sys.getrecursionlimit, lambda limit: sys.setrecursionlimit(max(limit, 1000))),
    (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (csv.field_size_limit, csv.field_size_limit),
    (np.geterr, lambda modes: np.seterr(**modes)),
    (_dialects, _set_dialects),
]
_LOGGING: list[Accessors] = [(_log_levels, _set_log_levels), (lambda: logging.root.manager.disable, logging.disable)]
_SETTINGS = _SHAPING + _LOGGING


@dataclass
class HostEnvironment:
    """The state of the host's process at `submit`."""

    folder: str
    sys_path: list[str]
    argv: list[str]
    environ: dict[str, str] | None  # None where workers keep their own
    settings: list[Any]  # a value for each of `_SETTINGS`
    time: float  # the time of day at which this was captured

    @classmethod
    def capture(cls) -> Self:
        settings = [read() for read, _ in _SETTINGS]
        return cls(os.getcwd(), list(map(str, sys.path)), list(sys.argv), dict(os.environ), settings, time.time())

    def what_shapes_results(self) -> object:
        """Return the settings that can change what a task gives, whatever its code."""
        context = self.settings[0].copy()
        context.clear_flags()  # they only tell what the host has calculated
        zone = time.tzname, time.timezone, time.altzone
        return self.folder, zone, repr(context), self.settings[1 : len(_SHAPING)]

    def adopt_settings(self) -> None:
        for (read, change), value in zip(_SETTINGS, self.settings):
            if read() != value:
                change(value)
