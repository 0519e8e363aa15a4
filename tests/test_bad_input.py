"""Each mistake gets an error that says what, where and what next, and nothing is lost."""

import functools
import os
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
from support.helpers import WORDCOUNT, listed, pairs, parts_of, words

import aiomr
from aiomr import Job, items


def failure(pool, job, source=("a b", "a"), **options):
    with pytest.raises(aiomr.TaskFailed) as caught:
        pool.run_sync(job, items(source) if isinstance(source, tuple) else source, **options)
    return caught.value


def parse(line):
    yield "total", int(line)


@pytest.mark.parametrize("split_size", [None, 700])
def test_a_mappers_error_has_the_path_line_record_and_traceback(pool, tmp_path, split_size):
    (tmp_path / "1.txt").write_text("1\n" * 50)
    (tmp_path / "2.txt").write_bytes(b"1\r\n" * 1233 + b"oops\r\n" + b"1\r\n" * 50)

    error = failure(pool, Job(parse, aiomr.Sum()), tmp_path, split_size=split_size)

    assert (error.path, error.place, error.record) == (str(tmp_path / "2.txt"), "line 1234", "'oops'")
    assert f"{tmp_path / '2.txt'}, line 1234" in str(error)
    assert 'in parse\n      yield "total", int(line)' in str(error)
    assert isinstance(error.__cause__, ValueError)
    assert error.history.state == "failed"
    assert [attempt.outcome for attempt in error.history.attempts if attempt.task == error.task] == ["failed"] * 2


class Backwards(str):
    def __lt__(self, other):
        return str.__gt__(self, other)


def fail_on_b(key, *_):
    return 1 / (key != "b")


@pytest.mark.parametrize(
    "job",
    [
        Job(words, lambda key, values: [(key, fail_on_b(key))]),
        Job(words, listed, combiner=lambda key, values: [(key, fail_on_b(key))]),
        Job(words, listed, partitioner=lambda key, count: int(fail_on_b(key)) - 1),
        Job(words, listed, sort_key=fail_on_b),
        Job(lambda line: [(word, word) for word in line.split()], listed, sort_values=fail_on_b),
        Job(lambda line: [(word, word) for word in line.split()], aiomr.Associative(lambda a, b: fail_on_b(a) and a)),
    ],
)
def test_an_error_after_the_mapper_names_the_key(pool, job):
    error = failure(pool, job, ("a b c a b c",), partitions=2)
    assert error.key == "'b'"
    assert "ZeroDivisionError" in str(error)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("ab", "must yield .* pairs, but it yielded 'ab'"),
        (("a", 1, 2), r"it yielded \('a', 1, 2\)"),
        ({"a": 1, "b": 2}, "must yield"),
        (None, "it yielded None"),
        ((["a"], 1), "a list cannot be a key"),
        ((("a", {}), 1), "a dict cannot be a key"),
        ((type("Caseless", (str,), {"__eq__": lambda a, b: True})("a"), 1), "a Caseless cannot be a key"),
    ],
)
def test_something_that_is_no_pair_names_its_record(pool, bad, message):
    job = Job(lambda record: [bad if record == "second" else ("a", 1)], listed)
    with pytest.raises(aiomr.TaskFailed, match=message) as caught:
        pool.run_sync(job, items(["first", "second", "third"]), split_size=3)
    assert (caught.value.place, caught.value.record) == ("item 1", "'second'")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job(lambda line: (line, 1)), "returned the tuple .* yield it"),
        (Job(lambda line: {line: 1}), r"\.items\(\)"),
        (Job(words, lambda key, values: (key, 1)), "reducer returned the tuple"),
        (Job(words, listed, combiner=lambda key, values: [(key.upper(), 1)]), "changed the key 'a' to 'A'"),
        (Job(words, listed, partitioner=lambda key, count: -1), "returned -1.* from 0 to 1"),
        (Job(words, listed, partitioner=lambda key, count: 0.0), "returned 0.0"),
        (Job(words, listed, sort_key=lambda key: functools.cmp_to_key(min)(key)), "aiomr.desc"),
        (Job(lambda line: [(line, {})], listed, sort_values=True), "a dict cannot be ordered by"),
        (Job(words, listed, sort_key=lambda key: Backwards(key)), "its own __lt__"),
        (Job(lambda line: [(np.datetime64("NaT"), 1)], listed), "NaT cannot be a key"),
        (Job(lambda line: [(line, Fraction(1))], aiomr.Median()), "takes ints, floats"),
        (Job(lambda line: [(line, "3")], aiomr.Sum()), "'3' is not a number"),
        (Job(lambda line: [(line, threading.Lock())]), "cannot be pickled"),
        (Job(aiomr.batched(lambda batch: (batch, [1, 2, 3]))), "unequal lengths"),
        (Job(aiomr.batched(lambda batch: batch)), r"must return \(keys, values\)"),
    ],
)
def test_a_broken_contract_is_named(pool, job, message):
    with pytest.raises(aiomr.TaskFailed, match=message):
        pool.run_sync(job, items(["a b", "a"]))


