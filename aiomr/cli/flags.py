"""The settings as flags."""

from __future__ import annotations

import argparse
from typing import Any

from aiomr.settings import Options


def add_pool_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("-w", "--workers", type=int, metavar="N", help="default: one for each usable core")
    add("--worker-memory", metavar="SIZE", help="for each worker's shuffle (default: 256MiB)")
    add("--scratch", metavar="DIR", help="where temporary files go (default: the system's)")
    add("--worker-timeout", type=float, metavar="SECONDS", help="before a frozen worker is replaced (default: 60)")
    add("--backend", help="local (default), inline, or dask://host:port")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how the job runs").add_argument
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": None}
    add("-p", "--partitions", type=int, metavar="N", help="reduce tasks, and so parts (default: one for each worker)")
    add("--split-size", metavar="SIZE", help="input for each map task, such as 64MB")
    add("--combine", help="run the combiner (default: yes)", **switch)
    add("--shuffle-codec", metavar="CODEC", help="compress the data between map and reduce (default: none)")
    add("--speculation", help="back up and split slow tasks (default: yes)", **switch)
    add("--max-attempts", type=int, metavar="N", help="for each task (default: 4)")
    add("--task-timeout", type=float, metavar="SECONDS", help="with no progress, before a retry (default: 600)")
    add("--skip-bad-records", type=int, metavar="N", help="how many bad records to pass over (default: 0)")
    add("--concurrency", type=int, metavar="N", help="calls of an async function at once, in each worker (default: 32)")


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, as keywords for `run`."""
    given = {name: getattr(arguments, name, None) for name in Options.__annotations__}
    return {name: value for name, value in given.items() if value is not None}
