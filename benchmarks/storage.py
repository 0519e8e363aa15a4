"""Jobs from and to an S3 server on 127.0.0.1: MinIO, from conda-forge's `minio-server`.

python -m benchmarks.storage [wordcount] [sort] [small] [--minio PATH]

The server shares this machine's cores with the jobs. Every contender has warm workers, and writes a new output.
"""

import asyncio
import multiprocessing
import operator
import os
import shutil
import socket
import subprocess
import tempfile
import time
from bisect import bisect
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.memory import peak_rss
from benchmarks.peers.ours import JOBS
from benchmarks.workloads import WORKLOADS, line_of

KEY, SECRET, BUCKET = "benchmark", "benchmark-secret", "s3://bench"
SMALL_OBJECTS, LATENCY, SORT_RANGES = 2000, 0.02, 16
FIRST = operator.itemgetter(0)
_numbers = count()


@contextmanager
def minio(program, folder):
    """Start a server, and make it the only store that this process and its children can find."""
    if not (found := shutil.which(program)):
        raise SystemExit("MinIO is needed: micromamba install -c conda-forge minio-server, or give --minio PATH")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "MINIO_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [found, "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs"]
    with subprocess.Popen([*command, f"{folder}/minio"], env=os.environ | own, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            file_system().mkdir(BUCKET)
            yield port
        finally:
            server.kill()


def file_system(**options):
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False, **options)


# A proxy that makes the server seem far away


def relay_slowly(listener, port):
    async def pipe(reader, writer, delay):
        with closing(writer), suppress(ConnectionError):
            while chunk := await reader.read(1 << 20):
                if delay and chunk.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    await asyncio.sleep(delay)
                writer.write(chunk)
                await writer.drain()

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, requests, LATENCY), pipe(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(relay, sock=listener)).serve_forever()

    asyncio.run(serve())


@contextmanager
def far_away(port):
    """Provide the storage options that reach the server through the proxy."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        proxy = multiprocessing.get_context("spawn").Process(target=relay_slowly, args=(listener, port), daemon=True)
        proxy.start()
        try:
            yield {"endpoint_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        finally:
            proxy.kill()


# The contenders


def with_bag(executor, name, source, output):
    """As in peers/bag.py: one block for each worker, foldby for a count, and sampled ranges for a sort."""
    import dask
    import dask.bag

    store, workload = file_system(), WORKLOADS[name]
    lines = dask.bag.read_text(source, blocksize=store.size(source) // WORKERS, encoding="utf-8")
    pairs = lines.map(workload.mapper).flatten()
    with dask.config.set(scheduler="processes", pool=executor, chunksize=1):
        if workload.merge:
            totals = pairs.foldby(FIRST, lambda held, pair: held + pair[1], 0, operator.add, 0)
            totals.map(line_of).to_textfiles(f"{output}/part-*")
            return
        head = store.cat_file(source, start=0, end=1 << 18).decode().splitlines()[:-1]
        sample = sorted(key for line in head for key, _ in workload.mapper(line))
        cuts = [sample[len(sample) * at // SORT_RANGES] for at in range(1, SORT_RANGES)]
        groups = pairs.groupby(lambda pair: bisect(cuts, pair[0]), shuffle="disk")
        groups.starmap(partial(put_sorted, output)).compute()


def put_sorted(output, number, pairs):
    text = "".join(f"{key}\t{value}\n" for key, value in sorted(pairs, key=FIRST))
    file_system().pipe_file(f"{output}/part-{number:02}", text.encode())


def connect(_):
    import dask.bag  # noqa: F401 - so that the timed run does not pay for it

    file_system().ls(BUCKET)
    time.sleep(0.5)  # so that each worker takes one call


def peak_of(pool):
    """The most memory that a worker of the pool has had, in MB."""
    job = aiomr.Map(lambda _: (time.sleep(0.2), peak_rss())[1])
    return max(pool.run_sync(job, aiomr.items(range(WORKERS)), split_size=1))


def large(names, options, folder):
    store, rows = file_system(), []

    def timed(run, parent, remove):
        taken = seconds(run, output=(output := f"{parent}/out-{next(_numbers)}"))
        remove(output)
        return taken

    in_store = partial(timed, parent=BUCKET, remove=partial(store.rm, recursive=True))
    for name in names:
        path, job = data.made(WORKLOADS[name].input, options.scale), JOBS["own"][name]
        store.put_file(str(path), url := f"{BUCKET}/{path.name}")
        with aiomr.Pool(workers=WORKERS) as near, aiomr.Pool(workers=WORKERS) as far:
            from_disk, from_store = partial(near.run_sync, job, path), partial(far.run_sync, job, url)
            from_disk(output=f"{folder}/{name}")
            from_store(output=(earlier := f"{BUCKET}/{name}"))
            sizes = {sum(entry.stat().st_size for entry in os.scandir(f"{folder}/{name}")), store.du(earlier)}
            assert len(sizes) == 1, "the outputs differ"
            contenders = {
                "disk": partial(timed, from_disk, folder, shutil.rmtree),
                "store": partial(in_store, from_store),
                "overwrite": partial(seconds, from_store, output=earlier, overwrite=True),
            }
            times, peaks = alternate(contenders, options.repeats), [peak_of(near), peak_of(far)]
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as executor:
            list(executor.map(connect, range(WORKERS)))
            [bag] = alternate(
                {"bag": partial(in_store, partial(with_bag, executor, name, url))}, options.repeats
            ).values()
        rows.append([name, *times.values(), times["store"] / times["disk"], bag, bag / times["store"], *peaks])
    header = ["job", "disk, s", "store, s", "with overwrite, s", "store / disk", "Dask bag, s", "bag / store"]
    table([*header, "worker on disk, MB", "worker on store, MB"], rows)


def small(options, port):
    total = round(SMALL_OBJECTS * options.scale)
    lines = data.made("text.txt", options.scale).read_bytes().splitlines(keepends=True)
    objects = {
        f"{BUCKET}/small/{number:05}.txt": b"".join(lines[number * 50 : (number + 1) * 50]) for number in range(total)
    }
    file_system().pipe(objects, batch_size=16)
    job = JOBS["own"]["wordcount"]
    with far_away(port) as far, aiomr.Pool(workers=WORKERS) as pool:

        def fetch(url):
            text = file_system(**far).cat_file(url, max_concurrency=1)  # one request; by default it makes two
            return [(word, 1) for word in text.decode().split()]

        def ahead(pattern="*"):
            return pool.run_sync(job, aiomr.text(f"{BUCKET}/small/{pattern}", storage_options=far)).to_dict()

        def in_turn(urls):
            return pool.run_sync(aiomr.Job(fetch, aiomr.Sum()), aiomr.items(urls)).to_dict()

        assert ahead("0000*") == in_turn(list(objects)[:10])
        ours = alternate({"": partial(seconds, ahead)}, options.repeats)[""]
        peak = peak_of(pool)
        plain = alternate({"": partial(seconds, in_turn, list(objects))}, options.repeats)[""]
    header = ["objects", "fetched ahead, s", "in turn, s", "ahead / in turn", "worker, MB"]
    table(header, [[total, ours, plain, ours / plain, peak]])


def main():
    options = arguments(__doc__, minio="minio")
    wanted = options.only or ["wordcount", "sort", "small"]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        port = stack.enter_context(minio(options.minio, folder))
        if names := [name for name in wanted if name != "small"]:
            large(names, options, folder)
        if "small" in wanted:
            small(options, port)


if __name__ == "__main__":
    main()
