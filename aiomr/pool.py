"""The ways to run a job: `run`, `run_sync`, and a `Pool` of warm workers."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Self, Unpack

from aiomr.errors import UsageError, WorkerError
from aiomr.host.blocking import LoopThread
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.host.running import Running, Sources
from aiomr.job import Chainable
from aiomr.result import Result, SyncResult
from aiomr.settings import Options, PoolOptions, PoolSettings, RunOptions, RunSettings, divide, documents


@documents(PoolOptions)
class Pool:
    """Worker processes that stay ready between jobs, and that concurrent jobs share.

    A pool starts on `async with`, on `await pool`, or with its first job, and belongs to the event loop that started
    it. Under a plain `with` it runs a loop of its own, and jobs are run with `run_sync`.

    Example:
        async with aiomr.Pool(workers=4) as pool:
            result = await pool.run(job, "logs/*.gz")
    """

    def __init__(self, **options: Unpack[PoolOptions]) -> None:
        self._settings = PoolSettings.parse(options)
        self._coordinator: Coordinator | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._running: set[Running] = set()
        self._thread: LoopThread | None = None

    @documents(RunOptions)
    def submit(self, job: Chainable, source: Sources, **options: Unpack[RunOptions]) -> Running:
        """Start a job, and return at once with a `Running`, which can be awaited, watched or cancelled.

        The job runs the code and the values that this process has at this moment. The arguments are those of `run`.
        """
        return self._submit(job, source, options, is_awaited=False)

    def _submit(self, job: Chainable, source: Sources, options: RunOptions, *, is_awaited: bool) -> Running:
        self._check_loop()
        running = Running(self._open, job, source, RunSettings.parse(options), self._settings, is_awaited=is_awaited)
        self._running.add(running)
        running.add_done_callback(lambda: self._running.discard(running))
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
        """Like `run`, but block until the job has ended. The pool must have been opened by a plain `with`."""
        if not self._thread:
            raise UsageError(
                "pool.run_sync() is for a pool opened by `with aiomr.Pool() as pool`; else await pool.run()"
            )
        if self._coordinator:
            self._coordinator.refuse_fork()
        return self._thread.call(self.run(job, source, **options)).blocking()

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

    async def close(self) -> None:
        """Cancel any jobs still running, and stop the workers. Results stay readable."""
        if self._is_forked:
            return
        self._closing = self._closing or asyncio.create_task(self._close())
        await to_the_end(self._closing)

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
        if self._closing:
            raise UsageError("this Pool has been closed; make a new one")
        if loop is None:
            raise UsageError("a Pool is used from async code. From a plain script, call aiomr.run_sync(...)")
        if self._coordinator and self._coordinator.loop is not loop:
            raise UsageError("this Pool belongs to another event loop; make one Pool for each loop")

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
            each.cancel()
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
