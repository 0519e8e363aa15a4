"""Find collocations, the pairs of words that go together, with a partitioner that evens the load.

    python examples/collocations.py [INPUT...]
    aiomr run examples/collocations.py:job INPUT...

A bigram's score is the share of its first word's bigrams that it makes up. The reducer must know the word's
total before it meets the bigrams, so the total travels under the key (word, ""), which sorts ahead of them.

That needs them in one partition. But partitioning on the first word alone would pile every bigram that begins
with "the" on one reducer. So each word's bigrams are dealt into a few shards by their second word, every shard
gets its own copy of the total, and the partitioner spreads the shards.
"""

import itertools
import re
import sys
import zlib

import aiomr

SAMPLE = ["The north wind and the south wind", "met at the north gate;", "the north wind won."]
SHARDS = 4
LEAST_COUNT = 2


def stable_hash(word):
    return zlib.crc32(word.encode())


def bigrams(line):
    for first, second in itertools.pairwise(re.findall(r"\w+", line.lower())):
        yield (first, stable_hash(second) % SHARDS, second), 1
        for shard in range(SHARDS):
            yield (first, shard, ""), 1  # the combiner folds these away before the shuffle


def by_word_and_shard(key, partitions):
    first, shard, _ = key
    return (stable_hash(first) + shard) % partitions


class Score:
    """A reducer that remembers something from one key to the next."""

    def __call__(self, key, counts):
        (first, _, second), count = key, sum(counts)
        if not second:
            self.total = count
        elif count >= LEAST_COUNT:
            yield (first, second), count / self.total


job = aiomr.Job(bigrams, Score(), combiner=aiomr.Sum(), partitioner=by_word_and_shard)

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
