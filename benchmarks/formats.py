"""Each reader against its library used alone, on one thread; and one large container file on two workers against one.

python -m benchmarks.formats [readers] [splitting]
"""

import csv
import zlib
from collections import deque
from functools import partial
from itertools import chain

import fastavro
import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

import aiomr
from aiomr.storage.files import File
from benchmarks import data, harness

SCHEMA = pa.schema({"user": pa.string(), "ts": pa.int64(), "url": pa.string()})
AVRO_FIELDS = [{"name": "user", "type": "string"}, {"name": "ts", "type": "long"}, {"name": "url", "type": "string"}]


def inputs(scale):
    """The clicks in every format. The libraries write them, but for the SequenceFile, which none can."""
    clicks = data.made("clicks.jsonl", scale)
    table = pyarrow.json.read_json(clicks)

    def write_csv(quoting, path):
        with open(path, "w", newline="") as file:
            rows = chain([SCHEMA.names], zip(*table.to_pydict().values()))
            csv.writer(file, quoting=quoting, lineterminator="\n").writerows(rows)

    def write_avro(path):
        with open(path, "wb") as file:
            schema = {"type": "record", "name": "Click", "fields": AVRO_FIELDS}
            fastavro.writer(file, schema, table.to_pylist(), "deflate", 64_000)

    def write_sequencefile(path):
        blocks = ((batch["user"], batch["url"]) for batch in table.to_batches() * 4)
        aiomr.sequencefile(codec="gzip").write(File(path), blocks)

    writers = {
        "csv": partial(write_csv, csv.QUOTE_MINIMAL),
        "quoted.csv": partial(write_csv, csv.QUOTE_ALL),
        "parquet": lambda path: pq.write_table(table, path, row_group_size=100_000),
        "avro": write_avro,
        "seq": write_sequencefile,
    }
    paths = {"jsonl": clicks}
    for extension, write in writers.items():
        paths[extension] = path = clicks.with_suffix(f".{extension}")
        if not path.exists():
            write(unfinished := path.with_name(f".{path.name}"))
            unfinished.rename(path)
    return paths


# Each of these gives a file's contents as a series of batches, or of iterables of records.


def by_aiomr(source, form):
    (file,) = source.files()
    return (chunk.data for chunk in source.read(aiomr.Span(file.path, file.size, 0, file.size, form)))


def by_arrow_csv(path):
    return pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=SCHEMA),
    )


def by_arrow_json(path):
    options = pyarrow.json.ReadOptions(use_threads=False), pyarrow.json.ParseOptions(explicit_schema=SCHEMA)
    return pyarrow.json.read_json(path, *options).to_batches()


def by_arrow_parquet(path):
    return pq.ParquetFile(path).iter_batches(use_threads=False)


def as_dicts(read, path):
    return (batch[start : start + 4096].to_pylist() for batch in read(path) for start in range(0, len(batch), 4096))


def by_msgspec(path):
    with open(path, "rb") as file:
        yield map(msgspec.json.Decoder().decode, file)


def by_fastavro(path):
    with open(path, "rb") as file:
        yield fastavro.reader(file)


def drain(read, form):
    deque(read() if form == "batch" else chain.from_iterable(read()), 0)


def digest(read, form):
    total = 0
    for part in read():
        for record in part.to_pylist() if form == "batch" else part:
            total = zlib.crc32(repr(record).encode(), total)
    return total


def readers(paths, repeats):
    as_csv = partial(aiomr.csv, types={"ts": int})
    cases = [
        ("csv", as_csv, "records", "pyarrow", partial(as_dicts, by_arrow_csv)),
        ("csv", as_csv, "batch", "pyarrow", by_arrow_csv),
        ("quoted.csv", as_csv, "batch", "pyarrow", by_arrow_csv),
        ("jsonl", aiomr.jsonl, "records", "msgspec", by_msgspec),
        ("jsonl", aiomr.jsonl, "batch", "pyarrow", by_arrow_json),
        ("parquet", aiomr.parquet, "records", "pyarrow", partial(as_dicts, by_arrow_parquet)),
        ("parquet", aiomr.parquet, "batch", "pyarrow", by_arrow_parquet),
        ("avro", aiomr.avro, "records", "fastavro", by_fastavro),
    ]
    rows = []
    for extension, make, form, library, alone in cases:
        path = paths[extension]
        reads = {"aiomr": partial(by_aiomr, make(path), form), library: partial(alone, path)}
        if len({digest(read, form) for read in reads.values()}) != 1:
            raise SystemExit(f"aiomr and {library} read {path} differently")
        times = harness.alternate(
            {name: partial(harness.seconds, drain, read, form) for name, read in reads.items()}, repeats
        )
        rows.append(
            [
                extension,
                form,
                library,
                *(round(1000 * taken) for taken in times.values()),
                times["aiomr"] / times[library],
            ]
        )
    harness.table(["file", "form", "library", "aiomr, ms", "library, ms", "ratio"], rows)


def count_pages(record):
    yield (record["url"] if isinstance(record, dict) else record[1]), 1


def splitting(paths, repeats):
    job, rows = aiomr.Job(count_pages, aiomr.Sum()), []
    with aiomr.Pool(workers=1) as one, aiomr.Pool(workers=2) as two:
        for name, source in {
            "Avro, deflate": aiomr.avro(paths["avro"]),
            "SequenceFile, gzip": aiomr.sequencefile(paths["seq"]),
        }.items():
            if one.run_sync(job, source).to_dict() != two.run_sync(job, source).to_dict():
                raise SystemExit(f"one worker and two read {source} differently")
            runs = {pool: partial(harness.seconds, pool.run_sync, job, source) for pool in (one, two)}
            times = harness.alternate(runs, repeats)
            rows.append([name, times[one], times[two], times[one] / times[two]])
    harness.table(["file", "one worker, s", "two workers, s", "speed-up"], rows)


if __name__ == "__main__":
    arguments = harness.arguments(__doc__)
    made = inputs(arguments.scale)
    for case in (readers, splitting):
        if case.__name__ in arguments.only or not arguments.only:
            case(made, arguments.repeats)
