"""aiomr with default settings, and each workload written in several styles."""

import dataclasses
import inspect
import statistics
from contextlib import contextmanager
from functools import partial, reduce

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


def folded_mean(key, values):
    yield key, w.quotient(reduce(w.add_fields, values))


def median(key, values):
    yield key, statistics.median(values)


def each(key, values):
    for value in values:
        yield key, value


def sessions(key, times):
    yield key, w.sessions(times)


@aiomr.batched
def word_batches(lines):
    words = pc.list_flatten(pc.split_pattern(lines, " "))
    return words.filter(pc.not_equal(words, "")), 1


def halves(lines, separator):
    fields = pc.split_pattern(lines, separator, max_splits=1)
    return pc.list_element(fields, 0), pc.list_element(fields, 1)


@aiomr.batched
def temperature_batches(lines):
    stations, degrees = halves(lines, ";")
    return stations, degrees.cast(pa.float64())


@aiomr.batched
def record_batches(lines):
    return halves(lines, "\t")


def without_inlining(job):
    """The same job with each user function in a `partial`, which the engine calls as it is and never rewrites."""

    def hidden(part):
        if isinstance(part, dict):
            return {name: hidden(mapper) for name, mapper in part.items()}
        if isinstance(part, aiomr.Associative):
            return aiomr.Associative(partial(part.fn))
        is_users = (inspect.isfunction(part) or inspect.ismethod(part)) and part is not aiomr.identity
        return partial(part) if is_users else part

    roles = ("mapper", "reducer", "combiner", "partitioner", "sort_key")
    return dataclasses.replace(job, **{role: hidden(getattr(job, role)) for role in roles})


OWN_FUNCTIONS = {
    "wordcount": Job(w.words, aiomr.Sum()),
    "bigrams": Job(w.bigrams, aiomr.Sum()),
    "mean": Job(w.temperature_and_one, folded_mean, combiner=aiomr.Associative(w.add_fields)),
    "median": Job(w.temperature, median),
    "sort": Job(w.key_and_rest, aiomr.identity, partitioner=aiomr.TotalOrder()),
    "sessions": Job(w.visit, sessions),
}
JOBS = {
    "own": OWN_FUNCTIONS,
    "uninlined": {name: without_inlining(job) for name, job in OWN_FUNCTIONS.items()},
    "aggregators": {
        **OWN_FUNCTIONS,
        "mean": Job(w.temperature_and_one, mean, combiner=aiomr.Sum()),
        "median": Job(w.temperature, aiomr.Median()),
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
