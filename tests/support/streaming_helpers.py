"""What the Streaming tests share."""

import shlex
import textwrap
from pathlib import Path

from aiomr.hadoop.arguments import parse_arguments
from aiomr.hadoop.translation import translate


def translated(line):
    arguments = parse_arguments(shlex.split(line) if isinstance(line, str) else line)
    assert not arguments.others
    return translate(arguments)


def stream(pool, line, **options):
    """Run a Streaming command line on warm workers."""
    job, source, settings = translated(line)
    return pool.run_sync(job, source, **settings | options)


def shell_script(name, body):
    Path(name).write_text("#!/bin/sh\n" + textwrap.dedent(body) + "\n")
    return f"./{name}"
