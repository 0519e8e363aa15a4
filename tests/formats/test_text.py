"""The text format: line endings, encodings, whole files, and the limit on a record."""

import gzip
import json
import random
import re
import tracemalloc
from codecs import BOM_UTF8

import pytest
from support.helpers import ROOT, pairs, parts_of, records_of

import aiomr
from aiomr import codecs
from aiomr.formats.lines import pieces

DATA = ROOT / "tests" / "data" / "formats"
SPLITS = [case for case in json.loads((DATA / "splits.json").read_text()) if "text" in case and "delimiter" not in case]
BATCHES = aiomr.Job(aiomr.batched(lambda batch: (batch, 0)))


def chunks_of(source, step=1 << 40, form="records", **options):
    (file,) = source.files()
    step = step if file.divisible else file.width
    for start in range(0, file.width, step):
        yield from source.read(aiomr.Span(file.path, file.size, start, min(start + step, file.size), form, **options))


def lines_of(source, step=1 << 40, **options):
    return [line for chunk in chunks_of(source, step, **options) for line in chunk.data]


def saved(folder, data, suffix=".txt"):
    codec = codecs.for_path(path := folder / f"input{suffix}")
    path.write_bytes(codec.compress(data) if codec else data)
    return path


def reference(text):
    lines = re.split("\r\n|\r|\n", text)
    return lines[:-1] if lines[-1] == "" else lines


@pytest.mark.parametrize("seed", range(150))
def test_every_line_comes_once_at_any_split_and_read_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    text = "".join(rng.choices("ab\r\n\n\x0b\x85\u2028ੁഊ😀", k=rng.randrange(40)))
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030", "utf-7"])
    path = saved(tmp_path, text.encode(encoding), rng.choice([".txt", ".txt", ".gz", ".zst", ".bz2"]))
    monkeypatch.setattr(pieces, "_READ_BYTES", dict.fromkeys(["records", "batch"], rng.randrange(1, 9)))
    monkeypatch.setattr(pieces, "_TAIL_BYTES", rng.randrange(1, 4))
    source = aiomr.text(path, encoding="utf-8" if encoding == "utf-8-sig" else encoding)
    for step in (1, 2, 3, 7, 1000):
        assert lines_of(source, step) == reference(text)
    assert [line for chunk in chunks_of(source, 5, "batch") for line in chunk.data.to_pylist()] == reference(text)


def test_splits_own_the_lines_that_hadoops_do(tmp_path):
    for case in SPLITS:
        path = saved(tmp_path, data := case["text"].encode())
        for split in case["splits"]:
            span = aiomr.Span(str(path), len(data), split["start"], split["start"] + split["length"])
            chunks = aiomr.text(path).read(span)
            assert [list(row) for chunk in chunks for row in zip(chunk.offsets(), chunk.data)] == split["records"]


def test_a_span_may_shrink_to_any_position_of_its_chunk(tmp_path):
    path = saved(tmp_path, data := BOM_UTF8 + b"a\r\n\r\nbb\rc\n\nd")
    source, size = aiomr.text(path), len(data)
    first, *_ = source.read(aiomr.Span(str(path), size, 0, size))
    assert len(first.positions()) == 5
    for index, position in enumerate(first.positions()):
        rest = [line for chunk in source.read(aiomr.Span(str(path), size, position, size)) for line in chunk.data]
        assert first.data[:index] + rest == ["a", "", "bb", "c", "", "d"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8-sig", "cp500"])
@pytest.mark.parametrize("codec", [None, "gzip"])
def test_what_is_written_in_an_encoding_reads_back(pool, tmp_path, encoding, codec):
    output = aiomr.text(tmp_path / "out", encoding=encoding, codec=codec)
    pool.run_sync(aiomr.Job(pairs), aiomr.items([("café", 1), ("Ünï", 2)]), output=output, split_size=2)
    (part,) = parts_of(tmp_path / "out")
    assert (gzip.decompress(part) if codec else part) == "café\t1\nÜnï\t2\n".encode(encoding)
    source = aiomr.text(tmp_path / "out", encoding=encoding)
    assert records_of(pool, source, split_size=3) == ["café\t1", "Ünï\t2"]
    assert [line for line, _ in pool.run_sync(BATCHES, source)] == ["café\t1", "Ünï\t2"]


def test_a_character_that_the_output_cannot_hold_is_named(pool, tmp_path):
    job, source = aiomr.Job(pairs), aiomr.items([("a→b", 1)])
    with pytest.raises(aiomr.Error, match="'→' cannot be written in cp1252"):
        pool.run_sync(job, source, output=aiomr.text(tmp_path / "out", encoding="cp1252"))
    pool.run_sync(job, source, output=aiomr.text(tmp_path / "out", encoding="cp1252", errors="replace"))
    assert b"".join(parts_of(tmp_path / "out")) == b"a?b\t1\n"


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"encoding": "hex"}, {"errors": "shrug"}])
def test_an_unknown_encoding_is_refused_at_once(options):
    with pytest.raises(aiomr.UsageError, match="cannot be used"):
        aiomr.text("input", **options)


