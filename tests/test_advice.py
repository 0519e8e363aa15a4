"""A newcomer's usual mistakes get advice that works."""

import bdb

import pytest

import aiomr


def run(job, source, **settings):
    return aiomr.run_sync(job, source, backend="inline", **settings)


def test_a_csv_file_read_as_text_names_its_format(tmp_path):
    (path := tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(aiomr.TaskFailed, match=r"aiomr\.csv\(\.\.\.\)"):
        run(aiomr.Map(lambda row: row["a"]), path, max_attempts=1)


@pytest.mark.parametrize("skipped", [0, 5])
def test_quitting_the_debugger_stops_the_job(tmp_path, skipped):
    def leave(_):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        raise bdb.BdbQuit

    with pytest.raises(aiomr.TaskFailed, match="debugger quit"):
        run(aiomr.Map(leave), aiomr.items([1]), skip_bad_records=skipped)
    assert (tmp_path / "calls").read_text() == "x"


def test_the_length_of_values_advises_a_list():
    with pytest.raises(aiomr.TaskFailed, match=r"values = list\(values\)"):
        run(aiomr.Job(lambda n: [(n, n)], lambda k, v: [(k, len(v))]), aiomr.items([1, 1]), max_attempts=1)


def test_a_result_is_not_taken_for_a_dict():
    result = run(aiomr.Job(lambda word: [(word, 1)], aiomr.Sum()), aiomr.items(["a"]))
    assert ("a", 1) in result
    for mistake in (lambda: result["a"], lambda: "a" in result):
        with pytest.raises(aiomr.UsageError, match="to_dict"):
            mistake()


def test_a_value_that_sum_refuses_names_its_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n")
    with pytest.raises(aiomr.TaskFailed, match=r"input: .*a\.txt"):
        run(aiomr.Job(lambda line: [(line, None)], aiomr.Sum()), path)


def test_a_generator_from_map_advises_flatmap():
    with pytest.raises(aiomr.TaskFailed, match="FlatMap"):
        run(aiomr.Map(lambda word: (letter for letter in word)), aiomr.items(["a"]))


def test_a_memory_limit_is_shown_in_the_unit_that_was_given():
    with pytest.raises(aiomr.UsageError, match="memory_limit of 20MB"):
        aiomr.run_sync(aiomr.Map(str), aiomr.items([1]), memory_limit="20MB", workers=1)


def test_a_plain_output_named_like_a_format_is_warned_of(tmp_path, caplog):
    run(aiomr.Map(str), aiomr.items([1]), output=tmp_path / "out.csv")
    assert "aiomr.csv(...)" in caplog.text


def test_a_scheme_may_be_in_capitals():
    assert list(aiomr.text("S3://bucket/In").paths) == ["s3://bucket/In"]
