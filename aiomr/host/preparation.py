"""Fix, at the moment of `submit`, all that a job runs with, so that nothing the host does later reaches it."""

from __future__ import annotations

import linecache
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aiomr import codecs
from aiomr.aggregators.base import Aggregator
from aiomr.columns.inlining import unbound
from aiomr.errors import UsageError
from aiomr.formats.base import Form, Format, Source
from aiomr.formats.limited import LimitedSource
from aiomr.formats.memory.stored import StoredPairs
from aiomr.formats.sources import as_output
from aiomr.job import Job, Join, Program, is_batch_mapper
from aiomr.settings import PoolSettings, RunSettings
from aiomr.shipping.fingerprint import Fingerprint
from aiomr.shipping.shipper import Packed, ship, ship_within_host
from aiomr.sizes import format_setting
from aiomr.steps import FusedJob, Step
from aiomr.storage.urls import from_file_url, is_remote
from aiomr.worker.protocol import Plan

_BARE_WORKER = 128 << 20  # bytes


@dataclass
class Prepared:
    """One job of a pipeline, ready to be executed."""

    fused: FusedJob
    label: str | None  # for an error to name it by, if the pipeline has several jobs
    settings: RunSettings
    output: Format | None
    code: Packed
    fingerprints: tuple[Fingerprint, Fingerprint] | None  # for a checkpoint: of its map tasks, and its reduce tasks
    is_streamed: bool = False


def prepare(
    jobs: list[FusedJob], sources: list[Source], settings: RunSettings, pool: PoolSettings, *, is_awaited: bool
) -> list[Prepared]:
    """Pickle each job of a pipeline. If the caller waits for it (`is_awaited`), an inline job shares its globals."""
    _check_memory_limit(jobs, settings.memory_limit, pool)
    _warn_of_misleading_output(settings.output)
    prepared: list[Prepared] = []
    readers = [source.reader() for source in sources]
    needs = [need for source in sources for need in source.needs()]
    for number, job in enumerate(jobs, 1):
        own = settings if number == len(jobs) else replace(settings, output=None)
        own = own if number == 1 else replace(own, limit=None)
        output = None if own.output is None else as_output(own.output).snapshot()
        if output:
            output.takes_records = job.gives_records
        plan = Plan(
            fused=job,
            readers=readers,
            output=output,
            memory=pool.worker_memory,
            codec=own.shuffle_codec,
            combine=own.combine,
            most_skipped=own.skip_bad_records,
            concurrency=own.concurrency,
            position=number,
        )
        if pool.backend == "inline":  # with no source texts nothing is inlined, so a debugger sees it as it is
            code = ship_within_host((plan, ()), shares_globals=is_awaited)
        else:
            plan.codecs, plan.source_texts = codecs.registered(), _source_texts(job.job)
            code = ship((plan, needs), job.parts(), is_remote=pool.backend != "local")
        label = f"{job.name}, job {number} of {len(jobs)}" if len(jobs) > 1 else None
        fingerprints = _fingerprints(plan, own, pool, needs if number == 1 else []) if settings.checkpoint else None
        prepared.append(Prepared(job, label, own, output, code, fingerprints))
        readers, needs = [StoredPairs()], [*code.classes]  # its pairs may be instances of any of these
    return prepared


def _fingerprints(
    plan: Plan, settings: RunSettings, pool: PoolSettings, needs: list[Any]
) -> tuple[Fingerprint, Fingerprint]:
    """Sum up what shapes the output of a job's map tasks, and what else shapes that of its reduce tasks."""
    job, fused = plan.job, plan.fused
    last = (fused.gives_records, plan.output and plan.output.reader())
    steps = [fused.map_steps(source) for source in range(len(job.mappers))]
    reducer = job.reducer if isinstance(job.reducer, Aggregator | Join) else None  # these prepare the mapper's values
    shuffle = (reducer, job.combiner, job.partitioner, job.sort_key, job.sort_values, plan.combine)
    reading = (plan.readers, set(needs), codecs.registered(), settings.limit, plan.position)
    mapping = steps, reading, last if job.reducer is None else shuffle
    # A reduce task may have been saved in pieces, which naming the number of partitions can forbid.
    reducing = None if job.reducer is None else (job.reducer, fused.after, last, settings.partitions is None)
    is_inline = pool.backend == "inline"
    return Fingerprint(mapping, is_inline=is_inline), Fingerprint(reducing, is_inline=is_inline)


def check_checkpoint(settings: RunSettings, sources: list[Source], *, is_streamed: bool) -> None:
    """Refuse a run that could not be resumed from its checkpoint."""
    if is_streamed:
        raise UsageError("a stream cannot know which records its consumer has dealt with, so it takes no checkpoint=")
    if name := next(filter(None, (source.one_off_name for source in sources)), None):
        raise UsageError(
            f"checkpoint= needs a source that can be read again, which {name} cannot. Pass a list, or save it to a file"
        )
    assert settings.checkpoint
    if settings.output is not None and not is_remote(named := as_output(settings.output).paths[0]):
        output, checkpoint = (Path(path).resolve() for path in (from_file_url(named), settings.checkpoint))
        if output.is_relative_to(checkpoint) or checkpoint.is_relative_to(output):
            raise UsageError(f"the output and the checkpoint folder {checkpoint} overlap. Give each its own folder")


def _warn_of_misleading_output(output: object) -> None:
    """Warn of a plain path that is named like a format. It is not refused, since the lines may be in that format."""
    if isinstance(output, str | Path) and (suffix := Path(output).suffix) in (".csv", ".jsonl", ".parquet", ".avro"):
        message = "the output ends in %s, but a plain path gets a folder of tab-separated text. Pass aiomr%s(...)"
        logging.getLogger("aiomr").warning(message, suffix, suffix)


def _check_memory_limit(jobs: list[FusedJob], limit: int | None, pool: PoolSettings) -> None:
    if limit is None:
        return
    if pool.backend == "inline":
        raise UsageError('memory_limit= needs a worker process to kill, and backend="inline" has none. Drop either one')
    shuffles = any(each.job.reducer is not None for each in jobs)
    if limit < (least := _BARE_WORKER + pool.worker_memory * shuffles):
        needs, remedy = f"{_BARE_WORKER >> 20}MiB for Python and its libraries", f"{-(-least >> 20)}MiB or more"
        if shuffles:
            needs += f", and {format_setting(pool.worker_memory)} for its shuffle"
            remedy += ", or lower worker_memory="
        given = format_setting(limit) if limit >> 20 else f"{limit} bytes"
        raise UsageError(f"a memory_limit of {given} is too low: a worker may need {needs}. Give {remedy}")


def limited(sources: list[Source], job: FusedJob) -> list[Source]:
    """Make each of the job's sources stop at `limit=`."""
    return [
        each if each.obeys_limit else LimitedSource(each, form_for(job.map_steps(at)))
        for at, each in enumerate(sources)
    ]


def form_for(steps: list[Step]) -> Form:
    """The form in which the first of a map task's steps takes its records."""
    function = steps[0].fn if steps else None
    return function.form if isinstance(function, Program) else "batch" if is_batch_mapper(function) else "records"


def _source_texts(job: Job) -> dict[str, str]:
    """Read the files that define the job's mappers and reducer. Only the host has the cells of a notebook."""
    functions = filter(None, (unbound(part)[0] for part in (*job.mappers, job.reducer)))
    return {file: "".join(linecache.getlines(file)) for file in {each.__code__.co_filename for each in functions}}
