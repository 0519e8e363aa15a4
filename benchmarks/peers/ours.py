"""aiomr, with default settings: built-in aggregators, plain generators, or batch mappers."""

import statistics
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

import aiomr
from aiomr import Job
from benchmarks import workloads as w


def total(key, counts):
    yield key, sum(counts)


def total_fields(key, values):
    degrees = count = 0
    for some_degrees, some_count in values:
        degrees += some_degrees
        count += some_count
    yield key, (degrees, count)


def mean(key, values):
    for _, totals in total_fields(key, values):
        yield key, w.quotient(totals)


def median(key, values):
    yield key, statistics.median(values)


def each(key, values):
    for value in values:
        yield key, value


def sessions(key, times):
    yield key, w.sessions(times)


@aiomr.batched
def word_batches(lines):
    words = pc.split_pattern(lines, " ").flatten()
    return words.filter(pc.binary_length(words).cast(pa.bool_())), 1


def halves(lines, separator):
    fields = pc.split_pattern(lines, separator, max_splits=1)
    return (pc.list_slice(fields, at, at + 1).flatten() for at in (0, 1))


@aiomr.batched
def temperature_batches(lines):
    stations, degrees = halves(lines, ";")
    return stations, degrees.cast(pa.float64())


@aiomr.batched
def record_batches(lines):
    return tuple(halves(lines, "\t"))


JOBS = {
    "aggregators": {
        "wordcount": Job(w.words, aiomr.Sum()),
        "bigrams": Job(w.bigrams, aiomr.Sum()),
        "mean": Job(w.temperature_and_one, mean, combiner=aiomr.Sum()),
        "median": Job(w.temperature, aiomr.Median()),
        "sort": Job(w.key_and_rest, aiomr.identity, partitioner=aiomr.TotalOrder()),
        "sessions": Job(w.visit, sessions),
    },
    "generators": {
        "wordcount": Job(w.words, total, combiner=total),
        "bigrams": Job(w.bigrams, total, combiner=total),
        "mean": Job(w.temperature_and_one, mean, combiner=total_fields),
        "median": Job(w.temperature, median),
        "sort": Job(w.key_and_rest, each, partitioner=aiomr.TotalOrder()),
        "sessions": Job(w.visit, sessions),
    },
    "batches": {
        "wordcount": Job(word_batches, aiomr.Sum()),
        "mean": Job(temperature_batches, aiomr.Mean()),
        "median": Job(temperature_batches, aiomr.Median()),
        "sort": Job(record_batches, aiomr.identity, partitioner=aiomr.TotalOrder()),
    },
}


@contextmanager
def started(workers, style):
    with aiomr.Pool(workers=workers) as pool:
        yield lambda name, source, output: pool.run_sync(JOBS[style][name], source, output=output, overwrite=True)
