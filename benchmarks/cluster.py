"""The Dask back end on two single-core Dask workers on 127.0.0.1, beside the local back end and Dask bag."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import distributed

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.headline import digest
from benchmarks.peers import bag
from benchmarks.peers.ours import JOBS
from benchmarks.workloads import WORKLOADS

sys.path.append(os.fspath(Path(__file__).parent.parent / "tests"))
from support.dask_cluster import Cluster


def on_pool(pool, name, source, output):
    pool.run_sync(JOBS["aggregators"][name], source, output=output, overwrite=True)


def main():
    options, rows = arguments(__doc__), []
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, nodes=WORKERS) as cluster,
        distributed.Client(cluster.address) as client,
        aiomr.Pool(workers=WORKERS) as local,
        aiomr.Pool(backend=client) as remote,
    ):
        engines = {"local": partial(on_pool, local), "dask": partial(on_pool, remote), "bag": partial(bag.run, WORKERS)}
        for name in options.only or ("wordcount", "sort"):
            source, digests = data.made(WORKLOADS[name].input, options.scale).resolve(), {}

            def timed(engine, name=name, source=source, digests=digests):
                with tempfile.TemporaryDirectory() as output:
                    taken = seconds(engines[engine], name, source, Path(output))
                    if engine not in digests:
                        digests[engine] = digest(name, Path(output))
                return taken

            t = alternate({engine: partial(timed, engine) for engine in engines}, options.repeats)
            assert len(set(digests.values())) == 1, f"the outputs differ: {digests}"
            rows.append([name, t["local"], t["dask"], t["bag"], t["dask"] / t["local"], t["bag"] / t["dask"]])
    table(["Seconds", "local", "on Dask", "Dask bag", "on Dask / local", "Dask bag / on Dask"], rows)


if __name__ == "__main__":
    main()
