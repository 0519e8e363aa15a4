"""Timing and tables. The machine may be noisy, so contenders take turns and medians are quoted."""

import argparse
import os
import statistics
import time
from contextlib import suppress

import psutil

# One slows Python scripts that print, and the other slows every import.
for name in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)

WORKERS = 2


def arguments(description, **extra):
    """--scale and --repeats, which names to run, and an option with a default for each keyword (False: a flag)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="run just these cases")
    for name, default in ({"scale": 1.0, "repeats": 3} | extra).items():
        if default is False:
            parser.add_argument(f"--{name}", action="store_true")
        else:
            parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser.parse_args()


def seconds(work, *args, **options):
    start = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - start


def alternate(contenders, repeats):
    """The median seconds of each contender: a function that does one run, and returns the seconds that it took."""
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            times[name].append(run())
    return {name: statistics.median(taken) for name, taken in times.items()}


def worker_processes():
    """The workers of this process's pools: its children, with each template process replaced by its forks."""
    workers = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):  # it has just ended
            is_template = any("aiomr.worker.template" in word for word in child.cmdline())
            workers += child.children() if is_template else [child]
    return workers


def table(header, rows):
    """Print a Markdown table."""
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |")
    print(flush=True)
