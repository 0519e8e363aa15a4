import enum
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.format_helpers import batches_of
from support.helpers import pairs, records_of

import aiomr

COLUMNS = {"n": list(range(50)), "text": ["a", None] * 25, "x": [0.5, None] * 25}
ROWS = pa.table(COLUMNS).to_pylist()
Pair = namedtuple("Pair", "left right")


@dataclass
class Point:
    x: int


class Colour(enum.Enum):
    RED = "red"


def chunked(columns):
    return pa.concat_tables([pa.table(columns)[:7], pa.table(columns)[7:]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, chunked, pa.record_batch])
def test_a_frames_records_are_its_rows(pool, make):
    frame = make(COLUMNS)

    assert records_of(pool, frame) == records_of(pool, aiomr.items(frame), split_size=9) == ROWS
    assert batches_of(pool, frame) == ROWS
    assert records_of(pool, frame[:0]) == []


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array])
def test_a_columns_records_are_its_values(pool, make):
    source = aiomr.items(make(["a", None, "c"]))

    assert records_of(pool, source) == batches_of(pool, source) == ["a", None, "c"]


def test_objects_arrive_as_they_are(pool):
    objects = [(1, 2), "a", 2**70, Point(1), [1], None]

    for frame in (pd.DataFrame({"o": objects}), pl.DataFrame({"o": pl.Series(objects, dtype=pl.Object)})):
        assert records_of(pool, frame) == [{"o": each} for each in objects]


def test_pandas_indexes_names_and_categories(pool):
    frame = pd.DataFrame({"city": ["a", "b"], 7: pd.Categorical(["x", "y"]), "z": [1j, 2j]}, index=[5, 3])

    assert records_of(pool, frame) == records_of(pool, frame.set_index("city"))
    assert records_of(pool, frame)[1] == {"city": "b", "7": "y", "z": 2j}
    with pytest.raises(aiomr.InputError, match="two columns named 'a'"):
        records_of(pool, pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(aiomr.UsageError, match="collect"):
        records_of(pool, pl.LazyFrame(COLUMNS))


def test_a_failure_names_the_row(pool):
    with pytest.raises(aiomr.TaskFailed, match="row 31"):
        pool.run_sync(aiomr.Job(lambda row: [(1 / (row["n"] - 31), 1)]), pd.DataFrame(COLUMNS))


def result_of(pool, values, **options):
    return pool.run_sync(aiomr.Job(pairs), aiomr.items(list(enumerate(values))), **options)


@pytest.mark.parametrize("split_size", [1, 100])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], []),
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([(1, "a"), None, (None, "b")], [{"0": 1, "1": "a"}, None, {"0": None, "1": "b"}]),
        ([Pair(1, 2), Point(3)], [{"left": 1, "right": 2, "x": None}, {"left": None, "right": None, "x": 3}]),
        ([[], [(1, "a")]], [[], [{"0": 1, "1": "a"}]]),
        ([{2, 1}, None], [[1, 2], None]),
        ([{1: "a"}, None, {}], [[(1, "a")], None, []]),
        ([Colour.RED], ["red"]),
        ([Decimal("1.5"), Decimal("20.25")], [Decimal("1.50"), Decimal("20.25")]),
    ],
)
def test_to_arrow(pool, values, expected, split_size):
    table = result_of(pool, values, split_size=split_size).to_arrow()

    assert table["key"].to_pylist() == list(range(len(values)))
    assert repr(table["value"].to_pylist()) == repr(expected)


@pytest.mark.parametrize("split_size", [1, 100])
@pytest.mark.parametrize(
    "values",
    [
        ["a", b"a"],
        [[True], [1.5]],
        [date.min, datetime.max],
        [datetime.max, datetime.now(UTC)],
        [0.5, 2**53 + 1],
        [2**64],
        [["a"], "bc"],
    ],
)
def test_to_arrow_refuses_what_to_pandas_keeps_as_objects(pool, values, split_size):
    result = result_of(pool, values, split_size=split_size)

    with pytest.raises(aiomr.UsageError, match="cannot be one Arrow column"):
        result.to_arrow()
    assert repr(result.to_pandas()["value"].tolist()) == repr(values)


def test_to_pandas_keeps_plain_columns_typed(pool):
    frame = result_of(pool, [0.5, 1.5]).to_pandas()

    assert (frame.dtypes.tolist(), frame.values.tolist()) == (["int64", "float64"], [[0, 0.5], [1, 1.5]])
    assert result_of(pool, []).to_pandas().shape == (0, 2)


def test_periods_intervals_and_an_index_of_labels_arrive_as_they_are(pool):
    rows = [{"index": "a", "month": pd.Period("2024-01"), "band": pd.Interval(0, 5)}]
    assert records_of(pool, pd.DataFrame(rows).set_index("index").rename_axis(None)) == rows


def test_pandas_missing_values_are_written_as_none_and_frames_are_refused(pool, tmp_path):
    job = aiomr.Job(lambda pair: [pair])
    pool.run_sync(job, aiomr.items([(pd.NA, [pd.NaT])]), output=tmp_path / "out")
    assert (tmp_path / "out" / "part-00000").read_text() == "\t[null]\n"
    with pytest.raises(aiomr.TaskFailed, match="only some of its rows"):
        pool.run_sync(job, aiomr.items([(0, pd.DataFrame({"a": range(99)}))]), output=aiomr.jsonl(tmp_path / "more"))


async def test_a_frame_inside_items_can_be_sampled():
    job = aiomr.Job(lambda row: [(row["user"], row["ms"])], aiomr.Sum())
    frame = pa.table({"user": ["ann", "bob", "ann"], "ms": [12, 5, 30]})
    assert await aiomr.check_combiner(job, aiomr.items(frame))
