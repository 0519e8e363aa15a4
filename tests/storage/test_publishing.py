"""An output appears where it was asked for, once, and at no cost to any other file."""

import asyncio
import itertools
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.helpers import pairs, parts_of, run_script

import aiomr
from aiomr import Job, items, system
from aiomr.storage import scratch
from aiomr.storage.commit import Committer

PASS = Job(pairs)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["linux", "portable"])
def either_system(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(system, "_rename", lambda *_: False)
        monkeypatch.setattr(system, "get_attribute", lambda *_: None)


def staged(text, output="out", suffix="", overwrite=True):
    """Do all but publish an output of two parts. Returns the function that publishes it and cleans up."""
    staging = Committer(output, overwrite=overwrite)
    staging.check()
    staging.create()
    files = [staging.folder_for(attempt).new_file() for attempt in (0, 1)]
    for file in files:
        Path(file).write_text(text)

    def publish():
        try:
            staging.publish([[file] for file in files], suffix)
        finally:
            scratch.remove_staging(staging.path)

    return publish


def refusal(pool, output, error=aiomr.Error):
    """The message for an output that must be refused before the mapper is called."""
    with pytest.raises(error) as caught:
        pool.run_sync(Job(lambda _: 1 / 0), items([0]), output=output, overwrite=True)
    assert not isinstance(caught.value, aiomr.TaskFailed)
    return str(caught.value)


@pytest.mark.parametrize(
    "url", ["nosuchscheme://bucket/out", "S3://b", "hdfs:/out", "zip://a::b", "cache::s3://b/out", "a/gs://b"]
)
def test_a_url_is_never_written_as_a_local_folder(pool, url):
    for output in (url, Path(url), Path(url).absolute(), aiomr.parquet(url), "file://elsewhere/out"):
        assert "URL" in refusal(pool, output)
    assert not os.listdir()


def test_a_file_url_and_a_name_with_a_colon_are_local(pool, tmp_path):
    for output in ((tmp_path / "a b").as_uri(), Path(f"file://{tmp_path}/c"), f"file://localhost{tmp_path}/d", "at:1"):
        pool.run_sync(PASS, items([(1, 2)]), output=output)
    assert sorted(os.listdir()) == ["a b", "at:1", "c", "d"]


def test_an_output_that_cannot_be_published_is_refused_before_the_work(pool, tmp_path, monkeypatch):
    assert "working folder" in refusal(pool, ".")
    assert "needs a name" in refusal(pool, aiomr.csv(""))
    assert "mount point" in refusal(pool, "/")
    Path("file").touch()
    Path("loop").symlink_to("loop")
    Path("bound here").mkdir()
    assert "not a folder" in refusal(pool, "file/new/out")
    assert "not a folder" in refusal(pool, "loop/out")
    for output in ("x" * 300, f"new/{'x' * 300}/out", "x/" * 3000):
        assert "too long" in refusal(pool, output)

    Path("file").write_text(f"36 35 98:0 /data {tmp_path}/bound\\040here rw - ext4 /dev/root rw\n")
    monkeypatch.setattr(system, "_MOUNTS", tmp_path / "file")
    assert "mount point" in refusal(pool, "bound here")
    monkeypatch.setattr(os, "access", lambda *_: False)  # which a mode would not make so for root
    assert "read-only" in refusal(pool, "out")
    assert sorted(os.listdir()) == ["bound here", "file", "loop"]


@pytest.mark.parametrize(
    "name", ["part-00000.my_edits.txt", "part-00001.bak", "part-000002", ".env", ".git/HEAD", ".ipynb_checkpoints/a.py"]
)
def test_overwrite_spares_a_users_file(either_system, name):
    staged("old")()
    publish = staged("new")
    (mine := Path("out", name)).parent.mkdir(exist_ok=True)
    mine.write_text("old")

    for attempt in (publish, lambda: staged("new")):
        with pytest.raises(aiomr.OutputExists, match=name.partition("/")[0]):
            attempt()
    assert (mine.read_text(), set(parts_of("out")), os.listdir()) == ("old", {b"old"}, ["out"])


def test_overwrite_spares_a_file_that_is_named_like_a_part():
    staged("old")()
    if not system.get_attribute(Path("out/_SUCCESS"), "user.aiomr.parts"):
        pytest.skip("this file system has no extended attributes")
    shutil.copy("out/part-00000", "out/part-00002")
    with pytest.raises(aiomr.OutputExists, match="part-00002"):
        staged("new")


def test_a_file_that_arrives_after_the_last_check_is_kept(either_system, monkeypatch):
    staged("old")()
    exchange = system.exchange
    monkeypatch.setattr(system, "exchange", lambda *both: Path("out/mine").touch() or exchange(*both))
    staged("new")()
    assert (Path("out/mine").exists(), parts_of("out"), os.listdir()) == (True, [b"new"] * 2, ["out"])


@pytest.mark.parametrize("is_output", [True, False])
def test_what_tools_leave_behind_does_not_block_overwrite(either_system, is_output):
    Path("out/.ipynb_checkpoints").mkdir(parents=True)
    names = [".DS_Store", "Thumbs.db", "._part-00000.lzo"]
    if is_output:  # as release 0.1.0 wrote it, with no list of its parts
        names += ["_SUCCESS", "part-00000.lzo", "part-00000.lzo.index", ".part-00000.lzo.crc", "part-00003.lzo"]
        names += [".ipynb_checkpoints/part-00000-checkpoint.lzo"]
    for name in names:
        Path("out", name).touch()
    staged("new")()
    assert sorted(os.listdir("out")) == ["_SUCCESS", "part-00000", "part-00001"]


@pytest.mark.parametrize("before", ["no overwrite", "nothing", "an empty folder", "an output"])
def test_of_threads_that_race_for_an_output_one_wins(either_system, before):
    def wins(publish):
        start.wait()
        try:
            publish()
        except aiomr.OutputExists:
            return False
        return True

    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as threads:
        for output in map(str, range(40)):
            if before == "an output":
                staged("old", output)()
            elif before == "an empty folder":
                os.mkdir(output)
            racing = [staged(str(number), output, overwrite=before != "no overwrite") for number in range(4)]
            (winner,) = itertools.compress(range(4), list(threads.map(wins, racing)))
            assert parts_of(output) == [b"%d" % winner] * 2
    assert len(os.listdir()) == 40


async def test_of_jobs_that_race_for_an_output_one_wins():
    async with aiomr.Pool(workers=2) as pool:
        for number in range(10):
            racing = [pool.run(PASS, items([(n, n)]), output=f"out{number}") for n in range(4)]
            ends = await asyncio.gather(*racing, return_exceptions=True)
            assert sum(not isinstance(end, aiomr.OutputExists) for end in ends) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it needs renameat2")
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_crash_at_any_step_of_publishing_leaves_an_output(tmp_path, can_exchange):
    """A child dies before its nth call to the system. With no exchange, the next pool's sweep mends the gap."""
    out, _ = run_script(
        tmp_path,
        f"""
        import glob, itertools, os, pathlib, sys
        from aiomr import system
        from aiomr.storage import commit, scratch

        def publish(text, steps=None):
            way = commit.Committer("out", overwrite=True)
            way.create()
            pathlib.Path(part := way.folder_for(0).new_file()).write_text(text)
            if steps:
                sys.addaudithook(lambda *_: next(steps, None) is None and os._exit(9))
            way.publish([[part]], "")

        if not {can_exchange}:
            system._rename = lambda *_: False
        for count in itertools.count():
            publish("old")
            if not os.fork():
                publish("new", iter(range(count)))
                os._exit(0)
            status = os.wait()[1]
            assert os.path.exists("out/_SUCCESS") or not {can_exchange}
            for left in glob.glob(".aiomr-*"):
                scratch.remove_staging(left)
            assert sorted(os.listdir()) == ["out", "program.py"]
            print(open("out/part-00000").read())
            if not status:
                break
        """,
    )
    assert [text for text, _ in itertools.groupby(out.split())] == ["old", "new"]


def test_scratch_is_not_a_url_either():
    with pytest.raises(aiomr.UsageError, match="is a URL"):
        aiomr.Pool(scratch="nosuchscheme://bucket/tmp")


def test_an_earlier_output_is_replaced_only_by_one_that_is_on_the_disk(pool, tmp_path, monkeypatch):
    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "out" / "part-00000").read_text()

    synced = {}
    pool.run_sync(aiomr.Map(str), aiomr.items(["old"]), output=tmp_path / "out")
    monkeypatch.setattr(os, "fsync", note)
    pool.run_sync(aiomr.Map(str), aiomr.items(["new"]), output=tmp_path / "out", overwrite=True)

    assert synced == {path.stat().st_ino: "old\n" for path in [tmp_path / "out", *(tmp_path / "out").iterdir()]}
