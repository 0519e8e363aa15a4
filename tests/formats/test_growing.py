"""Logs that grow, or change in other ways, while a job reads them."""

import os

import pytest
from support.helpers import records_of

import aiomr


def run(pool, source, change, **options):
    """Return the records of a job whose mapper changes its input at every call."""

    def mapper(record):
        change(record)
        yield repr(record), None

    return [record for record, _ in pool.run_sync(aiomr.Job(mapper), source, **options)]


def appender(path):
    def append(_):
        with path.open("a") as log:
            log.write("\n9\n")

    return append


@pytest.mark.parametrize(
    ("format", "options", "content", "records"),
    [
        (aiomr.text, {}, "a\nb\n", ["a", "b"]),
        (aiomr.text, {}, "a\r\r", ["a", ""]),
        (aiomr.text, {}, "a\r\nb\r\n" + "half" * 3000, ["a", "b"]),
        (aiomr.text, {"record_start": "#"}, "#a\n#b\nc\n#ha", ["#a", "#b\nc"]),
        (aiomr.text, {"delimiter": "\n\n"}, "a\n\nb\nha", ["a", "b"]),
        (aiomr.jsonl, {}, '1\n2\n{"ha', [1, 2]),
        (aiomr.csv, {}, "x,y\n1,2\n3", [{"x": "1", "y": "2"}]),
        (aiomr.csv, {}, 'x,y\n1,2\n3,"a\nb', [{"x": "1", "y": "2"}]),
    ],
    ids=range(8),
)
def test_a_growing_log_is_read_to_its_last_whole_line(pool, tmp_path, format, options, content, records):
    (path := tmp_path / "log").write_bytes(content.encode())
    assert run(pool, format(path, **options), appender(path), split_size=10**6) == list(map(repr, records))


def test_a_log_that_stays_as_it_is_keeps_its_last_line(pool, tmp_path):
    (path := tmp_path / "log").write_text("a\nb\nlast")
    for size in (1, 5, 99):
        assert records_of(pool, path, split_size=size) == ["a", "b", "last"]


def test_a_retry_follows_the_first_verdict(pool, tmp_path):
    (path := tmp_path / "log").write_text("a\nlast")
    append = appender(path)

    def grow_and_die(line):
        if line == "last" and aiomr.context().attempt == 0:
            append(line)
            os._exit(1)

    assert run(pool, path, grow_and_die, split_size=99) == ["'a'", "'last'"]


@pytest.mark.parametrize("change", ["cut", "rewrite", "rewrite longer", "replace", "whole file grows"])
def test_any_other_change_fails(pool, tmp_path, change):
    (path := tmp_path / "log").write_text("a\nb\n")
    os.utime(path, (1, 1))

    def apply(_):
        target = tmp_path / "new" if change == "replace" else path
        target.write_text({"cut": "a\n", "rewrite": "a\nc\n", "rewrite longer": "a\nc\nd\n"}.get(change, "a\nb\nc\n"))
        target.replace(path)

    with pytest.raises(aiomr.TaskFailed, match="changed while the job ran"):
        run(pool, aiomr.text(path, whole_files=change == "whole file grows"), apply, split_size=99)
