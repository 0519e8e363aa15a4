"""Calls a user's mapper or reducer on each item of a cursor, and gives the pairs as columns."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from aiomr.columns.collect import Collector, PairCollector
from aiomr.columns.inlining import inlinable, unbound
from aiomr.columns.purity import is_pure
from aiomr.columns.rewriting import Inlined
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Pairs
from aiomr.job import hook_of, is_async
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.cursor import Cursor
from aiomr.worker.notes import Note
from aiomr.worker.spool import Spool, Spooler

if TYPE_CHECKING:
    from aiomr.worker.awaiting import Awaiter

OnError = Callable[[Exception], None]


def yielded(returned: Any, role: str) -> Iterable[Any]:
    """Return the pairs in what a user's function returned, or raise a UsageError if it cannot hold pairs."""
    if type(returned) is list:
        return returned
    if returned is None:
        return ()
    if isinstance(returned, tuple):
        raise UsageError(
            f"the {role} returned the tuple {brief(returned)}; yield it instead, or return a list of pairs"
        )
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        hint = "; for a dict, return its .items()" if isinstance(returned, Mapping) else ""
        raise UsageError(
            f"the {role} must yield pairs or return a list of them, but it returned {brief(returned)}{hint}"
        )
    return returned


def quickest(function: Any) -> Any:
    """Return an object's bound `__call__`, which is quicker to call than the object, or else the function itself."""
    return (
        function.__call__ if inspect.isfunction(inspect.getattr_static(type(function), "__call__", None)) else function
    )


class Caller(ExitStack):
    """Calls one user function throughout an attempt, whether it is plain, a generator, async or inlined."""

    def __init__(self, function: Any, role: str, attempt: WorkerAttempt) -> None:
        super().__init__()
        self._owner = function
        self._role = role
        self.is_async = is_async(function)
        self._concurrency, self._sources = attempt.plan.concurrency, attempt.plan.source_texts
        self._spooler = self.enter_context(Spooler(attempt.assignment.folder))
        self._awaiter: Awaiter | None = None
        self.note: Note | None = None  # if the attempt notes the records that this caller gets
        self._attempt, self._metrics = attempt, attempt.metrics
        self._metrics.watch("waiting pairs", lambda: (self._spooler.room, self._awaiter and self._awaiter.calls_ended))
        self.function = quickest(function)
        self._is_generator = inspect.isgeneratorfunction(self.function)

    @property
    def awaiter(self) -> Awaiter:
        from aiomr.worker.awaiting import Awaiter  # asyncio is slow to import, and most jobs do without it

        self._awaiter = self._awaiter or self.enter_context(Awaiter(self._concurrency, self._spooler))
        return self._awaiter

    def setup(self) -> None:
        self.hook("setup")

    def last_outputs(self) -> Iterable[Any]:
        return yielded(self.hook("finish"), f"{self._role}'s finish()")

    def failed_step(self, error: BaseException | None) -> str | None:
        """Name the step that raised an error, where there is more than the one function."""
        return None

    def hook(self, name: str, owner: Any = None) -> Any:
        """Call `setup` or `finish`, if the function, or else `owner`, has it."""
        if (method := hook_of(self._owner if owner is None else owner, name)) is None or self._attempt.only_locates:
            return None
        began = time.monotonic()
        returned = self.awaiter.one(method()) if is_async(method) else method()
        if name == "setup":
            self._attempt.setup_seconds += time.monotonic() - began
        return returned

    def collect(
        self,
        into: Collector,
        cursor: Cursor,
        *arguments: Iterator[Any],
        plain_type: Callable[[], type | None],
        on_error: OnError | None = None,
    ) -> Pairs:
        """Call the function on each set of `arguments`, and give the pairs.

        `plain_type` gives `str` if the one argument is always that, `object` for any other plain data, and otherwise
        None, in which case the function is never inlined.
        With `on_error`, a call that raises is handed to it, and gives no pairs.
        """
        self._metrics.watch("pairs", into.rows_held)
        # Inlining needs the shape of the pairs, so it starts at the second chunk. A small job never pays for it.
        if (
            isinstance(into, PairCollector)
            and into.has_shape
            and not on_error
            and self._inlined
            and (kind := plain_type())
        ):
            calls = zip(*arguments) if len(arguments) > 1 else arguments[0]
            return into.inlined_pairs(self._inlined, calls, len(cursor.items), cursor.items if kind is str else None)
        return into.blocks(self.outputs(cursor, arguments, on_error))

    def finish(self, into: Collector) -> Pairs:
        """Call the `finish` hook, and collect what it gives."""
        self._metrics.watch("pairs", into.rows_held)
        return into.blocks(self.last_outputs())

    @cached_property
    def _inlined(self) -> Inlined | None:
        function, instance = unbound(self._owner)
        if not function or not (source := self._sources.get(function.__code__.co_filename)):
            return None
        arguments = (1 if self._role == "mapper" else 2) + len(instance)
        definition = inlinable(function.__code__, source, arguments)
        return (
            Inlined(function, definition, instance) if definition and is_pure(function, definition, *instance) else None
        )

    def outputs(self, cursor: Cursor, arguments: tuple[Iterator[Any], ...], on_error: OnError | None) -> Iterator[Any]:
        """Yield all that the calls yield, one item at a time."""
        outputs: Iterator[Iterable[Any]]
        if self.is_async:
            outputs = self.awaiter.in_order(self.function, zip(*arguments), cursor, self.checked, on_error, self.note)
        elif on_error:
            outputs = self._all_or_nothing(zip(*arguments), on_error)
        elif self._is_generator:
            outputs = map(self.function, *arguments)
        else:
            outputs = self._returned(*arguments)
        return chain.from_iterable(outputs)

    def checked(self, returned: Any) -> Iterable[Any]:
        return yielded(returned, self._role)

    def _returned(self, firsts: Iterator[Any], seconds: Iterator[Any] | None = None) -> Iterator[Iterable[Any]]:
        # Not `map`, which would take a StopIteration from the function for the end of the data.
        function = self.function
        for first in firsts:
            returned = function(first) if seconds is None else function(first, next(seconds))
            yield returned if type(returned) is list else yielded(returned, self._role)
            del returned  # the next call may rely on it having been freed

    def _all_or_nothing(self, calls: Iterator[tuple[Any, ...]], on_error: OnError) -> Iterator[Iterable[Any]]:
        """Hold each call's pairs back until it ends, so that a record which is skipped gives none."""
        for arguments in calls:
            pairs = Spool(self._spooler)
            try:
                pairs.extend(yielded(self.function(*arguments), self._role))
            except UsageError:
                raise  # the job is at fault, not the record
            except Exception as error:
                on_error(error)
            else:
                yield pairs
            pairs.release()
