"""`aiomr run`, as a process."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from support.helpers import ENV, cli, eventually, parts_of

JOBS = """
import dataclasses, pathlib, time
import aiomr
from neighbour import split
print("loading")

@dataclasses.dataclass(frozen=True)
class Word:
    text: str

def words(line):
    print("mapping")
    aiomr.increment("lines")
    return [(Word(word), 1) for word in split(line)]

def wait(line):
    pathlib.Path("started").touch()
    time.sleep(600)

count = aiomr.Job(words, lambda word, ones: [(word.text, sum(ones))])
broken = aiomr.Job(lambda line: [(int(line), 1)])
endless = aiomr.Job(wait)
both = aiomr.Job(dict.fromkeys(["old", "new"], lambda line: [(line, len(line))]), aiomr.Join())
many = aiomr.Job(lambda line: [(n, n) for n in range(100_000)])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "jobs.py").write_text(JOBS)
    (tmp_path / "code" / "neighbour.py").write_text("def split(line): return line.split()\n")
    (tmp_path / "in.txt").write_text("b a\n\x1b[2J b\n")
    monkeypatch.chdir(tmp_path)


def start(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "aiomr", "run", *arguments, "-w1"], env=ENV, **options)


def test_results_go_to_stdout_and_everything_else_to_stderr():
    done = cli("run", "code/jobs.py:count", "in.txt", "--partitions", 1, "--worker-memory", "8MiB", "--no-speculation")
    assert (done.returncode, done.stdout) == (0, "\x1b[2J\t1\na\t1\nb\t2\n")
    assert all(text in done.stderr for text in ("loading", "mapping", "succeeded", "lines = 2"))


def test_an_output_folder_is_written_once():
    command = ("run", "code/jobs.py:count", "in.txt", "-o", "out", "-p", 3, "--backend", "inline")
    assert cli(*command).returncode == 0
    assert len(parts_of("out")) == 3
    again = cli(*command)
    assert (again.returncode, again.stdout) == (1, "")
    assert "--overwrite" in again.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["code/jobs.py:broken", "in.txt", "-w1"], 1, "<lambda>\n      broken = aiomr.Job("),
        (["code/jobs.py:count", "absent.txt", "-w1"], 1, "does not exist"),
        (["code/jobs.py:cuont", "in.txt"], 2, "Choose one of: count, broken"),
        (["absent.py:count", "in.txt"], 2, "no file 'absent.py'"),
        (["code/jobs.py:count", "in.txt", "--split-size", "big"], 2, "not a size"),
    ],
)
def test_exit_codes(arguments, status, message):
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback (most recent" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job_and_leaves_nothing(tmp_path, number):
    with start("code/jobs.py:endless", "in.txt", "--scratch", "scratch", stderr=subprocess.DEVNULL) as process:
        eventually((tmp_path / "started").exists)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert os.listdir("scratch") == []


def test_a_reader_that_leaves_early_is_no_error_to_print():
    with start("code/jobs.py:many", "in.txt", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"0\t0\n"
        process.stdout.close()
        assert process.stderr.read() in (b"", b"loading\n")
    assert process.returncode == 141


def test_a_terminal_gets_a_progress_bar_and_no_escape_codes_from_the_data():
    screen, terminal = pty.openpty()
    shown = b""
    with start("code/jobs.py:count", "in.txt", stdout=terminal, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    assert b"100%" in shown
    assert rb"\x1b[2J" + b"\t1" in shown


def test_named_sources(tmp_path):
    (tmp_path / "more.txt").write_text("b a\n")
    done = cli("run", "code/jobs.py:both", "old=in.txt", "new=more.txt", "-w1")
    assert done.stdout == "b a\t3\t3\n"
    assert "give old=PATH new=PATH" in cli("run", "code/jobs.py:both", "in.txt").stderr


def test_a_report_never_replaces_an_input(tmp_path):
    (tmp_path / "in.csv").write_text("a\n")
    assert cli("run", "code/jobs.py:count", "in.csv", "--report", "in.csv").returncode == 2
    assert (
        cli("compare", "code/jobs.py:count", "in.csv", "--vary", "combine=yes,no", "--save", "in.csv").returncode == 2
    )
    assert (tmp_path / "in.csv").read_text() == "a\n"
