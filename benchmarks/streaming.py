"""`aiomr streaming` beside a shell pipeline and mrjob, all running the same scripts. Start-up is included.

python -m benchmarks.streaming [awk] [python] [combiner] [distinct] [addresses] [small]
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import data
from benchmarks.breadth_cases import sales
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table

AWK_MAPPER = r"""awk '{ for (i = 1; i <= NF; i++) print $i "\t1" }'"""
AWK_REDUCER = (
    r"""awk -F '\t' '$1 "" != key { if (NR > 1) print key "\t" n; key = $1 ""; n = 0 } { n += $2 } """
    r"""END { if (NR) print key "\t" n }'"""
)
# It prints a customer, an amount and the order's number, so no line comes twice.
AWK_SALES_MAPPER = r"""awk -F, '{ print $2 "\t" $5 "\t" $1 }'"""
PYTHON_MAPPER = r"""
import sys
write = sys.stdout.buffer.write
for line in sys.stdin.buffer:
    for word in line.split():
        write(word + b"\t1\n")
"""
PYTHON_REDUCER = r"""
import sys
write = sys.stdout.buffer.write
current, total = None, 0
for line in sys.stdin.buffer:
    word, count = line.split(b"\t")
    if word != current:
        if total:
            write(b"%s\t%d\n" % (current, total))
        current, total = word, 0
    total += int(count)
if total:
    write(b"%s\t%d\n" % (current, total))
"""
MRJOB = """
from mrjob.job import MRJob
from mrjob.protocol import TextValueProtocol
from mrjob.step import MRStep

class Peer(MRJob):
    OUTPUT_PROTOCOL = TextValueProtocol

    def steps(self):
        return [MRStep(mapper_cmd={mapper!r}, reducer_cmd={reducer!r})]

if __name__ == "__main__":
    Peer.run()
"""
# `python -m aiomr`, but with plain commands in place of those that count a mapper's repeated lines.
WITHOUT_COUNTING = """
import runpy
from aiomr.hadoop import translation
assert translation.CountingMapper and translation.RepeatingReducer
translation.CountingMapper = translation.RepeatingReducer = translation.Command
runpy.run_module("aiomr", run_name="__main__")
"""
SORT = f"sort --parallel={WORKERS} -S 1G"
ENVIRONMENT = os.environ | {"LC_ALL": "C", "PYTHONPATH": str(Path(__file__).parent.parent.absolute())}


def addresses(scale, rng):
    """2 million IPv4 addresses."""
    for count in data.rounds(2_000_000 * scale):
        yield "".join("{}.{}.{}.{}\n".format(*row) for row in rng.integers(256, size=(count, 4)).tolist()).encode()


# Each of these gives a command that writes parts to the folder "out".


def streaming(path, *options):
    return [
        sys.executable,
        "-m",
        "aiomr",
        "streaming",
        *options,
        "-input",
        path,
        "-output",
        "out",
        f"-w{WORKERS}",
        "-q",
    ]


def map_and_reduce(path, mapper, reducer, *options):
    return streaming(path, "-mapper", mapper, "-reducer", reducer, "-numReduceTasks", WORKERS, *options)


def with_and_without_counting(command):
    python, _, _, *rest = command
    return {"aiomr": command, "aiomr, repeats not counted": [python, "-c", WITHOUT_COUNTING, *rest]}


def shell(path, first, *rest):
    pipeline = " | ".join([f'{first} < "$1"', *rest])
    return ["bash", "-o", "pipefail", "-c", f"mkdir out; {pipeline} > out/part-0", "shell", path]


def mrjob(path, folder):
    (script := folder / "peer.py").write_text(MRJOB.format(mapper=AWK_MAPPER, reducer=AWK_REDUCER))
    options = ["-r", "local", "--no-conf", "--no-bootstrap-mrjob", "--num-cores", WORKERS, "-q"]
    return [sys.executable, script, *options, "--output-dir", "out", path]


