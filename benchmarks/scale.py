"""Time and memory as a sort grows, and the coordinator's cost as tasks grow in number. `10GB` adds a 10 GB sort."""

import os
import shutil
import statistics
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, arguments, table, worker_processes
from benchmarks.memory import peak_rss
from benchmarks.peers.ours import JOBS
from benchmarks.workloads import WORKLOADS

MEMORY = "128MiB"
LINE = 100  # bytes


def checksum(paths, *, must_be_sorted=False):
    """The number of lines, and a sum of their CRCs that their order does not change."""
    count, total, last = 0, 0, b""
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(LINE * 50_000):
                lines = block.splitlines()
                count, total = count + len(lines), total + sum(map(zlib.crc32, lines))
                if must_be_sorted:
                    keys = np.frombuffer(block, [("key", "S10"), ("rest", "S90")])["key"]
                    assert last <= keys[0] and (keys[:-1] <= keys[1:]).all(), "the output is not sorted"
                    last = keys[-1]
    return count, total


def folder_bytes(folder):
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def run_once(name, scale, *, check):
    """Seconds, the peak RSS of a worker and of the coordinator, peak scratch in GB, and extra merge passes."""
    source, sizes, done = data.made(WORKLOADS[name].input, scale), [0], threading.Event()

    def watch():
        while not done.wait(0.1):
            sizes.append(folder_bytes(folder / "scratch"))

    folder = Path(tempfile.mkdtemp(dir=data.FOLDER))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making and checking data
    try:
        with aiomr.Pool(workers=WORKERS, worker_memory=MEMORY, scratch=folder / "scratch") as pool:
            threading.Thread(target=watch).start()
            start = time.perf_counter()
            result = pool.run_sync(JOBS["aggregators"][name], source, output=folder / "out")
            taken, worker = time.perf_counter() - start, max(peak_rss(c.pid) for c in worker_processes())
        measured = taken, worker, peak_rss(), max(sizes) / 1e9, result.stats.merge_passes
        if check and name == "sort":
            assert checksum(sorted((folder / "out").glob("part-*")), must_be_sorted=True) == checksum([source])
        return measured
    finally:
        done.set()
        shutil.rmtree(folder)


def growth(names, scales, repeats):
    rows = []
    for name in names:
        runs = {scale: [] for scale in scales}
        for repeat in range(repeats):
            for scale in scales:
                runs[scale].append(run_once(name, scale, check=repeat == 0))
        times = {scale: statistics.median(run[0] for run in runs[scale]) for scale in scales}
        for scale in scales:
            size = data.made(WORKLOADS[name].input, scale).stat().st_size / 1e9
            peaks = [max(column) for column in list(zip(*runs[scale]))[1:]]
            rows.append([name, size, times[scale], times[scale] / times[scales[0]], *peaks])
    header = ["", "input, GB", "seconds", "growth", "worker, MB", "coordinator, MB", "scratch, GB", "merge passes"]
    table(header, rows)


def many_tasks(counts):
    rows = []
    with tempfile.TemporaryDirectory() as folder, aiomr.Pool(workers=WORKERS) as pool:
        for count in counts:
            Path(folder, "in").write_text("a\n" * count)
            cpu, start = time.process_time(), time.perf_counter()
            result = pool.run_sync(JOBS["aggregators"]["wordcount"], Path(folder, "in"), split_size=2)
            cpu, taken = time.process_time() - cpu, time.perf_counter() - start
            assert result.to_dict() == {"a": count} and result.stats.map_tasks == count
            rows.append(
                [f"{count:,}", taken, round(1e6 * cpu / count), round(psutil.Process().memory_info().rss / 1e6)]
            )
    table(["map tasks", "seconds", "coordinator CPU per task, µs", "coordinator, MB"], rows)


def main():
    options = arguments(__doc__)
    wanted = options.only or ["growth", "tasks"]
    if "growth" in wanted:
        growth(["sort", "wordcount", "median"], [options.scale, 10 * options.scale], options.repeats)
    if "10GB" in wanted:
        growth(["sort"], [50 * options.scale], 1)
    if "tasks" in wanted:
        many_tasks([int(count * options.scale) for count in (1000, 10_000, 100_000)])


if __name__ == "__main__":
    main()
