"""Steps: what chaining them costs, and JSON Lines filtered in Python and written as partitioned Parquet.

python -m benchmarks.steps [chain] [table]

In the second case every contender calls the same Python filter on each record, and those that parse in Python use
msgspec, as aiomr does.
"""

import hashlib
import json
import shutil
import tempfile
import uuid
from contextlib import contextmanager
from datetime import date, timedelta
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.peers.pool import ExpertPool, line_ranges, lines_in

SCHEMA = pa.schema(
    {"id": "int64", "user": "string", "url": "string", "status": "int64", "seconds": "float64", "day": "string"}
)


def requests(scale, rng):
    """Three million JSON requests over 30 days, in no order."""
    days, first = [str(date(2026, 3, 1) + timedelta(day)) for day in range(30)], 0
    for count in data.rounds(3_000_000 * scale):
        drawn = [rng.integers(most, size=count) for most in (200_000, 5000, 9000, len(days))]
        rows = np.c_[(*drawn, rng.choice([200, 200, 200, 304, 404, 500], count))].tolist()
        events = (
            {"id": n, "user": f"u{u}", "url": f"/page/{p}", "status": s, "seconds": ms / 1000, "day": days[d]}
            for n, (u, p, ms, d, s) in enumerate(rows, first)
        )
        yield "".join(json.dumps(event) + "\n" for event in events).encode()
        first += count


def timed(run, source, output):
    shutil.rmtree(output, ignore_errors=True)
    return seconds(run, source, output)


# Three steps, beside one function


def parse(line):
    station, reading = line.split(";")
    return station, float(reading)


def is_wanted(reading):
    return int(reading[1]) % 4 != 0


def converted(reading):
    return reading[0].upper(), reading[1] * 1.8 + 32


def all_three(line):
    station, reading = line.split(";")
    reading = float(reading)
    if int(reading) % 4 != 0:
        yield station.upper(), reading * 1.8 + 32


def parse_mapper(line):
    station, reading = line.split(";")
    yield station, float(reading)


def filter_mapper(reading):
    if int(reading[1]) % 4 != 0:
        yield reading


def convert_mapper(reading):
    yield reading[0].upper(), reading[1] * 1.8 + 32


CHAINS = {
    "one function": aiomr.Job(all_three),
    "one function, not inlined": aiomr.Job(partial(all_three)),
    "three steps": aiomr.Map(parse) | aiomr.Filter(is_wanted) | aiomr.Map(converted),
    "three jobs": aiomr.Job(parse_mapper) | aiomr.Job(filter_mapper) | aiomr.Job(convert_mapper),
}


def digest(folder):
    found = hashlib.sha256()
    for part in sorted(folder.glob("part-*")):
        found.update(part.read_bytes())
    return found.digest()


def chain(options, folder):
    source = data.made("readings.txt", options.scale)
    with aiomr.Pool(workers=WORKERS) as pool:

        def run(job, source, output):
            pool.run_sync(job, source, output=output)

        runs = {name: partial(timed, partial(run, job), source, folder / name) for name, job in CHAINS.items()}
        times = alternate(runs, 2 * options.repeats - 1)
    if len({digest(folder / name) for name in CHAINS}) != 1:
        raise SystemExit("the chains' outputs differ")
    rows = [[name, taken, taken / times["one function"]] for name, taken in times.items()]
    table([f"Parse, filter and convert {source.stat().st_size / 1e6:.0f} MB", "seconds", "times one function"], rows)


# JSON Lines to partitioned Parquet


def is_served(event):
    return event["status"] < 400 and not event["url"].endswith("0")


def write_days(events, output, number):
    """Write one worker's events, with one file for each day. Nothing bounds memory."""
    events, batches = iter(events), []
    while rows := list(islice(events, 4096)):  # so that the dicts are converted while they are in cache
        batches.append(pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(SCHEMA))))
    whole = pa.Table.from_batches(batches, SCHEMA).combine_chunks()
    days = whole["day"].combine_chunks().dictionary_encode()
    codes, columns = days.indices.to_numpy(), whole.drop_columns("day")
    for code, day in enumerate(days.dictionary.to_pylist()):
        (folder := output / f"day={day}").mkdir(parents=True, exist_ok=True)
        pq.write_table(columns.take(np.flatnonzero(codes == code)), folder / f"part-{number}.parquet")
    return [number]


