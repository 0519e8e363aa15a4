"""`aiomr run`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from aiomr.cli import flags
from aiomr.cli.loading import load_job
from aiomr.cli.summary import summarize
from aiomr.errors import printable
from aiomr.formats.text import text
from aiomr.pool import run_sync


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aiomr run", description="Run a job on files.")
    parser.add_argument("job", metavar="FILE.py:JOB", help="a Python file, and the name of an aiomr.Job in it")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs")
    parser.add_argument("-o", "--output", metavar="DIR", help="a new folder for the parts (default: standard output)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier job's output")
    parser.add_argument("--encoding", default="utf-8", help="of the input (default: utf-8)")
    parser.add_argument("--errors", default="strict", help="what to do with bytes that do not decode, such as replace")
    parser.add_argument("-q", "--quiet", action="store_true", help="no progress bar and no summary")
    flags.add_run_flags(parser)
    flags.add_pool_flags(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    # Standard output is for results alone, so whatever the job's file prints joins standard error.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job = load_job(arguments.job)
    source = text(arguments.inputs, encoding=arguments.encoding, errors=arguments.errors)
    options = flags.options_from(arguments)
    options["progress"] = sys.stderr.isatty() and not arguments.quiet
    with results, tempfile.TemporaryDirectory(prefix="aiomr-stdout-", dir=arguments.scratch) as spare:
        options.setdefault("output", os.path.join(spare, "parts"))
        result = run_sync(job, source, **options)
        if not arguments.output:
            for part in sorted(Path(options["output"]).glob("part-*")):
                _copy(part, results)
    if not arguments.quiet:
        print(summarize(result.history), file=sys.stderr)
    return 0


def _copy(part: Path, results: BinaryIO) -> None:
    with part.open("rb") as file:
        if not results.isatty():
            shutil.copyfileobj(file, results)
            return
        for line in file:  # a terminal would obey any escape codes in the data
            results.write("\t".join(map(printable, line.decode(errors="replace").split("\t"))).encode())
