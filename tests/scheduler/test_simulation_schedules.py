"""The scheduler's promises, under thousands of seeded schedules of faults.

AIOMR_SCHEDULES=100000 plays more of them, and AIOMR_SCHEDULE=SEED replays one.
"""

import os
from collections import Counter

import pytest
from support.schedules import play_schedule

_ONE = os.environ.get("AIOMR_SCHEDULE")
SEEDS = [int(_ONE)] if _ONE else range(int(os.environ.get("AIOMR_SCHEDULES", 2000)))
BATCH = 500

HAPPENINGS = [
    *("backup", "split", "retry", "merge", "reserve", "refusal", "late success"),
    *("killed by speculation", "lost", "random mapper redone", "output lost with its node"),
    *("reduce split", "reduce slice", "map slice", "rejoined", "map reused", "reduce reused"),
    *("succeeded", "failed", "cancelled"),
]


@pytest.mark.parametrize("first", range(0, len(SEEDS), BATCH))
def test_promises_hold(first):
    seen, seeds = Counter(), SEEDS[first : first + BATCH]
    for seed in seeds:
        try:
            seen += play_schedule(seed).seen
        except Exception as error:
            error.add_note(f"replay it with AIOMR_SCHEDULE={seed}")
            raise
    if len(seeds) == BATCH:
        assert [name for name in HAPPENINGS if seen[name] < 5] == []


def test_a_seed_replays_exactly():
    def histories(seed):
        return [workload.history for workload in play_schedule(seed).workloads.values()]

    assert [histories(seed) for seed in range(10)] == [histories(seed) for seed in range(10)]
