"""The scheduler, a step at a time."""

import sys

import pytest

import aiomr
from aiomr import History, Speculation
from aiomr.scheduler import events as e
from aiomr.scheduler.core import Scheduler
from aiomr.scheduler.policies import Backup, Split

OFF = Speculation(maps=False, reduces=False, split=False)


class Bench:
    """A scheduler with its workers ready. Every split has 100 bytes."""

    def __init__(self, **slots):
        self.scheduler, self.now, self.histories, self.commits = Scheduler(), 0.0, [], []
        for node, count in (slots or {"a": 2}).items():
            self.ready(self.step(e.NodeJoined(node, count)))

    def step(self, event, now=None):
        self.now = self.now if now is None else now
        instructions = self.scheduler.step(event, self.now)
        self.commits += only(e.Commit, instructions)
        return [each for each in instructions if not isinstance(each, e.Commit)]

    def ready(self, instructions):
        return [each for start in only(e.StartWorker, instructions) for each in self.step(e.WorkerReady(start.worker))]

    def submit(self, maps, partitions=0, speculation=OFF, **options):
        job = len(self.histories)
        self.histories.append(History())
        self.step(e.JobSubmitted(job, self.histories[job], partitions, speculation, **options))
        return launched(self.step(e.SplitsAdded(job, [100] * maps)) + self.step(e.InputClosed(job)))

    def finish(self, attempt, now=None, **facts):
        return self.step(e.Succeeded(attempt.id, facts.pop("size", attempt.size), **facts), now)

    def pass_time(self, seconds, rates):
        """Report each attempt at its rate, and stop at the first tick that gives an instruction."""
        for _ in range(round(seconds / 0.0625)):
            self.now += 0.0625
            for attempt, rate in rates:
                elapsed = self.now - attempt.started
                self.step(e.Progressed(attempt.id, rate * elapsed, 100, 0, min(rate / 100, 1) * elapsed))
            if instructions := self.step(e.Tick()):
                return instructions
        return []


def only(kind, instructions):
    return [instruction for instruction in instructions if isinstance(instruction, kind)]


def launched(instructions):
    return [launch.attempt for launch in only(e.Launch, instructions)]


def always(action):
    return Speculation(policy=lambda stage: [action(task.name, "asked for") for task in stage.running])


@pytest.fixture
def race():
    bench = Bench()
    [original] = bench.submit(1, partitions=1, speculation=always(Backup))
    [backup] = launched(bench.step(e.Tick(), now=1))
    return bench, original, backup


@pytest.fixture
def proposal():
    bench = Bench()
    [attempt] = bench.submit(1, speculation=always(Split))
    bench.step(e.Progressed(attempt.id, 20, 100), now=1)
    assert bench.step(e.Tick()) == [e.ProposeSplit(attempt.worker, attempt.id, 60)]
    return bench, attempt


@pytest.fixture
def reducing():
    """Two maps are done, and of two reduces the second has just failed to read the first map's output."""
    bench = Bench()
    first, second = bench.submit(2, partitions=2)
    bench.finish(first, digest=7)
    done, reader = launched(bench.finish(second))
    bench.finish(done)
    [redone] = launched(bench.step(e.Failed(reader.id, "a run is missing", lost_input=first.id)))
    assert (redone.task, redone.origin) == ("map-0", "retry")
    return bench, redone


def test_first_to_finish_wins_and_the_loser_is_killed(race):
    bench, original, backup = race

    won = bench.finish(backup, counters={"lines": 40})
    lost = bench.finish(original, counters={"lines": 40})

    assert won[:2] == [e.Discard(0, original), e.KillWorker(original.worker)]
    assert lost == []
    assert (original.outcome, backup.outcome) == ("killed by speculation", "committed")
    assert bench.histories[0].counters == {"lines": 40}


def test_backup_carries_on_when_the_original_fails(race):
    bench, original, backup = race

    assert bench.step(e.Failed(original.id, "oops")) == [e.Discard(0, original)]
    assert [attempt.task for attempt in launched(bench.finish(backup))] == ["reduce-0"]


