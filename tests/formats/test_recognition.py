"""Compressed and other binary data under the name of a text file."""

import bz2
import gzip
import io
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.format_helpers import GOLDEN, read_in_spans
from support.helpers import cli, records_of
from support.streaming_helpers import stream

import aiomr
from aiomr import codecs

TEXT = b"a,b\n1,2\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(data, name="day.txt"):
    Path(name).write_bytes(data)
    return name


@pytest.mark.parametrize("name", codecs.names())
@pytest.mark.parametrize("repeats", [1, 50_000])
def test_every_codec_is_named_in_every_text_format(name, repeats):
    path = saved(codecs.get(name).compress(TEXT * repeats))
    lenient = [{}, {"errors": "replace"}, {"encoding": "latin-1"}, {"encoding": "utf-16-le"}]
    sources = [kind(path, **options) for kind in (aiomr.text, aiomr.csv, aiomr.jsonl) for options in lenient]
    for source in (*sources, aiomr.text(path, whole_files=True)):
        with pytest.raises(aiomr.InputError, match=f"compressed with {name}. Give the file the extension"):
            read_in_spans(source, reject=lambda bad: None)


def test_gzip_named_csv(pool):
    path = saved(gzip.compress(TEXT), "day.csv")
    with pytest.raises(aiomr.TaskFailed, match="compressed with gzip"):
        records_of(pool, aiomr.csv(path), skip_bad_records=9, split_size=9)
    with pytest.raises(aiomr.TaskFailed, match="compressed with gzip"):
        stream(pool, f"-input {path} -output out -mapper cat")
    assert read_in_spans(aiomr.csv(path, codec="gzip")) == [{"a": "1", "b": "2"}]
    assert read_in_spans(aiomr.text(path, codec="none", encoding="latin-1"))[0].startswith("\x1f\x8b")


def test_standard_input():
    Path("job.py").write_text("import aiomr\njob = aiomr.Job(lambda line: [(line, 1)])")
    with open(saved(gzip.compress(TEXT)), "rb") as packed:
        done = cli("run", "job.py", "-", "--errors", "replace", "--backend", "inline", stdin=packed)
    assert done.stdout == "".join(f"{line}\t1\n" for line in TEXT.decode().splitlines())


def test_the_wrong_codec_and_one_codec_inside_another():
    with pytest.raises(aiomr.InputError, match=r"cannot be read as gzip.*compressed with bzip2"):
        read_in_spans(aiomr.text(saved(bz2.compress(TEXT), "a.gz")))
    with pytest.raises(aiomr.InputError, match="once unpacked as gzip, it is compressed with gzip"):
        read_in_spans(aiomr.text(saved(gzip.compress(gzip.compress(TEXT)), "a.gz"), errors="replace"))


def test_other_binary_files():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", TEXT)
    pq.write_table(pa.table({"a": [1]}), table := io.BytesIO())
    files = {"zip": zipped.getvalue(), "Parquet": table.getvalue()}
    files |= {"Avro": (GOLDEN / "records.null.avro").read_bytes()}
    files |= {"SequenceFile": (GOLDEN / "text_text.none.seq").read_bytes()}
    for kind, data in files.items():
        with pytest.raises(aiomr.InputError, match=f"is not text: it is an? (compressed )?{kind}"):
            read_in_spans(aiomr.text(saved(data), encoding="latin-1"))


@pytest.mark.parametrize(
    "start",
    ["BZh9", "BZh91AY&SY", "x^2 + y", "x\x01hive\x011", "xÚ", "(µ/ý", "\x1f\x8b", "PK", "PAR1", "SEQ", "P*M\x18"],
)
@pytest.mark.parametrize("more", [0, 20_000])
def test_text_that_only_starts_like_a_magic_number(start, more):
    lines = [start + " and so on", *["more text"] * more]
    assert read_in_spans(aiomr.text(saved("\n".join(lines).encode("latin-1")), encoding="latin-1")) == lines


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-32-be"])
def test_wide_text_is_not_taken_for_hadoops_framing(encoding):
    assert read_in_spans(aiomr.text(saved("Ÿes\nno".encode(encoding)), encoding=encoding)) == ["Ÿes", "no"]
    assert read_in_spans(aiomr.text(saved("yes\nno".encode(encoding)), encoding=encoding)) == ["yes", "no"]
