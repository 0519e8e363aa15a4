"""Runs a merge attempt: combines the runs of all the map tasks on one node, before other nodes fetch them."""

from __future__ import annotations

from aiomr.shuffle.merge import Merger
from aiomr.shuffle.runs import Run, RunWriter
from aiomr.shuffle.sorter import Shuffle, Sorter
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.protocol import Output
from aiomr.worker.reduce_task import open_inputs
from aiomr.worker.shuffling import shuffle_for, to_block


def run_merge(attempt: WorkerAttempt) -> Output:
    shuffle, runs = shuffle_for(attempt), list(open_inputs(attempt))
    attempt.size = sum(run.size for run in runs)
    merged = (_sort_again if shuffle.stream_combiner else _merge)(attempt, runs, shuffle)
    figures = attempt.metrics.figures
    for name in [name for name in figures if not name.startswith("seconds.")]:
        del figures[name]  # these pairs were counted when they were mapped
    for name, entries in (("node.in", runs), ("node.out", merged)):
        blocks = [entry for run in entries for entry in run.entries]
        attempt.metrics.count(name, sum(block.records for block in blocks), sum(block.length for block in blocks))
    return Output([run.path for run in merged])


def _merge(attempt: WorkerAttempt, runs: list[Run], shuffle: Shuffle) -> list[RunWriter]:
    done = 0
    with shuffle.new_run() as merged:
        for partition in sorted({entry.partition for run in runs for entry in run.entries}):
            parts = [run.partition(partition) for run in runs]
            merger, size = Merger(parts, shuffle), sum(part.size for part in parts)
            for block in merger.blocks():
                merged.write(block, partition)
                attempt.reach(done + merger.share_done * size)
            done += size
    return [merged]


def _sort_again(attempt: WorkerAttempt, runs: list[Run], shuffle: Shuffle) -> list[RunWriter]:
    """Combine by sorting the pairs afresh, since a combiner program runs only in a spill, which sorts its output."""
    sorter, done = Sorter(shuffle), 0
    for run in runs:
        for block in run.blocks():
            sorter.add(to_block(*block.pairs()))
        attempt.reach(done := done + run.size)
    sorter.finish()
    return sorter.runs
