"""One job with each way of reading and running it, from Python on a warm pool and from the shell.

The job keeps the lines of a text that mention water, in upper case. Its inputs have 100 lines, and 76 MB.
"""

import gzip
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import aiomr
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.interfaces_job import job


def in_python(pool, folder):
    def to_folder(name, **settings):
        pool.run_sync(job, name, output=folder / "out", **settings)

    def from_iterator():
        with open(folder / "text") as file:
            deque(pool.stream_sync(job, aiomr.items(line.rstrip("\n") for line in file)), 0)

    return {
        "a file to a folder": partial(to_folder, folder / "text"),
        "streamed, or printed": lambda: deque(pool.stream_sync(job, folder / "text"), 0),
        "from an iterator, or a pipe": from_iterator,
        "one gzip file": partial(to_folder, folder / "text.gz"),
        "a file in a zip": partial(to_folder, f"zip://text::{folder}/text.zip"),
        "with a checkpoint": partial(to_folder, folder / "text", checkpoint=folder / "saved"),
        "with a memory limit": partial(to_folder, folder / "text", memory_limit="1GiB"),
    }


def in_shell(folder):
    run = shlex.join([sys.executable, "-m", "aiomr", "run", f"{Path(__file__).with_name('interfaces_job.py')}", "-q"])
    run += f" -w {WORKERS}"
    commands = {
        "a file to a folder": f"{run} text -o out",
        "streamed, or printed": f"{run} text > printed",
        "from an iterator, or a pipe": f"cat text | {run} - > printed",
        "one gzip file": f"{run} text.gz -o out",
        "a file in a zip": f"{run} zip://text::text.zip -o out",
        "with a checkpoint": f"{run} text -o out --checkpoint saved",
        "with a memory limit": f"{run} text -o out --memory-limit 1GiB",
    }
    return {name: partial(subprocess.check_call, each, shell=True, cwd=folder) for name, each in commands.items()}


def timed(run, folder, expected):
    taken = seconds(run)
    if files := sorted(folder.glob("out/part-*")) or list(folder.glob("printed")):
        assert sum(file.read_bytes().count(b"\n") for file in files) == expected
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "printed").unlink(missing_ok=True)
    return taken


def main():
    options, columns = arguments(__doc__), {}
    with data.made("text.txt", options.scale).open("rb") as file:
        small = b"water\n" + b"".join(islice(file, 99))
        texts = {"small": small, "large": small + file.read()}
    with aiomr.Pool(workers=WORKERS) as pool:
        for size, text in texts.items():
            with tempfile.TemporaryDirectory() as name:
                ((folder := Path(name)) / "text").write_bytes(text)
                (folder / "text.gz").write_bytes(gzip.compress(text, 1))
                with zipfile.ZipFile(folder / "text.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    archive.writestr("text", text)
                expected = sum(b"water" in line for line in text.lower().split(b"\n"))
                for interface, ways in {"Python": in_python(pool, folder), "shell": in_shell(folder)}.items():
                    runs = {way: partial(timed, run, folder, expected) for way, run in ways.items()}
                    columns[f"{interface}, {size}"] = alternate(runs, options.repeats)
    rows = [[way, *(f"{1000 * column[way]:.0f}" for column in columns.values())] for way in runs]
    table(["Milliseconds", *columns], rows)


if __name__ == "__main__":
    main()
