"""Reduce tasks that are split give the same parts, in the same order, as those that are not."""

import functools
import random
import time
from pathlib import Path

import pytest
from support.helpers import listed, pairs

import aiomr
from aiomr import Job, Speculation, items
from aiomr.scheduler.speculation import Split
from aiomr.steps import fuse

KEYS = [(f"key {number:03}", number) for number in range(60)]


def eager(stage):
    return [Split(task.name, "asked for") for task in stage.running if task.name.startswith("reduce")]


EAGER = Speculation(policy=eager, wait_after_none=0)


@pytest.fixture(scope="module")
def trio():
    with aiomr.Pool(workers=3, worker_memory="64KiB") as pool:
        yield pool


HURRY = []  # a job that is submitted while this is filled does not dawdle


def unsplit(pool, job, source, **settings):
    HURRY.append(True)
    try:
        return pool.run_sync(job, source, speculation=False, **settings)
    finally:
        HURRY.clear()


def dawdle():
    """Take time in the first reduce task until it has been split, which a piece shows by leaving a file."""
    task = aiomr.context()
    marker = Path(task.folder).parent / "a piece has begun"
    if task.task.startswith("reduce") and int(task.task.partition("-")[2]) >= task.partitions:
        marker.touch()
    if task.task == "reduce-0" and not marker.exists() and not HURRY:
        time.sleep(0.25)


def slow_total(key, values):
    dawdle()
    aiomr.increment("keys")
    yield key, {"total": sum(values), "big": key > "key 030" or None}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.mark.parametrize(
    "output",
    [
        aiomr.text,
        functools.partial(aiomr.jsonl, codec="zstd"),
        aiomr.csv,
        functools.partial(aiomr.csv, partition_by=["big"]),
        aiomr.parquet,
    ],
)
def test_pieces_make_the_same_parts(trio, tmp_path, output):
    job = Job(pairs, slow_total) | aiomr.Map(lambda pair: {"key": pair[0], **pair[1]})
    job = job | aiomr.Map(str) if output is aiomr.text else job
    split = trio.run_sync(job, items(KEYS), output=output(tmp_path / "split"), speculation=EAGER)
    whole = unsplit(trio, job, items(KEYS), output=output(tmp_path / "whole"))

    assert split.stats.splits >= 1 and whole.stats.splits == 0
    assert files_of(tmp_path / "split") == files_of(tmp_path / "whole")
    assert split.counters == {"keys": 60}
    assert split.stats.shuffle.records_out == 60
    assert 0.9 < split.stats.shuffle.bytes_out / whole.stats.shuffle.bytes_out <= 1
    assert (split.stats.reduce.records_in, split.stats.reduce.bytes_out) == (60, whole.stats.reduce.bytes_out)


def test_pieces_are_joined_in_a_store(trio, bucket):
    def keys(key, values):
        dawdle()
        yield key, None

    job = Job(pairs, keys) | aiomr.Map(lambda pair: pair[0])
    result = trio.run_sync(job, items(KEYS), output=bucket.url("out"), speculation=EAGER)
    written = bucket.contents()
    assert result.stats.splits >= 1
    assert list(written) == ["out/_SUCCESS", "out/part-00000", "out/part-00001", "out/part-00002"]
    assert sorted(b"".join(written.values()).decode().splitlines()) == [key for key, _ in KEYS]


async def slow_async(key, values):
    dawdle()
    yield key, sum(values)


def first_value(key, values):
    yield key, next(values)


