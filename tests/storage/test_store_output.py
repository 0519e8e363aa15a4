"""Outputs in a store: what is written, and what is left when something goes wrong."""

import asyncio
import json
import math
import os
import random
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.helpers import pairs, run_script
from support.object_store import SECRET

import aiomr
from aiomr import Job, items
from aiomr.storage import objects, staging, stores
from aiomr.storage.access import Storage
from aiomr.storage.commit import Committer
from aiomr.storage.output_folder import Draft

PASS = Job(pairs)
OLD = {"out/_SUCCESS": b"", "out/part-00000": b"old 0", "out/part-00001": b"old 1", "out/part-00002": b"old 2"}
NEW = {"out/_SUCCESS": b"", "out/part-00000": b"new 0", "out/k=1/part-00001": b"new 1"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setattr(stores, "PAUSES", (0, 0))
    monkeypatch.chdir(tmp_path)


def staged(url, *, overwrite=True, text="new"):
    """Do all but publish an output like NEW. Returns the function that publishes it and cleans up."""
    committer, paths = Committer(url, overwrite=overwrite), []
    try:
        committer.check()
    except aiomr.Error:
        committer.close()
        raise
    for number, subfolders in enumerate([[], ["k=1"]]):
        draft = Draft(committer.folder_for(number), "scratch", Storage())
        with (file := draft.folder.new_file(*subfolders)).create() as stream:
            stream.write(f"{text} {number}".encode())
        paths.append(draft.hand_in([file]))

    def publish():
        try:
            committer.publish(committer.staged(paths), "")
        finally:
            committer.close()

    publish.committer = committer
    return publish


def fill(bucket, contents):
    for key, data in contents.items():
        bucket.put(key, data)


def on_disk(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class ByPath(aiomr.Format):
    """Knows nothing of stores."""

    def write(self, path, pairs):
        with open(path, "w+") as file:
            file.write("?" + "".join(str(len(values)) for _, values in pairs))
            file.seek(0)
            file.write("!")


FORMATS = {
    "jsonl": lambda path: aiomr.jsonl(path, codec="zstd"),
    "csv": lambda path: aiomr.csv(path),
    "parquet": lambda path: aiomr.parquet(path, partition_by="p"),
    "avro": lambda path: aiomr.avro(path, codec="null"),
    "own": ByPath,
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_store_gets_what_a_disk_gets(name, bucket, pool, tmp_path):
    """The tasks see different columns, and one sees no rows, so the parts have to be reconciled."""
    rows = [{"p": "a b/c", "x": 1}, {"p": "é", "x": 2.5, "y": "text"}, None]
    job = aiomr.FlatMap(lambda row: [row] if row else [])
    pool.run_sync(job, items(rows), output=FORMATS[name]("out"), split_size=1)
    result = pool.run_sync(job, items(rows), output=FORMATS[name](bucket.url("a/out/")), split_size=1)
    assert result.output == bucket.url("a/out")
    expected, found = on_disk(tmp_path / "out"), bucket.contents("a/out/")
    assert bucket.keys() == sorted(f"a/out/{path}" for path in expected)
    if name == "avro":  # each file ends with its own random marker
        expected, found = ({k: v.replace(v[-16:], b"") for k, v in each.items()} for each in (expected, found))
    assert found == expected
    assert [each.target for each in bucket.requests("PUT", "/a/out/")][-1].endswith("/_SUCCESS")


def test_no_input_still_gives_an_output(bucket, pool):
    pool.run_sync(PASS, items([]), output=aiomr.csv(bucket.url("out"), columns=["k", "v"]))
    assert bucket.contents() == {"out/_SUCCESS": b"", "out/part-00000.csv": b"k,v\n"}


def test_another_kind_of_file_system_with_real_folders(pool, tmp_path):
    for values in ("ab", "c"):
        rows = items([{"p": value, "x": 1} for value in values])
        output = aiomr.csv(f"local://{tmp_path}/out", partition_by="p")
        pool.run_sync(aiomr.Map(dict), rows, output=output, overwrite=True)
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        *("out", "out/_SUCCESS", "out/p=c", "out/p=c/part-00000.csv")
    ]


def test_passing_faults_change_nothing(bucket, monkeypatch):
    fill(bucket, OLD)
    rng, previous = random.Random(1), {}

    def now_and_then(request):
        key = request.method, request.target
        previous[key] = None if previous.get(key) else rng.choice([None, "503", "drop", "lose answer"])
        return previous[key]

    bucket.fault(now_and_then, times=math.inf)
    monkeypatch.setattr(stores, "PAUSES", (0,) * 30)
    staged(bucket.url("out"))()
    assert bucket.contents() == NEW


@pytest.mark.parametrize(
    ("earlier", "method", "target"),
    [({}, "PUT", "/out/_SUCCESS"), (OLD, "PUT", "/aside/"), (OLD, "PUT", "/out/k=1"), (OLD, "DELETE", "/out/part")],
)
def test_a_failure_while_publishing_is_undone(earlier, method, target, bucket):
    fill(bucket, earlier)
    publish = staged(bucket.url("out"))
    bucket.fault("403", method, target)
    with pytest.raises(aiomr.OutputError, match="denied"):
        publish()
    assert bucket.contents() == earlier


def test_a_large_file_goes_in_parts_that_are_each_tried_again(bucket, monkeypatch):
    for name in ("UPLOAD_PART_BYTES", "COPY_PART_BYTES"):
        monkeypatch.setattr(objects, name, 5 << 20)  # the least that S3 allows
    data = random.Random(0).randbytes((10 << 20) + 1)
    with closing(Committer(bucket.url("out"), overwrite=False)) as committer:
        committer.check()
        for key in ("/0/part", "/out/part-00000"):
            bucket.fault("lose answer", "POST", rf"{key}\?uploads")
            bucket.fault("503", "PUT", f"{key}.*partNumber=2")
            bucket.fault("lose answer", "POST", rf"{key}\?uploadId")
        draft = Draft(committer.folder_for(0), "scratch", Storage())
        Path(file := draft.folder.new_file()).write_bytes(data)
        committer.publish(committer.staged([draft.hand_in([file])]), "")
    assert bucket.count("PUT", "partNumber=") == 8
    assert bucket.contents() == {"out/_SUCCESS": b"", "out/part-00000": data} and not bucket.uploads()


def test_the_next_job_undoes_what_an_outage_has_left(bucket, caplog):
    fill(bucket, OLD)
    publish = staged(bucket.url("out"))
    bucket.fault("503", "PUT|DELETE", f"{bucket.name}/out/", after=3, times=math.inf)
    with pytest.raises(aiomr.OutputError):
        publish()
    assert not bucket.keys("out/_SUCCESS")
    assert "half replaced" in caplog.text
    bucket.store.reset()
    with pytest.raises(aiomr.OutputExists, match="already exists"):
        staged(bucket.url("out"), overwrite=False)
    assert bucket.contents() == OLD


def test_a_killed_hosts_files_lock_and_uploads_are_cleared_away(bucket, tmp_path):
    fill(bucket, OLD)
    program = f"""
        import os, aiomr
        from aiomr.storage import in_store, staging

        def die(self, parts):
            url = f"{{self.staging}}/7/part"
            self._staging.note_upload(url)
            bucket, _, key = self._store.path(url).partition("/")
            self._store.fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
            os._exit(0)

        in_store.InStore._mark_success = die
        job, output = aiomr.Map(str), {bucket.url("out")!r}
        aiomr.run_sync(job, aiomr.items([1]), output=output, overwrite=True, backend="inline", scratch=".")
    """
    run_script(tmp_path, program)
    assert bucket.uploads() and bucket.contents("out/") == {"part-00000": b"1\n"}
    staged(bucket.url("other"))()
    assert bucket.contents() == OLD | {key.replace("out", "other"): data for key, data in NEW.items()}
    assert not bucket.uploads()


def test_a_job_on_another_machine_is_cleared_away_only_once_it_is_silent(bucket, monkeypatch):
    slow = staged(bucket.url("slow"))
    job = slow.committer.path.rpartition("/")[2]
    staging._open.discard(job)
    bucket.put(f".aiomr-staging/{job}/owner", json.dumps(["elsewhere", os.getpid()]))
    theirs = bucket.keys()
    staged(bucket.url("out"))()
    assert bucket.keys(".aiomr") == theirs
    monkeypatch.setattr(staging, "SILENT_SECONDS", -1)
    staged(bucket.url("out"))()
    with pytest.raises(aiomr.OutputError, match="have been removed"):
        slow()
    assert bucket.contents() == NEW


def test_a_job_that_was_taken_for_dead_as_it_published_spares_the_next_output(bucket, monkeypatch):
    fill(bucket, OLD)
    slow, prepare_undo = staged(bucket.url("out"), text="slow"), staging.Staging.prepare_undo

    def wake_up_late(self, *arguments):
        monkeypatch.setattr(staging.Staging, "prepare_undo", prepare_undo)
        prepare_undo(self, *arguments)
        staging._open.discard(self.id)
        staged(bucket.url("out"))()

    monkeypatch.setattr(staging.Staging, "prepare_undo", wake_up_late)
    with pytest.raises(aiomr.OutputError) as caught:
        slow()
    assert bucket.contents() == NEW and "have been removed" in str(caught.value)


def test_a_lock_goes_even_if_its_jobs_folder_was_deleted_by_hand(bucket):
    bucket.put(f".aiomr-staging/{staging._digest('out')}.lock", "0123456789abcdef")
    staged(bucket.url("out"))()
    assert bucket.contents() == NEW


def test_no_character_in_an_outputs_name_is_special(bucket):
    name = "o +%41*[a]=?#::é"
    url, neighbours = bucket.url(name), {f"{name}2/part-00000": b"mine", "o +%41a=x#::é/part-00002": b"mine"}
    fill(bucket, neighbours | {key.replace("out", name): data for key, data in OLD.items()})
    with pytest.raises(aiomr.OutputExists, match="holds an input"):
        aiomr.run_sync(aiomr.Map(str), url, output=url, overwrite=True, backend="inline")
    staged(url)()
    assert bucket.contents() == neighbours | {key.replace("out", name): data for key, data in NEW.items()}


def test_of_racing_jobs_one_wins(bucket):
    fill(bucket, OLD)
    racers, winners = {text: staged(bucket.url("out"), text=text) for text in "abc"}, []

    def race(text):
        with suppress(aiomr.OutputExists):
            racers[text]()
            winners.append(text)

    threads = [threading.Thread(target=race, args=[text]) for text in "ab"]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    race("c")
    (winner,) = winners
    assert bucket.contents() == {key: data.replace(b"new", winner.encode()) for key, data in NEW.items()}


def test_overwrite_has_the_rules_of_a_disk(bucket, pool):
    def refusal(output=None, **settings):
        before = bucket.contents()
        with pytest.raises(aiomr.OutputExists) as caught:
            pool.run_sync(PASS, items([(1, 2)]), output=output or bucket.url("out"), **settings)
        assert bucket.contents() == before and not caught.value.history.attempts
        return str(caught.value)

    staged(bucket.url("out"))()
    bucket.put("out2", "a neighbour")
    assert "already exists" in refusal()
    assert "is a file" in refusal(bucket.url("out2"), overwrite=True)
    with (
        closing(Committer(bucket.url("out"), overwrite=True)) as committer,
        pytest.raises(aiomr.OutputExists) as caught,
    ):
        committer.check([bucket.url("out/part-00000").replace("s3:", "s3a:")])
    assert "holds an input" in str(caught.value)
    for foreign in ("notes.txt", "part-00007", "deep/part-00000"):
        bucket.put(f"out/{foreign}", "mine")
        assert f"holds {foreign!r}" in refusal(overwrite=True)
        bucket.delete(f"out/{foreign}")
    publish = staged(bucket.url("out"), text="later")
    bucket.put("out/late.txt", "mine")
    with pytest.raises(aiomr.OutputExists, match=r"late\.txt"):
        publish()
    bucket.delete("out/_SUCCESS")
    assert "has no _SUCCESS" in refusal(overwrite=True)


def test_a_store_that_cannot_be_written_is_found_before_any_work(bucket, pool):
    def failure(url):
        with pytest.raises(aiomr.OutputError) as caught:
            pool.run_sync(PASS, items([(1, 2)]), output=aiomr.text(url, storage_options=bucket.options))
        assert not caught.value.history.attempts
        assert url in str(caught.value) and SECRET not in str(caught.value)
        return str(caught.value)

    assert "does not exist" in failure("s3://no-such-bucket/out")
    for action in ("403", "bad key"):
        fault = bucket.fault(action, "PUT")
        assert "denied" in failure(bucket.url("out")) and fault.hits == 1
    with pytest.raises(aiomr.UsageError, match="no folder of its own"):
        pool.run_sync(PASS, items([(1, 2)]), output=bucket.url())
    assert not bucket.keys()


def test_only_winners_are_published_and_a_failed_job_leaves_nothing(bucket, pool):
    fill(bucket, OLD)
    settings = {"output": bucket.url("out"), "overwrite": True, "split_size": 1}
    with pytest.raises(aiomr.TaskFailed):
        pool.run_sync(aiomr.Map(lambda n: 1 // n), items([1, 1, 1, 0]), max_attempts=1, **settings)
    assert bucket.contents() == OLD
    late = aiomr.faults.Crash(task="map-0", at=1.0)
    result = pool.run_sync(aiomr.Map(str), items([1]), faults=[late], **settings)
    assert len(result.history.attempts) == 2
    assert bucket.contents() == {"out/_SUCCESS": b"", "out/part-00000": b"1\n"}


@pytest.mark.parametrize("moment", ["partNumber=", "/out/part-"], ids=["uploading", "publishing"])
async def test_a_cancelled_job_leaves_nothing(moment, bucket):
    fill(bucket, OLD)
    reached, released = threading.Event(), threading.Event()
    is_upload = moment == "partNumber="

    def hold(_):
        reached.set()
        released.wait(60)
        return "drop" if is_upload else None

    bucket.fault(hold, "PUT", moment, times=math.inf if is_upload else 1)
    job = aiomr.FlatMap(lambda count: ["x" * 999] * count)
    async with aiomr.Pool(workers=1) as own:
        running = own.submit(job, items([20_000 if is_upload else 1]), output=bucket.url("out"), overwrite=True)
        assert await asyncio.to_thread(reached.wait, 60)
        assert bool(bucket.uploads()) == is_upload
        running.cancel()
        await asyncio.wait([running], timeout=None if is_upload else 0.05)  # a request in flight is waited for
        released.set()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert bucket.contents() == OLD and not bucket.uploads()


def test_a_checkpoint_spares_the_tasks_of_a_job_that_could_not_publish(bucket, pool, tmp_path):
    rows = items([{"x": 1}, {"y": 2}])
    output = aiomr.csv(bucket.url("out"), storage_options=bucket.options)
    settings = {"output": output, "checkpoint": "kept", "split_size": 1}
    bucket.fault("403", "PUT", "/out/_SUCCESS")
    with pytest.raises(aiomr.OutputError):
        pool.run_sync(aiomr.Map(dict), rows, **settings)
    assert not bucket.keys()
    assert not any(SECRET.encode() in data for data in on_disk(tmp_path / "kept").values())
    result = pool.run_sync(aiomr.Map(dict), rows, **settings)
    assert result.stats.reused_tasks == 2
    assert bucket.contents("out/") == {"_SUCCESS": b"", "part-00000.csv": b"x,y\n1,\n", "part-00001.csv": b"x,y\n,2\n"}
