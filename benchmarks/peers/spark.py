"""PySpark's RDDs in local mode, with memory enough not to spill."""

import operator
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from pyspark import SparkConf, SparkContext

from benchmarks.workloads import WORKLOADS, itself, line_of

SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.hadoop.fs.local.block.size": str(1 << 30),  # one split for each worker
    "spark.hadoop.validateOutputSpecs": "false",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.worker.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


@contextmanager
def started(workers):
    def appended(values, value):
        values.append(value)
        return values

    def run(name, source, output):
        workload = WORKLOADS[name]
        pairs = spark.textFile(source.as_uri(), workers).flatMap(workload.mapper)
        if workload.merge:
            pairs = pairs.reduceByKey(workload.merge, workers).mapValues(workload.finish)
        elif workload.finish:  # quicker than groupByKey
            pairs = pairs.aggregateByKey([], appended, operator.iadd, workers).mapValues(workload.finish)
        else:
            pairs = pairs.sortByKey(numPartitions=workers)
        pairs.map(line_of).saveAsTextFile(output.as_uri())

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost", PYSPARK_PYTHON=sys.executable)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    with SparkContext(f"local[{workers}]", "benchmark", conf=SparkConf().setAll(SETTINGS.items())) as spark:
        spark.parallelize(range(workers), workers).map(itself).collect()  # starts its Python workers
        yield run
