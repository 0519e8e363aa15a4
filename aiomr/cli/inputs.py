"""The flags that name a job's input, and the source that they stand for."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

import aiomr
from aiomr.cli import pipes
from aiomr.errors import Error, UsageError
from aiomr.formats.base import Format
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.lines.piped import Piped
from aiomr.formats.lines.pipes import is_pipe, name_of
from aiomr.host.preparation import form_for
from aiomr.job import Chainable, Program
from aiomr.settings import RunSettings
from aiomr.steps import fuse
from aiomr.storage.scratch import Scratch
from aiomr.storage.urls import is_secret_option

FORMATS = ("text", "csv", "jsonl", "parquet", "avro", "sequencefile")
_TYPES = {kind.__name__.lower(): kind for kind in (str, int, float, bool, date, datetime, Decimal)}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
OPTIONS = (
    "encoding",
    "errors",
    "whole_files",
    "delimiter",
    "record_start",
    "quoting",
    "escape",
    "null_values",
    "decimal",
    "header",
    "skip_rows",
    "columns",
    "types",
    "max_record_size",
    "storage_options",
)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders, globs or pipes, or - for stdin")
    add = parser.add_argument_group("input").add_argument
    add(
        "-f",
        "--format",
        choices=(*FORMATS, "files"),
        type=str.lower,
        default="text",
        help="default: text. With files, each file is one bytes record",
    )
    add("--input-codec", metavar="CODEC", help="such as gzip or none (default: by extension, or a pipe's first bytes)")
    add("--encoding", help="the text encoding of the input (default: utf-8)")
    add("--errors", help="what to do with bytes that do not decode, such as replace")
    add("--whole-files", action="store_true", default=None, help="each text file is one record")
    add("--record-delimiter", type=_unescaped, metavar="TEXT", help=r"what ends a text record, such as '\n\n' or '\0'")
    add("--record-start", metavar="REGEX", help="a text record begins at each line that matches")
    add("--delimiter", type=delimiter, help="between CSV fields, such as ';' or tab (default: the one in its header)")
    add("--quoting", action=argparse.BooleanOptionalAction, help='whether " encloses CSV fields (default: yes)')
    add("--escape", metavar="CHARACTER", help="what escapes a quote in a CSV field, such as a backslash")
    add("--null-values", type=names, action="extend", metavar="NA,NULL", help="CSV cells that stand for None")
    add("--decimal", metavar="MARK", help="the decimal mark in a CSV file (default: a point)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a CSV file has a header (default: yes)")
    add(
        "--skip-rows", type=int, metavar="N", help="rows to skip above a CSV header (default: a title, if one is found)"
    )
    add("--columns", type=names, metavar="A,B", help="the columns to read; with --no-header, the names of them all")
    add("--types", type=_types, metavar="A=int,B=date", help=f"column types, from {', '.join(_TYPES)}")
    add("--max-record-size", metavar="SIZE", help="the largest record to accept (default: 64MB)")
    add_storage_flag(add, "--storage-option", "for URLs, an option of fsspec, such as anon=true; may be repeated")


def add_storage_flag(add: Callable[..., object], flag: str, purpose: str) -> None:
    add(flag, dest=flag[2:].replace("-", "_") + "s", action=_StorageOption, metavar="NAME=VALUE", help=purpose)


class _StorageOption(argparse.Action):
    """Gathers options in a dict. Dots in a name lead into inner dicts, and a value that is JSON is taken as that."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, given: Any, flag: str | None = None) -> None:
        name, equals, value = given.partition("=")
        if not name or not equals:
            parser.error(f"{flag} takes NAME=VALUE")  # what was given may be a secret
        if not (is_secret_option(name) and value[:1].isdigit()):
            with suppress(ValueError):
                value = json.loads(value)
        setattr(namespace, self.dest, options := getattr(namespace, self.dest) or {})
        *outer, last = name.split(".")
        for each in outer:
            if not isinstance(options := options.setdefault(each, {}), dict):
                parser.error(f"{flag} gives {each} both a value and options of its own")
        options[last] = value


