"""Errors advise in Python's keywords. This adds the flags that stand for them on a command line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from aiomr.cli.inputs import FORMATS, OPTIONS
from aiomr.errors import Error, OutputError
from aiomr.settings import SETTINGS

_FLAGS = {
    name: "--" + name.replace("_", "-")
    for name in (*OPTIONS, "partition_by", *(name for name, each in SETTINGS.items() if each.has_flag))
} | {"codec": "--input-codec", "storage_options": "--storage-option"}
_OUTPUT_FLAGS = {name: flag for name, flag in _FLAGS.items() if name not in OPTIONS} | {
    "columns": "--output-columns",
    "delimiter": "--output-delimiter",
    "raw": "--raw-output",
    "codec": "--codec",
    "storage_options": "--storage-option",  # the output's own flag falls back on this one
}
_KEYWORD = re.compile(r"""(?<![\w/.=-])(\w+)=(?:(True|False|\d+)\b|'([^'\n]*)'|"([^"\n]*)"|(?![\w%]))""")
_FORMAT = re.compile(rf"aiomr\.({'|'.join(FORMATS)}|files)\(\.\.\.\)")
# These lines of a failure quote the user's data and code, which may hold anything.
_QUOTED = re.compile(r"^  (?:record:|key:|input:|  ).*", re.MULTILINE)
_ONLY_IN_PYTHON = {
    ". If it is a record and not a path, pass aiomr.items([...])": "",
    "Save it to a file, or pass aiomr.items(lines)": "Name it by itself, and not by a folder or a glob",
    "is not a text file, by its name.": "is not a text file, by its name (--input-codec none overrides that).",
    "; or, if it is one, pass codec='none'": "",
}


@contextmanager
def in_shell_terms(*, is_about_output: bool = False) -> Iterator[None]:
    """Reword any aiomr error that the block raises."""
    try:
        yield
    except Error as error:
        about_output = is_about_output or isinstance(error, OutputError) or isinstance(error.__cause__, OutputError)
        error.args = (with_flags(str(error), is_about_output=about_output),)
        raise


def with_flags(message: str, *, is_about_output: bool = False) -> str:
    """Add a line with the flag for each keyword that a message names. The keywords stay, as they may be the user's."""
    for python, shell in _ONLY_IN_PYTHON.items():
        message = message.replace(python, shell)
    prose, flags = _QUOTED.sub("", message), _OUTPUT_FLAGS if is_about_output else _FLAGS
    found = [f"{'--output-format' if is_about_output else '--format'} {name}" for name in _FORMAT.findall(prose)]
    for name, *values in _KEYWORD.findall(prose):
        if name in flags and flags[name] not in prose:
            found.append(_written(flags[name], "".join(values)))
    return f"{message}\nOn the command line: {', '.join(dict.fromkeys(found))}" if found else message


def _written(flag: str, value: str) -> str:
    if value == "False":
        return "--no-" + flag.removeprefix("--")
    if value in ("", "True"):
        return flag
    value = value.replace("\\\\", "\\")  # the message has a repr
    return f"{flag} {value}" if re.fullmatch(r"[\w.-]+", value) else f"{flag} '{value}'"