def awk_case(text, folder):
    return {
        **with_and_without_counting(map_and_reduce(text, AWK_MAPPER, AWK_REDUCER)),
        "awk, sort, awk": shell(text, AWK_MAPPER, SORT, AWK_REDUCER),
        "mrjob": mrjob(text, folder),
    }


def python_scripts(folder):
    for name, source in (("mapper.py", PYTHON_MAPPER), ("reducer.py", PYTHON_REDUCER)):
        (folder / name).write_text(source)
        yield shlex.join([sys.executable, str(folder / name)])


def python_case(text, folder):
    mapper, reducer = python_scripts(folder)
    return {
        **with_and_without_counting(map_and_reduce(text, mapper, reducer)),
        "python, sort, python": shell(text, mapper, SORT, reducer),
    }


def combiner_case(text, folder):
    return {
        **with_and_without_counting(map_and_reduce(text, AWK_MAPPER, AWK_REDUCER, "-combiner", AWK_REDUCER)),
        "aiomr, no combiner": map_and_reduce(text, AWK_MAPPER, AWK_REDUCER),
    }


def distinct_case(path, folder):
    """Each customer's total, from lines that never repeat."""
    return {
        **with_and_without_counting(map_and_reduce(path, AWK_SALES_MAPPER, AWK_REDUCER)),
        "awk, sort, awk": shell(path, AWK_SALES_MAPPER, SORT, AWK_REDUCER),
    }


def addresses_case(path, folder):
    """Both break ties by the whole line, and both write one sorted file."""
    properties = [
        "mapreduce.job.output.key.comparator.class=org.apache.hadoop.mapred.lib.KeyFieldBasedComparator",
        "mapreduce.partition.keycomparator.options=-k2,2n -k3,3nr",
        "mapreduce.map.output.key.field.separator=.",
        f"mapreduce.job.maps={WORKERS}",
    ]
    return {
        "aiomr": streaming(path, *(f"-D{each}" for each in properties), "-mapper", "cat"),
        "GNU sort": shell(path, f"{SORT} -t . -k2,2n -k3,3nr"),
    }


def small_case(text, folder):
    with text.open("rb") as file:
        (path := folder / "ten-lines.txt").write_bytes(b"".join(islice(file, 10)))
    return awk_case(path, folder)


CASES = {
    "awk": awk_case,
    "python": python_case,
    "combiner": combiner_case,
    "distinct": distinct_case,
    "addresses": addresses_case,
    "small": small_case,
}
INPUTS = {"distinct": ("sales.csv", sales), "addresses": ("addresses.txt", addresses)}


def timed(command, folder, digests, *, ordered):
    """Run a command, and note a digest of its output."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    taken = seconds(subprocess.run, list(map(str, command)), cwd=folder, env=ENVIRONMENT, check=True)
    output = b"".join(part.read_bytes() for part in sorted(folder.glob("out/part-*")))
    output = output.replace(b"\t\n", b"\n")  # Streaming gives a tab to a line that has none
    assert output, f"{command} wrote nothing"
    digests.add(hashlib.sha256(output if ordered else b"\n".join(sorted(output.split(b"\n")))).digest())
    return taken


def main():
    given, rows = arguments(__doc__, without=""), []
    left_out = [word for word in given.without.split(",") if word]
    for name in given.only or CASES:
        is_sort = name == "addresses"
        file, maker = INPUTS.get(name, ("text.txt", None))
        path = data.made(file, given.scale, maker)
        with tempfile.TemporaryDirectory() as temporary:
            folder, digests = Path(temporary), set()
            commands = CASES[name](path.absolute(), folder)
            commands = {who: each for who, each in commands.items() if not any(word in who for word in left_out)}
            runs = {who: partial(timed, each, folder, digests, ordered=is_sort) for who, each in commands.items()}
            medians = alternate(runs, given.repeats)
        assert len(digests) == 1, f"the outputs of {name} differ"
        rows += [[name, who, taken, taken / medians["aiomr"]] for who, taken in medians.items()]
    table(["case", "contender", "seconds", "times aiomr's"], rows)


if __name__ == "__main__":
    main()
