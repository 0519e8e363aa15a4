"""`aiomr run`: runs a job from a Python file."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from aiomr.cli import flags, inputs
from aiomr.cli.advice import in_shell_terms
from aiomr.cli.loading import ARGUMENTS_HELP, JOB_HELP, load_job, split_arguments
from aiomr.cli.reporting import run_reported
from aiomr.cli.summary import summarize
from aiomr.errors import UsageError, printable
from aiomr.formats.base import Format
from aiomr.formats.lines.format import StreamFormat
from aiomr.formats.text import text
from aiomr.history import History
from aiomr.result import SyncResult
from aiomr.storage.files import File


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aiomr run", description="Run a job on files.", epilog=ARGUMENTS_HELP)
    parser.add_argument("job", metavar="FILE.py:JOB", help=JOB_HELP)
    inputs.add_input_flags(parser)
    output = parser.add_argument_group("output")
    add = output.add_argument
    add("-o", "--output", metavar="DIR", help="a new folder for the parts (default: standard output)")
    flags.add_flags(output, "overwrite")
    add("--output-format", choices=inputs.FORMATS, type=str.lower, default="text", help="default: text")
    add("--output-columns", type=inputs.names, metavar="A,B", help="a name for each field (default: key,value)")
    add("--output-delimiter", type=inputs.delimiter, metavar="DELIMITER", help="for CSV (default: a comma)")
    add(
        "--partition-by",
        type=inputs.names,
        metavar="A,B",
        help="write a folder name=value for each value of these columns",
    )
    add("--raw-output", action="store_true", default=None, help="for CSV: do not guard text that looks like a formula")
    add("--codec", help="compress the output, as in gzip or zstd")
    add("--report", metavar="FILE", help="save an HTML page about the run, even if it fails")
    add("-q", "--quiet", action="store_true", help="no progress bar and no summary")
    flags.add_run_flags(parser)
    flags.add_pool_flags(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    ours, jobs_own = split_arguments(argv)
    arguments = _parser().parse_intermixed_args(ours)
    # Standard output is for results alone, so whatever the job's file prints joins standard error.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    job = load_job(arguments.job, jobs_own)
    if arguments.partition_by and not arguments.output:
        raise UsageError("--partition-by writes folders, so it needs -o DIR")
    with in_shell_terms(is_about_output=True):
        output = inputs.make_format(
            arguments.output_format,
            arguments.output or [],
            columns=arguments.output_columns,
            delimiter=arguments.output_delimiter,
            partition_by=arguments.partition_by,
            raw=arguments.raw_output,
            codec=arguments.codec,
        )
    options = flags.options_from(arguments) | {"progress": sys.stderr.isatty() and not arguments.quiet}
    with results, in_shell_terms(), inputs.open_sources(arguments, job) as source:
        run = partial(run_reported, job, source, arguments.report, **options)
        if arguments.output:
            history = run(output=output).history
        else:
            with inputs.scratch_folder(arguments) as folder:
                history = _run_to_stream(run, output, Path(folder, "output"), results)
    if not arguments.quiet:
        print(summarize(history), file=sys.stderr)
    return 0


def _run_to_stream(run: Callable[..., SyncResult], output: Format, scratch: Path, to: BinaryIO) -> History:
    """Run the job, write its output at the path `scratch`, and copy that to a stream as if it were one file."""
    if isinstance(output, text) and not output.suffix:  # plain parts can be laid end to end, so the workers write them
        output.paths = [str(scratch)]
        result = run(output=output)
        files = sorted(scratch.glob("part-*"))
    else:
        with run() as result:
            output.takes_records = (stored := result.as_source()).holds_records
            output.write(File(scratch), stored.pairs())
        if isinstance(output, StreamFormat) and output.codec and not scratch.exists():
            scratch.write_bytes(output.codec.compress(b""))  # no bytes at all would be a damaged stream
        files = [scratch] if scratch.exists() else []
    for file in files:
        _copy(file, to)
    return result.history


def _copy(part: Path, results: BinaryIO) -> None:
    with part.open("rb") as file:
        if not results.isatty():
            shutil.copyfileobj(file, results)
            return
        for line in file:  # a terminal would obey any escape codes in the data
            results.write("\t".join(map(printable, line.decode(errors="replace").split("\t"))).encode())
