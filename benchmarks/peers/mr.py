"""mrjob's local runner. It has no lasting engine: each of its tasks runs this file."""

import os
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from mrjob.job import MRJob
from mrjob.protocol import JSONProtocol, TextProtocol, TextValueProtocol
from mrjob.step import MRStep

from benchmarks.workloads import WORKLOADS, line_of


class Benchmark(MRJob):
    OUTPUT_PROTOCOL = TextValueProtocol

    def configure_args(self):
        super().configure_args()
        self.add_passthru_arg("--workload")

    def internal_protocol(self):
        return TextProtocol() if self.options.workload == "sort" else JSONProtocol()

    def steps(self):
        _, mapper, merge, finish = WORKLOADS[self.options.workload]

        def combiner(key, values):
            yield key, reduce(merge, values)

        def reducer(key, values):
            key = tuple(key) if type(key) is list else key
            for value in [finish(reduce(merge, values) if merge else values)] if finish else values:
                yield None, line_of((key, value))

        combining = {"combiner": combiner} if merge else {}
        return [MRStep(mapper=lambda _, line: mapper(line), reducer=reducer, **combining)]


@contextmanager
def started(workers):
    def run(name, source, output):
        local = ["-r", "local", "--no-conf", "--no-bootstrap-mrjob", "--num-cores", str(workers)]
        with Benchmark([*local, "--workload", name, "--output-dir", str(output), str(source)]).make_runner() as runner:
            runner.run()

    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    yield run


if __name__ == "__main__":
    Benchmark.run()
