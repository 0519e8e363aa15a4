"""The environment variables that tell a script about its job and its task, under Hadoop's names."""

from __future__ import annotations

import os
import re
import zlib
from collections import defaultdict
from itertools import filterfalse
from string import Template

from aiomr.errors import UsageError
from aiomr.hadoop.properties import Properties
from aiomr.hadoop.s3a import is_secret
from aiomr.sizes import format_size
from aiomr.storage.urls import is_url
from aiomr.task_context import Context

_LONGEST_VARIABLE = (128 << 10) - 2  # Linux's limit for a name and its value
_TRUNCATE = "stream.jobconf.truncate.limit"
_INPUT_LISTS = ("mapreduce.input.fileinputformat.inputdir", "mapred.input.dir")
_ASSIGNMENT = re.compile(r"(?:^|,)\s*([A-Za-z_]\w*)=((?:(?!,\s*[A-Za-z_]\w*=).)*)", re.DOTALL)


def _variable_name(property_name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", property_name)


def job_variables(properties: Properties, stage: str) -> dict[str, str]:
    """The variables that the properties give to every script of the "map" or the "reduce" stage."""
    limit = properties.integer(_TRUNCATE, least=-1) if _TRUNCATE in properties else -1
    variables = _container_variables(properties, stage)
    for name in filterfalse(is_secret, properties.names()):
        value = properties[name] if limit < 0 else properties[name][:limit]
        if len(os.fsencode(name + value)) <= _LONGEST_VARIABLE:
            variables[_variable_name(name)] = value
        elif name not in _INPUT_LISTS:  # a long input list is left out: cut short, it would pass for the whole
            raise UsageError(
                f"the property {name} is longer than {format_size(128 << 10)}, so it cannot be passed to a script. "
                f"Ship it as a file with -files, or cut it short with -D {_TRUNCATE}=20000"
            )
    return variables


def _container_variables(properties: Properties, stage: str) -> dict[str, str]:
    """The variables set by `mapreduce.STAGE.env` (a list such as A=1,B=$HOME) and `mapreduce.STAGE.env.NAME`."""
    listing = own if (own := f"mapreduce.{stage}.env") in properties else "mapred.child.env"
    given = dict(_ASSIGNMENT.findall(properties[listing]))
    given |= {name[len(own) + 1 :]: properties[name] for name in properties.names() if name.startswith(own + ".")}
    known = defaultdict(str, os.environ)
    return {name: Template(value).safe_substitute(known) for name, value in given.items()}


def side_folder(task: Context) -> str:
    """Where Hadoop lets a script leave further files for the job's output."""
    return os.path.join(task.folder, "side-files")


def task_variables(task: Context) -> dict[str, str]:
    """The variables that describe one attempt, each under its new and its old name."""
    is_map = task.partition is None
    number = (task.split if is_map else task.partition) or 0
    job = f"local{zlib.crc32(os.fsencode(os.path.dirname(task.folder)))}_0001"  # the parent folder is the job's
    name = f"{job}_{'m' if is_map else 'r'}_{number:06}"
    facts: list[tuple[str, str, object]] = [
        ("mapreduce_job_id", "mapred_job_id", f"job_{job}"),
        ("mapreduce_job_reduces", "mapred_reduce_tasks", task.partitions),
        ("mapreduce_task_id", "mapred_tip_id", f"task_{name}"),
        ("mapreduce_task_attempt_id", "mapred_task_id", f"attempt_{name}_{task.attempt}"),
        ("mapreduce_task_partition", "mapred_task_partition", number),
        ("mapreduce_task_ismap", "mapred_task_is_map", str(is_map).lower()),
        ("mapreduce_task_output_dir", "mapred_work_output_dir", f"file:{side_folder(task)}"),
    ]
    if task.path and task.span:
        start, end = task.span
        facts += [
            (
                "mapreduce_map_input_file",
                "map_input_file",
                task.path if is_url(task.path) else f"file:{os.path.abspath(task.path)}",
            ),
            ("mapreduce_map_input_start", "map_input_start", start),
            ("mapreduce_map_input_length", "map_input_length", end - start),
        ]
    return {variable: str(value) for new, old, value in facts for variable in (new, old)}
