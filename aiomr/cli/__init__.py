"""The `aiomr` command. Each subcommand is a module with a `main(argv)`, loaded only when it is run."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from aiomr import __version__
from aiomr.backends.template import start_early
from aiomr.errors import Error, UsageError, printable

_COMMANDS = {
    "run": "run a job on files",
    "streaming": "run a Hadoop Streaming command line",
    "compare": "time a job under several settings",
    "lzo-index": "index an .lzo file, so that it can be read in parallel",
}

_REPEAT_SECONDS = 1.0


class _Interrupter:
    """Handles SIGINT. A quick repeat, such as `timeout` sends, is ignored so that it does not break the clean-up."""

    def __init__(self) -> None:
        self._last = -math.inf

    def __call__(self, *_: object) -> None:
        if (now := time.monotonic()) - self._last > _REPEAT_SECONDS:
            self._last = now
            raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return 0 for success, 1 if the job failed, 2 for bad usage, or 128 plus a signal's number."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="aiomr", description="MapReduce for one machine.")
    parser.add_argument("--version", action="version", version=f"aiomr {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(argv[:1]).command
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch is cleaned up
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, _Interrupter())
    if command in ("run", "streaming") and "aiomr.pool" not in sys.modules:
        start_early()
    try:
        status: int = import_module(f"aiomr.cli.{command.replace('-', '_')}").main(argv[1:])
    except Error as error:
        print(f"aiomr: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("aiomr: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has gone, as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"aiomr: {printable(str(error))}", file=sys.stderr)
        return 1
    return status
