"""Workloads of many shapes. Each is written twice over the same mapper: for aiomr, and for a hand-written Pool."""

import asyncio
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

import numpy as np

import aiomr
from benchmarks import data
from benchmarks.workloads import Workload, add_fields, itself

CITIES = ["Zürich", "São Paulo", "東京", "Москва", "القاهرة", "Αθήνα", "서울", "Kraków"]


def sales(scale, rng):
    """2 million lines of `order,customer,product,day,amount`: 500,000 customers, 20,000 products, ten years."""
    first = 0
    for count in data.rounds(2_000_000 * scale):
        columns = [rng.integers(int(most), size=count).tolist() for most in (500_000 * scale, 20_000, 3650, 40_000)]
        rows = enumerate(zip(*columns), first)
        yield "".join(f"{n},{c},{p},{date.fromordinal(736_000 + d)},{a / 4}\n" for n, (c, p, d, a) in rows).encode()
        first += count


def customers(scale, rng):
    return ["".join(f"{n},{CITIES[n % 8]} {n % 977}\n" for n in range(int(500_000 * scale))).encode()]


@dataclass
class Sale:
    product: int
    amount: float


def by_order_pair(line):
    order, _, _, _, amount = line.split(",")
    yield f"o{int(order) * 7919 % 1_300_021}", float(amount)


def by_customer(line):
    _, customer, _, _, amount = line.split(",")
    yield int(customer), float(amount)


def by_amount(line):
    yield float(line.rpartition(",")[2]), 1


def by_day(line):
    _, _, _, day, amount = line.split(",")
    yield date.fromisoformat(day), float(amount)


def by_anything(line):
    _, customer, product, day, _ = line.split(",")
    yield (int(customer), product, None, (day, int(product) % 7))[int(customer) % 4], 1


def by_long_key(line):
    _, customer, product, _, _ = line.split(",")
    yield f"{customer[-5:]}|{product[-1]}|" * 40, 1


def by_city(line):
    _, customer, product, _, _ = line.split(",")
    yield f"{CITIES[int(product) % 8]}-{customer}", 1


def by_url(line):
    _, customer, _, _, _ = line.split(",")
    yield f"https://shop.example.org/catalogue/2027/accounts/customers/profile?id={customer}", 1


def by_product_and_day(line):
    _, _, product, day, amount = line.split(",")
    yield (int(product), day), float(amount)


def as_dict(line):
    _, customer, product, day, amount = line.split(",")
    yield customer, {"product": int(product), "day": day, "amount": float(amount)}


def as_list(line):
    _, customer, product, day, amount = line.split(",")
    yield customer, [int(product), day, float(amount)]


def as_dataclass(line):
    _, customer, product, _, amount = line.split(",")
    yield customer, Sale(int(product), float(amount))


def as_array(line):
    _, _, product, _, amount = line.split(",")
    yield product, np.array((float(amount), 1.0, 2.0, 3.0))


def as_total_and_count(line):
    _, customer, _, _, amount = line.split(",")
    yield customer, (float(amount), 1)


def as_dated(line):
    order, _, product, day, _ = line.split(",")
    yield product, (day, int(order))


def mostly_one_key(line):
    order, customer, _, _, amount = line.split(",")
    yield customer if order[-1] == "0" else "hot", float(amount)


def large_sales(line):
    order, customer, _, day, amount = line.split(",")
    if float(amount) > 2500:
        yield order, f"{customer} {day}"


async def by_customer_later(line):
    await asyncio.sleep(0)
    return list(by_customer(line))


def home(line):
    customer, city = line.split(",")
    yield int(customer), city


def spread(amounts):
    amounts = list(amounts)
    return max(amounts) - min(amounts)


def dict_total(rows):
    return sum(row["amount"] for row in rows)


def list_total(rows):
    return sum(row[2] for row in rows)


def sale_total(sold):
    return sum(sale.amount for sale in sold)


def array_total(vectors):
    return float(sum(vectors)[0])


def first_orders(ordered):
    return " ".join(str(order) for _, (_, order) in zip(range(3), ordered))


def first_orders_unsorted(dated):
    return first_orders(sorted(dated))


def fields_as_text(totals):
    return f"{totals[0]}\t{totals[1]}"


def reducer_of(finish):
    def reducer(key, values):
        yield key, finish(values)

    return reducer


def newest_first(key):
    return key[0], aiomr.desc(key[1])


@dataclass
class Case:
    job: aiomr.Job
    by_hand: Workload
    options: dict = field(default_factory=dict)
    # How the hand-written version orders its pairs, and chooses their files.
    order: Callable | None = None
    part_of: Callable | None = None


def summed(mapper, reducer=None, options=None, order=None, part_of=None, **job):
    by_hand = Workload("sales.csv", mapper, operator.add, itself)
    return Case(aiomr.Job(mapper, reducer or aiomr.Sum(), **job), by_hand, options or {}, order, part_of)


def grouped(mapper, finish):
    return Case(aiomr.Job(mapper, reducer_of(finish)), Workload("sales.csv", mapper, None, finish))


def by_product_then_newest(pairs):
    pairs = sorted(pairs, key=lambda pair: pair[0][1], reverse=True)
    pairs.sort(key=lambda pair: pair[0][0])
    return pairs


def last_digit(key, count):
    return key % 10 % count


CASES = {
    "generator reducer, small groups": grouped(by_order_pair, sum),
    "generator combiner, small groups": summed(by_order_pair, reducer_of(sum), combiner=reducer_of(sum)),
    "Associative": Case(
        aiomr.Job(as_total_and_count, aiomr.Associative(add_fields)),
        Workload("sales.csv", as_total_and_count, add_fields, fields_as_text),
    ),
    "int keys": summed(by_customer),
    "float keys": summed(by_amount),
    "date keys": summed(by_day),
    "keys of mixed types": summed(by_anything),
    "long keys": summed(by_long_key),
    "non-ASCII keys": summed(by_city),
    "URLs": summed(by_url),
    "tuple keys with desc": summed(by_product_and_day, sort_key=newest_first, order=by_product_then_newest),
    "dict values": grouped(as_dict, dict_total),
    "list values": grouped(as_list, list_total),
    "dataclass values": grouped(as_dataclass, sale_total),
    "NumPy values": grouped(as_array, array_total),
    "own partitioner": summed(by_customer, partitioner=last_digit, part_of=lambda key: last_digit(key, 2)),
    "secondary sort": Case(
        aiomr.Job(as_dated, reducer_of(first_orders), sort_values=True),
        Workload("sales.csv", as_dated, None, first_orders_unsorted),
    ),
    "one hot key": grouped(mostly_one_key, spread),
    "500 partitions": summed(by_customer, options={"partitions": 500}, part_of=lambda key: key % 500),
}