@pytest.mark.parametrize("seed", range(30))
def test_each_line_that_does_not_decode_is_rejected_with_its_number(tmp_path, seed):
    rng = random.Random(seed)
    data = b"".join(rng.choices([b"a", b"\xff", b"\r", b"\n", b"\r\n"], k=rng.randrange(1, 30)))
    lines, bad = data.splitlines(), []
    source = aiomr.text(saved(tmp_path, data, rng.choice([".txt", ".gz"])))
    assert lines_of(source, rng.choice([3, 100]), reject=bad.append) == [x.decode() for x in lines if x.isascii()]
    assert [each.place for each in bad] == [f"line {at + 1}" for at, line in enumerate(lines) if not line.isascii()]


def test_bytes_that_do_not_decode(pool, tmp_path):
    path = saved(tmp_path, b"ok\ncaf\xe9\n")
    with pytest.raises(aiomr.Error, match=r"(?s)not valid utf-8.*encoding=.*input\.txt.*line 2"):
        records_of(pool, path)
    assert lines_of(aiomr.text(path, errors="replace")) == ["ok", "caf\ufffd"]
    assert lines_of(aiomr.text(path, errors="surrogateescape")) == ["ok", "caf\udce9"]
    assert [chunk.data for chunk in chunks_of(aiomr.text(path), form="lines")] == [b"ok\ncaf\xe9\n"]


def test_utf_16_that_is_not_named_or_not_whole(tmp_path):
    path = saved(tmp_path, "ab\ncd\n".encode("utf-16")[:-1])
    with pytest.raises(aiomr.InputError, match="pass encoding='utf-16'"):
        lines_of(aiomr.text(path))
    with pytest.raises(aiomr.InputError, match=r"not valid utf-16 \(truncated data, at byte 12\)"):
        lines_of(aiomr.text(path, encoding="utf-16"))


def test_whole_files(pool, tmp_path):
    (tmp_path / "a.txt").write_bytes(BOM_UTF8 + "één\r\ntwee\r\n".encode())
    (tmp_path / "b.txt").touch()
    (tmp_path / "c.gz").write_bytes(gzip.compress(b"x\ny"))
    source, expected = aiomr.text(tmp_path, whole_files=True), ["één\ntwee\n", "", "x\ny"]
    assert records_of(pool, source, split_size=2) == expected
    assert [text for text, _ in pool.run_sync(BATCHES, source)] == expected
    with pytest.raises(aiomr.Error, match=r"(?s)larger than 8 B.*max_record_size=.*a\.txt"):
        records_of(pool, aiomr.text(tmp_path, whole_files=True, max_record_size=8))


@pytest.mark.parametrize("suffix", [".txt", ".gz", ".bz2"])
@pytest.mark.parametrize("before", [b"", BOM_UTF8, b"a\r\n"])
@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\nb\n", b"\rb"])
def test_the_limit_is_exact_at_any_split_size(tmp_path, suffix, before, ending):
    path = saved(tmp_path, before + b"x" * 20 + ending, suffix)
    number = before.count(b"\n") + 1
    for step in (*range(1, 30, 1 if suffix == ".txt" else 10), 1000):
        assert "x" * 20 in lines_of(aiomr.text(path, max_record_size=20), step)
        with pytest.raises(aiomr.InputError, match=f"line {number} is longer than 19 B.*max_record_size="):
            lines_of(aiomr.text(path, max_record_size=19), step)


@pytest.mark.parametrize("name", ["none", "gzip", "deflate", "bzip2", "lzo", "snappy", "lz4", "zstd", "xz"])
def test_two_gigabytes_with_no_line_ending_are_refused_in_little_memory(tmp_path, name):
    with (path := tmp_path / "endless").open("wb") as file:
        if name == "none":
            file.truncate(2 << 30)
        else:  # 2 GB where that makes a small file
            member = codecs.get(name).compress(bytes(1 << 20))
            file.write(member * min(2048, (4 << 20) // len(member)))
    tracemalloc.start()
    try:
        with pytest.raises(aiomr.InputError, match="line 1 is longer than 64 MB"):
            lines_of(aiomr.text(path, codec=name))
        assert tracemalloc.get_traced_memory()[1] < 75e6
    finally:
        tracemalloc.stop()
