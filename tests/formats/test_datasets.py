"""The parts of an output are one table, for aiomr and for the tools that users read it with."""

import csv
import io
import os
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import fastavro
import pandas
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support.format_helpers import read_in_spans
from support.helpers import pairs, records_of

import aiomr
from aiomr import Job, items
from aiomr.columns.collect import to_column
from aiomr.formats.csv import writer as csv_writer
from aiomr.storage.files import File

BY_KEY = Job(pairs, aiomr.identity, partitioner=lambda key, _: key)


def as_others_read(folder, name):
    """The table as each of four tools reads it: its columns and its rows."""
    pattern, files = f"{folder}/part-*", sorted(folder.glob("part-*"))
    if name == "parquet":
        frame, polar = pandas.read_parquet(folder), polars.read_parquet(folder)
    elif name == "csv":
        frame, polar = pandas.concat(map(pandas.read_csv, files)), polars.read_csv(pattern)
    else:
        frame, polar = pandas.concat(pandas.read_json(file, lines=True) for file in files), polars.read_ndjson(pattern)
    arrow = pyarrow.dataset.dataset(folder, format=name.removesuffix("l")).to_table()
    duck = duckdb.sql(f"from '{pattern}.{name}'")
    tables = (pa.Table.from_pandas(frame, preserve_index=False), polar.to_arrow(), arrow)
    found = [(table.column_names, [tuple(row.values()) for row in table.to_pylist()]) for table in tables]
    return [*found, (duck.columns, duck.fetchall())]


@pytest.mark.parametrize("name", ["csv", "jsonl", "parquet"])
def test_no_empty_part_breaks_another_tool(pool, tmp_path, name):
    output = getattr(aiomr, name)(tmp_path / "out", columns=["k", "word", "n", "nothing"])
    pool.run_sync(BY_KEY, items([(1, ("a", 5, None)), (3, ("b", 6, None))]), output=output, partitions=5)

    expected = ["k", "word", "n", "nothing"], [(1, "a", 5, None), (3, "b", 6, None)]
    assert as_others_read(tmp_path / "out", name) == [expected] * 4


@pytest.mark.parametrize("name", ["csv", "parquet"])
def test_other_tools_see_every_entry_in_its_own_column(pool, tmp_path, name):
    output = getattr(aiomr, name)(tmp_path / "out", columns=["k", "*"])
    pool.run_sync(BY_KEY, items([(1, {"x": 1, "y": 2}), (2, {"y": 20, "x": 10})]), output=output, partitions=4)

    assert as_others_read(tmp_path / "out", name) == [(["k", "x", "y"], [(1, 1, 2), (2, 10, 20)])] * 4


@pytest.mark.parametrize("name", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, ["key", "value"]), ({"columns": [None, "*", "z"], "types": {"city": str, "n": int}}, ["city", "n", "z"])],
)
@pytest.mark.parametrize("records", [[], [0, 1]])
def test_an_empty_table_keeps_its_columns(pool, tmp_path, name, options, expected, records):
    output = getattr(aiomr, name)(tmp_path / "out", **options)
    pool.run_sync(Job(lambda _: None), items(records), output=output, split_size=1)

    assert as_others_read(tmp_path / "out", name) == [(expected, [])] * 4


@pytest.mark.parametrize("name", ["csv", "jsonl", "parquet", "avro"])
def test_an_empty_output_is_an_empty_input(pool, tmp_path, name):
    pool.run_sync(BY_KEY, items([]), output=(output := getattr(aiomr, name)(tmp_path / "out")))

    assert records_of(pool, output) == []


def test_avro_parts_share_one_schema_with_null_defaults(pool, tmp_path):
    data = [(0, None), (1, {"n": 2}), (3, {"n": 2.5})]
    pool.run_sync(BY_KEY, items(data), output=aiomr.avro(tmp_path / "out"), partitions=4)

    found = [fastavro.reader(io.BytesIO(part.read_bytes())).writer_schema for part in tmp_path.glob("out/part-*")]
    assert found == [found[0]] * 3
    key, value = found[0]["fields"]
    assert [field["default"] for field in (key, value, *value["type"][1]["fields"])] == [None] * 3
    assert records_of(pool, aiomr.avro(tmp_path / "out")) == [{"key": key, "value": value} for key, value in data]


