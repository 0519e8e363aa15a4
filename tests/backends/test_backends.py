"""One conformance suite for every back end, then what only a cluster can go through."""

import asyncio
import gzip
import os
import signal
import textwrap
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import distributed
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.dask_cluster import Cluster
from support.helpers import ROOT, WORDCOUNT, cli, eventually, listed, pairs, parts_of, run_script, script, words
from support.processes import is_gone, noted_ids, stuck_in_c

import aiomr
from aiomr import Job, faults, items
from aiomr.formats.lines import sharing

pytestmark = pytest.mark.xdist_group("dask")

LINES = [f"w{n % 97} w{n * n % 31} common" for n in range(3000)]
COUNTS = Counter(word for line in LINES for word in line.split())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), nodes=3) as running:
        yield running


@pytest.fixture(scope="module")
def client(cluster):
    with distributed.Client(cluster.address, set_as_default=False) as connected:
        yield connected


@pytest.fixture(scope="module", params=["inline", "local", "dask"])
def any_pool(request):
    options = (
        {"backend": request.getfixturevalue("client")}
        if request.param == "dask"
        else {"backend": request.param, "workers": 2}
    )
    with aiomr.Pool(worker_memory="256KiB", **options) as pool:
        yield pool


@pytest.fixture
def text(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(LINES))
    return tmp_path / "in.txt"


def test_files_to_parts(any_pool, pool, text, tmp_path):
    options = {"partitions": 4, "split_size": "5kB", "shuffle_codec": "zstd"}
    any_pool.run_sync(WORDCOUNT, text, output=tmp_path / "there", **options)
    pool.run_sync(WORDCOUNT, text, output=tmp_path / "here", partitions=4)
    assert parts_of(tmp_path / "there") == parts_of(tmp_path / "here")
    assert sum(part.count(b"\n") for part in parts_of(tmp_path / "there")) == len(COUNTS)


