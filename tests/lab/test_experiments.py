"""`compare` over jobs, inputs, seeds and simulations, with its intervals and its chart."""

import math
import random
from xml.etree import ElementTree

import pytest
from support.helpers import WORDCOUNT, words

import aiomr
from aiomr import faults
from aiomr.lab import Workload
from aiomr.lab.intervals import critical_t, mean_interval

TASKS = Workload([0.2] * 12, [0.1] * 2)
SLOW = faults.SlowAttempt(probability=0.3, speed=0.2)


async def test_jobs_and_sources_vary_and_may_differ_in_output():
    jobs = {"sum": WORDCOUNT, "max": aiomr.Job(words, aiomr.Max())}
    sources = {"few": aiomr.items(["a a"]), "more": aiomr.items(["a b c c"])}

    found = await aiomr.compare(jobs, sources=sources, seeds=[4, 9], combine=False, backend="inline")

    runs = found.to_pandas(runs=True)[["job", "source", "seed", "shuffled_records"]].to_numpy().tolist()
    assert runs == [[job, name, seed, n] for job in jobs for name, n in zip(sources, (2, 4)) for seed in (4, 9)]
    assert "same job on the same input" in str(found)


async def test_seeds_draw_the_faults_of_real_runs():
    lost, source = faults.LostRun(probability=0.3), aiomr.items(list("abcdef"))

    found = await aiomr.compare(WORDCOUNT, source, faults=lost, seeds=3, split_size=1, max_attempts=20, workers=1)

    redone = [{a.task for a in each.attempts if a.kind == "map" and a.number} for each in found.variants[0].histories]
    tasks = [f"map-{number}" for number in range(6)]
    assert redone == [{task for task in tasks if lost.redrawn(seed).hits(task, 0)} for seed in range(3)]
    assert redone[0] != redone[1]


async def test_each_simulated_run_can_be_made_again_alone():
    found = await aiomr.compare(TASKS, speculation=[False, True], faults=SLOW, seeds=4)

    for run in found.runs:
        options = {"speculation": run["speculation"], "faults": SLOW.redrawn(run["seed"])}
        assert run["seconds"] == aiomr.simulate(TASKS.maps, TASKS.reduces, **options).seconds
    assert all(row["ci_low_seconds"] < row["mean_seconds"] < row["ci_high_seconds"] for row in found.rows)


async def test_seeds_draw_a_workloads_tasks():
    found = await aiomr.compare(Workload(lambda rng: [rng.random()]), seeds=2, speculation=False)

    assert found.variants[0].seconds == pytest.approx([random.Random(seed).random() for seed in (0, 1)], abs=0.01)


async def test_failed_simulation_is_not_a_fast_run():
    with pytest.raises(aiomr.Error, match="seed 0 failed: map-0 failed 4 times"):
        await aiomr.compare(TASKS, faults=faults.Crash(task="map-0", attempt=None), seeds=2)


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (120, 1.980)])
def test_critical_values(freedom, t):
    assert critical_t(0.95, freedom) == pytest.approx(t, abs=0.001)


def test_intervals_cover_the_mean_as_often_as_they_say():
    rng = random.Random(0)
    intervals = [mean_interval([rng.gauss(10, 1) for _ in range(4)], 0.9) for _ in range(1000)]

    assert 870 < sum(low < 10 < high for low, high in intervals) < 930
    assert all(map(math.isnan, mean_interval([1], 0.9)))


async def test_chart_has_axes_and_whole_labels_and_needs_no_browser():
    found = await aiomr.compare({"a long name " * 8 + end: TASKS for end in ("one", "two")})

    svg = ElementTree.fromstring(found.chart)
    text = " ".join(svg.itertext())
    assert all(str(variant) in text for variant in found.variants)
    assert "0 0.5 1 1.5 seconds" in text
    assert int(svg.get("width")) < 700 and "var(" not in found.chart and "nan" not in found.chart + str(found)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (WORDCOUNT, {}, "needs an input"),
        (WORDCOUNT, {"source": "a", "sources": {"b": "b"}}, "in its place a dict"),
        (WORDCOUNT, {"sources": ["a", "b"]}, "in its place a dict"),
        (WORDCOUNT, {"source": "a", "seeds": 2, "repeats": 2}, "not both"),
        ([WORDCOUNT], {"source": "a"}, "name the jobs"),
        ({"a": WORDCOUNT, "b": TASKS}, {}, "real and simulated"),
        (TASKS, {"seeds": [1, 1]}, "different seeds"),
        (TASKS, {"seeds": 0}, "seeds=0"),
        (TASKS, {"repeats": 3}, "give seeds="),
        (TASKS, {"confidence": 95}, "confidence=95"),
        (TASKS, {"combine": [True]}, "no setting 'combine'"),
        (TASKS, {"source": "a"}, "has no input"),
    ],
)
async def test_mistakes_are_explained(job, options, message):
    with pytest.raises(aiomr.UsageError, match=message):
        await aiomr.compare(job, **options)
