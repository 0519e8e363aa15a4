"""One job from start to end: check it, ship it, feed its splits to the scheduler, then publish and clean up."""

from __future__ import annotations

import asyncio
import inspect
import linecache
import math
import os
import pickle
import random
import shutil
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import aiofiles

from aiomr import blocking, broadcasts, codecs, shipping
from aiomr.broadcasts import Broadcast
from aiomr.coordinator import Coordinator, to_the_end
from aiomr.errors import Error, OutputError
from aiomr.failures import error_for
from aiomr.faults import Injector
from aiomr.formats.base import Format, Planning, Segment, Source
from aiomr.formats.sources import as_output
from aiomr.formats.stored import StoredFile
from aiomr.history import History, Progress
from aiomr.job import Job, Program
from aiomr.protocol import Input, Order, Plan, Surroundings
from aiomr.result import Holdings
from aiomr.scheduler import events as e
from aiomr.scheduler.speculation import Speculation
from aiomr.settings import RunSettings
from aiomr.shuffle.partition import choose_cuts
from aiomr.staging import Staging

_MOST_SAMPLES = 8192
_SPLITS_PER_STEP = 1000  # so that a huge input does not hold up the event loop


class Execution:
    def __init__(
        self,
        coordinator: Coordinator,
        job: Job,
        sources: list[Source],
        settings: RunSettings,
        history: History,
        surroundings: Surroundings,
    ) -> None:
        self._coordinator, self._job, self._sources, self._settings = coordinator, job, sources, settings
        self._history, self._surroundings = history, surroundings
        self._id = next(coordinator.job_ids)
        self._output = None if settings.output is None else as_output(settings.output)
        self._partitions = 0 if job.reducer is None else settings.partitions or coordinator.workers
        self._work, self._kept = coordinator.scratch.new_folder(), coordinator.scratch.new_folder()
        self._staging: Staging | None = None
        self._plan: str | Plan = ""
        self._classes: set[type] = set()
        self._record_classes: list[bytes] = []
        self._used: list[Broadcast[Any]] = []  # held, since their files last only as long as they do
        self._broadcasts: dict[str, str] = {}
        self._splits: list[list[Segment]] = []
        self._cuts: list[bytes | None] = []
        self._injector = Injector(settings.faults, coordinator.workers)
        self._outcome: asyncio.Future[e.JobSucceeded | e.JobFailed | BaseException] = coordinator.loop.create_future()
        self._launched = asyncio.Event()
        self._discards: set[asyncio.Task[None]] = set()

    def progress(self) -> Progress | None:
        return self._coordinator.scheduler.progress(self._id, time.monotonic())

    async def run(self) -> Holdings:
        is_kept = False
        try:
            files = await self._prepare()
            outputs = [committed.output for committed in await self._schedule(files)]
            if self._staging and self._output:
                publish = partial(_publish, self._staging, self._output, [output.paths for output in outputs])
                await to_the_end(self._coordinator.in_thread(publish))
                return Holdings(output=str(self._staging.final))
            stored = [StoredFile(path, output.records, output.size) for output in outputs for path in output.paths]
            holdings, is_kept = Holdings(stored, self._kept, list(self._classes)), True
            return holdings
        except Exception as error:
            self._history.state, self._history.error = "failed", str(error)
            raise
        finally:
            await to_the_end(self._clean_up(keep=is_kept))

    # Before

    async def _prepare(self) -> list[list[Segment]]:
        coordinator, settings = self._coordinator, self._settings
        readers = [source.reader() for source in self._sources]
        self._plan = plan = Plan(
            *(self._job, readers, self._output, self._partitions, coordinator.settings.worker_memory),
            *(settings.shuffle_codec, settings.combine, settings.skip_bad_records, settings.concurrency),
        )
        self._classes = plan.classes
        files, shipped = await to_the_end(coordinator.in_thread(partial(self._check_and_ship, plan)))
        inputs = [file.path for listed in files for file in listed]
        staging = self._staging.path if self._staging else None
        surroundings = await coordinator.backend.admit(self._work.path, inputs, staging, self._surroundings)
        if shipped:
            self._plan = os.path.join(self._work.path, "plan")
            try:
                self._broadcasts = {each.token: await coordinator.share(each) for each in self._used}
                self._classes.update(shipping.classes_in(shipped), *(each.classes for each in self._used))
                await to_the_end(self._write_plan(self._plan, pickle.dumps((surroundings, shipped))))
            except OSError as error:
                raise _no_scratch(self._work.path, error) from None
        return files

    async def _write_plan(self, path: str, content: bytes) -> None:
        async with aiofiles.open(path, "wb", executor=self._coordinator.executor) as file:
            await file.write(content)

    def _check_and_ship(self, plan: Plan) -> tuple[list[list[Segment]], bytes | None]:
        files = [source.files() for source in self._sources]
        if self._output:
            self._staging = Staging(self._output.paths[0], overwrite=self._settings.overwrite)
            self._staging.check(file.path for listed in files for file in listed)
        shipped = None if self._coordinator.backend.in_process else self._ship(plan)
        try:
            os.mkdir(self._work.path)
            if self._staging:
                self._work.adopt(self._staging.path)
            else:
                os.mkdir(self._kept.path)
        except OSError as error:
            raise _no_scratch(self._work.path, error) from None
        if self._staging:
            self._staging.create()
        return files, shipped

    def _ship(self, plan: Plan) -> bytes:
        """An inline job gets no sources, so its functions are never inlined, and a debugger sees them as they are."""
        plan.codecs, plan.sources = codecs.registered(), _source_texts(self._job)
        with broadcasts.recording() as self._used:
            try:
                return shipping.ship(plan)
            except Exception as error:
                raise shipping.explain_unshippable(self._job.parts(), error) from None

    # During

    async def _schedule(self, files: list[list[Segment]]) -> Sequence[e.Committed]:
        coordinator, settings, is_inline = self._coordinator, self._settings, self._coordinator.backend.in_process
        coordinator.jobs[self._id] = self
        submitted = e.JobSubmitted(
            self._id,
            self._history,
            self._partitions,
            Speculation(maps=False, reduces=False, split=False) if is_inline else settings.speculation,
            settings.max_attempts,
            math.inf if is_inline else settings.task_timeout,
            settings.skip_bad_records,
            combines=settings.combine and self._job.active_combiner is not None,
        )
        coordinator.feed(submitted)
        feeding = asyncio.create_task(self._feed(files))
        try:
            outcome = await self._outcome
        finally:
            coordinator.feed(e.JobCancelled(self._id))  # which does nothing if it has ended
            feeding.cancel()
            await to_the_end(asyncio.wait([feeding]))
        if isinstance(outcome, e.JobFailed):
            raise error_for(outcome, has_output=self._output is not None, is_inline=is_inline)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome.outputs

    async def _feed(self, files: list[list[Segment]]) -> None:
        coordinator = self._coordinator
        own = blocking.Errands()
        in_callers_thread = (blocking.callers_errands.get() or own).ask
        try:
            for number, (source, mapper) in enumerate(zip(self._sources, self._job.mappers)):
                whole = isinstance(mapper, Program)
                planning = Planning(
                    coordinator.workers,
                    self._settings.split_size,
                    whole,
                    self._work.path,
                    coordinator.in_thread,
                    in_callers_thread,
                )
                async with aclosing(source.splits(files[number], planning)) as stream:  # type: ignore[type-var]
                    async for splits in stream:
                        await self._add(splits, number, divisible=not whole)
            coordinator.feed(e.InputClosed(self._id))
        except Exception as error:
            self.conclude(error)
        finally:
            own.close()

    async def _add(self, splits: list[list[Segment]], source: int, *, divisible: bool) -> None:
        """Hand splits to the scheduler, and hold the source back until the workers need more."""
        for at in range(0, len(splits), _SPLITS_PER_STEP):
            if at:
                await asyncio.sleep(0)
            self._splits += (some := splits[at : at + _SPLITS_PER_STEP])
            for shipped in {segment.classes for split in some for segment in split}:
                if shipped and not (classes := shipping.classes_in(shipped)) <= self._classes:
                    self._classes |= classes
                    self._record_classes.append(shipped)
            sizes = [sum(segment.width for segment in split) for split in some]
            self._coordinator.feed(e.SplitsAdded(self._id, sizes, source, divisible))
        if splits and splits[-1][0].stamp is None:
            while self._coordinator.scheduler.queued_maps(self._id) >= self._coordinator.workers:
                self._launched.clear()
                await self._launched.wait()

    def order_for(self, launch: e.Launch) -> Order:
        attempt = launch.attempt
        is_last = attempt.kind == ("reduce" if self._partitions else "map")
        order = Order(
            *(attempt.id, attempt.task, attempt.kind, attempt.number, self._plan, self._broadcasts),
            folder=self._folder(attempt.id),
            target=self._target(attempt.id) if is_last else None,
            target_is_shared=is_last and self._staging is not None,
            affliction=self._injector.affliction(attempt.task, attempt.number, attempt.worker),
            classes=self._record_classes,
        )
        if attempt.kind == "map":
            order.source, order.split, order.segments = attempt.source, launch.split, self._splits[launch.split]
            order.start, order.end = attempt.start, attempt.start + attempt.size
            self._launched.set()
            return order
        order.inputs = [
            Input(each.attempt, each.node, each.output.paths) for each in launch.inputs if each.output.paths
        ]
        if attempt.kind == "reduce":
            order.partition = launch.split
            if self._job.by_range:
                self._cuts = self._cuts or self._choose_cuts()  # once, even if a map task is redone
                order.key_range = self._cuts[launch.split : launch.split + 2]
        return order

    def _choose_cuts(self) -> list[bytes | None]:
        outputs = self._coordinator.scheduler.map_outputs(self._id)
        samples = [sample for output in outputs for sample in output.samples]
        if len(samples) > (most := max(_MOST_SAMPLES, 4 * self._partitions)):
            samples = random.Random(0).sample(samples, most)
        return [None, *choose_cuts(samples, self._partitions), None]

    def _folder(self, attempt: int) -> str:
        return os.path.join(self._work.path, str(attempt))

    def _target(self, attempt: int) -> str:
        return os.path.join((self._staging or self._kept).path, str(attempt))

    def conclude(self, outcome: e.JobSucceeded | e.JobFailed | BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    # After

    def discard(self, command: e.Discard) -> None:
        task = asyncio.create_task(self._discard(command))
        self._discards.add(task)
        task.add_done_callback(self._discards.discard)

    async def _discard(self, command: e.Discard) -> None:
        attempt, backend = command.attempt, self._coordinator.backend
        folder = self._folder(attempt.id)

        def remove() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                os.unlink(self._target(attempt.id))

        await backend.reaped(attempt.worker)
        await backend.remove(folder, attempt.node)
        await self._coordinator.in_thread(remove)

    async def _clean_up(self, *, keep: bool) -> None:
        def remove() -> None:
            self._work.remove()
            if not keep:
                self._kept.remove()

        self._coordinator.jobs.pop(self._id, None)
        await asyncio.gather(*self._discards)
        await self._coordinator.backend.remove(self._work.path)
        await self._coordinator.in_thread(remove)


def _publish(staging: Staging, output: Format, parts: list[list[str]]) -> None:
    output.reconcile([path for paths in parts for path in paths])
    staging.publish(parts, output.suffix)


def _source_texts(job: Job) -> dict[str, str]:
    """From the host, which alone has the cells of a notebook."""
    files = {
        part.__code__.co_filename
        for _, part in job.parts()
        if inspect.isgeneratorfunction(part) and inspect.isfunction(part)
    }
    return {file: "".join(linecache.getlines(file)) for file in files}


def _no_scratch(folder: str, error: OSError) -> Error:
    return OutputError(f"cannot write to the scratch folder {folder} ({error}). Free some space, or move scratch=")
