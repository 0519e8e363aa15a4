"""Telling a CSV file's header from a title above it."""

import random

import pytest
from support.format_helpers import read_in_spans

import aiomr

WORDS = ["Action", "Drama", "film noir", "War", "Zoë", "R2D2"]
FIGURES = ["7", "1999", "-2.5", "2024-02-29", "12%"]


@pytest.fixture
def read(tmp_path):
    def rows(text, **options):
        (path := tmp_path / "table.csv").write_text(text, newline="")
        return read_in_spans(aiomr.csv(path, **options))

    return rows


@pytest.mark.parametrize(
    "text",
    [
        "movie genres\nAction|Drama\nComedy|Drama\nCrime|War\n",
        "movie genres\n\nAction|Drama\nComedy|Drama\nCrime|War\n",
        "movie genres\nWar\nAction|Drama\nComedy|Drama\nCrime|War\n",
        "# genres\nAction;Drama\nComedy;Drama\n",
        "full name\r\r\nDoe,Jane\r\r\nRoe,Rick\r\r\n",
        "name and age\nAnn;n/a\nBob;41\nCy;7\n",
        "path and size\na\tb\t1\nc\td\t2\n",
        "tags\na|b\n1|2\n3|4\n",
        "Shirt Sizes Sold\nS;M\n38;40\n42;44\n",
        "range\nlow, high\n1, 2\n",
        "name,,\nAnn,x,y\nBob,z,w\n",
        ",,total\nAnn,x,1\nBob,z,2\n",
        "a,b,\nx,y,\n\nu,v,w\nq,r,s\n",
    ],
)
def test_a_header_is_never_taken_for_a_title(read, text):
    with pytest.raises(aiomr.InputError, match=r"line 1 could be a title or the header.*skip_rows=0"):
        read(text)


def test_the_options_that_the_error_names_settle_the_doubt(read):
    text = "\nmovie genres\nAction|Drama\nCrime|War\n"
    with pytest.raises(aiomr.InputError, match=r"on line 3, pass skip_rows=2 and delimiter='\|'"):
        read(text)
    assert read(text, skip_rows=0) == [{"movie genres": "Action|Drama"}, {"movie genres": "Crime|War"}]
    assert read(text, skip_rows=2, delimiter="|") == [{"Action": "Crime", "Drama": "War"}]
    assert read(text, columns=["Drama"]) == [{"Drama": "War"}]


@pytest.mark.parametrize("title", ["People\n\n", "People,\n,\n", "# by a tool\n", "People\n\nBy us\n"])
def test_a_marked_title_above_a_table_of_text(read, title):
    assert read(title + "name,city\nAnn,Oslo\nBob,Rome\n")[0] == {"name": "Ann", "city": "Oslo"}


@pytest.mark.parametrize("title", ["Sales report 2024", "Shop: Oslo", "What we sold last week", "Sales\n", "Sales;"])
def test_a_title_above_figures(read, title):
    assert read(f"{title}\nitem;price\ntea;2\njam;4\n")[0] == {"item": "tea", "price": "2"}


def test_years_can_be_names(read):
    assert read("Growth\nland,2019,2020\nNO,1.1,-1.3\n") == [{"land": "NO", "2019": "1.1", "2020": "-1.3"}]


def test_skip_rows_may_not_pass_over_everything(read):
    for options in ({"skip_rows": 2}, {"skip_rows": 3, "header": False}):
        with pytest.raises(aiomr.InputError, match="passes over the whole file"):
            read("a,b\n1,2\n", **options)
    assert read("a,b\n", skip_rows=1, header=False) == read("", skip_rows=1) == []


def random_rows(rng, kinds):
    return [[rng.choice(kind) for kind in kinds] for _ in range(rng.randrange(1, 8))]


@pytest.mark.parametrize("seed", range(100))
def test_one_column_is_read_as_one_or_the_doubt_is_named(read, seed):
    rng = random.Random(seed)
    name, joiner = rng.choice(["tags", "movie genres", "Top 10"]), rng.choice([";", "|", "\t", ",", ", ", " | "])
    kinds = rng.choices([WORDS, WORDS, FIGURES], k=rng.randrange(2, 5))
    values = [joiner.join(row[: rng.choice([1, 9, 9, 9, 9])]) for row in random_rows(rng, kinds)]
    if joiner not in ",\t" and rng.random() < 0.5:
        values.insert(0, joiner.join(WORDS[: len(kinds)]))
    try:
        found = read("\n".join([name, *values]))
    except aiomr.InputError as error:
        assert "skip_rows=" in str(error)
    else:
        assert found == [{name: value} for value in values]


@pytest.mark.parametrize("seed", range(100))
def test_a_table_is_read_under_its_title_or_the_doubt_is_named(read, seed):
    rng = random.Random(seed)
    kinds, delimiter = rng.choices([WORDS, FIGURES], k=rng.randrange(2, 5)), rng.choice(",;\t|")
    names, rows = ["id", "full name", "q1", "note"][: len(kinds)], random_rows(rng, kinds)
    title = rng.choice(
        [[], ["Report"], ["Sales in 2024", ""], ["# by a tool"], ["Report" + delimiter * len(kinds[1:])]]
    )
    text = "\n".join([*title, *map(delimiter.join, [names, *rows])])
    expected = [dict(zip(names, row)) for row in rows]
    try:
        assert read(text) == expected
    except aiomr.InputError as error:
        assert FIGURES not in kinds or (title == ["Report"] and delimiter in ";|")
        assert title and f"skip_rows={len(title)} and" in str(error)
    assert read(text, skip_rows=len(title)) == expected
