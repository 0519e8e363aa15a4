"""Find the job that FILE.py:JOB names."""

from __future__ import annotations

import os
import sys
import traceback
import types
from collections.abc import Sequence

from aiomr.errors import UsageError
from aiomr.job import Chainable, Pipeline

JOB_HELP = "a Python file, and the name of a job, step or pipeline in it; :JOB may be left out if there is only one"
ARGUMENTS_HELP = "Arguments after -- are the job file's own, and it finds them in sys.argv."
_MODULE = "__aiomr_job__"


def split_arguments(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide a command line at `--`, into aiomr's arguments and the job file's own."""
    words = list(argv)
    cut = words.index("--") if "--" in words else len(words)
    return words[:cut], words[cut + 1 :]


def load_job(spec: str, arguments: Sequence[str] | None = None) -> Chainable:
    """Run the file, with any `arguments` in `sys.argv`, and return the named job, step or pipeline.

    With no `:JOB`, the file must define just one that is not a part of another.
    """
    path, name = (spec, "") if os.path.isfile(spec) or ":" not in spec else spec.rsplit(":", 1)
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path!r}. Name the job as FILE.py:JOB")
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    sys.path.insert(0, os.path.dirname(module.__file__))
    if arguments is not None:
        sys.argv = [path, *arguments]
    try:
        with open(path, "rb") as file:
            exec(compile(file.read(), module.__file__, "exec"), vars(module))
    except Exception as error:
        trace = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        raise UsageError(f"{path} cannot be loaded:\n{''.join(trace).rstrip()}") from None
    jobs = {key: value for key, value in vars(module).items() if isinstance(value, Chainable)}
    if name in jobs:
        return jobs[name]
    wholes = {id(job): job for job in jobs.values() if not any(_is_part(job, other) for other in jobs.values())}
    if not name and len(wholes) == 1:
        return wholes.popitem()[1]
    if not jobs:
        raise UsageError(f"{path} defines no aiomr.Job, step or pipeline at its top level")
    problem = f"has no job named {name!r}" if name else f"defines several jobs, so name one as {path}:JOB"
    raise UsageError(f"{path} {problem}. Choose one of: {', '.join(jobs)}")


def _is_part(part: Chainable, whole: Chainable) -> bool:
    """Whether `whole` is a longer pipeline that was made from `part`."""
    inner, outer = ([*map(id, each.members)] if isinstance(each, Pipeline) else [id(each)] for each in (part, whole))
    return len(inner) < len(outer) and any(outer[at : at + len(inner)] == inner for at in range(len(outer)))
