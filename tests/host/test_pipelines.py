"""Jobs in a row, Results as sources, and joins."""

import itertools
import random
from dataclasses import dataclass

import pytest
from support.helpers import WORDCOUNT, pairs, parts_of, words

import aiomr
from aiomr import Job, items

BY_COUNT = Job(lambda pair: [pair[::-1]], lambda count, found: [(count, sorted(found))], sort_key=aiomr.desc)


def test_a_pipeline_feeds_each_job_the_pairs_of_the_last(pool, tmp_path):
    def counting(line):
        aiomr.increment("lines")
        return words(line)

    pipeline = Job(counting, aiomr.Sum()) | BY_COUNT | Job(pairs)
    result = pool.run_sync(pipeline, items(["a b c", "b c"]), output=tmp_path / "out")
    assert b"".join(parts_of(tmp_path / "out")) == b'2\t["b", "c"]\n1\t["a"]\n'
    assert result.counters == {"lines": 2}
    assert [job.state for job in result.history.earlier] == ["succeeded"] * 2

    with pytest.raises(aiomr.OutputExists) as caught:
        pool.run_sync(pipeline, items(["a"]), output=tmp_path / "out")
    assert caught.value.history.attempts == []


def test_a_result_is_a_source_for_any_pool_and_keeps_its_classes(pool, small_pool):
    @dataclass
    class Box:
        size: int

    result = pool.run_sync(Job(lambda n: [(n, Box(n))]), items(range(5)))
    for each in (small_pool, pool):
        result = each.run_sync(Job(lambda pair: [(pair[0], type(pair[1])(pair[1].size * 2))]), result, split_size=1)
    assert result.to_dict() == {n: Box(4 * n) for n in range(5)}


def test_a_batch_mapper_gets_a_result_as_columns(pool):
    swap = aiomr.batched(lambda batch: (batch["value"], batch["key"]))
    assert pool.run_sync(WORDCOUNT | Job(swap, aiomr.Count()), items(["a b c", "b c"])).to_dict() == {1: 1, 2: 2}


def reference_join(how, tables):
    for key in {key for table in tables for key, _ in table}:
        sides = [[value for other, value in table if other == key] for table in tables]
        needed = {"inner": sides, "left": sides[:1], "outer": []}[how]
        if all(needed):
            yield from ((key, row) for row in itertools.product(*(side or [None] for side in sides)))


@pytest.mark.parametrize("how", ["inner", "left", "outer"])
@pytest.mark.parametrize("count", [2, 3])
def test_joins_match_the_reference(small_pool, how, count):
    rng = random.Random(count)
    tables = [
        [(rng.randrange(40), rng.choice([f"{side}.{row}", (side, row), row / 2])) for row in range(50)]
        for side in range(count)
    ]
    tables[0] += [("hot", row) for row in range(5000)]  # more than a block
    for table in tables[1:]:
        table += [("hot", "x"), ("hot", "y")]
    job = Job({f"t{side}": pairs for side in range(count)}, aiomr.Join(how))
    found = small_pool.run_sync(job, {f"t{side}": items(tables[side]) for side in reversed(range(count))})
    assert sorted(map(repr, found)) == sorted(map(repr, reference_join(how, tables)))


def test_named_sources_each_have_their_own_mapper(pool, tmp_path):
    (tmp_path / "text").write_text("a b\n")
    job = Job({"text": words, "counts": pairs}, aiomr.Sum())
    assert pool.run_sync(job, {"text": tmp_path / "text", "counts": items([("a", 5)])}).to_dict() == {"a": 6, "b": 1}
    with pytest.raises(aiomr.UsageError, match=r"sources \['text', 'counts'\]"):
        pool.run_sync(job, {"text": tmp_path / "text"})
