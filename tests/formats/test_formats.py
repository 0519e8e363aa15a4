"""What every format must do, a user's own format, and the command line's flags for formats."""

import gzip
import io
import random

import pytest
from support.format_helpers import batches_of, read_in_spans, write
from support.helpers import cli, pairs, records_of

import aiomr
from aiomr.formats.avro import format as avro
from aiomr.formats.avro import reader as avro_reader
from aiomr.formats.lines import pieces
from aiomr.formats.parquet import format as parquet
from aiomr.formats.sequencefile import format as sequencefile
from aiomr.formats.sequencefile import layout as sequencefile_layout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("csv", {}),
        ("jsonl", {}),
        ("parquet", {"row_group_size": 1}),
        ("avro", {}),
        ("sequencefile", {}),
        ("sequencefile", {"codec": "gzip"}),
    ],
)
def test_a_span_that_shrinks_while_it_is_read_hands_over_exactly_the_rest(tmp_path, monkeypatch, name, options):
    for module, constant in [
        *[(avro, "_BLOCK_BYTES"), (avro_reader, "_CHUNK_BYTES"), (sequencefile, "_BLOCK_BYTES")],
        *[(sequencefile, "_SYNC_INTERVAL"), (sequencefile_layout, "_READ_BYTES")],
    ]:
        monkeypatch.setattr(module, constant, 200)
    monkeypatch.setitem(pieces._READ_BYTES, "records", 200)
    monkeypatch.setitem(parquet._CHUNK_ROWS, "records", 9)
    rng = random.Random(name)
    source = write(
        getattr(aiomr, name)(tmp_path / "part", **options), [(n, "a\n" * rng.randrange(20)) for n in range(150)]
    )
    (file,), whole = source.files(), read_in_spans(source)
    assert len(whole) == 150

    for _ in range(20):
        span, found = aiomr.Span(file.path, file.size, 0, file.size), []
        for chunk in source.read(span):
            found += chunk.data
            if rng.random() < 0.3:
                span.end = min(span.end, chunk.end + rng.choice([0, 1, 300]))
        rest = source.read(aiomr.Span(file.path, file.size, span.end, file.size))
        assert found + [record for chunk in rest for record in chunk.data] == whole


class Settings(aiomr.Format):
    suffix = ".ini"

    def read_records(self, file):
        with io.TextIOWrapper(file, "utf-8") as lines:
            for number, line in enumerate(lines, 1):
                name, equals, value = line.strip().partition("=")
                yield {"name": name, "value": value} if equals else aiomr.BadRecord(f"line {number}", line, "no =")

    def write_pairs(self, file, pairs):
        file.writelines(f"{key}={value}\n".encode() for key, value in pairs)


def test_a_users_format_deals_in_python_objects(pool, tmp_path):
    data = [(f"n{number}", (number, None)) for number in range(10_000)]
    pool.run_sync(aiomr.Job(pairs), aiomr.items(data), output=Settings(tmp_path / "out"))

    expected = [{"name": name, "value": str(value)} for name, value in data]
    assert (tmp_path / "out" / "part-00000.ini").exists()
    assert records_of(pool, Settings(tmp_path / "out")) == batches_of(pool, Settings(tmp_path / "out")) == expected


def test_a_users_format_names_and_skips_bad_records(pool, tmp_path):
    (path := tmp_path / "a.ini").write_text("a=1\noops\nb=x\n")

    assert [row["name"] for row in records_of(pool, Settings(path), skip_bad_records=1)] == ["a", "b"]
    with pytest.raises(aiomr.TaskFailed, match=r"a.ini, line 2"):
        records_of(pool, Settings(path))
    with pytest.raises(aiomr.TaskFailed, match=r"a.ini, record 3"):
        pool.run_sync(aiomr.Job(lambda row: [(int(row["value"]), 1)]), Settings(path), skip_bad_records=1)
    with pytest.raises(aiomr.TaskFailed, match="can be written, but not read"):
        records_of(pool, aiomr.Format(path))


@pytest.mark.parametrize("name", ["parquet", "avro", "sequencefile"])
def test_a_file_of_another_kind_is_refused_by_name(pool, tmp_path, name):
    for content in ("", "a,b\n1,2\n"):
        (path := tmp_path / "wrong").write_text(content)
        with pytest.raises(aiomr.Error, match=r"(?si)(?=.*wrong)(?=.*not an? " + name + ")"):
            records_of(pool, getattr(aiomr, name)(path))


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "job.py").write_text(
        "import aiomr\njob = aiomr.Job(lambda line: [(int(line), 1)], aiomr.Sum())"
    )
    return path


def test_compressed_output_on_stdout(job):
    done = cli("run", job, "-", "--output-format", "jsonl", "--codec", "gzip", "-w", 1, input=b"5\n5\n", text=False)

    assert gzip.decompress(done.stdout) == b'{"key": 5, "value": 2}\n'


def test_a_failed_job_still_has_its_report(job, tmp_path):
    done = cli("run", job, "-", "--report", tmp_path / "report.html", "-w", 1, input="five\n")

    assert (done.returncode, done.stdout) == (1, "")
    assert "five" in (tmp_path / "report.html").read_text()


def test_a_flag_of_another_format_is_refused(job):
    done = cli("run", job, job, "--escape", "\\")

    assert (done.returncode, "the text format has no escape option" in done.stderr) == (2, True)
