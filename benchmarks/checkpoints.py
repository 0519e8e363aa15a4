"""What a checkpoint costs when nothing goes wrong, and what it saves when the host is killed.

python -m benchmarks.checkpoints [cost] [crash] [--seconds 60]

The target for the first is 1.05 times the time without. The second kills a job of about --seconds when five sixths of
its time have passed. Its target is a second run of at most 25 s, for a job of 60 s.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.peers.ours import JOBS

# Each task is as long as the whole job, which is the hardest case: only its slices can be saved.
LONG_JOB = """
import sys, time, aiomr

def work(number):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    yield number % 100, 1

records, workers = map(int, sys.argv[1:])
result = aiomr.run_sync(aiomr.Job(work, aiomr.Sum()), aiomr.items(range(records)), workers=workers, checkpoint="saved")
assert sum(result.to_dict().values()) == records
"""


def to_new_folder(pool, job, source, output, **settings):
    taken = seconds(pool.run_sync, job, source, output=output, **settings)
    shutil.rmtree(output)
    return taken


def cost(options):
    rows = []
    with aiomr.Pool(workers=WORKERS) as pool, tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        for name, source, scale in [("wordcount", "text.txt", 2), ("sort", "records.tsv", 3)]:
            path = data.made(source, scale * options.scale)
            run = partial(to_new_folder, pool, JOBS["generators"][name], path, Path(folder, "out"))
            run()
            times = alternate({"plain": run, "kept": partial(run, checkpoint=Path(folder, "saved"))}, options.repeats)
            rows.append([name, times["plain"], times["kept"], times["kept"] / times["plain"]])
    table(["job", "without, s", "with a checkpoint, s", "ratio"], rows)


def crash(options):
    command = [sys.executable, "-c", LONG_JOB, str(int(options.seconds * 100 * WORKERS)), str(WORKERS)]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(seconds, subprocess.check_call, command, cwd=folder)
        whole = run()
        with subprocess.Popen(command, cwd=folder) as host:
            time.sleep(whole * 5 / 6)
            host.kill()
        table(["whole job, s", "killed at, s", "second run, s"], [[whole, whole * 5 / 6, run()]])


if __name__ == "__main__":
    options = arguments(__doc__, seconds=60.0)
    data.FOLDER.mkdir(parents=True, exist_ok=True)
    for case in (cost, crash):
        if case.__name__ in (options.only or [case.__name__]):
            case(options)
