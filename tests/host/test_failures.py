"""Stragglers, deaths, damage and cancellation, on real processes."""

import asyncio
import ctypes
import os
import random
import re
import signal
import stat
import subprocess
import sys
import time

import pytest
from support.helpers import ROOT, WORDCOUNT, eventually, listed, run_script, script
from support.processes import is_gone, noted_ids, stuck_in_c

import aiomr
from aiomr import Job, faults, items

NUMBERS = range(400)
GROUPS = {key: list(range(key, 400, 7)) for key in range(7)}


def counted(number):
    aiomr.increment("seen")
    yield number % 7, number


def run_counted(pool, mapper=counted, **options):
    """The history of a job whose answer and counters have been checked."""
    result = pool.run_sync(Job(mapper, listed), items(NUMBERS), **options)
    assert result.to_dict() == GROUPS
    assert result.counters == {"seen": len(NUMBERS)}
    return result.history


def outcomes(history, task):
    return [(attempt.origin, attempt.outcome) for attempt in history.attempts if attempt.task == task]


def scratch_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("task", ["map-1", "reduce-0"])
def test_a_task_that_stalls_at_its_first_record_gets_a_backup(pool, task):
    history = run_counted(pool, faults=faults.Stall(task=task))
    assert outcomes(history, task) == [("first", "killed by speculation"), ("backup", "committed")]
    assert history.stats.wasted_seconds > 0


def test_a_slow_worker_loses_to_a_backup_on_the_reserve_while_work_is_queued(pool):
    def slowly(number):
        time.sleep(0.01)
        return counted(number)

    history = run_counted(pool, slowly, split_size=20, faults=faults.SlowWorker(task="map-0", speed=0.02))
    (backup,) = [attempt for attempt in history.attempts if (attempt.task, attempt.outcome) == ("map-0", "committed")]
    assert backup.origin == "backup"
    assert backup.reason


@pytest.mark.parametrize("from_file", [False, True])
def test_costly_records_in_one_split_are_shared_and_stay_in_order(pool, tmp_path, from_file):
    def mapper(record):
        time.sleep(0.04 * (100 <= int(record) < 200))
        yield int(record), None

    (tmp_path / "in").write_text("".join(f"{number:03}\n" for number in NUMBERS))
    result = pool.run_sync(Job(mapper), tmp_path / "in" if from_file else items(NUMBERS))
    assert [number for number, _ in result] == list(NUMBERS)
    assert result.stats.splits > 0
    assert result.stats.map.records_in == len(NUMBERS)


def test_splitting_a_task_of_many_files_reads_each_line_once(pool, tmp_path):
    rng, expected = random.Random(3), []
    for number in range(40):
        expected += (lines := [f"{number} {line}" for line in range(rng.choice([0, 1, 1, 20]))])
        (tmp_path / f"{number:02}").write_text("\n".join(lines))

    def mapper(line):
        time.sleep(0.01)
        yield line, None

    eager = aiomr.Speculation(policy=lambda stage: [aiomr.policies.Split(task.name, "", 0.9) for task in stage.running])
    result = pool.run_sync(Job(mapper), tmp_path, split_size="1MB", speculation=eager)
    assert [line for line, _ in result] == expected
    assert result.stats.splits > 1


def test_without_speculation_or_retries_code_runs_at_most_once(pool, tmp_path):
    def mapper(number):
        (tmp_path / str(number)).touch(exist_ok=False)
        time.sleep(0.7 * (number == 5))
        return counted(number)

    assert len(run_counted(pool, mapper, speculation=False, max_attempts=1).attempts) == 4
    with pytest.raises(aiomr.TaskFailed, match="missing"):
        run_counted(pool, speculation=False, max_attempts=1, faults=faults.LostRun(task="map-0"))


@pytest.mark.parametrize(
    ("die", "reason", "options"),
    [
        (lambda: os._exit(3), "exited with status 3", {}),
        (lambda: ctypes.string_at(0), "SIGSEGV", {}),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", {}),
        (lambda: re.match("(a*)*b", "a" * 99), "no progress for 1 s", {"task_timeout": 1}),
        (lambda: 1 / 0, "ZeroDivisionError", {}),
    ],
)
def test_a_failed_attempt_is_redone(pool, die, reason, options):
    def mapper(number):
        if number == 300 and aiomr.context().attempt == 0:
            die()
        return counted(number)

    history = run_counted(pool, mapper, speculation=False, **options)
    assert outcomes(history, "map-1") == [("first", "failed"), ("retry", "committed")]
    assert any(reason in attempt.error for attempt in history.attempts)


