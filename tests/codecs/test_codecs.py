"""Each codec against Hadoop's files, the usual tools, and damage."""

import bz2
import gzip
import hashlib
import io
import json
import random
import shutil
import struct
import subprocess
import tracemalloc
import zlib
from pathlib import Path

import pytest
from support.helpers import ROOT, WORDCOUNT, cli, parts_of, records_of, run_script

import aiomr
from aiomr import codecs
from aiomr.codecs import bzip2, framing, lzop, members
from aiomr.storage.files import File

DATA = ROOT / "tests" / "data" / "formats"
MANIFEST = [entry for entry in json.loads((DATA / "manifest.json").read_text()) if entry["format"] == "text"]
NAMES = codecs.names()
CHECKSUMMED = [name for name in NAMES if not name.startswith("hadoop")]
TOOLS = {"gzip": "gzip", "bzip2": "bzip2", "lzo": "lzop", "lz4": "lz4", "zstd": "zstd", "xz": "xz"}
ANY_SIZE = 1 << 30


def prose(lines, seed=0):
    rng = random.Random(seed)
    return b"".join(b"line %d of %d\n" % (number, rng.randrange(10**6)) for number in range(lines))


def read(path, step=None, **options):
    """The lines of a file, read as spans of `step` bytes if it can be split."""
    source, size = aiomr.text(path, **options), path.stat().st_size
    step = step if step and source.splittable(File(path)) else size or 1
    spans = [aiomr.Span(str(path), size, start, min(start + step, size)) for start in range(0, size or 1, step)]
    return [line for span in spans for chunk in source.read(span) for line in chunk.data]


def saved(folder, name, packed):
    (path := folder / f"input{codecs.get(name).suffix}").write_bytes(packed)
    return path


def tool(name, *arguments, data):
    if not shutil.which(TOOLS[name]):
        pytest.skip(f"{TOOLS[name]} is not installed")
    return subprocess.run([TOOLS[name], *arguments], input=data, capture_output=True, check=True).stdout


@pytest.mark.parametrize("entry", MANIFEST, ids=lambda entry: entry["file"])
def test_hadoops_files_read_as_the_manifest_says(pool, entry):
    path = DATA / entry["file"]
    expected = [json.loads(line) for line in (DATA / entry["expected"]).read_bytes().splitlines()]
    assert records_of(pool, path, split_size=path.stat().st_size // 5 + 1) == expected
    unpacked = codecs.for_path(path).decompress(path.read_bytes(), entry["bytes"])
    assert hashlib.sha256(unpacked).hexdigest() == entry["sha256"]


@pytest.mark.parametrize("name", NAMES)
def test_buffers_come_back_whole_and_members_join(name):
    codec = codecs.get(name)
    buffers = [b"", b"x", random.Random(1).randbytes(140_000), bytes(600_000), b"", prose(300)]
    packed = [codec.compress(data) for data in buffers]
    assert [codec.decompress(each, len(data)) for each, data in zip(packed, buffers)] == buffers
    assert codec.decompress(b"".join(packed), ANY_SIZE) == b"".join(buffers)
    with pytest.raises(codecs.TooLarge):
        codec.decompress(packed[3], 599_999)


@pytest.mark.parametrize("name", ["deflate", "bzip2", "lz4", "zstd", "xz"])
def test_members_may_end_anywhere_in_a_read(name, monkeypatch):
    codec, buffers = codecs.get(name), [prose(20), b"", b"a" * 700, prose(3)]
    packed = b"".join(map(codec.compress, buffers))
    for size in range(1, 40):
        monkeypatch.setattr(members, "_READ_BYTES", size)
        monkeypatch.setattr(members, "PIECE_BYTES", 50 - size)
        assert codec.decompress(packed, ANY_SIZE) == b"".join(buffers)


@pytest.mark.parametrize("name", NAMES)
def test_a_codec_serves_the_shuffle_the_output_and_the_next_input(small_pool, tmp_path, name):
    lines = [f"word{number % 700} the" for number in range(3000)]
    expected = sorted(f"{word}\t{count}" for word, count in small_pool.run_sync(WORDCOUNT, aiomr.items(lines)))
    output = aiomr.text(tmp_path / "out", codec=name)
    small_pool.run_sync(WORDCOUNT, aiomr.items(lines), output=output, shuffle_codec=name, combine=False)
    assert (tmp_path / "out" / f"part-00001{codecs.get(name).suffix}").exists()
    assert sorted(records_of(small_pool, tmp_path / "out")) == expected


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize("data", [b"", prose(15_000) + random.Random(2).randbytes(5).hex().encode()], ids=len)
def test_the_usual_tools_and_we_read_each_other(tmp_path, name, data):
    assert tool(name, "-dc", data=codecs.get(name).compress(data)) == data
    assert read(saved(tmp_path, name, tool(name, "-c", data=data) * 2)) == (data * 2).decode().splitlines()


@pytest.mark.parametrize("name", ["hadoop-snappy", "hadoop-lz4", "hadoop-lzo"])
def test_hadoops_framing_is_written_in_chunks_that_fit_its_buffers(name):
    codec, data = codecs.get(name), random.Random(3).randbytes(300_000)
    file, unpacked = io.BytesIO(codec.compress(data)), b""
    while head := file.read(8):
        raw_size, size = struct.unpack(">II", head)
        assert max(raw_size, size) < (64 if name == "hadoop-lzo" else 256) << 10
        unpacked += codec.unpack(file.read(size), raw_size)
    assert unpacked == data
    assert codec.compress(b"") == (DATA / "empty.txt.snappy").read_bytes()


@pytest.mark.parametrize("name", ["gzip", "deflate", "lz4", "hadoop-lz4", "zstd", "xz"])
def test_a_higher_level_packs_tighter(name):
    data = Path(subprocess.__file__).read_bytes()
    low, high = codecs.get(name, codecs.get(name).levels[0]), codecs.get(f"{name}:9")
    assert len(high.compress(data)) < len(low.compress(data))
    assert low.decompress(high.compress(data), len(data)) == data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "rar"}, "no codec 'rar'. Choose from gzip"),
        ({"codec": "gzip:fast"}, "no codec"),
        ({"codec": "gzip", "level": 10}, "gzip level=10 will not do: give a whole number from 1 to 9"),
        ({"codec": "snappy", "level": 1}, "no levels"),
        ({"level": 3}, "needs codec="),
    ],
)
def test_bad_choices_are_refused_at_once(options, message):
    with pytest.raises(aiomr.UsageError, match=message):
        aiomr.text("out", **options)


