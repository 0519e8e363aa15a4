"""Keep a warm worker in step with its host: folder, path, environment, logging and edited modules."""

from __future__ import annotations

import importlib
import importlib.util
import linecache
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import machinery
from typing import Any

from aiomr import broadcasts
from aiomr.protocol import Log, Reply, Surroundings
from aiomr.shipping import is_local

# One thread each, since there is a worker for every core.
THREAD_LIMITS = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS", "ARROW_IO_THREADS"), "1"
)


class Follower:
    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._last: Surroundings | None = None
        self._own_path = list(sys.path)
        self._own_variables = {name: os.environ[name] for name in ("PYTHONHASHSEED",) if name in os.environ}
        self._seen = set(sys.modules)
        self._stamps: dict[str, tuple[str, tuple[int, int] | None]] = {}  # of the user's own modules
        logging.root.addHandler(_Forwarder(send))
        _WaryLoader.install()

    def follow(self, wanted: Surroundings) -> None:
        last, self._last = self._last or wanted, wanted
        with suppress(FileNotFoundError):  # on another host, which has been checked to see the inputs all the same
            os.chdir(wanted.folder)
        sys.argv[:] = wanted.argv
        sys.path[:] = dict.fromkeys(wanted.sys_path + self._own_path)
        if wanted.environ is not None and os.environ != (
            environ := THREAD_LIMITS | wanted.environ | self._own_variables
        ):
            os.environ.clear()
            os.environ.update(environ)
        for name in last.log_levels.keys() | wanted.log_levels.keys():
            logging.getLogger(name).setLevel(wanted.log_levels.get(name, logging.NOTSET))
        moved = (last.folder, last.sys_path) != (wanted.folder, wanted.sys_path)
        if self._stamps and (moved or any(_stamp(file) != stamp for file, stamp in self._stamps.values())):
            # All of them, because one that has not changed may hold names from one that has.
            for name in self._stamps:
                sys.modules.pop(name, None)
                self._seen.discard(name)
            self._stamps.clear()
            linecache.clearcache()
            broadcasts.forget()
        importlib.invalidate_caches()

    def note_imports(self) -> None:
        if len(sys.modules) == len(self._seen):
            return
        for name in sys.modules.keys() - self._seen:
            names = getattr(sys.modules[name], "__dict__", {})
            if isinstance(file := names.get("__file__"), str) and file.endswith(".py") and is_local(file):
                loader = names.get("__loader__")
                self._stamps[name] = file, loader.stamp if isinstance(loader, _WaryLoader) else _stamp(file)
        self._seen = set(sys.modules)


class _WaryLoader(machinery.SourceFileLoader):
    """Python trusts a .pyc if its source has the same size and the same whole second, and so misses a quick edit."""

    stamp: tuple[int, int] | None = None  # of the source as it was imported, whatever has happened to it since

    @classmethod
    def install(cls) -> None:
        hook = machinery.FileFinder.path_hook(
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (cls, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        sys.path_hooks.insert(0, hook)
        sys.path_importer_cache.clear()

    def path_stats(self, path: str) -> Mapping[str, Any]:
        if is_local(path):
            self.stamp, compiled = _stamp(path), _stamp(importlib.util.cache_from_source(path))
            if self.stamp and compiled and self.stamp[0] >= compiled[0]:
                raise OSError("the source is newer than its bytecode")  # which has it compiled afresh
        return super().path_stats(path)


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Reply], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            plain = {name: value for name, value in vars(record).items() if type(value) in (str, int, float, bool)}
            extra = {
                name: repr(value) for name, value in vars(record).items() if name not in plain and value is not None
            }
            self._send(Log(extra | plain | {"msg": record.message, "args": None, "exc_info": None}))
        except Exception:
            self.handleError(record)
