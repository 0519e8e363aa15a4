"""What a new user tries first either works or gets advice that fits."""

import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.helpers import ENV

import aiomr
from aiomr.cli import _Interrupter
from aiomr.cli.advice import with_flags


def test_checkpoint_without_an_output_folder_prints(tmp_path):
    (tmp_path / "j.py").write_text("import aiomr\njob = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())")
    (tmp_path / "w.txt").write_text("a\na\n")
    command = [sys.executable, "-m", "aiomr", "run", "j.py", "w.txt", "-w1", "--checkpoint", "ck"]
    assert subprocess.check_output(command, cwd=tmp_path, env=ENV) == b"a\t2\n"


def test_quick_second_interrupt_is_ignored(monkeypatch):
    handler = _Interrupter()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 5.0)
        with pytest.raises(KeyboardInterrupt):
            handler()
        handler()
        patch.setattr(time, "monotonic", lambda: 7.0)
        with pytest.raises(KeyboardInterrupt):
            handler()


def test_advice_on_an_archive_ends_with_how_to_read_it():
    message = "a.zip is not a text file, by its name. Unpack it; or, if it is one, pass codec='none'"
    assert with_flags(message).endswith("Unpack it")


def test_plain_pool_advises_and_drains():
    job, connection = aiomr.Map(str), sqlite3.connect(":memory:")
    with aiomr.Pool(workers=1) as pool, ThreadPoolExecutor() as threads:
        with pytest.raises(aiomr.UsageError, match=r"pool\.run_sync"):
            pool.submit(job, aiomr.items([1]))
        with pytest.raises(aiomr.UsageError, match="name a folder"):
            pool.run_sync(job, aiomr.items([1]), checkpoint=True)
        with pytest.raises(aiomr.Error, match="read in another thread"):
            list(pool.stream_sync(job, aiomr.items(row for row in connection.execute("select 1"))))
        connection.close()
        answer = threads.submit(pool.run_sync, aiomr.Map(lambda n: time.sleep(0.1) or n), aiomr.items([1]))
        while not (pool.status().jobs or answer.done()):
            time.sleep(0.001)
        pool.close_sync(drain=60)
        assert list(answer.result()) == [1]
        assert pool.status().state == "closed"
    pool.close_sync()
