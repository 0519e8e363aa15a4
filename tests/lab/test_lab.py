"""`compare` and `check_combiner`, on real workers."""

import csv
import itertools
import random
import statistics
from xml.etree import ElementTree

import numpy as np
import pytest
import pytest_asyncio
from support.helpers import WORDCOUNT, cli, pairs, parts_of, words

import aiomr
from aiomr import Job, faults
from aiomr.lab import agreement
from aiomr.lab.comparison import OutputsDiffer, VariedOptions
from aiomr.settings import Options

in_module_loop = pytest.mark.asyncio(loop_scope="module")

LINES = ["a b a c", "b a"] * 50
_rng = random.Random(0)
READINGS = aiomr.items([(_rng.choice("xyz"), _rng.uniform(0, 100)) for _ in range(300)])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def workers():
    async with aiomr.Pool(workers=2) as pool:
        yield pool


def reducer(function):
    return lambda key, values: [(key, function(list(values)))]


total, mean, median = reducer(sum), reducer(statistics.fmean), reducer(statistics.median)


@in_module_loop
async def test_compare_runs_every_combination(workers, tmp_path):
    found = await aiomr.compare(
        WORDCOUNT, aiomr.items(LINES), combine=[True, False], partitions=[1, 3], repeats=2, pool=workers
    )

    settings = [(row["combine"], row["partitions"], row["shuffled_records"]) for row in found.rows]
    assert settings == [(True, 1, 6), (True, 3, 6), (False, 1, 300), (False, 3, 300)]
    assert [[history.partitions for history in each.histories] for each in found.variants] == [[1, 1], [3, 3]] * 2
    assert all(0 < row["min_seconds"] <= row["seconds"] <= row["max_seconds"] for row in found.rows)
    assert str(found).splitlines()[3].split()[:2] == ["False", "1"]
    assert found.to_pandas().query("not combine").shuffled_records.tolist() == [300, 300]
    found.save(tmp_path / "found.csv")
    assert [row["partitions"] for row in csv.DictReader((tmp_path / "found.csv").open())] == ["1", "3", "1", "3"]
    with pytest.raises(aiomr.OutputError, match="cannot write the comparison"):
        found.to_csv(tmp_path / "missing" / "found.csv")


def test_compare_has_a_type_for_every_setting():
    assert VariedOptions.__annotations__.keys() == Options.__annotations__.keys()


@in_module_loop
async def test_variants_take_turns(workers):
    order = []

    def noting(name):
        return lambda progress: order.append(name) if progress.phase == "done" else None

    await aiomr.compare(WORDCOUNT, aiomr.items(LINES), progress={each: noting(each) for each in "ab"}, pool=workers)

    assert "".join(order) == "ab" + "ab" + "ba" + "ab"


@in_module_loop
async def test_labels_stay_text(workers, tmp_path):
    label = "=1+1<script>\x1b[2J"

    found = await aiomr.compare(WORDCOUNT, aiomr.items(LINES), combine={label: True}, repeats=1, pool=workers)

    assert "<script>" not in found._repr_html_() and "\x1b" not in str(found)
    found.to_csv(tmp_path / "found.csv")
    assert next(csv.DictReader((tmp_path / "found.csv").open()))["combine"] == f"'{label}"
    assert "combine==1+1<script>" in "".join(ElementTree.fromstring(found.chart).itertext())


@in_module_loop
async def test_faults_and_pipelines_are_counted(workers):
    job, lost = WORDCOUNT | Job(pairs, aiomr.Sum()), faults.LostRun(task="map-0")

    found = await aiomr.compare(job, aiomr.items(LINES), faults=[None, lost], repeats=1, pool=workers)

    assert [row["faults"] for row in found.rows] == ["None", "LostRun(task=map-0)"]
    assert found.rows[0]["retries"] == 0 and found.rows[1]["retries"] >= 4