def test_the_extension_chooses_in_any_case_unless_a_codec_is_named(tmp_path):
    (shouted := tmp_path / "A.TXT.GZ").write_bytes(gzip.compress(b"a\n"))
    (bare := tmp_path / "b").write_bytes(gzip.compress(b"b\n"))
    (misnamed := tmp_path / "c.gz").write_bytes(b"c\n")
    assert read(shouted) + read(bare, codec="GZ") + read(misnamed, codec="none") == ["a", "b", "c"]


def test_a_missing_extra_names_its_install_command(pool, monkeypatch):
    monkeypatch.setattr(framing, "_is_installed", lambda module: False)
    with pytest.raises(aiomr.UsageError, match=r"pip install 'aiomr\[lzo\]'"):
        records_of(pool, DATA / "lines.txt.lzo")


def test_a_users_codec_reaches_the_workers(tmp_path):
    program = """
        import base64, aiomr

        class Base64(aiomr.codecs.Codec):
            name, suffix = "base64", ".b64"

            def read(self, file):
                return map(base64.b64decode, file)

            def write(self, file, pieces):
                file.writelines(base64.b64encode(piece) + b"\\n" for piece in pieces)

        job = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())
        with aiomr.Pool(workers=1) as pool:
            pool.run_sync(job, aiomr.items(["a", "a", "b"]), output=aiomr.text("out", codec=Base64()))
            aiomr.codecs.register(Base64())
            print(pool.run_sync(job, "out", shuffle_codec="base64").to_dict())
    """
    assert run_script(tmp_path, program)[0] == "{'a\\t2': 1, 'b\\t1': 1}\n"
    assert parts_of(tmp_path / "out") == [b"YQkyCmIJMQo=\n"]


@pytest.mark.parametrize("attributes", [{}, {"name": "a"}, {"name": "a", "suffix": "a"}, {"name": "none"}])
def test_a_codec_needs_a_name_and_an_extension(attributes):
    with pytest.raises(aiomr.UsageError, match="needs a"):
        codecs.register(type("Mine", (codecs.Codec,), attributes)())


def test_a_file_that_cannot_be_split_still_shows_progress(tmp_path):
    path = saved(tmp_path, "zstd", codecs.get("zstd").compress(prose(100_000)))
    size = path.stat().st_size
    ends = [chunk.end for chunk in aiomr.text(path).read(aiomr.Span(str(path), size, 0, size))]
    assert ends == sorted(ends) and ends[0] < size / 2 and ends[-1] == size


# Damage


