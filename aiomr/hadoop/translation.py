"""Translates a Hadoop Streaming command line into a Job, its source, and the settings to run it with."""

from __future__ import annotations

import os
import re
import shutil
from typing import NamedTuple

from aiomr.errors import UsageError
from aiomr.formats.base import Format
from aiomr.formats.sequencefile.format import sequencefile
from aiomr.hadoop import inputs, settings
from aiomr.hadoop.aggregate import aggregate
from aiomr.hadoop.arguments import Arguments
from aiomr.hadoop.command.cache import DistributedCache
from aiomr.hadoop.command.environment import job_variables
from aiomr.hadoop.command.launching import split_command
from aiomr.hadoop.command.program import Command
from aiomr.hadoop.command.repeats import CountingMapper, RepeatingReducer
from aiomr.hadoop.hashing import HashPartitioner
from aiomr.hadoop.keyfields import KeyFields
from aiomr.hadoop.outputs import LazyOutputFormat, TextOutputFormat
from aiomr.hadoop.paths import local_path, path_or_url, split_list
from aiomr.hadoop.properties import Properties
from aiomr.hadoop.s3a import storage_options
from aiomr.hadoop.sequences import SequenceFileInputFormat
from aiomr.job import Job, KeyColumns, Reducer, identity
from aiomr.settings import RunOptions
from aiomr.storage.access import Storage
from aiomr.storage.urls import shown

_MAPRED, _LIB = "org.apache.hadoop.mapred.", "org.apache.hadoop.mapred.lib."
_JAVA_CLASS = re.compile(r"(?:[a-z_][a-z0-9_]*\.){2,}[A-Z][\w$]*")
_KEY_FIELD_COMPARATORS = [
    _LIB + "KeyFieldBasedComparator",
    "org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator",
]
_TEXT_COMPARATOR = "org.apache.hadoop.io.Text$Comparator"
_INPUTS = "mapreduce.input.fileinputformat.inputdir"
_COMPRESS = "mapreduce.output.fileoutputformat.compress"


class Translation(NamedTuple):
    job: Job
    source: inputs.InputFormat
    options: RunOptions


def translate(arguments: Arguments) -> Translation:
    properties = arguments.properties
    for required in ("input", "output"):
        if not arguments.options[required]:
            raise UsageError(f"-{required} is missing. For the options, see aiomr streaming -help")
        if not all(map(split_list, arguments.options[required])):
            raise UsageError(f"-{required} is empty. Give it a path; if that comes from a variable, is it set?")
    _refuse_unsupported(arguments)
    if reduces := "0" if arguments.first("reducer") == "NONE" else arguments.first("numReduceTasks"):
        properties["mapreduce.job.reduces"] = reduces
    # Hadoop adds each -input to the paths that the configuration names.
    patterns = [each for listed in (properties[_INPUTS], *arguments.options["input"]) for each in split_list(listed)]
    properties[_INPUTS] = ",".join(map(_uri, patterns))
    properties["mapreduce.output.fileoutputformat.outputdir"] = _uri(arguments.options["output"][0])
    source = _source(arguments, patterns)
    has_offsets_as_keys = source.has_offsets_as_keys and not _command_text(arguments, "mapper")
    job, output = _job(arguments, has_offsets_as_keys), _output(arguments, has_offsets_as_keys)
    return Translation(job, source, {**settings.run_options(properties), "output": output})


def _refuse_unsupported(arguments: Arguments) -> None:
    settings.refuse_unsupported(arguments.properties)
    if reader := arguments.first("inputreader"):
        raise UsageError(f"-inputreader {reader} is not supported. Use -D textinputformat.record.delimiter=...")
    if (encoding := arguments.first("io") or "text").lower() != "text":
        raise UsageError(f"-io {encoding} is not supported: scripts read and print lines of text")
    for system in [*arguments.options["fs"], *arguments.options["dfs"], arguments.properties["fs.defaultFS"]]:
        is_host = system.strip() not in ("", "local") and "/" not in system  # Hadoop takes a bare name for HDFS
        local_path("hdfs://" * is_host + system.strip(), UsageError)


