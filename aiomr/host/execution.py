"""One job from start to end: check it, ship it, feed its splits to the scheduler, then publish and clean up."""

from __future__ import annotations

import asyncio
import math
import os
import random
import shutil
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from aiomr.errors import as_exception, no_scratch
from aiomr.faults import FaultPlanner
from aiomr.formats.base import Source
from aiomr.formats.memory.stored import StoredFile
from aiomr.formats.splits import Segment
from aiomr.history import Attempt, History, Kind, Progress
from aiomr.host import journal
from aiomr.host.checkpointing import SLICE_SECONDS, JobCheckpoint
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.host.failures import error_for
from aiomr.host.feeding import Feeder
from aiomr.host.outlet import Outlet
from aiomr.host.preparation import Prepared
from aiomr.host.publishing import Publisher, committer_for
from aiomr.host.sending import CodeSender
from aiomr.result import ResultFiles
from aiomr.scheduler import events as e
from aiomr.scheduler.speculation import Speculation
from aiomr.shipping.environment import HostEnvironment
from aiomr.shuffle.partition import choose_cuts
from aiomr.storage.checkpoints import CheckpointFolder
from aiomr.storage.commit import Committer
from aiomr.storage.files import File
from aiomr.storage.probe import to_be_seen
from aiomr.storage.urls import is_remote
from aiomr.worker.protocol import Assignment, Input, KeyRange, SplitRange, Submission

_MOST_SAMPLES = 8192


