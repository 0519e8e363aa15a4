"""The median response time of each page, from lines such as "/cart 120".

    python examples/median.py [INPUT...]
    aiomr run examples/median.py:job INPUT...

There is no combiner, because no small summary of some values can stand in for them: any one may turn out to be
the middle of the whole. The medians of [1, 2, 3] and [4, 100] are 2 and 52, whose median is 27, but the median
of all five is 3. So every value crosses the shuffle. `aiomr.check_combiner` catches a job that tries otherwise.

This reducer holds one page's values in memory. `aiomr.Median()` gives the same answer for any number of them.
"""

import statistics
import sys

import aiomr

SAMPLE = ["/cart 1", "/cart 2", "/cart 3", "/home 20", "/cart 4", "/cart 100", "/home 30"]


def timings(line):
    if line.strip():
        page, milliseconds = line.rsplit(maxsplit=1)
        yield page, float(milliseconds)


def median(page, times):
    yield page, statistics.median(times)


job = aiomr.Job(timings, median)

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