@in_module_loop
async def test_differing_outputs_are_refused_but_float_noise_is_not(workers):
    options = {"combine": [False, True], "split_size": 70, "repeats": 1, "pool": workers}
    wrong = Job(pairs, mean, combiner=mean)

    assert (await aiomr.compare(Job(pairs, total, combiner=total), READINGS, **options)).checked
    with pytest.raises(OutputsDiffer, match=r"the key '[xyz]' has .* with combine=False, but .* with combine=True"):
        await aiomr.compare(wrong, READINGS, **options)
    assert "not compared" in str(await aiomr.compare(wrong, READINGS, check=False, **options))


@in_module_loop
async def test_compare_replaces_only_its_own_output(workers, tmp_path):
    options = {"output": tmp_path / "out", "partitions": 1, "pool": workers}

    await aiomr.compare(WORDCOUNT, aiomr.items(LINES), **options)
    with pytest.raises(aiomr.OutputExists):
        await aiomr.compare(WORDCOUNT, aiomr.items(["other"]), **options)

    assert parts_of(tmp_path / "out") == [b"a\t150\nb\t100\nc\t50\n"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"combin": [True]}, "did you mean 'combine'"),
        ({"combine": [True, "maybe"]}, "give True or False"),
        ({"combine": []}, "lists 0 alternatives"),
        ({"partitions": range(1, 100), "max_attempts": range(1, 100)}, "9,801 combinations"),
        ({"repeats": 0}, "repeats=0"),
        ({"workers": [1, 2], "pool": aiomr.Pool()}, "either it or pool="),
    ],
)
async def test_mistakes_are_found_before_any_run(settings, message):
    with pytest.raises(aiomr.UsageError, match=message):
        await aiomr.compare(WORDCOUNT, "no such file", **settings)


def test_command_line(tmp_path):
    (tmp_path / "job.py").write_text(
        "import aiomr\nprint('noise')\njob = aiomr.Job(lambda line: [(w, 1) for w in line.split()], aiomr.Sum())"
    )
    varied = ("--vary", "combine=yes,no", "--vary", "workers=1,2", "--vary", "speculation=late", "--repeats", 1)
    saved = ("--save", tmp_path / "t.csv", "--save", tmp_path / "t.html")

    done = cli("compare", tmp_path / "job.py", "-", *varied, *saved, input="\n".join(LINES))

    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("combine") and "All gave the same output" in done.stdout
    assert [row["shuffled_records"] for row in csv.DictReader((tmp_path / "t.csv").open())] == ["3", "6", "300", "300"]
    assert "<svg" in (tmp_path / "t.html").read_text()


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        (0.1 + 0.2, 0.3, True),
        (1.0, 1.000001, False),
        (float("nan"), float("nan"), True),
        (-1, -2, False),
        (10**5000, 10**5000 + 1, False),
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}, True),
        ([1, 2], [2, 1], False),
        (np.arange(5000), np.where(np.arange(5000) == 2500, 0, np.arange(5000)), False),
        (Box([0.1 + 0.2]), Box([0.3]), True),
        (Box(1), Box(2), False),
    ],
    ids=map(str, itertools.count()),
)
def test_agreement_of_values(one, other, agree):
    difference = agreement.ReferenceOutput([("same", 1), ("k", one)]).difference([("k", other), ("same", 1)])

    assert (difference and difference.key) == (None if agree else "k")


def test_agreement_counts_repeats_in_every_pass(monkeypatch):
    monkeypatch.setattr(agreement, "_PAIRS_PER_PASS", 3)
    output = [(number, "x") for number in range(20)]
    reference = agreement.ReferenceOutput(output)

    assert [reference.difference([*output, extra]).key for extra in output] == list(range(20))


def sum_and_count(key, values):
    yield key, tuple(map(sum, zip(*values)))


def mean_of_sums(key, values):
    [(_, (amount, count))] = sum_and_count(key, values)
    yield key, amount / count


