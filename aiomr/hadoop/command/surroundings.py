"""Finds the files and variables that a command may depend on, so that a checkpoint notices when one changes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aiomr.shipping.versions import file_version

# These describe one login, terminal or process. They would keep a run from being resumed after a restart.
_OF_THE_SESSION = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|COLORTERM|PYTHONHASHSEED|INVOCATION_ID|JOURNAL_STREAM"
    r"|(SSH|TERM|TMUX|XDG_SESSION|DBUS|GPG|GNOME|KONSOLE|ITERM|VSCODE|WAYLAND|SYSTEMD)(_\w+)?|XAUTHORITY|\w+_PID"
)
_LARGEST_SCRIPT = 1 << 20
_PATH = re.compile(r"[\w./+@~-]+")


def lasting_variables(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(each for each in environment.items() if not _OF_THE_SESSION.fullmatch(each[0]))


def files_of(words: Sequence[str], shipped: Iterable[str], folder: str, environment: Mapping[str, str]) -> list[str]:
    """Return the version of each shipped file, and of each file or program that the command line names.

    A script that is named counts along with the files and Python modules that its own text names, and so on.
    """
    search_path = os.pathsep.join(os.get_exec_path(environment))
    libraries = [os.path.join(folder, each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
    names = {*words, *_PATH.findall(" ".join(words))}
    programs = set(filter(None, (shutil.which(name, path=search_path) for name in names)))
    found = {file for path in shipped for file in _within(path)} | set(_named(names, [folder, *libraries]))
    pending = [*found, *programs]
    while pending:
        if text := _script_at(path := pending.pop()):
            beside = [os.path.dirname(os.path.realpath(path))] * (path not in programs)  # not all of /usr/bin
            new = set(_named(_PATH.findall(text), [folder, *beside, *libraries])) - found
            found |= new
            pending += new
    return sorted(map(file_version, found | programs))


def _named(names: Iterable[str], folders: list[str]) -> Iterator[str]:
    for name in set(names):
        module = name.lstrip(".").partition(".")[0]
        for folder in set(folders):
            for path in (os.path.join(folder, name), os.path.join(folder, f"{module}.py")):
                if os.path.isfile(path) and not path.startswith(("/proc/", "/sys/", "/dev/")):
                    yield os.path.normpath(path)
            if module.isidentifier() and os.path.isfile(os.path.join(folder, module, "__init__.py")):
                yield from _within(os.path.join(folder, module))


def _within(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, folders, files in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in files)


def _script_at(path: str) -> str:
    """Return a file's text if it is a script, and otherwise nothing."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)) or "site-packages" in path.split(os.sep):
        return ""
    with open(path, "rb") as file:
        start = file.read(2)
        is_script = start == b"#!" or path.endswith((".py", ".sh", ".pl", ".pm", ".rb", ".awk", ".R", ".js", ".lua"))
        return os.fsdecode(start + file.read(_LARGEST_SCRIPT)) if is_script else ""
