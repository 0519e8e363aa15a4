"""Count words with a batch mapper, which never touches a single word from Python.

    python examples/wordcount_batched.py [INPUT...]
    aiomr run examples/wordcount_batched.py:job INPUT...

The mapper gets many lines at once, as an Arrow array, and returns a column of keys and a column of values.
"""

import sys

import pyarrow.compute as pc

import aiomr

SAMPLE = ["One wave after another", "", "  and another wave after that"]


@aiomr.batched
def words(lines):
    pieces = pc.list_flatten(pc.utf8_split_whitespace(pc.utf8_lower(lines)))
    # Arrow, unlike str.split, leaves an empty piece at a blank end of a line. A single value stands for every key's.
    return pc.filter(pieces, pc.not_equal(pieces, "")), 1


job = aiomr.Job(words, aiomr.Sum())

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