def _known_class(option: str, given: str, known: list[str]) -> str:
    """Return the short name of a Java class, which may be given with or without its package. Refuse an unknown one."""
    given = given.strip()
    for name in known:
        if given in (name, short := name.rpartition(".")[2]):
            return short
    raise UsageError(f"{option} {given} is not supported. Choose from {', '.join(known)}")


# Input and output


def _source(arguments: Arguments, patterns: list[str]) -> inputs.InputFormat:
    names = ["TextInputFormat", "KeyValueTextInputFormat", "lib.NLineInputFormat"]
    names += ["SequenceFileAsTextInputFormat", "SequenceFileInputFormat"]
    known = [_MAPRED + name for name in names]
    name = _known_class("-inputformat", arguments.first("inputformat") or "TextInputFormat", known)
    if name.startswith("SequenceFile"):
        return SequenceFileInputFormat(patterns, arguments.properties, as_text="AsText" in name)
    source: inputs.InputFormat = getattr(inputs, name)(patterns, arguments.properties)
    return source


def _output(arguments: Arguments, has_offsets_as_keys: bool) -> Format:
    properties, path = arguments.properties, path_or_url(arguments.options["output"][0], UsageError)
    known = [_MAPRED + "TextOutputFormat", _MAPRED + "SequenceFileOutputFormat"]
    name = _known_class("-outputformat", arguments.first("outputformat") or "TextOutputFormat", known)
    codec = settings.codec_for(properties, _COMPRESS)
    output: Format
    if name == "TextOutputFormat":
        output = TextOutputFormat(path, properties["mapreduce.output.textoutputformat.separator"], codec)
    else:
        output = sequencefile(
            path,
            key_class="LongWritable" if has_offsets_as_keys else "Text",
            value_class="Text",
            codec=codec and codec.removeprefix("hadoop-"),  # a SequenceFile's codecs always use Hadoop's framing
            compression=codec and properties[_COMPRESS + ".type"].strip(),
        )
    output = LazyOutputFormat(output) if arguments.options["lazyOutput"] else output
    output.storage = Storage(storage_options(properties))
    output.paths = [output.storage.admit(path)]
    return output


def _uri(path: str) -> str:
    return shown(path) if ":/" in path else f"file:{os.path.abspath(path)}"


# The job


def _job(arguments: Arguments, has_offsets_as_keys: bool) -> Job:
    properties = arguments.properties
    if not properties.integer("mapreduce.job.reduces"):
        return Job(_command(arguments, "mapper", Command) or inputs.IdentityMapper())
    is_aggregate = (arguments.first("reducer") or "").lower() == "aggregate"
    counts_repeats = _command_text(arguments, "mapper") and _command_text(arguments, "reducer") and not is_aggregate
    mapping, reducing = (CountingMapper, RepeatingReducer) if counts_repeats else (Command, Command)
    mapper = _command(arguments, "mapper", mapping) or inputs.IdentityMapper()
    reducer: Reducer = aggregate if is_aggregate else _command(arguments, "reducer", reducing) or identity
    combiner = None if is_aggregate else _command(arguments, "combiner", reducing)
    partitioner, sort_key = _partitioner(arguments), _comparator(properties)
    if has_offsets_as_keys and (reducer is not identity or combiner or sort_key):
        raise UsageError(
            "with no -mapper, or IdentityMapper, the keys are byte offsets, which Hadoop cannot pass to a reducer "
            "command or a comparator. To pass the lines on as they are, use -mapper cat"
        )
    return Job(mapper, reducer, combiner=combiner, partitioner=partitioner, sort_key=sort_key)