def test_a_frozen_worker_is_replaced_but_one_that_holds_the_gil_is_not():
    def mapper(number):
        if number == 0:
            ctypes.PyDLL(None).usleep(900_000)
        if number == 300 and aiomr.context().attempt == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        return counted(number)

    with aiomr.Pool(workers=2, worker_timeout=0.3) as pool:
        history = run_counted(pool, mapper, speculation=False)
    assert outcomes(history, "map-0") == [("first", "committed")]
    assert [attempt.error for attempt in history.attempts if attempt.error] == [
        "its worker was frozen for 0.3 s (worker_timeout)"
    ]


def test_attempts_are_limited(pool):
    with pytest.raises(aiomr.TaskFailed, match=r"map-0 failed 2 times.*SIGKILL"):
        run_counted(pool, max_attempts=2, faults=faults.Crash(task="map-0", attempt=None))


@pytest.mark.parametrize(
    "fault", [faults.LostRun(task="map-1"), faults.DamagedRun(task="map-1"), faults.DamagedRun(task="map-1", cut=True)]
)
def test_a_bad_run_has_its_map_task_redone_and_no_finished_reduce_task(pool, fault):
    history = run_counted(pool, faults=fault, partitions=6, speculation=False)
    assert outcomes(history, "map-1") == [("first", "lost"), ("retry", "committed")]
    finished = [attempt.task for attempt in history.attempts if attempt.kind == "reduce" and attempt.figures]
    assert len(finished) == len(set(finished)) == 6


def test_a_random_mapper_that_is_redone_neither_loses_nor_repeats_a_pair(pool):
    job = Job(lambda number: [(random.random(), number)], aiomr.identity)
    result = pool.run_sync(job, items(NUMBERS), partitions=6, faults=faults.DamagedRun(task="map-1"))
    assert sorted(number for _, number in result) == list(NUMBERS)


def fussy(number):
    yield "before", 1
    yield "after", 1 // (number % 100 != 7)


async def fussy_async(number):
    for pair in fussy(number):
        yield pair


@aiomr.batched
def fussy_batch(numbers):
    return tuple(map(list, zip(*(pair for number in numbers.to_pylist() for pair in fussy(number)))))


@pytest.mark.parametrize("mapper", [fussy, fussy_async, fussy_batch])
def test_skipped_records_are_listed_and_contribute_nothing(pool, mapper):
    result = pool.run_sync(Job(mapper, aiomr.Sum()), items(NUMBERS), skip_bad_records=4)
    assert result.to_dict() == {"before": 396, "after": 396}
    assert sorted(skipped.place for skipped in result.skipped) == ["item 107", "item 207", "item 307", "item 7"]
    assert all("ZeroDivisionError" in skipped.error for skipped in result.skipped)
    for limit in (1, 3):  # too many for one task, and for the tasks together
        with pytest.raises(aiomr.TaskFailed, match=f"more than skip_bad_records={limit}"):
            pool.run_sync(Job(mapper, aiomr.Sum()), items(NUMBERS), skip_bad_records=limit)


def test_an_input_that_changes_fails_the_job(pool, tmp_path):
    (file := tmp_path / "in").write_text("a\nb\n")

    def mapper(line):
        with file.open("w") as log:
            log.write("other\n")

    with pytest.raises(aiomr.TaskFailed, match="changed while the job ran") as caught:
        pool.run_sync(Job(mapper), file, output=tmp_path / "out", split_size=99)
    assert len(caught.value.history.attempts) == 1
    assert list(tmp_path.iterdir()) == [file]


def test_a_full_disk_gives_one_error(tmp_path):
    def mapper(number):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        yield number, "x" * 20_000

    with pytest.raises(aiomr.TaskFailed, match="no room to write") as caught:
        aiomr.run_sync(Job(mapper, aiomr.identity), items([1]), workers=1, output=tmp_path / "out")
    assert len(caught.value.history.attempts) == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("executable", "reason"), [("/bin/false", "status 1"), ("/no/python", "could not be run")])
