"""Many kinds of job, each beside a hand-written multiprocessing.Pool, at 1,000 records and at 2 million."""

import asyncio
import csv
import json
import multiprocessing
import operator
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path

import fastavro
import pyarrow.parquet as pq

import aiomr
from benchmarks import breadth_cases as cases
from benchmarks import data
from benchmarks.harness import WORKERS, alternate, arguments, seconds, table
from benchmarks.peers.loop import finished, gather
from benchmarks.peers.pool import gather_range, line_ranges, lines_in, merged
from benchmarks.workloads import Workload, itself

COLUMNS = ["order", "customer", "product", "day", "amount"]
BY_CUSTOMER = Workload("sales.csv", cases.by_customer, operator.add, itself)


def line_of(key, value):
    key = "\t".join(map(str, key)) if type(key) is tuple else "" if key is None else key
    return f"{key}\t{value}\n"


def write(pairs, output, part_of=None):
    if not part_of:
        with open(output / "part-0", "w") as file:
            file.writelines(line_of(key, value) for key, value in pairs)
        return
    parts = defaultdict(list)
    for key, value in pairs:
        parts[part_of(key)].append(line_of(key, value))
    for number, lines in parts.items():
        (output / f"part-{number}").write_text("".join(lines))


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
    """Each method gives the two contenders of a case. They write to a folder, or return a dict."""

    def __init__(self, ours, theirs, scale):
        self.ours, self.theirs = ours, theirs
        self.sales = data.made("sales.csv", scale, cases.sales)
        self.homes = data.made("customers.csv", scale, cases.customers)
        self.spans = line_ranges(self.sales, WORKERS)

    def on_pool(self, job, source=None, **options):
        return lambda output: self.ours.run_sync(job, source or self.sales, output=output, overwrite=True, **options)

    def reduce_by_hand(self, workload, task, inputs):
        return finished(workload, merged(workload, self.theirs.imap_unordered(task, inputs)))

    def shuffled(self, case):
        def by_hand(output):
            pairs = self.reduce_by_hand(case.by_hand, partial(gather_range, case.by_hand, self.sales), self.spans)
            write(case.order(pairs) if case.order else pairs, output, case.part_of)

        return self.on_pool(case.job, **case.options), by_hand

    def map_only(self):
        return (
            self.on_pool(aiomr.Job(cases.large_sales)),
            lambda output: self.theirs.map(partial(map_to_file, self.sales, output), self.spans, 1),
        )

    def join(self):
        job = aiomr.Job({"homes": cases.home, "sales": cases.by_customer}, aiomr.Join())
        return (
            self.on_pool(job, {"homes": self.homes, "sales": self.sales}),
            lambda output: self.theirs.map(partial(join_to_file, self.sales, self.homes, output), self.spans, 1),
        )

    def in_memory(self):
        lines, job = self.sales.read_text().splitlines(), aiomr.Job(cases.by_customer, aiomr.Sum())
        share = -(-len(lines) // WORKERS)

        def by_hand(_):
            shares = [lines[at : at + share] for at in range(0, len(lines), share)]
            return merged(BY_CUSTOMER, self.theirs.imap_unordered(partial(gather, BY_CUSTOMER), shares))

        return lambda _: self.ours.run_sync(job, aiomr.items(lines)).to_dict(), by_hand

    def asynchronous(self):
        return (
            self.on_pool(aiomr.Job(cases.by_customer_later, aiomr.Sum())),
            lambda output: write(
                self.reduce_by_hand(BY_CUSTOMER, partial(gather_async, self.sales), self.spans), output
            ),
        )

    def table_format(self, kind):
        folder, reader = self.sales.with_name(f"sales-{kind}"), getattr(aiomr, kind)
        if not folder.exists():
            self.ours.run_sync(
                aiomr.Job(split_row), self.sales, output=reader(folder, columns=COLUMNS), speculation=False
            )
        parts = sorted(folder.glob("part-*"))
        return (
            self.on_pool(aiomr.Job(by_row, aiomr.Sum()), reader(folder)),
            lambda output: write(self.reduce_by_hand(BY_ROW, partial(gather_rows, kind), parts), output),
        )

    def sequence_file(self):
        folder = self.sales.with_name("sales-sequencefile")
        if not folder.exists():
            self.ours.run_sync(
                aiomr.Job(cases.by_customer), self.sales, output=aiomr.sequencefile(folder), speculation=False
            )
        parts = sorted(folder.glob("part-*"))
        return (
            self.on_pool(aiomr.Job(by_pair, aiomr.Sum()), aiomr.sequencefile(folder)),
            lambda output: write(self.reduce_by_hand(BY_PAIR, partial(gather_rows, "sequencefile"), parts), output),
        )

    def streaming(self):
        def by_hand(output):
            lines = sorted(chain.from_iterable(self.theirs.map(partial(awk_and_sort, self.sales), self.spans, 1)))
            with open(output / "part-0", "wb") as file:
                subprocess.run(AWK_REDUCER, input=b"".join(lines), stdout=file, check=True)

        return self.on_pool(aiomr.Job(aiomr.Command(AWK_MAPPER), aiomr.Command(AWK_REDUCER))), by_hand

    def command_line(self):
        """Whole processes, start-up included."""
        script = Path(__file__).with_name("breadth_script.py")
        ours = ["aiomr", "run", script, self.sales, "-q", "--overwrite", f"--workers={WORKERS}", "-o"]
        theirs = ["benchmarks.breadth_script", self.sales, str(WORKERS)]
        return [
            lambda out, c=command: subprocess.run([sys.executable, "-m", *c, out], check=True)
            for command in (ours, theirs)
        ]

    def all(self):
        for name, case in cases.CASES.items():
            yield name, partial(self.shuffled, case)
        yield from {"join": self.join, "map-only": self.map_only, "async mapper": self.asynchronous}.items()
        yield "a list in, a dict out", self.in_memory
        for kind in ("csv", "jsonl", "parquet", "avro"):
            yield kind, partial(self.table_format, kind)
        yield from {"sequencefile": self.sequence_file, "Streaming": self.streaming}.items()
        yield "the command line, from start to exit", self.command_line


def compare(contenders, repeats):
    answers = {}

    def timed(number):
        output = Path(tempfile.mkdtemp())
        returned = []
        taken = seconds(lambda: returned.append(contenders[number](output)))
        if number not in answers:
            lines = [line for part in output.glob("part-*") for line in part.read_text().splitlines()]
            found = returned[0] if isinstance(returned[0], dict) else sorted(lines)
            answers[number] = len(found), hash(frozenset(found.items()) if isinstance(found, dict) else tuple(found))
        shutil.rmtree(output)
        return taken

    ours, theirs = alternate({number: partial(timed, number) for number in (0, 1)}, repeats).values()
    assert answers[0] == answers[1] and answers[0][0], f"the outputs differ: {answers}"
    return ours, theirs


def main():
    options, rows = arguments(__doc__), []
    with multiprocessing.get_context("fork").Pool(WORKERS) as theirs, aiomr.Pool(workers=WORKERS) as ours:
        small, large = (dict(Bench(ours, theirs, scale).all()) for scale in (0.0005, options.scale))
        for name in large:
            if not options.only or any(part in name for part in options.only):
                few, many = compare(small[name](), 3 * options.repeats), compare(large[name](), options.repeats)
                rows.append([name, *(f"{1000 * each:.1f}" for each in few), *many, many[1] / many[0]])
                print(*rows[-1], file=sys.stderr)
    table(["", "1,000: aiomr, ms", "Pool, ms", "2 million: aiomr, s", "Pool, s", "Pool / aiomr"], rows)


if __name__ == "__main__":
    main()
