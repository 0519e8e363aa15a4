"""Steps, pipes, a job's own arguments, and advice, in the shell."""

import os
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import ENV, cli

import aiomr
from aiomr.cli.advice import with_flags
from aiomr.cli.loading import load_job

STEPS = """
import sys
import aiomr
same = aiomr.Map(lambda record: record)
shown = aiomr.Map(repr)
job = same | shown
"""
RUN = f"{shlex.quote(sys.executable)} -m aiomr run -q -w1 job.py"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(STEPS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # which loading a job adds to


def shell(line):
    return subprocess.run(["bash", "-c", line], capture_output=True, text=True, env=ENV, timeout=60)


def printed(line):
    done = shell(line)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_job_that_is_meant(tmp_path):
    (tmp_path / "job.py").write_text(STEPS + "longer = job | same\nalias = longer\n")
    assert len(load_job("job.py").members) == 3
    (tmp_path / "job.py").write_text(STEPS + "other = shown | same\n")
    with pytest.raises(aiomr.UsageError, match=r"name one as job\.py:JOB.*same, shown, job, other"):
        load_job("job.py")
    assert isinstance(load_job("job.py:shown"), aiomr.Map)


def test_a_jobs_own_arguments_reach_the_host_and_the_workers(tmp_path):
    (tmp_path / "job.py").write_text(
        "import aiomr, sys\nseen = sys.argv[:]\njob = aiomr.Map(lambda _: ' '.join(seen + sys.argv))"
    )
    assert printed(f"echo | {RUN} - -- -o x -- --help") == [" ".join(["job.py -o x -- --help"] * 2)]


def test_every_kind_of_pipe(tmp_path):
    (tmp_path / "file").write_text("d\n")
    inputs = "<(echo a | gzip) fifo /dev/stdin /dev/fd/7 /dev/null file 7<file"
    lines = printed(f"mkfifo fifo; echo b >fifo & echo c | {RUN} {inputs}")
    assert lines == list(map(repr, "abcdd"))


def test_an_error_names_the_pipe_and_the_flag():
    done = shell(rf"printf 'a\n\xe9\n' | {RUN} -")
    assert done.returncode == 1
    assert "standard input, line 2" in done.stderr
    assert "--encoding cp1252, --errors replace" in done.stderr


def test_a_pipe_is_read_once():
    done = cli("run", "job.py", "-", "/dev/stdin", input="")
    assert (done.returncode, done.stderr) == (
        2,
        "aiomr: standard input can be read only once, but it is named 2 times\n",
    )


def test_python_is_pointed_to_items(pool):
    os.mkfifo("fifo")
    for source in ("fifo", "fi*", aiomr.csv("fifo"), aiomr.parquet("fifo")):
        with pytest.raises(aiomr.InputError, match=r"is a pipe.*aiomr\.items"):
            pool.run_sync(aiomr.Map(repr), source)


def test_a_limit_ends_an_endless_pipe():
    assert printed(f"yes | {RUN} - <(yes n) --limit 5") == ["'y'"] * 5
    rows = """(echo a,b; yes $'1,"x\\ny"') | gzip"""
    assert printed(f"{rows} | {RUN} - -f csv --limit 3") == [repr({"a": "1", "b": "x\ny"})] * 3


@pytest.mark.parametrize(
    ("data", "flags", "records"),
    [
        (r"a\nb\n\nc\n\n", r"--record-delimiter '\n\n'", ["a\nb", "c"]),
        (r"1\n a\n2\n", "--record-start '[0-9]'", ["1\n a", "2"]),
        (r"\xff\n", "-f files", [b"\xff\n"]),
        (r'a,b\nNA,"\\"x"\n', r"-f csv --null-values NA,- --escape '\'", [{"a": None, "b": '"x'}]),
    ],
)
def test_flags_for_records(data, flags, records):
    assert printed(f"printf '{data}' | {RUN} - {flags} --backend inline") == list(map(repr, records))


def test_rows_to_a_stream_and_to_partitions():
    start = f"""printf '{{"day": "a", "n": 1}}\\n{{"day": "b", "n": 2}}' | {RUN}:same - -f jsonl --backend inline"""
    assert printed(f"{start} --output-format csv") == ["day,n", "a,1", "b,2"]
    printed(f"{start} -o out --output-format parquet --partition-by day")
    assert pq.read_table("out/day=b") == pa.table({"n": [2]})
    assert "needs -o" in shell(f"{start} --output-format csv --partition-by day").stderr


@pytest.mark.parametrize(
    ("message", "flags"),
    [
        ("pass quoting=False, or raise max_record_size=", "--no-quoting, --max-record-size"),
        ('pass decimal="," or skip_rows=2', "--decimal ',', --skip-rows 2"),
        ("Read it with aiomr.parquet(...); or pass codec='none'", "--format parquet, --input-codec none"),
        ("failed\n  record: 'limit=5'\n    f(header=True)", ""),
        ("use overwrite=True (--overwrite), leave out combiner=, and see t/types=3/ or errors=many", ""),
    ],
)
def test_keywords_are_given_as_flags(message, flags):
    assert with_flags(message) == message + f"\nOn the command line: {flags}" * bool(flags)
