"""Every example, against a plain computation of its answer."""

import ast
import importlib
import itertools
import math
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.helpers import ENV, ROOT, cli

import aiomr
from aiomr.cli.loading import load_job

EXAMPLES = ROOT / "examples"


def example(name):
    return importlib.import_module(f"examples.{name}")


def execute(name, *inputs):
    command = [sys.executable, EXAMPLES / f"{name}.py", *inputs]
    return subprocess.run(command, capture_output=True, text=True, env=ENV, timeout=100)


def printed_pairs(name, *inputs):
    done = execute(name, *inputs)
    assert done.returncode == 0, done.stderr
    return [ast.literal_eval(line) for line in done.stdout.splitlines()]


def grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def rows(lines):
    return [line.split() for line in lines if line.strip()]


def terms(text):
    return re.findall(r"\w+", text.lower())


# Lines of random input


def prose(rng):
    vocabulary = ["The", "the", "of", "café", *(first + second for first in "bcdfg" for second in "aeiou")]
    return " ".join(rng.choices(vocabulary, [1 / rank for rank in range(1, 30)], k=rng.randrange(12)))


def reading(rng):
    return f"{rng.choice('abcde')} {rng.randrange(-400, 400) / 4}"


def address(rng):
    return f"{rng.choice([10, 70, 127, 128, 250])}.{rng.choice([2, 9, 10, 100])}.{rng.randrange(120)}.1 GET /"


def click(rng):
    return f"u{rng.randrange(9)} {rng.randrange(100_000)} /{rng.choice('abc')}"


def sale(rng):
    return f"{rng.choice('nsew')} p{rng.randrange(20)} {rng.randrange(9)}"


# The plain computations


def word_counts(lines):
    return Counter(" ".join(lines).lower().split()).items()


def per_key(function):
    return lambda lines: [(key, function(map(float, values))) for key, values in grouped(rows(lines)).items()]


def collocations(lines):
    counts = Counter(bigram for line in lines for bigram in itertools.pairwise(terms(line)))
    totals = Counter(first for first, _ in counts.elements())
    return [(bigram, count / totals[bigram[0]]) for bigram, count in counts.items() if count >= 2]


def address_counts(lines):
    def place(address):
        first, second, third, _ = map(int, address.split("."))
        return first // 64, second, -third, address

    return sorted(Counter(row[0] for row in rows(lines)).items(), key=lambda pair: place(pair[0]))


def visits(lines):
    found, latest = [], {}
    for user, seconds, page in sorted((user, int(seconds), page) for user, seconds, page in rows(lines)):
        if seconds - latest.get(user, -math.inf) > 1800:
            found.append((user, []))
        found[-1][1].append(page)
        latest[user] = seconds
    return found


def best_sellers(lines):
    sold = grouped(((shop, product), int(quantity)) for shop, product, quantity in rows(lines))
    shops = grouped((shop, (sum(quantities), product)) for (shop, product), quantities in sold.items())
    return [(shop, sorted(products, reverse=True)[:3]) for shop, products in shops.items()]


JOBS = {
    "wordcount": (prose, word_counts),
    "wordcount_batched": (prose, word_counts),
    "mean": (reading, per_key(statistics.fmean)),
    "median": (reading, per_key(statistics.median)),
    "collocations": (prose, collocations),
    "ip_addresses": (address, address_counts),
    "secondary_sort": (click, visits),
    "top_n": (sale, best_sellers),
}


def random_lines(make_line, count=600):
    rng = random.Random(5)
    return [make_line(rng) if number % 50 else "" for number in range(count)]


