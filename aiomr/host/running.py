"""A job, or a pipeline of them, that has been submitted."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from aiomr.errors import Error, TaskFailed, UsageError, as_exception, brief, clear_own_frames
from aiomr.formats.base import Format, Source
from aiomr.formats.sources import SourceLike, as_source
from aiomr.history import History, Progress
from aiomr.host import journal
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.host.execution import Execution
from aiomr.host.outlet import Outlet
from aiomr.host.preparation import Prepared, check_checkpoint, limited, prepare
from aiomr.host.publishing import committer_for
from aiomr.host.status import JobStatus
from aiomr.job import Chainable, Job
from aiomr.report import bars
from aiomr.result import Result
from aiomr.settings import PoolSettings, RunSettings
from aiomr.shipping.environment import HostEnvironment
from aiomr.steps import fuse
from aiomr.storage.checkpoints import CheckpointFolder

Sources: TypeAlias = SourceLike | Mapping[str, SourceLike]


class Running(asyncio.Future[Result]):
    """A job that `Pool.submit` has started. It is an `asyncio.Future` of the job's `Result`.

    So it works with `asyncio.wait`, `as_completed` and `gather`, and cancelling the task that awaits it cancels the job
    too. It is done only once the job has cleaned up. `history` fills in while the job runs, and `name` is its name.

    Example:
        running = pool.submit(job, "logs/*.gz")
        async for progress in running.progress():
            print(f"{progress.fraction:.0%}")
        result = await running
    """

    def __init__(
        self,
        start: Callable[[], Awaitable[Coordinator]],
        job: Chainable,
        source: Sources,
        settings: RunSettings,
        pool: PoolSettings,
        *,
        is_awaited: bool,
        outlet: Outlet | None = None,
    ) -> None:
        super().__init__()
        self._jobs = fuse(job, is_streamed=outlet is not None)
        self.name = settings.name or " | ".join(job.name for job in self._jobs)
        self._outlet = outlet
        self._stopped_by: Error | None = None
        self._settings = settings
        self._environment = HostEnvironment.capture()
        self._execution: Execution | None = None
        self._position = 0
        self._process = os.getpid()
        self._began = time.monotonic()
        self._latest = Progress("map", 0.0, 0.0, 0.0, 0.0, 0, 0, 0)
        self.history = self._new_history([])  # of the current job; it fills in as that runs
        sources = [each.snapshot() for each in _sources_for(self._jobs[0].job, source)]
        if settings.checkpoint:
            check_checkpoint(settings, sources, is_streamed=outlet is not None)
        if settings.limit is not None:
            sources = limited(sources, self._jobs[0])
        prepared: list[Prepared] | Error
        try:
            prepared = prepare(self._jobs, sources, settings, pool, is_awaited=is_awaited)
        except Error as error:  # it is raised where the job is awaited, like any other failure
            prepared = error
        journal.log(logging.INFO, self.name, "it has started")
        self._task = asyncio.create_task(self._run(start, prepared, sources))
        self._task.add_done_callback(self._note_end)

    def __await__(self) -> Generator[Any, None, Result]:
        self._refuse_fork()
        return super().__await__()

    def __repr__(self) -> str:
        return f"<Running {self.name!r}, {self.history.state}>"

    def cancel(self, msg: Any = None) -> bool:
        """Kill the job's attempts and remove its files. Awaiting it then raises CancelledError, once that is done."""
        self._stopped_by = None
        return self._task.cancel(msg)

    def _stop(self, error: Error) -> None:
        """Cancel the job, for a reason that is none of its caller's doing. Awaiting it then raises `error`."""
        if not self._task.cancelling() and self._task.cancel():
            self._stopped_by = error

    def _status(self) -> JobStatus:
        workers = self._execution.workers if self._execution else 0
        state: Literal["running", "waiting"] = "running" if workers else "waiting"
        return JobStatus(self.name, state, self._settings.priority, workers, self._snapshot())

    async def progress(self, interval: float = 0.1) -> AsyncIterator[Progress]:
        """Yield the job's `Progress` every `interval` seconds until it ends. A slow consumer just sees fewer."""
        while not self.done():
            self._refuse_fork()
            if (now := self._snapshot()).phase != "done":  # which is said once, when the job can be awaited
                yield now
            await asyncio.wait([self], timeout=interval)
        yield self._snapshot()

    def _new_history(self, earlier: list[History]) -> History:
        names = [job.name for job in self._jobs]
        if given := self._settings.name:
            names = [f"{given} ({name})" for name in names] if len(names) > 1 else [given]
        name, *later = names[len(earlier) :]
        return History(name, earlier=earlier, later=later)

    def _refuse_fork(self) -> None:
        if os.getpid() != self._process and not self.done():
            raise UsageError("this job belongs to the process that this one was forked from; await it there")

    def _note_end(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            if isinstance(error := task.exception(), TaskFailed):
                clear_own_frames(frame for frame, _ in traceback.walk_tb(error.__traceback__))
            self.set_exception(error) if error else self.set_result(task.result())
            ending = f"failed: {self.history.error or error}" if error else "succeeded"
        else:
            self.history.state, ending = "cancelled", "was cancelled"  # perhaps before the scheduler had heard of it
            if self._stopped_by:
                self._stopped_by.history, ending = self.history, "was stopped, because its pool closed"
                self.set_exception(self._stopped_by)
                self.exception()  # so that asyncio does not complain if nobody awaits it
            else:
                super().cancel()
        journal.log(logging.INFO, self.name, f"after {time.monotonic() - self._began:.2f} s it {ending}")

    def _snapshot(self) -> Progress:
        if self.history.state == "succeeded" and self._position == len(self._jobs) - 1 and not self._execution:
            tasks = len(self.history.committed)
            self._latest = Progress("done", 1.0, 1.0, 1.0, 0.0, tasks, 0, tasks, self.history.stats.map.records_in)
        elif now := self._execution and self._execution.progress():
            # Lost work, and items that are still arriving, would otherwise move the bar backwards.
            self._latest = replace(
                now, fraction=max((self._position + now.fraction) / len(self._jobs), self._latest.fraction)
            )
        return replace(self._latest, seconds=time.monotonic() - self._began)

    async def _run(
        self, start: Callable[[], Awaitable[Coordinator]], prepared: list[Prepared] | Error, sources: list[Source]
    ) -> Result:
        try:
            if isinstance(prepared, Error):
                self.history.state, self.history.error = "failed", str(prepared)
                raise prepared
            async with self._watched():
                coordinator = await start()
                async with _checkpoint(coordinator, self._settings.checkpoint) as checkpoint:
                    return await self._run_jobs(coordinator, prepared, sources, checkpoint)
        except Error as error:
            error.history = self.history
            raise
        finally:
            self._execution = None

    async def _run_jobs(
        self, coordinator: Coordinator, jobs: list[Prepared], sources: list[Source], checkpoint: CheckpointFolder | None
    ) -> Result:
        if len(jobs) > 1 and (output := jobs[-1].output):  # before any work, not after most of it
            await to_the_end(coordinator.in_thread(lambda: self._check_output(output, sources)))
        result, counts_items = None, any(source.counts_items for source in sources)
        for self._position, prepared in enumerate(jobs):
            if result:
                earlier = [*result.history.earlier, replace(result.history, earlier=[], later=[])]
                self.history, sources = self._new_history(earlier), [result.as_source()]
                sources[0].counts_items = counts_items  # `split_size` keeps its unit
                skips_left = prepared.settings.skip_bad_records - len(result.skipped)
                prepared.settings = replace(prepared.settings, skip_bad_records=skips_left)
            outlet = self._outlet if prepared is jobs[-1] else None
            prepared.is_streamed = outlet is not None
            self._execution = Execution(
                coordinator, prepared, sources, self.history, self._environment, outlet, checkpoint
            )
            try:
                kept = await self._execution.run()
            finally:
                if result:
                    await to_the_end(asyncio.wrap_future(result.close()))
            result = Result(kept, self.history)
        assert result
        return result

    def _check_output(self, output: Format, sources: list[Source]) -> None:
        with closing(committer_for(output, self._settings, self._environment)) as committer:
            committer.check(file.path for source in sources for file in source.files())

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[None]:
        """Show the progress, if that was asked for. A callback that raises ends the job with its error."""
        if not self._settings.progress:
            yield
            return
        has_ended = asyncio.Event()
        watcher = asyncio.create_task(self._show(self._settings.progress, has_ended))
        try:
            yield
        except asyncio.CancelledError:
            if not watcher.done():
                watcher.cancel()  # the callback may be awaiting something
                raise
        finally:
            self._execution = None
            has_ended.set()
            # A callback that does not heed its cancellation may be waiting for this job, as `pool.close()` does.
            await asyncio.wait([watcher], timeout=1 if watcher.cancelling() else None)
            if watcher.done() and not watcher.cancelled() and (error := watcher.result()):
                raise error

    async def _show(self, shown: bool | Callable[[Progress], object], has_ended: asyncio.Event) -> Exception | None:
        bar = None if callable(shown) else await asyncio.to_thread(bars.progress_bar, self._jobs[-1].name)
        try:
            while True:
                is_last, progress = has_ended.is_set(), self._snapshot()
                if inspect.isawaitable(returned := (bar or shown)(progress)):  # type: ignore[operator]
                    await returned
                if is_last:
                    return None
                with suppress(TimeoutError):
                    await asyncio.wait_for(has_ended.wait(), 0.1)
        except BaseException as error:
            if has_ended.is_set() and isinstance(error, asyncio.CancelledError):
                return None
            if not has_ended.is_set():
                self._task.cancel()
            return as_exception(error, "the progress callback")
        finally:
            if bar:
                bar.close()


@asynccontextmanager
async def _checkpoint(coordinator: Coordinator, path: str | None) -> AsyncIterator[CheckpointFolder | None]:
    """Hold the checkpoint folder, if there is one, and empty it if the run succeeds."""
    if path is None:
        yield None
        return
    folder, has_succeeded = CheckpointFolder(path), False
    try:
        await to_the_end(coordinator.in_thread(folder.open))
        yield folder
        has_succeeded = True
    finally:
        if not coordinator.is_forked:
            await to_the_end(coordinator.in_thread(lambda: folder.close(has_succeeded=has_succeeded)))


def _sources_for(job: Job, given: Any) -> list[Source]:
    if not isinstance(job.mapper, Mapping):
        return [as_source(given)]
    if not isinstance(given, Mapping) or given.keys() != job.mapper.keys():
        got = list(given) if isinstance(given, Mapping) else given
        raise UsageError(f"this job takes a dict of the sources {list(job.mapper)}, but it was given {brief(got)}")
    return [as_source(given[name]) for name in job.mapper]
