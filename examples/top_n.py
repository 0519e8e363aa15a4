"""The three best-selling products of each shop, from lines such as "north tea 4" (shop, product, quantity).

    python examples/top_n.py [INPUT...]
    aiomr run examples/top_n.py:job INPUT...

It takes two jobs, since a product's rank is unknown until all of its sales are added up. `Top` is its own
combiner, so each map task of the second job sends at most three products for each shop.
"""

import sys

import aiomr

SAMPLE = ["north tea 4", "north jam 5", "south tea 1", "north oats 2", "north tea 3", "north rice 1", "south jam 6"]


def sales(line):
    if line.strip():
        shop, product, quantity = line.split()
        yield (shop, product), int(quantity)


def by_shop(pair):
    (shop, product), total = pair
    yield shop, (total, product)


job = aiomr.Job(sales, aiomr.Sum()) | aiomr.Job(by_shop, aiomr.Top(3))

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE)):
        print(pair)
