"""What a job leaves: its pairs or its output folder, and its history."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from aiomr.columns import batches, objects
from aiomr.errors import CorruptRun, UsageError, brief
from aiomr.formats.base import Pairs
from aiomr.formats.memory.stored import StoredFile, StoredPairs, StoredRecords
from aiomr.formats.tables.rows import to_records
from aiomr.history import History, Skipped, Stats
from aiomr.storage.scratch import ScratchFolder

if TYPE_CHECKING:
    import pandas

    from aiomr.report.page import Report

_PREVIEWED = 10  # pairs
_QUICK_TO_REMOVE = 8 << 20  # bytes


class Closing(Future[None]):
    """The removal of a Result's files. Await it to be sure that they are gone."""

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.wrap_future(self).__await__()


def _remove(folder: ScratchFolder | None, size: int) -> Closing:
    closing = Closing()

    def remove() -> None:
        if folder:
            folder.remove()
        closing.set_result(None)

    if size > _QUICK_TO_REMOVE and asyncio._get_running_loop():
        threading.Thread(target=remove, name="aiomr-close").start()
    else:
        remove()
    return closing


@dataclass(eq=False)
class ResultFiles:
    """The files of a finished job. They are removed by `release`, or else when this object is collected."""

    files: Sequence[StoredFile] = ()
    folder: ScratchFolder | None = None
    classes: Sequence[type] = ()  # that the pairs name by token
    output: str | None = None
    holds_records: bool = False  # which steps gave, and which need not be pairs

    def __post_init__(self) -> None:
        self.release = weakref.finalize(self, _remove, self.folder, sum(file.size for file in self.files))


