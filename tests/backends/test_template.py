"""Workers are forked from a template process, and are no less fresh, independent or mortal for that."""

import os
import random
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from support.helpers import WORDCOUNT, eventually, run_script
from support.processes import is_gone

import aiomr
from aiomr import Job, items

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
PARENT = Job(lambda _: [(os.getppid(), os.getpid())])


def family(pool):
    """The ids of a worker's parent and of the worker."""
    (ids,) = pool.run_sync(PARENT, items([1]))
    return ids


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_the_start_method_decides_the_parent_and_nothing_outlives_the_pool(start_method):
    with aiomr.Pool(workers=1, start_method=start_method) as pool:
        parent, worker = family(pool)
        assert (parent == os.getpid()) == (start_method == "spawn")
        assert os.getpgid(worker) == worker
    assert not psutil.pid_exists(worker) and (parent == os.getpid() or not psutil.pid_exists(parent))


def test_the_template_has_one_thread_and_its_workers_draw_different_numbers(tmp_path):
    def draw(_):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 3:  # so that each worker gets one record
            time.sleep(0.01)
        yield os.getppid(), (random.random(), np.random.random(), np.random.default_rng().random())

    with aiomr.Pool(workers=3) as pool:
        drawn = list(pool.run_sync(Job(draw), items(range(3)), speculation=False))
        assert psutil.Process(drawn[0][0]).num_threads() == 1
    assert len({number for _, numbers in drawn for number in numbers}) == 9


def test_a_worker_cannot_reach_the_template_or_another_workers_pipes():
    def descriptors(_):
        links = [os.readlink(entry) for entry in os.scandir("/proc/self/fd")]
        yield sum(link.startswith("socket:") for link in links), len(links)

    found = []
    for start_method in ("forkserver", "spawn"):
        with aiomr.Pool(workers=3, start_method=start_method) as pool:
            found.append(set(pool.run_sync(Job(descriptors), items(range(3)))))
    assert found[0] == found[1]


def test_the_exit_status_of_a_forked_worker_is_reported(pool):
    with pytest.raises(aiomr.TaskFailed, match="SIGUSR1"):
        pool.run_sync(Job(lambda _: os.kill(os.getpid(), signal.SIGUSR1)), items([1]), max_attempts=1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_pool_outlives_its_template(number, monkeypatch):
    monkeypatch.setattr("aiomr.backends.starting._ANSWER_SECONDS", 0.5)
    with aiomr.Pool(workers=1) as pool:
        template, worker = family(pool)
        os.kill(template, number)
        assert pool.run_sync(WORDCOUNT, items(["a a"])).to_dict() == {"a": 2}
        os.kill(worker, signal.SIGKILL)
        parent, _ = family(pool)
        assert parent not in (template, os.getpid()) and is_gone(template)


EARLY = """
    import os, psutil, resource
    import aiomr
    assert not psutil.Process().children()
    job = aiomr.Job(lambda _: [(os.getppid(), os.getpriority(os.PRIO_PROCESS, 0))])
    (early,) = psutil.Process().children()
    {change}
    ((parent, priority),) = aiomr.run_sync(job, aiomr.items([1]), workers=1)
    assert priority == os.getpriority(os.PRIO_PROCESS, 0) and not psutil.Process().children()
    print(parent == early.pid)
"""


@pytest.mark.parametrize(
    "change",
    [
        "",
        "os.nice(1)",
        "os.environ['A'] = 'b'",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))",
        "early.kill()",
    ],
)
def test_the_template_that_starts_during_the_imports_serves_only_an_unchanged_host(tmp_path, change):
    assert run_script(tmp_path, EARLY.format(change=change))[0] == f"{not change}\n"


@pytest.mark.parametrize("end", ["", "os._exit(0)"])
def test_an_unused_template_ends_with_the_host(tmp_path, end):
    program = f"import aiomr, os, psutil; aiomr.Job; print(psutil.Process().children()[0].pid, flush=True); {end}"
    template = int(run_script(tmp_path, program)[0])
    assert eventually(lambda: is_gone(template))


def test_an_async_program_imports_the_engine_before_its_loop_runs(tmp_path):
    program = "import asyncio, sys, psutil, aiomr; print('aiomr.pool' in sys.modules, psutil.Process().children())"
    assert run_script(tmp_path, program)[0] == "True []\n"
