import json
import random
import uuid
import zlib
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pandas
import pytest
from support.format_helpers import GOLDEN, batches_of, cuts_that_pass, golden, read_in_spans, write
from support.helpers import pairs, records_of

import aiomr
from aiomr.formats.avro import reader as avro_reader

SYNC = bytes(range(16))
CODECS = ["null", "deflate", "snappy", "bzip2", "xz", "zstandard"]


def record(**fields):
    return {"type": "record", "name": "Row", "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}


@pytest.fixture
def saved(tmp_path):
    def save(schema, records, codec="null", sync_interval=40, **options):
        with (path := tmp_path / "data.avro").open("wb") as file:
            fastavro.writer(file, schema, records, codec, sync_interval, sync_marker=SYNC)
        return aiomr.avro(path, **options)

    return save


def edit(source, old, new):
    with open(source.paths[0], "r+b") as file:
        data = file.read()
        assert old in data
        file.seek(0)
        file.write(data.replace(old, new, 1))
    return source


@pytest.mark.parametrize("entry", golden("avro"), ids=lambda entry: entry["file"])
def test_files_from_java_read_as_the_manifest_says(entry):
    expected = list(map(json.loads, (GOLDEN / entry["expected"]).read_bytes().splitlines()))
    source = aiomr.avro(GOLDEN / entry["file"])

    assert read_in_spans(source, 37) == read_in_spans(source) == expected
    assert [row | {"attrs": dict(row["attrs"])} for row in read_in_spans(source, form="batch")] == expected


@pytest.mark.parametrize("codec", CODECS)
def test_every_record_comes_once_at_any_split_size(saved, monkeypatch, codec):
    monkeypatch.setattr(avro_reader, "_CHUNK_RECORDS", 7)
    rng = random.Random(codec)
    rows = [{"n": number, "text": "é" * rng.randrange(20)} for number in range(70)]
    source = saved(record(n="long", text="string"), rows, codec)

    for size in (rng.randrange(3, 16), rng.randrange(16, 300), 10**9):
        assert read_in_spans(source, size) == rows


def test_logical_types_and_selection(pool, saved):
    schema = record(
        day={"type": "int", "logicalType": "date"},
        at=["null", {"type": "long", "logicalType": "timestamp-millis"}],
        price={"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
        id={"type": "string", "logicalType": "uuid"},
        either=["int", "string"],
    )
    row = {"day": date(2024, 1, 2), "at": datetime(2024, 1, 2, tzinfo=UTC), "price": Decimal("1.50")}
    whole = row | {"id": uuid.UUID(int=1), "either": 1}

    assert records_of(pool, saved(schema, [whole])) == [whole]
    assert records_of(pool, saved(schema, [whole], columns=list(row))) == [row]
    assert batches_of(pool, saved(schema, [whole], columns=[*row, "id"])) == [row | {"id": str(whole["id"])}]
    with pytest.raises(aiomr.TaskFailed, match=r"union.*columns="):
        batches_of(pool, saved(schema, [whole]))


def test_a_file_of_plain_values(saved):
    source = saved("string", ["a", "b"])

    assert read_in_spans(source) == read_in_spans(source, form="batch") == ["a", "b"]


def test_a_value_that_python_cannot_hold_can_be_skipped(pool, saved):
    rows = [{"day": day, "text": text} for day, text in [(0, "a"), (10**8, "b"), (1, "oops"), (2, "d")]]
    source = edit(saved(record(day={"type": "int", "logicalType": "date"}, text="string"), rows), b"oops", b"\xffops")

    with pytest.raises(aiomr.TaskFailed, match=r"data.avro, record 2 of the block at byte \d+"):
        records_of(pool, source)
    assert [row["text"] for row in records_of(pool, source, skip_bad_records=2)] == ["a", "d"]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy"])
def test_a_cut_passes_only_at_the_end_of_a_block(saved, codec):
    assert cuts_that_pass(saved("long", [1, 2, 3], codec, 1)) == [[], [1], [1, 2]]


@pytest.mark.parametrize(
    "block",
    [
        b"\x02\x08",
        b"\x06\x08",
        b"\x03\x08",
        b"\xfe\xff\xff\xff\x7f\x08",
        b"\x04\xfe\xff\xff\xff\x7f",
        b"\x04\x06",
        b"\x04\x08\xfe\xff\xff\x7f",
    ],
)
def test_a_count_or_length_that_lies_is_refused(saved, block):
    honest = b"\x04\x08\x02a\x02b"
    source = edit(saved("string", ["a", "b"]), honest, block + honest[2:] * (block != b"\x04\x08\xfe\xff\xff\x7f"))

    with pytest.raises(aiomr.InputError, match="damaged at byte"):
        read_in_spans(source)


def test_a_block_that_holds_more_than_its_count_is_refused(saved):
    """This pins `Block.bytes_`, which fastavro does not document. Without it, "b" would be lost in silence."""
    source = edit(saved("string", ["a", "b"]), b"\x04\x08\x02a", b"\x02\x08\x02a")

    with pytest.raises(aiomr.InputError, match="holds more than its records"):
        read_in_spans(source)


def test_a_tuple_in_a_union_is_written_as_an_array(tmp_path):
    """This pins the `options` of fastavro's Writer. By default it takes a tuple for a branch's name and a value."""
    schema = record(key="long", value=["null", "string", {"type": "array", "items": "string"}])
    write(aiomr.avro(tmp_path / "part", schema=schema), [(1, ("string", "x"))])

    assert read_in_spans(aiomr.avro(tmp_path / "part")) == [{"key": 1, "value": ["string", "x"]}]


@pytest.mark.parametrize("form", ["records", "batch"])
def test_a_default_of_the_wrong_type_does_not_stop_reading(saved, form):
    schema = record(default="string")
    schema["fields"][0]["default"] = "ab"
    source = edit(saved(schema, [{"default": "x"}]), b'"ab"', b"null")

    assert read_in_spans(source, form=form) == [{"default": "x"}]


def test_the_snappy_checksum_is_checked(saved):
    with pytest.raises(aiomr.InputError, match="checksum"):
        read_in_spans(edit(saved("string", ["hello"], "snappy"), b"hello", b"jello"))


@pytest.mark.parametrize("codec", CODECS)
def test_a_block_past_the_limit_is_refused(saved, codec):
    with pytest.raises(aiomr.InputError, match="larger than 1 kB"):
        read_in_spans(saved("string", ["x" * 5000], codec, max_record_size="1kB"))


@pytest.mark.parametrize("codec", ["none", "deflate", "snappy", "bzip2", "xz", "zstd"])
def test_the_schema_is_inferred_from_every_pair(tmp_path, codec):
    value = {"day": date(2024, 1, 2), "at": datetime(2024, 1, 2, 3), "tags": ["a", None], "price": Decimal("1.5")}
    write(aiomr.avro(path := tmp_path / "part", codec=codec), [((1, "a"), None), ((2.5, "b"), value)])

    with path.open("rb") as file:
        found = list(fastavro.reader(file))
    assert found == [{"key": {"_0": 1, "_1": "a"}, "value": None}, {"key": {"_0": 2.5, "_1": "b"}, "value": value}]


def test_a_given_schema_names_the_columns_and_is_enforced(pool, tmp_path):
    schema = record(word="string", counts={"type": "map", "values": "int"})
    output = aiomr.avro(tmp_path / "out", schema=schema)
    pool.run_sync(aiomr.Job(pairs, aiomr.identity), aiomr.items([("a", {"b c": 1})]), output=output)

    assert records_of(pool, aiomr.avro(tmp_path / "out")) == [{"word": "a", "counts": {"b c": 1}}]
    with pytest.raises(aiomr.OutputError, match="does not fit the Avro schema"):
        write(aiomr.avro(tmp_path / "part", schema=schema), [("a", {"b": 2**40})])
    with pytest.raises(aiomr.OutputError, match="schema="):
        write(aiomr.avro(tmp_path / "part"), [("a", {"b c": 1})])


def test_damaged_deflate_data_is_refused(saved):
    source = saved("string", ["hello"], "deflate")
    packed = zlib.compress(b"\x0ahello")[2:-4]

    with pytest.raises(aiomr.InputError, match="does not unpack"):
        read_in_spans(edit(source, packed, b"\xff" * len(packed)))


def test_many_records_of_nulls_read_back(tmp_path):
    assert len(read_in_spans(write(aiomr.avro(tmp_path / "part"), [(None, None)] * 40_000))) == 40_000


def logical(name, base="long"):
    return {"type": base, "logicalType": name}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (logical("timestamp-millis"), datetime(2024, 1, 2, 3, 4, 5, 6, UTC)),
        (logical("timestamp-micros"), datetime(2024, 1, 2)),
        (["null", "string", logical("local-timestamp-micros")], pandas.Timestamp(1)),
        ({"type": "array", "items": logical("date", "int")}, [datetime(2024, 1, 2, 3)]),
        ({"type": "map", "values": logical("time-millis", "int")}, {"a": time(1, 2, 3, 4)}),
        ("double", 2**53 + 1),
    ],
)
def test_a_given_schema_never_rounds_a_time_or_an_int(tmp_path, kind, value):
    with pytest.raises(aiomr.OutputError, match="would"):
        write(aiomr.avro(tmp_path / "part", schema=record(key="int", value=kind)), [(0, value)])


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
@pytest.mark.parametrize("is_given", [True, False])
def test_nanoseconds_are_written_and_read_back(tmp_path, zone, is_given):
    kind = ["null", logical("timestamp-nanos" if zone else "local-timestamp-nanos")]
    data = [(0, pandas.Timestamp(1700000000123456789, tz=zone)), (1, None), (2, pandas.Timestamp(-1, tz=zone))]
    source = write(aiomr.avro(tmp_path / "part", schema=record(key="int", value=kind) if is_given else None), data)

    for form in ("records", "batch"):
        assert read_in_spans(aiomr.avro(source.paths), form=form) == [{"key": key, "value": at} for key, at in data]
