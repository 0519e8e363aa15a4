"""Pipes are mapped while they are open, and output is printed as it comes."""

import bz2
import glob
import gzip
import io
import lzma
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from itertools import pairwise

import pytest
from support.helpers import ENV, cli, eventually

import aiomr
from aiomr.cli import pipes
from aiomr.cli.printing import Printer
from aiomr.formats.lines.piped import Piped

JOBS = """
import aiomr
same = aiomr.Map(lambda record: record)
number = aiomr.Map(int)
"""
PACKERS = [bytes, gzip.compress, bz2.compress, lzma.compress, aiomr.codecs.get("zstd").compress]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOBS)
    monkeypatch.chdir(tmp_path)


@contextmanager
def started(job, *flags):
    command = [sys.executable, "-m", "aiomr", "run", f"job.py:{job}", "-", "-w1", "--scratch", "scratch", *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=ENV, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as process:
        (watchdog := threading.Timer(60, process.kill)).start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def answer(process, data):
    process.stdin.write(data)
    return process.stdout.readline()


def test_lines_are_printed_as_they_come_and_a_failure_says_so():
    with started("number", "--skip-bad-records", "1", "--report", "run.html") as process:
        assert answer(process, b"1\n2") == b"1\n"
        assert answer(process, b"3\nbad\n") == b"23\n"
        assert answer(process, b"4\n") == b"4\n"
        eventually(lambda: len(glob.glob("scratch/**/extract-*", recursive=True)) <= 1)  # the one being written
        process.stdin.write(b"worse\n")
        assert process.wait() == 1
        message = process.stderr.read().decode()
    assert "skip_bad_records=1" in message
    assert "The output is incomplete" in message
    assert os.path.exists("run.html")
    assert os.listdir("scratch") == []


def test_compressed_rows_are_printed_as_they_come_until_ctrl_c():
    packer = zlib.compressobj(wbits=31)

    def packed(data):
        return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)

    with started("same", "-f", "csv", "--output-format", "csv", "--output-columns", "b,a") as process:
        assert answer(process, packed(b'a;b\n1;2\n3;"x\n')) == b"b,a\n"
        assert process.stdout.readline() == b"2,1\n"
        assert answer(process, packed(b'y"\n')) == b'"x\n'
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert os.listdir("scratch") == []


def test_a_limit_does_not_wait_for_more_and_the_summary_names_the_line():
    with started("number", "--limit", "3", "--skip-bad-records", "1") as process:
        assert answer(process, b"1\n") == b"1\n"
        assert answer(process, b"x\n2\n3\nhal") == b"2\n"
        assert (process.wait(), process.stdout.read()) == (0, b"")
        assert b"skipped  standard input, line 2:" in process.stderr.read()


def test_a_table_waits_for_all_its_columns():
    done = cli("run", "job.py:same", "-", "-f", "jsonl", "--output-format", "csv", "-w1", input='{"a": 1}\n{"b": 2}\n')
    assert done.stdout == "a,b\n1,\n,2\n"


@contextmanager
def fifo(pieces, *, pause=0.0):
    """A FIFO through which the pieces come. A piece that is a function is called instead."""

    def write():
        with suppress(BrokenPipeError), open("fifo", "wb", buffering=0) as file:
            for piece in pieces:
                piece() if callable(piece) else file.write(piece)
                time.sleep(pause)

    os.mkfifo("fifo")
    (writer := threading.Thread(target=write, daemon=True)).start()
    yield "fifo"
    writer.join()
    os.unlink("fifo")


def piped(source, tmp_path, *, has_reducer=False):
    return Piped(source, str(tmp_path), "records", is_live=not has_reducer, has_reducer=has_reducer)


@pytest.mark.parametrize("seed", range(15))
def test_a_pipe_gives_what_a_file_does_wherever_its_writer_pauses(pool, tmp_path, seed):
    rng = random.Random(seed)
    make, options, head, rows = [
        (aiomr.text, {}, "\ufeff", ["é\n", "b\r\n", "\n", "c\r", "\ufeffd\n"]),
        (aiomr.text, {"delimiter": "\n\n"}, "", ["a\n", "\n", "\r\n", "b"]),
        (aiomr.text, {"record_start": "#", "encoding": "utf-16"}, "", ["#é\n", " b\n", "\r\n"]),
        (aiomr.csv, {}, "Sales in 2024\n\na;b\n", ['1;"2\n\n3"\n', "4;5\r\n", "6;7\n"]),
        (aiomr.jsonl, {}, "", ['{"a": 1}\n', "\n", "[2]\r\n"]),
    ][seed % 5]
    data = (head + "".join(rng.choices(rows, k=30))).encode(options.get("encoding", "utf-8"))
    (tmp_path / "file").write_bytes(data)
    data = PACKERS[seed // 5 and rng.randrange(1, 5)](data)
    cuts = [0, *sorted(rng.sample(range(len(data)), 6)), len(data)]
    job = aiomr.Map(repr)
    with fifo([data[start:stop] for start, stop in pairwise(cuts)], pause=0.008) as path:
        found = list(pool.stream_sync(job, piped(make(path, **options), tmp_path)))
    assert found == list(pool.run_sync(job, make("file", **options)))


def test_a_pipe_that_is_cut_short_fails(pool, tmp_path):
    with fifo([gzip.compress(b"abc")[:-3]]) as path, pytest.raises(aiomr.Error, match="cut short"):
        pool.run_sync(aiomr.Map(repr), piped(aiomr.text(path), tmp_path))


def test_a_header_that_later_rows_put_in_doubt_fails(pool, tmp_path):
    seen = queue.Queue()
    with fifo([b"a,b;c;d\n1,2\n", lambda: seen.get(timeout=30), b"3;4;5\n" * 30]) as path:
        stream = pool.stream_sync(aiomr.Map(repr), piped(aiomr.csv(path), tmp_path))
        seen.put(next(stream))
        with pytest.raises(aiomr.Error, match="another header or delimiter"):
            list(stream)


def test_a_map_task_of_a_pipe_can_be_redone(pool, tmp_path):
    job = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())
    with fifo([b"a\nb\na\n" * 100]) as path:
        source = piped(aiomr.text(path), tmp_path, has_reducer=True)
        result = pool.run_sync(job, source, faults=aiomr.faults.LostRun(task="map-0"))
    assert result.to_dict() == {"a": 200, "b": 100}
    assert result.stats.retries


@pytest.mark.parametrize("limit", [None, 1000])
@pytest.mark.parametrize("pack", PACKERS)
def test_a_pipe_is_saved_for_a_command_that_reads_it_again(pool, tmp_path, pack, limit):
    with fifo([pack(b"BZh9\nb\r\nc")]) as path:
        saved = pipes.save(aiomr.text(path), 0, str(tmp_path), limit)
    assert list(pool.run_sync(aiomr.Map(str), saved)) == ["BZh9", "b", "c"]


def test_a_reduce_task_that_is_split_is_printed_whole(tmp_path):
    def total(key, ones):
        time.sleep(0.001 if aiomr.context().task == "reduce-0" else 0)
        yield key, sum(ones)

    job, words = aiomr.Job(lambda word: [(word, 1)], total), [f"w{number}" for number in range(3000)]
    printer = Printer(aiomr.text(), printed := io.BytesIO(), str(tmp_path), holds_back=False)
    printer.run(job, aiomr.items(words), workers=2)
    assert sorted(printed.getvalue().decode().splitlines()) == sorted(f"{word}\t1" for word in words)
    assert printer.history.stats.reduce_tasks > 2
