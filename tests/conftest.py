import pytest

import aiomr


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
