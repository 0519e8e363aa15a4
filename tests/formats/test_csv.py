import bz2
import csv as reference
import gzip
import io
import random
from datetime import date, datetime
from decimal import Decimal

import pytest
from support.format_helpers import batches_of, chunks_in_spans, read_in_spans, write
from support.helpers import cli, pairs, records_of

import aiomr
from aiomr.formats.csv import quoting as csv_quoting
from aiomr.formats.lines import pieces

CLEAN = "id,name,note\n007,Ann,\n2,Bob,x y\n3,Zoë,z\n"
ROWS = list(reference.DictReader(io.StringIO(CLEAN)))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return aiomr.csv(path, **options)

    return save


def random_table(rng):
    """Quoted fields full of what looks like rows and, in half of the tables, bare fields with stray quotes."""

    bare = ["", "a", "\ufeff", *rng.choice([[], ['a"', 'a""', 'a"b"', ' "']])]

    def field():
        if rng.random() < 0.5:
            return '"' + "".join(rng.choices(['""', ",", "\n", "\r\n", "\r", "a", "é"], k=rng.randrange(6))) + '"'
        return rng.choice(bare)

    lines = (f"{field()},{field()}" + rng.choice(["\n", "\r\n", "\r", "\n\n"]) for _ in range(rng.randrange(25)))
    text = "x,y\n" + "".join(line for line in lines if line.rstrip("\r\n") != ",")
    return text.rstrip("\r\n") if rng.random() < 0.3 else text


@pytest.mark.parametrize("seed", range(24))
def test_rows_and_their_lines_match_the_csv_module_at_any_split_size(saved, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(csv_quoting, "_FIRST_WINDOW", rng.choice([1, 5, 1000]))
    monkeypatch.setitem(pieces._READ_BYTES, "records", rng.choice([3, 17, 1000]))
    source = saved(rng.choice(["", "\ufeff"]) + (text := random_table(rng)), delimiter=",", skip_rows=0)
    reader, expected, lines, before = reference.reader(io.StringIO(text, newline="")), [], [], 0
    for row in reader:
        if row and before:
            expected.append(dict(zip("xy", row)))
            lines.append(f"line {before + 1}")
        before = reader.line_num

    for size in (rng.randrange(1, 8), rng.randrange(8, 80), 10**9):
        chunks = list(chunks_in_spans(source, size))
        assert [row for chunk in chunks for row in chunk.data] == expected
        assert [chunk.place(index) for chunk in chunks for index in range(len(chunk.data))] == lines
    assert read_in_spans(source, 31, "batch") == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_task_can_be_split_at_any_rows_position(saved, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setitem(pieces._READ_BYTES, "records", rng.choice([17, 1000]))
    source = saved(rng.choice(["", "\ufeff"]) + random_table(rng), delimiter=",", skip_rows=0)
    (file,), whole, done = source.files(), read_in_spans(source), 0

    for chunk in chunks_in_spans(source):
        for index, position in enumerate(chunk.positions() if chunk.positions else []):
            rest = source.read(aiomr.Span(file.path, file.size, position, file.size))
            assert [row for each in rest for row in each.data] == whole[done + index :]
        done += len(chunk.data)


def test_a_span_looks_back_no_further_than_the_longest_row(saved):
    source = saved('a,b\n"x\ny",1\n' + 'plain,""\n' * 20_000, max_record_size=100)
    asked = []

    def lines(start, end):
        asked.append(start)
        yield b'plain,""\n' * ((end - start) // 9)

    assert not csv_quoting.starts_inside(10**12, lines, b",", 100_000)
    assert min(asked) > 10**12 - 10**6
    assert len(read_in_spans(source, 50_000)) == 20_001


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace(",", other) for other in ";\t|"),
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        "\n\n" + CLEAN.replace("\n2", "\n,,\n  \n\n2") + ",,\n,\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("id,name", "id, name "),
        CLEAN.replace(",", ", ").replace("x y", '  "x y"') + ", , \n",
        "People\n" + CLEAN,
        "People,,\n,,\n" + CLEAN,
        '"People, by name"\nExported today, by us\n\n' + CLEAN,
        "People, by name\n" + CLEAN.replace(",", ";"),
        "# made by a tool, v2\n# and more\n" + CLEAN,
        '\ufeff"id","name","note"\n"007","Ann",""\n"2","Bob","x y"\n"3","Zoë","z"\n',
    ],
)
def test_files_as_people_save_them(saved, content):
    for size in (5, 10**9):
        assert read_in_spans(saved(content), size) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_other_encodings_are_read_when_named_and_refused_when_not(pool, saved, encoding):
    assert read_in_spans(saved(CLEAN.encode(encoding), encoding=encoding), 9) == ROWS
    with pytest.raises(aiomr.TaskFailed, match="encoding="):
        records_of(pool, saved(CLEAN.encode(encoding)))