def stop(*_):
    return next(iter(()))


def stop_in_generator(*_):
    yield stop()


async def stop_in_coroutine(*_):
    stop()


@pytest.mark.parametrize(
    "job",
    [
        Job(stop),
        Job(stop_in_generator),
        Job(stop_in_coroutine),
        Job(aiomr.batched(stop)),
        Job(type("Mapper", (), {"__call__": lambda self, line: None, "setup": stop})()),
        Job(type("Mapper", (), {"__call__": lambda self, line: None, "finish": stop})()),
        Job(words, stop),
        Job(words, listed, combiner=stop),
        Job(words, listed, partitioner=stop),
        Job(words, listed, sort_key=stop),
        Job(words, listed, sort_values=stop),
        Job(words, aiomr.Associative(stop)),
    ],
)
def test_stop_iteration_is_never_the_end_of_the_data(pool, job):
    assert "StopIteration" in str(failure(pool, job, ("a a b",)))


def test_a_reducer_cannot_swallow_an_error_of_the_shuffle(small_pool):
    def combiner(key, values):
        if aiomr.context().task.startswith("reduce"):
            aiomr.increment("rounds")
            assert aiomr.context().counters["rounds"] < 9
        return [(key, value) for value in values]

    def reducer(key, values):
        try:
            yield key, sum(values)
        except Exception:
            yield key, "wrong"

    job = Job(lambda n: [("k", n)], reducer, combiner=combiner)
    assert "AssertionError" in str(failure(small_pool, job, items(range(5000)), split_size=500, partitions=1))


def test_exceptions_that_do_not_pickle_or_load_still_show_their_traceback(pool):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.held = second

    def mapper(line):
        raise Awkward("this", threading.Lock() if line == "lock" else "that")

    assert "Awkward: this and <unlocked" in str(failure(pool, Job(mapper), ("lock",)))
    assert isinstance(failure(pool, Job(mapper), ("plain",)).__cause__, Awkward)
    assert "SystemExit: 3" in str(failure(pool, Job(lambda line: sys.exit(3))))


def test_a_worker_that_exits_gives_its_status(pool):
    error = failure(pool, Job(lambda line: os._exit(7)), ("a",), max_attempts=2)
    assert "failed 2 times: its worker exited with status 7" in str(error)


def test_an_error_never_sends_escape_codes_to_the_terminal(pool):
    def mapper(line):
        raise ValueError(line)

    assert "\x1b" not in str(failure(pool, Job(mapper), ("\x1b[2J",)))


def test_a_captured_lock_is_named(pool):
    guard = threading.Lock()

    def helper():
        return guard

    def counting(line):
        yield line, helper()

    with pytest.raises(aiomr.UsageError, match=r"mapper .*counting cannot be sent.* 'helper' -> 'guard', a lock"):
        pool.run_sync(Job(counting), items(["a"]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Job(words, combiner=listed), "no reducer"),
        (lambda: Job(words, aiomr.Sum(), combiner=aiomr.Sum()), "its own combining"),
        (lambda: Job(words, listed, combiner=aiomr.Mean()), "wrong answer as a combiner"),
        (lambda: Job(words, aiomr.Sum), r"pass an instance, as in Sum\(\)"),
        (lambda: Job(words, listed, sort_key=functools.cmp_to_key(min)), "aiomr.desc"),
        (lambda: Job("cat"), "aiomr.Command"),
        (lambda: Job(words, aiomr.Join()), "two or more mappers"),
        (lambda: items("a b"), "iterable of records"),
        (lambda: aiomr.run_sync(words, "x"), "must be an aiomr.Job"),
        (lambda: aiomr.run_sync(WORDCOUNT, [1, 2]), "aiomr.items"),
        (lambda: aiomr.run_sync(WORDCOUNT, "x", partition=2), "did you mean 'partitions'"),
        (lambda: aiomr.run_sync(WORDCOUNT, "x", partitions=0), "from 1 to 65535"),
        (lambda: aiomr.run_sync(WORDCOUNT, "x", split_size="lots"), "64MiB"),
        (lambda: aiomr.Pool(worker_memory=256), "Give a unit"),
        (lambda: aiomr.Pool(partitions=2), "a setting of a run"),
        (lambda: aiomr.Pool(backend="ray"), '"inline"'),
    ],
)
def test_a_job_or_setting_that_cannot_work_is_refused_at_once(make, message):
    with pytest.raises(aiomr.UsageError, match=message):
        make()