@pytest.mark.parametrize("seed", range(8))
def test_any_reducer_gives_the_same_pairs_when_split(trio, seed):
    rng = random.Random(seed)
    keys = [rng.choice([str, int, lambda n: (n % 3, "x" * 40, n)])(n) for n in range(rng.choice([200, 2000]))]
    data = [(rng.choice([keys[0], *rng.sample(keys, 4)]), rng.randrange(99)) for _ in range(6000)]
    reducer = [listed, aiomr.identity, aiomr.Median(), aiomr.Sum(), first_value, listed, aiomr.Top(2), aiomr.identity]
    options = [{}, {"partitioner": aiomr.TotalOrder()}][seed % 2] | {"sort_values": seed in (4, 5) or None}
    job = Job(pairs, reducer[seed], **options)
    slow = aiomr.faults.SlowAttempt(task="reduce-0", speed=0.03)

    split = trio.run_sync(job, items(data), speculation=EAGER, faults=slow, split_size=2000)
    whole = trio.run_sync(job, items(data), speculation=False, split_size=2000)

    assert list(split) == list(whole)
    assert split.stats.reduce.records_in == whole.stats.reduce.records_in
    assert split.stats.shuffle.records_out == split.stats.shuffle.records_in


def test_an_async_reducer_is_split(trio):
    result = trio.run_sync(Job(pairs, slow_async), items(KEYS), speculation=EAGER, concurrency=2)

    assert sorted(result) == KEYS and result.stats.splits >= 1


def test_the_keys_behind_a_long_call_are_given_up_while_it_runs(trio, tmp_path):
    def waits_for_the_others(key, values):
        if aiomr.context().task == "reduce-0" and not (tmp_path / "first").exists():
            (tmp_path / "first").touch()
            while not (tmp_path / "piece").exists():
                time.sleep(0.01)
        if aiomr.context().task not in ("reduce-0", "reduce-1", "reduce-2"):
            (tmp_path / "piece").touch()
        yield key, sum(values)

    only_first = Speculation(policy=lambda stage: [each for each in eager(stage) if each.task == "reduce-0"])
    assert sorted(trio.run_sync(Job(pairs, waits_for_the_others), items(KEYS), speculation=only_first)) == KEYS


def test_a_piece_that_reads_its_partition_is_redone_whole(trio, tmp_path):
    seen = []

    def numbered(key, values):
        dawdle()
        seen.append(key)
        yield key, (aiomr.context().partition, len(seen)) if key > "key 050" else None

    split = trio.run_sync(Job(pairs, numbered), items(KEYS), speculation=EAGER, output=tmp_path / "split")
    unsplit(trio, Job(pairs, numbered), items(KEYS), output=tmp_path / "whole")

    assert files_of(tmp_path / "split") == files_of(tmp_path / "whole")
    assert any("context().partition" in attempt.reason for attempt in split.history.attempts)


def test_a_task_that_has_read_its_partition_is_not_split(trio):
    def reducer(key, values):
        time.sleep(0.01 * (aiomr.context().partition == 0))
        yield key, sum(values)

    assert trio.run_sync(Job(pairs, reducer), items(KEYS), speculation=EAGER).stats.splits == 0


class Numbering:
    def __call__(self, key, values):
        yield key, 0


@pytest.mark.parametrize(
    ("work", "by_default", "with_partitions"),
    [
        (Job(pairs, listed), True, False),
        (Job(pairs, functools.partial(listed), sort_key=len), True, False),
        (Job(pairs, listed, partitioner=lambda key, count: 0), False, False),
        (Job(pairs, listed, partitioner=aiomr.KeyFields("-k1,1")), False, False),
        (Job(pairs, Numbering()), False, False),
        (Job(pairs, Numbering().__call__), False, False),
        (Job(pairs, aiomr.Command("cat")), False, False),
        (Job(pairs, aiomr.Sum(), partitioner=lambda key, count: 0), True, True),
        (Job(pairs, aiomr.identity), True, True),
        (Job({"a": pairs, "b": pairs}, aiomr.Join()), True, True),
        (Job(pairs, aiomr.identity) | aiomr.Map(str) | aiomr.Map(len), True, False),
        (Job(pairs, aiomr.identity) | aiomr.Filter(set().add), False, False),
    ],
)
def test_only_reducers_that_cannot_carry_state_are_split(work, by_default, with_partitions):
    [fused] = fuse(work)

    assert fused.can_split_reduces(has_partitions=False) == by_default
    assert fused.can_split_reduces(has_partitions=True) == with_partitions
