"""Workloads of many shapes. Each is written twice over the same mapper: for aiomr, and for a hand-written Pool."""

import asyncio
import json
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from functools import reduce

import numpy as np

import aiomr
from benchmarks import data
from benchmarks.workloads import Workload, add_fields, itself, write_plain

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


def requests(scale, rng):
    """A million JSON events from 100,000 visitors, each known by an address and a browser's long name."""
    for count in data.rounds(1_000_000 * scale):
        columns = [rng.integers(int(most), size=count).tolist() for most in (100_000 * scale, 5000, 100_000)]
        events = (
            {
                "ip": f"10.{who >> 16}.{who >> 8 & 255}.{who & 255}",
                "agent": f"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{who % 40}.0",
                "path": f"/page/{page}",
                "bytes": size,
            }
            for who, page, size in zip(*columns)
        )
        yield "".join(json.dumps(event) + "\n" for event in events).encode()


MAKERS = {"sales.csv": sales, "customers.csv": customers, "requests.jsonl": requests}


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


def by_segment(line):
    _, _, product, day, amount = line.split(",")
    price = float(amount)
    yield (day[:7], int(product) // 20, price > 5000), (price, 1)


def as_product_set(line):
    _, customer, product, _, _ = line.split(",")
    yield customer, {int(product)}


def as_buyer(line):
    _, customer, product, _, _ = line.split(",")
    yield product, customer


def as_extremes(line):
    _, customer, _, _, amount = line.split(",")
    price = float(amount)
    yield customer, (price, price)


def by_visitor(line):
    event = json.loads(line)
    yield f"{event['ip']} {event['agent']}", (event["path"], event["bytes"])


class Discount:
    def __init__(self, threshold, rate):
        self.threshold, self.rate = threshold, rate

    def by_product(self, line):
        _, _, product, _, amount = line.split(",")
        price = float(amount)
        yield product, price * self.rate if price > self.threshold else price


def by_product_and_by_month(line):
    _, _, product, day, amount = line.split(",")
    price = float(amount)
    return [(product, price), (day[:7], price)]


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


def union(a, b):
    return a | b


def listed(products):
    return " ".join(map(str, sorted(products)))


def count_distinct(values):
    return len(set(values))


def widest(a, b):
    return min(a[0], b[0]), max(a[1], b[1])


def traffic(hits):
    pages, total = set(), 0
    for path, size in hits:
        pages.add(path)
        total += size
    return f"{len(pages)} pages, {total} bytes"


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


def listed_union(key, sets):
    yield key, listed(reduce(union, sets))


def write_fields(pairs, path):
    """Write pairs whose keys are tuples, or of any type."""
    with open(path, "w", encoding="utf-8") as file:
        for key, value in pairs:
            text = "\t".join(map(str, key)) if type(key) is tuple else "" if key is None else key
            file.write(f"{text}\t{value}\n")


def write_segments(pairs, path):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{month}\t{group}\t{is_large}\t{value}\n" for (month, group, is_large), value in pairs)


def write_newest_first(pairs, path):
    pairs = sorted(pairs, key=lambda pair: pair[0][1], reverse=True)
    pairs.sort(key=lambda pair: pair[0][0])
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{product}\t{day}\t{value}\n" for (product, day), value in pairs)


def write_500_parts(pairs, path):
    """Write this worker's share of the parts. Two workers never have keys of the same part, because 500 is even."""
    parts = defaultdict(list)
    for key, value in pairs:
        parts[key % 500].append(f"{key}\t{value}\n")
    for number, lines in parts.items():
        path.with_name(f"{path.name}-{number}").write_text("".join(lines))


@dataclass
class Case:
    """A job with its run options, and the same work by hand with the options of `ExpertPool.run`."""

    job: aiomr.Job
    by_hand: Workload
    options: dict = field(default_factory=dict)
    hand_options: dict = field(default_factory=dict)


def summed(mapper, reducer=None, options=None, write=write_plain, **job):
    by_hand = Workload("sales.csv", mapper, operator.add, itself)
    hand_options = {"write": write, "partitioner": job.get("partitioner")}
    return Case(aiomr.Job(mapper, reducer or aiomr.Sum(), **job), by_hand, options or {}, hand_options)


def grouped(mapper, finish, source="sales.csv", **hand_options):
    return Case(aiomr.Job(mapper, reducer_of(finish)), Workload(source, mapper, None, finish), {}, hand_options)


def folded(mapper, fold, **hand_options):
    by_hand = Workload("sales.csv", mapper, fold, fields_as_text)
    return Case(aiomr.Job(mapper, aiomr.Associative(fold)), by_hand, {}, hand_options)


def last_digit(key, count):
    return key % 10 % count


CASES = {
    "generator reducer, small groups": grouped(by_order_pair, sum),
    "generator combiner, small groups": summed(by_order_pair, reducer_of(sum), combiner=reducer_of(sum)),
    "Associative": folded(as_total_and_count, add_fields),
    "int keys": summed(by_customer),
    "float keys": summed(by_amount),
    "date keys": summed(by_day),
    "keys of mixed types": summed(by_anything, write=write_fields),
    "long keys": summed(by_long_key),
    "non-ASCII keys": summed(by_city),
    "URLs": summed(by_url),
    "tuple keys with desc": summed(by_product_and_day, sort_key=newest_first, write=write_newest_first),
    "dict values": grouped(as_dict, dict_total),
    "list values": grouped(as_list, list_total),
    "dataclass values": grouped(as_dataclass, sale_total, memo=True),
    "NumPy values": grouped(as_array, array_total, memo=True),
    "own partitioner": summed(by_customer, partitioner=last_digit),
    "secondary sort": Case(
        aiomr.Job(as_dated, reducer_of(first_orders), sort_values=True),
        Workload("sales.csv", as_dated, None, first_orders_unsorted),
    ),
    "one hot key": grouped(mostly_one_key, spread),
    "500 partitions": summed(by_customer, options={"partitions": 500}, write=write_500_parts),
    "tuple keys of mixed fields, own fold": folded(by_segment, add_fields, write=write_segments),
    "a set for each key": Case(
        aiomr.Job(as_product_set, listed_union, combiner=aiomr.Associative(union)),
        Workload("sales.csv", as_product_set, union, listed),
    ),
    "count of distinct values": grouped(as_buyer, count_distinct),
    "min and max as a pair": folded(as_extremes, widest),
    "JSON events by a long key": grouped(by_visitor, traffic, "requests.jsonl"),
    "mapper that is a method": summed(Discount(5000, 0.75).by_product),
    "mapper that returns lists": summed(by_product_and_by_month),
}
