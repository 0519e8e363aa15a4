"""`limit=` takes exactly the first records of every kind of source, and `split_size` keeps its unit in a pipeline."""

import gzip
import itertools
import json
import random
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiomr
from aiomr.faults import Crash

SAME = aiomr.Map(lambda record: record)
SAME_BATCHES = aiomr.Map(aiomr.batched(lambda batch: batch))
ROWS = [{"n": str(n), "text": "x" * (n % 50 + 1)} for n in range(900)]


class Words(aiomr.Format):
    def read_records(self, file):
        yield from file.read().decode().split()


def sources(folder):
    """Yield each kind of source with its records. Files come in three parts, of which one is empty."""
    for number, rows in enumerate([ROWS[:300], [], ROWS[300:]]):
        lines = "".join(row["n"] + "\n" for row in rows)
        (folder / f"{number}.txt").write_text(lines)
        (folder / f"{number}.gz").write_bytes(gzip.compress(lines.encode()))
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / f"{number}.csv").write_text("n,text\n" + "".join("{n},{text}\n".format(**row) for row in rows))
        table = pa.Table.from_pylist(rows, pa.schema({"n": pa.string(), "text": pa.string()}))
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=128)
    lines = [row["n"] for row in ROWS]
    yield from ((source, lines) for source in (f"{folder}/*.txt", f"{folder}/*.gz", Words(f"{folder}/*.txt")))
    yield from ((kind(f"{folder}/*.{kind.__name__}"), ROWS) for kind in (aiomr.jsonl, aiomr.csv, aiomr.parquet))
    yield from ((source, ROWS) for source in (aiomr.items(ROWS), pa.Table.from_pylist(ROWS)))


def test_the_first_records_of_every_source(pool, tmp_path):
    rng = random.Random(1)
    stored = pool.run_sync(SAME, aiomr.items(ROWS), split_size=200)
    for source, records in [*sources(tmp_path), (stored, ROWS)]:
        for limit in (rng.choice([0, 1, 300, 900, 10**12]), rng.randrange(2, 300), rng.randrange(301, 900)):
            step, size = rng.choice([SAME, SAME_BATCHES]), rng.choice([None, None, 3000])
            assert list(pool.run_sync(step, source, limit=limit, split_size=size)) == records[:limit], (source, limit)


def test_an_endless_iterable_is_read_no_further(pool):
    async def endless():
        for number in numbers:
            yield number

    numbers = itertools.count()
    assert list(pool.run_sync(SAME, aiomr.items(numbers), limit=700)) == list(range(700))
    assert list(pool.run_sync(SAME, aiomr.items(endless()), limit=5)) == list(range(700, 705))
    assert next(numbers) == 705


@pytest.mark.parametrize("step", [SAME, SAME_BATCHES])
@pytest.mark.parametrize(
    ("kind", "header", "good", "bad"),
    [
        (aiomr.text, b"", b"a\n", b"\xff\n"),
        (aiomr.jsonl, b"", b'{"a": 1}\n', b"{\n"),
        (aiomr.csv, b"a,b\n", b"1,2\n", b"1,2,3\n"),
    ],
)
def test_a_bad_record_counts_only_within_the_limit(pool, tmp_path, step, kind, header, good, bad):
    (path := tmp_path / "in").write_bytes(header + good * 50 + bad + good * 50)
    assert len(list(pool.run_sync(step, kind(path), limit=50))) == 50
    for limit in (51, 60):
        result = pool.run_sync(step, kind(path), limit=limit, skip_bad_records=1)
        assert (len(list(result)), len(result.skipped)) == (limit - 1, 1)


def test_later_files_are_not_read_and_errors_keep_their_place(pool, tmp_path):
    (tmp_path / "a.txt").write_text("1\n" * 80 + "x\n" + "1\n" * 20)
    (tmp_path / "b.gz").write_bytes(b"not gzip")
    assert len(list(pool.run_sync(SAME, tmp_path, limit=101))) == 101
    with pytest.raises(aiomr.TaskFailed, match=r"a\.txt, line 81"):
        pool.run_sync(aiomr.Map(int), tmp_path, limit=100, max_attempts=1)
    with pytest.raises(aiomr.InputError, match=r"b\.gz"):
        pool.run_sync(SAME, tmp_path, limit=102)


def test_workers_share_one_compressed_file_through_crashes_and_splits(pool, tmp_path):
    def slow_at_first(line):
        time.sleep(0.02 * (int(line) < 50))
        return int(line)

    (path := tmp_path / "in.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(5000)).encode()))
    result = pool.run_sync(aiomr.Map(slow_at_first), path, limit=100, faults=Crash(task="map-1"))
    assert list(result) == list(range(100))
    assert result.stats.map_tasks >= 2


def test_a_log_may_grow_under_a_limit(pool, tmp_path):
    def append(line):
        with open(path, "a") as log:
            log.write("more\n")
        return line

    (path := tmp_path / "log").write_text("a\nb\nc\n")
    assert list(pool.run_sync(aiomr.Map(append), path, limit=10)) == ["a", "b", "c"]


def test_a_program_gets_the_first_lines(pool, tmp_path):
    (path := tmp_path / "in").write_text("".join(f"{n}\tv\n" for n in range(100)))
    assert len(list(pool.run_sync(aiomr.Job(aiomr.Command("cat")), path, limit=7))) == 7


def test_each_source_of_the_first_job_only(pool):
    def twice(number):
        return [(number, 1), (-number, 1)]

    job = aiomr.Job({"a": twice, "b": twice}, aiomr.Sum()) | aiomr.Job(None, aiomr.Sum())
    result = pool.run_sync(job, {"a": aiomr.items(range(1, 9)), "b": aiomr.items(range(2, 9))}, limit=2)
    assert result.to_dict() == {1: 1, -1: 1, 2: 2, -2: 2, 3: 1, -3: 1}


@pytest.mark.parametrize("limit", [-1, 1.5, True, "10"])
def test_a_limit_is_a_count(pool, limit):
    with pytest.raises(aiomr.UsageError, match="limit"):
        pool.run_sync(SAME, aiomr.items([1]), limit=limit)


def test_split_size_counts_items_all_along_a_pipeline(pool):
    job = aiomr.Job(lambda n: [(n, "x" * 100)]) | aiomr.Job(None) | aiomr.Job(None)
    result = pool.run_sync(job, aiomr.items(range(300)), split_size=100, speculation=False)
    assert [each.stats.map_tasks for each in (*result.history.earlier, result.history)] == [3, 3, 3]


def test_counting_stops_at_the_limit_in_a_file_of_bad_records(pool, tmp_path):
    (path := tmp_path / "bad.jsonl").write_text("y\n" * 5_000_000)
    with pytest.raises(aiomr.TaskFailed, match=r"line [12]"):
        pool.run_sync(SAME, aiomr.jsonl(path), limit=2)
