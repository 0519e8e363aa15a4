"""Partitioned tables as input: the columns of `name=value` folders come back."""

import json
import random
from datetime import date
from decimal import Decimal

import duckdb
import fastavro
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support.format_helpers import batches_of, chunks_in_spans, read_in_spans
from support.helpers import records_of

import aiomr
from aiomr.formats.tables import hive

KINDS = ["csv", "jsonl", "parquet", "avro"]
AWKWARD = ["a/b", "..", "a=b", "100%", "%41", "a b", "a+b", "é", "0150", "NULL", None]
every_kind = pytest.mark.parametrize("kind", KINDS)
both_forms = pytest.mark.parametrize("form", ["records", "batch"])


def put(folder, kind, rows):
    """Write rows of strings as one file."""
    folder.mkdir(parents=True, exist_ok=True)
    path, names = folder / f"part.{kind}", list(rows[0])
    if kind == "csv":
        path.write_text("".join(",".join(cells) + "\n" for cells in [names, *(row.values() for row in rows)]))
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        schema = {"type": "record", "name": "R", "fields": [{"name": name, "type": "string"} for name in names]}
        with path.open("wb") as file:
            fastavro.writer(file, schema, rows)


def table(root, kind, *folders):
    for folder in folders:
        put(root / folder, kind, [{"v": "x"}])
    return root


def by_id(rows):
    return sorted(rows, key=lambda row: int(row["id"]))


@every_kind
@both_forms
def test_any_choice_of_columns_comes_back_at_any_split_size(tmp_path, kind, form):
    rng, expected = random.Random(kind), []
    for year, place in zip(range(-3, 99), AWKWARD):
        rows = [{"id": str(len(expected) + n), "v": rng.choice("xyz")} for n in range(rng.randint(1, 9))]
        put(tmp_path / f"_year={year}" / f"a%2Fb={hive.escape(place or hive.NULL_NAME)}", kind, rows)
        expected += [row | {"_year": str(year) if kind == "csv" else year, "a/b": place} for row in rows]
    (tmp_path / "_SUCCESS").touch()
    put(tmp_path / "_temporary" / "_year=9", kind, rows)

    whole = read_in_spans(getattr(aiomr, kind)(tmp_path), form=form)
    assert by_id(whole) == expected
    assert list(whole[0]) == ["id", "v", "_year", "a/b"]
    for columns in (["a/b"], ["v"], *(rng.sample(list(whole[0]), count) for count in (2, 3, 4))):
        found = read_in_spans(getattr(aiomr, kind)(tmp_path, columns=columns), rng.randint(20, 300), form)
        assert [list(row.items()) for row in found] == [[(name, row[name]) for name in columns] for row in whole]


@pytest.mark.parametrize("odd", ["007", "+1", "-0", "1.0", "1_0", "", "٣", str(2**63)])
def test_one_value_that_is_not_a_plain_int_makes_the_column_strings(tmp_path, odd):
    source = aiomr.jsonl(table(tmp_path, "jsonl", "n=1", f"n={odd}"))
    assert {row["n"] for row in read_in_spans(source)} == {"1", odd}


@every_kind
def test_types_override_and_all_batches_have_one_schema(tmp_path, kind):
    table(tmp_path, kind, "n=1/day=2024-02-29/price=1.50", f"n=2/day={hive.NULL_NAME}/price=")
    source = getattr(aiomr, kind)(tmp_path, types={"n": str, "day": date, "price": Decimal})

    first = {"v": "x", "n": "1", "day": date(2024, 2, 29), "price": Decimal("1.50")}
    assert (
        read_in_spans(source)
        == read_in_spans(source, form="batch")
        == [first, dict.fromkeys(first) | {"v": "x", "n": "2"}]
    )
    assert len({chunk.data.schema for chunk in chunks_in_spans(source, form="batch")}) == 1
    with pytest.raises(aiomr.InputError, match=r"'day' the value '2024-02-29', which cannot be read as int.*types="):
        getattr(aiomr, kind)(tmp_path, types={"day": int}).files()
    if kind != "jsonl":  # its objects may lack any entry
        with pytest.raises(aiomr.Error, match="'w'"):
            read_in_spans(getattr(aiomr, kind)(tmp_path, types={"w": int}))


@every_kind
@both_forms
def test_a_column_that_the_files_keep_stands_unless_types_names_it(tmp_path, kind, form):
    put(tmp_path / "n=1", kind, [{"n": "1", "v": "x"}])
    read = getattr(aiomr, kind)

    assert read_in_spans(read(tmp_path), form=form) == [{"n": "1", "v": "x"}]
    assert read_in_spans(read(tmp_path, columns=["n"]), form=form) == [{"n": "1"}]
    assert read_in_spans(read(tmp_path, types={"n": pa.string()}), form=form) == [{"n": "1", "v": "x"}]
    if kind != "jsonl" or form == "records":  # a batch of JSON Lines never converts a string to a number
        assert read_in_spans(read(tmp_path, types={"n": int}), form=form) == [{"n": 1, "v": "x"}]


