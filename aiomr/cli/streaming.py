"""`aiomr streaming`: runs a Hadoop Streaming command line."""

from __future__ import annotations

import argparse
import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

from aiomr.cli import flags
from aiomr.cli.reporting import run_reported
from aiomr.cli.summary import job_lines
from aiomr.errors import Error, InputNotFound, OutputExists, UsageError, printable
from aiomr.hadoop.arguments import parse_arguments
from aiomr.hadoop.translation import translate
from aiomr.history import History

_HADOOP_OPTIONS = """\
Run a Hadoop Streaming command line: put `aiomr streaming` in place of
`hadoop jar hadoop-streaming.jar`.

generic options, which come first:
  -D NAME=VALUE          set a property, by its old or its new name
                         (for s3a://, fs.s3a.endpoint, fs.s3a.access.key, ...)
  -conf FILE             read properties from an XML file
  -files A,B#NAME        put files in each task's folder
  -archives A.zip#NAME   unpack archives in each task's folder

streaming options:
  -input PATH            files, folders, globs or URLs; may be repeated
  -output DIR            a new folder for the parts
  -mapper COMMAND        a program, which is run without a shell
  -combiner COMMAND      a program
  -reducer COMMAND       a program, aggregate or NONE (default: pass pairs on)
  -numReduceTasks N      default: 1
  -partitioner CLASS     HashPartitioner or KeyFieldBasedPartitioner
  -inputformat CLASS     TextInputFormat, KeyValueTextInputFormat,
                         NLineInputFormat or SequenceFileAsTextInputFormat
  -outputformat CLASS    TextOutputFormat or SequenceFileOutputFormat
  -cmdenv NAME=VALUE     set a variable for the commands
  -lazyOutput            write no empty parts
  -file, -jobconf, -additionalconfspec
                         the old forms of -files, -D and -conf"""


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For the options, see aiomr streaming -help")


def _parser() -> argparse.ArgumentParser:
    parser = _FlagParser(
        prog="aiomr streaming",
        usage="%(prog)s [generic options] -input PATH -output DIR [streaming options] [options]",
        description=_HADOOP_OPTIONS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-h", "-help", "--help", "-info", action="help", help="show this message")
    flags.add_flags(parser, "overwrite", "checkpoint")
    add("--report", metavar="FILE", help="save an HTML page about the run, even if it fails")
    add("-q", "--quiet", action="store_true", help="no progress bar, status lines or summary")
    flags.add_pool_flags(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    """Return Hadoop's exit code: 0, 5 if an input is missing or the output exists, or 1 for any other error."""
    try:
        _run(argv)
    except Error as error:
        print(f"aiomr: {printable(str(error))}", file=sys.stderr)
        return 5 if isinstance(error, InputNotFound | OutputExists) else 1
    return 0


def _run(argv: Sequence[str]) -> None:
    arguments = parse_arguments(argv)
    own = _parser().parse_args(arguments.others)
    job, source, options = translate(arguments)
    options["progress"] = sys.stderr.isatty() and not own.quiet
    if not own.quiet:
        _show_statuses()
    history = run_reported(job, source, own.report, **{**options, **flags.options_from(own)}).history
    if not own.quiet:
        print(closing_summary(history), file=sys.stderr)


def _show_statuses() -> None:
    logger = logging.getLogger("aiomr.hadoop")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())


def closing_summary(history: History) -> str:
    """Give aiomr's summary of the job, followed by the counters as Hadoop lists them."""
    stats, groups = history.stats, defaultdict[str, dict[str, float]](dict)
    framework = groups["Map-Reduce Framework"]
    framework |= {"Map input records": stats.map.records_in, "Map output records": stats.map.records_out}
    if history.partitions:
        framework |= {
            "Combine input records": stats.combine.records_in,
            "Combine output records": stats.combine.records_out,
            "Reduce input groups": sum(each.figures.get("reduce.groups", 0) for each in history.committed),
            "Reduce shuffle bytes": stats.shuffle.bytes_out,
            "Reduce input records": stats.reduce.records_in,
            "Reduce output records": stats.reduce.records_out,
        }
    for counter, value in history.counters.items():
        group, _, name = counter.partition(",")
        groups[group][name] = value
    lines = [*job_lines(history), f"Counters: {sum(map(len, groups.values()))}"]
    lines = list(map(printable, lines))
    for group, counters in groups.items():
        lines += [f"\t{printable(group)}", *(f"\t\t{printable(name)}={value}" for name, value in counters.items())]
    return "\n".join(lines)
