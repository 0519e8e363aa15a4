"""Streams and blocking calls end cleanly, whatever becomes of their pool, its loop and its threads."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.helpers import run_script

import aiomr
from aiomr import Map, items
from aiomr.host.blocking import call_on


async def test_blocking_streams_may_fill_the_default_executor():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async with aiomr.Pool(workers=1) as pool:
        assert await asyncio.to_thread(list, pool.stream_sync(Map(abs), items([-1]))) == [1]


def test_a_stream_that_is_still_open_when_its_loop_ends_goes_quietly(tmp_path):
    source = """
        import asyncio, itertools, aiomr

        async def main():
            async with aiomr.Pool(workers=1) as pool:
                for _ in range(8):  # the loop closes its generators in no particular order
                    streams.append(pool.stream(aiomr.Map(abs), aiomr.items(itertools.count())))
                    await anext(streams[-1])

        streams = []
        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == ("", "")


def test_a_blocking_stream_that_outlives_its_pool_says_so_and_cleans_up(tmp_path):
    with aiomr.Pool(workers=1, scratch=tmp_path) as pool:
        stream = pool.stream_sync(Map(abs), items(itertools.count()))
        next(stream)
    with pytest.raises(aiomr.PoolClosed):
        list(stream)
    assert not any(tmp_path.iterdir())


def test_a_call_is_not_left_waiting_by_a_loop_that_closes():
    loop = asyncio.new_event_loop()
    threading.Timer(0.05, loop.close).start()
    with pytest.raises(aiomr.PoolClosed):
        call_on(loop, asyncio.sleep(0))
