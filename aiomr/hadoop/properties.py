"""A job's configuration, in which a property's old and new names are one setting."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from collections.abc import Callable
from typing import TypeVar

from aiomr.checks import Number
from aiomr.errors import UsageError, brief
from aiomr.hadoop.configuration import read_configuration
from aiomr.hadoop.fields import separator_bytes

T = TypeVar("T")

_REFERENCE = re.compile(r"\$\{([^}$ ]+)\}")
_VARIABLE = re.compile(r"env\.(.*?)(?:(:?)-(.*))?")  # as in a shell: NAME, NAME-DEFAULT or NAME:-DEFAULT
_MOST_SUBSTITUTIONS = 20
# Java's system properties, to which a value may refer.
_SYSTEM: dict[str, Callable[[], str]] = {
    "user.name": getpass.getuser,
    "user.home": lambda: os.path.expanduser("~"),
    "user.dir": os.getcwd,
    "java.io.tmpdir": tempfile.gettempdir,
    "file.separator": lambda: os.sep,
    "path.separator": lambda: os.pathsep,
    "line.separator": lambda: os.linesep,
}

# Each property's default and its name in Hadoop 1. Properties that have neither are not listed.
_KNOWN: dict[str, tuple[str | None, str | None]] = {
    "dfs.blocksize": (None, "dfs.block.size"),
    "fs.defaultFS": (None, "fs.default.name"),
    "fs.local.block.size": ("33554432", None),
    "mapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs": ("false", None),
    "mapreduce.input.fileinputformat.input.dir.recursive": ("false", "mapred.input.dir.recursive"),
    "mapreduce.input.fileinputformat.inputdir": (None, "mapred.input.dir"),
    "mapreduce.input.fileinputformat.split.maxsize": (None, "mapred.max.split.size"),
    "mapreduce.input.fileinputformat.split.minsize": ("0", "mapred.min.split.size"),
    "mapreduce.input.keyvaluelinerecordreader.key.value.separator": ("\t", "key.value.separator.in.input.line"),
    "mapreduce.input.lineinputformat.linespermap": ("1", "mapred.line.input.format.linespermap"),
    "mapreduce.input.linerecordreader.line.maxlength": (None, "mapred.linerecordreader.maxlength"),
    "mapreduce.input.pathFilter.class": (None, "mapred.input.pathFilter.class"),
    "mapreduce.job.cache.archives": (None, "mapred.cache.archives"),
    "mapreduce.job.cache.files": (None, "mapred.cache.files"),
    "mapreduce.job.counters.max": ("120", "mapreduce.job.counters.limit"),
    "mapreduce.job.maps": ("1", "mapred.map.tasks"),
    "mapreduce.job.name": (None, "mapred.job.name"),
    "mapreduce.job.output.group.comparator.class": (None, "mapred.output.value.groupfn.class"),
    "mapreduce.job.output.key.comparator.class": (None, "mapred.output.key.comparator.class"),
    "mapreduce.job.priority": (None, "mapred.job.priority"),
    "mapreduce.job.queuename": ("default", "mapred.job.queue.name"),
    "mapreduce.job.reduces": ("1", "mapred.reduce.tasks"),
    "mapreduce.job.skip.outdir": (None, "mapred.skip.out.dir"),
    "mapreduce.job.speculative.minimum-allowed-tasks": ("10", None),
    "mapreduce.job.speculative.retry-after-no-speculate": ("1000", None),
    "mapreduce.job.speculative.retry-after-speculate": ("15000", None),
    "mapreduce.job.speculative.slowtaskthreshold": ("1.0", "mapred.speculative.execution.slowTaskThreshold"),
    "mapreduce.job.speculative.speculative-cap-running-tasks": ("0.1", "mapred.speculative.execution.speculativeCap"),
    "mapreduce.job.speculative.speculative-cap-total-tasks": ("0.01", None),
    "mapreduce.job.working.dir": (None, "mapred.working.dir"),
    "mapreduce.map.combine.minspills": ("3", "min.num.spills.for.combine"),
    "mapreduce.map.env": (None, "mapred.map.child.env"),
    "mapreduce.map.failures.maxpercent": ("0", "mapred.max.map.failures.percent"),
    "mapreduce.map.maxattempts": ("4", "mapred.map.max.attempts"),
    "mapreduce.map.output.compress": ("false", "mapred.compress.map.output"),
    "mapreduce.map.output.compress.codec": (
        "org.apache.hadoop.io.compress.DefaultCodec",
        "mapred.map.output.compression.codec",
    ),
    "mapreduce.map.output.key.field.separator": ("\t", "map.output.key.field.separator"),
    "mapreduce.map.skip.maxrecords": ("0", "mapred.skip.map.max.skip.records"),
    "mapreduce.map.speculative": ("true", "mapred.map.tasks.speculative.execution"),
    "mapreduce.output.fileoutputformat.compress": ("false", "mapred.output.compress"),
    "mapreduce.output.fileoutputformat.compress.codec": (
        "org.apache.hadoop.io.compress.DefaultCodec",
        "mapred.output.compression.codec",
    ),
    "mapreduce.output.fileoutputformat.compress.type": ("RECORD", "mapred.output.compression.type"),
    "mapreduce.output.fileoutputformat.outputdir": (None, "mapred.output.dir"),
    "mapreduce.output.textoutputformat.separator": ("\t", "mapred.textoutputformat.separator"),
    "mapreduce.partition.keycomparator.options": (None, "mapred.text.key.comparator.options"),
    "mapreduce.partition.keypartitioner.options": (None, "mapred.text.key.partitioner.options"),
    "mapreduce.reduce.env": (None, "mapred.reduce.child.env"),
    "mapreduce.reduce.failures.maxpercent": ("0", "mapred.max.reduce.failures.percent"),
    "mapreduce.reduce.maxattempts": ("4", "mapred.reduce.max.attempts"),
    "mapreduce.reduce.skip.maxgroups": ("0", "mapred.skip.reduce.max.skip.groups"),
    "mapreduce.reduce.speculative": ("true", "mapred.reduce.tasks.speculative.execution"),
    "mapreduce.task.io.sort.factor": ("10", "io.sort.factor"),
    "mapreduce.task.io.sort.mb": ("100", "io.sort.mb"),
    "mapreduce.task.skip.start.attempts": ("2", "mapred.skip.attempts.to.start.skipping"),
    "mapreduce.task.timeout": ("600000", "mapred.task.timeout"),
    "stream.map.input.field.separator": ("\t", None),
    "stream.map.output.field.separator": ("\t", None),
    "stream.non.zero.exit.is.failure": ("true", None),
    "stream.num.map.output.key.fields": ("1", None),
    "stream.num.reduce.output.key.fields": ("1", None),
    "stream.reduce.input.field.separator": ("\t", None),
    "stream.reduce.output.field.separator": ("\t", None),
    "stream.stderr.reporter.prefix": ("reporter:", None),
}
_NEW_NAMES = {old: new for new, (_, old) in _KNOWN.items() if old}
_DEFAULTS = {name: default for name, (default, _) in _KNOWN.items() if default is not None}


class Properties:
    """Hadoop's `Configuration`: text values by name, with defaults and `${name}` substitution."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._old_names: set[str] = set()  # those that were used
        self._final: set[str] = set()  # those that no later configuration file may change

    def __setitem__(self, name: str, value: str) -> None:
        if name in _NEW_NAMES:
            self._old_names.add(name)
        self._given[_NEW_NAMES.get(name, name)] = value

    def __contains__(self, name: str) -> bool:
        """Whether the user set the property. A default does not count."""
        return name in self._given

    def __getitem__(self, name: str) -> str:
        """The property's value with each `${name}` filled in, or an empty string if it has no value."""
        value = self._raw(name) or ""
        for _ in range(_MOST_SUBSTITUTIONS):
            known = (found for found in _REFERENCE.finditer(value) if self._resolve(found[1]) is not None)
            if (found := next(known, None)) is None:
                return value
            value = f"{value[: found.start()]}{self._resolve(found[1])}{value[found.end() :]}"
        raise UsageError(f"the property {name} takes too many ${{...}} substitutions. Does it refer to itself?")

    def _raw(self, name: str) -> str | None:
        name = _NEW_NAMES.get(name, name)
        return self._given.get(name, _DEFAULTS.get(name))

    def _resolve(self, name: str) -> str | None:
        """The text that `${name}` stands for, or None if the name is unknown."""
        if variable := _VARIABLE.fullmatch(name):
            value, default = os.environ.get(variable[1]), variable[3]
            return (value or default) if variable[2] else os.environ.get(variable[1], default)
        return _SYSTEM[name]() if name in _SYSTEM else self._raw(name)

    def assign(self, assignment: str) -> None:
        """Set a property from the NAME=VALUE that follows -D."""
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"{brief(assignment)} sets no property. Write NAME=VALUE, in quotes if it holds a space")
        self[name.strip()] = value

    def load(self, path: str) -> None:
        """Read a configuration file. What an earlier entry has marked as final stays as it is."""
        for name, value, is_final in read_configuration(path):
            if value is not None and _NEW_NAMES.get(name, name) not in self._final:
                self[name] = value
            if is_final:
                self._final.add(_NEW_NAMES.get(name, name))

    def flag(self, name: str) -> bool:
        """Read a property as true or false. As in Hadoop, an empty value stands for the default."""
        default = _DEFAULTS.get(name, "")
        return self._parsed(name, lambda text: bool(("false", "true").index(text.lower() or default)), "true or false")

    def separator(self, name: str) -> str:
        separator_bytes(value := self[name], name)
        return value

    def integer(self, name: str, least: int = 0) -> int:
        number: int = Number(least, is_whole=True).check(name, self._parsed(name, int, "a whole number"))
        return number

    def number(self, name: str) -> float:
        return self._parsed(name, float, "a number")

    def _parsed(self, name: str, parse: Callable[[str], T], kind: str) -> T:
        try:
            return parse(self[name].strip())
        except ValueError:
            raise UsageError(f"{name} must be {kind}, not {brief(self[name])}") from None

    def names(self) -> list[str]:
        """The name of every property that has a value, and any old names that the user wrote."""
        return [*_DEFAULTS, *self._old_names, *self._given]
