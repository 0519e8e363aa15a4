import random
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.format_helpers import batches_of, chunks_in_spans, cuts_that_pass, read_in_spans, write
from support.helpers import pairs, records_of

import aiomr
from aiomr.formats.parquet import format as module


@pytest.fixture
def saved(tmp_path):
    def save(table, rows_per_group=None, **options):
        pq.write_table(pa.table(table), path := tmp_path / "data.parquet", rows_per_group)
        return aiomr.parquet(path, **options)

    return save


@pytest.mark.parametrize("seed", range(8))
def test_every_row_comes_once_at_any_split_size(pool, saved, monkeypatch, seed):
    monkeypatch.setitem(module._CHUNK_ROWS, "records", 64)
    rng = random.Random(seed)
    count = rng.choice([0, 1, 50, 3000])  # the last has more rows than bytes
    rows = [{"n": number // 100, "tags": [None, ["a"]][number % 2]} for number in range(count)]
    table = pa.Table.from_pylist(rows, pa.schema({"n": pa.int64(), "tags": pa.list_(pa.string())}))
    source = saved(table, count // rng.choice([1, 2, 7]) + 1)

    for size in (rng.randrange(20, 300), 10**9):
        assert read_in_spans(source, size) == read_in_spans(source, size, "batch") == rows
        assert records_of(pool, source, split_size=size) == rows


def test_tasks_are_cut_at_row_groups_unless_there_are_too_few(pool, saved):
    sizes = aiomr.Job(aiomr.batched(lambda batch: ([len(batch)], None)))
    table = {"n": range(900)}

    assert [size for size, _ in pool.run_sync(sizes, saved(table, 300), split_size=100)] == [300, 300, 300]
    assert pool.run_sync(sizes, saved(table)).stats.map_tasks == 2


def test_column_selection(pool, saved):
    table = {"a": [1], "b": [{"c": 2}], "d": ["x"]}

    assert repr(batches_of(pool, saved(table, columns=["d", "b"]))) == repr([{"d": "x", "b": {"c": 2}}])
    with pytest.raises(aiomr.TaskFailed, match=r"no column 'A'. The columns are \['a', 'b', 'd'\]"):
        records_of(pool, saved(table, columns=["A"]))


def test_a_value_that_python_cannot_hold_can_be_skipped(pool, saved):
    source = saved({"day": pa.array([0, 10**8, 1], pa.date32())})

    with pytest.raises(aiomr.TaskFailed, match=r"data.parquet, row 2"):
        records_of(pool, source)
    assert records_of(pool, source, skip_bad_records=1) == [{"day": date(1970, 1, 1)}, {"day": date(1970, 1, 2)}]


def test_cuts_damage_and_huge_rows_are_refused(tmp_path):
    source = write(aiomr.parquet(path := tmp_path / "part", codec="none"), [("a", "hello" * 400), ("b", "world" * 400)])
    with pytest.raises(aiomr.InputError, match="larger than 1 kB"):
        read_in_spans(aiomr.parquet(path, max_record_size="1kB"))
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello", 1))
    with pytest.raises(aiomr.InputError, match="damaged"):
        read_in_spans(source)
    assert cuts_that_pass(write(source, [(1, 2)])) == []


def test_the_types_come_from_every_pair(tmp_path):
    values = [None, {"n": 1, "price": Decimal("1.5")}, {"n": 2.5, "price": Decimal("10.25"), "tags": ["a"]}]
    write(aiomr.parquet(tmp_path / "part", row_group_size=1), enumerate(values))

    assert pq.read_table(tmp_path / "part")["value"].to_pylist() == [None, values[1] | {"tags": None}, values[2]]


@pytest.mark.parametrize(
    "values", [[1, "a"], [True, 1], [0.5, 2**53 + 1], [date.min, datetime.max], [2**64], [object], [{}]]
)
def test_values_are_never_altered_to_fit(tmp_path, values):
    with pytest.raises((aiomr.OutputError, aiomr.UsageError), match=r"one type|cannot be written"):
        write(aiomr.parquet(tmp_path / "part"), enumerate(values))


def test_the_output_folder_is_one_table(pool, tmp_path):
    output = aiomr.parquet(
        tmp_path / "out", columns=["city", "year", "n"], types={"n": float, "year": pa.int16()}, codec="zstd"
    )
    pool.run_sync(aiomr.Job(pairs, aiomr.Sum()), aiomr.items([(("Oslo", 2024), 1)] * 2), output=output, partitions=4)

    table = pq.read_table(tmp_path / "out")
    assert table.schema.types == [pa.string(), pa.int16(), pa.float64()]
    assert (
        table.to_pylist()
        == records_of(pool, aiomr.parquet(tmp_path / "out"))
        == [{"city": "Oslo", "year": 2024, "n": 2}]
    )


def test_int96_timestamps_far_from_today(pool, tmp_path):
    rows = [{"t": datetime(9999, 12, 31)}, {"t": datetime(1, 1, 1)}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "f", use_deprecated_int96_timestamps=True, store_schema=False)
    assert records_of(pool, aiomr.parquet(tmp_path / "f")) == rows


def test_int96_timestamps_keep_their_nanoseconds(tmp_path):
    near, far = pa.array([1700000000123456789, None, 1], pa.timestamp("ns")), [datetime(9999, 12, 31)] * 3
    table = pa.table({"near": near, "far": far})
    pq.write_table(table, tmp_path / "f", use_deprecated_int96_timestamps=True, store_schema=False)

    assert read_in_spans(aiomr.parquet(tmp_path / "f", columns=["near"])) == table.select(["near"]).to_pylist()
    with pytest.raises(aiomr.InputError, match="No Arrow type holds both"):
        read_in_spans(aiomr.parquet(tmp_path / "f"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], [{"a": 1, "b": None}, {"a": 2, "b": 3}]),
        ([Decimal("9.5"), Decimal("12345.25")], [Decimal("9.5"), Decimal("12345.25")]),
        ([None, "a"], [None, "a"]),
        ([1, 1.5], [1.0, 1.5]),
        ([[], [1]], [[], [1]]),
    ],
)
def test_the_parts_of_an_output_read_as_one_table(pool, tmp_path, values, expected):
    job = aiomr.Job(pairs, aiomr.identity, partitioner=lambda key, count: key)
    pool.run_sync(job, aiomr.items(list(enumerate(values))), partitions=2, output=aiomr.parquet(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out")["value"].to_pylist() == expected


def test_parts_that_cannot_be_one_table_are_not_published(pool, tmp_path):
    with pytest.raises(aiomr.OutputError, match="do not fit one table"):
        pool.run_sync(
            aiomr.Job(pairs), aiomr.items([(0, 1), (1, "a")]), split_size=1, output=aiomr.parquet(tmp_path / "out")
        )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (datetime(2024, 1, 1, 5), date),
        (datetime.fromisoformat("2024-01-01T05:00Z"), datetime),
        (5, bool),
        (0.126, pa.decimal128(5, 2)),
        (Decimal("0.1234567890123456789"), float),
        (1, pa.date64()),
        (timedelta(1), str),
    ],
)
def test_a_named_type_never_changes_a_value(pool, tmp_path, value, kind):
    with pytest.raises(aiomr.TaskFailed, match="would change"):
        pool.run_sync(
            aiomr.Job(pairs), aiomr.items([(0, value)]), output=aiomr.parquet(tmp_path / "out", types={"value": kind})
        )


def test_a_footer_that_undercounts_its_rows(pool, saved):
    source = saved({"n": range(53)}, 20)
    path = Path(source.paths[0])
    before, total, after = path.read_bytes().rpartition(b"\x16\x6a\x19\x3c")  # 53 rows, then a list of 3 row groups
    path.write_bytes(before + total.replace(b"\x6a", b"\x00") + after)

    assert pq.read_metadata(path).num_rows == 0
    assert records_of(pool, source, split_size=200) == pq.read_table(path).to_pylist() == [{"n": n} for n in range(53)]


def repeated(values, count):
    """A column that is large only once it is decoded."""
    return pa.chunked_array([pa.array(values)] * (count // len(values)))


def after_many_small(small, large, count):
    return pa.chunked_array([pa.array([small] * 20_000, pa.array([large]).type), *repeated([large], count).chunks])


LONG = [letter * 100_000 for letter in "abcde"]
PLAIN = {"use_dictionary": False, "compression": "zstd", "write_batch_size": 8}
EXPANDING = {
    "dictionary": (lambda: repeated(LONG, 2000), {}),
    "categories": (lambda: pa.DictionaryArray.from_arrays(pa.array([0, 1] * 1000), LONG), {}),
    "dictionary, after nulls": (lambda: after_many_small(None, LONG[0], 2000), {}),
    "dictionary in lists": (lambda: after_many_small([], [{"a": LONG[0]}] * 2, 1000), {}),
    "dictionary in maps": (lambda: pa.chunked_array([pa.array([{"a": LONG[0]}], pa.map_("utf8", "utf8"))] * 2000), {}),
    "fixed size": (lambda: repeated(pa.array([b"x" * 100_000], pa.binary(100_000)), 2000), {}),
    "shared prefixes": (lambda: repeated(LONG[:1], 2000), PLAIN | {"column_encoding": "DELTA_BYTE_ARRAY"}),
    "runs in lists": (lambda: after_many_small([], [0] * 20_000, 600), {}),
    "uneven text": (lambda: after_many_small("", LONG[0], 2000), PLAIN),
}


@pytest.mark.parametrize("case", EXPANDING)
def test_an_encoding_that_expands_is_read_a_little_at_a_time(tmp_path, case):
    make, options = EXPANDING[case]
    pq.write_table(table := pa.table({"x": make()}), tmp_path / "in", **options)
    before, count = pa.total_allocated_bytes(), 0

    for chunk in chunks_in_spans(aiomr.parquet(tmp_path / "in"), form="batch"):
        assert pa.total_allocated_bytes() - before < 80e6
        assert len(chunk.data) < 200 or count < 20_000 < len(table)
        assert chunk.data["x"][-1].as_py() == table["x"][(count := count + len(chunk.data)) - 1].as_py()
    assert count == len(table)


def test_small_structs_are_counted_as_the_dicts_that_they_become(saved):
    source = saved({"x": repeated([[{"a": True}] * 2000], 500)})

    assert max(len(chunk.data) for chunk in chunks_in_spans(source, form="batch")) < 100
