"""What `help()` says of the aggregators and of `desc`. Their results are tested with whole jobs elsewhere."""

import doctest

import pytest

import aiomr


@pytest.mark.parametrize(
    "name",
    [
        "Aggregates",
        "Aggregator",
        "Associative",
        "Count",
        "CountDistinct",
        "Max",
        "Mean",
        "Median",
        "Min",
        "Sum",
        "Top",
        "desc",
    ],
)
def test_the_example_in_the_docstring_is_right(name):
    example = doctest.DocTestParser().get_doctest(getattr(aiomr, name).__doc__, {"aiomr": aiomr}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("n", [0, -1, 2.5, "3", True])
def test_top_refuses_what_is_not_a_count(n):
    with pytest.raises(aiomr.UsageError, match="whole number from 1 up"):
        aiomr.Top(n)


@pytest.mark.parametrize(
    ("aggregator", "expected"), [(aiomr.Mean(), 2), (aiomr.Count(), 3), (aiomr.CountDistinct(), 3)]
)
def test_sort_values_is_never_given_an_aggregators_states(pool, aggregator, expected):
    job = aiomr.Job(lambda n: [("k", n)], aggregator, sort_values={0: "a", 2: "b", 4: "c"}.__getitem__)
    assert pool.run_sync(job, aiomr.items([0, 2, 4]), combine=False).to_dict() == {"k": expected}