@in_module_loop
@pytest.mark.parametrize(
    "job",
    [
        Job(pairs, total, combiner=total),
        Job(pairs, total, combiner=aiomr.Sum()),
        Job(pairs, aiomr.Mean()),
        Job(lambda pair: [(pair[0], (pair[1], 1))], mean_of_sums, combiner=sum_and_count),
        Job(pairs, reducer(lambda values: sorted(values)[:2]), combiner=lambda k, v: [(k, x) for x in sorted(v)[:2]]),
    ],
)
async def test_safe_combiners_pass(workers, job):
    check = await aiomr.check_combiner(job, READINGS, pool=workers)

    assert check and (check.pairs, check.keys) == (300, 3)


@in_module_loop
@pytest.mark.parametrize(
    ("job", "when"),
    [
        (Job(pairs, mean, combiner=mean), "many times"),
        (Job(pairs, median, combiner=median), "many times"),
        (Job(pairs, aiomr.Associative(lambda a, b: (a + b) / 2)), "many times"),
        (Job(pairs, reducer(len), combiner=reducer(len)), "applied once"),
        (Job(pairs, reducer(lambda values: values[0]), combiner=reducer(lambda values: values[0])), "another order"),
    ],
)
async def test_unsafe_combiners_are_caught_with_a_key(workers, job, when):
    check = await aiomr.check_combiner(job, READINGS, pool=workers)

    assert not check and check.key in "xyz" and check.expected != check.found
    assert when in str(check) and repr(check.key) in str(check)


@in_module_loop
async def test_reducer_that_needs_its_combiner_is_caught(workers):
    job = Job(pairs, mean_of_sums, combiner=reducer(lambda values: (sum(values), len(values))))

    assert "with the combiner left out" in (await aiomr.check_combiner(job, READINGS, pool=workers)).problem


@in_module_loop
async def test_combiner_that_changes_the_key_is_caught(workers):
    job = Job(pairs, lambda key, values: [(key.upper(), sum(values))], combiner=lambda k, v: [(k.upper(), sum(v))])

    assert "must keep the key" in (await aiomr.check_combiner(job, READINGS, pool=workers)).problem


@in_module_loop
async def test_only_a_sample_is_read(workers, tmp_path):
    (file := tmp_path / "in.txt").write_text("a b\n" * 10 + "c d\n" * 100_000)
    endless = aiomr.items(itertools.cycle(LINES))
    job = Job({"file": words, "stream": words}, total, combiner=total)

    check = await aiomr.check_combiner(job, {"file": file, "stream": endless}, sample=800, pool=workers)

    assert check and (check.pairs, check.keys) == (800, 4)


@in_module_loop
async def test_tiny_sample_is_not_exceeded(workers):
    check = await aiomr.check_combiner(Job(words, aiomr.Sum()), aiomr.items(["a " * 50]), sample=2, pool=workers)

    assert check and check.pairs == 2


@in_module_loop
async def test_nothing_to_check_is_not_a_pass(workers):
    with pytest.raises(aiomr.UsageError, match="no combiner to check"):
        await aiomr.check_combiner(Job(pairs, total), READINGS, pool=workers)
    with pytest.raises(aiomr.UsageError, match="nothing to combine"):
        await aiomr.check_combiner(Job(words, mean, combiner=mean), aiomr.items(["a b c"]), pool=workers)


@in_module_loop
@pytest.mark.parametrize(("result", "is_safe"), [("s[k]", True), ("s[k] / n[k]", False)])
async def test_external_programs_are_checked_too(workers, tmp_path, result, is_safe):
    (file := tmp_path / "in.txt").write_text("".join(f"k{number % 3}\t{number**2}\n" for number in range(30)))
    awk = aiomr.Command(f"""awk '{{ s[$1] += $2; n[$1]++ }} END {{ for (k in s) print k "\\t" {result} }}'""")

    check = await aiomr.check_combiner(Job(aiomr.Command("cat"), awk, combiner=awk), file, pool=workers)

    assert (bool(check), check.key in ("k0", "k1", "k2")) == (is_safe, not is_safe), check
