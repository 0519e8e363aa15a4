"""A compressed file that the host unpacks for all the workers must give just what one task alone would."""

import asyncio
import gzip
import random
import time
from functools import partial
from pathlib import Path

import pytest

import aiomr
from aiomr import codecs, faults
from aiomr.formats.csv import rows
from aiomr.formats.lines import sharing
from aiomr.formats.splits import Planning
from aiomr.storage.files import File

COPY = aiomr.Job(lambda record: [(record, aiomr.context().path)])
LINES = [f"line {number}" for number in range(3000)]


@pytest.fixture
def small_rounds(monkeypatch):
    for name, size in {"_FIRST_ROUND": 2000, "_LARGEST_ROUND": 4000, "_BLOCK_BYTES": 500}.items():
        monkeypatch.setattr(sharing, name, size)


def packed(path, lines=LINES):
    path.write_bytes(codecs.for_path(path).compress("".join(line + "\n" for line in lines).encode()))
    return path


def planned(source, folder, workers=4):
    async def at_once(work):
        return work()

    async def segments():
        planning = Planning(workers, None, False, str(folder), at_once, at_once, host_feeds=4)
        return [each async for some in source.splits(source.files(), planning) for split in some for each in split]

    return asyncio.run(segments())


def outcome(source, segments):
    """Every record, good or bad, with its place; or else the error."""
    found = []

    def reject(bad):
        found.append((bad.place, bad.record))

    try:
        for each in segments:
            size = each.extract.size if each.extract else each.size
            span = aiomr.Span(each.path, size, each.start, each.end, reject=reject, extract=each.extract)
            for chunk in source.read(span):
                found += [(chunk.place(at), record) for at, record in enumerate(chunk.data)]
    except aiomr.InputError as error:
        return str(error)
    return found


TEXT = ["a", "b", "é", "\ufeff", "\n", "\n", "\r", "\r\n"]
ROWS = ["1,2\n", "\ufeff,é\r\n", '"a\nb",c\n', '"x""\r\n,",\r', '5" disk,z\n', "\n", "1,2,3\n", 'q,"\n\n1,2\n"\n']
KINDS = {
    "lines": (aiomr.text, {}, "", TEXT),
    "utf-16": (aiomr.text, {"encoding": "utf-16"}, "", TEXT),
    "paragraphs": (aiomr.text, {"delimiter": "\n\n"}, "", TEXT),
    "overlapping": (aiomr.text, {"delimiter": "aba"}, "", [*TEXT, "ab", "aba"]),
    "exact": (aiomr.text, {"delimiter": "\r\n"}, "", TEXT),
    "started": (aiomr.text, {"record_start": "a|$"}, "", TEXT),
    "jsonl": (aiomr.jsonl, {}, "", ['{"a": 1}\n', "[2]\r\n", "\n", "bad\n", "\ufeff3\n"]),
    "csv": (aiomr.csv, {"delimiter": ",", "skip_rows": 0}, '\ufeff"k\ney",value\n', ROWS),
    "titled": (aiomr.csv, {"delimiter": ",", "skip_rows": 9}, "a long title\n" * 9 + "key,value\n", ROWS),
    "escaped": (aiomr.csv, {"delimiter": ",", "escape": "\\", "skip_rows": 0}, "k,v\n", [*ROWS, '"\\"\n",1\n']),
}


@pytest.mark.parametrize("kind", KINDS)
def test_extracts_give_the_records_and_places_of_the_whole_file(kind, tmp_path, monkeypatch):
    make, options, head, tokens = KINDS[kind]
    for seed in range(12):
        chance, path = random.Random(seed), tmp_path / f"{seed}.gz"
        monkeypatch.setattr(sharing, "_BLOCK_BYTES", chance.randint(1, 30))
        monkeypatch.setattr(sharing, "_FIRST_ROUND", chance.randint(1, 100))
        text = head + "".join(chance.choices(tokens, k=chance.randint(0, 40 if head else 150)))
        path.write_bytes(gzip.compress(text.encode(options.get("encoding", "utf-8"))))
        source = make(path, **options)

        segments = planned(source, tmp_path)

        assert outcome(source, segments) == outcome(source, source.files()), seed
        for each in segments if text else ():
            assert b"".join(source.restore(each)) == Path(each.extract.path).read_bytes()


@pytest.mark.parametrize(
    ("make", "options", "tail"),
    [
        (aiomr.text, {}, "x" * 5000),
        (aiomr.text, {"delimiter": "2\n"}, "x\r\n" * 5000),
        (aiomr.text, {"record_start": "1"}, "x\n" * 5000),
        (aiomr.csv, {}, '"' + "x\n" * 5000),
        (aiomr.csv, {}, '"x\n'),
    ],
    ids=["line", "delimited", "started", "row", "open quote"],
)
def test_a_record_without_an_end_gives_the_usual_error(make, options, tail, tmp_path, small_rounds):
    source = make(packed(tmp_path / "a.gz", ["a,b", *["1,2"] * 900, tail]), max_record_size=100, **options)

    error = outcome(source, planned(source, tmp_path))

    assert "line 90" in error
    assert error == outcome(source, source.files())


