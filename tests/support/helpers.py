"""What several test modules share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import aiomr

ROOT = Path(__file__).parents[2]
ENV = os.environ | {"PYTHONPATH": str(ROOT)}


def words(line):
    for word in line.split():
        yield word, 1


def pairs(record):
    """The mapper for records that are pairs already."""
    yield record


def listed(key, values):
    yield key, list(values)


WORDCOUNT = aiomr.Job(words, aiomr.Sum())
RECORDS = aiomr.Job(lambda record: [(record, None)])


def records_of(pool, source, **options):
    """The records that a mapper is given, in order."""
    return [record for record, _ in pool.run_sync(RECORDS, source, **options)]


def parts_of(folder):
    return [part.read_bytes() for part in sorted(Path(folder).glob("part-*"))]


def cli(*arguments, **options):
    command = [sys.executable, "-m", "aiomr", *map(str, arguments)]
    return subprocess.run(command, **{"capture_output": True, "text": True, "env": ENV, "timeout": 60} | options)


def script(folder, source, **options):
    """Start a program as a user would: a file with no `__main__` guard."""
    (file := Path(folder, "program.py")).write_text(textwrap.dedent(source))
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENV, "cwd": folder}
    return subprocess.Popen([sys.executable, file], **defaults | options)


def run_script(folder, source, **options):
    """The standard output and error of a program that must succeed."""
    with script(folder, source, **options) as process:
        try:
            out, err = process.communicate(timeout=90)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return found
