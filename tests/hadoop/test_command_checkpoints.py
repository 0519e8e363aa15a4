"""A command's saved tasks are reused only while its line, its variables and its files stay the same."""

import sys
from pathlib import Path

import pytest
from support.helpers import ENV, cli, parts_of

import aiomr
from aiomr.shipping.fingerprint import Fingerprint


@pytest.mark.parametrize("changed", ["map.py", "helper.py", "table.txt", "shipped/deep/file", "unrelated.py"])
def test_files_that_a_command_reaches_count(tmp_path, monkeypatch, changed):
    monkeypatch.chdir(tmp_path)
    Path("shipped/deep").mkdir(parents=True)
    texts = {"map.py": "import helper", "helper.py": "open('table.txt')"}
    for name in ("map.py", "helper.py", "table.txt", "shipped/deep/file", "unrelated.py"):
        Path(name).write_text(texts.get(name, ""))
    command = aiomr.Command(["sh", "-c", f"{sys.executable} map.py | sort"], files=["shipped"])
    before = Fingerprint(command).digest()
    Path(changed).write_text("# edited")

    assert (Fingerprint(command).digest() == before) == (changed == "unrelated.py")


def test_the_line_and_the_variables_count_but_not_the_terminal(monkeypatch):
    def digest(line="cat", **options):
        return Fingerprint(aiomr.Command(line, **options)).digest()

    first = digest()
    monkeypatch.setenv("SSH_TTY", "another")
    assert digest() == first not in (digest("cat -n"), digest(env={"A": "1"}))
    monkeypatch.setenv("THRESHOLD", "3")
    assert digest() != first


def test_a_program_is_never_given_part_of_a_split(pool, tmp_path, monkeypatch):
    (source := tmp_path / "in").write_text("a\n" * 100)
    job, settings = aiomr.Job(aiomr.Command("wc -l")), {"output": tmp_path / "out", "checkpoint": tmp_path / "c"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("aiomr.storage.commit.Committer.publish", lambda *_: 1 / 0)
        pool.run_sync(job, source, split_size=100, **settings)
    pool.run_sync(job, source, split_size=200, **settings)

    assert [part.split() for part in parts_of(tmp_path / "out")] == [[b"100"]]


def test_streaming_keeps_its_map_tasks_when_the_reducer_is_mended(tmp_path):
    def streaming(seed):
        line = "-input in -output out -mapper map.sh -reducer reduce.sh --checkpoint c --workers 1"
        return cli("streaming", *line.split(), cwd=tmp_path, env=ENV | {"PYTHONHASHSEED": seed})

    (tmp_path / "in").write_text("b\na\n")
    (tmp_path / "map.sh").write_text("#!/bin/sh\necho reporter:counter:own,tasks,1 >&2; echo $$; cat\n")
    (tmp_path / "reduce.sh").write_text(f"#!/bin/sh\ncat > {tmp_path}/seen; exit 1\n")
    assert streaming("1").returncode == 1
    (tmp_path / "reduce.sh").write_text("#!/bin/sh\ncat\n")
    resumed = streaming("2")

    assert "tasks=1" in resumed.stderr
    assert parts_of(tmp_path / "out") == [(tmp_path / "seen").read_bytes()]  # with the first mapper's process id
