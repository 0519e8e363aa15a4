"""PageRank, run until it converges, from lines such as "home about" (a link from one page to another).

    python examples/pagerank.py [INPUT...]

A Result is a source, so iteration is a plain loop on one warm pool. Each round's pairs are (page, (rank, links)).
Counters carry the two numbers that the loop needs: how far the ranks moved, and how much rank sits on pages with
no links, to be shared among all.
"""

import sys
from functools import partial

import aiomr

SAMPLE = ["home about", "home shop", "about home", "shop home", "shop terms", "blog home", "blog shop"]
DAMPING = 0.85
TOLERANCE = 1e-6  # of the mean change in a rank. Ranks average 1 until they are printed.


def edges(line):
    if line.strip():
        page, target = line.split()
        yield page, target
        yield target, None  # so that a page with no links of its own is a page too


def start(page, targets):
    links = sorted(set(targets) - {None})
    aiomr.increment("pages")
    aiomr.increment("stranded", 0 if links else 1)
    yield page, (1.0, links)


def spread(pair):
    page, (rank, links) = pair
    yield page, (rank, links)
    for target in links:
        yield target, (rank / len(links), None)


def gather(bonus, page, messages):
    received = bonus
    for amount, own_links in messages:
        if own_links is None:
            received += amount
        else:
            previous, links = amount, own_links
    rank = 1 - DAMPING + DAMPING * received
    aiomr.increment("moved", abs(rank - previous))
    aiomr.increment("stranded", 0 if links else rank)
    yield page, (rank, links)


def pagerank(pool, source):
    ranks = pool.run_sync(aiomr.Job(edges, start), source)
    pages = ranks.counters.get("pages", 0)
    while pages and ranks.counters.get("moved", pages) > TOLERANCE * pages:
        step = aiomr.Job(spread, partial(gather, ranks.counters["stranded"] / pages))
        with ranks as previous:  # which removes the last round's files
            ranks = pool.run_sync(step, previous)
    return ((page, rank / pages) for page, (rank, _) in ranks)


if __name__ == "__main__":
    with aiomr.Pool() as pool:
        for pair in pagerank(pool, sys.argv[1:] or aiomr.items(SAMPLE)):
            print(pair)