class BaseResult:
    """What `Result` and `SyncResult` share. A plain `for` yields the pairs of either, but blocks while it reads."""

    def __init__(self, kept: ResultFiles, history: History) -> None:
        self._kept = kept
        self.history = history

    @property
    def output(self) -> str | None:
        """The folder that the job wrote, if it was given one."""
        return self._kept.output

    @property
    def counters(self) -> dict[str, float]:
        """The totals of `aiomr.increment`, in which each task counts once however often it ran."""
        return self.history.counters

    @property
    def stats(self) -> Stats:
        """The records, bytes and seconds of each phase of the job."""
        return self.history.stats

    @property
    def skipped(self) -> list[Skipped]:
        """The records that `skip_bad_records` passed over, each with its place and its error."""
        return self.history.skipped

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._lists())

    def close(self) -> Closing:
        """Remove the Result's own files. An `output` is never touched."""
        return self._kept.release() or _remove(None, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def as_source(self) -> StoredPairs:
        """Return the pairs as the source of another job. Passing the Result itself does the same."""
        kind = StoredRecords if self._kept.holds_records else StoredPairs
        return kind(self._files(), self._kept.classes, owner=self)

    def report(self, path: str | os.PathLike[str] | None = None) -> Report:
        """Return the job tracker's page, which a notebook shows inline. With a `path`, it is saved there too."""
        from aiomr.report.page import Report  # workers import this module, and never need that one

        report = Report(self.history)
        if path is not None:
            report.save(path)
        return report

    def __repr__(self) -> str:
        head, pairs = self._head(5), self._count()
        preview = f": {brief(head)[1:-1]}{', ...' * (pairs > 5)}" if head else ""
        facts = f"{pairs:,} pairs{self._whereabouts()}, {self.history.total_seconds:.2f} s"
        return f"<Result of {self.history.name!r}, {facts}{preview}>"

    def _repr_html_(self) -> str:
        from aiomr.report.preview import preview

        return str(preview(self.history, self._head(_PREVIEWED), self._count(), self._whereabouts()))

    def _count(self) -> int:
        stats = self.stats
        return (stats.reduce if self.history.partitions else stats.map).records_out

    def _whereabouts(self) -> str:
        return f" in {self.output}" if self.output else "" if self._kept.release.alive else " (closed)"

    def _head(self, count: int) -> list[tuple[Any, Any]]:
        return list(islice(self, count)) if self._kept.release.alive and not self.output else []

    def _files(self) -> Sequence[StoredFile]:
        if self.output:
            raise UsageError(
                f"this job wrote its pairs to {self.output}. Read them from there, "
                "or run it without output= to keep them in the Result"
            )
        if not self._kept.release.alive:
            raise UsageError("this Result has been closed, and its pairs are gone")
        return self._kept.files

    def _columns(self) -> Pairs:
        try:
            yield from self.as_source().pairs()
        except CorruptRun:
            self._files()  # the likelier cause is that it has been closed meanwhile
            raise

    def _lists(self) -> Iterator[Iterable[Any]]:
        """Convert each block to Python objects. Pairs are zipped only as they are taken, which is quicker."""
        for keys, values in self._columns():
            yield to_records(None, values) if keys is None else zip(objects.to_list(keys), objects.to_list(values))

    def _to_dict(self) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        count = 0
        for keys, values in self._columns():
            pairs = to_records(keys, values)
            for record in pairs if keys is None else ():
                if not isinstance(record, tuple) or len(record) != 2:
                    raise UsageError(
                        f"to_dict() needs (key, value) pairs, but this Result has the record {brief(record)}. "
                        "Use list(result), or end with a Map that makes pairs"
                    )
            try:
                table.update(pairs)
            except TypeError as error:
                raise UsageError(f"the keys cannot be those of a dict ({error}); iterate over the pairs") from None
            if len(table) != (count := count + len(pairs)):
                raise UsageError(
                    f"the key {brief(self._first_duplicate())} has more than one value, so a dict would lose some. "
                    "Iterate over the pairs, or have the reducer yield one for each key"
                )
        return table

    def _first_duplicate(self) -> Any:
        seen = set()
        for key, _ in self:
            if key in seen:
                return key
            seen.add(key)
        return None

    def _to_arrow(self) -> pa.Table:
        blocks = list(self._columns()) or [(pa.nulls(0), pa.nulls(0))]
        sides = ([block[side] for block in blocks] for side in (0, 1))
        return pa.table([batches.to_chunked(side) for side in sides], ["key", "value"])

    def _to_pandas(self) -> pandas.DataFrame:
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas() needs pandas: pip install pandas") from None
        blocks = list(self._columns()) or [(pa.nulls(0), pa.nulls(0))]
        frame = {}
        for name, side in zip(("key", "value"), zip(*blocks)):
            kinds = {column.type for column in side}
            if len(kinds) == 1 and batches.is_plain(*kinds) and all(map(batches.is_utf8, side)):
                frame[name] = pa.chunked_array(side).to_pandas()
            else:  # as objects, so that tuples stay tuples and ints stay ints
                frame[name] = pandas.Series([item for part in side for item in objects.to_list(part)], dtype=object)
        return pandas.DataFrame(frame)


class Result(BaseResult):
    """The pairs of a finished job, or the folder that it wrote, with its `counters`, `stats` and `history`.

    The pairs stay in temporary files until the Result is closed or dropped. They outlive the pool, and can be read any
    number of times. `async for` yields them partition by partition, and reads only as they are taken.

    Example:
        async with await pool.run(job, "logs/*.gz") as result:
            async for key, value in result:
                print(key, value)
    """

    async def __aiter__(self) -> AsyncIterator[Any]:
        lists = self._lists()
        while block := await asyncio.to_thread(next, lists, None):
            for record in block:
                yield record

    async def to_dict(self) -> dict[Any, Any]:
        """Return the pairs as a dict. A key that comes twice raises a UsageError."""
        return await asyncio.to_thread(self._to_dict)

    async def to_arrow(self) -> pa.Table:
        """Return the pairs as an Arrow table, with the columns `key` and `value`."""
        return await asyncio.to_thread(self._to_arrow)

    async def to_pandas(self) -> pandas.DataFrame:
        """Return the pairs as a DataFrame, with the columns `key` and `value`."""
        return await asyncio.to_thread(self._to_pandas)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def blocking(self) -> SyncResult:
        """Return the same result as a `SyncResult`."""
        return SyncResult(self._kept, self.history)


class SyncResult(BaseResult):
    """A `Result` whose methods block, as `run_sync` returns it.

    Example:
        with aiomr.run_sync(job, "logs/*.gz") as result:
            for key, value in result:
                print(key, value)
    """

    def to_dict(self) -> dict[Any, Any]:
        """Return the pairs as a dict. A key that comes twice raises a UsageError."""
        return self._to_dict()

    def to_arrow(self) -> pa.Table:
        """Return the pairs as an Arrow table, with the columns `key` and `value`."""
        return self._to_arrow()

    def to_pandas(self) -> pandas.DataFrame:
        """Return the pairs as a DataFrame, with the columns `key` and `value`."""
        return self._to_pandas()
