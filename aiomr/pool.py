"""The ways to run a job: `run`, `run_sync`, and a `Pool` of warm workers."""

from __future__ import annotations

import asyncio
import math
import sys
import weakref
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any, Literal, Self, Unpack

from aiomr.checks import Number
from aiomr.errors import PoolClosed, UsageError, WorkerError
from aiomr.host.blocking import CallQueue, LoopThread, call_on
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.host.outlet import Outlet, in_portions, take_some
from aiomr.host.running import Running, Sources
from aiomr.host.status import PoolStatus
from aiomr.job import Chainable
from aiomr.result import Result, SyncResult
from aiomr.settings import Options, PoolOptions, PoolSettings, RunOptions, RunSettings, divide, documents


@documents(PoolOptions)
class Pool:
    """Worker processes that stay ready between jobs, and that concurrent jobs share.

    A pool starts on `async with`, on `await pool`, or with its first job, and belongs to the event loop that started
    it. Other threads use it through `run_sync`, `stream_sync` and `close_sync`. Under a plain `with` it runs a loop of
    its own.

    Example:
        async with aiomr.Pool(workers=4) as pool:
            result = await pool.run(job, "logs/*.gz")
    """

    def __init__(self, workers: int | None = None, /, **options: Unpack[PoolOptions]) -> None:
        self._settings = PoolSettings.parse({"workers": workers, **options})  # `Pool(4)`, as in multiprocessing
        self._coordinator: Coordinator | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._is_closed = False  # to new jobs
        self._running: dict[Running, None] = {}
        self._thread: LoopThread | None = None

    @documents(RunOptions)
    def submit(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> Running:
        """Start a job, and return at once with a `Running`, which can be awaited, watched or cancelled.

        The job runs the code and the values that this process has at this moment. The arguments are those of `run`.
        """
        return self._submit(job, source, options, is_awaited=False)

    def _submit(
        self, job: Chainable, source: Sources, options: RunOptions, *, is_awaited: bool, outlet: Outlet | None = None
    ) -> Running:
        self._check_loop()
        settings = RunSettings.parse(options)
        running = Running(self._open, job, source, settings, self._settings, is_awaited=is_awaited, outlet=outlet)
        self._running[running] = None
        running.add_done_callback(self._running.pop)
        return running

    @documents(RunOptions)
    async def run(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> Result:
        """Run a job on this pool's workers, and return its `Result`.

        Args:
            job: A `Job` or a step such as `Map`, or several joined with `|`.
            source: The path, folder or glob of text files, or a list of them; a format such as `aiomr.csv(path)`;
                `aiomr.items(iterable)`; a data frame; or an earlier Result. A job with a dict of mappers takes a
                dict of these, with the same names.
        """
        return await self._submit(job, source, options, is_awaited=True)

    @documents(RunOptions)
    def run_sync(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> SyncResult:
        """Like `run`, but block until the job has ended. Any thread may call it, except that of the pool's loop."""
        return call_on(self._loop_to_wait_for("run"), self.run(job, source, **options)).blocking()

    @documents(RunOptions)
    async def stream(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> AsyncGenerator[Any, None]:
        """Run a job, and yield its pairs or records as they are finished, in the order of its Result.

        Each comes exactly once. A job with a reducer gives a partition at a time. A slow consumer holds the source
        back, so that may be endless. Closing the generator cancels the job. The arguments are those of `run`.

        Example:
            async for page in pool.stream(aiomr.Map(fetch), aiomr.items(urls)):
                print(page)
        """
        # One generator, not two nested ones: a loop that ends closes all its generators at the same time.
        self._submit_streamed(job, source, options, outlet := Outlet())
        try:
            while blocks := await outlet.take():
                has_more = True
                while has_more:
                    some, has_more = await asyncio.to_thread(take_some, blocks)
                    for records in in_portions(some):
                        for record in records:
                            yield record
                        await asyncio.sleep(0)
        finally:
            await to_the_end(outlet.close())

    @documents(RunOptions)
    def stream_sync(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> Generator[Any, None, None]:
        """Like `stream`, but a plain generator. Any thread may use it, except that of the pool's loop.

        An iterable in `aiomr.items` is read by another thread, so it may block, or wait for the consumer. A DB-API
        cursor is the exception: the consumer's thread reads it.
        """
        loop, outlet, calls = self._loop_to_wait_for("stream"), Outlet(), CallQueue(is_served=True)

        async def submit() -> None:
            self._submit_streamed(job, source, options, outlet)

        # This thread reads and removes the files itself. It may be one of the default executor's, and if all of those
        # waited for another, none would ever be free.
        try:
            call_on(loop, submit(), calls)
            while blocks := call_on(loop, outlet.take(), calls):
                for records in in_portions(blocks):
                    yield from records
        finally:
            if loop is asyncio._get_running_loop():  # the garbage collector may close a generator in any thread
                loop.create_task(outlet.close())
            elif not sys.is_finalizing():
                if loop.is_running():
                    with suppress(PoolClosed):
                        call_on(loop, outlet.stop_job())
                outlet.remove()

    def _submit_streamed(self, job: Chainable, source: Sources, options: RunOptions, outlet: Outlet) -> None:
        if options.get("output") is not None:
            raise UsageError("a stream gives its records to its consumer, so it takes no output=. Use run() for that")
        outlet.follow(self._submit(job, source, options, is_awaited=True, outlet=outlet))

    def status(self) -> PoolStatus:
        """Return the pool's `state`, its `workers` and how many are `busy`, and its `jobs`. Any thread may call it.

        Each job has a `name`, a `state`, a `priority`, its number of `workers`, and its `progress`.
        """
        loop = self._coordinator and self._coordinator.loop
        if not loop or not loop.is_running() or loop is asyncio._get_running_loop() or self._is_forked:
            return self._status()

        async def status() -> PoolStatus:
            return self._status()

        try:
            return call_on(loop, status())
        except PoolClosed:  # its loop has just ended
            return self._status()

    def _status(self) -> PoolStatus:
        if self._closing and self._closing.done():
            return PoolStatus("closed", 0, 0, [])
        jobs = [running._status() for running in self._running if not running.done()]
        state: Literal["new", "open", "closing"] = "closing" if self._is_closed else "open" if self._opening else "new"
        workers = self._coordinator.scheduler.fleet.slots if self._coordinator else 0
        return PoolStatus(state, workers, sum(job.workers for job in jobs), jobs)

    async def start(self) -> Self:
        """Start the workers, and wait until they are ready."""
        self._check_loop()
        try:
            coordinator = await self._open()
            await coordinator.until_workers_are_up()
            if complaint := coordinator.scheduler.fleet.complaint:
                raise WorkerError(f"{complaint}. What it printed, if anything, went to standard error")
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self, drain: float = 0) -> None:
        """Refuse new jobs, stop those that are still running, and stop the workers. Results stay readable.

        Whoever awaits a job that is stopped gets `PoolClosed`.

        Args:
            drain: How many seconds to wait for the running jobs first. It may be `math.inf`.
        """
        drain = Number().check("drain", drain)
        if self._is_forked:
            return
        self._is_closed = True
        try:
            if drain and self._running:
                await asyncio.wait(self._running, timeout=None if drain == math.inf else drain)
        finally:
            self._closing = self._closing or asyncio.create_task(self._close())
            await to_the_end(self._closing)

    def close_sync(self, drain: float = 0) -> None:
        """Like `close`, but block until the pool has closed. Any thread may call it, except that of the pool's loop.

        Args:
            drain: How many seconds to wait for the running jobs first. It may be `math.inf`.
        """
        drain = Number().check("drain", drain)
        if self._is_forked:
            return
        if not self._coordinator:
            self._is_closed = True
            return
        if (loop := self._coordinator.loop) is asyncio._get_running_loop():
            raise UsageError("pool.close_sync() would block the pool's own event loop; use `await pool.close()` here")
        with suppress(PoolClosed):  # its loop has ended, and the workers with it
            call_on(loop, self.close(drain))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        self._thread = LoopThread()
        try:
            return self._thread.call(self.start())
        except BaseException:
            self._thread.stop()
            raise

    def __exit__(self, *_: object) -> None:
        assert self._thread
        thread, self._thread = self._thread, None
        if self._is_forked:
            return
        try:
            thread.call(self.close())
        finally:
            thread.stop()

    @property
    def _is_forked(self) -> bool:
        return self._coordinator is not None and self._coordinator.is_forked

    def _check_loop(self) -> None:
        if self._coordinator:
            self._coordinator.refuse_fork()
        loop = asyncio._get_running_loop()
        self._refuse_if_closed()
        if loop is None:
            raise UsageError(
                "this method is for async code. From a plain script or another thread, call pool.run_sync(...) "
                "inside `with aiomr.Pool() as pool`, or aiomr.run_sync(...)"
            )
        if self._coordinator and self._coordinator.loop is not loop:
            raise UsageError("this Pool belongs to another event loop; make one Pool for each loop")

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise PoolClosed("this Pool has been closed; make a new one")

    def _loop_to_wait_for(self, name: str) -> asyncio.AbstractEventLoop:
        """Return the pool's loop, if this thread may block while that works."""
        self._refuse_if_closed()
        if not self._coordinator:
            raise UsageError(f"pool.{name}_sync() needs a pool that has started, as in `with aiomr.Pool() as pool`")
        self._coordinator.refuse_fork()
        if (loop := self._coordinator.loop) is asyncio._get_running_loop():
            raise UsageError(f"pool.{name}_sync() would block the pool's own event loop; use pool.{name}() here")
        if loop.is_closed():
            raise PoolClosed("this Pool's event loop has ended; make a new Pool")
        return loop

    async def _open(self) -> Coordinator:
        if not self._coordinator or not self._opening:
            self._coordinator = Coordinator(self._settings)
            self._opening = asyncio.create_task(self._coordinator.open())
            self._on_drop = weakref.finalize(self, _close_soon, self._coordinator)
            self._on_drop.atexit = False  # a worker dies with the host in any case
        if not self._opening.done():
            await asyncio.wait([self._opening])
        self._opening.result()
        return self._coordinator

    async def _close(self) -> None:
        running = list(self._running)
        for each in running:
            each._stop(PoolClosed(f"the pool was closed before the job {each.name!r} ended, so it was stopped"))
        await asyncio.gather(*running, return_exceptions=True)
        if self._coordinator and self._opening:
            self._on_drop.detach()
            await asyncio.wait([self._opening])
            await self._coordinator.close()


def _close_soon(coordinator: Coordinator) -> None:
    """Stop the workers of a Pool that was dropped without being closed."""
    if coordinator.is_forked:
        return
    with suppress(RuntimeError):  # its loop has closed, which has ended the workers already
        coordinator.loop.call_soon_threadsafe(lambda: coordinator.loop.create_task(coordinator.close()))


@documents(Options)
async def run(job: Chainable, source: Sources, **options: Unpack[Options]) -> Result:
    """Start workers, run one job on them, and return its `Result`. For many jobs, a `Pool` is quicker.

    Args:
        job: A `Job` or a step such as `Map`, or several joined with `|`.
        source: The path, folder or glob of text files, or a list of them; a format such as `aiomr.csv(path)`;
            `aiomr.items(iterable)`; a data frame; or an earlier Result. A job with a dict of mappers takes a
            dict of these, with the same names.

    Example:
        result = await aiomr.run(job, "logs/*.gz", output="counts")
    """
    for_pool, for_run = divide(options)
    pool = Pool(**for_pool)
    try:
        return await pool.run(job, source, **for_run)
    finally:
        await pool.close()


@documents(Options)
def run_sync(job: Chainable, source: Sources, **options: Unpack[Options]) -> SyncResult:
    """Like `run`, but for code that is not async. It needs no `__main__` guard, and works in a notebook too.

    Args:
        job: A `Job` or a step such as `Map`, or several joined with `|`.
        source: The path, folder or glob of text files, or a list of them; a format such as `aiomr.csv(path)`;
            `aiomr.items(iterable)`; a data frame; or an earlier Result. A job with a dict of mappers takes a
            dict of these, with the same names.

    Example:
        counts = aiomr.run_sync(job, aiomr.items(["a b", "a"])).to_dict()
    """
    thread = LoopThread()
    try:
        return thread.call(run(job, source, **options)).blocking()
    finally:
        thread.stop()
