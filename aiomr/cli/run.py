"""`aiomr run`: runs a job from a Python file."""

from __future__ import annotations

import argparse
import os
import stat
import sys
from collections.abc import Sequence

from aiomr.cli import flags, inputs
from aiomr.cli.advice import in_shell_terms
from aiomr.cli.loading import ARGUMENTS_HELP, JOB_HELP, load_job, split_arguments
from aiomr.cli.printing import Printer, is_piecewise
from aiomr.cli.reporting import reporting, run_reported
from aiomr.cli.summary import summarize
from aiomr.errors import UsageError
from aiomr.formats.csv.format import csv
from aiomr.steps import fuse

_COLUMNS_NOTE = "aiomr: the table is printed once all its columns are known. To print as it goes, give --output-columns"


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
    inputs.add_storage_flag(add, "--output-storage-option", "for an output URL (default: those of --storage-option)")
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
            storage_options=arguments.output_storage_options or arguments.storage_options,
        )
    output.takes_records = fuse(job)[-1].gives_records
    is_printed = not arguments.output and not arguments.checkpoint and is_piecewise(output)
    has_bar = sys.stderr.isatty() and not arguments.quiet
    # Output that may reach the terminal would be mixed up with the bar. It is worth waiting for only after a reducer.
    may_clash = has_bar and is_printed and not stat.S_ISREG(os.fstat(results.fileno()).st_mode)
    if may_clash and any(each.job.reducer is not None for each in fuse(job)):
        is_printed = False
    elif may_clash:
        has_bar = False
    options = flags.options_from(arguments) | {"progress": has_bar}
    with results, in_shell_terms(), inputs.open_sources(arguments, job, is_printed=is_printed) as (source, names):
        if arguments.output:
            history = run_reported(job, source, arguments.report, **options | {"output": output}).history
        else:
            if names and isinstance(output, csv) and not output.has_fixed_columns and has_bar:
                print(_COLUMNS_NOTE, file=sys.stderr)
            with inputs.scratch_folder(arguments) as folder, reporting(arguments.report) as report:
                printer = Printer(output, results, folder, holds_back=not is_printed)
                try:
                    printer.run(job, source, **options)
                finally:
                    report.history = printer.history
            assert printer.history
            history = printer.history
    if not arguments.quiet:
        print(inputs.with_names(summarize(history), names), file=sys.stderr)
    return 0