def pool_task(source, output, span):
    write_days(filter(is_served, map(msgspec.json.decode, lines_in(source, span))), output, span[0])


@contextmanager
def expert_pool():
    with ExpertPool(WORKERS) as pool:
        yield lambda source, output: pool.map(partial(pool_task, source, output), line_ranges(source, WORKERS))


@contextmanager
def ours():
    def run(source, output):
        pool.run_sync(aiomr.Filter(is_served), aiomr.jsonl(source), output=aiomr.parquet(output, partition_by=["day"]))

    with aiomr.Pool(workers=WORKERS) as pool:
        yield run


@contextmanager
def dask_bag():
    """Each partition writes its own files with Arrow, which spares it `to_dataframe` and pandas."""
    import dask.bag

    def write(events, output):
        return write_days(events, output, uuid.uuid4().hex)

    def run(source, output):
        lines = dask.bag.read_text(str(source), blocksize=source.stat().st_size // WORKERS, encoding="utf-8")
        lines.map(msgspec.json.decode).filter(is_served).map_partitions(write, output).compute()

    with import_module("benchmarks.peers.bag").started(WORKERS):
        yield run


@contextmanager
def pyspark(variant):
    """With "udf", the JVM parses and writes, and Python only filters. With "rdd", Python parses and writes too."""
    from pyspark.sql import SparkSession, functions

    def with_udf(source, output):
        columns = "id long, user string, url string, status long, seconds double, day string"
        served = functions.udf(lambda status, url: is_served({"status": status, "url": url}), "boolean", useArrow=True)
        events = session.read.schema(columns).json(str(source)).filter(served("status", "url"))
        events.write.partitionBy("day").parquet(str(output))

    def with_rdd(source, output):
        events = session.sparkContext.textFile(str(source), WORKERS).map(msgspec.json.decode).filter(is_served)
        events.mapPartitionsWithIndex(lambda number, rows: write_days(rows, output, number)).collect()

    with import_module("benchmarks.peers.spark").started(WORKERS):
        session = SparkSession.builder.config("spark.sql.files.maxPartitionBytes", 1 << 30).getOrCreate()
        yield with_udf if variant == "udf" else with_rdd


FRAMEWORKS = {
    "Dask bag": dask_bag,
    "PySpark, RDD": partial(pyspark, "rdd"),
    "PySpark, DataFrame with a Python UDF": partial(pyspark, "udf"),
}


def read_back(folder):
    return ds.dataset(folder, SCHEMA, partitioning="hive").to_table().sort_by("id")


def to_table(options, folder):
    source, sample = (
        data.made("daily_requests.jsonl", scale, requests) for scale in (options.scale, options.scale / 100)
    )

    def warmed(name, run):
        run(sample, folder / name)  # so that no timed run imports a library or compiles a query
        return partial(timed, run, source, folder / name)

    with expert_pool() as by_hand, ours() as by_aiomr:
        runs = {"aiomr": by_aiomr, "hand-written Pool": by_hand}
        times = alternate({name: warmed(name, run) for name, run in runs.items()}, options.repeats)
    for name, started in FRAMEWORKS.items():
        with started() as run:
            times |= alternate({name: warmed(name, run)}, options.repeats)  # one engine at a time has the cores
    expected = read_back(folder / "hand-written Pool")
    for name in times:
        if not expected.num_rows or not read_back(folder / name).equals(expected):
            raise SystemExit(f"the table that {name} wrote differs from the Pool's")
    rows = [[name, taken, taken / times["aiomr"]] for name, taken in times.items()]
    table(
        [f"{source.stat().st_size / 1e6:.0f} MB of JSON Lines to partitioned Parquet", "seconds", "times aiomr"], rows
    )


CASES = {"chain": chain, "table": to_table}


def main():
    options = arguments(__doc__)
    for name in options.only or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](options, Path(folder))


if __name__ == "__main__":
    main()
