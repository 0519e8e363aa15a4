"""All that follows from the declaration of a setting: its default, check, keyword, flag and help."""

import argparse
import math
import pydoc
import re

import numpy as np
import pytest
from support.helpers import ROOT

import aiomr
from aiomr.cli import flags
from aiomr.settings import SETTINGS, Options, PoolOptions, PoolSettings, RunOptions, RunSettings


@pytest.mark.parametrize(("settings", "options"), [(RunSettings, RunOptions), (PoolSettings, PoolOptions)])
def test_type_checkers_know_the_declared_keywords(settings, options):
    assert list(options.__annotations__) == list(settings.declared())


def test_the_reference_lists_every_setting():
    assert set(SETTINGS) <= set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE))


@pytest.mark.parametrize("settings", [RunSettings, PoolSettings])
def test_none_means_the_default_but_for_a_timeout(settings):
    assert settings.parse({name: each.default for name, each in settings.declared().items()}) == settings()
    for name in settings.declared():
        expected = math.inf if name.endswith("_timeout") else getattr(settings(), name)
        assert getattr(settings.parse({name: None}), name) == expected


def test_values_arrive_in_one_form():
    assert (PoolSettings().worker_memory, RunSettings().speculation) == (256 << 20, aiomr.Speculation())
    parsed = RunSettings.parse({"partitions": np.int8(3), "split_size": "2kB"})
    assert (type(parsed.partitions), parsed.split_size) == (int, 2000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partitions": True}, "partitions=True will not do: give a whole number from 1 to 65535"),
        ({"task_timeout": math.nan}, "task_timeout=nan will not do"),
        ({"combine": "no"}, "combine='no' will not do: give True or False"),
        ({"partition": 2}, "did you mean 'partitions'"),
        ({"workers": 2}, "is a setting of Pool"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(aiomr.UsageError, match=message):
        RunSettings.parse(options)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (aiomr.Pool, PoolOptions),
        *((method, RunOptions) for method in (aiomr.Pool.run, aiomr.Pool.run_sync, aiomr.Pool.submit)),
        *((function, Options) for function in (aiomr.run, aiomr.run_sync)),
    ],
)
def test_help_shows_each_setting(target, options):
    shown = pydoc.render_doc(target)
    for name in options.__annotations__:
        assert f"{name}={SETTINGS[name].default!r}" in shown
        assert SETTINGS[name].help in shown


def test_flags_give_only_what_was_typed():
    parser = argparse.ArgumentParser()
    flags.add_run_flags(parser)
    flags.add_pool_flags(parser)
    assert flags.options_from(parser.parse_args([])) == {}
    typed = parser.parse_args(["-p3", "--no-combine", "--task-timeout=0.5", "--worker-memory=8MiB"])
    assert flags.options_from(typed) == {
        "partitions": 3,
        "combine": False,
        "task_timeout": 0.5,
        "worker_memory": "8MiB",
    }
    assert "Default: 256MiB." in " ".join(parser.format_help().split())
