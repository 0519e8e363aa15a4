"""`partition_by=`: the folders, how other tools read them, and overwriting."""

import os
import random
import subprocess
import sys
from collections import Counter
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiomr
from aiomr import system
from aiomr.formats.tables import hive, spool
from aiomr.storage import scratch
from aiomr.storage.output_folder import OutputFolder

KINDS = [aiomr.csv, aiomr.jsonl, aiomr.parquet, aiomr.avro]
AWKWARD = ["a/b", "..", "../..", "", None, "a=b", "50%", "%2F", "é ü+", "null", "a\nb", "_x"]


def write(records, output, step=None, **settings):
    step = step or aiomr.Map(lambda x: x)
    aiomr.run_sync(step, aiomr.items(records), output=output, backend="inline", **settings)


def read(source):
    return list(aiomr.run_sync(aiomr.Map(lambda x: x), source, backend="inline"))


def folders(root):
    return sorted({str(part.parent.relative_to(root)) for part in root.rglob("part-*")})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_each_partition_has_its_rows_in_order_under_one_schema(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setattr(spool, "_BUFFER_BYTES", 2000)
    rng = random.Random(seed)
    rows = [{"a": rng.choice(["x", "y/", None]), "n": str(n), "b": rng.randrange(2)} for n in range(120)]
    rows[rng.randrange(120)]["late"] = "z"
    step = aiomr.Map(lambda x: x)
    if seed:  # many blocks in one task, so that they are spilled
        tables = [pa.Table.from_pylist([row]) for row in rows]
        output = kind(tmp_path / "out", partition_by=["a", "b"])
        output.takes_records = True
        blocks = ((None, table.to_batches()[0]) for table in tables)
        output.reconcile(output.write_folder(OutputFolder(tmp_path / "out"), blocks))
    else:
        write(rows, kind(tmp_path / "out", partition_by=["a", "b"]), step, split_size=50)
    for a, b in {(row["a"], row["b"]) for row in rows}:
        folder = tmp_path / "out" / f"a={hive.escape(a or hive.NULL_NAME)}" / f"b={b}"
        blank = {aiomr.csv: {"late": ""}, aiomr.jsonl: {}}.get(kind, {"late": None})
        mine = [row for row in rows if (row["a"], row["b"]) == (a, b)]
        expected = [blank | {name: row[name] for name in row if name not in "ab"} for row in mine]
        assert read(kind(folder / "part" if seed else sorted(folder.iterdir()))) == expected


@pytest.mark.parametrize("tool", ["duckdb", "polars", "pyarrow", "pandas"])
def test_other_tools_read_awkward_values(tmp_path, tool):
    module, out = pytest.importorskip(tool), tmp_path / "out"
    values = [value for value in AWKWARD if (tool, value) != ("pandas", None)]  # its default options fail on None
    write([{"k": value, "n": n} for n, value in enumerate(values)], aiomr.parquet(out, partition_by="k"))
    assert os.listdir(tmp_path) == ["out"]
    found = {
        "duckdb": lambda: module.sql(f"select n, k from read_parquet('{out}/*/*.parquet')").fetchall(),
        "polars": lambda: module.read_parquet(out).select("n", "k").rows(),
        "pyarrow": lambda: [(row["n"], row["k"]) for row in pq.read_table(out).to_pylist()],
        "pandas": lambda: list(module.read_parquet(out)[["n", "k"]].itertuples(index=False, name=None)),
    }[tool]()
    assert sorted(found) == list(enumerate(values))


@pytest.mark.parametrize("kind", KINDS)
def test_aiomr_reads_awkward_values_back(tmp_path, kind):
    rows = [{"n": f"{n:02}", "k": value} for n, value in enumerate(AWKWARD)]
    write(rows, kind(tmp_path / "out", partition_by="k"))
    assert sorted(read(kind(tmp_path / "out")), key=lambda row: row["n"]) == rows


def test_a_folder_is_named_by_the_text_of_a_value(tmp_path):
    values = [1, "1", True, 1.5, date(2024, 5, 1), Decimal("2.50")]
    write([(value, 0) for value in values], aiomr.csv(tmp_path / "out", columns=["k", "n"], partition_by=["k"]))
    assert folders(tmp_path / "out") == ["k=1", "k=1.5", "k=2.50", "k=2024-05-01", "k=true"]
    assert len(read(aiomr.csv(tmp_path / "out" / "k=1" / "part-*"))) == 2


def test_a_jobs_pairs_and_an_avro_schema(tmp_path):
    fields = [{"name": "word", "type": "string"}, {"name": "n", "type": "long"}]
    output = aiomr.avro(tmp_path / "out", schema={"type": "record", "name": "R", "fields": fields}, partition_by="word")
    write(list("aba"), output, aiomr.Job(lambda word: [(word, 1)], aiomr.Sum()))
    assert read(aiomr.avro(tmp_path / "out" / "word=a" / "part-*")) == [{"n": 2}]


def test_a_batch_keeps_its_schema(tmp_path):
    fields = [
        pa.field("n", pa.int8(), False),
        ("d", pa.decimal128(5, 2)),
        ("s", pa.dictionary(pa.int32(), pa.string())),
    ]
    table = pa.table(
        [[1, 2], [Decimal("1.50"), None], ["a", "b"], [7, 8]], schema=pa.schema([*fields, ("k", pa.int8())])
    )
    write([0], aiomr.parquet(tmp_path / "out", partition_by="k"), aiomr.Map(aiomr.batched(lambda _: table)))
    found = pq.ParquetFile(tmp_path / "out" / "k=8" / "part-00000.parquet").read()
    assert (found.schema, found.to_pylist()) == (pa.schema(fields), [{"n": 2, "d": None, "s": "b"}])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"k": "x" * 300, "n": 1}], "too long"),
        ([{"k": hive.NULL_NAME, "n": 1}], "take for None"),
        ([{"k": b"x", "n": 1}], "cannot name a folder"),
        ([{"k": "\ud800", "n": 1}], "cannot name a folder"),
        ([{"n": 1}], "a row has only the columns"),
        ([{"k": 1, "n": 1}, {"n": 1}], "a row has only the columns"),
        ([{"k": 1}], "leaves none"),
        ([{"k": 1, "n": 1}, {"k": 2, "n": "a"}], "are mixed"),
    ],
)
def test_rows_that_cannot_be_partitioned_are_refused(tmp_path, rows, message):
    with pytest.raises(aiomr.Error, match=message):
        write(rows, aiomr.parquet(tmp_path / "out", partition_by=["k"]))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("given", [["_k"], ["k", "k"], [1], 3, ["other"], ["k", "n"]])
