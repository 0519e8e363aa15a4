"""aiomr.Command: beside Python functions, and with scripts that behave badly."""

import asyncio
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.helpers import eventually, listed, pairs, script, words
from support.streaming_helpers import shell_script

import aiomr
from aiomr import Command, Job
from aiomr.hadoop import fields

WORDS = ["awk", r'{ for (i = 1; i <= NF; i++) print $i "\t1" }']
SUMS = ["awk", "-F\t", r'{ n[$1] += $2 } END { for (key in n) print key "\t" n[key] }']  # in no particular order
LARGE = b"0123456789abcde\n" * 65536


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small").write_bytes(b"a\t1\nb\n")
    Path("large").write_bytes(LARGE)


def add_up(key, values):
    yield key, sum(map(int, values))


def mapped(pool, command, source="small", **options):
    job = Job(command if isinstance(command, Command) else Command(command))
    return list(pool.run_sync(job, source, **{"split_size": "1GB"} | options))


def failure(pool, command, source="small", **options):
    with pytest.raises(aiomr.TaskFailed) as caught:
        mapped(pool, command, source, **options)
    return caught.value


def noted_pid(name="pid"):
    return int(eventually(lambda: Path(name).exists() and Path(name).read_text()))


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    "job",
    [
        Job(Command(WORDS), add_up),
        Job(words, Command(SUMS)),
        Job(words, add_up, combiner=Command(SUMS)),
        Job(Command(WORDS), Command(SUMS), combiner=add_up),
        Job(Command(WORDS), add_up, combiner=Command(SUMS), sort_key=aiomr.KeyFields("-nr")),
    ],
)
def test_commands_and_functions_mix_however_often_they_spill(small_pool, job):
    rng = random.Random(3)
    lines = [" ".join(str(rng.randrange(300)) for _ in range(8)) for _ in range(900)]
    result = small_pool.run_sync(job, aiomr.items(lines), partitions=2, split_size=150)
    assert {key: int(value) for key, value in result.to_dict().items()} == Counter(" ".join(lines).split())
    assert result.stats.spills > 2


def test_a_combiner_command_leaves_python_keys_as_they_were(pool):
    source = aiomr.items([((10, "a"), 1), ((9, "a"), 2), ((10, "a"), 3)])
    job = Job(pairs, listed, combiner=Command("cat", key_fields=2))
    assert list(pool.run_sync(job, source, partitions=1)) == [((9, "a"), ["2"]), ((10, "a"), ["1", "3"])]
    with pytest.raises(aiomr.TaskFailed, match="key_fields=2"):
        pool.run_sync(Job(pairs, listed, combiner=Command("cat")), source)


def test_records_that_are_not_lines_become_lines(pool):
    records = ["a\tb\n", ("c", 1, 2.0), {"d": None}, b"\xff\t"]
    assert mapped(pool, "cat", aiomr.items(records)) == [
        ("a", "b"),
        ("c", "1\t2.0"),
        ('{"d": null}', ""),
        ("\udcff", ""),
    ]
    assert "holds a line break" in str(failure(pool, "cat", aiomr.items(["a\nb"])))
    with pytest.raises(aiomr.TaskFailed, match=r"the pair \('k', 'a.*b'\) holds a line break"):
        pool.run_sync(Job(pairs, Command("cat")), aiomr.items([("j", "a"), ("k", "a\nb")]))


@pytest.mark.parametrize("seed", range(20))
def test_output_is_cut_as_a_plain_reference_cuts_it(seed):
    rng = random.Random(seed)
    separator, count = rng.choice([b"\t", b"::", b"\xc2\xa7"]), rng.randint(1, 3)
    data = b"".join(rng.choices([separator, separator, b":", b"a", b"\xff", b"\n", b"\r", b"\r\n"], k=400))
    cuts = sorted(rng.sample(range(1, len(data)), 80))
    blocks = list(fields.whole_lines((data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)])), 8))
    assert blocks == list(fields.whole_lines([data], 8))
    sides = (fields.Rows.of_lines(block, separator).cut(count) for block in blocks)
    got = [pair for both in sides for pair in zip(*(side.view("binary").to_pylist() for side in both))]
    split = (line.split(separator) for line in data.splitlines())
    assert got == [(separator.join(each[:count]), separator.join(each[count:])) for each in split]


def test_a_line_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(fields, "LONGEST_RECORD", 1000)
    with pytest.raises(aiomr.OutputError, match="without ending a line"):
        list(fields.whole_lines(iter(lambda: b"endless", None), 8))


def test_a_script_sees_each_file_apart_and_whole(pool):
    assert mapped(pool, "wc -l", ["small", "small", "large"]) == [("2", ""), ("2", ""), ("65536", "")]


def test_a_failure_names_the_command_its_input_its_status_and_its_last_words(pool):
    command = shell_script("bad", r"seq 5000 >&2; printf 'reporter:status:at step 2\nboom\033[2J' >&2; exit 3")
    error = failure(pool, command + " now")
    for fact in ("`./bad now`", "small", "status 3", "at step 2", "5000", r"boom\x1b[2J"):
        assert fact in str(error)
    assert "4000" not in str(error) and len(error.history.attempts) == 4


