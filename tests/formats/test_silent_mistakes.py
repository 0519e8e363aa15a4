"""Mistakes that could give a plausible but wrong result are errors."""

import zipfile

import pytest

import aiomr


@pytest.mark.parametrize("source", [aiomr.text, aiomr.csv, aiomr.jsonl])
@pytest.mark.parametrize("options", [{}, {"errors": "replace"}, {"encoding": "latin-1"}])
def test_utf16_is_not_read_as_another_encoding(pool, tmp_path, source, options):
    (path := tmp_path / "a").write_text("1\n2\n", encoding="utf-16")

    with pytest.raises(aiomr.Error, match="pass encoding='utf-16'"):
        pool.run_sync(aiomr.Map(str), source(path, **options), skip_bad_records=5)


def test_a_header_that_names_only_its_last_column_is_not_taken_for_a_title(pool, tmp_path):
    (path := tmp_path / "a.csv").write_text(",,total\nann,x,unknown\nbob,y,3\n")

    with pytest.raises(aiomr.Error, match="could be a title or the header"):
        pool.run_sync(aiomr.Map(dict), aiomr.csv(path))
    assert len(pool.run_sync(aiomr.Map(dict), aiomr.csv(path, skip_rows=0))) == 2


def test_text_that_only_starts_like_utf16_is_read(pool, tmp_path):
    (path := tmp_path / "a").write_bytes(b"\xff\xfeab\n")

    assert list(pool.run_sync(aiomr.Map(str), aiomr.text(path, encoding="latin-1"))) == ["\xff\xfeab"]


@pytest.mark.parametrize("output", [aiomr.csv, aiomr.jsonl, aiomr.parquet, aiomr.avro])
@pytest.mark.parametrize("split_size", [1, 3])
def test_a_column_that_no_dict_has_is_refused(pool, tmp_path, output, split_size):
    def write(name, **options):
        rows = aiomr.items([{"a": 1}, {"a": 2, "rare": 3}, {"a": 4}])
        pool.run_sync(aiomr.Map(dict), rows, output=output(tmp_path / name, **options), split_size=split_size)

    write("rare", columns=["a", "rare"])
    write("declared", columns=["a", "b"], types={"b": int})
    with pytest.raises(aiomr.OutputError, match="'raer', but no record"):
        write("misspelt", columns=["a", "raer"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["declared", "rare"]


def test_a_missing_side_of_a_join_cannot_shift_the_fields_of_text(pool, tmp_path):
    def lines(how, *steps):
        job = aiomr.Job({"left": None, "right": None}, aiomr.Join(how))
        sources = {"left": aiomr.items([(1, ("a", "b"))]), "right": aiomr.items([(1, "x"), (2, "y")])}
        pool.run_sync(job | steps[0] if steps else job, sources, output=tmp_path / how, partitions=1)
        return (tmp_path / how / "part-00000").read_text().splitlines()

    assert lines("left") == ["1\ta\tb\tx"]
    with pytest.raises(aiomr.Error, match="fields would shift"):
        lines("outer")
    filled = aiomr.Map(lambda p: (p[0], (p[1][0] or (None, None), p[1][1])))
    assert lines("outer", filled) == ["1\ta\tb\tx", "2\t\t\ty"]


def test_an_output_that_holds_an_archive_being_read_is_not_replaced(pool, tmp_path):
    pool.run_sync(aiomr.Map(str), aiomr.items(["old"]), output=(out := tmp_path / "out"))
    with zipfile.ZipFile(part := out / "part-00000", "w") as archive:
        archive.writestr("a.txt", "kept\n")

    with pytest.raises(aiomr.OutputExists, match="holds an input"):
        pool.run_sync(aiomr.Map(str), f"zip://*.txt::{part}", output=out, overwrite=True)