def test_each_file_has_its_own_header_and_codec(pool, saved, tmp_path):
    saved(gzip.compress(CLEAN.encode()), "a.csv.gz")
    saved("note;name;id\n;Ann;007\n", "b.csv")
    saved("", "c.csv")
    saved("id,name,note\n", "d.csv")

    assert records_of(pool, aiomr.csv(tmp_path), split_size=11) == [*ROWS, ROWS[0]]
    assert batches_of(pool, aiomr.csv(tmp_path, columns=["id"])) == [{"id": id} for id in ("007", "2", "3", "007")]


def test_bzip2_is_split_even_inside_quotes(saved):
    text = "a,b\n" + "".join(f'{number},"1,2\n3,4\n5,6\n"\n' for number in range(40))
    source = saved(b"".join(bz2.compress(text[at : at + 70].encode()) for at in range(0, len(text), 70)), "t.csv.bz2")

    assert source.files()[0].divisible
    assert read_in_spans(source, 90) == [{"a": str(number), "b": "1,2\n3,4\n5,6\n"} for number in range(40)]


def test_types(saved):
    types = {"n": int, "x": float, "ok": bool, "day": date, "price": Decimal}
    source = saved("zip;n;x;ok;day;price\n007;007;1,5;TRUE;2024-02-29;0,10\nNA;;;;;\n", types=types, decimal=",")

    first = {"zip": "007", "n": 7, "x": 1.5, "ok": True, "day": date(2024, 2, 29), "price": Decimal("0.10")}
    assert repr(read_in_spans(source)) == repr([first, dict.fromkeys(first) | {"zip": "NA"}])
    assert read_in_spans(source, form="batch")[0] == first


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,2\n3,4\n", {"header": False}, [{"column1": "1", "column2": "2"}, {"column1": "3", "column2": "4"}]),
        ("a,a\n1,2\n", {"header": False, "skip_rows": 1, "columns": ["x", "y"]}, [{"x": "1", "y": "2"}]),
        ("by,us\na,b\n1,2\n", {"skip_rows": 1}, [{"a": "1", "b": "2"}]),
        ('a\tb\n"1\t2"\n', {"quoting": False}, [{"a": '"1', "b": '2"'}]),
        (",a\n0,1\n", {}, [{"column1": "0", "a": "1"}]),
        ("a;b\n1,5;2,5\n", {}, [{"a": "1,5", "b": "2,5"}]),
        ("name\nAnn\nx;y\nBob\n", {}, [{"name": "Ann"}, {"name": "x;y"}, {"name": "Bob"}]),
        ('a, b\n"1, ", "2, \n, 3"\n', {}, [{"a": "1, ", "b": "2, \n, 3"}]),
        ("a,b\n1, 2\n", {}, [{"a": "1", "b": " 2"}]),
        ("a,b\n1,\n", {}, [{"a": "1", "b": ""}]),
    ],
)
def test_shapes(saved, content, options, expected):
    assert read_in_spans(saved(content, **options), 3) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('a,b\n"1\n",2\n3\n', {}, r"1 fields, but the header on line 1 has 2.*table.csv, line 4"),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", {}, r"3 fields, but the header on line 1 has 2"),
        ("a,b,\n1,2,3\n", {}, r"column 3, which the header on line 1 does not name.*line 2"),
        ("Title\n\na,b,a\n1,2,3\n", {}, r"line 3 has the column 'a' twice.*table.csv"),
        ('a,b\n1,2\n3,"4\n5,6\n', {}, r"line 3 is never closed"),
        ('a,"b\n1,2\n', {}, r"never closed"),
        ('a,b\n1,"x \\"y\\" z"\n', {}, r"line 2 has .* pass escape="),
        ("a,b\n1,2\n1,x\n", {"types": {"b": int}}, r"column 'b'.*'x'.*line 3"),
        ("a,b\n1,2\n", {"columns": ["B"]}, r"no column 'B'. The columns are \['a', 'b'\]"),
        ("price\n1,5\n2,5\n", {}, r"could be a title or the header"),
        ("name\nDoe, Jane\nRoe, Rick\n", {}, r"could be a title or the header"),
        ("name,\nAnn,1\nBob,2\n", {}, r"could be a title or the header"),
        ("a,b;c\n1,2;3\n", {}, r"delimiter could be ',' or ';'"),
        ('a,b\n1,"' + "x\n" * 300_000, {"max_record_size": "1kB"}, r"line 2 is longer than 1 kB"),
        ('a,b\n1,2\n3,"' + "x\n" * 600 + '"\n', {"max_record_size": "1kB"}, r"line 3 is longer than 1 kB"),
        ("x" * 5000, {"max_record_size": "1kB"}, r"line 1 is longer than 1 kB"),
    ],
    ids=range(16),
)
def test_bad_files_are_refused_by_place(pool, saved, content, options, message):
    with pytest.raises(aiomr.TaskFailed, match="(?s)" + message):
        records_of(pool, saved(content, **options), split_size="10MB")


