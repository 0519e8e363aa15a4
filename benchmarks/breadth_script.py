"""One job as a user would start it from the shell: `aiomr run` takes `job`, and run as a script it uses a Pool."""

import sys
from functools import partial


def by_product(line):
    _, customer, product, _, amount = line.split(",")
    yield f"{product}/{customer[-2:]}", float(amount)


if __name__ == "__main__":
    import operator
    from pathlib import Path

    from benchmarks.peers.pool import ExpertPool
    from benchmarks.workloads import Workload, itself, write_plain

    with ExpertPool(int(sys.argv[2])) as pool:
        pool.run(
            Workload("", by_product, operator.add, itself), Path(sys.argv[1]), Path(sys.argv[3]), write=write_plain
        )
else:
    import aiomr

    job = aiomr.Job(by_product, aiomr.Sum())
    uninlined = aiomr.Job(partial(by_product), aiomr.Sum())