@contextmanager
def open_sources(
    arguments: argparse.Namespace, job: Chainable, *, is_printed: bool
) -> Iterator[tuple[Format | dict[str, Format], dict[str, str]]]:
    """Make the source that the flags describe. A job with named sources takes inputs as NAME=PATH, and gets a dict.

    It comes with the pipes' names, by the files that stand for them. `is_printed` says that output is wanted at once.
    """
    first, *later = fuse(job, is_streamed=not arguments.output)
    has_reducer = first.job.reducer is not None
    is_live = is_printed and not later and not has_reducer
    each_own = {"": arguments}
    if is_named := isinstance(mapper := first.job.mapper, Mapping):
        given = [each.partition("=") for each in arguments.inputs]
        if {name for name, _, path in given if path} != set(mapper) or not all(path for _, _, path in given):
            raise UsageError(f"this job has named sources; give {' '.join(f'{name}=PATH' for name in mapper)}")
        _check_read_once([path for _, _, path in given])
        paths = {name: [path for each, _, path in given if each == name] for name in mapper}
        each_own = {name: argparse.Namespace(**vars(arguments) | {"inputs": paths[name]}) for name in mapper}
    sources, names = {}, dict[str, str]()
    with ExitStack() as stack:
        for at, (name, own) in enumerate(each_own.items()):
            # A program is started for each split, and another machine reads only what was there from the start.
            is_whole = isinstance(first.job.mappers[at], Program) or _is_remote(arguments)
            read_live = partial(Piped, form=form_for(first.map_steps(at)), is_live=is_live, has_reducer=has_reducer)
            sources[name] = stack.enter_context(open_source(own, names, None if is_whole else read_live))
        yield sources if is_named else sources[""], names


def _is_remote(arguments: argparse.Namespace) -> bool:
    return getattr(arguments, "backend", None) not in (None, "local", "inline")


@contextmanager
def open_source(
    arguments: argparse.Namespace,
    names: dict[str, str] | None = None,
    read_live: Callable[[StreamFormat, str], Piped] | None = None,
) -> Iterator[Format]:
    """Make one source. Files stand for its pipes; errors call them by the pipes' names, which are added to `names`.

    Pipes are saved first, unless they hold lines and `read_live` is given, which takes the source and a folder.
    """
    options = {name: getattr(arguments, name) for name in OPTIONS} | {"codec": arguments.input_codec}
    if arguments.record_delimiter is not None:
        if arguments.format != "text" or arguments.delimiter is not None:
            raise UsageError("--record-delimiter is for the text format, and --delimiter for the fields of CSV")
        options["delimiter"] = arguments.record_delimiter
    source = make_format(arguments.format, arguments.inputs, **options)
    _check_read_once(source.paths)
    piped = {at: name_of(path) for at, path in enumerate(source.paths) if is_pipe(path)}
    if not piped:
        yield source
        return
    names = {} if names is None else names
    with scratch_folder(arguments) as folder:
        try:
            if read_live and isinstance(source, StreamFormat) and source.can_share:
                source = read_live(source, folder)
                names.update({source.heads[at]: name for at, name in piped.items()})
            else:
                given = getattr(arguments, "limit", None)
                limit = None if given is None else RunSettings.declared()["limit"].parse("limit", given)
                for at, name in piped.items():
                    source.paths[at] = pipes.save(source, at, folder, limit)
                    names[source.paths[at]] = name
            yield source
        except Error as error:
            error.args = (with_names(str(error), names),)
            raise


def with_names(message: str, names: dict[str, str]) -> str:
    """Put the names of pipes in place of the files that stand for them."""
    for file, name in names.items():
        message = message.replace(file, name)
    return message


def _check_read_once(paths: list[str]) -> None:
    counts = Counter(name_of(path) for path in paths if is_pipe(path) and path != os.devnull)
    for name, count in counts.items():
        if count > 1:
            raise UsageError(f"{name} can be read only once, but it is named {count} times")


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
    return "\t" if given == "tab" else _unescaped(given)


def _unescaped(given: str) -> str:
    """Replace escapes such as `\\n` and `\\x1e`, since a shell makes these characters hard to type."""
    escape = r"\\(?:x([0-7][0-9a-fA-F])|([nrtf0\\]))"
    return re.sub(escape, lambda match: chr(int(match[1], 16)) if match[1] else _ESCAPES[match[2]], given)


def _types(given: str) -> dict[str, type]:
    parts = [each.rpartition("=") for each in names(given)]
    if not all(name and kind.lower() in _TYPES for name, _, kind in parts):
        raise argparse.ArgumentTypeError(f"give NAME=TYPE,... where each type is one of {', '.join(_TYPES)}")
    return {name: _TYPES[kind.lower()] for name, _, kind in parts}