def test_bad_rows_can_be_skipped(pool, saved):
    source = saved(b'a,b\n1,2\nragged\n3,"\n"\n\xff,4\nx,5\n6,7\n', types={"a": int})

    result = pool.run_sync(aiomr.Job(lambda row: [(row["a"], None)]), source, skip_bad_records=3, split_size=9)

    assert [key for key, _ in result] == [1, 3, 6]
    assert sorted(each.place for each in result.skipped) == ["line 3", "line 6", "line 7"]


def test_what_is_written_reads_back(tmp_path):
    rng = random.Random(0)
    data = [tuple("".join(rng.choices('a",;\n é', k=rng.randrange(4))) for _ in range(2)) for _ in range(500)]
    source = write(aiomr.csv(path := tmp_path / "part"), data)

    with path.open(newline="", encoding="utf-8") as file:
        assert list(map(tuple, reference.reader(file))) == [("key", "value"), *data]
    assert [tuple(row.values()) for row in read_in_spans(source, 999)] == data


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "-cmd|x"]
    harmless = [-5, -1.5, "-5", "+3.2e5", Decimal("-0.1"), float("-inf"), "-", "a=b"]
    data = list(enumerate(formulas + harmless))

    def cells(**options):
        source = write(aiomr.csv(tmp_path / "part", columns=[None, "=name"], **options), data)
        with open(source.paths[0], newline="") as file:
            return [cell for (cell,) in reference.reader(file)]

    assert cells() == [*("'" + text for text in ["=name", *formulas]), *map(str, harmless)]
    assert cells(raw=True) == ["=name", *formulas, *map(str, harmless)]


def test_columns_name_the_spread_fields(pool, tmp_path):
    data = [(("Oslo", 2024), (1.0, None, {"a": [1]}))]
    output = aiomr.csv(
        tmp_path / "out", columns=["city", "year", "x", "y", "more"], delimiter=";", decimal=",", codec="gzip"
    )
    pool.run_sync(aiomr.Job(pairs), aiomr.items(data), output=output)

    written = gzip.decompress((tmp_path / "out" / "part-00000.csv.gz").read_bytes())
    assert written == b'city;year;x;y;more\nOslo;2024;"1,0";;"{""a"": [1]}"\n'
    with pytest.raises(aiomr.OutputError, match="has 5 fields, but columns= names 2"):
        write(aiomr.csv(tmp_path / "part", columns=["a", "b"]), data)