def test_one_gzip_file_in_many_rounds(any_pool, cluster, tmp_path, monkeypatch):
    for name, size in {"_FIRST_ROUND": 10_000, "_LARGEST_ROUND": 10_000, "_BLOCK_BYTES": 1000}.items():
        monkeypatch.setattr(sharing, name, size)
    (path := tmp_path / "in.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    assert any_pool.run_sync(WORDCOUNT, path, faults=[faults.LostRun(task="map-0")]).to_dict() == COUNTS
    assert not list(cluster.folder.rglob("extract*"))


def test_a_stream_drops_the_nodes_copies_of_its_input(any_pool, cluster):
    def copies():
        return [name for _, _, names in os.walk(cluster.folder) for name in names if name.startswith("items-")]

    with closing(any_pool.stream_sync(aiomr.Map(abs), items(range(10**6)), split_size=1)) as stream:
        assert [next(stream) for _ in range(40)] == list(range(40))
        eventually(lambda: len(copies()) < 15)


def test_records_under_a_limit_feed_another_job(any_pool, text):
    measure = aiomr.batched(lambda lines: pa.table({"size": pc.utf8_length(lines).cast(pa.int8())}))
    sizes = any_pool.run_sync(aiomr.Map(measure), text, limit=100)
    assert sizes.to_arrow().schema == pa.schema({"size": pa.int8()})
    assert list(any_pool.run_sync(aiomr.Map(lambda row: row["size"]), sizes, limit=70)) == list(map(len, LINES[:70]))


def test_a_checkpoint_keeps_the_map_tasks_of_a_failed_job(any_pool, text, tmp_path):
    def run(reducer):
        job = aiomr.Job(lambda line: [(len(line) % 3, 1)], reducer, combiner=aiomr.Sum())
        return any_pool.run_sync(job, text, split_size=5000, checkpoint=tmp_path / "saved", max_attempts=1)

    with pytest.raises(aiomr.TaskFailed):
        run(lambda key, values: [(key, 1 / 0)])
    result = run(lambda key, values: [(key, sum(values))])

    assert sum(result.to_dict().values()) == 3000 and not any((tmp_path / "saved").iterdir())
    assert {each.origin for each in result.history.attempts if each.kind == "map"} == {"reused"}


def test_values_keep_their_order_and_ranges_their_sort(any_pool):
    job = Job(lambda n: [(n % 50, n)], listed, sort_key=aiomr.desc)
    result = any_pool.run_sync(job, items(range(20_000)), split_size=1500, partitions=5)
    assert list(result) == [(key, list(range(key, 20_000, 50))) for key in reversed(range(50))]


def test_the_first_of_equal_keys_is_kept_through_every_round_of_combining(any_pool):
    data = [("other", 1), (1.0, 1), *[(1, 1)] * 20]
    assert (
        repr(list(any_pool.run_sync(Job(pairs, aiomr.Sum()), items(data), split_size=1, partitions=1)))
        == "[('other', 1), (1.0, 21)]"
    )


def test_ties_in_top_keep_their_input_order(any_pool):
    job = Job(lambda n: [(0, {"n": n})], aiomr.Top(30, key=lambda row: row["n"] % 2))
    found = any_pool.run_sync(job, items(range(40)), split_size=4, partitions=1).to_dict()
    assert [row["n"] for row in found[0]] == [*range(1, 40, 2), *range(0, 20, 2)]


def test_classes_broadcasts_counters_and_pipelines(any_pool):
    @dataclass(frozen=True)
    class Price:
        cents: int

    prices = aiomr.broadcast({name: Price(len(name)) for name in COUNTS})

    def priced(pair):
        aiomr.increment("words")
        yield pair[0], (prices.value[pair[0]], pair[1])

    result = any_pool.run_sync(WORDCOUNT | Job(priced), items(LINES))
    assert result.to_dict() == {word: (Price(len(word)), count) for word, count in COUNTS.items()}
    assert result.counters == {"words": len(COUNTS)}


def test_programs(any_pool, text):
    total = aiomr.Command("awk '{ n[$1] += $2 } END { for (word in n) print word \"\\t\" n[word] }'")
    result = any_pool.run_sync(Job(words, total, combiner=total), text, split_size="10kB")
    assert result.to_dict() == {word: str(count) for word, count in COUNTS.items()}


@pytest.mark.parametrize(
    "fault", [faults.Crash(task="reduce-1"), faults.DamagedRun(task="map-2"), faults.LostRun(task="map-0")]
)
def test_faults_change_no_answer(any_pool, text, fault):
    result = any_pool.run_sync(WORDCOUNT, text, split_size="10kB", partitions=3, faults=fault)
    assert result.to_dict() == COUNTS
    assert result.stats.retries


def test_errors_name_their_record(any_pool, text):
    with pytest.raises(aiomr.TaskFailed, match=r"in\.txt, line 97") as caught:
        any_pool.run_sync(Job(lambda line: [(1 / (line != LINES[96]), 1)]), text, split_size="1MB")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


async def test_each_node_combines_before_anything_crosses_the_network(client, cluster, text):
    async with aiomr.Pool(backend=client) as pool:
        result = await pool.run(WORDCOUNT, text, split_size="2kB")
        stalled = await pool.run(WORDCOUNT, text, faults=faults.Stall(task="map-0"))
    assert await result.to_dict() == await stalled.to_dict() == COUNTS
    assert result.stats.bytes_saved_on_nodes > result.stats.shuffle.bytes_out > 0
    original, backup = (attempt for attempt in stalled.history.attempts if attempt.task == "map-0")
    assert (backup.origin, backup.node != original.node) == ("backup", True)


@pytest.mark.parametrize("aggregator", [aiomr.Min(), aiomr.Top(3), aiomr.Aggregates(a=aiomr.Count(), b=aiomr.Max())])
async def test_nodes_do_not_combine_where_the_first_of_equal_values_must_win(client, aggregator):
    job = Job(lambda value: [("key", value)], aggregator)
    async with aiomr.Pool(backend=client) as pool:
        mixed = await pool.run(job, items([1.0] + [1] * 11), split_size=1)
        plain = await pool.run(job, items([1] * 12), split_size=1)
    assert "1.0" in repr(await mixed.to_dict())
    kinds = [{attempt.kind for attempt in result.history.attempts} for result in (mixed, plain)]
    assert kinds == [{"map", "reduce"}, {"map", "merge", "reduce"}]


async def test_cancelling_kills_the_work_and_a_fetch_reaches_only_the_jobs_runs(cluster, tmp_path):
    before = cluster.scratch_files()
    async with aiomr.Pool(backend=cluster.address.replace("tcp:", "dask:")) as pool:
        running = pool.submit(stuck_in_c(tmp_path), items([1]))
        ids = await asyncio.to_thread(eventually, lambda: noted_ids(tmp_path))
        link = next(iter(pool._coordinator.backend._links.values()))
        with pytest.raises(Exception, match="not an output of this job"):
            await link.call("read", "1", __file__, 0, 100)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert eventually(lambda: all(map(is_gone, ids)))
    assert cluster.scratch_files() == before


def test_the_nodes_clean_up_when_the_client_dies(cluster, tmp_path):
    before = cluster.scratch_files()
    program = f"""
        import pathlib, sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import aiomr
        from support import dask_cluster, processes
        dask_cluster.stay_on_loopback()
        job = processes.stuck_in_c(pathlib.Path.cwd())
        aiomr.run_sync(job, aiomr.items([1]), backend="dask://{cluster.address}", scratch="scratch")
    """
    with script(tmp_path, program) as host:
        ids = eventually(lambda: noted_ids(tmp_path))
        host.kill()
    assert eventually(lambda: all(map(is_gone, ids)) and cluster.scratch_files() == before)


def test_the_command_line_and_modules_that_only_the_client_has(cluster, text, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").write_text(
        "def mapper(line):\n    from shop.later import ONE\n    yield 'lines', ONE\n"
    )
    (tmp_path / "shop" / "later.py").write_text("ONE = 1\n")
    program = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        import aiomr, shop
        from support import dask_cluster
        dask_cluster.stay_on_loopback()
        sys.path.remove({str(tmp_path)!r})  # as if the nodes were other hosts
        job = aiomr.Job(shop.mapper, aiomr.Sum())
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    done = cli("run", tmp_path / "job.py", text, "--backend", f"dask://{cluster.address}")
    assert done.stdout == "lines\t3000\n", done.stderr


def test_nodes_read_and_write_a_store_themselves(client, bucket):
    job, source = aiomr.Map(str), aiomr.text(bucket.put("in", "1"), storage_options=bucket.options)
    aiomr.run_sync(job, source, output=bucket.url("out"), backend=client)
    bucket.delete("in")
    assert bucket.contents() == {"out/_SUCCESS": b"", "out/part-00000": b"1\n"}

    address = next(iter(client.nthreads()))
    client.run(exec, "import os; os.environ['AWS_PROFILE'] = 'missing'", workers=[address])
    try:
        with pytest.raises(aiomr.OutputError, match=f"{address} cannot use the store"):
            aiomr.run_sync(job, aiomr.items([1]), output=bucket.url("other"), backend=client)
    finally:
        client.run(exec, "import os; del os.environ['AWS_PROFILE']", workers=[address])
    assert bucket.keys() == ["out/_SUCCESS", "out/part-00000"]


@pytest.mark.parametrize(
    ("tweak", "error", "message"),
    [
        ("import aiomr; aiomr.__version__ = '0.0.1'", aiomr.WorkerError, "has aiomr 0.0.1, but the client"),
        (
            "import os; os.access = lambda path, mode, real=os.access: 'in.txt' not in str(path) and real(path, mode)",
            aiomr.InputNotFound,
            r"cannot see .*in\.txt",
        ),
    ],
)
def test_an_unfit_node_is_named_before_work_starts(cluster, client, text, tweak, error, message):
    (address,) = cluster.add(1, tweak)
    try:
        with pytest.raises(error, match=f"{address} {message}"):
            aiomr.run_sync(WORDCOUNT, text, backend=client)
    finally:
        cluster.processes[address].kill()
        eventually(lambda: address not in client.nthreads())


@pytest.mark.parametrize(
    ("kind", "number"), [("map", signal.SIGKILL), ("reduce", signal.SIGKILL), ("map", signal.SIGSTOP)]
)
async def test_losing_a_node_changes_no_answer_and_a_new_one_gets_work(
    cluster, client, pool, text, tmp_path, kind, number
):
    def pause(stage):
        # The last tasks of the stage wait for the test, so the loss falls in the middle of it.
        if stage == kind and int(aiomr.context().task.split("-")[1]) >= 6:
            eventually((tmp_path / "go").exists, 90)

    def mapper(line):
        pause("map")
        return words(line)

    def reducer(word, counts):
        pause("reduce")
        yield word, sum(counts)

    def committed():
        return [attempt for attempt in running.history.committed if attempt.kind == kind]

    options = {"split_size": "4kB", "partitions": 12, "speculation": False}
    async with aiomr.Pool(backend=client, worker_timeout=3 if number == signal.SIGSTOP else 60) as on_cluster:
        running = on_cluster.submit(
            Job(mapper, reducer, combiner=aiomr.Sum()), text, output=tmp_path / "there", **options
        )
        await asyncio.to_thread(eventually, lambda: len(committed()) >= 6)
        finished, victim = committed(), committed()[0].node
        cluster.processes[victim].send_signal(number)
        (joined,) = await asyncio.to_thread(cluster.add)
        await asyncio.to_thread(eventually, lambda: any(attempt.node == joined for attempt in running.history.attempts))
        await asyncio.to_thread(
            eventually, lambda: any(victim in attempt.error for attempt in running.history.attempts)
        )
        (tmp_path / "go").touch()
        await running
    cluster.processes[victim].kill()

    pool.run_sync(WORDCOUNT, text, output=tmp_path / "here", partitions=12)
    assert parts_of(tmp_path / "there") == parts_of(tmp_path / "here")
    # A finished map task's output went with its node. A finished reduce task's had left it.
    assert {attempt.outcome for attempt in finished if attempt.node == victim} == {
        "lost" if kind == "map" else "committed"
    }


def test_a_node_enforces_a_memory_limit_and_names_records(client):
    def risky(n):
        held = b"x" * (n << 20) if n >= 0 else __import__("os")._exit(1)
        __import__("time").sleep(60 if n else 0)
        return len(held)

    with aiomr.Pool(backend=client) as pool:
        with pytest.raises(aiomr.TaskFailed, match="memory_limit") as caught:
            pool.run_sync(aiomr.Map(risky), items([0, 200, 0]), memory_limit="160MiB", max_attempts=1)
        assert caught.value.full_record == 200
        assert list(pool.run_sync(aiomr.Map(risky), items([0, -1, 0]), skip_bad_records=1)) == [0, 0]


def test_the_default_install_does_not_import_dask(tmp_path):
    program = """
        import sys, aiomr
        aiomr.run_sync(aiomr.Job(lambda n: None), aiomr.items([1]), workers=1)
        print({"dask", "distributed", "pandas"} & sys.modules.keys())
    """
    assert run_script(tmp_path, program)[0] == "set()\n"


def test_steps_of_every_kind_run_on_every_back_end(any_pool):
    async def doubled(number):
        return 2 * number

    large = aiomr.Filter(aiomr.batched(lambda numbers: [each >= 4 for each in numbers.to_pylist()]))
    pairs = aiomr.Map(doubled) | large | aiomr.FlatMap(lambda number: [(number % 4, number)] * 2)
    work = pairs | aiomr.Job(None, aiomr.Sum()) | aiomr.Map(list)
    assert sorted(any_pool.run_sync(work, aiomr.items(range(6)))) == [[0, 24], [2, 32]]