def test_backups_stop_once_the_attempts_are_used_up():
    bench = Bench()
    bench.submit(1, speculation=always(Backup), max_attempts=2)
    for now in (1, 2):
        [backup] = launched(bench.step(e.Tick(), now))
        bench.step(e.Failed(backup.id, "oops"))

    assert bench.step(e.Tick(), now=3) == []


def test_split_shrinks_the_task_and_makes_the_rest_in_one_step(proposal):
    bench, attempt = proposal

    [rest] = launched(bench.step(e.SplitAnswered(attempt.id, 64)))
    bench.finish(rest, output="later")
    [success] = bench.finish(attempt, output="earlier")

    assert (attempt.size, rest.start, rest.size, rest.origin) == (64, 64, 36, "split")
    assert [each.output for each in success.outputs] == ["earlier", "later"]


def test_progress_is_unchanged_by_a_split_and_then_covers_both_parts(proposal):
    bench, attempt = proposal

    [rest] = launched(bench.step(e.SplitAnswered(attempt.id, 64)))
    assert bench.scheduler.progress(0, 1).map == 0.2
    bench.finish(rest)
    assert bench.scheduler.progress(0, 1).map == 0.56


def test_each_partition_counts_alike_in_progress():
    bench = Bench()
    [only_map] = bench.submit(1, partitions=2)
    assert bench.scheduler.progress(0, 0).tasks_total == 3
    small, large = launched(bench.finish(only_map))

    bench.finish(small, size=10)
    bench.step(e.Progressed(large.id, 500, 1000))

    progress = bench.scheduler.progress(0, 1)
    assert (progress.reduce, progress.tasks_total) == (0.75, 3)


def test_success_counts_only_for_the_current_range(proposal):
    bench, attempt = proposal
    bench.step(e.SplitAnswered(attempt.id, 64))

    [retry] = launched(bench.finish(attempt, size=100))

    assert (attempt.outcome, retry.size) == ("failed", 64)


def test_refused_split_is_not_proposed_again_at_once(proposal):
    bench, attempt = proposal

    assert bench.step(e.SplitAnswered(attempt.id, None)) == []
    assert bench.step(e.Tick(), now=1.1) == []
    assert only(e.ProposeSplit, bench.step(e.Tick(), now=2))


def test_backup_waits_a_while_for_the_answer_and_yields_to_a_late_one():
    bench = Bench(a=3)
    split_or_back_up = lambda stage: [(Split if task.can_split else Backup)(task.name, "") for task in stage.running]  # noqa: E731
    [attempt] = bench.submit(1, speculation=Speculation(policy=split_or_back_up))
    assert only(e.ProposeSplit, bench.step(e.Tick(), now=1))

    assert bench.step(e.Tick(), now=1.1) == []
    [backup] = launched(bench.step(e.Tick(), now=2))
    instructions = bench.step(e.SplitAnswered(attempt.id, 50))

    assert e.KillWorker(backup.worker) in instructions
    assert [rest.start for rest in launched(instructions)] == [50]


def test_answer_from_a_dead_worker_changes_nothing(proposal):
    bench, attempt = proposal

    [retry] = launched(bench.step(e.WorkerLost(attempt.worker, "was killed")))

    assert bench.step(e.SplitAnswered(attempt.id, 64)) == []
    assert retry.size == 100


@pytest.mark.parametrize(("digest", "again"), [(7, ["reduce-1"]), (8, ["reduce-0", "reduce-1"])])
def test_finished_reduce_stands_unless_the_redone_map_differs(reducing, digest, again):
    bench, redone = reducing

    assert sorted(attempt.task for attempt in launched(bench.finish(redone, digest=digest))) == again


def test_same_error_in_the_same_place_twice_fails_the_job():
    bench = Bench()
    [first] = bench.submit(1)
    [second] = launched(bench.step(e.Failed(first.id, "bad", signature="line 3")))

    instructions = bench.step(e.Failed(second.id, "bad", signature="line 3"))

    assert instructions[-1] == e.JobFailed(0, "map-0 failed twice in the same place: bad", "map-0")


