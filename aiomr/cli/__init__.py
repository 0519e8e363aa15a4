"""The `aiomr` command. Each subcommand is a module with `add_parser`, whose parser has a `handler`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from aiomr import __version__
from aiomr.cli import run
from aiomr.errors import Error, UsageError, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 success, 1 the job failed, 2 bad usage, and 128 plus the number of a signal."""
    parser = argparse.ArgumentParser(prog="aiomr", description="MapReduce for one machine.")
    parser.add_argument("--version", action="version", version=f"aiomr {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    run.add_parser(commands)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch is cleaned up
    try:
        arguments = parser.parse_args(argv)
        status: int = arguments.handler(arguments)
    except Error as error:
        print(f"aiomr: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("aiomr: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"aiomr: {printable(str(error))}", file=sys.stderr)
        return 1
    return status
