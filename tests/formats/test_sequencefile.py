import json
import random
import struct

import numpy as np
import pytest
from support.format_helpers import GOLDEN, batches_of, cuts_that_pass, golden, read_in_spans, write
from support.helpers import pairs, records_of

import aiomr
from aiomr.formats.sequencefile import format as module


def unhexed(value):
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


@pytest.mark.parametrize("entry", golden("sequencefile"), ids=lambda entry: entry["file"])
def test_files_from_hadoop_read_as_the_manifest_says(entry):
    lines = map(json.loads, (GOLDEN / entry["expected"]).read_bytes().splitlines())
    expected = [(unhexed(line["key"]), unhexed(line["value"])) for line in lines]
    source = aiomr.sequencefile(path := GOLDEN / entry["file"])

    for size in (path.stat().st_size // 40 + 1, 10**9):
        assert repr(read_in_spans(source, size)) == repr(expected)
    assert read_in_spans(source, 500, "batch") == [{"key": key, "value": value} for key, value in expected]
    header = source.header(path)
    assert (header.key_class, header.value_class) == (entry["key"], entry["value"])
    assert (header.compression.upper(), header.metadata) == (entry["compression"], entry.get("metadata", {}))


@pytest.mark.parametrize(
    "name", ["int_double", "vint_vlong", "bool_float", "byte_short", "long_bytes", "null_text", "text_int"]
)
def test_records_are_written_byte_for_byte_as_hadoop_does(tmp_path, name):
    source = aiomr.sequencefile(original := GOLDEN / f"{name}.none.seq")
    theirs = source.header(original)
    output = aiomr.sequencefile(path := tmp_path / "part", key_class=theirs.key_class, value_class=theirs.value_class)

    write(output, read_in_spans(source))

    assert path.read_bytes().replace(source.header(path).sync, b"") == original.read_bytes().replace(
        theirs.escape, b""
    ).replace(theirs.sync, b"")


@pytest.mark.parametrize("compression", ["none", "record", "block"])
@pytest.mark.parametrize("codec", ["deflate", "gzip", "bzip2", "snappy", "lz4", "lzo", "zstd"])
def test_every_record_comes_once_at_any_split_size(tmp_path, monkeypatch, codec, compression):
    monkeypatch.setattr(module, "_SYNC_INTERVAL", 300)
    monkeypatch.setattr(module, "_BLOCK_BYTES", 1500)
    rng = random.Random(codec + compression)
    data = [(rng.randrange(-(2**63), 2**63), "é" * rng.choice([0, 1, 63, 64, 200])) for _ in range(60)]
    source = write(aiomr.sequencefile(tmp_path / "part", codec=codec, compression=compression), data)

    for size in (rng.randrange(7, 30), rng.randrange(30, 900), 10**9):
        assert read_in_spans(source, size) == data


def test_one_job_reads_what_another_wrote(pool, tmp_path):
    data = [(f"key {number}", bytes(number % 7) * 9000) for number in range(50)] + [("large", bytes(700_000))]
    pool.run_sync(aiomr.Job(pairs), aiomr.items(data), output=aiomr.sequencefile(tmp_path / "out"))

    assert records_of(pool, aiomr.sequencefile(tmp_path / "out"), split_size=150_000) == data
    assert batches_of(pool, aiomr.sequencefile(tmp_path / "out"))[0] == {"key": "key 0", "value": b""}


@pytest.mark.parametrize(("compression", "counts"), [("none", [0, 1, 2]), ("record", [0, 1, 2]), ("block", [0])])
def test_a_cut_passes_only_between_records_or_blocks(tmp_path, compression, counts):
    data = [("a", 1), ("bb", 2), ("ccc", 3)]
    source = write(aiomr.sequencefile(tmp_path / "part", compression=compression), data)

    assert cuts_that_pass(source) == [data[:count] for count in counts]


@pytest.mark.parametrize("length", [2**31 - 1, -7, 3])
def test_a_length_that_lies_is_refused(tmp_path, length):
    source = write(aiomr.sequencefile(path := tmp_path / "part"), [("key", "value")] * 3)
    data = path.read_bytes()
    path.write_bytes(data.replace(struct.pack(">ii", 10, 4), struct.pack(">ii", length, 4), 1))

    with pytest.raises(aiomr.InputError, match="damaged at byte"):
        read_in_spans(source)


@pytest.mark.parametrize("compression", ["none", "record", "block"])
@pytest.mark.parametrize("size", [2000, 400_000])
def test_a_record_past_the_limit_is_refused(tmp_path, compression, size):
    write(aiomr.sequencefile(path := tmp_path / "part", compression=compression), [("key", "x" * size)])

    with pytest.raises(aiomr.InputError, match=r"larger than 1 kB.*max_record_size"):
        read_in_spans(aiomr.sequencefile(path, max_record_size="1kB"))


def test_text_that_is_not_utf8(pool, tmp_path):
    data = [("a", "fine"), ("b", b"caf\xe9"), ("c", "fine")]
    source = write(aiomr.sequencefile(path := tmp_path / "part", value_class="Text"), data)

    with pytest.raises(aiomr.TaskFailed, match=r"(?s)not UTF-8.*part, the record at byte"):
        records_of(pool, source)
    assert records_of(pool, source, skip_bad_records=1) == [data[0], data[2]]
    assert read_in_spans(aiomr.sequencefile(path, errors="replace"))[1] == ("b", "caf\ufffd")
    assert read_in_spans(aiomr.sequencefile(path, errors="surrogateescape"))[1] == ("b", "caf\udce9")


def test_an_unknown_writable_is_refused_or_given_as_bytes(tmp_path):
    source = write(aiomr.sequencefile(path := tmp_path / "part"), [(1, True)])
    path.write_bytes(path.read_bytes().replace(b"LongWritable", b"MineWritable"))

    with pytest.raises(aiomr.InputError, match=r"MineWritable.*raw=True"):
        read_in_spans(source)
    assert read_in_spans(aiomr.sequencefile(path, raw=True)) == [((1).to_bytes(8), True)]


@pytest.mark.parametrize(
    ("value", "cls"),
    [
        (2**31, "IntWritable"),
        (2**31, "VIntWritable"),
        (1.5, "LongWritable"),
        (2**53 + 1, "DoubleWritable"),
        (1e300, "FloatWritable"),
        ("a", "BytesWritable"),
        ((1, 2), None),
        (2**70, None),
    ],
)
def test_a_value_is_never_altered_to_fit_its_class(tmp_path, value, cls):
    with pytest.raises(aiomr.OutputError, match="Writable"):
        write(aiomr.sequencefile(tmp_path / "part", value_class=cls), [("key", value)])


def test_numpy_numbers_are_written_as_numbers(pool, tmp_path):
    data = aiomr.items([(np.int64(1), np.float32(0.5))])
    pool.run_sync(aiomr.Job(lambda pair: [pair]), data, output=aiomr.sequencefile(tmp_path / "out"))
    assert records_of(pool, aiomr.sequencefile(tmp_path / "out")) == [(1, 0.5)]