def test_workers_that_cannot_start_give_one_error(monkeypatch, executable, reason):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(aiomr.WorkerError, match=reason):
        aiomr.run_sync(WORDCOUNT, items(["a"]))
    with pytest.raises(aiomr.WorkerError, match=reason), aiomr.Pool():
        pass


@pytest.mark.parametrize("how", ["cancel", "cancel the task", "timeout", "close the pool"])
async def test_cancellation_stops_the_work_and_spares_other_jobs(tmp_path, how):
    async def gated():
        await cancelled.wait()
        yield "a a"

    async def wait():
        async with asyncio.timeout(None) as limits["limit"]:
            await running

    cancelled, limits = asyncio.Event(), {}
    async with aiomr.Pool(workers=1, scratch=tmp_path / "scratch") as pool:
        running = pool.submit(stuck_in_c(tmp_path), items([1]), output=tmp_path / "out")
        other, waiting = pool.submit(WORDCOUNT, items(gated())), asyncio.create_task(wait())
        ids = await asyncio.to_thread(eventually, lambda: noted_ids(tmp_path))
        if how == "close the pool":
            await pool.close()
        else:
            {"cancel": running.cancel, "cancel the task": waiting.cancel}.get(
                how, lambda: limits["limit"].reschedule(0)
            )()
        with pytest.raises(
            {"timeout": TimeoutError, "close the pool": aiomr.PoolClosed}.get(how, asyncio.CancelledError)
        ):
            await waiting

        assert eventually(lambda: all(map(is_gone, ids)))
        assert running.history.state == "cancelled"
        assert {path.suffix or path.name for path in tmp_path.iterdir()} == {".pid", "scratch"}
        if how != "close the pool":
            cancelled.set()
            async with await other as result:
                assert await result.to_dict() == {"a": 2}
        assert scratch_files(tmp_path / "scratch") == []
    assert list((tmp_path / "scratch").iterdir()) == []


STUCK = """
    import os, pathlib, sys, time
    sys.path.insert(0, {tests!r})
    import aiomr
    from support.processes import stuck_in_c
    with aiomr.Pool(workers=1, scratch="scratch") as pool:
        if {forks} and not os.fork():
            pathlib.Path("fork").write_text(str(os.getpid()))
            time.sleep(60)
            os._exit(0)
        pool.run_sync(stuck_in_c(pathlib.Path.cwd()), aiomr.items([1]), output="out")
"""


@pytest.mark.parametrize(("number", "forks"), [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGKILL, True)])
def test_nothing_outlives_the_host(tmp_path, number, forks):
    program = STUCK.format(tests=str(ROOT / "tests"), forks=forks)
    with script(tmp_path, program, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as host:
        ids = eventually(lambda: noted_ids(tmp_path))
        (scratch,) = (tmp_path / "scratch").iterdir()
        assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
        host.send_signal(number)
    assert eventually(lambda: all(map(is_gone, ids)))
    if forks:
        os.kill(fork := int((tmp_path / "fork").read_text()), signal.SIGKILL)
        eventually(lambda: is_gone(fork))

    if number == signal.SIGKILL:
        assert scratch.exists()
        aiomr.run_sync(WORDCOUNT, items(["a"]), scratch=tmp_path / "scratch", backend="inline").close()
    assert list((tmp_path / "scratch").iterdir()) == []
    assert not list(tmp_path.glob(".aiomr*")) and not (tmp_path / "out").exists()


def test_a_result_keeps_its_files_until_it_is_dropped_or_the_program_exits(tmp_path):
    program = """
        import os, aiomr
        def run():
            return aiomr.run_sync(aiomr.Job(lambda n: [(n, n)]), aiomr.items([1]), scratch="scratch", workers=1)
        kept, dropped = run(), run()
        print(len(os.listdir("scratch")), list(kept))
        del dropped
        print(len(os.listdir("scratch")))
    """
    assert run_script(tmp_path, program)[0] == "2 [(1, 1)]\n1\n"
    assert list((tmp_path / "scratch").iterdir()) == []
