"""A program that is run again, in a new process, reuses what is unchanged in its checkpoint and nothing else."""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest
from support.helpers import ENV, cli, eventually, parts_of, run_script, script

JOB = """
import dataclasses, enum, aiomr, helper

class Size(enum.Enum):
    SHORT, LONG = 1, 2

@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    size: Size
    letters: frozenset

@dataclasses.dataclass
class Tally:
    n: int

STOP = {"the", "a", "of"}
WEIGHTS = aiomr.broadcast({"tea": 3})

def words(line):
    aiomr.increment("lines")
    for word in map(helper.clean, line.split()):
        if word not in STOP:
            yield Word(word, Size(1 + (len(word) > 3)), frozenset(word)), Tally(WEIGHTS.value.get(word, 1))

def add(word, tallies):
    yield word, Tally(sum(each.n for each in tallies))

def by_text(pair):
    yield f"{pair[0].text} {pair[0].size.name}", pair[1].n

job = aiomr.Job(words, add) | aiomr.Job(by_text, aiomr.Sum())
"""
RUN = """
import json, os, sys
if not os.path.exists("saved"):
    import aiomr.storage.commit
    aiomr.storage.commit.Committer.publish = lambda *_: 1 / 0
    sys.excepthook = lambda *_: os._exit(0)
result = aiomr.run_sync(job, "in", output="out", overwrite=True, checkpoint="saved", workers=1, partitions=2)
jobs = enumerate([*result.history.earlier, result.history])
ran = [f"{number}{each.kind}" for number, job in jobs for each in job.attempts if each.origin != "reused"]
print(json.dumps([ran, result.counters]))
"""
ALL = {"0map", "0reduce", "1map", "1reduce"}
COUNTS = {"tea SHORT": 9, "milk LONG": 2, "rum SHORT": 1}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "1").write_text("the tea Tea milk\n")
    (tmp_path / "in" / "2").write_text("a tea of milk rum\n")
    (tmp_path / "helper.py").write_text("def clean(word): return word.lower()\n")
    (tmp_path / "source").write_text(JOB + RUN)
    return tmp_path


def counts_in(folder):
    lines = b"".join(parts_of(folder)).decode().splitlines()
    found = {line.split("\t")[0]: int(line.split("\t")[1]) for line in lines}
    assert len(found) == len(lines)
    return found


# Each is a file, a change to it, the phases that must be redone, and what then differs in the output.
CHANGES = [
    ("source", "def words", "# moved down\ndef unrelated(): pass\ndef words", set(), {}),
    ("source", "word, 1))", "word, 2))", ALL, {"milk LONG": 4, "rum SHORT": 2}),
    ("helper.py", ".lower()", "", ALL, {"tea SHORT": 6, "Tea SHORT": 1}),
    ("source", ', "of"}', "}", ALL, {"of SHORT": 1}),
    ("source", '"tea": 3', '"tea": 4', ALL, {"tea SHORT": 12}),
    ("source", "partitions=2", "partitions=3", ALL, {}),
    ("source", "pair[1].n", "-pair[1].n", {"1map", "1reduce"}, {key: -n for key, n in COUNTS.items()}),
    ("in/2", "a tea", "  rum", ALL, {"tea SHORT": 6, "rum SHORT": 2}),
]


def test_a_change_redoes_what_depends_on_it(project):
    def run(seed):
        environment = ENV | {"PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
        return run_script(project, (project / "source").read_text(), env=environment)[0]

    run(100)
    (project / "saved").rename(project / "original")
    for seed, (file, old, new, redone, changes) in enumerate(CHANGES):
        shutil.copytree(project / "original", project / "saved", dirs_exist_ok=True)
        (project / file).write_text((text := (project / file).read_text()).replace(old, new))
        ran, counters = json.loads(run(seed))
        (project / file).write_text(text)

        assert set(ran) == redone and counters == {"lines": 2}, new
        assert counts_in(project / "out") == COUNTS | changes
        assert os.listdir(project / "saved") == []


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_the_shell_resumes_with_keys_that_went_by_another_hash_seed(project, backend):
    def run(seed):
        line = f"run job.py in -o out --checkpoint saved -p 5 --workers 1 --backend {backend}"
        return cli(*line.split(), cwd=project, env=ENV | {"PYTHONHASHSEED": seed})

    marking = JOB.replace(
        "    aiomr.increment", "    print(line, file=open('read', 'a'), flush=True)\n    aiomr.increment"
    )
    (project / "job.py").write_text(marking.replace("sum(each.n", "sum(each.m"))
    assert run("1").returncode == 1
    (project / "job.py").write_text(marking)
    (project / "in" / "2").write_text("tea of milk rum\n")  # so that saved keys must meet new ones
    assert run("2").returncode == 0

    assert counts_in(project / "out") == COUNTS
    assert sorted((project / "read").read_text().splitlines()) == [
        "a tea of milk rum",
        "tea of milk rum",
        "the tea Tea milk",
    ]


CHAOS = """
    import json, time, aiomr, aiomr.host.execution
    aiomr.host.execution.SLICE_SECONDS = 0.1

    def words(line):
        time.sleep(0.001)
        aiomr.increment("lines")
        return [(word, 1) for word in line.split()]

    def add(key, values):
        time.sleep(0.001)
        aiomr.increment("keys")
        yield key, sum(values)

    job = aiomr.Job(words, add)
    job |= aiomr.Job(lambda pair: [(pair[0][::-1], pair[1])], add, partitioner=aiomr.TotalOrder())
    with aiomr.Pool(workers=2, scratch="scratch") as pool:
        pool.run_sync(aiomr.Map(abs), aiomr.items([1]))
        print(flush=True)
        result = pool.run_sync(job, "in", output="out", overwrite=True, checkpoint="saved", split_size=1000)
        print(json.dumps([result.counters, result.stats.reused_tasks]), flush=True)
"""


def test_a_host_that_is_killed_again_and_again_ends_with_exact_output(tmp_path):
    rng = random.Random(int(os.environ.get("AIOMR_CHAOS_SEED", 0)))
    lines = [f"w{rng.randrange(200)} w{rng.randrange(200)}" for _ in range(500)]
    (tmp_path / "in").write_text("\n".join(lines))
    (tmp_path / "scratch").mkdir()
    for kills in range(100):
        with script(tmp_path, CHAOS) as host:
            host.stdout.readline()
            if not kills:
                eventually(lambda: list(tmp_path.glob("saved/*/record")))
            else:  # the waits grow, so that the job ends even on a very busy machine
                time.sleep(rng.uniform(0, 0.4 + 0.1 * kills))
            host.kill()
            out, err = host.communicate(timeout=60)
        assert host.returncode in (0, -signal.SIGKILL), err
        if out:
            break

    expected = Counter(word[::-1] for line in lines for word in line.split())
    assert b"".join(parts_of(tmp_path / "out")).decode() == "".join(f"{k}\t{n}\n" for k, n in sorted(expected.items()))
    assert kills and json.loads(out)[0] == {"lines": 500, "keys": 2 * len(expected)}
    assert os.listdir(tmp_path / "saved") == []
