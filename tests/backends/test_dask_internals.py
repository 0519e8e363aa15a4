"""Pins each part of `distributed` that the Dask back end uses, and that is not public.

Run these and test_backends.py before raising the bound on `distributed` in pyproject.toml.
"""

import sys

import cloudpickle
import distributed
import pytest
from support.dask_cluster import Cluster

pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        Cluster(tmp_path_factory.mktemp("cluster"), nodes=2) as cluster,
        distributed.Client(cluster.address, set_as_default=False) as connected,
    ):
        yield connected


def proxy(client, address, **message):
    return client.sync(client.scheduler.proxy, msg=message, worker=address)


def test_a_handler_added_to_a_worker_is_reached_by_the_client_and_by_a_peer(client):
    one, other = client.nthreads()

    def install(dask_worker):
        async def reverse(call):
            return call[::-1]

        dask_worker.handlers["reverse"] = reverse

    async def ask(dask_worker):
        return await dask_worker.rpc(one).reverse(call=b"peer")

    client.run(install, workers=[one])
    assert proxy(client, one, op="reverse", call=b"client") == b"tneilc"
    assert client.run(ask, workers=[other]) == {other: b"reep"}


def test_a_worker_without_the_handler_answers_none(client):
    assert proxy(client, next(iter(client.nthreads())), op="absent", call=b"") is None


def test_a_worker_tells_its_python_without_running_pickled_code(client):
    versions = proxy(client, next(iter(client.nthreads())), op="versions")
    assert versions["host"]["python"].startswith("{}.{}.".format(*sys.version_info))


def test_a_worker_can_ask_the_scheduler_whether_a_client_is_there(client):
    ids = [client.id, "another"]
    question = cloudpickle.dumps(lambda dask_scheduler: [each in dask_scheduler.clients for each in ids])

    async def ask(dask_worker):
        return (await dask_worker.scheduler.run_function(function=question))["result"]

    assert [list(answer) for answer in client.run(ask).values()] == [[True, False]] * 2


def test_the_states_of_a_client_and_a_worker(client):
    assert client.loop.asyncio_loop.is_running()
    assert {"closing", "closed"} <= {status.name for status in distributed.core.Status}
    assert set(client.run(lambda dask_worker: dask_worker.status.name).values()) == {"running"}
    with distributed.Client(client.scheduler.address, set_as_default=False) as second:
        assert second.status == "running"
    assert second.status == "closed"
