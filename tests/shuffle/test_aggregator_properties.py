"""Random aggregators and joins under random settings, against a plain reference. A seed replays a failure."""

import asyncio
import itertools
import random
import statistics

import pytest
from support import randomness
from support.helpers import pairs

import aiomr
from aiomr import Aggregates, Count, CountDistinct, Job, Max, Mean, Median, Sum, Top, items


class Listed(aiomr.Aggregator):
    """Its state is changed in place, depends on the order, and starts as the same list every time."""

    def setup(self):
        self.empty = []

    def create(self):
        return self.empty

    def add(self, state, value):
        state.append(value)
        return state

    def merge(self, a, b):
        a += b
        return a


def with_result(base, *arguments, **members):
    class Wrapped(base):
        def result(self, state):
            return ["wrapped", super().result(state)]

    return Wrapped(*arguments, **members)


def with_add(base, *arguments):
    class Doubling(base):
        def add(self, state, value):
            return super().add(state, 2 * value)

    return Doubling(*arguments)


def last_digit(value):
    return value % 10


BUILT_IN = [
    (Sum, (), sum),
    (Count, (), len),
    (Max, (), max),
    (aiomr.Min, (), min),
    (Mean, (), lambda values: sum(values) / len(values)),
    (Median, (), statistics.median),
    (CountDistinct, (), lambda values: len(set(values))),
    (Top, (3,), lambda values: sorted(values, reverse=True)[:3]),
    (Top, (40, last_digit), lambda values: sorted(values, key=last_digit, reverse=True)[:40]),
    (aiomr.Associative, (lambda a, b: a + b,), sum),
]


def random_aggregator(rng, depth=0):
    """Return an aggregator, and the same thing as a function of a list."""
    if rng.random() < (0.65, 0.15, 0)[depth]:
        members = {f"m{n}": random_aggregator(rng, depth + 1) for n in range(rng.randint(1, 4))}
        several = Aggregates(**{name: member for name, (member, _) in members.items()})
        return several, lambda values: {name: plain(values) for name, (_, plain) in members.items()}
    base, arguments, plain = rng.choice(BUILT_IN)
    return rng.choice(
        [
            *[(base(*arguments), plain)] * 4,
            (Listed(), list),
            (with_result(base, *arguments), lambda values: ["wrapped", plain(values)]),
            (with_add(base, *arguments), lambda values: plain([2 * value for value in values])),
        ]
    )


def grouped(data):
    groups = {}
    for key, value in data:
        groups.setdefault(key, []).append(value)
    return groups


@pytest.mark.parametrize("seed", range(60))
def test_any_aggregator_matches_the_reference(seed, pool, small_pool):
    rng = random.Random(seed)
    aggregator, plain = random_aggregator(rng)
    most, kinds, share = rng.choice([9, 10**6]), rng.choice([[int], [float], [int, float]]), rng.choice([0, 0.8])
    data = [
        (-1 if rng.random() < share else rng.randrange(150), rng.choice(kinds)(rng.randrange(most)))
        for _ in range(rng.choice([1, 200, 1500]))
    ]
    settings = {"partitions": rng.choice([1, 2]), "split_size": rng.choice([None, 400]), "combine": rng.random() < 0.8}

    found = rng.choice([pool, small_pool]).run_sync(Job(pairs, aggregator), items(data), **settings).to_dict()

    assert found == {key: plain(values) for key, values in grouped(data).items()}


def test_distinct_values_are_told_apart_as_keys_are(small_pool):
    rng = random.Random(0)
    values = [randomness.any_key(rng) for _ in range(1500)] * 2 + [1, 1.0, True, None]
    data = [(0, value) for value in [*values, float("nan"), float("nan")]]
    assert small_pool.run_sync(Job(pairs, CountDistinct()), items(data)).to_dict() == {0: len(set(values)) + 1}


def test_distinct_refuses_what_cannot_be_a_key(pool):
    with pytest.raises(aiomr.Error, match=r"CountDistinct\(\) takes only values that could be keys"):
        pool.run_sync(Job(pairs, CountDistinct()), items([(0, {"a": 1})]))


def test_top_never_compares_values_and_is_never_merged_out_of_order(small_pool):
    rows = [{"score": n % 3, "n": n} for n in range(900)]
    job = Job(lambda row: [(0, row)], Top(5, key=lambda row: row["score"]))
    assert small_pool.run_sync(job, items(rows), split_size=100).to_dict() == {0: rows[2::3][:5]}
    assert not job.combines_in_any_order
    assert not Job(pairs, Aggregates(n=Count(), top=job.reducer)).combines_in_any_order


def test_a_subclass_of_aggregates_has_its_result_called(pool):
    job = Job(pairs, with_result(Aggregates, n=Count(), all=Listed()))
    found = pool.run_sync(job, items([(0, 1), (1, 2), (0, 3)])).to_dict()
    assert found == {0: ["wrapped", {"n": 2, "all": [1, 3]}], 1: ["wrapped", {"n": 1, "all": [2]}]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Job(pairs, aiomr.Aggregator()), "has no create method"),
        (lambda: Job(pairs, type("A", (Listed,), {"merge": aiomr.Aggregator.merge})()), "has no merge method"),
        (lambda: Job(pairs, type("A", (Listed,), {"merge": lambda self, states: 0})()), "wrong arguments"),
        (lambda: Job(pairs, type("A", (Listed,), {"add": lambda self, state, value: None})()), "returns nothing"),
        (lambda: Job(pairs, Listed(), sort_values=True), "Leave out sort_values"),
        (lambda: Job(pairs, aiomr.identity, combiner=with_result(Sum)), "wrong answer as a combiner"),
        (lambda: Aggregates(), "at least one"),
        (lambda: Aggregates(n=Count), r"as in Count\(\)"),
        (lambda: Top(3, key="score"), "function of one value"),
    ],
)
def test_mistakes_are_refused_before_the_job_runs(make, message):
    with pytest.raises(aiomr.UsageError, match=message):
        make()


def test_check_combiner_finds_a_wrong_merge():
    class Forgetful(Listed):
        def merge(self, a, b):
            return a

    async def check():
        data = items([(n // 3, n) for n in range(30)])
        async with aiomr.Pool(workers=1) as pool:
            return [await aiomr.check_combiner(Job(pairs, each), data, pool=pool) for each in (Listed(), Forgetful())]

    right, wrong = asyncio.run(check())
    assert right
    assert "merging the states" in wrong.problem


@pytest.mark.parametrize("how", ["right", "semi", "anti"])
@pytest.mark.parametrize("count", [2, 3])
def test_right_semi_and_anti_joins_match_the_reference(small_pool, how, count):
    rng = random.Random(count)
    tables = [[(rng.randrange(40), rng.choice([None, (side, n), n])) for n in range(40)] for side in range(count)]
    tables[0] += [(key, n) for key in ("hot", "alone") for n in range(1500)]  # more than a block
    for table in tables[1:]:
        table += [("hot", "x"), ("hot", "y")]
    *earlier, last = sides = list(map(grouped, tables))
    if how == "right":
        rows = {key: itertools.product(*(side.get(key, [None]) for side in earlier), last[key]) for key in last}
        expected = [(key, row) for key in rows for row in rows[key]]
    else:
        expected = [pair for pair in tables[0] if all((pair[0] in side) == (how == "semi") for side in sides[1:])]

    job = Job({f"t{side}": pairs for side in range(count)}, aiomr.Join(how))
    found = small_pool.run_sync(job, {f"t{side}": items(table) for side, table in enumerate(tables)})

    assert sorted(map(repr, found)) == sorted(map(repr, expected))
