import gzip
import json
import random
from dataclasses import dataclass
from datetime import date, datetime

import pyarrow as pa
import pytest
from support.format_helpers import batches_of, chunks_in_spans, read_in_spans, write
from support.helpers import pairs, records_of

import aiomr
from aiomr.formats import jsonl as module

AWKWARD = [
    *("18446744073709551616", "-9223372036854775809", "1" * 400, "-0", "-0.0", "1e999", "1E2", "1.0", "5e-324"),
    *("NaN", "-Infinity", "0.1234567890123456789012345678", "123456789012345678901234567890.0", "null", " true\t"),
    *(
        r'"\ud800"',
        r'"\ud83d\ude00"',
        r'"\udc00\ud800"',
        r'"\u0000"',
        '"\u2028\x85é"',
        '{"a": 1, "b": 2, "a": 3}',
        "[]",
    ),
]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.jsonl", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return aiomr.jsonl(path, **options)

    return save


@pytest.mark.parametrize("line", AWKWARD, ids=range(len(AWKWARD)))
def test_values_are_those_of_json_loads(saved, line):
    assert repr(read_in_spans(saved(line))) == repr([json.loads(line)])


def test_numbers_are_those_of_json_loads(saved):
    rng = random.Random(0)
    whole = [str(rng.randrange(-(10 ** (digits := rng.randrange(1, 30))), 10**digits)) for _ in range(3000)]
    floats = [f"{number}.{rng.randrange(10**20)}e{rng.randrange(-340, -25)}" for number in whole]

    assert repr(read_in_spans(saved("\n".join(whole + floats)))) == repr(list(map(json.loads, whole + floats)))
    lines = [f'{{"x": {number}}}' for number in floats]
    assert read_in_spans(saved("\n".join(lines)), form="batch") == list(map(json.loads, lines))


@pytest.mark.parametrize("seed", range(12))
def test_every_value_comes_once_with_its_line_and_position(saved, seed):
    rng = random.Random(seed)
    lines = rng.choices([*AWKWARD, "", " \t", "", ""], k=40)
    source = saved(rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines))
    expected = [(f"line {number}", json.loads(line)) for number, line in enumerate(lines, 1) if line.strip()]

    for size in (rng.randrange(1, 9), rng.randrange(9, 200), 10**9):
        found = [
            (chunk.place(at), value) for chunk in chunks_in_spans(source, size) for at, value in enumerate(chunk.data)
        ]
        assert repr(found) == repr(expected)
    (file,), chunk = source.files(), next(chunks_in_spans(source))
    rest = source.read(aiomr.Span(file.path, file.size, chunk.positions()[9], file.size))
    assert repr([value for each in rest for value in each.data]) == repr([value for _, value in expected[9:]])


@pytest.mark.parametrize(
    "bad",
    ['{"a": 1', '{"a": 1}{"a": 2}', '{"a": 1},', "{'a': 1}", '{"a": "\t"}', "[" * 100_000, '{"a": 01}'],
    ids=range(7),
)
@pytest.mark.parametrize("read", [records_of, batches_of])
def test_a_bad_line_is_named_and_can_be_skipped(pool, saved, read, bad):
    source = saved(f'{{"a": 1}}\n\n{bad}\n{{"a": 2}}\n')

    with pytest.raises(aiomr.TaskFailed, match=r"data.jsonl, line 3"):
        read(pool, source)
    assert read(pool, source, skip_bad_records=1) == [{"a": 1}, {"a": 2}]


def test_an_object_spread_over_lines_is_refused_in_a_batch_too(saved):
    with pytest.raises(aiomr.BadRecord, match="one whole value on each line"):
        read_in_spans(saved('{"a": {"b": 0}}\n{"a": {"b": 1}\n}{"a": {"b": 2}}\n'), form="batch")