def test_attempt_with_no_progress_is_killed_but_ticks_keep_one_alive():
    bench = Bench()
    silent, ticking = bench.submit(2, task_timeout=10)
    bench.step(e.Progressed(silent.id, 0, 100, ticks=0, cpu_seconds=9), now=9)
    bench.step(e.Progressed(ticking.id, 0, 100, ticks=1), now=9)

    assert only(e.KillWorker, bench.step(e.Tick(), now=11)) == [e.KillWorker(silent.worker)]


def test_cancelling_kills_that_job_alone():
    bench = Bench()
    [mine], [other] = bench.submit(1), bench.submit(1)

    assert only(e.KillWorker, bench.step(e.JobCancelled(0))) == [e.KillWorker(mine.worker)]
    assert (bench.histories[0].state, other.outcome) == ("cancelled", "running")


def test_vacancy_goes_to_the_job_with_fewest_attempts_running():
    bench = Bench()
    first, _ = bench.submit(50)
    bench.submit(1)

    assert [launch.job for launch in only(e.Launch, bench.finish(first))] == [1]


def test_one_reserve_worker_serves_a_job_that_has_nothing_running():
    bench = Bench()
    bench.submit(50)
    bench.submit(1)
    bench.submit(1)

    assert bench.ready(bench.step(e.Tick(), now=0.3)) == []
    assert [launch.job for launch in bench.step(e.Tick(), now=0.6)] == [1]
    assert bench.step(e.Tick(), now=5) == []


def test_queued_work_goes_before_a_backup_unless_that_can_use_the_reserve():
    bench = Bench()
    slow, healthy = bench.submit(8, speculation=Speculation())

    [start] = bench.pass_time(0.5, [(slow, 5), (healthy, 100)])
    bench.step(e.WorkerReady(start.worker))
    [backup] = launched(bench.pass_time(0.2, [(slow, 5), (healthy, 100)]))

    assert (backup.task, backup.origin, backup.worker) == ("map-0", "backup", start.worker)


def test_backup_waits_for_another_node_that_is_not_slow():
    bench = Bench(a=2, b=2, c=1)
    only_the_first = Speculation(policy=lambda _: [Backup("map-0", "asked for")])
    straggler, on_a, slow, on_b, healthy = bench.submit(5, speculation=only_the_first)
    rates = [(straggler, 40), (slow, 2), (healthy, 40)]
    assert bench.pass_time(0.5, rates) == []

    bench.finish(on_a)
    bench.finish(on_b)
    assert bench.pass_time(0.5, rates) == []

    bench.finish(healthy)
    assert [backup.node for backup in launched(bench.pass_time(0.5, rates))] == ["c"]


def test_lost_node_takes_its_map_output_but_not_its_reduce_output():
    bench = Bench(a=1, b=1)
    on_a, on_b = bench.submit(2, partitions=2)
    bench.finish(on_a)
    reduces = {attempt.node: attempt for attempt in launched(bench.finish(on_b))}
    bench.finish(reduces["a"])
    bench.step(e.NodeLost("a"))

    [redone] = launched(bench.step(e.Failed(reduces["b"].id, "no such node", lost_input=on_a.id)))
    [retried] = launched(bench.finish(redone))

    assert (redone.task, retried.task) == (on_a.task, reduces["b"].task)
    assert only(e.JobSucceeded, bench.finish(retried))


def test_reducers_read_each_nodes_merge_in_place_of_its_maps():
    bench = Bench(a=2, b=1)
    maps = bench.submit(3, partitions=1, combines=True)

    [merge] = [launch for attempt in maps for launch in bench.finish(attempt)]
    [reduce] = bench.finish(merge.attempt)

    assert [each.attempt for each in merge.inputs] == [maps[0].id, maps[1].id]
    assert [each.attempt for each in reduce.inputs] == [merge.attempt.id, maps[2].id]


