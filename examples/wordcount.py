"""Count words, with a combiner.

    python examples/wordcount.py [INPUT...]
    aiomr run examples/wordcount.py:job INPUT...

Partial sums can be added in any order, so the reducer serves as its own combiner. Each map task then sends one
pair for each distinct word, and not one for each occurrence. `aiomr.Job(words, aiomr.Sum())` is the same job,
shorter and quicker.
"""

import sys

import aiomr

SAMPLE = ["The tide comes in", "and the tide goes out", "and the boats go out with the tide"]


def words(line):
    for word in line.lower().split():
        yield word, 1


def add(word, counts):
    yield word, sum(counts)


job = aiomr.Job(words, add, combiner=add)

if __name__ == "__main__":
    result = aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE))
    for pair in result:
        print(pair)
    stats = result.stats
    print(f"{stats.map.records_out:,} pairs mapped, {stats.shuffle.records_in:,} shuffled", file=sys.stderr)
