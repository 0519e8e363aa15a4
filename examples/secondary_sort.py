"""Cut each user's clicks into visits, from lines such as "u1 1700000000 /home" (user, seconds, page) in any order.

    python examples/secondary_sort.py [INPUT...]
    aiomr run examples/secondary_sort.py:job INPUT...

`sort_values` has the shuffle put each user's clicks in order of time. The reducer then makes one pass and holds
one visit at a time, however many clicks the user has.
"""

import sys

import aiomr

SAMPLE = ["u1 9000 /help", "u2 40 /home", "u1 160 /cart", "u1 100 /home", "u2 95 /search", "u1 220 /pay"]
LONGEST_PAUSE = 1800


def clicks(line):
    if line.strip():
        user, seconds, page = line.split()
        yield user, (int(seconds), page)


def visits(user, clicks):
    pages, previous = [], None
    for seconds, page in clicks:
        if pages and seconds - previous > LONGEST_PAUSE:
            yield user, pages
            pages = []
        pages.append(page)
        previous = seconds
    yield user, pages


job = aiomr.Job(clicks, visits, sort_values=True)

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
