"""A Result of pairs or of records: reading it, showing it, making tables of it and feeding it to another job."""

import asyncio
import random
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
import pytest
from support.helpers import cli

import aiomr
from aiomr.lab.agreement import ReferenceOutput

SAME = aiomr.Map(lambda record: record)
SAME_BATCHES = aiomr.Map(aiomr.batched(lambda batch: batch))
Point = namedtuple("Point", "x y")


@dataclass
class Place:
    x: int
    y: str


def result_of(pool, records, work=SAME, **settings):
    return pool.run_sync(work, aiomr.items(records), **settings)


def test_records_come_back_as_they_were(pool):
    rng = random.Random(2)
    kinds = [None, 1, "a", (1, 2), (1, 2, 3), {"a": 1}, {}, [1], Point(1, 2), Place(1, "y"), 2**70]
    for _ in range(8):
        records = rng.choices(rng.sample(kinds, rng.randint(1, 4)), k=rng.randrange(40))
        result = result_of(pool, records, split_size=7)
        assert list(result) == list(pool.run_sync(SAME, result)) == records
        assert (len(result), bool(result), result.head(), result.head(0)) == (len(records), True, records[:10], [])
        assert f"{len(records)} records" in repr(result)
        assert "record" in result._repr_html_()


def test_the_async_forms():
    async def main():
        async with await aiomr.run(SAME, aiomr.items([("a", 1), ("b", 2)]), backend="inline") as result:
            assert [record async for record in result] == await result.head(10**30) == [("a", 1), ("b", 2)]
            assert await result.to_dict() == {"a": 1, "b": 2}
            assert (await result.to_arrow(columns=["word", None])).to_pydict() == {"word": ["a", "b"]}

    asyncio.run(main())


def test_an_output_has_a_length_but_no_head(pool, tmp_path):
    result = result_of(pool, ["a", "b", "a"], aiomr.Job(lambda word: [(word, 1)], aiomr.Sum()), output=tmp_path / "o")
    assert len(result) == 2
    with pytest.raises(aiomr.UsageError, match="wrote its pairs"):
        result.head()


def test_mistakes(pool):
    result = result_of(pool, ["ab", "cd"])
    with pytest.raises(aiomr.UsageError, match="has the record 'ab'"):
        result.to_dict()
    with pytest.raises(aiomr.UsageError, match="n=-1"):
        result.head(-1)
    with pytest.raises(aiomr.UsageError, match="list of names"):
        result.to_arrow(columns="word")
    with pytest.raises(aiomr.UsageError, match="columns="):
        result_of(pool, [(1, 2, 3)]).to_arrow()
    with pytest.raises(aiomr.UsageError, match="in the column 'a'"):
        result_of(pool, [{"a": 1}, {"a": "x"}]).to_arrow()


def test_a_batch_keeps_its_schema(pool):
    columns = {
        "small": pa.array([1, None, 3], pa.int8()),
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "price": pa.array([Decimal("1.50")] * 3, pa.decimal128(5, 2)),
        "when": pa.array([1, 2, 2**62], pa.timestamp("s", "Europe/Paris")),  # the last is beyond Python's range
    }
    table = pa.table(columns, metadata={"origin": "test"})
    table = table.cast(table.schema.set(2, table.schema.field(2).with_nullable(False)))
    result = result_of(pool, [0], aiomr.Map(aiomr.batched(lambda _: table)))
    for each in (result, pool.run_sync(SAME_BATCHES, result)):
        assert each.to_arrow().equals(table, check_metadata=True)
    assert result.to_arrow(columns=["price", "small"]).equals(table.select(["price", "small"]))
    assert [row["small"] for row in result.head(2)] == [1, None]
    assert "3 records" in repr(result)
    with pytest.raises(aiomr.UsageError, match="to_arrow"):
        list(result)


def test_a_batch_filter_that_keeps_nothing_keeps_the_columns(pool):
    table = pa.table({"n": pa.array([1, 2], pa.int8())})
    result = pool.run_sync(aiomr.Filter(aiomr.batched(lambda batch: batch["n"].is_null())), table)
    assert (list(result), result.head(), list(pool.run_sync(SAME, result))) == ([], [], [])
    assert result.to_arrow().equals(table.slice(0, 0))


def test_the_shell_prints_the_first_records(tmp_path):
    (tmp_path / "job.py").write_text("import aiomr\njob = aiomr.Map(lambda line: {'n': int(line)})")
    (tmp_path / "in.txt").write_text("1\n2\nx\n")
    done = cli("run", f"{tmp_path}/job.py:job", tmp_path / "in.txt", "--limit=2", "--output-format=csv", "-w1")
    assert done.stdout.split() == ["n", "1", "2"], done.stderr


@pytest.mark.parametrize(
    ("records", "columns", "expected"),
    [
        ([{"a": 1}, {"b": "x", "a": 2}, {"b": "y"}], None, {"a": [1, 2, None], "b": [None, "x", "y"]}),
        ([Point(1, "a"), Place(2, "b")], None, {"x": [1, 2], "y": ["a", "b"]}),
        ([Point(1, "a")], ["y"], {"y": ["a"]}),
        ([("a", 1)], None, {"key": ["a"], "value": [1]}),
        ([(("a", 1), {"n": 2})], ["k", None, "*"], {"k": ["a"], "n": [2]}),
        (["a", None], None, {"value": ["a", None]}),
        (["a"], ["word"], {"word": ["a"]}),
        ([], ["a"], {"a": []}),
        ([], None, {}),
    ],
)
def test_rows_become_columns(pool, records, columns, expected):
    for size in (1, 100):
        result = result_of(pool, records, split_size=size)
        assert result.to_arrow(columns).to_pydict() == expected
    pytest.importorskip("pandas")
    assert pa.Table.from_pandas(result.to_pandas(columns)).to_pydict() == expected
    pytest.importorskip("polars")
    assert result.to_polars(columns).to_dict(as_series=False) == expected


def test_named_columns_of_a_jobs_pairs(pool):
    result = result_of(pool, [(("a", 1), 2)], aiomr.Job(None, aiomr.Sum()))
    assert result.to_arrow(columns=["k", "n", "total"]).to_pylist() == [{"k": "a", "n": 1, "total": 2}]


@pytest.mark.parametrize("work", [SAME, SAME_BATCHES])
def test_pandas_keeps_large_ints_beside_nulls(pool, work):
    pytest.importorskip("pandas")
    frame = result_of(pool, [{"n": 2**60 + 1}, {"n": None}], work).to_pandas()
    assert (str(frame["n"].dtype), frame["n"][0]) == ("Int64", 2**60 + 1)


def test_records_are_compared_in_any_order():
    reference = ReferenceOutput(["ab", {"x": 0.1 + 0.2}, "ab", None])
    assert reference.difference([None, {"x": 0.3}, "ab", "ab"]) is None
    assert reference.difference([None, {"x": 0.4}, "ab", "ab"]).found == [{"x": 0.4}]
    assert reference.difference([None, {"x": 0.3}, "ab"]).expected == ["ab", "ab"]


def test_compare_checks_records_for_each_limit():
    def compare(step):
        return asyncio.run(aiomr.compare(step, aiomr.items(range(9)), repeats=1, limit=[2, None], backend="inline"))

    compare(SAME)
    with pytest.raises(aiomr.Error, match="the records include"):
        compare(aiomr.Map(lambda _: random.SystemRandom().getrandbits(60)))