def test_a_retry_counts_once(pool):
    body = "echo reporter:counter:g,n,2 >&2; cat; case $mapred_task_id in *_0) kill -SEGV $$;; esac"
    result = pool.run_sync(Job(Command(shell_script("flaky", body))), "small", split_size="1GB")
    assert (list(result), result.counters, result.stats.retries) == ([("a", "1"), ("b", "")], {"g,n": 2}, 1)


@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"print(1)\n", "no #! line"),
        (b"#!/usr/bin/env python3\r\nprint(1)\r\n", "carriage return"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte-order mark"),
        (b"#!/opt/none/python\n", "names /opt/none/python"),
    ],
)
def test_a_program_that_cannot_start_fails_at_once_with_the_cause(pool, content, cause, mode):
    if content:
        Path("mapper").write_bytes(content)
        Path("mapper").chmod(mode)
    error = failure(pool, "./mapper")
    assert cause in str(error) and len(error.history.attempts) == 1


def test_a_flood_on_standard_error_and_a_huge_line(pool):
    command = shell_script("loud", r"tr -d '\n' < large >&2; tr -d '\n' < large; echo; cat")
    assert mapped(pool, command, "large")[:2] == [(LARGE.decode().replace("\n", ""), ""), ("0123456789abcde", "")]


def test_standard_input_can_be_opened_by_name(pool):
    assert len(mapped(pool, "cat /dev/stdin", "large")) == 65536


@pytest.mark.parametrize("command", ["echo a", "head -1"])
def test_leaving_input_unread_fails_only_if_there_is_much(pool, command):
    assert [key for key, _ in mapped(pool, command)] == ["a"]
    assert "broken pipe" in str(failure(pool, command, "large", max_attempts=1))


def test_a_background_child_ends_with_its_task(pool):
    assert mapped(pool, shell_script("leaves", "sleep 300 & echo $! > pid; cat")) == [("a", "1"), ("b", "")]
    eventually(lambda: is_gone(noted_pid()))


def test_a_silent_script_times_out_and_one_that_reports_does_not(pool):
    busy = shell_script("busy", "for n in 1 2 3 4 5 6 7 8 9; do echo reporter:status:$n >&2; sleep 0.2; done; cat")
    assert len(mapped(pool, busy, task_timeout=1.2, max_attempts=1)) == 2
    failure(pool, shell_script("stuck", "sleep 300 & echo $! > pid; wait"), task_timeout=0.5, max_attempts=1)
    eventually(lambda: is_gone(noted_pid()))


def test_a_losing_attempts_script_is_killed(pool):
    body = "case $mapred_task_id in *_000000_0) sleep 300 & echo $! > pid; wait;; esac; cat"
    result = pool.run_sync(Job(Command(shell_script("slow", body))), ["small"] * 4, split_size="1GB")
    assert len(list(result)) == 8 and result.stats.backups
    eventually(lambda: is_gone(noted_pid()))


def test_scripts_die_when_the_host_is_killed(tmp_path):
    shell_script("stuck", "sleep 300 & echo $! > pid; wait")
    source = "import aiomr; aiomr.run_sync(aiomr.Job(aiomr.Command('./stuck')), 'small', workers=1, scratch='.')"
    with script(tmp_path, source) as host:
        pid = noted_pid()
        host.kill()
    eventually(lambda: is_gone(pid))


async def test_inline_runs_commands_and_a_cancel_kills_them():
    async with aiomr.Pool(backend="inline") as pool:
        result = await pool.run(Job(Command(WORDS), Command(SUMS), combiner=Command(SUMS)), "small")
        assert await result.to_dict() == {"a": "1", "1": "1", "b": "1"}
        stuck = Command(shell_script("stuck", "echo $$ > pid; exec sleep 300"))
        running = pool.submit(Job(stuck), "small", split_size="1GB")
        pid = await asyncio.to_thread(noted_pid)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await asyncio.to_thread(eventually, lambda: is_gone(pid))


def test_a_file_name_is_never_run(pool):
    Path(name := "a;touch x $(touch y)").write_text("1\n")
    printer = [sys.executable, "-Sc", "import os; print(os.environ['map_input_file'])"]
    assert mapped(pool, printer, name) == [(f"file:{Path(name).absolute()}", "")]
    assert not Path("x").exists() and not Path("y").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"command": " "}, "a command is"),
        ({"command": ["cat", 1]}, "a command is"),
        ({"command": "cat", "key_fields": 0}, "key_fields=0"),
        ({"command": "cat", "separator": ""}, "separator"),
        ({"command": "cat", "files": ["none"]}, "does not exist"),
        ({"command": "cat", "files": ["small#../x"]}, "without a slash"),
        ({"command": "cat", "files": ["small#large", "large"]}, "both be shipped"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(aiomr.UsageError, match=re.escape(cause)):
        Command(**arguments)
