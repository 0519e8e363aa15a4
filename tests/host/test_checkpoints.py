"""A run with `checkpoint=` that is made again does only the rest, and gives what a clean run gives."""

import asyncio
import errno
import gzip
import itertools
import os
import random
import time
from collections import Counter
from dataclasses import dataclass

import pytest
from support.helpers import WORDCOUNT, cli, listed, pairs, parts_of

import aiomr
from aiomr import Job, Map, items


@dataclass(frozen=True)
class Word:
    text: str


@pytest.fixture
def texts(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number in range(4):
        (folder / f"{number}.txt").write_text("".join(f"w{n % 17} file{number}\n" for n in range(100)))
    return folder


@pytest.fixture
def run(pool, tmp_path):
    """Run with a checkpoint. With `fail`, every task finishes, and then the output cannot be published."""

    def run(job, source, *, fail=False, output=aiomr.text, **settings):
        settings["checkpoint"] = tmp_path / "checkpoint"
        if not fail:
            return pool.run_sync(job, source, output=output(tmp_path / "out"), overwrite=True, **settings)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("aiomr.storage.commit.Committer.publish", lambda *_: 1 / 0)
            pool.run_sync(job, source, output=output(tmp_path / "out"), overwrite=True, **settings)
        return None

    return run


def reused(result):
    return Counter(
        each.kind
        for job in (*result.history.earlier, result.history)
        for each in job.committed
        if each.origin == "reused"
    )


def counted(line):
    aiomr.increment("lines")
    return [(Word(word), 1) for word in line.split()]


def as_row(pair):
    return {"word": pair[0].text, "is_file": "file" in pair[0].text, "n": pair[1]}


@pytest.mark.parametrize("output", [aiomr.jsonl, aiomr.parquet, lambda path: aiomr.csv(path, partition_by=["is_file"])])
def test_finished_tasks_are_reused_with_exact_output_and_counters(pool, run, texts, tmp_path, output):
    def files_of(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    job = Job(counted, aiomr.Sum(), partitioner=aiomr.TotalOrder()) | Map(as_row)
    run(job, texts, output=output, fail=True)
    resumed = run(job, texts, output=output)
    clean = pool.run_sync(job, texts, output=output(tmp_path / "clean"), checkpoint=tmp_path / "other")

    assert resumed.stats.reused_tasks == len(resumed.history.attempts) == 6
    assert files_of(tmp_path / "out") == files_of(tmp_path / "clean")
    assert resumed.counters == clean.counters == {"lines": 400} and len(resumed) == len(clean)
    assert os.listdir(tmp_path / "checkpoint") == []
    assert "reused" in resumed.report()._repr_html_()


def test_editing_a_later_job_keeps_the_earlier_ones(pool, texts, tmp_path):
    first = Job(counted, aiomr.Sum())
    with pytest.raises(aiomr.TaskFailed):
        pool.run_sync(first | Job(lambda pair: [(pair[0].txet, 1)], listed), texts, checkpoint=tmp_path / "c")
    result = pool.run_sync(
        first | Job(lambda pair: [(pair[0].text, pair[1])], listed), texts, checkpoint=tmp_path / "c"
    )

    assert reused(result) == {"map": 4, "reduce": 2}
    assert result.to_dict()["file2"] == [100] and result.counters == {"lines": 400}


def test_editing_the_reducer_keeps_the_map_tasks(run, texts, tmp_path):
    run(Job(counted, listed) | Map(str), texts, fail=True)
    result = run(Job(counted, lambda key, values: [(key.text, sum(values))]), texts)

    assert reused(result) == {"map": 4} and b"file1\t100\n" in b"".join(parts_of(tmp_path / "out"))


@pytest.mark.parametrize("text", ["longer than before\n" * 100, None])
def test_a_changed_input_redoes_its_own_tasks_and_every_reduce(run, texts, tmp_path, text):
    run(WORDCOUNT, texts, fail=True)
    before = (file := texts / "1.txt").stat()
    file.write_text(text or file.read_text().replace("file1", "FILE1"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = run(WORDCOUNT, texts)

    assert reused(result) == {"map": 3} and b"file1" not in b"".join(parts_of(tmp_path / "out"))


def test_many_small_files_still_share_tasks(run, texts):
    for number in range(100):
        (texts / f"small-{number}.txt").write_text("a line\n")
    run(Map(len), texts, fail=True)
    result = run(Map(len), texts)

    assert result.stats.reused_tasks == len(result.history.attempts) < 5 and len(result) == 500


def test_a_full_disk_is_explained_and_loses_no_saved_work(run, texts, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(WORDCOUNT, texts, fail=True)
    with monkeypatch.context() as patch, pytest.raises(aiomr.OutputError, match="No space left"):
        patch.setattr("aiomr.storage.files.File.copy_to", refuse)
        run(WORDCOUNT, texts)

    assert reused(run(WORDCOUNT, texts)) == {"map": 4, "reduce": 2}


def test_saved_bad_records_count_against_the_limit(run):
    job, numbers = Map(lambda number: 1 / (number % 10)), items(range(40))
    run(job, numbers, split_size=10, skip_bad_records=4, fail=True)
    with pytest.raises(aiomr.TaskFailed, match="more than skip_bad_records=1"):
        run(job, numbers, split_size=10, skip_bad_records=1)
    result = run(job, numbers, split_size=10, skip_bad_records=4)

    assert reused(result) == {"map": 4} and len(result.skipped) == 4


def test_inline_code_that_cannot_be_pickled_runs_and_is_not_reused(tmp_path):
    numbers = (number for number in itertools.count())
    first = Job(lambda _: [(next(numbers), 1)], aiomr.Sum())
    settings = {"backend": "inline", "checkpoint": tmp_path}
    with pytest.raises(aiomr.TaskFailed):
        aiomr.run_sync(first | Job(lambda _: 1 / 0, listed), items(["a"]), **settings)

    assert aiomr.run_sync(first | Job(pairs, listed), items(["a"]), **settings).to_dict() == {1: [1]}


def test_changed_items_are_redone(run, tmp_path):
    run(Map(str), items([1, 2, 3, 4]), split_size=2, fail=True)
    result = run(Map(str), items([1, 2, 3, 5]), split_size=2)

    assert reused(result) == {"map": 1} and b"".join(parts_of(tmp_path / "out")) == b"1\n2\n3\n5\n"


@pytest.mark.parametrize("change", [{"partitions": 3}, {"limit": 150}, {"combine": False}])
def test_settings_that_shape_the_output_redo_the_work(run, texts, change):
    run(WORDCOUNT, texts, fail=True)

    assert run(WORDCOUNT, texts, **change).stats.reused_tasks == 0


def test_options_of_the_input_or_the_output_redo_what_they_shape(run, texts):
    run(WORDCOUNT, texts, fail=True)
    assert reused(run(WORDCOUNT, aiomr.text(texts, encoding="latin-1"))) == {}
    run(WORDCOUNT, texts, fail=True)
    assert reused(run(WORDCOUNT, texts, output=aiomr.jsonl, max_attempts=2, name="again")) == {"map": 4}


@pytest.mark.parametrize("seed", range(6))
def test_damage_costs_only_time_and_never_mixes_versions(run, tmp_path, seed):
    job, rng = Job(lambda number: [(random.random(), number)], aiomr.identity), random.Random(seed)
    run(job, items(range(300)), split_size=100, fail=True)
    file = rng.choice(sorted(path for path in (tmp_path / "checkpoint").glob("*/*")))
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1
    [file.unlink, lambda: file.write_bytes(data), lambda: os.truncate(file, len(data) // 2)][seed % 3]()
    result = run(job, items(range(300)), split_size=100, max_attempts=1)

    assert reused(result) in ({"map": 2}, {"map": 3, "reduce": 1})
    lines = b"".join(parts_of(tmp_path / "out")).splitlines()
    assert sorted(int(line.split()[1]) for line in lines) == list(range(300))


@pytest.mark.parametrize("phase", ["map", "reduce"])
async def test_long_tasks_are_saved_in_slices(tmp_path, monkeypatch, phase):
    def dawdle(stage):
        if stage == phase and not (tmp_path / "hurry").exists():
            time.sleep(0.02)

    def mapper(line):
        dawdle("map")
        yield int(line), 1

    def reducer(key, values):
        dawdle("reduce")
        aiomr.increment("keys")
        yield key, sum(values)

    monkeypatch.setattr("aiomr.host.execution.SLICE_SECONDS", 0.1)
    (source := tmp_path / "in.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(5000)).encode()))
    job = Job(mapper, reducer, partitioner=aiomr.TotalOrder())
    settings = {"output": tmp_path / "out", "checkpoint": tmp_path / "c", "speculation": False}
    async with aiomr.Pool(workers=2) as pool, asyncio.timeout(60):
        running = pool.submit(job, source, **settings)
        while sum(each.kind == phase for each in running.history.committed) < 3:
            await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])
        (tmp_path / "hurry").touch()
        result = await pool.run(job, source, **settings)

    assert reused(result)[phase] >= 3 and result.counters == {"keys": 5000}
    assert b"".join(parts := parts_of(tmp_path / "out")).decode() == "".join(f"{n}\t1\n" for n in range(5000))
    assert len(parts) == 2


async def test_two_runs_cannot_share_a_folder(tmp_path):
    async with aiomr.Pool(workers=1) as pool:
        first = pool.submit(Map(time.sleep), items([3600]), checkpoint=tmp_path)
        while not first.history.attempts:
            await asyncio.sleep(0.01)
        with pytest.raises(aiomr.UsageError, match="another run is using"):
            await pool.run(Map(abs), items([1]), checkpoint=tmp_path)
        assert os.listdir(tmp_path)


def test_what_cannot_work_is_refused(pool, texts, tmp_path):
    folder = tmp_path / "c"
    for message, source, settings in [
        ("holds '0.txt', which is not aiomr's", items([(1, 1)]), {"checkpoint": texts}),
        ("which items\\(<generator", items(pair for pair in [(1, 1)]), {"checkpoint": folder}),
        ("overlap", texts, {"checkpoint": folder, "output": folder / "out"}),
        ("is a URL", texts, {"checkpoint": "s3://bucket/c"}),
    ]:
        with pytest.raises(aiomr.UsageError, match=message):
            pool.run_sync(Job(pairs), source, **settings)
    with pytest.raises(aiomr.UsageError, match="takes no checkpoint="):
        next(pool.stream_sync(Map(abs), items([1]), checkpoint=folder))
    assert len(os.listdir(texts)) == 4 and not folder.exists()


def test_the_shell_refuses_a_pipe_by_name(tmp_path):
    (tmp_path / "job.py").write_text("import aiomr\njob = aiomr.Map(str)")
    ran = cli("run", tmp_path / "job.py", "-", "--checkpoint", tmp_path / "c", "-o", tmp_path / "out", input="a\n")

    assert ran.returncode == 2 and "which standard input cannot" in ran.stderr
