"""The six headline workloads: the user functions that every contender but DuckDB calls."""

import json
import operator
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

SESSION_GAP = 1800


def words(line):
    for word in line.split():
        yield word, 1


def bigrams(line):
    tokens = line.split()
    for bigram in zip(tokens, tokens[1:]):  # noqa: RUF007 - as users write it
        yield bigram, 1


def temperature_and_one(line):
    station, degrees = line.split(";")
    yield station, (float(degrees), 1)


def temperature(line):
    station, degrees = line.split(";")
    yield station, float(degrees)


def key_and_rest(line):
    key, rest = line.rstrip("\n").split("\t", 1)
    yield key, rest


def visit(line):
    event = json.loads(line)
    yield event["user"], event["ts"]


def add_fields(a, b):
    return a[0] + b[0], a[1] + b[1]


def quotient(total_and_count):
    return total_and_count[0] / total_and_count[1]


def itself(value):
    return value


def sessions(times):
    return 1 + sum(later - earlier > SESSION_GAP for earlier, later in pairwise(sorted(times)))


class Workload(NamedTuple):
    """`finish` gets the merged value if there is a `merge`, and else a list of values. A sort has neither."""

    input: str
    mapper: Callable
    merge: Callable | None = None
    finish: Callable | None = None


WORKLOADS = {
    "wordcount": Workload("text.txt", words, operator.add, itself),
    "bigrams": Workload("text.txt", bigrams, operator.add, itself),
    "mean": Workload("readings.txt", temperature_and_one, add_fields, quotient),
    "median": Workload("readings.txt", temperature, None, statistics.median),
    "sort": Workload("records.tsv", key_and_rest),
    "sessions": Workload("clicks.jsonl", visit, None, sessions),
}


def line_of(pair):
    key, value = pair
    return f"{' '.join(key) if type(key) is tuple else key}\t{value}"


def write_pairs(pairs, path):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(line_of(pair) + "\n" for pair in pairs)


def write_plain(pairs, path):
    """Write pairs whose keys are not tuples."""
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{key}\t{value}\n" for key, value in pairs)