def _command_text(arguments: Arguments, role: str) -> str | None:
    """The command given as the mapper, combiner or reducer (the `role`), or None if pairs pass through unchanged."""
    line, identity_class = arguments.first(role), _LIB + ("IdentityMapper" if role == "mapper" else "IdentityReducer")
    if line is None and (named := arguments.properties[f"mapred.{role}.class"].strip()) not in ("", identity_class):
        raise UsageError(f"mapred.{role}.class={named} is not supported. Give a command with -{role}")
    if line is None or line == identity_class:
        return None
    if _JAVA_CLASS.fullmatch(line) and not os.path.exists(line):
        raise UsageError(f"-{role} {line} is a Java class. Give a command, or {identity_class}")
    return line


def _command(arguments: Arguments, role: str, kind: type[Command]) -> Command | None:
    if (line := _command_text(arguments, role)) is None:
        return None
    properties = arguments.properties
    stage = "map" if role == "mapper" else "reduce"  # a combiner is a reducer to Hadoop
    files, archives = _shipped(arguments, "files", "cacheFile"), _shipped(arguments, "archives", "cacheArchive")
    files += arguments.options["file"]
    cache = DistributedCache.parse(files, archives)
    return kind(
        line,
        separator=properties.separator(f"stream.{stage}.output.field.separator"),
        key_fields=max(properties.integer(f"stream.num.{stage}.output.key.fields"), 1),
        input_separator=properties.separator(f"stream.{stage}.input.field.separator"),
        env=job_variables(properties, "reduce" if role == "reducer" else "map") | arguments.variables,
        files=files + [name for name in _mentioned(line) if name not in cache.files | cache.archives],
        archives=archives,
        check=properties.flag("stream.non.zero.exit.is.failure"),
        reporter_prefix=properties["stream.stderr.reporter.prefix"],
    )


def _shipped(arguments: Arguments, generic: str, old: str) -> list[str]:
    """Collect the files or the archives to ship, from the generic option, its old form and the properties."""
    lists = [
        arguments.first(generic) or arguments.properties[f"tmp{generic}"],
        *arguments.options[old],
        arguments.properties[f"mapreduce.job.cache.{generic}"],
    ]
    return [path for listed in lists for path in listed.split(",") if path]


def _mentioned(line: str) -> list[str]:
    """The files and folders of the current folder that a command names. Hadoop's local mode needs no -files there."""
    words = split_command(line)
    if words and os.sep not in words[0] and shutil.which(words[0]):
        del words[0]
    tops = (os.path.normpath(word).partition(os.sep)[0] for word in words if os.path.exists(word))
    return [top for top in tops if top not in ("", os.curdir, os.pardir)]


def _partitioner(arguments: Arguments) -> KeyColumns:
    properties = arguments.properties
    given = arguments.first("partitioner") or properties["mapred.partitioner.class"] or "HashPartitioner"
    known = [_LIB + "HashPartitioner", _LIB + "KeyFieldBasedPartitioner"]
    if _known_class("-partitioner", given, known) == "HashPartitioner":
        return HashPartitioner()
    if "num.key.fields.for.partition" in properties:
        count = properties.integer("num.key.fields.for.partition")
        return _key_fields(properties, f"-k1,{count}" if count else "")
    return _key_fields(properties, properties["mapreduce.partition.keypartitioner.options"])


def _comparator(properties: Properties) -> KeyFields | None:
    def is_by_fields(name: str) -> bool:
        known = [*_KEY_FIELD_COMPARATORS, _TEXT_COMPARATOR]
        return _known_class(name, properties[name] or _TEXT_COMPARATOR, known) == "KeyFieldBasedComparator"

    is_by_fields("mapreduce.job.output.group.comparator.class")  # only checked: a script is not told of groups
    if is_by_fields("mapreduce.job.output.key.comparator.class"):
        return _key_fields(properties, properties["mapreduce.partition.keycomparator.options"])
    return None


def _key_fields(properties: Properties, options: str) -> KeyFields:
    return KeyFields(options, properties.separator("mapreduce.map.output.key.field.separator"))
