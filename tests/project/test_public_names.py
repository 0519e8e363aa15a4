"""`help()` explains each public name, and a type checker catches a wrong argument to one."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest
from support.helpers import ROOT

import aiomr

# Users read these, and never make one.
MADE_BY_AIOMR = {"Broadcast", "History", "Progress", "Result", "Running", "Stats", "SyncResult", "identity"}


@pytest.mark.parametrize("name", aiomr.__all__)
def test_help_explains_the_name_and_its_arguments(name):
    public = getattr(aiomr, name)
    text = public.__doc__
    assert text and not (dataclasses.is_dataclass(public) and text.startswith(f"{name}("))
    is_plain_error = inspect.isclass(public) and issubclass(public, aiomr.Error) and name != "BadRecord"
    if callable(public) and name not in MADE_BY_AIOMR and not is_plain_error:
        arguments = [
            each.name for each in inspect.signature(public).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        assert [each for each in arguments if not re.search(rf"\b{each}\b", text)] == []


PROGRAM = """
from collections.abc import Iterator
from pathlib import Path

import aiomr

def words(line: str) -> Iterator[tuple[str, int]]:
    yield line, 1

def bare(line: str) -> Iterator[str]:
    yield line

job = aiomr.Job(words, aiomr.Sum())
result = aiomr.run_sync(job, [Path("a")], partitions=2)
aiomr.run_sync(aiomr.Job({"a": words, "b": words}, aiomr.Join()), {"a": result, "b": aiomr.csv("b", encoding="cp1252")})
aiomr.Job(bare)  # wrong
aiomr.run_sync(job, 3)  # wrong
aiomr.run_sync(job, "a", partitions="2")  # wrong
aiomr.text("a", encodng="utf-8")  # wrong
aiomr.csv("a", encoding=8)  # wrong
aiomr.Join("inside")  # wrong
"""


def test_a_type_checker_finds_the_wrong_arguments_and_no_others(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    checked = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    found = {int(number) for number in re.findall(r"program.py:(\d+): error", checked.stdout)}
    assert found == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, checked
