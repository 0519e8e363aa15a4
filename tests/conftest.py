import os

import pytest
from support.object_store import Bucket, ObjectStore

import aiomr

# Its idle threads spin for a tenth of a second in each of the hundreds of processes that import NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Before any worker starts, so that no process of the suite can find another store, or real keys.
_STORE = ObjectStore()
_STORE.become_the_only_store()


def pytest_unconfigure():
    _STORE.server_close()


@pytest.fixture(scope="session")
def object_store():
    _STORE.start()
    yield _STORE
    _STORE.stop()


@pytest.fixture
def bucket(object_store):
    """An empty bucket on 127.0.0.1. See support/object_store.py."""
    object_store.reset()
    yield Bucket(object_store)
    object_store.reset()


@pytest.fixture(scope="session")
def pool():
    """Two warm workers, for `pool.run_sync`."""
    with aiomr.Pool(workers=2) as shared:
        yield shared


@pytest.fixture(scope="session")
def small_pool():
    """Workers with so little memory that a few thousand pairs spill, and merge in several passes."""
    with aiomr.Pool(workers=2, worker_memory="64KiB") as shared:
        yield shared
