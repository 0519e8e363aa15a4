"""Many kinds of job, each beside a hand-written multiprocessing.Pool, at 1,000 records and at 2 million.

--quick leaves out the columns for 1,000 records and for no inlining.
"""

import asyncio
import csv
import io
import json
import operator
import pickle
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import fastavro
import pyarrow.parquet as pq

import aiomr
from benchmarks import breadth_cases as cases
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.peers.loop import gather
from benchmarks.peers.ours import without_inlining
from benchmarks.peers.pool import ExpertPool, by_range, dump, line_ranges, lines_in, merge_and_write, merged, range_cuts
from benchmarks.workloads import Workload, itself, write_plain

OURS, UNINLINED, THEIRS = "aiomr", "no inlining", "Pool"
COLUMNS = ["order", "customer", "product", "day", "amount"]
BY_CUSTOMER = Workload("sales.csv", cases.by_customer, operator.add, itself)


def packed(value):
    dump(value, buffer := io.BytesIO())
    return buffer.getvalue()


def gather_packed(lines):
    return packed(gather(BY_CUSTOMER, pickle.loads(lines)))


def map_to_file(source, output, span):
    with open(output / f"part-{span[0]:012}", "w") as file:
        file.writelines(
            f"{key}\t{value}\n" for line in lines_in(source, span) for key, value in cases.large_sales(line)
        )


def join_to_file(source, homes, output, span):
    """Each worker loads the smaller table, so nothing is sent between processes."""
    cities = {key: city for line in homes.read_text().splitlines() for key, city in cases.home(line)}
    pairs = (pair for line in lines_in(source, span) for pair in cases.by_customer(line))
    with open(output / f"part-{span[0]:012}", "w") as file:
        file.writelines(f"{key}\t{cities[key]}\t{amount}\n" for key, amount in pairs if key in cities)


def gather_async(source, span):
    async def lane(lines, totals):
        for line in lines:
            for key, value in await cases.by_customer_later(line):
                totals[key] = totals.get(key, 0) + value

    async def lanes():
        lines, totals = lines_in(source, span), {}
        await asyncio.gather(*(lane(lines, totals) for _ in range(32)))
        return totals

    return asyncio.run(lanes())


def by_row(row):
    yield row["customer"], float(row["amount"])


def by_pair(pair):
    yield pair


BY_ROW = Workload("", by_row, operator.add, itself)
BY_PAIR = Workload("", by_pair, operator.add, itself)
AWK_MAPPER = ["awk", "-F,", '{ print $2 "\\t" $5 }']
AWK_REDUCER = ["awk", '{ total[$1] += $2 } END { for (key in total) print key "\\t" total[key] }']


def sequence_pairs(path):
    """Of an uncompressed SequenceFile of longs and doubles."""
    content, record = path.read_bytes(), struct.Struct(">iiqd")
    at = content.index(b"DoubleWritable") + len(b"DoubleWritable") + 22
    while at < len(content):
        if content[at] == 0xFF:  # a sync marker
            at += 20
        else:
            yield record.unpack_from(content, at)[2:]
            at += record.size


def awk_and_sort(source, span):
    with source.open("rb") as file:
        file.seek(span[0])
        printed = subprocess.run(AWK_MAPPER, input=file.read(span[1] - span[0]), stdout=subprocess.PIPE, check=True)
    return sorted(printed.stdout.splitlines(keepends=True))


def merge_and_awk(shares, path):
    with path.open("wb") as file:
        subprocess.run(AWK_REDUCER, input=b"".join(sorted(chain.from_iterable(shares))), stdout=file, check=True)


def customer_as_printed(line):
    yield line.split(",")[1].encode(), None


def gather_rows(kind, path):
    """One file of a folder that has one for each worker."""
    if kind == "sequencefile":
        return gather(BY_PAIR, sequence_pairs(path))
    with open(path, "rb" if kind in ("parquet", "avro") else "r") as file:
        if kind == "parquet":
            return gather(BY_ROW, chain.from_iterable(b.to_pylist() for b in pq.ParquetFile(file).iter_batches(4096)))
        rows = {"csv": csv.DictReader, "jsonl": partial(map, json.loads), "avro": fastavro.reader}[kind](file)
        return gather(BY_ROW, rows)


def split_row(line):
    order, customer, product, day, amount = line.split(",")
    yield (int(order), int(customer), int(product), day), float(amount)


