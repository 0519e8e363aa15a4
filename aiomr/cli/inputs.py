"""The flags that name a job's input, and the source that they stand for."""

from __future__ import annotations

import argparse
import inspect
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import aiomr
from aiomr.errors import UsageError
from aiomr.formats.base import Format
from aiomr.job import Chainable
from aiomr.steps import fuse
from aiomr.storage.scratch import Scratch

FORMATS = ("text", "csv", "jsonl", "parquet", "avro", "sequencefile")
_TYPES = {kind.__name__.lower(): kind for kind in (str, int, float, bool, date, datetime, Decimal)}
_OPTIONS = (
    "encoding",
    "errors",
    "whole_files",
    "delimiter",
    "quoting",
    "decimal",
    "header",
    "skip_rows",
    "columns",
    "types",
    "max_record_size",
)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs, or - for standard input")
    add = parser.add_argument_group("input").add_argument
    add("-f", "--format", choices=FORMATS, type=str.lower, default="text", help="default: text")
    add("--encoding", help="the text encoding of the input (default: utf-8)")
    add("--errors", help="what to do with bytes that do not decode, such as replace")
    add("--whole-files", action="store_true", default=None, help="each text file is one record")
    add("--delimiter", type=delimiter, help="between CSV fields, such as ';' or tab (default: the one in its header)")
    add("--quoting", action=argparse.BooleanOptionalAction, help='whether " encloses CSV fields (default: yes)')
    add("--decimal", metavar="MARK", help="the decimal mark in a CSV file (default: a point)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a CSV file has a header (default: yes)")
    add(
        "--skip-rows", type=int, metavar="N", help="rows to skip above a CSV header (default: a title, if one is found)"
    )
    add("--columns", type=names, metavar="A,B", help="the columns to read; with --no-header, the names of them all")
    add("--types", type=_types, metavar="A=int,B=date", help=f"column types, from {', '.join(_TYPES)}")
    add("--max-record-size", metavar="SIZE", help="the largest record to accept (default: 64MB)")


@contextmanager
def open_source(arguments: argparse.Namespace) -> Iterator[Format]:
    """Make the source that the flags describe. Standard input is saved to a file, so that it can be read again."""
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    paths = ["-" if path == "/dev/stdin" else path for path in arguments.inputs]
    source = make_format(arguments.format, paths, **options)
    if source.paths.count("-") > 1:
        raise UsageError("standard input (-) can be read only once")
    with ExitStack() as stack:
        if "-" in source.paths:
            saved = os.path.join(stack.enter_context(scratch_folder(arguments)), "stdin")
            with open(saved, "wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            source.paths[source.paths.index("-")] = saved
        yield source


@contextmanager
def open_sources(arguments: argparse.Namespace, job: Chainable) -> Iterator[Format | dict[str, Format]]:
    """Like `open_source`, but for a job with named sources it takes inputs as NAME=PATH, and gives a dict."""
    mapper = fuse(job)[0].job.mapper
    with ExitStack() as stack:
        if not isinstance(mapper, Mapping):
            yield stack.enter_context(open_source(arguments))
            return
        given = [each.partition("=") for each in arguments.inputs]
        if {name for name, _, path in given if path} != set(mapper) or not all(path for _, _, path in given):
            raise UsageError(f"this job has named sources; give {' '.join(f'{name}=PATH' for name in mapper)}")
        paths = {name: [path for each, _, path in given if each == name] for name in mapper}
        each_own = {name: argparse.Namespace(**vars(arguments) | {"inputs": paths[name]}) for name in mapper}
        yield {name: stack.enter_context(open_source(own)) for name, own in each_own.items()}


def make_format(name: str, paths: Any, **options: Any) -> Format:
    """Make the format of this name. An option that is None was not given, and is left out."""
    cls: type[Format] = getattr(aiomr, name)
    given = {option: value for option, value in options.items() if value is not None}
    known = {option for base in cls.__mro__[:-2] for option in inspect.signature(base).parameters}
    for option in given:
        if option not in known:
            raise UsageError(
                f"the {name} format has no {option.replace('_', '-')} option. Is the format the right one?"
            )
    return cls(paths, **given)


@contextmanager
def scratch_folder(arguments: argparse.Namespace) -> Iterator[str]:
    """Make a temporary folder. If this process is killed, the next job removes it."""
    scratch = Scratch(getattr(arguments, "scratch", None))
    try:
        yield scratch.path
    finally:
        scratch.release()


def names(given: str) -> list[str]:
    return [name.strip() for name in given.split(",")]


def delimiter(given: str) -> str:
    return "\t" if given in ("tab", "\\t") else given


def _types(given: str) -> dict[str, type]:
    parts = [each.rpartition("=") for each in names(given)]
    if not all(name and kind.lower() in _TYPES for name, _, kind in parts):
        raise argparse.ArgumentTypeError(f"give NAME=TYPE,... where each type is one of {', '.join(_TYPES)}")
    return {name: _TYPES[kind.lower()] for name, _, kind in parts}