@pytest.mark.parametrize("name", NAMES)
def test_a_cut_file_fails_by_name(tmp_path, name):
    packed = codecs.get(name).compress(prose(12))
    for size in range(len(packed)):
        if (name, size) == ("snappy", 10):  # between two chunks, where the format cannot show it
            continue
        with pytest.raises(aiomr.InputError, match=r"input\.\w+ cannot be read as"):
            read(saved(tmp_path, name, packed[:size]), step=50)


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_damage_is_an_error_or_harmless(tmp_path, name, capfd):
    codec, rng = codecs.get(name), random.Random(name)
    packed, expected = codec.compress(prose(10)) * 2, prose(10).decode().splitlines() * 2
    refused = 0
    for at in range(len(packed)):
        if name == "snappy" and at % (len(packed) // 2) in (0, 10):  # a flip makes a chunk one to be skipped
            continue
        damaged = bytearray(packed)
        damaged[at] ^= 1 << rng.randrange(8)
        try:
            assert read(saved(tmp_path, name, damaged), step=rng.choice([None, 60])) == expected, at
        except aiomr.InputError:
            refused += 1
    assert refused > len(packed) * 0.75
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("extra", [b"x", b"appended by mistake\n"])
def test_bytes_after_the_end_are_an_error(tmp_path, name, extra):
    with pytest.raises(aiomr.InputError):
        read(saved(tmp_path, name, codecs.get(name).compress(prose(5)) + extra))


def test_a_damaged_file_fails_the_job_at_once_and_leaves_no_output(pool, tmp_path):
    path = saved(tmp_path, "gzip", gzip.compress(prose(500))[:-3])
    with pytest.raises(aiomr.Error, match=r"input\.gz cannot be read as gzip: it is cut short"):
        pool.run_sync(WORDCOUNT, path, output=tmp_path / "out", skip_bad_records=10)
    assert not (tmp_path / "out").exists()


HUGE = struct.pack(">I", 0x7FFFFFFF)
LZOP_HEADER = codecs.get("lzo").compress(b"")[:-4]


@pytest.mark.parametrize(
    ("name", "packed"),
    [
        *((name, HUGE + HUGE) for name in ("snappy", "lz4", "hadoop-lzo")),
        ("snappy", HUGE + struct.pack(">I", 7) + b"\xf0\xff\xff\xff\x07\x00a"),
        ("lz4", HUGE + struct.pack(">I", 2) + b"\x10a"),
        ("hadoop-lzo", HUGE + struct.pack(">I", 5) + b"\x12a\x11\0\0"),
        ("lzo", LZOP_HEADER + HUGE + HUGE),
        ("lzo", LZOP_HEADER + HUGE + struct.pack(">I", 5)),
    ],
    ids=range(8),
)
def test_a_length_that_lies_is_refused_before_it_is_believed(tmp_path, name, packed):
    path = saved(tmp_path, name, packed + b"\xee" * 100)
    tracemalloc.start()
    try:
        with pytest.raises(aiomr.InputError, match="claims"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


# Splitting


def in_small_blocks(folder, name, pieces, monkeypatch):
    if name == "bzip2":
        return saved(folder, name, b"".join(map(bz2.compress, pieces)))
    monkeypatch.setattr(lzop, "sliced", lambda pieces, size: filter(None, pieces))
    with (path := saved(folder, name, b"")).open("wb") as file:
        codecs.get(name).write(file, pieces)
    codecs.get(name).write_index(File(path))
    return path


@pytest.mark.parametrize("name", ["bzip2", "lzo"])
@pytest.mark.parametrize("seed", range(25))
def test_every_line_comes_once_wherever_blocks_and_splits_fall(tmp_path, monkeypatch, name, seed):
    rng = random.Random(seed)
    pieces = [bytes(rng.choices(b"ab\r\n", k=rng.randrange(5))) for _ in range(rng.randrange(1, 10))]
    path = in_small_blocks(tmp_path, name, pieces, monkeypatch)
    assert aiomr.text(path).splittable(File(path))
    for step in (None, rng.randrange(3, 12), rng.randrange(12, 100)):
        assert read(path, step) == b"".join(pieces).decode().splitlines()


@pytest.mark.parametrize("name", ["bzip2", "lzo"])
@pytest.mark.parametrize("seed", range(15))
def test_a_span_may_give_up_its_end_after_any_chunk(tmp_path, monkeypatch, name, seed):
    rng = random.Random(seed)
    pieces = [bytes(rng.choices(b"ab\r\n", k=rng.randrange(1, 6))) for _ in range(12)]
    path = in_small_blocks(tmp_path, name, pieces, monkeypatch)
    size, start, lines = path.stat().st_size, 0, []
    while start < size:
        span = aiomr.Span(str(path), size, start, size)
        for chunk in aiomr.text(path).read(span):
            lines += chunk.data
            span.end = min(span.end, chunk.end + rng.choice([0, 1, 30, size]))
        start = span.end
    assert lines == b"".join(pieces).decode().splitlines()


def test_bzip2_blocks_are_found_at_any_bit_and_across_scan_windows(tmp_path, monkeypatch):
    data = prose(60_000)
    path = saved(tmp_path, "bzip2", bz2.compress(data, 1))
    monkeypatch.setattr(bzip2, "_SCAN_BYTES", 1001)
    assert len(list(codecs.get("bzip2").blocks(File(path), 0))) > 10
    assert read(path, 30_011) == data.decode().splitlines()
    for marker in (bzip2._BLOCK, bzip2._END):
        for at in range(33):
            assert bzip2._markers((marker << 32 - at).to_bytes(10)) == [at]


@pytest.mark.parametrize("marker", [bzip2._BLOCK, bzip2._END])
def test_a_false_bzip2_marker_is_passed_over(tmp_path, marker):
    # A block lists the byte values that it uses as a bitmap, so the right values spell a marker.
    used = bytes(64 + bit for bit in range(48) if marker >> 47 - bit & 1)
    member = bz2.compress(used + b"\n")
    assert len(bzip2._markers(member)) == 3
    path = saved(tmp_path, "bzip2", member * 3)
    for step in (None, 3, 11, 40):
        assert read(path, step) == [used.decode()] * 3


def test_bzip2_with_randomised_blocks():
    """Hadoop 3.5 wrote this file from 100,000 nearly equal lines."""
    path = DATA.parent / "randomised_block.txt.bz2"
    expected = bz2.decompress(path.read_bytes()).decode().splitlines()
    assert len(expected) == 100_000
    assert read(path) == read(path, 7000) == expected


def test_a_bzip2_file_that_lacks_its_end_fails_at_any_split(tmp_path):
    packed = bz2.compress(prose(12_000), 1)
    last = [block.position for block in codecs.get("bzip2").blocks(File(saved(tmp_path, "bzip2", packed)), 0)][-1]
    for size in (last, last + 7, len(packed) - 10, len(packed) - 1):
        for step in (None, 20_000):
            with pytest.raises(aiomr.InputError, match="cut short"):
                read(saved(tmp_path, "bzip2", packed[:size]), step)


@pytest.mark.parametrize("name", ["bzip2", "lzo"])
def test_lines_have_their_numbers_and_offsets_in_any_split(tmp_path, monkeypatch, name):
    path = in_small_blocks(tmp_path, name, [b"a\nb", b"b\r", b"\nccc\n", b"d\ne"], monkeypatch)
    size = path.stat().st_size
    spans = [aiomr.Span(str(path), size, start, min(start + 9, size), "lines") for start in range(0, size, 9)]
    chunks = [chunk for span in spans for chunk in aiomr.text(path).read(span)]
    found = [(chunk.place(index), offset) for chunk in chunks for index, offset in enumerate(chunk.offsets())]
    assert found == [("line 1", 0), ("line 2", 2), ("line 3", 6), ("line 4", 10), ("line 5", 12)]


def test_lzo_index_writes_what_hadoop_does_and_a_folder_skips_it(pool, tmp_path):
    for name in ("big.txt.lzo", "indexed.txt.lzo"):
        shutil.copy(DATA / name, tmp_path)
    whole = records_of(pool, tmp_path)
    done = cli("lzo-index", tmp_path)
    assert (done.returncode, done.stdout.count("blocks")) == (0, 2)
    for name in ("big.txt.lzo.index", "indexed.txt.lzo.index"):
        assert (tmp_path / name).read_bytes() == (DATA / name).read_bytes()
    assert records_of(pool, tmp_path, split_size=2000) == whole


def test_lzo_index_refuses_a_cut_file_and_writes_nothing(tmp_path):
    path = saved(tmp_path, "lzo", (DATA / "indexed.txt.lzo").read_bytes()[:-4])
    done = cli("lzo-index", path)
    assert (done.returncode, done.stderr) == (1, f"aiomr: {path} cannot be indexed: it is cut short\n")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", [None, 500])
@pytest.mark.parametrize(
    "change",
    [
        lambda offsets: offsets[:-1],
        lambda offsets: offsets[1:],
        lambda offsets: offsets[::2],
        lambda offsets: [],
        lambda offsets: offsets[::-1],
        lambda offsets: [*offsets, 1 << 63],
        lambda offsets: [offset + 1 for offset in offsets],
    ],
    ids=range(7),
)
def test_an_index_that_does_not_match_is_an_error(tmp_path, change, step):
    path = saved(tmp_path, "lzo", (DATA / "indexed.txt.lzo").read_bytes())
    offsets = change(list(struct.unpack(">3Q", (DATA / "indexed.txt.lzo.index").read_bytes())))
    Path(f"{path}.index").write_bytes(struct.pack(f">{len(offsets)}Q", *offsets))
    with pytest.raises(aiomr.InputError, match="run: aiomr lzo-index"):
        read(path, step)


def test_deflate_is_a_zlib_stream():
    assert zlib.decompress(codecs.get("deflate").compress(b"abc")) == b"abc"
