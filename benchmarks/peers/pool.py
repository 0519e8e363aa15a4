"""The multiprocessing.Pool that an expert writes, with both phases in parallel and the garbage collector off.

Each worker maps one byte range and writes a pickle for each partition. Each worker then merges one partition and
writes its own part. Nothing is sorted unless the job asks for it, and nothing bounds memory.

The variant "floor" only calls the mapper and drops its pairs, which no engine that calls it can beat.
"""

import gc
import multiprocessing
import operator
import pickle
import tempfile
from bisect import bisect_left
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from benchmarks.peers.loop import finished, gather
from benchmarks.workloads import WORKLOADS, write_pairs

KEY = operator.itemgetter(0)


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
        return sorted(chain.from_iterable(parts), key=KEY)
    merge, totals = workload.merge or operator.iadd, next(parts)
    for part in parts:
        for key, value in part.items():
            held = totals.get(key)
            totals[key] = value if held is None else merge(held, value)
    return totals


def by_hash(count, gathered):
    shares = [{} for _ in range(count)]
    for key, value in gathered.items():
        shares[hash(key) % count][key] = value  # forked workers share one hash seed
    return shares


def by_partitioner(partitioner, count, gathered):
    shares = [{} for _ in range(count)]
    for key, value in gathered.items():
        shares[partitioner(key, count)][key] = value
    return shares


def by_range(cuts, ordered, key=KEY):
    edges = [bisect_left(ordered, cut, key=key) for cut in cuts]
    return [ordered[start:stop] for start, stop in pairwise([0, *edges, len(ordered)])]


def range_cuts(mapper, path, count):
    """The keys that divide the start of a file into `count` equal ranges."""
    with path.open(encoding="utf-8") as file:
        sample = sorted(key for line in file.readlines(1 << 18) for key, _ in mapper(line))
    return [sample[len(sample) * share // count] for share in range(1, count)]


def dump(value, file, *, memo=False):
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = not memo
    pickler.dump(value)


def map_task(task, divide, memo, scratch, number, piece):
    for partition, share in enumerate(divide(task(piece))):
        with open(scratch / f"{number}-{partition}", "wb") as file:
            dump(share, file, memo=memo)


def reduce_task(reduce, scratch, maps, output, partition):
    shares = (pickle.loads((scratch / f"{number}-{partition}").read_bytes()) for number in range(maps))
    reduce(shares, output / f"part-{partition}")


def merge_and_write(workload, write, shares, path):
    write(finished(workload, merged(workload, shares)), path)


class ExpertPool:
    """Forked workers, and the shuffle that every hand-written contender uses."""

    def __init__(self, workers):
        self.workers = workers
        self.processes = multiprocessing.get_context("fork").Pool(workers, gc.disable)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.processes.terminate()

    def map(self, task, pieces):
        return self.processes.map(task, pieces, 1)

    def shuffle(self, task, pieces, reduce, output, *, divide=None, memo=False):
        """Run `task(piece)` on each piece, and then `reduce(shares, path)` on each partition.

        `divide` cuts a task's result into one share for each worker. `memo` turns pickle's memo on, which pays only
        when values are instances of a class: without it, every instance names its class again.
        """
        divide = divide or partial(by_hash, self.workers)
        with tempfile.TemporaryDirectory() as scratch:
            self.processes.starmap(partial(map_task, task, divide, memo, Path(scratch)), enumerate(pieces), 1)
            self.map(partial(reduce_task, reduce, Path(scratch), len(pieces), output), range(self.workers))

    def run(self, workload, source, output, *, write=write_pairs, partitioner=None, memo=False):
        """Run a workload over the lines of a file."""
        if not workload.finish:
            divide = partial(by_range, range_cuts(workload.mapper, source, self.workers))
        else:
            divide = partitioner and partial(by_partitioner, partitioner, self.workers)
        task, reduce = partial(gather_range, workload, source), partial(merge_and_write, workload, write)
        self.shuffle(task, line_ranges(source, self.workers), reduce, output, divide=divide, memo=memo)


@contextmanager
def started(workers, variant=None):
    def run(name, source, output):
        if variant == "floor":
            pool.map(partial(drain_range, WORKLOADS[name], source), line_ranges(source, workers))
        else:
            pool.run(WORKLOADS[name], source, output)

    with ExpertPool(workers) as pool:
        yield run
