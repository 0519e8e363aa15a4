"""The variables that tell a script about its task, under Hadoop's names."""

from __future__ import annotations

import os
import re
import zlib

from aiomr.task_context import Context


def variable_name(property_name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", property_name)


def side_folder(task: Context) -> str:
    """Where Hadoop lets a script leave further files for the job's output."""
    return os.path.join(task.folder, "side-files")


def task_variables(task: Context) -> dict[str, str]:
    is_map = task.partition is None
    number = (task.split if is_map else task.partition) or 0
    job = f"local{zlib.crc32(os.fsencode(os.path.dirname(task.folder)))}_0001"  # attempts' folders lie in their job's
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
            ("mapreduce_map_input_file", "map_input_file", f"file:{os.path.abspath(task.path)}"),
            ("mapreduce_map_input_start", "map_input_start", start),
            ("mapreduce_map_input_length", "map_input_length", end - start),
        ]
    return {variable: str(value) for *variables, value in facts for variable in map(str, variables)}