def test_batches_have_one_schema_however_the_file_is_split(saved):
    source = saved(
        '{"t": "2024-01-01", "x": 1}\n{"x": 2.5, "tags": []}\n{"tags": ["a"], "in": {"p": 1}}\n{"in": {"q": true}}\n'
    )
    inner = pa.struct({"p": pa.int64(), "q": pa.bool_()})
    expected = pa.schema({"t": pa.string(), "x": pa.float64(), "tags": pa.list_(pa.string()), "in": inner})

    for size in (1, 10**9):
        assert {chunk.data.schema for chunk in chunks_in_spans(source, size, "batch")} == {expected}
        assert [row["x"] for row in read_in_spans(source, size, "batch")] == [1, 2.5, None, None]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        *[
            ("1", "1.5"),
            ("1", "1.0"),
            ("1", "true"),
            ("1", '"1"'),
            ("1", str(2**63)),
            ("1.5", str(2**53 + 1)),
            ("null", "1"),
        ],
        *[('"a"', "1"), ('["a"]', '"a"'), ('{"p": 1}', '{"q": 1}'), ("1", '1, "b": 1'), ("[]", "[1]"), ("true", "1")],
    ],
)
def test_a_batch_never_alters_or_drops_a_value(saved, monkeypatch, first, later):
    monkeypatch.setattr(module, "_SAMPLE_LINES", 1)

    with pytest.raises(aiomr.BadRecord, match="types=") as raised:
        read_in_spans(saved(f'{{"a": {first}}}\n{{"a": {later}}}\n'), form="batch")
    assert raised.value.place == "line 2"


def test_types_and_columns(saved):
    text = '{"n": 1, "at": "2024-01-02T03:04:05", "any": 1}\n{"any": "x", "n": 2}\n'
    source = saved(text, columns=["at", "n", "late"], types={"n": float, "at": datetime, "late": str})

    rows = read_in_spans(source, form="batch")
    assert repr(rows) == repr(
        [{"at": datetime(2024, 1, 2, 3, 4, 5), "n": 1.0, "late": None}, {"at": None, "n": 2.0, "late": None}]
    )
    assert read_in_spans(saved(text, columns=["n"])) == [{"n": 1}, {"n": 2}]


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "value",
    [2**70, 1.0, float("nan"), "plain", 'a"\\\n\0é', "\ud800", None, True, (1, ("a", 2.5)), {"a": {'"': [1]}}, {}],
)
def test_lines_are_written_as_json_dumps_would(tmp_path, value):
    write(aiomr.jsonl(tmp_path / "part"), [("k", value)] * 2)

    line = json.dumps({"key": "k", "value": value}, ensure_ascii=value == "\ud800")
    assert (tmp_path / "part").read_text("utf-8") == f"{line}\n{line}\n"


def test_output_columns_and_codec(pool, tmp_path):
    data = [((1, date(2024, 1, 2)), {"a": 1}), ((2, None), Point(5))]
    output = aiomr.jsonl(tmp_path / "out", columns=[None, "day", "*"], codec="gzip")
    pool.run_sync(aiomr.Job(pairs), aiomr.items(data), output=output, split_size=2)

    written = gzip.decompress((tmp_path / "out" / "part-00000.jsonl.gz").read_bytes())
    assert written == b'{"day": "2024-01-02", "a": 1}\n{"day": null, "x": 5}\n'
    assert records_of(pool, aiomr.jsonl(tmp_path / "out"))[1] == {"day": None, "x": 5}
    with pytest.raises(aiomr.OutputError, match="JSON has no bytes"):
        write(aiomr.jsonl(tmp_path / "part"), [(1, b"x")])


def test_a_line_past_the_limit_is_refused(saved):
    with pytest.raises(aiomr.InputError, match="line 2 is longer than 1 kB"):
        read_in_spans(saved(gzip.compress(b"{}\n" + b"1" * 10**6), "a.jsonl.gz", max_record_size="1kB"))


def test_a_list_of_nulls_is_kept_from_arrows_parser(saved, monkeypatch):
    """That of pyarrow 17 to 24 miscounts the items."""
    monkeypatch.delattr("pyarrow.json.read_json")
    rows = [{"x": {"y": [None] * count}} for count in (2, 0, 1)]

    assert read_in_spans(saved("".join(json.dumps(row) + "\n" for row in rows).encode()), form="batch") == rows