def test_types_may_name_an_entry_that_only_some_parts_have(pool, tmp_path):
    def run(types):
        output = aiomr.parquet(tmp_path / "out", columns=[None, "*"], types=types)
        pool.run_sync(BY_KEY, items([(0, {"x": 1}), (1, {"y": 2})]), output=output, partitions=2)

    with pytest.raises(aiomr.OutputError, match="types= has 'z'"):
        run({"z": int})
    run({"y": pa.int8()})
    assert pq.read_table(tmp_path / "out").schema == pa.schema({"x": pa.int64(), "y": pa.int8()})


TEXTS = ["", "a", "é", 'say "hi"', '""', "a,b;c", "two\nlines\r\n", "x" * 50]
ENTRIES = {
    "text": TEXTS,
    "number": [1, 2, -7, 2.5],
    "price": [Decimal("1.5"), Decimal("10.25")],
    "day": [date(1, 1, 1), date(2024, 2, 29)],
    "at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC)],
    "tags": [[], [None], ["a"]],
    "nothing": [None],
}


def write_parts(output, folder, rng, rows):
    """Write the rows as a job might: in parts and blocks of random sizes. Returns the parts that remain."""
    paths, cuts = [], sorted(rng.randrange(len(rows) + 1) for _ in range(rng.randrange(5)))
    for start, stop in zip([0, *cuts], [*cuts, len(rows)]):
        part, step = rows[start:stop], rng.randint(1, 6)
        blocks = (part[at : at + step] for at in range(0, len(part), step))
        paths.append(File(folder / str(len(paths))))
        output.write(paths[-1], (tuple(map(to_column, zip(*block))) for block in blocks))
    output.reconcile(list(filter(os.path.exists, paths)))
    return list(filter(os.path.exists, paths))


def random_rows(rng, entries):
    """Pairs of a dict and a number, and the columns that they should have."""
    rows = []
    for _ in range(rng.randint(1, 20)):
        names = rng.sample(list(entries), rng.randint(1, 3))
        rows.append(({name: rng.choice([*entries[name], None]) for name in names}, rng.choice([None, 7])))
    return rows, [*dict.fromkeys(name for row, _ in rows for name in row), "last"]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["parquet", "avro"])
def test_a_typed_table_does_not_depend_on_its_splits(tmp_path, name, seed):
    rng, kind = random.Random(seed), getattr(aiomr, name)
    rows, names = random_rows(rng, ENTRIES)
    parts = write_parts(output := kind(columns=["*", "last"]), tmp_path, rng, rows)

    assert read_in_spans(kind(parts)) == [dict.fromkeys(names) | row | {"last": last} for row, last in rows]
    schemas = [
        next(kind().read(aiomr.Span(f.path, f.size, 0, f.size, "batch"))).data.schema for f in kind(parts).files()
    ]
    assert (schemas[0].names, schemas) == (names, [schemas[0]] * len(parts))
    before = [os.stat(part).st_ino for part in parts]
    output.reconcile(parts)
    assert [os.stat(part).st_ino for part in parts] == before


