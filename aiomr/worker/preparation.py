"""Makes a worker process match the host at `submit` before each attempt, and cleans it up afterwards."""

from __future__ import annotations

import gc
import importlib
import logging
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiomr.errors import UsageError
from aiomr.shipping import broadcasts, generators, values
from aiomr.shipping.environment import HostEnvironment
from aiomr.shipping.modules import Modules
from aiomr.shipping.needs import Call
from aiomr.shipping.ownership import holds_libraries
from aiomr.shipping.shipment import Loader
from aiomr.worker.launch import THREAD_LIMITS, standard_library_first
from aiomr.worker.process_state import ProcessState, has_threads_in
from aiomr.worker.protocol import Assignment, Log, Reply, Submission

_LARGE_SHIPMENT = 1 << 20  # bytes


class WorkerProcessSetup:
    """Takes over this process's imports and logging, and sets it up for one attempt after another."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._assignment: Assignment | None = None
        self._modules = Modules()
        self._folder, self._environ = os.getcwd(), dict(os.environ)
        self._libraries = [each for each in sys.path if holds_libraries(each)]
        self._is_altered = self._is_large = False
        sys.meta_path.insert(0, self._modules)
        self._forwarder = _Forwarder(send)
        logging.root.addHandler(self._forwarder)
        # `multiprocessing` has no public hook into a child's start. tests/shipping/test_internals.py pins this one.
        self._prepare_child = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = self._child_with_code
        self._state = ProcessState()

    def before_attempt(self, assignment: Assignment) -> tuple[Submission, Any, Loader]:
        """Load the assignment's job afresh, so that no attempt sees what another has left in it."""
        assert isinstance(assignment.submission, str)
        self._assignment, self._forwarder.job = assignment, assignment.job
        submission: Submission = pickle.loads(Path(assignment.submission).read_bytes())
        shipments = [submission.shipment, *(pickle.loads(Path(file).read_bytes()) for file in assignment.shipments)]
        self._adopt(submission.environment)
        self._modules.reset(submission.environment.time)
        if self._is_large:  # a module and its functions refer to each other, so only the collector frees them
            gc.collect()
        self._is_large = sum(len(each.pickled) for each in shipments) > _LARGE_SHIPMENT
        self._is_altered = any(each.alters_libraries for each in shipments)
        loader = Loader(self._modules)
        try:
            code, *_ = map(loader.load, shipments)
            loader.generators += broadcasts.load_all(assignment.broadcasts)
        except ImportError as error:
            raise UsageError(
                f"a worker cannot import what the job needs ({error}); install it for the worker"
            ) from error
        generators.reseed_libraries()
        return submission, code, loader

    def after_attempt(self) -> bool:
        """Undo what the attempt did to the process, and return whether the worker is still fit for another job."""
        is_restored = self._state.restore()
        namespaces = list(map(vars, self._modules.current.values()))
        return is_restored and not self._is_altered and not has_threads_in(namespaces)

    def _adopt(self, wanted: HostEnvironment) -> None:
        try:
            os.chdir(wanted.folder)
        except FileNotFoundError:  # a cluster's node may lack the folder, though it is known to see the inputs
            with suppress(FileNotFoundError):
                os.chdir(self._folder)
        sys.argv = list(wanted.argv)
        sys.path = standard_library_first(wanted.sys_path + self._libraries)
        importlib.invalidate_caches()
        seed = {"PYTHONHASHSEED": self._environ.get("PYTHONHASHSEED", "random")}
        environ = self._environ if wanted.environ is None else THREAD_LIMITS | wanted.environ | seed
        if os.environ != environ:
            os.environ.clear()
            os.environ.update(environ)
        time.tzset()
        wanted.adopt_settings()

    def _child_with_code(self, name: str) -> dict[str, Any]:
        """Add the job's code to what `multiprocessing` sends to a process that a task starts by spawn or forkserver."""
        return self._prepare_child(name) | {"aiomr": Call(_load_in_child, self._assignment)}


def _load_in_child(assignment: Assignment) -> None:
    values.is_host = False
    *_, loader = WorkerProcessSetup(lambda _: None).before_attempt(assignment)
    loader.diverge(f"process {os.getpid()}")


class _Forwarder(logging.Handler):
    """Sends each log record to the host, whose own loggers handle it."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        super().__init__()
        self.job = -1
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            plain = {name: value for name, value in vars(record).items() if type(value) in (str, int, float, bool)}
            extra = {
                name: repr(value) for name, value in vars(record).items() if name not in plain and value is not None
            }
            self._send(Log(self.job, extra | plain | {"msg": record.message, "args": None, "exc_info": None}))
        except Exception:
            self.handleError(record)
