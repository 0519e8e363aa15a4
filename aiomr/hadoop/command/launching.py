"""Turns a command into the arguments that start its program, without a shell."""

from __future__ import annotations

import codecs
import errno
import os
import re
import shutil
from collections.abc import Sequence

from aiomr.errors import UsageError, brief

_WORD = re.compile(r""""([^"]*)"?|'([^']*)'?|([^ "']+)""")
_LONGEST_FIRST_LINE = 256


def split_command(command: str) -> list[str]:
    """Split a command into words as Hadoop does: at spaces and at quote marks, with no escapes and no empty words."""
    return [word for found in _WORD.findall(command) if (word := "".join(found))]


def resolve(words: Sequence[str], folder: str, search_path: str) -> list[str]:
    """Replace the program's name by its full path, looking in `folder` and then on the search path.

    A script that is not executable gets its interpreter put in front.
    """
    name, *arguments = words
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        found = None if os.sep in name else shutil.which(name, path=search_path)
        if found is None:
            where = "does not exist" if os.sep in name else "is neither in the task's folder nor on PATH"
            raise UsageError(f"the program {brief(name)} {where}. Check its name, and ship a script with -files")
        path = os.path.abspath(found)
    interpreter = _interpreter(name, path, folder)
    return [path, *arguments] if os.access(path, os.X_OK) else [*interpreter, path, *arguments]


def _interpreter(name: str, path: str, folder: str) -> list[str]:
    """Read the interpreter from a script's #! line. Check it here, because the system's errors for it mislead."""
    if not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        line = file.readline(_LONGEST_FIRST_LINE).removesuffix(b"\n")
    if line.startswith(codecs.BOM_UTF8 + b"#!"):
        raise UsageError(f"the script {name} has a byte-order mark before its #! line. Save it as UTF-8 without one")
    if not line.startswith(b"#!"):
        return []
    if b"\r" in line:
        raise UsageError(
            f"the #! line of {name} ends in a carriage return (CR), as lines do on Windows. "
            f"Convert the script to LF line endings, as with: sed -i 's/\\r$//' {name}"
        )
    interpreter = os.fsdecode(line[2:]).strip().split(maxsplit=1)
    if interpreter and not os.path.isfile(os.path.join(folder, interpreter[0])):
        raise UsageError(f"the #! line of {name} names {interpreter[0]}, which does not exist. Correct that line")
    return interpreter


def explain_refusal(name: str, error: OSError) -> Exception:
    """Explain why a program would not start. An error that a retry may cure, such as ENOMEM, is returned as it is."""
    if error.errno not in (errno.ENOEXEC, errno.EACCES):
        return error
    problem = "has no #! line" if error.errno == errno.ENOEXEC else "has no #! line, or may not be executed"
    return UsageError(
        f"{name} cannot be run: it {problem}. Begin a script with a line such as #!/usr/bin/env python3, "
        f"or name its interpreter, as in 'python3 {name}'"
    )
