"""Batch mappers that return frames and Series."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import aiomr

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")

DAY = timedelta(days=1)
TABLE = pa.table({"k": ["a", "b", "a"], "n": [0, 1, 0], "v": [1, 2, 4], "wait": [DAY, 2 * DAY, DAY]})


def summed(pool, mapper):
    job = aiomr.Job(aiomr.batched(lambda batch: mapper(batch, batch.to_pandas())), aiomr.Sum())
    return pool.run_sync(job, TABLE, max_attempts=1).to_dict()


@pytest.mark.parametrize(
    ("mapper", "expected"),
    [
        (lambda batch, frame: (frame.k, frame.v), {"a": 5, "b": 2}),
        (lambda batch, frame: frame[["k", "v"]], {"a": 5, "b": 2}),
        (lambda batch, frame: frame[frame.v > 1][["k", "v"]], {"a": 4, "b": 2}),
        (lambda batch, frame: batch.select(["k", "v"]), {"a": 5, "b": 2}),
        (lambda batch, frame: pl.from_arrow(batch)["k"].value_counts(), {"a": 2, "b": 1}),
        (lambda batch, frame: pc.value_counts(batch["k"]), {"a": 2, "b": 1}),
        (lambda batch, frame: frame.k.value_counts(), {"a": 2, "b": 1}),
        (lambda batch, frame: frame.k.astype("category").value_counts(), {"a": 2, "b": 1}),
        (lambda batch, frame: pd.Series(batch["n"].to_pylist()).value_counts(), {0: 2, 1: 1}),
        (lambda batch, frame: frame.v.groupby(frame.n.to_numpy()).sum(), {0: 5, 1: 2}),
        (lambda batch, frame: frame.groupby(["k", "n"]).v.sum(), {("a", 0): 5, ("b", 1): 2}),
        (lambda batch, frame: frame.groupby("k")[["v"]].sum(), {"a": 5, "b": 2}),
        (lambda batch, frame: frame.groupby("k")[["n", "v"]].sum(), {"a": (0, 5), "b": (1, 2)}),
        (lambda batch, frame: frame.groupby("wait").v.sum(), {DAY: 5, 2 * DAY: 2}),
        (lambda batch, frame: (batch["wait"], 1), {DAY: 2, 2 * DAY: 1}),
        (lambda batch, frame: pd.DataFrame(), {}),
    ],
)
def test_forms(pool, mapper, expected):
    assert summed(pool, mapper) == expected


@pytest.mark.parametrize(
    ("mapper", "message"), [(lambda batch, frame: frame, "4 columns"), (lambda batch, frame: frame.v, "numbers its")]
)
def test_what_has_no_keys_is_refused(pool, mapper, message):
    with pytest.raises(aiomr.Error, match=message):
        summed(pool, mapper)


def test_frames_as_values(pool):
    job = aiomr.Job(aiomr.batched(lambda batch: (batch["k"], batch.to_pandas()[["v"]])))
    assert list(pool.run_sync(job, TABLE)) == [("a", {"v": 1}), ("b", {"v": 2}), ("a", {"v": 4})]


def test_a_timedelta_is_one_key_whatever_its_class(pool):
    keys = [DAY, pd.Timedelta(hours=24), -DAY, timedelta(microseconds=1)]
    result = pool.run_sync(aiomr.Job(lambda key: [(key, 1)], aiomr.Sum()), aiomr.items(keys), partitions=1)
    assert list(result) == [(-DAY, 1), (timedelta(microseconds=1), 1), (DAY, 2)]
