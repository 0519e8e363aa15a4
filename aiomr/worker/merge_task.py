"""A merge attempt: combine the runs of all the map tasks on one node into one run, before any is fetched."""

from __future__ import annotations

from aiomr.protocol import Output
from aiomr.shuffle.merge import Merger
from aiomr.worker.attempt import Attempt
from aiomr.worker.reduce_task import open_inputs
from aiomr.worker.shuffling import shuffle_for


def run_merge(attempt: Attempt) -> Output:
    shuffle, runs = shuffle_for(attempt), list(open_inputs(attempt))
    attempt.size, done = sum(run.size for run in runs), 0
    with shuffle.new_run() as merged:
        for partition in sorted({entry.partition for run in runs for entry in run.entries}):
            parts = [run.partition(partition) for run in runs]
            merger, size = Merger(parts, shuffle), sum(part.size for part in parts)
            blocks = merger.blocks()
            for block in shuffle.stream_combiner(blocks) if shuffle.stream_combiner else blocks:
                merged.write(block, partition)
                attempt.reach(done + merger.share_done * size)
            done += size
    attempt.tally.count("node.in", int(attempt.tally.figures.pop("shuffle.out.records", 0)), attempt.size)
    attempt.tally.count(
        "node.out", sum(entry.records for entry in merged.entries), sum(e.length for e in merged.entries)
    )
    return Output([merged.path])
