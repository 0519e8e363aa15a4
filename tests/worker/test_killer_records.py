"""A record that kills its worker is named or skipped, and no other record is."""

import ctypes
import os
import signal
import time

import pytest

import aiomr
from aiomr import Job, Sum, faults


def fragile(line):
    yield "lines", 1
    if line == "segfault":
        ctypes.string_at(0)
    elif line == "exit":
        os._exit(3)
    elif line == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


async def fragile_async(line):
    return list(fragile(line))


def run(tmp_path, bad, job=None, **settings):
    path = tmp_path / "in.txt"
    path.write_text("".join(bad.get(line, "a healthy line") + "\n" for line in range(1, 30_001)))
    return aiomr.run_sync(job or Job(fragile, Sum()), aiomr.text(str(path)), workers=1, **settings)


@pytest.mark.parametrize("limit", [0, 1])
def test_the_record_is_named(tmp_path, limit):
    with pytest.raises(aiomr.TaskFailed, match="skip_bad_records") as caught:
        run(tmp_path, {25_000: "kill"} | ({24_999: "exit"} if limit else {}), skip_bad_records=limit)
    assert (caught.value.path, caught.value.place) == (str(tmp_path / "in.txt"), "line 25000")


@pytest.mark.parametrize("job", [Job(fragile, Sum()), aiomr.Map(str.strip) | Job(fragile, Sum())])
def test_each_is_skipped_once_without_using_up_attempts(tmp_path, job):
    result = run(tmp_path, {1: "segfault", 2: "exit", 30_000: "kill"}, job, skip_bad_records=3, max_attempts=3)
    assert dict(result) == {"lines": 29_997}
    assert [each.place for each in result.skipped] == ["line 1", "line 2", "line 30000"]
    assert "SIGSEGV" in result.skipped[0].error


def test_injected_crashes_blame_no_record(tmp_path):
    with pytest.raises(aiomr.TaskFailed, match="failed 4 times") as caught:
        run(tmp_path, {}, skip_bad_records=5, faults=faults.Crash(task="map-0", attempt=None))
    assert caught.value.place is None


def test_no_guess_is_made_among_async_calls(tmp_path):
    with pytest.raises(aiomr.TaskFailed, match="failed 4 times") as caught:
        run(tmp_path, {5: "exit"}, Job(fragile_async, Sum()), skip_bad_records=5)
    assert caught.value.place is None


def slow_and_fragile(number):
    time.sleep(0.004 if number < 200 else 0)
    if number in (20, 190):
        os._exit(3)
    return number


def test_a_task_that_is_split_keeps_its_order_and_skips_each_once():
    result = aiomr.run_sync(aiomr.Map(slow_and_fragile), aiomr.items(range(600)), workers=3, skip_bad_records=2)
    assert list(result) == [number for number in range(600) if number not in (20, 190)]
    assert [each.record for each in result.skipped] == ["20", "190"]
