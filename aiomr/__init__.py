"""MapReduce for one machine, built on asyncio.

Describe a computation with `Job`, and run it with `run`, `run_sync` or a `Pool`:

    job = aiomr.Job(lambda line: [(word, 1) for word in line.split()], aiomr.Sum())
    counts = aiomr.run_sync(job, "books/*.txt").to_dict()
"""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from aiomr.version import __version__ as __version__

if TYPE_CHECKING:
    from aiomr import codecs, faults, lab
    from aiomr.aggregators.base import Aggregator
    from aiomr.aggregators.builtin import (
        Aggregates,
        Associative,
        Count,
        CountDistinct,
        Max,
        Mean,
        Median,
        Min,
        Sum,
        Top,
    )
    from aiomr.columns.keys import desc
    from aiomr.errors import (
        Error,
        InputError,
        InputNotFound,
        OutputError,
        OutputExists,
        PoolClosed,
        TaskFailed,
        UsageError,
        WorkerError,
    )
    from aiomr.formats.avro.format import avro
    from aiomr.formats.base import BadRecord, Chunk, Format, Span
    from aiomr.formats.csv.format import csv
    from aiomr.formats.jsonl import jsonl
    from aiomr.formats.memory.items import items
    from aiomr.formats.parquet.format import parquet
    from aiomr.formats.sequencefile.format import sequencefile
    from aiomr.formats.text import text
    from aiomr.formats.whole import files
    from aiomr.hadoop.command.program import Command
    from aiomr.hadoop.keyfields import KeyFields
    from aiomr.history import History, Progress, Stats
    from aiomr.host.running import Running
    from aiomr.job import Job, Join, Pipeline, TotalOrder, batched, identity
    from aiomr.lab.combiners import check_combiner
    from aiomr.lab.comparison import compare
    from aiomr.lab.simulation import simulate
    from aiomr.pool import Pool, run, run_sync
    from aiomr.report.page import Report
    from aiomr.result import Result, SyncResult
    from aiomr.scheduler import policies
    from aiomr.scheduler.speculation import Speculation
    from aiomr.shipping.broadcasts import Broadcast, broadcast
    from aiomr.steps import Filter, FlatMap, Map
    from aiomr.task_context import context, increment
else:
    # Each name is loaded on first use, so that a worker imports only what it needs.
    _MODULES = {"codecs": "codecs", "faults": "faults", "lab": "lab", "policies": "scheduler.policies"}
    _NAMES = {
        "aggregators.base": "Aggregator",
        "aggregators.builtin": "Aggregates Associative Count CountDistinct Max Mean Median Min Sum Top",
        "columns.keys": "desc",
        "errors": "Error InputError InputNotFound OutputError OutputExists "
        "PoolClosed TaskFailed UsageError WorkerError",
        "formats.avro.format": "avro",
        "formats.base": "BadRecord Chunk Format Span",
        "formats.csv.format": "csv",
        "formats.jsonl": "jsonl",
        "formats.memory.items": "items",
        "formats.parquet.format": "parquet",
        "formats.sequencefile.format": "sequencefile",
        "formats.text": "text",
        "formats.whole": "files",
        "hadoop.command.program": "Command",
        "hadoop.keyfields": "KeyFields",
        "history": "History Progress Stats",
        "host.running": "Running",
        "job": "Job Join Pipeline TotalOrder batched identity",
        "lab.combiners": "check_combiner",
        "lab.comparison": "compare",
        "lab.simulation": "simulate",
        "pool": "Pool run run_sync",
        "report.page": "Report",
        "result": "Result SyncResult",
        "scheduler.speculation": "Speculation",
        "shipping.broadcasts": "Broadcast broadcast",
        "steps": "Filter FlatMap Map",
        "task_context": "context increment",
    }
    _HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
    _NEED_NO_WORKERS = ("errors", "history", "report.page", "lab.simulation", "task_context")

    def _load_engine():
        import_module("aiomr.backends.template").start_early()  # which imports the same, on another core
        was_collecting = gc.isenabled()
        gc.disable()  # importing makes many objects and no garbage
        try:
            import_module("aiomr.pool")
        finally:
            if was_collecting:
                gc.enable()

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"aiomr.{_MODULES[name]}")
        if name not in _HOMES:
            raise AttributeError(f"module 'aiomr' has no attribute {name!r}")
        if "aiomr.job" not in sys.modules and _HOMES[name] not in _NEED_NO_WORKERS:
            _load_engine()
        value = globals()[name] = getattr(import_module(f"aiomr.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__

    if "asyncio" in sys.modules:  # first use could be on a running event loop, which an import would hold up
        import_module("aiomr.pool")


__all__ = [
    "Aggregates",
    "Aggregator",
    "Associative",
    "BadRecord",
    "Broadcast",
    "Chunk",
    "Command",
    "Count",
    "CountDistinct",
    "Error",
    "Filter",
    "FlatMap",
    "Format",
    "History",
    "InputError",
    "InputNotFound",
    "Job",
    "Join",
    "KeyFields",
    "Map",
    "Max",
    "Mean",
    "Median",
    "Min",
    "OutputError",
    "OutputExists",
    "Pipeline",
    "Pool",
    "PoolClosed",
    "Progress",
    "Report",
    "Result",
    "Running",
    "Span",
    "Speculation",
    "Stats",
    "Sum",
    "SyncResult",
    "TaskFailed",
    "Top",
    "TotalOrder",
    "UsageError",
    "WorkerError",
    "avro",
    "batched",
    "broadcast",
    "check_combiner",
    "codecs",
    "compare",
    "context",
    "csv",
    "desc",
    "faults",
    "files",
    "identity",
    "increment",
    "items",
    "jsonl",
    "lab",
    "parquet",
    "policies",
    "run",
    "run_sync",
    "sequencefile",
    "simulate",
    "text",
]
