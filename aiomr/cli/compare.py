"""`aiomr compare`: times a job under several settings."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from aiomr.checks import Number
from aiomr.cli import flags, inputs
from aiomr.cli.advice import in_shell_terms
from aiomr.cli.loading import ARGUMENTS_HELP, JOB_HELP, load_job, split_arguments
from aiomr.errors import UsageError
from aiomr.host.blocking import LoopThread
from aiomr.lab.comparison import compare
from aiomr.lab.findings import kind_of
from aiomr.scheduler import policies
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import SETTINGS

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_POLICIES: dict[str, policies.Policy] = {
    "default": policies.Default(),
    "hadoop": policies.Hadoop(),
    "late": policies.Late(),
    "spark": policies.Spark(),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aiomr compare", description="Time a job under several settings.", epilog=ARGUMENTS_HELP
    )
    parser.add_argument("job", metavar="FILE.py:JOB", help=JOB_HELP)
    inputs.add_input_flags(parser)
    add = parser.add_argument_group("comparison").add_argument
    add(
        "--vary",
        type=_alternatives,
        action="append",
        default=[],
        metavar="SETTING=A,B",
        help=f"such as combine=yes,no or workers=1,2; may be repeated. speculation also takes {', '.join(_POLICIES)}",
    )
    add("--repeats", type=int, metavar="N", help="timed runs of each combination (default: 3)")
    add(
        "--seeds",
        type=_seeds,
        metavar="N|A,B",
        help="in place of --repeats: a number of seeds, or a list, with a run for each",
    )
    add("--no-check", action="store_true", help="do not insist that all runs give the same output")
    add("--save", action="append", default=[], metavar="FILE", help="as .html, .svg or .csv; may be repeated")
    flags.add_run_flags(parser)
    flags.add_pool_flags(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    ours, jobs_own = split_arguments(argv)
    arguments = _parser().parse_intermixed_args(ours)
    settings = flags.options_from(arguments)
    for name, choices in arguments.vary:
        if name in settings or name in ("job", "source", "sources", "repeats", "seeds", "confidence", "check", "pool"):
            raise UsageError(f"{name} cannot be varied, as it is given elsewhere; list all its values in one --vary")
        settings[name] = choices
    for path in arguments.save:  # check them now, so that a mistake does not waste the runs
        kind_of(path)
        if not Path(path).parent.is_dir():
            raise UsageError(f"the folder for {path} does not exist")
    with redirect_stdout(sys.stderr), in_shell_terms(), inputs.open_source(arguments) as source:
        read = {Path(file.path).resolve() for file in source.files()}
        for path in arguments.save:
            if Path(path).resolve() in read:
                raise UsageError(f"--save would replace the input {path}; choose another name")
        job, thread = load_job(arguments.job, jobs_own), LoopThread()
        try:
            found = thread.call(
                compare(
                    job,
                    source,
                    repeats=arguments.repeats,
                    seeds=arguments.seeds,
                    check=not arguments.no_check,
                    **settings,
                )
            )
        finally:
            thread.stop()
    print(found)
    for path in arguments.save:
        found.save(path)
    return 0


def _seeds(given: str) -> int | list[int]:
    try:
        return [int(word) for word in given.removesuffix(",").split(",")] if "," in given else int(given)
    except ValueError:
        raise argparse.ArgumentTypeError("give a number of seeds, such as 10, or a list, such as 3,5,8") from None


def _alternatives(given: str) -> tuple[str, dict[str, Any]]:
    """Parse the SETTING=A,B of --vary into the setting's name, and its values by their labels."""
    name, _, values = given.partition("=")
    name, words = name.strip().replace("-", "_"), inputs.names(values)
    if not name or not all(words):
        raise argparse.ArgumentTypeError("give a setting and its values, such as combine=yes,no")
    return name, {word: _value(name, word) for word in words}


def _value(name: str, word: str) -> Any:
    if name == "speculation" and word.lower() in _POLICIES:
        return Speculation(policy=_POLICIES[word.lower()])
    setting = SETTINGS.get(name)
    if not setting or not (isinstance(setting.check, Number) or isinstance(setting.default, bool)):
        return word
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return _BOOLEANS.get(word.lower(), word)
