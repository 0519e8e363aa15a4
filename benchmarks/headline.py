"""The six workloads on aiomr and on every peer, side by side. Needs the `bench` extra, and Java for PySpark."""

import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks import data
from benchmarks.harness import WORKERS, arguments, table
from benchmarks.peers.ours import JOBS
from benchmarks.workloads import WORKLOADS

CONTENDERS = {
    "aiomr": ("ours:own", WORKERS),
    "aiomr, built-in aggregators": ("ours:aggregators", WORKERS),
    "aiomr, no inlining": ("ours:uninlined", WORKERS),
    "aiomr, generator reducers": ("ours:generators", WORKERS),
    "aiomr, batch mappers": ("ours:batches", WORKERS),
    "one-process loop": ("loop", 1),
    "hand-written Pool": ("pool", WORKERS),
    "PySpark": ("spark", WORKERS),
    "Dask bag": ("bag", WORKERS),
    "mrjob": ("mr", WORKERS),
    "DuckDB": ("duck", WORKERS),
    "floor: the mapper alone": ("pool:floor", WORKERS),
    "aiomr, one worker": ("ours:own", 1),
    "floor, one worker": ("pool:floor", 1),
}
FRAMEWORKS = ("PySpark", "Dask bag", "mrjob")


def digest(name, output):
    """Equal for outputs that hold the same pairs. A sort's parts must also be in order."""
    lines = [line for part in sorted(output.glob("part-*")) for line in part.read_bytes().splitlines()]
    if name == "sort":
        assert all(a[:10] <= b[:10] for a, b in pairwise(lines)), "the output is not sorted"
    elif name == "bigrams":
        lines = [line.replace(b"\t", b" ") for line in lines]
    elif name in ("mean", "median"):  # sums differ in their last digits; the offset keeps them off rounding ties
        lines = [b"%s %.6f" % (key, float(value) + 2.718e-8) for key, value in map(bytes.split, lines)]
    return len(lines), hashlib.sha256(b"\n".join(sorted(lines))).hexdigest()


def measure(contender, name, source, *, check):
    """One run in a fresh process, timed from when its engine has started."""
    module, workers = CONTENDERS[contender]
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "benchmarks.peers", module, str(workers), name, source.resolve(), output]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
        if done.returncode:
            raise SystemExit(f"{contender} failed on {name} (leave it out with --without):\n{done.stderr[-2000:]}")
        found = json.loads(done.stdout.splitlines()[-1])
        return found | {"digest": digest(name, Path(output)) if check and "floor" not in contender else None}


def main():
    options = arguments(__doc__, without="")
    names = options.only or list(WORKLOADS)
    contenders = [each for each in CONTENDERS if not any(w and w in each for w in options.without.split(","))]
    runs = defaultdict(list)
    for name in names:
        source = data.made(WORKLOADS[name].input, options.scale)
        taking_part = [each for each in contenders if "batch" not in each or name in JOBS["batches"]]
        for repeat in range(options.repeats):
            for contender in taking_part:
                runs[contender, name].append(measure(contender, name, source, check=repeat == 0))
        digests = {each: runs[each, name][0]["digest"] for each in taking_part if "floor" not in each}
        assert len(set(digests.values())) == 1, f"the outputs of {name} differ: {digests}"
        print(f"{name}: all outputs agree", file=sys.stderr)
    report({key: statistics.median(run["seconds"] for run in found) for key, found in runs.items()}, contenders, names)
    ours = [each for each in contenders if each.startswith("aiomr")]
    table(
        ["Peak RSS, MB", *names],
        [
            [label, *(max(run[who] for each in ours for run in runs.get((each, name), ())) for name in names)]
            for label, who in (("a worker", "worker"), ("the coordinator", "parent"))
        ],
    )


def report(seconds, contenders, names):
    table(["Seconds", *names], [[each, *(seconds.get((each, name), "") for name in names)] for each in contenders])

    def gain(two, one):
        return lambda t: t[one] / t[two]

    def best_framework(t):
        return min(t[each] for each in FRAMEWORKS)

    ratios = {
        "Pool / aiomr": gain("aiomr", "hand-written Pool"),
        "Pool / aiomr with aggregators": gain("aiomr, built-in aggregators", "hand-written Pool"),
        "Pool / aiomr without inlining": gain("aiomr, no inlining", "hand-written Pool"),
        "Pool / aiomr with generators": gain("aiomr, generator reducers", "hand-written Pool"),
        "best framework / aiomr": lambda t: best_framework(t) / t["aiomr"],
        "best framework / aiomr with generators": lambda t: best_framework(t) / t["aiomr, generator reducers"],
        "loop / aiomr": gain("aiomr", "one-process loop"),
        "aiomr with batches / DuckDB": gain("DuckDB", "aiomr, batch mappers"),
        "aiomr / floor": gain("floor: the mapper alone", "aiomr"),
        "aiomr's gain from two workers / the floor's": lambda t: (
            gain("aiomr", "aiomr, one worker")(t) / gain("floor: the mapper alone", "floor, one worker")(t)
        ),
    }
    rows = []
    for label, ratio in ratios.items():
        found = {}
        for name in names:
            try:
                found[name] = ratio({each: time for (each, workload), time in seconds.items() if workload == name})
            except KeyError:  # one of the two did not take part
                continue
        if found:
            rows.append([label, *(found.get(name, "") for name in names), statistics.geometric_mean(found.values())])
    table(["Ratio", *names, "geometric mean"], rows)


if __name__ == "__main__":
    main()