def test_only_files_that_would_leave_workers_idle_are_unpacked(tmp_path):
    def unpacked(files, make=aiomr.text, **options):
        return {Path(each.path) for each in planned(make(files, **options), tmp_path) if each.extract}

    class Own(aiomr.text):
        def read(self, span):
            return super().read(span)

    similar = [packed(tmp_path / f"{number}.gz") for number in range(4)]
    tiny = packed(tmp_path / "tiny.gz", ["a"])

    assert unpacked(similar) == set()
    assert unpacked([*similar[:2], tiny]) == set(similar[:2])
    assert unpacked(similar[0], whole_files=True) == unpacked(similar[0], Own) == set()


def test_the_host_reads_again_after_a_passing_error(tmp_path, small_rounds):
    class Flaky(codecs.Codec):
        name, suffix, failures = "flaky", ".flaky", 2

        def read(self, file):
            yield file.read(300_000)
            if self.failures:
                self.failures -= 1
                raise OSError(5, "Input/output error")
            yield file.read()

    (path := tmp_path / "a").write_bytes(data := b"a long enough line\n" * 20_000)

    extracts = dict.fromkeys(each.extract for each in planned(aiomr.text(path, codec=Flaky()), tmp_path))

    assert b"".join(Path(each.path).read_bytes() for each in extracts) == data


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "snappy", "lz4"])
def test_workers_share_one_file_in_order(suffix, pool, tmp_path, small_rounds):
    (plain := tmp_path / "b.txt").write_text("between\n")
    first, last = packed(tmp_path / f"a.{suffix}"), packed(tmp_path / f"c.{suffix}", LINES[:700])

    result = pool.run_sync(COPY, [first, plain, last])

    expected = [(first, LINES), (plain, ["between"]), (last, LINES[:700])]
    assert list(result) == [(line, str(path)) for path, lines in expected for line in lines]
    assert len({attempt.task for attempt in result.history.attempts}) > 4


def test_a_failing_record_is_named_by_its_own_file_and_line(pool, tmp_path, small_rounds):
    job = aiomr.Job(lambda line: [(1 / (line != "line 2500"), 1)])

    with pytest.raises(aiomr.TaskFailed) as raised:
        pool.run_sync(job, path := packed(tmp_path / "a.gz"))

    assert (raised.value.path, raised.value.place) == (str(path), "line 2501")


@pytest.mark.parametrize("spoil", [lambda data: data[:-20], lambda data: data[:-8] + bytes(8)], ids=["cut", "checksum"])
def test_damage_fails_the_job_as_it_does_in_one_task(spoil, pool, tmp_path):
    path, errors = packed(tmp_path / "a.gz", [f"{number:999}" for number in range(1500)]), []
    path.write_bytes(spoil(path.read_bytes()))

    for run in (pool.run_sync, lambda *given, **settings: aiomr.run_sync(*given, backend="inline", **settings)):
        with pytest.raises(aiomr.TaskFailed, match="cannot be read as gzip") as raised:
            run(COPY, path, output=tmp_path / "out", skip_bad_records=5)
        errors.append(str(raised.value).partition(":")[2])

    assert errors[0] == errors[1]
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_changes_fails_the_job(pool, tmp_path):
    job = aiomr.Job(lambda line: [(Path(aiomr.context().path).write_bytes(b"other"), 1)])

    with pytest.raises(aiomr.TaskFailed, match="changed while the job ran"):
        pool.run_sync(job, packed(tmp_path / "a.gz", LINES[:10]))


def test_lost_output_is_redone_after_its_extract_was_dropped(pool, tmp_path, small_rounds):
    job, path = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum()), packed(tmp_path / "a.gz")

    result = pool.run_sync(job, path, faults=[faults.LostRun(task="map-3"), faults.Crash(task="map-5")])

    assert result.to_dict() == dict.fromkeys(LINES, 1)
    assert sum(attempt.task == "map-3" for attempt in result.history.attempts) > 1


def test_scratch_and_progress_keep_pace_with_the_mapping(tmp_path, small_rounds, monkeypatch):
    chance, sizes, create = random.Random(0), [], File.create
    path = packed(tmp_path / "a.zst", [chance.randbytes(500).hex() for _ in range(3000)])
    monkeypatch.setattr(sharing, "_FIRST_ROUND", 100_000)
    monkeypatch.setattr(sharing, "_LARGEST_ROUND", 100_000)

    def watched(file):
        sizes.append(len(list(Path(file).parent.glob("extract-*"))))
        return create(file)

    def mapper(line):
        time.sleep(0.0001)
        yield None, 1

    async def main():
        async with aiomr.Pool(workers=2) as pool:
            running = pool.submit(aiomr.Job(mapper), path)
            return [(len(sizes), progress.map) async for progress in running.progress(0.01)]

    monkeypatch.setattr(File, "create", watched)
    seen = asyncio.run(main())

    assert len(sizes) > 50
    assert max(sizes) < 20
    assert all(mapped <= made / len(sizes) + 0.25 for made, mapped in seen)
    assert seen[-1][1] == 1


def test_the_last_row_is_found_alike_in_windows_of_any_size(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        data = b"".join(rng.choices([b'"', b",", b"a", b"\\", b"\n", b"\r", b"\r\n", b" "], k=rng.randrange(40)))
        find = partial(rows.after_last_row, rng.choice([b",", b", "]), rng.choice(["", "\\"]), data, True)
        whole = find()
        with monkeypatch.context() as patch:
            patch.setattr(rows, "_WINDOW_BYTES", rng.randint(1, 9))
            assert find() == whole, data
