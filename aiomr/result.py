"""What a job leaves: its pairs or records, or its output folder, and its history."""

from __future__ import annotations

import asyncio
import importlib
import os
import threading
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import pyarrow as pa

from aiomr.checks import COUNT
from aiomr.columns import foreign, objects
from aiomr.columns.arrays import Column
from aiomr.errors import CorruptRun, UsageError, brief
from aiomr.formats.base import Pairs
from aiomr.formats.memory.stored import StoredFile, StoredPairs, StoredRecords
from aiomr.formats.tables.rows import to_records
from aiomr.history import History, Skipped, Stats
from aiomr.storage.scratch import ScratchFolder

if TYPE_CHECKING:
    import pandas
    import polars

    from aiomr.report.page import Report

Columns: TypeAlias = Iterable[str | None] | None

_PREVIEWED = 10  # pairs or records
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
    """What `Result` and `SyncResult` share. A plain `for` reads either, but blocks while it does."""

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

    def __contains__(self, item: object) -> bool:
        """Whether this pair or record is in the Result. A bare key is refused, since it would never be found."""
        if not self._kept.holds_records and not (isinstance(item, tuple) and len(item) == 2):
            raise UsageError(f"a Result holds (key, value) pairs. To look for the key {brief(item)}, use to_dict()")
        return item in iter(self)

    if not TYPE_CHECKING:  # so that a type checker still rejects result[key]

        def __getitem__(self, key):
            raise UsageError("a Result cannot be indexed. Use to_dict() to look up keys, or head() or list(result)")

    def __len__(self) -> int:
        """The number of pairs or records that the job gave, whether they are here or in its `output`."""
        return (self.stats.reduce if self.history.partitions else self.stats.map).records_out

    def __bool__(self) -> bool:
        """Always True, so that `if result:` does not take an empty Result for a missing one."""
        return True

    def close(self) -> Closing:
        """Remove the Result's own files. An `output` is never touched."""
        return self._kept.release() or _remove(None, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def as_source(self) -> StoredPairs:
        """Return the pairs or records as the source of another job. Passing the Result itself does the same."""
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
        head = self._preview(5)
        preview = f": {brief(head)[1:-1]}{', ...' * (len(self) > 5)}" if head else ""
        facts = f"{len(self):,} {self._noun}s{self._whereabouts()}, {self.history.total_seconds:.2f} s"
        return f"<Result of {self.history.name!r}, {facts}{preview}>"

    def _repr_html_(self) -> str:
        from aiomr.report.preview import preview

        return str(preview(self.history, self._preview(_PREVIEWED), len(self), self._noun, self._whereabouts()))

    @property
    def _noun(self) -> str:
        return "record" if self._kept.holds_records else "pair"

    def _whereabouts(self) -> str:
        return f" in {self.output}" if self.output else "" if self._kept.release.alive else " (closed)"

    def _preview(self, count: int) -> list[Any]:
        try:
            return self._head(count)
        except UsageError:  # there is nothing to read, or Python has no objects for it
            return []

    def _head(self, count: int) -> list[Any]:
        self._files()
        left, head = COUNT.check("n", count), list[Any]()
        blocks = self._columns()
        while len(head) < left and (block := next(blocks, None)):
            head += records_of(*(None if side is None else side[: min(left - len(head), len(side))] for side in block))
        return head

    def _files(self) -> Sequence[StoredFile]:
        if self.output:
            raise UsageError(
                f"this job wrote its {self._noun}s to {self.output}. Read them from there, "
                "or run it without output= to keep them in the Result"
            )
        if not self._kept.release.alive:
            raise UsageError(f"this Result has been closed, and its {self._noun}s are gone")
        return self._kept.files

    def _columns(self) -> Pairs:
        try:
            yield from self.as_source().pairs(with_empty=True)
        except CorruptRun:
            self._files()  # the likelier cause is that it has been closed meanwhile
            raise

    def _lists(self) -> Iterator[Iterable[Any]]:
        return starmap(records_of, self._columns())

    def _to_dict(self) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        count = 0
        for keys, values in self._columns():
            pairs = records_of(keys, values)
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
            if len(table) != (count := count + len(values)):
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

    def _to_arrow(self, columns: Columns) -> pa.Table:
        from aiomr.formats.memory import tables  # workers import this module, and never need that one

        return tables.to_arrow(self._columns(), columns, are_records=self._kept.holds_records)

    def _to_pandas(self, columns: Columns) -> pandas.DataFrame:
        from aiomr.formats.memory import tables

        frame: pandas.DataFrame = tables.to_pandas(
            _library("pandas"), self._columns(), columns, are_records=self._kept.holds_records
        )
        return frame

    def _to_polars(self, columns: Columns) -> polars.DataFrame:
        frame: polars.DataFrame = _library("polars").from_arrow(self._to_arrow(columns))
        return frame


def records_of(keys: Column | None, values: Column) -> Iterable[Any]:
    """Convert a block to Python objects. Pairs are zipped only as they are taken, which is quicker."""
    if keys is not None:
        return zip(objects.to_list(keys), objects.to_list(values))
    try:
        return to_records(None, values)
    except foreign.NoPythonForm as error:
        raise UsageError(f"{error}, or read the Result with to_arrow()") from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(f"to_{name}() needs {name}: pip install {name}") from None


class Result(BaseResult):
    """The pairs or records of a finished job, or the folder that it wrote, with its `counters`, `stats` and `history`.

    They stay in temporary files until the Result is closed or dropped. They outlive the pool, and can be read any
    number of times. `async for` yields them partition by partition, and reads only as they are taken.

    Example:
        async with await pool.run(job, "logs/*.gz") as result:
            async for key, value in result:
                print(key, value)
    """

    async def __aiter__(self) -> AsyncIterator[Any]:
        lists = self._lists()
        while (block := await asyncio.to_thread(next, lists, None)) is not None:
            for record in block:
                yield record

    async def to_dict(self) -> dict[Any, Any]:
        """Return the pairs as a dict. A key that comes twice raises a UsageError."""
        return await asyncio.to_thread(self._to_dict)

    async def head(self, n: int = 10) -> list[Any]:
        """Return a list of the first `n` pairs or records. It reads no further."""
        return await asyncio.to_thread(self._head, n)

    async def to_arrow(self, columns: Columns = None) -> pa.Table:
        """Return the pairs or records as an Arrow table.

        Pairs have the columns `key` and `value`. A dict, dataclass or namedtuple has a column for each field, and any
        other record is the column `value`. What a batch step gave keeps its schema.

        Args:
            columns: For pairs and tuples, a name for each field, with None to leave one out and "*" for the entries of
                a dict. For records whose fields have names, the ones to keep.
        """
        return await asyncio.to_thread(self._to_arrow, columns)

    async def to_pandas(self, columns: Columns = None) -> pandas.DataFrame:
        """Return a pandas DataFrame, with the columns that `to_arrow` gives."""
        return await asyncio.to_thread(self._to_pandas, columns)

    async def to_polars(self, columns: Columns = None) -> polars.DataFrame:
        """Return a Polars DataFrame, with the columns that `to_arrow` gives."""
        return await asyncio.to_thread(self._to_polars, columns)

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

    def head(self, n: int = 10) -> list[Any]:
        """Return a list of the first `n` pairs or records. It reads no further."""
        return self._head(n)

    def to_arrow(self, columns: Columns = None) -> pa.Table:
        """Return the pairs or records as an Arrow table.

        Pairs have the columns `key` and `value`. A dict, dataclass or namedtuple has a column for each field, and any
        other record is the column `value`. What a batch step gave keeps its schema.

        Args:
            columns: For pairs and tuples, a name for each field, with None to leave one out and "*" for the entries of
                a dict. For records whose fields have names, the ones to keep.
        """
        return self._to_arrow(columns)

    def to_pandas(self, columns: Columns = None) -> pandas.DataFrame:
        """Return a pandas DataFrame, with the columns that `to_arrow` gives."""
        return self._to_pandas(columns)

    def to_polars(self, columns: Columns = None) -> polars.DataFrame:
        """Return a Polars DataFrame, with the columns that `to_arrow` gives."""
        return self._to_polars(columns)