def test_inputs_are_checked_before_any_work(pool, tmp_path):
    (tmp_path / "in" / "deeper").mkdir(parents=True)
    (tmp_path / "in" / "deeper" / "a.txt").write_text("a\n")
    cases = {
        "does not exist": [tmp_path / "in" / "deeper" / "a.txt", tmp_path / "missing"],
        "no file matches": f"{tmp_path}/*.log",
        r"holds a folder, deeper.*\*\*": tmp_path / "in",
        "aiomr.items": ["a b", "b c"],
    }
    for message, source in cases.items():
        with pytest.raises(aiomr.InputNotFound, match=message) as caught:
            pool.run_sync(WORDCOUNT, source, output=tmp_path / "out")
        assert caught.value.history.attempts == []
    assert pool.run_sync(WORDCOUNT, f"{tmp_path}/in/**").to_dict() == {"a": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_only_an_earlier_jobs_output_is_replaced_and_only_on_success(pool, tmp_path):
    out = tmp_path / "out"
    pool.run_sync(WORDCOUNT, items(["old"]), output=out, partitions=3)
    before = parts_of(out)

    with pytest.raises(aiomr.OutputExists, match="overwrite=True"):
        pool.run_sync(WORDCOUNT, items(["new"]), output=out)
    with pytest.raises(aiomr.OutputExists, match="holds an input"):
        pool.run_sync(WORDCOUNT, out, output=out, overwrite=True)
    assert "No output was published" in str(failure(pool, Job(parse), output=out, overwrite=True))
    (out / "notes.txt").touch()
    with pytest.raises(aiomr.OutputExists, match=r"notes\.txt"):
        pool.run_sync(WORDCOUNT, items(["new"]), output=out, overwrite=True)
    assert parts_of(out) == before

    (out / "notes.txt").unlink()
    out.chmod(0o700)
    pool.run_sync(WORDCOUNT, items(["new"]), output=out, overwrite=True, partitions=1)
    assert parts_of(out) == [b"new\t1\n"]
    assert out.stat().st_mode & 0o777 == 0o700
    assert list(tmp_path.iterdir()) == [out]


def test_a_file_put_in_the_output_during_the_job_is_kept(pool, tmp_path):
    def mapper(line):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "mine").touch()

    with pytest.raises(aiomr.OutputExists):
        pool.run_sync(Job(mapper), items(["a"]), output=tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path / "out") == ["mine"]


@pytest.mark.parametrize("pair", [("a\tb", 1), ("a", "b\nc"), ("a", "b\r"), ("a", ("b\t", "c")), ((1, "\n"), [])])
def test_what_text_cannot_hold_points_to_a_format_that_can(pool, tmp_path, pair):
    assert "aiomr.jsonl" in str(failure(pool, Job(pairs), (pair,), output=tmp_path / "out"))
    assert list(tmp_path.iterdir()) == []


def test_a_result_refuses_what_would_lose_pairs(pool, tmp_path):
    result = pool.run_sync(Job(words), items(["a b", "b"]))
    with pytest.raises(aiomr.UsageError, match="key 'b' has more than one value"):
        result.to_dict()
    result.close()
    with pytest.raises(aiomr.UsageError, match="closed"):
        list(result)
    with pytest.raises(aiomr.UsageError, match="wrote its pairs to"):
        list(pool.run_sync(WORDCOUNT, items(["a"]), output=tmp_path / "out"))


def test_an_error_in_the_items_fails_the_job(pool):
    def broken():
        yield from "abc"
        raise KeyError("gone")

    source = items(broken())
    with pytest.raises(aiomr.InputError, match="KeyError"):
        pool.run_sync(WORDCOUNT, source)
    with pytest.raises(aiomr.UsageError, match="used up"):
        pool.run_sync(WORDCOUNT, source)


@pytest.mark.parametrize(("name", "advice"), [("logs.tar.gz", "Unpack it"), ("sales.PARQUET", r"aiomr\.parquet")])
def test_an_archive_or_a_table_is_not_read_as_text(pool, tmp_path, name, advice):
    (tmp_path / name).write_text("a\n")
    with pytest.raises(aiomr.InputError, match=advice):
        pool.run_sync(WORDCOUNT, tmp_path / name)
    assert pool.run_sync(WORDCOUNT, aiomr.text(tmp_path / name, codec="none")).to_dict() == {"a": 1}
