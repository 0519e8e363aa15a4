"""python -m benchmarks.peers MODULE[:VARIANT] WORKERS WORKLOAD INPUT OUTPUT: print the job's seconds, and memory."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil

from benchmarks.memory import peak_rss

contender, workers, workload, source, output = sys.argv[1:]
module, *variant = contender.split(":")
with import_module(f"benchmarks.peers.{module}").started(int(workers), *variant) as run:
    start = time.perf_counter()
    run(workload, Path(source), Path(output))
    seconds = time.perf_counter() - start
    children = [peak_rss(child.pid) for child in psutil.Process().children()]
print(json.dumps({"seconds": seconds, "parent": peak_rss(), "worker": max(children, default=0)}))
