"""A failure carries its whole record and, inline, the frames that a debugger needs."""

import asyncio
import gc
import io
import pdb
import subprocess
import sys
import traceback
import weakref

import psutil
import pytest
from support.helpers import ENV

import aiomr

LONG = "x" * 5000


def check(record):
    secret = len(record) + 1
    if record == LONG:
        raise ValueError(secret)
    return record


def mapper(record):
    secret = len(record) + 1
    yield record, secret // (record != LONG)


async def fetch(record):
    secret = len(record) + 1
    await asyncio.sleep(0)
    return secret // (record != LONG)


def reducer(key, values):
    secret = len(key) + 1
    yield key, secret // (key != LONG)


async def async_reducer(key, values):
    secret = len(key) + 1
    await asyncio.sleep(0)
    yield key, secret // (key != LONG)


def exhausted(record):
    secret = len(record) + 1
    return next(iter([secret] * (record != LONG)))


def pair(record):
    return [(record, 1)]


JOBS = {
    "mapper": aiomr.Job(mapper, aiomr.Sum()),
    "check": aiomr.Map(lambda text: text) | aiomr.Filter(check) | aiomr.Map(len),
    "fetch": aiomr.Map(fetch),
    "exhausted": aiomr.Map(exhausted),
    "reducer": aiomr.Job(pair, reducer),
    "async_reducer": aiomr.Job(pair, async_reducer),
}


async def streamed(job, source):
    async with aiomr.Pool(backend="inline") as pool:
        return [record async for record in pool.stream(job, source)]


def streamed_sync(job, source):
    with aiomr.Pool(backend="inline") as pool:
        return list(pool.stream_sync(job, source))


WAYS = {
    "run": lambda job, source: asyncio.run(aiomr.run(job, source, backend="inline")),
    "run_sync": lambda job, source: aiomr.run_sync(job, source, backend="inline"),
    "stream": lambda job, source: asyncio.run(streamed(job, source)),
    "stream_sync": streamed_sync,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", JOBS)
def test_pdb_opens_in_the_failing_function(name, way):
    with pytest.raises(aiomr.TaskFailed) as caught:
        WAYS[way](JOBS[name], aiomr.items(["a", LONG, "b"]))
    error, printed = caught.value, io.StringIO()

    debugger = pdb.Pdb(stdin=io.StringIO("p secret\nq\n"), stdout=printed, nosigint=True, readrc=False)
    debugger.reset()
    debugger.interaction(None, error.__traceback__)

    assert traceback.extract_tb(error.__traceback__)[-1].name == name
    assert "(Pdb) 5001" in printed.getvalue()
    assert (error.full_record, error.full_key) == ((None, LONG) if "reducer" in name else (LONG, None))
    assert len(error.record or error.key) < 300


def test_python_m_pdb(tmp_path):
    script = "import aiomr\ndef f(n):\n    secret = n + 42\n    1 / n\n"
    (tmp_path / "job.py").write_text(script + "aiomr.run_sync(aiomr.Map(f), aiomr.items([1, 0]), backend='inline')\n")
    command = [sys.executable, "-m", "pdb", "-c", "continue", tmp_path / "job.py"]
    assert "(Pdb) 42" in subprocess.run(command, input="p secret\n", text=True, capture_output=True, env=ENV).stdout


def test_a_worker_process_sends_a_copy_unless_it_is_large(pool):
    for record, copy in [({"text": LONG}, {"text": LONG}), (LONG * 300, None)]:
        with pytest.raises(aiomr.TaskFailed) as caught:
            pool.run_sync(aiomr.Map(lambda record: 1 / 0), aiomr.items([record]))
        assert caught.value.full_record == copy


def test_the_record_that_was_one_too_many_to_skip():
    with pytest.raises(aiomr.TaskFailed, match="skip_bad_records=1") as caught:
        aiomr.run_sync(aiomr.Map(check), aiomr.items([LONG] * 2), backend="inline", skip_bad_records=1, split_size=2)
    assert caught.value.full_record == LONG


@pytest.mark.parametrize("way", ["run_sync", "stream_sync"])
@pytest.mark.parametrize("kind", ["plain", "async", "reducer"])
def test_the_error_holds_no_file_and_its_frames_go_with_it(tmp_path, kind, way):
    (tmp_path / "in").write_text("a\n" * 300_000)
    alive = weakref.WeakSet()

    class Local:
        pass

    def fail(*_):
        alive.add(local := Local())
        raise ValueError(id(local))

    async def fail_later(line):
        fail()

    job = {"plain": aiomr.Map(fail), "async": aiomr.Map(fail_later), "reducer": aiomr.Job(pair, fail)}[kind]
    gc.disable()
    try:
        try:
            WAYS[way](job, tmp_path / "in")
        except aiomr.TaskFailed:
            assert len(alive) == 1
            assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
        assert not alive
    finally:
        gc.enable()
