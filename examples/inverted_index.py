"""For each word, the files that hold it.

    python examples/inverted_index.py [INPUT...]
    aiomr run examples/inverted_index.py:job INPUT...

`aiomr.context().path` tells the mapper which file its line is from. Dropping repeats early changes nothing, so
that is the combiner. `TotalOrder` makes the whole index alphabetical, and not just each part of it.
"""

import re
import sys
from pathlib import Path

import aiomr

SAMPLE = Path(__file__).with_name("documents")


def occurrences(line):
    path = aiomr.context().path
    for word in re.findall(r"\w+", line.lower()):
        yield word, path


def distinct(word, paths):
    for path in set(paths):
        yield word, path


def postings(word, paths):
    yield word, sorted(set(paths))


job = aiomr.Job(occurrences, postings, combiner=distinct, partitioner=aiomr.TotalOrder())

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or SAMPLE):
        print(pair)
