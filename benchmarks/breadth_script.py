"""One job as a user would start it from the shell: `aiomr run` takes `job`, and run as a script it uses a Pool."""

import sys


def by_product(line):
    _, customer, product, _, amount = line.split(",")
    yield f"{product}/{customer[-2:]}", float(amount)


if __name__ == "__main__":
    import multiprocessing
    import operator
    from functools import partial
    from pathlib import Path

    from benchmarks.peers.pool import gather_range, line_ranges, merged
    from benchmarks.workloads import Workload, itself, write_pairs

    source, workers, workload = Path(sys.argv[1]), int(sys.argv[2]), Workload("", by_product, operator.add, itself)
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        parts = pool.imap_unordered(partial(gather_range, workload, source), line_ranges(source, workers))
        write_pairs(merged(workload, parts).items(), Path(sys.argv[3], "part-0"))
else:
    import aiomr

    job = aiomr.Job(by_product, aiomr.Sum())
