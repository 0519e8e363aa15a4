"""Find the job that FILE.py:JOB names."""

from __future__ import annotations

import os
import sys
import traceback
import types

from aiomr.errors import UsageError
from aiomr.job import Chainable

_MODULE = "__aiomr_job__"


def load_job(spec: str) -> Chainable:
    """Run the file and return the named job. With no `:JOB`, the file must define exactly one."""
    path, name = (spec, "") if os.path.isfile(spec) or ":" not in spec else spec.rsplit(":", 1)
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path!r}. Name the job as FILE.py:JOB")
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    sys.path.insert(0, os.path.dirname(module.__file__))
    try:
        with open(path, "rb") as file:
            exec(compile(file.read(), module.__file__, "exec"), vars(module))
    except Exception as error:
        trace = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        raise UsageError(f"{path} cannot be loaded:\n{''.join(trace).rstrip()}") from None
    jobs = {key: value for key, value in vars(module).items() if isinstance(value, Chainable)}
    if name in jobs or (not name and len(jobs) == 1):
        return jobs[name or next(iter(jobs))]
    problem = f"has no aiomr.Job named {name!r}" if name else "does not define exactly one aiomr.Job"
    raise UsageError(f"{path} {problem}. " + (f"Choose one of: {', '.join(jobs)}" if jobs else "It defines none"))
