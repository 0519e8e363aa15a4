"""Dask bag on its processes scheduler, with foldby, which is quicker than its groupby."""

import multiprocessing
import operator
from bisect import bisect
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import dask
import dask.bag

from benchmarks.workloads import WORKLOADS, line_of, write_pairs

KEY = operator.itemgetter(0)
SORT_RANGES = 16


def with_value(values, pair):
    values.append(pair[1])
    return values


def run(workers, name, source, output):
    workload = WORKLOADS[name]
    merge, finish = workload.merge, workload.finish
    lines = dask.bag.read_text(str(source), blocksize=source.stat().st_size // workers, encoding="utf-8")
    pairs = lines.map(workload.mapper).flatten()
    if not finish:  # a bag cannot sort, so group by sampled ranges and sort each
        with source.open(encoding="utf-8") as file:
            sample = sorted(key for line in file.readlines(1 << 18) for key, _ in workload.mapper(line))
        cuts = [sample[len(sample) * at // SORT_RANGES] for at in range(1, SORT_RANGES)]
        groups = pairs.groupby(lambda pair: bisect(cuts, pair[0]), shuffle="disk")
        groups.starmap(lambda at, group: write_pairs(sorted(group, key=KEY), output / f"part-{at:02}")).compute()
        return
    if merge:
        groups = pairs.foldby(KEY, lambda held, pair: pair[1] if held is None else merge(held, pair[1]), None, merge)
    else:
        groups = pairs.foldby(KEY, with_value, list, operator.iadd, list)
    groups.starmap(lambda key, value: line_of((key, finish(value)))).to_textfiles(str(output / "part-*"))


@contextmanager
def started(workers):
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as executor:
        executor.submit(int).result()
        with dask.config.set(scheduler="processes", pool=executor, chunksize=1):  # the default, 6, would use one core
            yield partial(run, workers)