class Bench:
    """Each method gives the contenders of a case, by name. They write to a folder, or return a dict."""

    def __init__(self, ours, theirs, scale):
        self.ours, self.theirs, self.scale = ours, theirs, scale
        self.sales = self.input("sales.csv")
        self.spans = line_ranges(self.sales, WORKERS)

    def input(self, name):
        return data.made(name, self.scale, cases.MAKERS[name])

    def contenders(self, job, by_hand, source=None, **options):
        def run(job, output):
            self.ours.run_sync(job, source or self.sales, output=output, overwrite=True, **options)

        return {OURS: partial(run, job), UNINLINED: partial(run, without_inlining(job)), THEIRS: by_hand}

    def summed_by_hand(self, task, pieces):
        return partial(self.theirs.shuffle, task, pieces, partial(merge_and_write, BY_CUSTOMER, write_plain))

    def shuffled(self, case):
        source = self.input(case.by_hand.input)
        by_hand = partial(self.theirs.run, case.by_hand, source, **{"write": write_plain} | case.hand_options)
        return self.contenders(case.job, by_hand, source, **case.options)

    def map_only(self):
        return self.contenders(
            aiomr.Job(cases.large_sales),
            lambda output: self.theirs.map(partial(map_to_file, self.sales, output), self.spans),
        )

    def join(self):
        homes = self.input("customers.csv")
        return self.contenders(
            aiomr.Job({"homes": cases.home, "sales": cases.by_customer}, aiomr.Join()),
            lambda output: self.theirs.map(partial(join_to_file, self.sales, homes, output), self.spans),
            {"homes": homes, "sales": self.sales},
        )

    def in_memory(self):
        lines, job = self.sales.read_text().splitlines(), aiomr.Job(cases.by_customer, aiomr.Sum())
        share = -(-len(lines) // WORKERS)

        def run(job, _):
            return self.ours.run_sync(job, aiomr.items(lines)).to_dict()

        def by_hand(_):
            # The parent has to build the one dict in any case, so a shuffle would only add a round of pickling.
            shares = (packed(lines[at : at + share]) for at in range(0, len(lines), share))
            return merged(BY_CUSTOMER, map(pickle.loads, self.theirs.processes.imap_unordered(gather_packed, shares)))

        return {OURS: partial(run, job), UNINLINED: partial(run, without_inlining(job)), THEIRS: by_hand}

    def asynchronous(self):
        by_hand = self.summed_by_hand(partial(gather_async, self.sales), self.spans)
        return self.contenders(aiomr.Job(cases.by_customer_later, aiomr.Sum()), by_hand)

    def in_format(self, kind, mapper, converter, **options):
        """Sum the sales from a folder in some format, which the mapper `converter` fills on first use."""
        folder, form = self.sales.with_name(f"sales-{kind}"), getattr(aiomr, kind)
        if not folder.exists():
            self.ours.run_sync(aiomr.Job(converter), self.sales, output=form(folder, **options), speculation=False)
        by_hand = self.summed_by_hand(partial(gather_rows, kind), sorted(folder.glob("part-*")))
        return self.contenders(aiomr.Job(mapper, aiomr.Sum()), by_hand, form(folder))

    def streaming(self):
        def by_hand(output):
            divide = partial(by_range, range_cuts(customer_as_printed, self.sales, WORKERS), key=None)
            self.theirs.shuffle(partial(awk_and_sort, self.sales), self.spans, merge_and_awk, output, divide=divide)

        return self.contenders(aiomr.Job(aiomr.Command(AWK_MAPPER), aiomr.Command(AWK_REDUCER)), by_hand)

    def command_line(self):
        """Whole processes, start-up included."""

        def run(*command):
            return lambda output: subprocess.run([sys.executable, "-m", *command, output], check=True)

        script = Path(__file__).with_name("breadth_script.py")
        rest = [self.sales, "-q", "--overwrite", f"--workers={WORKERS}", "-o"]
        return {
            OURS: run("aiomr", "run", f"{script}:job", *rest),
            UNINLINED: run("aiomr", "run", f"{script}:uninlined", *rest),
            THEIRS: run("benchmarks.breadth_script", self.sales, str(WORKERS)),
        }

    def all(self):
        for name, case in cases.CASES.items():
            yield name, partial(self.shuffled, case)
        yield from {"join": self.join, "map-only": self.map_only, "async mapper": self.asynchronous}.items()
        yield "a list in, a dict out", self.in_memory
        for kind in ("csv", "jsonl", "parquet", "avro"):
            yield kind, partial(self.in_format, kind, by_row, split_row, columns=COLUMNS)
        yield "sequencefile", partial(self.in_format, "sequencefile", by_pair, cases.by_customer)
        yield "Streaming", self.streaming
        yield "the command line, from start to exit", self.command_line


def compare(contenders, names, repeats):
    """The median seconds of the named contenders, whose outputs must agree."""
    answers = {}

    def timed(name):
        output = Path(tempfile.mkdtemp())
        returned = []
        taken = seconds(lambda: returned.append(contenders[name](output)))
        if name not in answers:
            lines = [line for part in output.glob("part-*") for line in part.read_text().splitlines()]
            found = returned[0] if isinstance(returned[0], dict) else sorted(lines)
            answers[name] = len(found), hash(frozenset(found.items()) if isinstance(found, dict) else tuple(found))
        shutil.rmtree(output)
        return taken

    times = alternate({name: partial(timed, name) for name in names}, repeats)
    assert len(set(answers.values())) == 1 and answers[OURS][0], f"the outputs differ: {answers}"
    return times


def main():
    options, rows = arguments(__doc__, quick=False), {}
    styles = [OURS] if options.quick else [OURS, UNINLINED]
    with ExpertPool(WORKERS) as theirs, aiomr.Pool(workers=WORKERS) as ours:
        small, large = (dict(Bench(ours, theirs, scale).all()) for scale in (0.0005, options.scale))
        for name in large:
            if options.only and not any(part in name for part in options.only):
                continue
            row = rows[name] = {}
            if not options.quick:
                few = compare(small[name](), [OURS, THEIRS], 3 * options.repeats)
                row |= {f"1,000: {who}, ms": f"{1000 * taken:.1f}" for who, taken in few.items()}
            many = compare(large[name](), [*styles, THEIRS], options.repeats)
            row |= {f"{who}, s": taken for who, taken in many.items()}
            row |= {f"Pool / {who}": many[THEIRS] / many[who] for who in styles}
            print(f"{name}: {many[THEIRS] / many[OURS]:.2f}", file=sys.stderr)
    if not rows:
        raise SystemExit(f"No case matches. The cases are: {'; '.join(large)}")
    table(["", *row], [[name, *cells.values()] for name, cells in rows.items()])
    for who in styles:
        ratios = {name: cells[f"Pool / {who}"] for name, cells in rows.items()}
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"Pool / {who}: the geometric mean is {mean:.2f}, and the worst is {ratios[worst]:.2f} ({worst}).")


if __name__ == "__main__":
    main()
