"""Makes a command-line flag from the declaration of each setting."""

from __future__ import annotations

import argparse
from typing import Any

from aiomr.checks import Number
from aiomr.settings import SETTINGS, PoolSettings, RunSettings

_OUTPUT_SETTINGS = ("output", "overwrite")  # not every command writes an output, so those that do add these


def add_pool_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("workers"), *PoolSettings.declared())


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    names = (name for name, each in RunSettings.declared().items() if each.has_flag and name not in _OUTPUT_SETTINGS)
    add_flags(parser.add_argument_group("how the job runs"), *names)


def add_flags(group: Any, *names: str) -> None:
    """Add the flags of the named settings to a parser, or to a group of its arguments."""
    for name in names:
        setting = SETTINGS[name]
        default = setting.unset or setting.default
        form: dict[str, Any] = {"metavar": setting.metavar or None}
        if isinstance(default, bool):
            form = {"action": argparse.BooleanOptionalAction if default else "store_true"}
            default = "yes" if default else "no"
        elif isinstance(setting.check, Number):
            form = {"type": int if setting.check.is_whole else float, "metavar": setting.metavar or "N"}
        flags = filter(None, (setting.short, "--" + name.replace("_", "-")))
        group.add_argument(*flags, default=None, help=f"{setting.help} Default: {default}.", **form)


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, as keywords for `run`."""
    return {name: value for name in SETTINGS if (value := getattr(arguments, name, None)) is not None}