def test_straggling_merge_is_given_up():
    bench = Bench(a=2, b=1)
    maps = bench.submit(3, partitions=1, combines=True, speculation=always(Backup))
    [merge] = launched([launch for attempt in maps for launch in bench.finish(attempt)])

    [reduce] = only(e.Launch, bench.step(e.Tick(), now=1))

    assert merge.outcome == "killed by speculation"
    assert [each.attempt for each in reduce.inputs] == [attempt.id for attempt in maps]


def test_workers_that_cannot_start_fail_the_job_without_a_restart_loop():
    bench = Bench(a=1)
    [attempt] = bench.submit(1)
    instructions, starts = bench.step(e.WorkerLost(attempt.worker, "was killed")), 0
    while start := only(e.StartWorker, instructions):
        instructions, starts = bench.step(e.WorkerLost(start[0].worker, "exited with status 1")), starts + 1

    assert instructions == [e.JobFailed(0, "no worker could be started: the last one exited with status 1")]
    assert starts == 5


def test_job_waits_for_a_node_but_not_for_ever():
    bench = Bench(a=1)
    bench.submit(1, task_timeout=10)
    bench.step(e.NodeLost("a"))

    assert bench.step(e.Tick(), now=9) == []
    assert bench.step(e.Tick(), now=11) == [e.JobFailed(0, "the cluster has had no nodes for 10 s (task_timeout)")]


@pytest.mark.parametrize(("policy", "error"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: ["x"], "yields")])
def test_faulty_policy_fails_its_job(policy, error):
    bench = Bench()
    bench.submit(1, speculation=Speculation(policy=policy))

    [failure] = only(e.JobFailed, bench.step(e.Tick(), now=1))

    assert error in failure.summary


def test_rounds_are_spaced_by_the_waits():
    bench = Bench(a=4)
    one_at_a_time = lambda stage: [Backup(task.name, "") for task in stage.running if not task.backup][:1]  # noqa: E731
    bench.submit(2, speculation=Speculation(policy=one_at_a_time, wait_after_backup=15))

    assert [len(bench.step(e.Tick(), now)) for now in (1, 15, 16)] == [1, 0, 1]


def test_work_per_task_does_not_grow_with_the_job():
    def lines_per_task(tasks):
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            aiomr.simulate([0.1] * tasks, [0.1] * 4, workers=4)
        finally:
            sys.settrace(tracer)
        return lines / tasks

    assert lines_per_task(2000) < 1.1 * lines_per_task(200)


def first_reduce(bench, **options):
    """Run a job of one partition up to its reduce task, and return the `Launch` of that."""
    [mapping] = bench.submit(1, partitions=1, splits_reduces=True, **options)
    [launch] = only(e.Launch, bench.finish(mapping))
    return launch


def test_a_report_of_the_shrunken_size_may_overtake_a_reduce_tasks_answer():
    bench = Bench()
    first = first_reduce(bench, speculation=always(Split)).attempt
    bench.step(e.Progressed(first.id, 10, 100), now=1)
    [proposal] = only(e.ProposeSplit, bench.step(e.Tick()))

    bench.step(e.Progressed(first.id, 11, proposal.end))
    [rest] = launched(bench.step(e.SplitAnswered(first.id, proposal.end, b"cut")))

    assert (rest.start, rest.size) == (proposal.end, 100 - proposal.end)


@pytest.mark.parametrize(("max_attempts", "divisible"), [(1, False), (2, True)])
def test_a_reduce_task_that_must_run_only_once_is_not_sliced_for_a_checkpoint(max_attempts, divisible):
    assert first_reduce(Bench(), slice_seconds=10, max_attempts=max_attempts).divisible == divisible


def test_a_stream_goes_on_after_most_of_its_workers_are_lost():
    bench = Bench(a=1, b=8)
    running = bench.submit(9, is_streamed=True)
    assert running[0].node == "a"
    bench.step(e.NodeLost("b", "left"))
    bench.step(e.OutputTaken(0, 0))

    instructions = bench.finish(running[0])
    while attempts := launched(instructions):
        instructions = bench.finish(*attempts)

    assert only(e.JobSucceeded, instructions)
