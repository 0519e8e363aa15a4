"""Turns Hadoop's properties into aiomr's run settings, and refuses the properties that aiomr cannot honour."""

from __future__ import annotations

from typing import Any

from aiomr.codecs.hadoop import CODEC_FOR_CLASS
from aiomr.errors import UsageError
from aiomr.hadoop.properties import Properties
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import RunOptions

# aiomr does not implement these properties, and ignoring one would change the result. The listed values are harmless.
_UNSUPPORTED = {
    "mapreduce.map.failures.maxpercent": ["0"],
    "mapreduce.reduce.failures.maxpercent": ["0"],
    "mapreduce.fileoutputcommitter.marksuccessfuljobs": ["true"],
    "mapreduce.input.linerecordreader.line.maxlength": [str(2**31 - 1)],
    "mapreduce.input.pathFilter.class": [],
    "mapred.combiner.class": [],
    "mapred.mapper.new-api": ["false"],
    "mapred.reducer.new-api": ["false"],
    "mapred.map.runner.class": ["org.apache.hadoop.mapred.MapRunner", "org.apache.hadoop.streaming.PipeMapRunner"],
    "mapred.output.committer.class": ["org.apache.hadoop.mapred.FileOutputCommitter"],
    "mapreduce.job.working.dir": [],
    "aggregator.descriptor.num": ["0"],
    "aggregate.max.num.unique.values": [],
    "stream.minRecWrittenToEnableSkip_": [],
    "stream.recordreader.class": [],
    "stream.io.identifier.resolver.class": [],
    **{f"stream.{stage}.{side}": ["text"] for stage in ("map", "reduce") for side in ("input", "output")},
}
_SPECULATIVE = "mapreduce.job.speculative."


def refuse_unsupported(properties: Properties) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if name in properties and properties[name].strip().lower() not in ["", *map(str.lower, harmless)]:
            raise UsageError(f"{name}={properties[name]} is not supported, and would change the result. Leave it out")
    for codec in properties["io.compression.codecs"].replace(",", " ").split():
        if codec not in CODEC_FOR_CLASS:
            raise UsageError(f"the codec {codec} is not supported. Take it out of io.compression.codecs")


def codec_for(properties: Properties, switch: str) -> str | None:
    """Return aiomr's name for the codec in the property `<switch>.codec`, or None if the property `switch` is off."""
    if not properties.flag(switch):
        return None
    if (name := properties[f"{switch}.codec"].strip()) not in CODEC_FOR_CLASS:
        raise UsageError(
            f"the codec {name} is not supported. Set {switch}.codec to one of {', '.join(CODEC_FOR_CLASS)}"
        )
    return CODEC_FOR_CLASS[name]


def run_options(properties: Properties) -> RunOptions:
    attempts = [name for stage in ("map", "reduce") if (name := f"mapreduce.{stage}.maxattempts") in properties]
    return {
        "partitions": properties.integer("mapreduce.job.reduces") or None,
        "shuffle_codec": codec_for(properties, "mapreduce.map.output.compress"),
        "speculation": _speculation(properties),
        "max_attempts": max(properties.integer(name, least=1) for name in attempts or ["mapreduce.map.maxattempts"]),
        "task_timeout": properties.integer("mapreduce.task.timeout") / 1000 or None,
    }


def _speculation(properties: Properties) -> Speculation:
    """Read the properties for backups. Hadoop's defaults suit tasks that take minutes, so aiomr's defaults are used."""

    def seconds(name: str) -> float:
        return properties.integer(name) / 1000

    readers = {
        "maps": ("mapreduce.map.speculative", properties.flag),
        "reduces": ("mapreduce.reduce.speculative", properties.flag),
        "cap_running": (_SPECULATIVE + "speculative-cap-running-tasks", properties.number),
        "cap_total": (_SPECULATIVE + "speculative-cap-total-tasks", properties.number),
        "min_backups": (_SPECULATIVE + "minimum-allowed-tasks", properties.integer),
        "wait_after_backup": (_SPECULATIVE + "retry-after-speculate", seconds),
        "wait_after_none": (_SPECULATIVE + "retry-after-no-speculate", seconds),
    }
    given: dict[str, Any] = {setting: read(name) for setting, (name, read) in readers.items() if name in properties}
    return Speculation(split=False, **given)
