"""Mistakes that could give a plausible but wrong result are errors."""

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