@pytest.mark.parametrize("seed", range(80))
def test_a_csv_table_does_not_depend_on_its_splits(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(csv_writer, "_READ_BYTES", rng.choice([3, 40, 1 << 18]))
    monkeypatch.setattr(csv_writer, "_MOST_CELLS", rng.choice([5, 1 << 20]))
    codec, encoding = (
        rng.choice([None, "gzip", "zstd"]),
        rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252", "cp037"]),
    )
    header, quoting, delimiter = rng.random() < 0.8, rng.random() < 0.8, rng.choice(",;\t")
    rows, names = random_rows(
        rng, dict.fromkeys(["a", "b c", "é", 'q"' if quoting else "q"], TEXTS[: 8 if quoting else 5])
    )
    options = {"codec": codec, "encoding": encoding, "header": header, "quoting": quoting, "delimiter": delimiter}

    found = []
    for part in write_parts(aiomr.csv(columns=["*", "last"], **options), tmp_path, rng, rows):
        data = (tmp_path / part).read_bytes()
        text = (aiomr.codecs.get(codec).decompress(data, 10**6) if codec else data).decode(encoding)
        style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=style))
        assert lines[:header] == [names][:header] and lines[header:]
        found += lines[header:]
    assert found == [[*(row.get(name) or "" for name in names[:-1]), str(last or "")] for row, last in rows]


@pytest.mark.parametrize("seed", range(20))
def test_a_sequencefiles_classes_do_not_depend_on_its_splits(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(rng.choice([1] * 9 + [0.5]), rng.choice([2] * 9 + [2.5])) for _ in range(30)] + [(0.5, 2.5)]
    parts = write_parts(output := aiomr.sequencefile(codec=rng.choice([None, "gzip"])), tmp_path, rng, rows)

    assert {(each.key_class, each.value_class) for each in map(output.header, parts)} == {("DoubleWritable",) * 2}
    assert read_in_spans(aiomr.sequencefile(parts)) == rows


def test_sequencefile_parts_of_other_classes_are_not_published(pool, tmp_path):
    with pytest.raises(aiomr.OutputError, match="both LongWritable and Text"):
        pool.run_sync(BY_KEY, items([(0, 1), (1, "a")]), output=aiomr.sequencefile(tmp_path / "out"), partitions=2)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("form", ["parquet", "avro", "arrow"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"a": x}])
@pytest.mark.parametrize(("split_size", "gap"), [(1, 0), (9, 0), (9999, 3000)])
def test_decimals_that_need_over_38_digits_only_together(tmp_path, form, wrap, split_size, gap):
    values = [wrap(Decimal("-1" + "0" * 30))] * (1 + gap) + [wrap(Decimal("1e-20"))]
    options = {"backend": "inline", "split_size": split_size}
    job = aiomr.Job(lambda value: [(0, value)])
    if form == "arrow":
        found = aiomr.run_sync(job, aiomr.items(values), **options).to_arrow()["value"].to_pylist()
    else:
        aiomr.run_sync(job, aiomr.items(values), output=getattr(aiomr, form)(tmp_path / "out"), **options)
        job = aiomr.Job(lambda row: [(0, row["value"])])
        found = [value for _, value in aiomr.run_sync(job, getattr(aiomr, form)(tmp_path / "out"), backend="inline")]
    assert found == values


@pytest.mark.parametrize("split_size", [1, 9])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{}, {"a": 1}], [{"a": None}, {"a": 1}]),
        ([[{"a": 1}], [{}, None]], [[{"a": 1}], [{"a": None}, None]]),
        ([{1: 2}, {}], [[(1, 2)], []]),
        ([bytearray(b"a"), b"b"], [b"a", b"b"]),
    ],
)
def test_what_fits_one_parquet_column_does_so_at_any_split(tmp_path, values, expected, split_size):
    job, output = aiomr.Job(lambda value: [(0, value)]), aiomr.parquet(tmp_path / "out")
    aiomr.run_sync(job, aiomr.items(values), output=output, backend="inline", split_size=split_size)
    assert pq.read_table(tmp_path / "out")["value"].to_pylist() == expected


def test_dicts_that_are_empty_in_every_part_are_refused(tmp_path):
    job, output = aiomr.Job(lambda number: [(number, {})]), aiomr.parquet(tmp_path / "out")
    with pytest.raises(aiomr.OutputError, match="cannot be written as Parquet"):
        aiomr.run_sync(job, aiomr.items([1, 2]), output=output, backend="inline", split_size=1)
    assert not list(tmp_path.iterdir())