class Execution:
    """Runs one job. It is the coordinator's `JobLink` for that job, and owns the job's temporary files."""

    def __init__(
        self,
        coordinator: Coordinator,
        prepared: Prepared,
        sources: list[Source],
        history: History,
        environment: HostEnvironment,
        outlet: Outlet | None,
        checkpoint: CheckpointFolder | None,
    ) -> None:
        job, settings = prepared.fused.job, prepared.settings
        self._fused, self._label = prepared.fused, prepared.label
        self.context = copy_context()  # the caller's, in which the job's log records are handled
        self._coordinator, self._job, self._sources, self._settings = coordinator, job, sources, settings
        self._history, self._environment, self._outlet = history, environment, outlet
        self.name = history.name
        self._id = next(coordinator.job_ids)
        self._code, self._output = prepared.code, prepared.output
        self._partitions = 0 if job.reducer is None else settings.partitions or coordinator.workers_for(settings)
        self._work, self._kept = coordinator.scratch.new_folder(), coordinator.scratch.new_folder()
        self._committer: Committer | None = None
        self._staging: str | None = None  # which every node must see
        self._sender = CodeSender(coordinator, self._work.path)
        self._checkpoint = JobCheckpoint(checkpoint, prepared, self._partitions, self._restore) if checkpoint else None
        self._shared = [checkpoint.lock] if checkpoint else []  # files that every node must see, besides the input
        self._feeder = Feeder(
            coordinator, self._id, prepared, self._work.path, self._sender.send_more, self._checkpoint
        )
        self._cuts: list[bytes | None] = []
        self._injector = FaultPlanner(settings.faults, coordinator.workers)
        self._outcome: asyncio.Future[e.JobSucceeded | e.JobFailed | BaseException] = coordinator.loop.create_future()
        self._source_error: Exception | None = None
        self._background: set[asyncio.Future[None]] = set()

    def progress(self) -> Progress | None:
        progress = self._coordinator.scheduler.progress(self._id, time.monotonic())
        return progress and self._feeder.of_whole_input(progress)

    @property
    def workers(self) -> int:
        """How many workers it has now."""
        return self._coordinator.scheduler.workers_of(self._id)

    async def run(self) -> ResultFiles:
        is_kept = self._outlet is not None
        if self._outlet:
            on_taken = partial(_tell_taken, self._coordinator, self._id)
            self._outlet.connect(
                self._kept, self._sender.classes, on_taken, self._feeder.pacer, holds_records=self._fused.gives_records
            )
        try:
            files = await self._prepare()
            winners = await self._schedule(files)
            if self._outlet:
                return ResultFiles()
            if self._committer:
                await self._publish(self._committer, winners)
                return ResultFiles(output=self._committer.final, holds_records=self._fused.gives_records)
            outputs = [committed.output for committed in winners]
            stored = [StoredFile(path, output.records, output.size) for output in outputs for path in output.paths]
            kept = ResultFiles(stored, self._kept, list(self._sender.classes), holds_records=self._fused.gives_records)
            is_kept = True
            return kept
        except Exception as error:
            self._history.state, self._history.error = "failed", str(error)
            raise
        finally:
            await to_the_end(self._clean_up(keep=is_kept))

    # Before

    async def _prepare(self) -> list[list[Segment]]:
        coordinator = self._coordinator
        files = await to_the_end(coordinator.in_thread(self._check_paths))
        inputs = list(self._shared)
        if coordinator.settings.backend not in ("inline", "local"):
            for source, listed in zip(self._sources, files):
                inputs += to_be_seen((file.path for file in listed), source.storage)
        environment = await coordinator.backend.admit(self._work.path, inputs, self._staging, self._environment)
        context = self.context if coordinator.backend.in_process else None
        await self._sender.send(Submission(environment, self._code.shipment, context, self._sender.classes), self._code)
        if self._checkpoint:
            await coordinator.in_thread(self._checkpoint.open)
        return files

    def _check_paths(self) -> list[list[Segment]]:
        files = [source.files() for source in self._sources]
        if self._output:
            self._committer = committer_for(self._output, self._settings, self._environment)
            self._committer.check(file.path for listed in files for file in listed)
        try:
            os.mkdir(self._work.path)
            if not self._committer:
                os.mkdir(self._kept.path)
            elif not is_remote(self._committer.path):
                self._work.adopt(self._committer.path)
        except OSError as error:
            raise no_scratch(self._work.path, error) from None
        if self._committer:
            self._staging = self._committer.create()
        return files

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
            combines=settings.combine and self._job.combines_in_any_order,
            async_stages=self._async_stages(),
            splits_reduces=self._splits_reduces(),
            slice_seconds=SLICE_SECONDS if self._checkpoint else math.inf,
            is_streamed=self._outlet is not None,
            priority=settings.priority,
            max_workers=settings.max_workers or math.inf,
            memory_limit=settings.memory_limit,
        )
        coordinator.feed(submitted)
        feeding = asyncio.create_task(self._feed(files))
        try:
            outcome = await self._outcome
        finally:
            coordinator.feed(e.JobCancelled(self._id))  # which does nothing if it has ended
            self._outcome.cancel()
            feeding.cancel()
            await to_the_end(asyncio.wait([feeding]))
        if isinstance(outcome, e.JobFailed):
            raise error_for(outcome, self._label, has_output=self._output is not None, is_inline=is_inline)
        if isinstance(outcome, BaseException):
            raise outcome
        if self._source_error:
            raise self._source_error
        return outcome.outputs

    def _splits_reduces(self) -> bool:
        # The host writes a part that was reduced in pieces, where a format of the user's could not see its task.
        is_own_format = self._output is None or type(self._output).__module__.startswith("aiomr.formats.")
        is_safe = self._fused.can_split_reduces(has_partitions=self._settings.partitions is not None)
        return (self._settings.speculation.split or bool(self._checkpoint)) and is_own_format and is_safe

    def _async_stages(self) -> list[tuple[Kind, int]]:
        stages: list[tuple[Kind, int]] = [("map", at) for at in range(len(self._sources)) if self._fused.is_async(at)]
        return [*stages, ("reduce", 0)] if self._fused.is_async(None) else stages

    async def _feed(self, files: list[list[Segment]]) -> None:
        try:
            await self._feeder.feed(self._sources, files)
            self._coordinator.feed(e.InputClosed(self._id, await self._saved_reduces()))
        except BaseException as error:  # if this task has been cancelled, the job has its outcome already
            self._source_error = as_exception(error, "the job's source")
            if self._feeder.streams_splits:  # the consumer first gets the records that came before
                self._coordinator.feed(e.InputClosed(self._id))
            else:
                self.conclude(self._source_error)

    async def _saved_reduces(self) -> dict[int, list[e.Reused]]:
        """Look for reduce tasks in the checkpoint. They can be there only if every map task was."""
        if not self._checkpoint or not self._partitions:
            return {}
        has_run_a_task = any(attempt.origin != "reused" for attempt in self._history.attempts)
        if has_run_a_task or self._coordinator.scheduler.queued_maps(self._id):
            return {}
        return await to_the_end(self._coordinator.in_thread(partial(self._checkpoint.find_reduces, self._range_cuts())))

    def _restore(self, number: int, saved: dict[str, File]) -> dict[str, str]:
        """Put a task's files from the checkpoint where its attempt would have written them."""
        if self._committer:
            return self._publisher.restore(f"reused-{number}", saved)
        for file in saved.values():
            file.copy_to(File(self._result_file(f"reused-{number}")))
        return dict.fromkeys(saved, self._result_file(f"reused-{number}"))

    def assignment_for(self, launch: e.Launch) -> Assignment:
        attempt = launch.attempt
        assignment = Assignment(
            attempt=attempt.id,
            task=attempt.task,
            kind=attempt.kind,
            number=attempt.number,
            job=self._id,
            submission=self._sender.submission,
            partitions=self._partitions,
            broadcasts=self._sender.broadcasts,
            folder=self._folder(attempt.id),
            index=launch.index,
            range=self._range_for(launch),
            inputs=[Input(each.attempt, each.node, each.output.paths) for each in launch.inputs if each.output.paths],
            injection=self._injector.injection(attempt.task, attempt.number, attempt.worker),
            shipments=self._sender.shipments,
            watch=launch.watch,
        )
        if self._checkpoint:
            assignment.entry = self._checkpoint.new_entry(launch, self._cuts)
        if attempt.kind == ("reduce" if self._partitions else "map"):
            if self._committer:
                assignment.output_folder = self._committer.folder_for(attempt.id)
            else:
                assignment.result_file = self._result_file(attempt.id)
        return assignment

    def _range_for(self, launch: e.Launch) -> SplitRange | KeyRange | None:
        attempt = launch.attempt
        if attempt.kind == "map":
            return self._feeder.range_for(launch)
        if attempt.kind == "merge":
            return None
        partition, low, high = launch.index, None, None
        if self._job.by_range:
            partition, (low, high) = 0, self._range_cuts()[launch.index : launch.index + 2]
        piece = (attempt.start, attempt.start + attempt.size) if launch.low or launch.high else (0, 0)
        return KeyRange(partition, launch.low or low, launch.high or high, *piece, launch.divisible)

    def _range_cuts(self) -> list[bytes | None]:
        """Return the bounds of partitions that are ranges. They are chosen once, even if a map task is redone."""
        if self._cuts or not self._job.by_range:
            return self._cuts
        outputs = self._coordinator.scheduler.map_outputs(self._id)
        samples = [sample for output in outputs for sample in output.samples]
        if len(samples) > (most := max(_MOST_SAMPLES, 4 * self._partitions)):
            samples = random.Random(0).sample(samples, most)
        self._cuts = [None, *choose_cuts(samples, self._partitions), None]
        return self._cuts

    def _folder(self, attempt: int) -> str:
        return os.path.join(self._work.path, str(attempt))

    def _result_file(self, attempt: int | str) -> str:
        return os.path.join(self._kept.path, str(attempt))

    def commit(self, commit: e.Commit) -> None:
        self.context.copy().run(journal.log_skipped, self.name, commit.attempt)
        if self._checkpoint and (complete := self._checkpoint.note_commit(commit)):
            self._in_background(self._coordinator.in_thread(complete))
        if commit.attempt.kind == "map" and ((inputs := self._feeder.note_commit(commit)) or not self._partitions):
            self._in_background(self._release(commit.attempt, inputs))

    def deliver(self, committed: e.Committed) -> None:
        assert self._outlet
        self._outlet.put(committed)

    def conclude(self, outcome: e.JobSucceeded | e.JobFailed | BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    # After

    async def _publish(self, committer: Committer, winners: Sequence[e.Committed]) -> None:
        publishing = self._coordinator.in_own_thread(partial(self._publisher.publish, winners, self._history))
        try:
            await asyncio.wait([publishing])
        except asyncio.CancelledError:
            committer.interrupt()
            await to_the_end(asyncio.gather(publishing, return_exceptions=True))
            raise
        publishing.result()

    @property
    def _publisher(self) -> Publisher:
        assert self._committer and self._output
        return Publisher(self._committer, self._output, self._work.path)

    def discard(self, instruction: e.Discard) -> None:
        self._in_background(self._discard(instruction))

    def _in_background(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _release(self, attempt: Attempt, inputs: list[str]) -> None:
        """Remove scratch input that has been mapped and, unless it holds runs for a shuffle, the attempt's folder."""
        folder = None if self._partitions else self._folder(attempt.id)

        def remove() -> None:
            for path in inputs:
                with suppress(OSError):
                    os.unlink(path)
            if folder:
                try:
                    os.rmdir(folder)  # it is usually empty, and this is much quicker
                except OSError:
                    shutil.rmtree(folder, ignore_errors=True)

        await self._coordinator.in_thread(remove)
        if folder:
            await self._coordinator.backend.remove(folder, attempt.node)

    async def _discard(self, instruction: e.Discard) -> None:
        attempt, backend = instruction.attempt, self._coordinator.backend
        folder = self._folder(attempt.id)

        def remove() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            if self._checkpoint:
                self._checkpoint.discard(attempt.id)
            if self._committer:
                self._committer.discard(attempt.id)
            else:
                with suppress(OSError):
                    os.unlink(self._result_file(attempt.id))

        await backend.reaped(attempt.worker)
        await backend.remove(folder, attempt.node)
        await self._coordinator.in_thread(remove)

    async def _clean_up(self, *, keep: bool) -> None:
        def remove() -> None:
            self._work.remove()
            if not keep:
                self._kept.remove()

        self._coordinator.jobs.pop(self._id, None)
        if self._coordinator.is_forked:
            return
        await asyncio.gather(*self._background)
        await self._coordinator.backend.remove(self._work.path)
        if self._committer and is_remote(self._committer.path):
            await self._coordinator.in_own_thread(self._committer.close)
        await self._coordinator.in_thread(remove)


def _tell_taken(coordinator: Coordinator, job: int, index: int) -> None:
    coordinator.feed(e.OutputTaken(job, index))
