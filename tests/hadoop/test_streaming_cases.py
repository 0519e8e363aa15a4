"""Whole command lines, against the output of Hadoop 3.5 in local mode."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.helpers import ROOT, cli, records_of
from support.streaming_helpers import stream

import aiomr

CASES = ROOT / "tests" / "data" / "streaming"
ABOUT = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(CASES.glob("*/case.json"))}


@pytest.fixture
def arguments(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return json.loads(Path("args.json").read_bytes())


def lines_and_keys(path):
    lines = path.read_bytes().splitlines()
    return sorted(lines), [line.partition(b"\t")[0] for line in lines]


@pytest.mark.parametrize("name", [name for name, case in ABOUT.items() if not case["exit_code"]])
def test_output_and_counters_are_hadoops(pool, name, arguments):
    case, result = ABOUT[name], stream(pool, arguments)

    assert sorted(os.listdir("output")) == sorted(os.listdir("expected"))
    for part in Path("output").glob("part-*"):
        expected, decoded = Path("expected", part.name), Path("decoded", part.stem)
        if case["compare"] == "exact":
            assert part.read_bytes() == expected.read_bytes()
        elif case["compare"] == "values_unordered":
            assert lines_and_keys(part) == lines_and_keys(expected)
        elif case["compare"] == "decompressed":
            assert aiomr.codecs.for_path(part).decompress(part.read_bytes(), 1 << 20) == decoded.read_bytes()
        else:
            rows = map(json.loads, decoded.with_suffix(".jsonl").read_bytes().splitlines())
            assert records_of(pool, aiomr.sequencefile(part)) == [(row["key"], row["value"]) for row in rows]
            header = expected.read_bytes().partition(b"Codec")[0]
            assert part.read_bytes().startswith(header)

    groups = case["counters"].items()
    assert result.counters == {f"{group},{each}": value for group, named in groups for each, value in named.items()}
    counted = {
        "MAP_INPUT_RECORDS": result.stats.map.records_in,
        "MAP_OUTPUT_RECORDS": result.stats.map.records_out,
        "REDUCE_INPUT_GROUPS": sum(each.figures.get("reduce.groups", 0) for each in result.history.committed),
        "REDUCE_OUTPUT_RECORDS": result.stats.reduce.records_out,
    }
    assert {each: counted[each] for each in case["task_counters"]} == case["task_counters"]


@pytest.mark.parametrize("name", [name for name, case in ABOUT.items() if case["exit_code"]])
def test_exit_codes_are_hadoops(name, arguments):
    before = sorted(Path().rglob("*"))
    finished = cli("streaming", *arguments, "--workers", 1)
    assert finished.returncode == ABOUT[name]["exit_code"]
    assert "aiomr: " in finished.stderr and "Traceback" not in finished.stderr
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("name", ["counters"])
def test_the_command_shows_statuses_logs_and_counters_and_saves_a_report(arguments):
    finished = cli("streaming", "-w", 1, *arguments, "--report", "run.html")
    assert (finished.returncode, finished.stdout) == (0, "")
    assert "\tText stats\n\t\tlines=13\n\t\twords=100\n" in finished.stderr
    assert "\t\tReduce input groups=7\n" in finished.stderr
    assert "map-0: finished\n" in finished.stderr and "an ordinary log line\n" in finished.stderr
    assert "counts.py" in Path("run.html").read_text()
