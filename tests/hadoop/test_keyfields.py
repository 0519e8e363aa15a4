"""KeyFields and the default partitioner, against what Hadoop 3.5 gave and against a plain reference."""

import json
import random
import re
from decimal import Decimal
from functools import cmp_to_key

import pytest
from support.helpers import ROOT, pairs
from support.streaming_helpers import translated

import aiomr
from aiomr.columns import arrays, keys

DATA = ROOT / "tests" / "data"
LIB = "org.apache.hadoop.mapred.lib."


def vectors(name):
    return [vector for vector in json.loads((DATA / name).read_bytes()) if not vector.get("quirk")]


def column(items):
    return arrays.from_bytes([item if isinstance(item, bytes) else item.encode() for item in items], arrays.TEXT)


def job_with(properties, *options):
    defined = [f"-D{name}={value}" for name, value in properties.items() if value is not None]
    return translated([*defined, "-input", "in", "-output", "out", "-mapper", "cat", *options]).job


def ranks(comparator, items):
    return keys.as_fields(comparator.ranks(column(items))).to_pylist()


def test_partitions_are_hadoops():
    for vector in vectors("partitioner.json"):
        properties = {
            "mapreduce.partition.keypartitioner.options": vector["options"],
            "mapreduce.map.output.key.field.separator": vector["separator"],
            "num.key.fields.for.partition": vector.get("num_key_fields_for_partition"),
        }
        if vector.get("error"):
            with pytest.raises(aiomr.UsageError, match=re.escape(vector["options"])):
                job_with(properties, "-partitioner", LIB + vector["partitioner"])
            continue
        partitioner = job_with(properties, "-partitioner", LIB + vector["partitioner"]).partitioner
        given = column(vector.get("keys") or list(map(bytes.fromhex, vector["keys_hex"])))
        assert partitioner.partitions(given, vector["reducers"]).tolist() == vector["partitions"], vector


def test_order_and_ties_are_hadoops():
    for vector in vectors("comparator.json"):
        items = vector["keys"]
        if vector["comparator"] == "default":
            ranked = keys.canonical(column(items)).to_pylist()
        else:
            ranked = ranks(aiomr.KeyFields(vector["options"] or "", vector["separator"]), items)
        groups = [sorted(key for key, its in zip(items, ranked) if its == rank) for rank in sorted(set(ranked))]
        assert groups == [sorted(group) for group in vector["sorted"]], vector


def stretch(key, separator, field, byte, last_field, last_byte):
    fields = key.split(separator)
    starts = [sum(len(each + separator) for each in fields[:index]) for index in range(len(fields))]
    if field > len(fields) or starts[field - 1] + byte > len(key):
        return None
    is_open = not 0 < last_field <= len(fields)
    stop = len(key) if is_open else starts[last_field - 1] + (last_byte or len(fields[last_field - 1]))
    return key[starts[field - 1] + byte - 1 : stop]


def number(text):
    return Decimal(re.sub(r"^(-?)(\d*)(?:\.(\d*))?.*", r"\g<1>0\2.\g<3>0", text.decode("latin-1"), flags=re.S))


@pytest.mark.parametrize("seed", range(40))
def test_random_options_agree_with_a_plain_reference(seed):
    rng = random.Random(seed)
    separator = rng.choice([b"\t", b",", b"::"])
    pieces = [separator] * 4 + [b"-", b".", b"0", b"0", b"1", b"9", b"a", b":", b"\0", b"\1", b"\xff", b"7" * 119]
    items = [b"".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(150)]
    ranges = [[rng.randint(1, 3), rng.randint(1, 2), rng.randint(0, 4), rng.randint(0, 3)] for _ in range(2)]
    flags = rng.choices(["", "n", "r", "nr"], k=2)
    options = " ".join("-k{}.{},{}.{}".format(*each) + flag for each, flag in zip(ranges, flags))

    def compare(*both):
        for each, flag in zip(ranges, flags):
            found = (stretch(key, separator, *each) for key in both)
            a, b = ((0,) if text is None else (1, number(text) if "n" in flag else text) for text in found)
            if a != b:
                return (1 if a > b else -1) * (-1 if "r" in flag else 1)
        return 0

    def partition(key):
        code = 0
        for byte in b"".join(stretch(key, separator, *each) or b"" for each in ranges):
            code = 31 * code + (byte ^ 128) - 128
        return code % 2**31 % 1009

    fields = aiomr.KeyFields(options, separator.decode())
    assert sorted(items, key=dict(zip(items, ranks(fields, items))).get) == sorted(items, key=cmp_to_key(compare))
    assert fields.partitions(column(items), 1009).tolist() == list(map(partition, items))


def test_a_column_of_many_slices_gives_what_each_key_gives_alone():
    items = [f"{n % 7}\t{n}" for n in range(60_000)] + ["3\t" + "9" * 300_000, ""]
    fields, some = aiomr.KeyFields("-k2,2n"), [0, 29_999, 59_999, 60_000, 60_001]
    ranked, placed = ranks(fields, items), fields.partitions(column(items), 97)
    assert [ranked[at] for at in some] == [ranks(fields, [items[at]])[0] for at in some]
    assert [placed[at] for at in some] == [fields.partitions(column([items[at]]), 97)[0] for at in some]


@pytest.mark.parametrize("as_key", [lambda octets: ".".join(map(str, octets)), tuple], ids=["str", "tuple"])
def test_it_sorts_the_keys_of_a_python_mapper_across_parts(small_pool, as_key):
    rng = random.Random(1)
    addresses = rng.sample([(9, b, c) for b in range(60) for c in range(60)], 3000)
    job = aiomr.Job(pairs, aiomr.identity, sort_key=aiomr.KeyFields("-k2,2n -k3,3nr", separator="."))
    result = small_pool.run_sync(job, aiomr.items([(as_key(each), None) for each in addresses]), partitions=3)
    assert [key for key, _ in result] == [as_key(each) for each in sorted(addresses, key=lambda a: (a[1], -a[2]))]


@pytest.mark.parametrize("arguments", [("-k0",), ("-k1.0",), ("-k",), (None,), ("-k1", ""), ("-k1", "\n")])
def test_bad_options_are_refused(arguments):
    with pytest.raises(aiomr.UsageError):
        aiomr.KeyFields(*arguments)


def test_an_option_that_hadoop_ignores_is_pointed_out(caplog):
    assert ranks(aiomr.KeyFields("-rn"), ["10", "9"]) == ranks(aiomr.KeyFields(), ["10", "9"])
    assert "'-rn'" in caplog.text and "no effect" in caplog.text
