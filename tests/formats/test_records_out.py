"""Records, as steps give them, written in each format."""

import json
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiomr

Point = namedtuple("Point", "x y")


@dataclass
class Spot:
    x: int
    y: str


def write(records, output, step=None):
    aiomr.run_sync(step or aiomr.Map(lambda x: x), aiomr.items(records), output=output, backend="inline")


def text_of(folder):
    return "".join(part.read_text() for part in sorted(folder.glob("part-*")))


def read(source):
    return list(aiomr.run_sync(aiomr.Map(lambda x: x), source, backend="inline"))


@pytest.mark.parametrize("kind", [aiomr.csv, aiomr.jsonl, aiomr.parquet, aiomr.avro])
@pytest.mark.parametrize(
    ("records", "columns", "expected"),
    [
        ([{"x": "1", "y": "a"}], None, [{"x": "1", "y": "a"}]),
        ([Point("1", "a")], None, [{"x": "1", "y": "a"}]),
        ([Spot("1", "a")], ["y", "*"], [{"y": "a", "x": "1"}]),
        ([Spot("1", "a"), Point("2", "b"), {"y": "c", "z": 0}], ["y"], [{"y": "a"}, {"y": "b"}, {"y": "c"}]),
        ([("k", "v")], None, [{"key": "k", "value": "v"}]),
        ([("k", "v"), {"key": "l", "value": "w"}], None, [{"key": "k", "value": "v"}, {"key": "l", "value": "w"}]),
        ([("a", "b", "c")], ["p", None, "q"], [{"p": "a", "q": "c"}]),
        (["a"], ["word"], [{"word": "a"}]),
    ],
)
def test_records_become_rows(tmp_path, kind, records, columns, expected):
    write(records, kind(tmp_path / "out", columns=columns))
    assert [list(row.items()) for row in read(kind(tmp_path / "out"))] == [list(row.items()) for row in expected]


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [("a", None, "cannot be a row"), ((1, 2, 3), ["a"], "has 3 fields"), (Point(1, 2), ["z"], "columns= has 'z'")],
)
def test_a_record_that_cannot_be_a_row_is_refused(tmp_path, record, columns, message):
    with pytest.raises(aiomr.Error, match=message):
        write([record], aiomr.csv(tmp_path / "out", columns=columns))


def test_text_has_a_line_for_each_record(tmp_path):
    write(["a\tb", "", 3, ("k", "v"), {"a": 1}], tmp_path / "out")
    assert text_of(tmp_path / "out") == 'a\tb\n\n3\nk\tv\n{"a": 1}\n'
    with pytest.raises(aiomr.Error, match="line break"):
        write(["a\tb\n"], tmp_path / "bad")


def test_json_lines_takes_any_value(tmp_path):
    write([1, "a", None, [1], {}, (1, 2, 3), (1, 2), Point(1, 2)], aiomr.jsonl(tmp_path / "out"))
    found = list(map(json.loads, text_of(tmp_path / "out").splitlines()))
    assert found == [1, "a", None, [1], {}, [1, 2, 3], {"key": 1, "value": 2}, {"x": 1, "y": 2}]


def test_a_batch_keeps_its_schema_in_parquet_and_its_values_elsewhere(tmp_path):
    fields = [
        pa.field("n", pa.int8(), False),
        ("d", pa.decimal128(5, 2)),
        ("s", pa.dictionary(pa.int32(), pa.string())),
    ]
    table = pa.table([[1], [Decimal("1.50")], ["a"]], schema=pa.schema(fields, {"unit": "m"}))
    for kind in (aiomr.parquet, aiomr.avro, aiomr.csv):
        write([0], kind(tmp_path / kind.__name__), aiomr.Map(aiomr.batched(lambda _: table)))
    assert pq.read_table(tmp_path / "parquet").equals(table)
    assert pq.read_table(tmp_path / "parquet").schema.metadata == {b"unit": b"m"}
    assert read(aiomr.avro(tmp_path / "avro")) == table.to_pylist()
    assert text_of(tmp_path / "csv") == "n,d,s\n1,1.50,a\n"


def test_a_sequencefile_gives_a_record_a_null_key(tmp_path):
    write(["a"], aiomr.sequencefile(tmp_path / "one"))
    write([("a", 1)], aiomr.sequencefile(tmp_path / "two"))
    assert read(aiomr.sequencefile(tmp_path / "one")) == [(None, "a")]
    assert read(aiomr.sequencefile(tmp_path / "two")) == [("a", 1)]


def test_a_users_format_gets_records_or_pairs(tmp_path):
    class Records(aiomr.Format):
        def write_records(self, file, records):
            file.write(repr(list(records)).encode())

    class Pairs(aiomr.Format):
        def write_pairs(self, file, pairs):
            file.write(repr(dict(pairs)).encode())

    write([{"a": 1}], Records(tmp_path / "a"))
    write([(1, 2)], Records(tmp_path / "b"), aiomr.Job(lambda pair: [pair]))
    write([(1, 2)], Pairs(tmp_path / "c"))
    assert [text_of(tmp_path / name) for name in "abc"] == ["[{'a': 1}]", "[(1, 2)]", "{1: 2}"]
    with pytest.raises(aiomr.Error, match="define write_records"):
        write(["ab"], Pairs(tmp_path / "d"))
