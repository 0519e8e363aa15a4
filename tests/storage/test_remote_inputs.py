"""Jobs read from a bucket, a web server or an archive what they would read from a disk."""

import bz2
import gzip
import io
import logging
import math
import os
import random
import shlex
import subprocess
import sys
import tarfile
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.object_store import KEY, SECRET

import aiomr
from aiomr.cli import lzo_index
from aiomr.hadoop.arguments import parse_arguments
from aiomr.hadoop.translation import translate
from aiomr.storage import fetching, stores
from aiomr.storage.access import Storage

SAME = aiomr.Job(lambda record: [(0, record)])
LINES = [f"line {number} {'x' * (number % 50)}" for number in range(3000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
ROWS = [{"id": str(number), "note": f'a "b"\n{number}'} for number in range(500)]


def read(pool, source, job=SAME, **settings):
    return [record for _, record in pool.run_sync(job, source, **settings)]


def read_inline(source, job=SAME, **settings):
    return [record for _, record in aiomr.run_sync(job, source, backend="inline", **settings)]


def fetched(bucket, key):
    return sum(request.size for request in bucket.requests("GET", f"/{key}$"))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stores, "PAUSES", (0,))


# Formats


@pytest.mark.parametrize("name", ["csv", "jsonl", "parquet", "avro"])
def test_tables_are_split_despite_faults(pool, bucket, tmp_path, name):
    kind = getattr(aiomr, name)
    job = aiomr.Job(lambda row: [(row["id"], row["note"])])
    pool.run_sync(job, aiomr.items(ROWS), output=kind(tmp_path / "t", columns=["id", "note"]), split_size=500)
    data = next((tmp_path / "t").glob("part*")).read_bytes()
    bucket.put(f"t/year=2027/a.{name}", data)
    faults = [bucket.fault(action, "GET", f"a.{name}") for action in ("cut", "503", "drop")]
    source = kind(bucket.url("t"), storage_options=bucket.options)
    rows = read(pool, source, split_size=len(data) // 3, skip_bad_records=100)
    assert rows == [row | {"year": "2027" if name == "csv" else 2027} for row in ROWS]
    assert all(fault.hits for fault in faults)


def test_compressed_objects_are_split_or_shared(pool, bucket, capsys):
    aiomr.codecs.get("lzo").write(packed := io.BytesIO(), [TEXT])
    for key, data in {"a.bz2": bz2.compress(TEXT), "b.lzo": packed.getvalue()}.items():
        bucket.put(f"in/{key}", data)
    lzo_index.main([bucket.url("in")])
    assert [file.divisible for file in aiomr.text(bucket.url("in")).files()] == [True, True]
    assert read(pool, bucket.url("in"), split_size=6000) == LINES * 2
    assert read(pool, bucket.put("c.gz", gzip.compress(TEXT)), split_size=500) == LINES
    assert read(pool, bucket.url("c.gz"), limit=7) == LINES[:7]


def test_the_host_starts_again_if_the_store_fails_while_it_unpacks_for_all(pool, bucket, impatient):
    lines = [random.Random(number).randbytes(1000).hex() for number in range(1000)]
    url = bucket.put("a.gz", gzip.compress("\n".join(lines).encode(), 1))
    outage = ["503"] * 2
    bucket.fault(
        lambda get: outage.pop() if outage and get.range.startswith("bytes=524288-") else None, "GET", "gz$", times=99
    )
    assert read(pool, url) == lines and not outage


def test_splits_fetch_little_more_than_the_object(pool, bucket):
    url = bucket.put("big.txt", data := (b"x" * 999 + b"\n") * 9000)
    count = aiomr.Job(lambda line: [(len(line), 1)], aiomr.Sum())
    assert pool.run_sync(count, url, split_size="3MB", speculation=False).to_dict() == {999: 9000}
    assert len(data) <= fetched(bucket, "big.txt") < 1.05 * len(data)


def test_parquet_fetches_only_the_columns_asked_for(pool, bucket):
    table = pa.table({"id": range(800), "blob": [random.Random(number).randbytes(1000) for number in range(800)]})
    pq.write_table(table, data := io.BytesIO())
    source = aiomr.parquet(bucket.put("t.parquet", data.getvalue()), columns=["id"])
    assert read(pool, source, split_size="1GB") == table.select(["id"]).to_pylist()
    assert fetched(bucket, "t.parquet") < len(data.getvalue()) / 5


def test_small_objects_are_fetched_ahead_with_one_request_each(bucket):
    for number in range(30):
        bucket.put(f"in/{number:02}", str(number))
    together = threading.Barrier(8)

    def wait_for_others(_):
        together.wait(30)

    bucket.fault(wait_for_others, "GET", r"/in/\d+$", times=8)
    assert read_inline(aiomr.files(bucket.url("in/*")), split_size="1GB") == [b"%d" % each for each in range(30)]
    assert not together.broken
    assert bucket.count("GET", r"/in/\d+$") == 30
    assert bucket.count() <= 33


def test_a_stream_gives_a_files_bytes_however_it_is_read(monkeypatch):
    for name, size in {"BLOCK": 64, "SMALL": 16, "_FIRST": 8, "_SLACK": 4}.items():
        monkeypatch.setattr(fetching, name, size)
    with ThreadPoolExecutor(2) as threads:
        for chance in map(random.Random, range(200)):
            data = chance.randbytes(chance.randrange(600))
            blocks = fetching.Blocks(lambda start, end, data=data: data[start:end], len(data), threads)
            blocks.window = range(*sorted(chance.choices(range(len(data) + 1), k=2)))
            ours, plain = fetching.Download("", blocks, is_exact=chance.random() < 0.2), io.BytesIO(data)
            for _ in range(40):
                if chance.random() < 0.2:
                    position = chance.randrange(650)
                    assert ours.seek(position) == plain.seek(position)
                size = chance.choice([0, 1, 7, 20, 100, -1])
                assert ours.read(size) == plain.read(size)
                assert len(blocks._held) <= 4


# Listing

TREE = [
    *("a.txt", "b.csv", "_SUCCESS", ".hidden", "[x].txt", "d/1.txt", "d/2.txt", "d/_3.txt", "d-e/1.txt", "e/f/g/1.txt"),
    *("e/_temporary/1.txt", "only/_data", "t/y=1/m=a/p", "t/y=2/m=b/p", "t/_SUCCESS", "bad/y=1/p", "bad/z=1/p"),
]
GLOBS = [
    *("", "*", "**", "*.txt", "**/*.txt", "d", "d/", "d/*", "d*", "*/1.txt", "?/*.txt", "e", "e/**", "e/*/*/*", "_*"),
    *("[x].txt", "[ab].*", "only", "no", "no/*", "a.txt", "a.txt/*", "t", "t/", "t/*/*", "bad", "e/**/g/*", "**/f"),
]


def test_listings_follow_the_rules_of_a_disk(bucket, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for key in TREE:
            bucket.put(f"in/{key}", key)
            archive.writestr(key, key)
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        archive.extractall(tmp_path / "in")
    for marker in ("in/d/", "in/e", "in/t_$folder$"):
        bucket.put(marker, "")

    def listed(start, glob, end=""):
        try:
            files = aiomr.jsonl(start + glob + end).files()
        except aiomr.InputError as error:
            return type(error)
        return [(file.path.removeprefix(start).removesuffix(end), file.size, file.detail) for file in files]

    for glob in GLOBS:
        expected = listed(f"{tmp_path}/in/", glob)
        before = bucket.count()
        assert listed(bucket.url("in/"), glob) == expected, glob
        assert bucket.count() - before <= (4 if "**" in glob or glob in ("t", "t/") else 8), glob
        assert listed("zip://", glob, f"::{tmp_path}/all.zip") == expected, glob
        assert listed(f"local://{tmp_path}/in/", glob) == expected, glob  # a scheme of which aiomr knows nothing


def test_a_folder_is_read_though_its_name_is_denied_as_a_file(bucket):
    bucket.put("in/a b+å?#.txt", "x")
    bucket.fault("403", "HEAD", "/in$")
    assert read_inline(bucket.url("in")) == ["x"]


def test_an_odd_key_gives_its_own_bytes_or_an_error(bucket):
    names = sorted(["a", "a ", "a b", "a+b", "a%20b", "a*", "a[1]", "a=1", "a?key=1", "a::b", "a@b:c"])
    for name in names:
        bucket.put(f"in/{name}", name[1:])
    source = aiomr.files(bucket.url("in"))
    assert read_inline(source, split_size="1GB") == [name[1:].encode() for name in names]
    bucket.put("in/a b?versionId=1", "no")
    with pytest.raises(aiomr.Error, match="Rename it"):
        read_inline(source, split_size="1GB")


def test_a_listing_is_never_stale_and_workers_are_kept(pool, bucket):
    source, job = aiomr.text(bucket.url("in")), aiomr.Job(lambda line: [(0, (line, os.getpid()))])
    seen = []
    for number in range(4):
        bucket.put(f"in/{number}", "old")
        bucket.put("in/0", f"new {number}")
        lines, workers = zip(*read(pool, source, job, split_size="1GB"))
        assert lines == (f"new {number}", *["old"] * number)
        seen += workers
    assert len(set(seen)) <= 2


@pytest.mark.parametrize("others", [0, 9])
@pytest.mark.parametrize(("data", "message"), [("b\n", "changed"), ("", "changed"), (None, "was removed")])
def test_an_object_that_changes_fails_the_job(bucket, data, message, others):
    for number in range(others + 1):
        bucket.put(f"in/{number}", "a\n")

    def meddle(_):
        bucket.delete(f"in/{others // 2}") if data is None else bucket.put(f"in/{others // 2}", data)

    bucket.fault(meddle, "GET", f"/in/{others // 2}$")
    with pytest.raises(aiomr.TaskFailed, match=f"in/{others // 2} {message} while the job ran"):
        read_inline(bucket.url("in"), split_size="1GB")


def test_a_checkpoint_minds_the_object_and_not_the_credentials(pool, bucket, tmp_path):
    def reused(secret):
        source = aiomr.text(bucket.url("a"), storage_options=bucket.options | {"secret": secret})
        with pytest.raises(aiomr.TaskFailed) as raised:
            pool.run_sync(aiomr.Job(SAME.mapper, lambda *_: 1 / 0), source, checkpoint=tmp_path, split_size="1GB")
        assert not any(secret.encode() in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
        return raised.value.history.stats.reused_tasks

    bucket.put("a", "one")
    assert (reused(SECRET), reused("another-dummy") > 0) == (0, True)
    bucket.put("a", "two")
    assert reused(SECRET) == 0


# Faults and secrets


class Forgiving(aiomr.Format):
    def read_records(self, file):
        try:
            yield file.read()
        except Exception as error:
            if self.rejects:
                yield aiomr.BadRecord("here", None, str(error))


@pytest.mark.parametrize("rejects", [True, False])
def test_a_fault_is_never_a_bad_record_or_a_short_file(bucket, impatient, rejects):
    source = Forgiving(bucket.put("a", "data"))
    source.rejects = rejects
    bucket.fault("drop", "GET", "/a$", times=2)  # more than one attempt puts up with
    result = aiomr.run_sync(SAME, source, backend="inline", skip_bad_records=9)
    assert (list(result), result.history.skipped) == ([(0, b"data")], [])
    bucket.fault("503", "GET", "/a$", times=math.inf)
    with pytest.raises(aiomr.TaskFailed, match=r"the store of \S+ failed 2 times in a row"):
        read_inline(source, skip_bad_records=9, max_attempts=1)
    with pytest.raises(aiomr.InputError, match="failed 2 times in a row"):
        read_inline(source, skip_bad_records=9, limit=1)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/in", "the bucket of .* does not exist"),
        ("s3://no-such-bucket", "the bucket of .* does not exist"),
        ("s3://no-such-bucket/*.txt", "the bucket of .* does not exist"),
        ("file://elsewhere/a", "another machine"),
        ("s3://me:hunter2@bucket/a", r"^s3://\*\*\*@bucket/a(?!(?s:.*)hunter2)"),
        ("memory://a", "workers cannot see"),
        ("nosuchscheme://a/b", "fsspec does not know"),
        ("simplecache::s3://a/b", "is a chain"),
        ("zip://*.csv", "names no archive"),
        ("zip://*.csv::no-such.zip", r"the archive .*no-such\.zip does not exist"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_work(pool, bucket, url, message):
    with pytest.raises((aiomr.InputError, aiomr.UsageError), match=message):
        read(pool, url)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(aiomr.UsageError, match="needs the package gcsfs"):
        stores.file_system_class("gs://a/b")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(aiomr.UsageError, match=r"pip install 'aiomr\[s3\]'"):
        stores.file_system_class("s3://a/b")


def test_credentials_are_in_no_error_history_report_or_log(pool, bucket, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    source = aiomr.text(bucket.put("a", "x"), storage_options=bucket.options | {"token": "dummy-token"})
    bucket.fault("bad key", "GET")
    with pytest.raises(aiomr.TaskFailed, match="is denied") as late:
        read(pool, source)
    bucket.fault("bad key", times=math.inf)
    with pytest.raises(aiomr.InputError, match="Check the credentials") as early:
        read(pool, source)
    late.value.history.save(tmp_path / "history")
    aiomr.Report(late.value.history).save(tmp_path / "report.html")
    texts = [repr(source), repr(vars(source)), caplog.text, *traceback.format_exception(early.value)]
    texts += [*traceback.format_exception(late.value), *(each.read_text("latin-1") for each in tmp_path.iterdir())]
    assert not [text for text in texts for secret in (KEY, SECRET, "dummy-token") if secret in text]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:80/a@b.gz?sig=x", "https://***@host:80/a@b.gz"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("s3://id:se/cret@bucket/a", "s3://***@bucket/a"),
        ("s3://bucket/a?/day=1/*", "s3://bucket/a?/day=1/*"),
        ("abfs://container@account/a?sv=1&sig=x", "abfs://***@account/a"),
        ("zip://?.csv::sftp://me:pw@host/a.zip", "zip://?.csv::sftp://***@host/a.zip"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert Storage().admit(url) == shown


# The web


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        site, data, status = self.server, TEXT, 200
        site.asked.append(self.path)
        if site.faults and (status := site.faults.pop()) != 200:
            return self.send_error(status)
        if not self.headers["Authorization"] or "sig=s%2Fecret" not in self.path:
            return self.send_error(403)
        data = gzip.compress(data, mtime=0) if ".gz" in self.path else data
        self.send_response(206 if site.manner == "ranges" else 200)
        if site.manner == "ranges":
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(data)}")
            data = data[start : last + 1]
        if site.manner != "no length":
            self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("manner", ["ranges", "whole", "no length"])
def test_a_web_server_is_read_with_or_without_ranges(pool, manner):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.manner, site.asked, site.faults = manner, [], [503, 200, 200, 503]
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{site.server_port}"
        try:
            source = aiomr.text([f"http://me:hunter2@{host}/{name}?sig=s%2Fecret" for name in ("a", "b.gz")])
            job = aiomr.Job(lambda line: [(aiomr.context().path, line)])
            paths, lines = zip(*pool.run_sync(job, source, split_size=40_000))
            assert (list(lines), set(paths)) == (LINES * 2, {f"http://***@{host}/a", f"http://***@{host}/b.gz"})
            with pytest.raises(aiomr.InputError, match="is denied") as raised:
                read(pool, f"http://me:hunter2@{host}/a?sig=wrong")
            assert not {"hunter2", "wrong"} & set(str(raised.value).replace("=", " ").replace("'", " ").split())
            site.faults = [404]
            with pytest.raises(aiomr.InputNotFound):
                read(pool, f"http://{host}/*")
        finally:
            site.shutdown()


# Archives


def archived(kind):
    data, members = io.BytesIO(), {"b.txt.gz": gzip.compress(TEXT), "a.txt": TEXT, "c.csv": b"no"}
    if kind == "zip":
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=data, mode="w:" + kind[4:]) as archive:
            for name, content in members.items():
                (info := tarfile.TarInfo(f"./{name}")).size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_files_in_an_archive_are_read_here_or_in_a_bucket(pool, bucket, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"x.{kind}").write_bytes(data := archived(kind))
    source = aiomr.text(f"{kind[:3]}://*.txt*::x.{kind}")
    assert read(pool, source, split_size=50_000) == LINES * 2
    assert read(pool, f"{kind[:3]}://*.txt*::{bucket.put('x', data)}") == LINES * 2
    with pytest.raises(aiomr.InputError, match=rf"{kind[:3]}://\*\*/\*\.csv::x\.{kind}"):
        read(pool, aiomr.csv(f"x.{kind}"))
    for size in (len(data) // 2, 100 + 512 * (1 + math.ceil(len(gzip.compress(TEXT)) / 512))):
        (tmp_path / f"x.{kind}").write_bytes(data[: min(size, len(data) - 30)])
        with pytest.raises(aiomr.InputError, match=f"cannot be read as a {kind[:3]} archive"):
            read(pool, source)


# The shell


def test_the_shell_takes_storage_options(bucket, tmp_path):
    (tmp_path / "job.py").write_text("import aiomr\njob = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())")
    options = [f"--storage-option={name}={value}" for name, value in bucket.options.items()]
    options.append("--storage-option=client_kwargs.region_name=eu-west-1")
    command = [sys.executable, "-m", "aiomr", "run", "job.py:job", bucket.put("a", "x\nx"), "--backend=inline"]
    environment = os.environ | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    done = subprocess.run([*command, *options], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "x\t2\n", done.stderr


def test_streaming_reads_s3a_with_hadoops_properties(pool, bucket, tmp_path):
    for key in ("in/a/1", "in/b/1", "in/c/1", "in/a/_2"):
        bucket.put(key, key)
    given = {"endpoint": bucket.store.endpoint, "access.key": KEY, "secret.key": SECRET}
    words = [f"-Dfs.s3a.{name}={value}" for name, value in given.items()]
    words += shlex.split(f"-input s3a://{bucket.name}/in/{{a,b}} -output {tmp_path}/out -mapper env -reducer NONE")
    job, source, options = translate(parse_arguments(words))
    pool.run_sync(job, source, **options)
    printed = "".join(part.read_text() for part in (tmp_path / "out").iterdir())
    files = sorted(line.strip() for line in printed.splitlines() if line.startswith("map_input_file="))
    assert files == [f"map_input_file=s3a://{bucket.name}/in/{name}/1" for name in "ab"]
    assert "fs_s3a_secret_key" not in printed
