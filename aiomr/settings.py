"""The settings of a run and of a pool, such as `partitions` and `workers`.

Each is declared once, as a field of `RunSettings` or `PoolSettings`. Its default, its check, its entry in `help()` and
its command-line flag all follow from that field. A type checker can learn keywords only from a TypedDict, so
`RunOptions` and `PoolOptions` repeat the bare names, with the types that a caller may pass.
"""

from __future__ import annotations

import difflib
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Protocol, Self, TypedDict, TypeVar

from aiomr import codecs, system
from aiomr.checks import COUNT, POSITIVE, POSITIVE_COUNT, Number
from aiomr.errors import UsageError, brief
from aiomr.faults import Fault
from aiomr.formats.base import Format
from aiomr.history import Progress
from aiomr.scheduler.speculation import Speculation
from aiomr.sizes import parse_size
from aiomr.storage.places import local_path

T = TypeVar("T")


# Checks. Each returns the value in the form that aiomr uses, or raises a ValueError that says what to give.


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give True or False")
    return value


def _output(value: Any) -> Any:
    if not isinstance(value, Format) and not os.fspath(value):
        raise ValueError("name a folder")
    return value


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("give some text")
    return value


def _codec(name: Any) -> str:
    if name != "none":
        codecs.get(name)
    return str(name)


def _speculation(value: Any) -> Speculation:
    if isinstance(value, bool):
        return Speculation(maps=value, reduces=value, split=value)
    if not isinstance(value, Speculation):
        raise ValueError("give True, False or aiomr.Speculation(...)")
    return value


def _faults(value: Any) -> tuple[Fault, ...]:
    faults = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(fault, Fault) for fault in faults):
        raise ValueError("give faults from aiomr.faults, such as Crash(task='map-0')")
    return faults


def _progress(value: Any) -> Any:
    return value if callable(value) else _boolean(value)


def _memory(value: Any) -> int:
    if (size := parse_size(value)) < 64 << 10:
        raise ValueError('a worker needs at least 64KiB. Give a unit, as in "256MiB"')
    return size


def _scratch(path: Any) -> str:
    return os.path.abspath(local_path(os.fspath(path) or os.curdir, "scratch folder"))


def _checkpoint(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"checkpoint must name a folder, as in checkpoint='saved', not {path!r}")
    return os.path.abspath(local_path(os.fspath(path), "checkpoint folder"))


def _backend(value: Any) -> Any:
    is_client = any(cls.__name__ == "Client" for cls in type(value).__mro__)  # distributed is slow to import
    if not is_client and not re.fullmatch("local|inline|dask://.+", value):
        raise ValueError('give "local", "inline", "dask://host:port" or a distributed.Client')
    return value


def _start_method(value: Any) -> str:
    if value not in ("forkserver", "spawn"):
        raise ValueError('give "forkserver" or "spawn"')
    return str(value)


# Declarations


class Setting(NamedTuple):
    """The declaration of one setting."""

    default: Any  # as a caller would write it
    check: Number | Callable[[Any], Any]
    help: str  # one sentence, which serves both help() and --help
    unset: str = ""  # what a default of None means, such as "one for each worker"
    metavar: str = ""  # the flag's placeholder, such as SIZE. A number or a bool needs none
    short: str = ""  # a second, one-letter flag
    has_flag: bool = True
    for_none: Any = None  # the value that None stands for, if that is not the default

    def parse(self, name: str, value: Any) -> Any:
        """Check a value that a caller gave, and return it in the form that aiomr uses."""
        if value is None and (value := self.for_none or self.default) is None:
            return None
        if isinstance(self.check, Number):
            return self.check.check(name, value)
        try:
            return self.check(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name}={brief(value)} will not do: {error}") from None


def _setting(default: Any, check: Number | Callable[[Any], Any], help: str, **details: Any) -> Any:
    """A dataclass field that carries a `Setting`, whose other fields are the `details`."""
    setting = Setting(default, check, help, **details)
    return field(default=None if default is None else setting.parse("", default), metadata={"setting": setting})


def _timeout(default: float, help: str) -> Any:
    return _setting(default, POSITIVE, help, metavar="SECONDS", for_none=math.inf)


