"""CSV escapes, null markers and converters."""

import csv
import io
import json
import random
import re
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from support.format_helpers import batches_of, read_in_spans
from support.helpers import records_of

import aiomr
from aiomr.formats.csv import quoting
from aiomr.formats.lines import pieces


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        (path := tmp_path / "table.csv").write_bytes(content.encode())
        return aiomr.csv(path, **options)

    return save


@pytest.mark.parametrize("seed", range(60))
def test_escaped_files_are_read_at_any_split_size_and_never_misread(saved, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(quoting, "_FIRST_WINDOW", rng.choice([1, 5, 1000]))
    monkeypatch.setitem(pieces._READ_BYTES, "records", rng.choice([3, 17, 1000]))
    names = rng.choice([["x", "y"], ["x", "y"], ["x"], ['x"', "y"]])
    rows = [
        {name: "".join(rng.choices('""\\,\naé', k=rng.randrange(1, 5))) for name in names} for _ in range(seed % 9 + 1)
    ]
    style = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.DictWriter(file := io.StringIO(), names, doublequote=False, escapechar="\\", quoting=style)
    writer.writeheader()
    writer.writerows(rows)
    text, options = file.getvalue(), {"delimiter": ",", "skip_rows": 0}

    for size in (rng.randrange(1, 9), 10**9):
        assert read_in_spans(saved(text, escape="\\", **options), size) == rows
        if '\\"' in text:
            with pytest.raises(aiomr.InputError, match="escape="):
                read_in_spans(saved(text, **options), size, reject=lambda bad: None)


@pytest.mark.parametrize(
    ("row", "options", "cells"),
    [
        (r'C:\data\,"a\b"', {"escape": "\\"}, ["C:\\data\\", r"a\b"]),
        (r"a\,b,c\d", {"escape": "\\", "quoting": False}, ["a,b", r"c\d"]),
        (r'"a^"b","c""d"', {"escape": "^"}, ['a"b', 'c"d']),
        (r'"C:\data\",1', {"escape": ""}, ["C:\\data\\", "1"]),
        (r'"C:\data\","1"', {}, ["C:\\data\\", "1"]),
        (r'"{""a"": ""\""""}",1', {}, [r'{"a": "\""}', "1"]),
    ],
)
def test_an_escape_that_escapes_nothing_is_text(saved, row, options, cells):
    assert read_in_spans(saved(f"x,y\n{row}\n", **options), 3) == [dict(zip("xy", cells))]


@pytest.mark.parametrize("form", ["records", "batch"])
def test_null_markers_apply_to_every_column(saved, form):
    types = {"n": int, "d": Decimal, "c": len, "k": pa.dictionary(pa.int32(), pa.string())}
    source = saved('s,n,d,c,k\nNA,-999,"NA",NA,NA\n,1,,abc,NAN\n', null_values=["NA", "-999"], types=types)
    assert read_in_spans(source, form=form) == [
        dict.fromkeys("sndck"),
        {"s": "", "n": 1, "d": None, "c": 3, "k": "NAN"},
    ]
    assert read_in_spans(saved("a,b\n,1\n", null_values=""), form=form) == [{"a": None, "b": "1"}]


def test_converters_travel_to_workers_and_their_failures_are_bad_records(pool, saved):
    source = saved("a,b\n$1,[1]\n$x,[2]\n,[]\n", types={"a": lambda text: int(text[1:]), "b": json.loads})
    with pytest.raises(
        aiomr.TaskFailed, match=r"(?s)column 'a', the converter failed on '\$x' with ValueError.*line 3"
    ):
        records_of(pool, source)
    for read in (records_of, batches_of):
        assert read(pool, source, skip_bad_records=1) == [{"a": 1, "b": [1]}, {"a": None, "b": []}]


@pytest.mark.parametrize(
    ("cell", "kind", "cure"),
    [
        ("1,5", float, "decimal=','"),
        ("1,5", Decimal, "pass decimal=','"),
        ("1.5", int, "float"),
        ("NA", int, "null_values=['NA']"),
        ("1/2/2024", date, "converter"),
    ],
)
def test_a_cell_that_fails_its_type_names_the_cure(saved, cell, kind, cure):
    with pytest.raises(aiomr.BadRecord, match=re.escape(cure)):
        read_in_spans(saved(f"a;b\n1;{cell}\n", types={"b": kind}))


@pytest.mark.parametrize("options", [{"escape": "ab"}, {"escape": ","}, {"null_values": [0]}, {"null_values": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(aiomr.UsageError, match=next(iter(options))):
        aiomr.csv("in", **options)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_standard_rows_with_a_backslash_before_a_quote_need_no_option(pool, tmp_path, quoting):
    cells = ["C:\\a,b\\", "a,\\\\", json.dumps({"say": 'a "b"'}), "\\"]
    with open(path := tmp_path / "in.csv", "w", newline="") as file:
        csv.writer(file, quoting=quoting).writerows([("cell", "n"), *((cell, 1) for cell in cells)])
    assert [row["cell"] for row in pool.run_sync(aiomr.Map(dict), aiomr.csv(path))] == cells
