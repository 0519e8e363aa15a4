"""Join two tables: each customer with each of their orders.

    python examples/join.py [CUSTOMERS.csv ORDERS.csv]

Customers have the columns id and name; orders have customer and item. Each named source has a mapper of its own,
which yields the key to join on. A left join keeps a customer who has ordered nothing, with None for the item.
"""

import sys

import aiomr

CUSTOMERS = [{"id": "1", "name": "Bakery"}, {"id": "2", "name": "Garage"}, {"id": "3", "name": "Library"}]
ORDERS = [{"customer": "2", "item": "oil"}, {"customer": "1", "item": "flour"}, {"customer": "1", "item": "salt"}]


def customer(row):
    yield row["id"], row["name"]


def order(row):
    yield row["customer"], row["item"]


job = aiomr.Job({"customers": customer, "orders": order}, aiomr.Join("left"))

if __name__ == "__main__":
    tables = [aiomr.csv(path) for path in sys.argv[1:]] or [aiomr.items(CUSTOMERS), aiomr.items(ORDERS)]
    if len(tables) != 2:
        sys.exit("give two files: CUSTOMERS.csv ORDERS.csv")
    for pair in aiomr.run_sync(job, {"customers": tables[0], "orders": tables[1]}):
        print(pair)
