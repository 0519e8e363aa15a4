"""MapReduce for one machine, built on asyncio.

Describe a computation with `Job`, and run it with `run`, `run_sync` or a `Pool`:

    job = aiomr.Job(lambda line: [(word, 1) for word in line.split()], aiomr.Sum())
    counts = aiomr.run_sync(job, "books/*.txt").to_dict()
"""

from importlib import import_module
from typing import TYPE_CHECKING

from aiomr import codecs, faults, lab
from aiomr.aggregators import Associative, Count, Max, Mean, Median, Min, Sum, Top
from aiomr.columns.keys import desc
from aiomr.errors import (
    Error,
    InputError,
    InputNotFound,
    OutputError,
    OutputExists,
    TaskFailed,
    UsageError,
    WorkerError,
)
from aiomr.formats.base import BadRecord, Chunk, Format, Span
from aiomr.formats.memory.items import items
from aiomr.formats.text import text
from aiomr.history import History, Progress, Stats
from aiomr.host.running import Running
from aiomr.job import Job, Join, Pipeline, TotalOrder, batched, identity
from aiomr.pool import Pool, run, run_sync
from aiomr.result import Result, SyncResult
from aiomr.scheduler import policies
from aiomr.scheduler.speculation import Speculation
from aiomr.shipping.broadcasts import Broadcast, broadcast
from aiomr.task_context import context, increment
from aiomr.version import __version__ as __version__

if TYPE_CHECKING:
    from aiomr.formats.avro.format import avro
    from aiomr.formats.csv.format import csv
    from aiomr.formats.jsonl import jsonl
    from aiomr.formats.parquet.format import parquet
    from aiomr.formats.sequencefile.format import sequencefile
    from aiomr.hadoop.command.program import Command
    from aiomr.hadoop.keyfields import KeyFields
    from aiomr.lab.combiners import check_combiner
    from aiomr.lab.comparison import compare
    from aiomr.lab.simulation import simulate
    from aiomr.report.page import Report
else:
    # Loaded on first use, because every worker imports this package and most jobs need none of them.
    _LAZY = {
        "avro": "aiomr.formats.avro.format",
        "csv": "aiomr.formats.csv.format",
        "jsonl": "aiomr.formats.jsonl",
        "parquet": "aiomr.formats.parquet.format",
        "sequencefile": "aiomr.formats.sequencefile.format",
        "Command": "aiomr.hadoop.command.program",
        "KeyFields": "aiomr.hadoop.keyfields",
        "check_combiner": "aiomr.lab.combiners",
        "compare": "aiomr.lab.comparison",
        "simulate": "aiomr.lab.simulation",
        "Report": "aiomr.report.page",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'aiomr' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__():
        return __all__


__all__ = [
    "Associative",
    "BadRecord",
    "Broadcast",
    "Chunk",
    "Command",
    "Count",
    "Error",
    "Format",
    "History",
    "InputError",
    "InputNotFound",
    "Job",
    "Join",
    "KeyFields",
    "Max",
    "Mean",
    "Median",
    "Min",
    "OutputError",
    "OutputExists",
    "Pipeline",
    "Pool",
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
