"""One process and one dict."""

from collections import defaultdict
from contextlib import contextmanager
from operator import itemgetter

from benchmarks.workloads import WORKLOADS, write_pairs


def gather(workload, records):
    """A dict of merged values, a dict of lists of values or, for a sort, a sorted list of pairs."""
    mapper, merge = workload.mapper, workload.merge
    if merge:
        totals = {}
        for record in records:
            for key, value in mapper(record):
                held = totals.get(key)
                totals[key] = value if held is None else merge(held, value)
        return totals
    if workload.finish:
        lists = defaultdict(list)
        for record in records:
            for key, value in mapper(record):
                lists[key].append(value)
        return lists
    return sorted((pair for record in records for pair in mapper(record)), key=itemgetter(0))


def finished(workload, gathered):
    finish = workload.finish
    return ((key, finish(value)) for key, value in gathered.items()) if finish else gathered


def run(name, source, output):
    with source.open(encoding="utf-8") as lines:
        write_pairs(finished(WORKLOADS[name], gather(WORKLOADS[name], lines)), output / "part-0")


@contextmanager
def started(workers):
    yield run