def test_dicts_can_be_written_as_rows(tmp_path):
    write(aiomr.csv(tmp_path / "part", columns=[None, "*"]), enumerate(ROWS))

    assert (tmp_path / "part").read_bytes() == CLEAN.encode()


def test_the_command_line_reads_stdin_and_prints_one_table(tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import aiomr\njob = aiomr.Job(lambda row: [(row['name'], row['id'])], aiomr.Sum())"
    )
    flags = ["--format", "csv", "--types", "id=int", "--output-format", "csv", "--output-columns", "who,total", "-p", 3]
    flags += ["--scratch", tmp_path / "new", "--report", tmp_path / "report.html"]

    done = cli("run", job, "-", *flags, input=CLEAN, encoding="utf-8")

    header, *lines = done.stdout.splitlines()
    assert (header, sorted(lines)) == ("who,total", ["Ann,7", "Bob,2", "Zoë,3"])
    assert not list((tmp_path / "new").iterdir())
    assert "<html" in (tmp_path / "report.html").read_text()


def test_one_column_that_holds_semicolons_is_not_taken_for_a_title_and_a_table(pool, tmp_path):
    (file := tmp_path / "tags.csv").write_text("tags\nred;blue\ncat;dog\nx;y\n")
    with pytest.raises(aiomr.TaskFailed, match="could be a title or the header"):
        records_of(pool, aiomr.csv(file))
    assert records_of(pool, aiomr.csv(file, delimiter=","))[0] == {"tags": "red;blue"}


@pytest.mark.parametrize("kind", [Decimal, float])
def test_a_point_is_not_a_decimal_mark_where_the_comma_is(saved, kind):
    with pytest.raises(aiomr.InputError, match="in the column 'price'"):
        read_in_spans(saved("id;price\n1;2,5\n2;1.234\n", types={"price": kind}, decimal=","))


def test_times_keep_their_zones(pool, tmp_path):
    times = ["2024-01-01T05:00:00Z", "2024-01-01 05:00:00+02:00", "2024-01-01T05:00"]
    (tmp_path / "in.csv").write_text("\n".join(["t", *times]))
    found = records_of(pool, aiomr.csv(tmp_path / "in.csv", types={"t": datetime}))
    assert repr(found) == repr([{"t": datetime.fromisoformat(time)} for time in times])


def test_a_hexadecimal_int_is_a_bad_record_and_never_wraps(pool, tmp_path):
    (tmp_path / "in.csv").write_text("id,n\n0x1F,1\nb,0xFFFFFFFFFFFFFFFF\n")
    source = aiomr.csv(tmp_path / "in.csv", types={"n": int})
    with pytest.raises(aiomr.TaskFailed, match=r"(?s)'n', the value is hexadecimal.*line 3"):
        records_of(pool, source)
    assert records_of(pool, source, skip_bad_records=1) == [{"id": "0x1F", "n": 1}]


def test_each_bad_row_is_explained_by_its_own_fault(saved):
    source = saved('a,b,c\n1,2,x\n1,y,x\n\ufeff1,2\n"3\n",z,x,4\n3,4,x\n', columns=["c", "b"], types={"b": int})
    bad = []
    assert read_in_spans(source, reject=bad.append) == [{"c": "x", "b": 2}, {"c": "x", "b": 4}]
    assert [(each.place, str(each).partition(". ")[0]) for each in bad] == [
        ("line 3", "in the column 'b', 'y' cannot be read as int64"),
        ("line 4", "the row has 2 fields, but the header on line 1 has 3"),
        ("line 5", "the row has 4 fields, but the header on line 1 has 3"),
    ]