@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb", "duckdb, keeping the columns"])
def test_tables_that_other_tools_wrote(pool, tmp_path, writer):
    rows = [{"id": n, "year": [2024, None][n % 2], "place": place} for n, place in enumerate(AWKWARD)]
    data, root = pa.Table.from_pylist(rows), tmp_path / "table"
    if writer == "pyarrow":
        pa.dataset.write_dataset(
            data, root, format="parquet", partitioning=["year", "place"], partitioning_flavor="hive"
        )
    elif writer == "polars":
        polars.from_arrow(data).write_parquet(root, partition_by=["year", "place"])
    else:
        options = f"PARTITION_BY (year, place), WRITE_PARTITION_COLUMNS {'keeping' in writer}"
        duckdb.connect().execute(f"COPY data TO '{root}' (FORMAT parquet, {options})")

    assert by_id(records_of(pool, aiomr.parquet(root))) == by_id(batches_of(pool, aiomr.parquet(root))) == rows


@both_forms
def test_files_with_no_header_or_no_columns_of_their_own(tmp_path, form):
    put(tmp_path / "csv" / "n=1", "csv", [{"a": "b"}])
    put(tmp_path / "jsonl" / "n=1", "jsonl", [{}, {}])

    source = aiomr.csv(tmp_path / "csv", header=False, columns=["v"], types={"n": int})
    assert read_in_spans(source, form=form) == [{"v": "a", "n": 1}, {"v": "b", "n": 1}]
    assert read_in_spans(aiomr.jsonl(tmp_path / "jsonl"), form=form) == [{"n": 1}] * 2


def test_only_the_folders_below_the_one_named_add_columns(tmp_path):
    table(tmp_path, "jsonl", "a=1/b=2")

    assert read_in_spans(aiomr.jsonl(f"{tmp_path}/a=1/")) == [{"v": "x", "b": 2}]
    for path in ("**", "*/*", "a=1/b=2", "a=1/b=2/part.jsonl"):
        assert read_in_spans(aiomr.jsonl(tmp_path / path)) == [{"v": "x"}]


def test_a_file_that_is_linked_into_two_partitions_is_read_in_each(tmp_path):
    table(tmp_path, "jsonl", "a=1")
    (tmp_path / "a=2").symlink_to("a=1")

    assert [row["a"] for row in read_in_spans(aiomr.jsonl(tmp_path, tmp_path / "**"))] == [1, 2]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["a=1", "b=1"], "not one table"),
        (["a=1", "."], "not one table"),
        (["a=1/b=1", "a=2"], "not one table"),
        (["a=1/a=2"], "'a' twice"),
        (["a=1", "old"], r"holds a folder, old.*\*\*"),
        (["a=1", "_delta_log"], "Delta Lake"),
        ([".", "_delta_log"], "Delta Lake"),
        ([".", ".hoodie"], "Hudi"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, folders, message):
    with pytest.raises(aiomr.InputError, match=message):
        aiomr.jsonl(table(tmp_path, "jsonl", *folders)).files()


def test_a_line_that_cannot_take_columns_is_a_bad_record(pool, tmp_path):
    put(tmp_path / "a=1", "jsonl", [{"v": 1}, [2]])

    with pytest.raises(aiomr.TaskFailed, match=r"(?s)(?=.*line 2)(?=.*not a JSON object)"):
        records_of(pool, aiomr.jsonl(tmp_path))
    assert records_of(pool, aiomr.jsonl(tmp_path), skip_bad_records=1) == [{"v": 1, "a": 1}]


@both_forms
def test_csv_converters_and_null_values_apply_to_folders(tmp_path, form):
    source = aiomr.csv(
        table(tmp_path, "csv", "n=NA", "n=ff"), types={"n": lambda text: int(text, 16)}, null_values=["NA"]
    )

    assert [row["n"] for row in read_in_spans(source, form=form)] == [None, 255]


@every_kind
def test_a_partitioned_output_reads_back(pool, tmp_path, kind):
    rows = [{"id": str(n), "year": 2024 + n % 2, "place": place} for n, place in enumerate([*AWKWARD, ""] * 2)]
    table_of = getattr(aiomr, kind)
    pool.run_sync(aiomr.Map(dict), aiomr.items(rows), output=table_of(tmp_path / "out", partition_by=["year", "place"]))

    source = table_of(tmp_path / "out", types={"year": int} if kind == "csv" else None)
    assert by_id(records_of(pool, source)) == by_id(batches_of(pool, source)) == rows
    assert records_of(pool, source, limit=3) == records_of(pool, source)[:3]