def test_a_bad_option_is_refused(given):
    with pytest.raises(aiomr.UsageError):
        aiomr.csv("out", columns=["k", "n", "_k"][: 2 + (given == ["_k"])], partition_by=given)


@pytest.mark.parametrize("has_list", [True, False])
def test_overwrite_replaces_partitions_but_spares_a_users_file(tmp_path, monkeypatch, has_list):
    if not has_list:
        monkeypatch.setattr(system, "set_attribute", lambda *_: None)
    output = aiomr.jsonl(out := tmp_path / "out", partition_by=["a", "b"])
    write([{"a": 1, "b": 1, "n": 0}], output)
    (out / "a=1" / ".DS_Store").touch()
    write([{"a": 2, "b": 2, "n": 0}], output, overwrite=True)
    assert sorted(os.listdir(out)) == ["_SUCCESS", "a=2"]
    for path in ["a=2/b=2/notes.txt", "a=2/notes.txt", "a=2/b=2/part-00007.csv"]:
        (out / path).touch()
        with pytest.raises(aiomr.OutputExists, match=path):
            write([], output, overwrite=True)
        (out / path).unlink()
    write([], output, overwrite=True)
    assert (os.listdir(out), os.listdir(tmp_path)) == (["_SUCCESS"], ["out"])


def test_a_file_put_in_a_partition_at_the_last_moment_is_kept(tmp_path, monkeypatch):
    output = aiomr.csv(out := tmp_path / "out", partition_by="k")
    write([{"k": 1, "n": 0}], output)
    note = scratch.note_replacement
    monkeypatch.setattr(scratch, "note_replacement", lambda *given: (note(*given), (out / "k=1" / "mine").touch()))
    write([{"k": 2, "n": 0}], output, overwrite=True)
    assert os.listdir(out / "k=1") == ["mine"]


def test_many_partitions_need_few_open_files(tmp_path):
    script = """
import resource, aiomr
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
step, output = aiomr.Map(lambda n: {"k": n % 1000, "n": n}), aiomr.parquet("out", partition_by=["k"])
aiomr.run_sync(step, aiomr.items(range(3000)), output=output, workers=1, split_size=3000)
"""
    environment = os.environ | {"PYTHONPATH": os.path.dirname(aiomr.__path__[0])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert Counter(pq.read_table(tmp_path / "out")["k"].to_pylist()) == dict.fromkeys(range(1000), 3)