@dataclass(frozen=True)
class _Settings:
    @classmethod
    def declared(cls) -> dict[str, Setting]:
        return {each.name: each.metadata["setting"] for each in fields(cls)}

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Check a caller's keywords, and fill in the defaults."""
        own = cls.declared()
        for name in options:
            if name not in SETTINGS:
                close = difflib.get_close_matches(name, SETTINGS, 1)
                raise UsageError(f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
            if name not in own:
                owner = "Pool(...)" if cls is RunSettings else "a run"
                raise UsageError(f"{name}= is a setting of {owner}; pass it there")
        return cls(**{name: own[name].parse(name, value) for name, value in options.items()})


@dataclass(frozen=True)
class RunSettings(_Settings):
    """The checked settings of one run."""

    output: str | os.PathLike[str] | Format | None = _setting(
        None, _output, 'A new folder, or a format such as csv("out").', unset="the Result keeps the pairs"
    )
    overwrite: bool = _setting(False, _boolean, "Replace an earlier job's output, if this job succeeds.")
    checkpoint: str | None = _setting(
        None,
        _checkpoint,
        "A folder that keeps finished work, so that the same run made again does only the rest.",
        unset="none is kept",
        metavar="DIR",
    )
    limit: int | None = _setting(None, COUNT, "Read only this many records of each source.", unset="all of them")
    partitions: int | None = _setting(
        None,
        Number(1, 65_535, is_whole=True),
        "The number of reduce tasks, and so of output files.",
        unset="one for each worker",
        short="-p",
    )
    split_size: int | None = _setting(
        None,
        parse_size,
        "The input of each map task: bytes, as in 64MB, or items of an iterable.",
        unset="an even share for each worker, up to 64MiB",
        metavar="SIZE",
    )
    combine: bool = _setting(True, _boolean, "Whether combiners run.")
    shuffle_codec: str = _setting(
        "none", _codec, "Compression for the temporary files between map and reduce, such as lz4.", metavar="CODEC"
    )
    speculation: Speculation = _setting(True, _speculation, "Whether slow tasks are backed up and split.")
    max_attempts: int = _setting(4, POSITIVE_COUNT, "How many times a task is tried before the job fails.")
    task_timeout: float = _timeout(600, "How many seconds an attempt may make no progress before it is redone.")
    skip_bad_records: int = _setting(0, COUNT, "How many records the mapper or the reader may fail on.")
    concurrency: int = _setting(32, POSITIVE_COUNT, "How many async calls each worker makes at once.")
    name: str | None = _setting(
        None, _name, "What logs, reports and status() call the job.", unset="its functions' names", metavar="NAME"
    )
    priority: float = _setting(
        0, Number(-1e9, 1e9), "A job gets workers before those of a lower priority do.", has_flag=False
    )
    max_workers: int | None = _setting(
        None, POSITIVE_COUNT, "The most workers that the job may use at once.", unset="all of them", has_flag=False
    )
    memory_limit: int | None = _setting(
        None,
        parse_size,
        "The resident size at which a worker is killed and the job fails, as in 2GiB.",
        unset="no limit",
        metavar="SIZE",
    )
    faults: tuple[Fault, ...] = _setting((), _faults, "Faults to inject, from aiomr.faults.", has_flag=False)
    progress: bool | Callable[[Progress], object] = _setting(
        False, _progress, "True shows a bar. A function gets a Progress ten times a second.", has_flag=False
    )


@dataclass(frozen=True)
class PoolSettings(_Settings):
    """The checked settings of a pool."""

    workers: int | None = _setting(
        None,
        Number(1, 1024, is_whole=True),
        "The number of worker processes.",
        unset="one for each usable core",
        short="-w",
    )
    worker_memory: int = _setting("256MiB", _memory, "The memory for each worker's shuffle.", metavar="SIZE")
    scratch: str | None = _setting(
        None, _scratch, "The folder for temporary files.", unset="the system's temporary folder", metavar="DIR"
    )
    worker_timeout: float = _timeout(60, "How many seconds a worker may be frozen before it is replaced.")
    backend: Any = _setting("local", _backend, "Where tasks run: local, inline, or a Dask cluster (dask://host:port).")
    start_method: str = _setting(
        "forkserver",
        _start_method,
        "How workers start: forkserver forks them from a template process on Linux, and spawn starts each anew.",
    )

    @property
    def local_workers(self) -> int:
        return self.workers or system.usable_cores()


SETTINGS = RunSettings.declared() | PoolSettings.declared()


# The keywords, for type checkers and editors. A test checks that they match the declarations.


class RunOptions(TypedDict, total=False):
    """The keywords of `Pool.run`, `Pool.submit`, `Pool.stream` and their blocking twins."""

    output: str | os.PathLike[str] | Format | None
    overwrite: bool
    checkpoint: str | os.PathLike[str] | None
    limit: int | None
    partitions: int | None
    split_size: int | str | None
    combine: bool
    shuffle_codec: str | None
    speculation: bool | Speculation
    max_attempts: int
    task_timeout: float | None
    skip_bad_records: int
    concurrency: int
    name: str | None
    priority: float
    max_workers: int | None
    memory_limit: int | str | None
    faults: Fault | Sequence[Fault] | None
    progress: bool | Callable[[Progress], object] | None


class DaskClient(Protocol):
    """Stands for `distributed.Client`, which need not be installed."""

    def scheduler_info(self) -> Any: ...


class PoolOptions(TypedDict, total=False):
    """The keywords of `Pool`."""

    workers: int | None
    worker_memory: int | str
    scratch: str | os.PathLike[str] | None
    worker_timeout: float | None
    backend: str | DaskClient
    start_method: Literal["forkserver", "spawn"]


class Options(RunOptions, PoolOptions, total=False):
    """The keywords of `run` and `run_sync`, which make a pool of their own."""


def divide(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the keywords that are for the pool from the rest."""
    for_pool = {name: value for name, value in options.items() if name in PoolSettings.declared()}
    return for_pool, {name: value for name, value in options.items() if name not in for_pool}


def describe(options: type) -> str:
    """List each setting of `RunOptions`, `PoolOptions` or `Options`, with its default and its meaning."""
    lines = ["Settings:"]
    for name in options.__annotations__:
        setting = SETTINGS[name]
        note = " (None for no limit)" if setting.for_none == math.inf else setting.unset and f" ({setting.unset})"
        lines += [f"    {name}={setting.default!r}{note}", f"        {setting.help}"]
    return "\n".join(lines)


def documents(options: type) -> Callable[[T], T]:
    """A decorator that adds `describe(options)` to the docstring of a function or class."""

    def add(target: T) -> T:
        target.__doc__ = f"{inspect.cleandoc(target.__doc__ or '')}\n\n{describe(options)}".lstrip()
        return target

    return add