def saved(path, lines):
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize("name", JOBS)
def test_a_script_on_its_sample(name):
    arrange = list if name == "ip_addresses" else sorted
    assert arrange(printed_pairs(name)) == arrange(JOBS[name][1](example(name).SAMPLE))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_on_many_splits(name, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # which loading a job adds to
    make_line, compute = JOBS[name]
    lines, job = random_lines(make_line), load_job(f"{EXAMPLES / name}.py:job")
    result = pool.run_sync(job, saved(tmp_path / "input", lines), split_size=2000, partitions=4)
    arrange = list if name == "ip_addresses" else sorted
    assert arrange(result) == arrange(compute(lines))


def test_the_command_line_runs_an_example(tmp_path):
    done = cli("run", f"{EXAMPLES}/wordcount.py:job", saved(tmp_path / "input", ["b A", "a"]), "--workers", 1)
    assert done.stdout == "a\t2\nb\t1\n"


def test_the_collocations_partitioner_spreads_a_common_first_word(pool):
    lines = aiomr.items([f"the w{number}" for number in range(2000)])
    history = pool.run_sync(example("collocations").job, lines, partitions=4).history
    loads = [attempt.figures["reduce.in.records"] for attempt in history.committed if attempt.kind == "reduce"]
    assert len(loads) == 4
    assert max(loads) < 1.2 * min(loads)


def test_top_words(tmp_path):
    lines = random_lines(prose)
    counts = dict(word_counts(lines))
    *ranking, summary = execute("top_words", saved(tmp_path / "input", lines)).stdout.splitlines()
    commonest = sorted(((count, word) for word, count in counts.items()), reverse=True)[:10]
    assert rows(ranking) == [[f"{count:,}", word] for count, word in commonest]
    assert summary.startswith(f"{sum(counts.values()):,} words, {len(counts)} distinct, from 600 lines in ")


def test_top_words_names_a_missing_file(tmp_path):
    done = execute("top_words", tmp_path / "absent.txt")
    assert done.returncode == 1
    assert "absent.txt" in done.stderr
    assert "Traceback" not in done.stderr


def documents():
    return {str(path): terms(path.read_text()) for path in sorted(Path(EXAMPLES, "documents").iterdir())}


def test_inverted_index():
    index = grouped((word, path) for path, words in documents().items() for word in set(words))
    assert printed_pairs("inverted_index") == sorted(index.items())


def test_tfidf():
    texts = documents()
    spread = Counter(word for words in texts.values() for word in set(words))
    expected = {
        (word, path): words.count(word) / len(words) * math.log(len(texts) / spread[word])
        for path, words in texts.items()
        for word in words
    }
    assert dict(printed_pairs("tfidf")) == pytest.approx(expected)


def test_join_of_files(tmp_path):
    rng = random.Random(2)
    names = {str(number): f"shop {number}" for number in range(30)}
    orders = [(str(rng.randrange(40)), f"item {number}") for number in range(50)]
    left = saved(tmp_path / "customers.csv", ["id,name", *map(",".join, names.items())])
    right = saved(tmp_path / "orders.csv", ["customer,item", *map(",".join, orders)])
    expected = [(key, (name, item)) for key, name in names.items() for item in grouped(orders).get(key, [None])]
    assert Counter(printed_pairs("join", left, right)) == Counter(expected)


def test_logs_to_parquet(tmp_path):
    rng, lines, expected = random.Random(3), ["  the end of an earlier entry"], []
    for number in range(300):
        day, level = f"2026-03-0{rng.randrange(1, 4)}", rng.choice(["DEBUG", "INFO", "ERROR"])
        trace = [f"  at 2026-01-01 frame {depth}" for depth in range(rng.randrange(3))]
        lines += [f"{day} 10:00:00 {level} event {number}", *trace]
        expected += [(day, level, f"event {number}", "\n".join(trace) or None)] * (level != "DEBUG")
    done = execute("logs_to_parquet", tmp_path / "table", saved(tmp_path / "app.log", lines))
    assert done.returncode == 0, done.stderr
    table = pq.read_table(tmp_path / "table", columns=["day", "level", "message", "trace"])
    assert Counter(tuple(row.values()) for row in table.to_pylist()) == Counter(expected)


def test_near_duplicates(pool):
    rng = random.Random(4)
    texts = [" ".join(f"w{rng.randrange(500)}" for _ in range(100)) for _ in range(40)]
    copies = [f"{rng.choice(texts)} w{number}" for number in range(30)]
    given = [{"id": number, "text": text} for number, text in enumerate([*texts, "", *copies])]
    kept = example("near_duplicates").deduplicate(pool, aiomr.items(rng.sample(given, len(given))))
    assert sorted(kept, key=lambda document: document["id"]) == given[:41]


def test_broadcast_join():
    assert [tuple(row.values()) for row in printed_pairs("broadcast_join")] == [
        ("NW", 12, 5, "Northwind"),
        ("SK", 7, -3, "Skylark"),
        ("ZZ", 1, 40, None),
    ]


def test_the_api_is_called_again_after_a_failure():
    words = ["a", "to", "café & tea!", ""]
    assert printed_pairs("rate_limited_api", *words) == [(word, {"length": len(word)}) for word in words]


def test_the_api_is_called_within_its_rate_however_short_the_tasks(pool, monkeypatch):
    module, words = example("rate_limited_api"), ["a", "bb", "cc", "dd", "ee"]
    monkeypatch.setattr(module, "RATE", 5)
    with module.stand_in() as api:
        began = time.monotonic()
        answers = list(module.look_up(pool, api.url, words, split_size=1))
    assert answers == [(word, {"length": len(word)}) for word in words]
    # A busy machine can only make a call later.
    assert all(number <= (at - began) * module.RATE for number, at in enumerate(api.times, 1))


def exact_ranks(lines):
    links = grouped(set(map(tuple, rows(lines))))
    pages = sorted(set(" ".join(lines).split()))
    moves = np.array([[target in links.get(page, pages) for page in pages] for target in pages], float)
    ranks = np.linalg.solve(np.eye(len(pages)) - 0.85 * moves / moves.sum(0), np.full(len(pages), 0.15 / len(pages)))
    return pytest.approx(dict(zip(pages, ranks)), abs=1e-5)


def test_pagerank_on_its_sample():
    assert dict(printed_pairs("pagerank")) == exact_ranks(example("pagerank").SAMPLE)


def test_pagerank_on_a_random_graph_and_on_none(pool):
    lines = random_lines(lambda rng: f"p{rng.randrange(30)} p{rng.randrange(40)}", 150)
    assert dict(example("pagerank").pagerank(pool, aiomr.items(lines))) == exact_ranks(lines)
    assert list(example("pagerank").pagerank(pool, aiomr.items([]))) == []


def test_the_list_of_examples_is_complete():
    listed = set(re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text()))
    assert listed == {path.name for path in EXAMPLES.glob("*.py")}
