"""How a job runs. No setting changes the pairs that it yields."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from aiomr import codecs, system
from aiomr.errors import UsageError, brief
from aiomr.faults import Fault
from aiomr.formats.base import Format
from aiomr.history import Progress
from aiomr.scheduler.speculation import Speculation
from aiomr.sizes import parse_size
from aiomr.storage.places import local_path

MOST_PARTITIONS = 65_535
LEAST_MEMORY = 64 * 1024


class RunOptions(TypedDict, total=False):
    """The keywords of `run`, `run_sync` and `submit`. `RunSettings` has the defaults."""

    output: str | os.PathLike[str] | Format | None
    overwrite: bool
    partitions: int | None
    split_size: int | str | None
    combine: bool
    shuffle_codec: str | None
    speculation: bool | Speculation
    max_attempts: int
    task_timeout: float | None
    skip_bad_records: int
    concurrency: int
    faults: Fault | Sequence[Fault] | None
    progress: bool | Callable[[Progress], object] | None


class PoolOptions(TypedDict, total=False):
    """The keywords of `Pool`. `PoolSettings` has the defaults."""

    workers: int | None
    worker_memory: int | str
    scratch: str | os.PathLike[str] | None
    worker_timeout: float | None
    backend: Any


class Options(RunOptions, PoolOptions, total=False):
    pass


@dataclass(frozen=True)
class RunSettings:
    output: str | os.PathLike[str] | Format | None = None
    overwrite: bool = False
    partitions: int | None = None  # None: one for each worker
    split_size: int | None = None  # None: an even share for each worker
    combine: bool = True
    shuffle_codec: str = "none"
    speculation: Speculation = Speculation()  # noqa: RUF009 - it is frozen
    max_attempts: int = 4
    task_timeout: float = 600
    skip_bad_records: int = 0
    concurrency: int = 32
    faults: tuple[Fault, ...] = ()
    progress: bool | Callable[[Progress], object] = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        return cls(**_parse(cls, options))


@dataclass(frozen=True)
class PoolSettings:
    workers: int | None = None  # None: the back end decides
    worker_memory: int = 256 << 20
    scratch: str | None = None
    worker_timeout: float = 60
    backend: Any = "local"

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        return cls(**_parse(cls, options))

    @property
    def local_workers(self) -> int:
        return self.workers or system.usable_cores()


def divide(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are for the pool, and the rest."""
    for_pool = {name: value for name, value in options.items() if name in PoolOptions.__annotations__}
    return for_pool, {name: value for name, value in options.items() if name not in for_pool}


def _parse(cls: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    known = [field.name for field in fields(cls)]
    parsed = {}
    for name, value in options.items():
        if name not in known:
            if name in Options.__annotations__:
                raise UsageError(
                    f"{name}= is a setting of {'Pool(...)' if cls is RunSettings else 'a run'}; pass it there"
                )
            close = difflib.get_close_matches(name, Options.__annotations__, 1)
            raise UsageError(f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if value is None and name.endswith("_timeout"):
            parsed[name] = math.inf
        elif value is not None:
            try:
                parsed[name] = _PARSERS[name](value)
            except (TypeError, ValueError) as error:
                raise UsageError(f"{name}={brief(value)} will not do: {error}") from None
    return parsed


def _whole(least: int, most: float = math.inf) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
            raise ValueError(f"give a whole number from {least} " + ("up" if most == math.inf else f"to {most}"))
        return int(value)

    return parse


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError("give a positive number of seconds, or None for no limit")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give True or False")
    return value


def _memory(value: Any) -> int:
    if (size := parse_size(value)) < LEAST_MEMORY:
        raise ValueError('a worker needs at least 64KiB. Give a unit, as in "256MiB"')
    return size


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


def _output(value: Any) -> Any:
    if not isinstance(value, Format) and not os.fspath(value):
        raise ValueError("name a folder")
    return value


def _backend(value: Any) -> Any:
    is_client = any(cls.__name__ == "Client" for cls in type(value).__mro__)
    if not is_client and not re.fullmatch("local|inline|dask://.+", value):
        raise ValueError('give "local", "inline", "dask://host:port" or a distributed.Client')
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "output": _output,
    "overwrite": _flag,
    "partitions": _whole(1, MOST_PARTITIONS),
    "split_size": parse_size,
    "combine": _flag,
    "shuffle_codec": _codec,
    "speculation": _speculation,
    "max_attempts": _whole(1),
    "task_timeout": _seconds,
    "skip_bad_records": _whole(0),
    "concurrency": _whole(1),
    "faults": _faults,
    "progress": lambda value: value if callable(value) else _flag(value),
    "workers": _whole(1, 1024),
    "worker_memory": _memory,
    "scratch": lambda path: os.path.abspath(local_path(os.fspath(path) or os.curdir, "scratch folder")),
    "worker_timeout": _seconds,
    "backend": _backend,
}
