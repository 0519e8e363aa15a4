"""TF-IDF: how well each word tells its file from the others.

    python examples/tfidf.py [INPUT...]

Three jobs group the same data in three ways: by (file, word) to count, by file to turn counts into frequencies,
and by word to see how many files have it. The first two are a pipeline. The third needs the number of files with
any words, which the pipeline reports in a counter, and takes the pipeline's Result as its source. The pairs
between the jobs stay on disk.
"""

import math
import re
import sys
from functools import partial
from pathlib import Path

import aiomr

SAMPLE = Path(__file__).with_name("documents")


def terms(line):
    path = aiomr.context().path
    for word in re.findall(r"\w+", line.lower()):
        yield (path, word), 1


def by_file(pair):
    (path, word), count = pair
    yield path, (word, count)


def frequencies(path, counts):
    aiomr.increment("files")
    counts = dict(counts)
    length = sum(counts.values())
    for word, count in counts.items():
        yield word, (path, count / length)


def weigh(files, word, frequencies):
    frequencies = dict(frequencies)
    rarity = math.log(files / len(frequencies))
    for path, frequency in frequencies.items():
        yield (word, path), frequency * rarity


term_frequencies = aiomr.Job(terms, aiomr.Sum()) | aiomr.Job(by_file, frequencies)

if __name__ == "__main__":
    with aiomr.Pool() as pool:
        counted = pool.run_sync(term_frequencies, sys.argv[1:] or SAMPLE)
        weights = aiomr.Job(lambda pair: [pair], partial(weigh, counted.counters.get("files")))
        for pair in pool.run_sync(weights, counted):
            print(pair)
