"""No task repeats another's random numbers, and no job inherits what another did to its worker."""

import contextvars
import csv
import decimal
import gc
import json
import logging
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from random import random as uniform
from secrets import randbits

import numpy as np
import pytest
from numpy.random import rand

import aiomr
from aiomr import Job, Sum, items

GENERATORS = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]


def distinct(pool, draw):
    return len(pool.run_sync(Job(lambda _: [(draw(), 1)], Sum()), items(range(200)), split_size=20).to_dict())


@pytest.mark.parametrize("draw", [uniform, rand, lambda: randbits(60)], ids=["random", "numpy", "secrets"])
def test_a_librarys_generator_is_not_copied_or_left_seeded(pool, draw):
    pool.run_sync(Job(lambda _: random.seed(0) or np.random.seed(0)), items(range(9)), split_size=1)
    assert distinct(pool, draw) == 200


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: type(generator).__name__)
def test_the_users_generator_has_a_repeatable_stream_for_each_task(pool, generator):
    shared = aiomr.broadcast(generator)
    for draw in (lambda: generator.random(), lambda: shared.value.random()):
        assert distinct(pool, draw) == 200
        job = Job(lambda _, draw=draw: [(draw(), 1)])
        once, again = (list(pool.run_sync(job, items(range(9)), split_size=3)) for _ in range(2))
        assert once == again


def test_what_a_generator_spawns_differs_between_tasks(pool):
    assert distinct(pool, lambda: GENERATORS[1].spawn(1)[0].random()) == 200


def test_reduce_tasks_draw_different_numbers_too(pool):
    job = Job(lambda n: [(n, n)], lambda key, _: [(GENERATORS[0].random(), key)])
    assert len(pool.run_sync(job, items(range(100)), partitions=5).to_dict()) == 100


def test_a_generator_used_in_setup_gives_every_task_the_same_numbers(pool):
    class Hasher:
        def setup(self):
            self.salt = GENERATORS[1].random()

        def __call__(self, _):
            yield self.salt, 1

    found = pool.run_sync(Job(Hasher(), Sum()), items(range(9)), split_size=1).to_dict()
    assert found == {np.random.default_rng(1).random(): 9}


def state(_):
    os.umask(mask := os.umask(0))
    facts = [
        *(decimal.getcontext().prec, resource.getrlimit(resource.RLIMIT_NOFILE), mask, os.nice(0), os.getcwd()),
        *(signal.getsignal(signal.SIGUSR1), signal.getitimer(signal.ITIMER_REAL), gc.isenabled(), np.geterr()),
        *(sys.getrecursionlimit(), socket.getdefaulttimeout(), csv.field_size_limit(), csv.list_dialects()),
        *(warnings.filters[0][0], logging.getLogger("shop").isEnabledFor(logging.ERROR), time.tzname),
        *(sys.stdout is sys.__stdout__, json.dumps([1]), threading.active_count(), len(contextvars.copy_context())),
        *(os.environ.get("CARELESS"), len(logging.root.handlers), len(os.sched_getaffinity(0)), sys.path[0]),
    ]
    yield 0, repr(facts)


def careless(_):
    decimal.getcontext().prec = 4
    resource.setrlimit(resource.RLIMIT_NOFILE, (50, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.umask(0o777 - 0o700), os.chdir("/"), os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
    signal.signal(signal.SIGUSR1, print), signal.alarm(500), gc.disable(), np.seterr(divide="raise")
    sys.setrecursionlimit(500), socket.setdefaulttimeout(1), csv.field_size_limit(5), csv.register_dialect("mine")
    warnings.simplefilter("always"), logging.disable(), logging.root.addHandler(logging.NullHandler())
    os.environ.update(CARELESS="yes", TZ="EST5"), time.tzset(), sys.path.insert(0, "nowhere")
    contextvars.ContextVar("mine").set(1)


def untidy(_):
    decimal.getcontext().prec = 4
    os.umask(0o777 - 0o700), os.chdir("/"), signal.alarm(500), gc.disable(), warnings.simplefilter("always")


def patches_a_library(_):
    json.dumps = repr
    sys.stdout = sys.stderr


def leaves_a_thread(_):
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()


def lowers_a_hard_limit(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
    os.nice(1)


def test_one_job_leaves_nothing_behind_for_the_next():
    with aiomr.Pool(workers=1) as pool:

        def run(mapper):
            return list(pool.run_sync(Job(mapper), items([0])))

        before, worker = run(state), run(lambda _: [(0, os.getpid())])
        run(untidy)
        assert (run(state), run(lambda _: [(0, os.getpid())])) == (before, worker)
        for mapper in (careless, patches_a_library, leaves_a_thread, lowers_a_hard_limit):
            run(mapper)
            assert run(state) == before, mapper.__name__


def test_tasks_have_the_hosts_decimal_context(pool):
    with decimal.localcontext(prec=3):
        found = pool.run_sync(Job(lambda n: [(0, str(decimal.Decimal(1) / n))]), items([3]))
    assert found.to_dict() == {0: "0.333"}
