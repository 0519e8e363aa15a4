"""MapReduce for one machine, built on asyncio."""

from aiomr import faults
from aiomr.broadcasts import Broadcast, broadcast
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
from aiomr.formats.items import items
from aiomr.formats.text import text
from aiomr.history import History, Progress, Stats
from aiomr.job import Job, Join, Pipeline, TotalOrder, batched, identity
from aiomr.pool import Pool, run, run_sync
from aiomr.result import Result, SyncResult
from aiomr.running import Running
from aiomr.scheduler import policies
from aiomr.scheduler.speculation import Speculation
from aiomr.shuffle.aggregate import Associative, Count, Max, Mean, Median, Min, Sum, Top
from aiomr.shuffle.keys import desc
from aiomr.task_context import context, increment

__version__ = "0.1.0"

__all__ = [
    "Associative",
    "Broadcast",
    "Count",
    "Error",
    "History",
    "InputError",
    "InputNotFound",
    "Job",
    "Join",
    "Max",
    "Mean",
    "Median",
    "Min",
    "OutputError",
    "OutputExists",
    "Pipeline",
    "Pool",
    "Progress",
    "Result",
    "Running",
    "Speculation",
    "Stats",
    "Sum",
    "SyncResult",
    "TaskFailed",
    "Top",
    "TotalOrder",
    "UsageError",
    "WorkerError",
    "batched",
    "broadcast",
    "context",
    "desc",
    "faults",
    "identity",
    "increment",
    "items",
    "policies",
    "run",
    "run_sync",
    "text",
]
