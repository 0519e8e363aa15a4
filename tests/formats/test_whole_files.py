"""Formats that take a file at a time: `files`, and a user's own with compressed input."""

import bz2
import gzip
import io
import lzma
import random

import pytest
from support.format_helpers import batches_of, chunks_in_spans, cuts_that_pass, read_in_spans
from support.helpers import records_of

import aiomr

LINES = [b"line %d\n" % number for number in range(60_000)]


class Lines(aiomr.Format):
    def read_records(self, file):
        yield from file


def test_each_file_is_one_record_of_its_exact_bytes(pool, tmp_path):
    contents = {
        "a": b"",
        "b.gz": gzip.compress(b"x"),
        "c.zip": b"\xef\xbb\xbf\r\n",
        "d": random.Random(1).randbytes(3 << 20),
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    source = aiomr.files(tmp_path / "*")

    assert records_of(pool, source, split_size=9999) == batches_of(pool, source) == list(contents.values())
    assert read_in_spans(aiomr.files(tmp_path / "b.gz", decompress=True)) == [b"x"]


def test_a_file_past_max_record_size_is_refused(pool, tmp_path):
    (path := tmp_path / "big").write_bytes(bytes(1001))
    (packed := tmp_path / "big.gz").write_bytes(gzip.compress(bytes(1001)))

    assert read_in_spans(aiomr.files(path, max_record_size=1001)) == [bytes(1001)]
    for source in (aiomr.files(path, max_record_size=1000), aiomr.files(packed, decompress=True, max_record_size=1000)):
        with pytest.raises(aiomr.TaskFailed, match=r"(?s)(?=.*big)(?=.*raise max_record_size=)"):
            records_of(pool, source)


@pytest.mark.parametrize("name", ["gzip", "bzip2", "zstd", "snappy"])
def test_read_records_sees_unpacked_bytes(tmp_path, name):
    codec = aiomr.codecs.get(name)
    (path := tmp_path / f"a{codec.suffix}").write_bytes(codec.compress(b"".join(LINES)))

    assert read_in_spans(Lines(path)) == LINES
    ends = [chunk.end for chunk in chunks_in_spans(Lines(path))]
    assert ends == sorted(ends)
    assert ends[-1] <= path.stat().st_size


def test_the_unpacked_file_can_seek(pool, tmp_path):
    class Ends(aiomr.Format):
        def read_records(self, file):
            file.seek(-len(LINES[-1]), io.SEEK_END)
            yield file.read(), file.tell()
            file.seek(len(LINES[0]))
            with io.TextIOWrapper(file) as text:
                yield text.readline(), file.name

    (path := tmp_path / "a.gz").write_bytes(gzip.compress(data := b"".join(LINES), 1))

    assert records_of(pool, Ends(path)) == [(LINES[-1], len(data)), ("line 1\n", str(path))]


def test_damage_names_the_file_even_if_the_format_hides_it_or_stops_early(tmp_path):
    class Forgiving(aiomr.Format):
        def read_records(self, file):
            try:
                yield file.read(3)
            except Exception:
                return

    for kind in (Lines, Forgiving):
        (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
        assert cuts_that_pass(kind(path)) == []
        with pytest.raises(aiomr.InputError, match=r"a\.gz cannot be read as gzip"):
            read_in_spans(kind(path))


@pytest.mark.parametrize(
    ("suffix", "library", "unpack"),
    [
        (".gz", gzip, gzip.open),
        (".gz", gzip, lambda file: gzip.GzipFile(file.name)),
        (".gz", gzip, lambda file: gzip.GzipFile(fileobj=file) if file.name.endswith(".gz") else file),
        (".gz", gzip, lambda file: gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file),
        (".bz2", bz2, lambda file: io.BytesIO(bz2.BZ2Decompressor().decompress(file.read()))),
        (".xz", lzma, lzma.open),
    ],
)
def test_a_format_that_unpacks_files_itself_keeps_working(tmp_path, suffix, library, unpack):
    class Unpacking(aiomr.Format):
        def read_records(self, file):
            with unpack(file) as lines:
                yield from lines

    (path := tmp_path / f"a{suffix}").write_bytes(library.compress(b"".join(LINES[:9])))

    assert read_in_spans(Unpacking(path)) == LINES[:9]


def test_stored_bytes_go_only_to_a_format_that_asks_for_them(tmp_path):
    class Picky(aiomr.Format):
        def read_records(self, file):
            if (data := file.read()) == b"bad":
                raise ValueError("a bad file")
            yield data

    class Stored(Picky):
        decompress = False

    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"bad"))

    assert read_in_spans(Stored(path)) == [path.read_bytes()]
    with pytest.raises(ValueError, match="a bad file"):
        read_in_spans(Picky(path))
