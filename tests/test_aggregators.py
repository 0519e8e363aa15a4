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
