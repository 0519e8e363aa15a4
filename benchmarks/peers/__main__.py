"""python -m benchmarks.peers MODULE[:VARIANT] WORKERS WORKLOAD INPUT OUTPUT: print the job's seconds, and memory."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.harness import worker_processes
from benchmarks.memory import peak_rss

contender, workers, workload, source, output = sys.argv[1:]
module, *variant = contender.split(":")
with import_module(f"benchmarks.peers.{module}").started(int(workers), *variant) as run:
    start = time.perf_counter()
    run(workload, Path(source), Path(output))
    seconds = time.perf_counter() - start
    peaks = [peak_rss(worker.pid) for worker in worker_processes()]
print(json.dumps({"seconds": seconds, "parent": peak_rss(), "worker": max(peaks, default=0)}))
