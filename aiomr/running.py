"""A job, or a pipeline of them, that has been submitted."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from aiomr import display
from aiomr.coordinator import Coordinator, to_the_end
from aiomr.errors import Error, UsageError, brief
from aiomr.execution import Execution
from aiomr.formats.base import Source
from aiomr.formats.sources import as_output, as_source
from aiomr.history import History, Progress
from aiomr.job import Job, Pipeline
from aiomr.protocol import Surroundings
from aiomr.result import Result
from aiomr.settings import RunSettings
from aiomr.staging import Staging


class Running:
    """Await it for the Result. Cancelling the task that awaits it cancels the job too."""

    def __init__(
        self, start: Callable[[], Awaitable[Coordinator]], job: Job | Pipeline, source: Any, settings: RunSettings
    ) -> None:
        if not isinstance(job, Job | Pipeline):
            raise UsageError(
                f"the first argument must be an aiomr.Job, as in aiomr.Job(mapper, reducer), not {brief(job)}"
            )
        self._jobs = job.jobs if isinstance(job, Pipeline) else (job,)
        self._settings = settings
        self._surroundings = Surroundings.capture()
        self._execution: Execution | None = None
        self._step = 0
        self._began = time.monotonic()
        self._latest = Progress("map", 0.0, 0.0, 0.0, 0.0, 0, 0, 0)
        self.history = History(self._jobs[0].name)  # of the current job; it fills in as that runs
        self._task = asyncio.create_task(self._run(start, _sources_for(self._jobs[0], source)))
        self._task.add_done_callback(self._note_end)

    def __await__(self) -> Generator[Any, None, Result]:
        return self._task.__await__()

    def cancel(self) -> bool:
        """Kill the job's attempts and remove its files. Awaiting it then raises CancelledError, once that is done."""
        return self._task.cancel()

    def done(self) -> bool:
        return self._task.done()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        self._task.add_done_callback(lambda _: callback())

    async def progress(self, interval: float = 0.1) -> AsyncIterator[Progress]:
        """The state of the job now and then, until it ends. A slow consumer just sees fewer."""
        while not self.done():
            yield self._snapshot()
            await asyncio.wait([self._task], timeout=interval)
        yield self._snapshot()

    def _note_end(self, task: asyncio.Task[Result]) -> None:
        if task.cancelled():  # perhaps before the scheduler had heard of it
            self.history.state = "cancelled"

    def _snapshot(self) -> Progress:
        if self.history.state == "succeeded" and self._step == len(self._jobs) - 1:
            tasks = len(self.history.committed)
            self._latest = Progress("done", 1.0, 1.0, 1.0, 0.0, tasks, 0, tasks)
        elif now := self._execution and self._execution.progress():
            # Lost work, and items that are still arriving, would otherwise move the bar backwards.
            self._latest = replace(
                now, fraction=max((self._step + now.fraction) / len(self._jobs), self._latest.fraction)
            )
        return replace(self._latest, seconds=time.monotonic() - self._began)

    async def _run(self, start: Callable[[], Awaitable[Coordinator]], sources: list[Source]) -> Result:
        shown = self._settings.progress
        watcher = asyncio.create_task(self._show(shown)) if shown else None
        try:
            return await self._run_steps(await start(), sources)
        except Error as error:
            error.history = self.history
            raise
        finally:
            if watcher:
                watcher.cancel()
                await to_the_end(asyncio.wait([watcher]))
                watcher.cancelled() or watcher.result()
            self._execution = None

    async def _run_steps(self, coordinator: Coordinator, sources: list[Source]) -> Result:
        if len(self._jobs) > 1 and self._settings.output is not None:  # before any work, not after most of it
            await coordinator.in_thread(lambda: self._check_output(sources))
        result = None
        for self._step, job in enumerate(self._jobs):  # noqa: B020
            settings = self._settings if self._step == len(self._jobs) - 1 else replace(self._settings, output=None)
            if result:
                earlier = [*result.history.earlier, replace(result.history, earlier=[])]
                self.history, sources = History(job.name, earlier=earlier), [result.as_source()]
                settings = replace(settings, skip_bad_records=settings.skip_bad_records - len(result.skipped))
            self._execution = Execution(coordinator, job, sources, settings, self.history, self._surroundings)
            try:
                holdings = await self._execution.run()
            finally:
                if result:
                    await to_the_end(asyncio.wrap_future(result.close()))
            result = Result(holdings, self.history)
        assert result
        return result

    def _check_output(self, sources: list[Source]) -> None:
        assert self._settings.output is not None
        staging = Staging(as_output(self._settings.output).paths[0], overwrite=self._settings.overwrite)
        staging.check(file.path for source in sources for file in source.files())

    async def _show(self, shown: bool | Callable[[Progress], object]) -> None:
        bar = None if callable(shown) else await asyncio.to_thread(display.progress_bar, self._jobs[-1].name)

        async def update() -> None:
            if inspect.isawaitable(returned := (bar or shown)(self._snapshot())):  # type: ignore[operator]
                await returned

        try:
            while True:
                await update()
                await asyncio.sleep(0.1)
        except asyncio.CancelledError:
            await update()
        finally:
            if bar:
                bar.close()


def _sources_for(job: Job, given: Any) -> list[Source]:
    if not isinstance(job.mapper, Mapping):
        return [as_source(given)]
    if not isinstance(given, Mapping) or given.keys() != job.mapper.keys():
        got = list(given) if isinstance(given, Mapping) else given
        raise UsageError(f"this job takes a dict of the sources {list(job.mapper)}, but it was given {brief(got)}")
    return [as_source(given[name]) for name in job.mapper]
