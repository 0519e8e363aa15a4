"""A hand-written multiprocessing.Pool: a byte range for each worker, and the parent merges and writes.

The variant "floor" only calls the mapper and drops its pairs, which no engine that calls it can beat.
"""

import multiprocessing
import operator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise

from benchmarks.peers.loop import finished, gather
from benchmarks.workloads import WORKLOADS, write_pairs


def line_ranges(path, count):
    size, cuts = path.stat().st_size, [0]
    with path.open("rb") as file:
        for share in range(1, count):
            file.seek(size * share // count)
            cuts.append(file.tell() + len(file.readline()))
    return list(pairwise([*cuts, size]))


def lines_in(path, span):
    def blocks(start, stop):
        with path.open("rb") as file:
            file.seek(start)
            while (left := stop - file.tell()) > 0:
                data = file.read(min(left, 1 << 18))
                yield (data if data.endswith(b"\n") else data + file.readline()).decode().split("\n")[:-1]

    return chain.from_iterable(blocks(*span))


def gather_range(workload, path, span):
    return gather(workload, lines_in(path, span))


def drain_range(workload, path, span):
    mapper = workload.mapper
    for line in lines_in(path, span):
        for _key, _value in mapper(line):
            pass


def merged(workload, parts):
    if not workload.finish:
        return sorted(chain.from_iterable(parts), key=operator.itemgetter(0))
    merge, totals = workload.merge or operator.iadd, next(parts)
    for part in parts:
        for key, value in part.items():
            held = totals.get(key)
            totals[key] = value if held is None else merge(held, value)
    return totals


@contextmanager
def started(workers, variant=None):
    def run(name, source, output):
        workload, spans = WORKLOADS[name], line_ranges(source, workers)
        if variant == "floor":
            pool.map(partial(drain_range, workload, source), spans, chunksize=1)
        else:
            parts = pool.imap_unordered(partial(gather_range, workload, source), spans)
            write_pairs(finished(workload, merged(workload, parts)), output / "part-0")

    with multiprocessing.get_context("fork").Pool(workers) as pool:
        yield run
