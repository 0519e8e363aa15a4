"""The mean reading of each station, from lines such as "harbour 11.5".

    python examples/mean.py [INPUT...]
    aiomr run examples/mean.py:job INPUT...

A mean of means is wrong, since it forgets how many readings stand behind each. So the values are (sum, count),
which can be combined any number of times, and only the reducer divides. `aiomr.Mean()` does just this.
"""

import sys

import aiomr

SAMPLE = ["harbour 11.5", "ridge 3", "harbour 12.5", "ridge 4", "harbour 18"]


def readings(line):
    if line.strip():
        station, reading = line.rsplit(maxsplit=1)
        yield station, (float(reading), 1)


def add(station, partials):
    total = count = 0
    for partial_total, partial_count in partials:
        total += partial_total
        count += partial_count
    yield station, (total, count)


def mean(station, partials):
    [(_, (total, count))] = add(station, partials)
    yield station, total / count


job = aiomr.Job(readings, mean, combiner=add)

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
