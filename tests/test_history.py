"""Saving and loading a history."""

import json

import pytest
from support.helpers import ROOT, WORDCOUNT

import aiomr
from aiomr.history import Flow, History, Skipped

GOLDEN = ROOT / "tests" / "data" / "history-1.json"


def test_version_1_loads():
    history = History.load(GOLDEN)
    [first] = history.earlier
    assert (history.state, history.error) == ("failed", "reduce-0 failed: ValueError: café")
    assert history.counters == {"lines": 9}
    assert history.skipped == [Skipped("a.txt", "line 4", "'?'", "KeyError: '?'")]
    assert first.attempts[0].trace == [(0, 0), (1, 40)]
    assert first.stats.map == Flow(10, 400, 70, 900)
    assert (first.stats.backups, first.stats.wasted_seconds, first.stats.phases) == (1, 2, {"map": 0.25})


def test_version_2_is_what_is_saved(tmp_path):
    History.load(GOLDEN).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(GOLDEN.with_stem("history-2").read_bytes())


def test_a_real_pipeline_comes_back_equal(pool, tmp_path):
    def invert(pair):
        aiomr.increment("odd \udc80 name", 0.5)
        yield 1 / (pair[1] - 1), pair[0]

    job = WORDCOUNT | aiomr.Job(invert, aiomr.Count())
    history = pool.run_sync(job, aiomr.items(["a b b", "c c"]), skip_bad_records=1).history
    history.save(tmp_path / "run.json")
    loaded = History.load(tmp_path / "run.json")
    assert len(loaded.skipped) == len(loaded.earlier) == 1
    assert loaded == history
    assert aiomr.Report(loaded).html == aiomr.Report(history).html


def test_a_file_saved_again_by_an_editor_loads(tmp_path):
    (tmp_path / "edited.json").write_text(GOLDEN.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert History.load(tmp_path / "edited.json") == History.load(GOLDEN)


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / "new.json").write_text('{"format": "aiomr history", "version": 3}')
    with pytest.raises(aiomr.InputError, match="version 3, from a newer aiomr"):
        History.load(tmp_path / "new.json")


@pytest.mark.parametrize("content", [b"", b"[]", b"3", b"{}", b"\xff", b"<html>", GOLDEN.read_bytes()[:40]])
def test_another_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(aiomr.InputError, match=r"other\.json is not a history"):
        History.load(tmp_path / "other.json")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(aiomr.InputNotFound, match="absent"):
        History.load(tmp_path / "absent" / "run.json")
    with pytest.raises(aiomr.OutputError, match="absent"):
        History().save(tmp_path / "absent" / "run.json")
