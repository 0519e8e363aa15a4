"""Run async user code several calls at a time, and give their pairs in the order of the calls.

The event loop runs only while the consumer wants more, so the rest of the worker stays plain blocking code.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import AsyncGeneratorType
from typing import Any, Self

from aiomr.errors import UsageError
from aiomr.worker.cursor import Cursor
from aiomr.worker.notes import Note
from aiomr.worker.spool import Spool, Spooler

_CALLS_AHEAD = 32  # times the concurrency: how far the others may run ahead of one slow call


@dataclass(slots=True)
class _Call:
    index: int
    pairs: Spool
    error: BaseException | None = None
    is_done: bool = False


class Awaiter:
    """Owns the event loop on which one attempt's async user code runs."""

    def __init__(self, concurrency: int, spooler: Spooler) -> None:
        import uvloop

        self._concurrency = concurrency
        self._spooler = spooler
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._is_closing = False
        self.calls_ended = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._runner.close()

    def one(self, pending: Any) -> Any:
        """Run a coroutine and return its result, or run an async generator and return its items."""

        async def drain() -> Spool:
            pairs = Spool(self._spooler)
            async for pair in pending:
                pairs.append(pair)
            return pairs

        return self._loop.run_until_complete(drain() if inspect.isasyncgen(pending) else pending)

    def in_order(
        self,
        function: Callable[..., Any],
        arguments: Iterator[tuple[Any, ...]],
        cursor: Cursor,
        checked: Callable[[Any], Iterable[Any]],
        on_error: Callable[[Exception], None] | None,
        note: Note | None = None,
    ) -> Iterator[Spool]:
        """Call `function` on each of `arguments`, and yield the pairs of each call in order.

        There are `concurrency` asyncio tasks, called lanes, each of which makes one call after another. A lane stops
        the event loop when the oldest call has pairs to hand over, and waits when too many later calls are queued.
        """
        loop, spooler, calls, drained = self._loop, self._spooler, deque[_Call](), asyncio.Event()
        numbered = enumerate(arguments, cursor.started)
        cursor.ended = cursor.started
        most_calls = _CALLS_AHEAD * self._concurrency
        lanes_left, waiting = self._concurrency, 0

        async def wait_for_consumer(*, has_pairs: bool) -> None:
            nonlocal waiting
            waiting += 1
            if has_pairs:
                loop.stop()
            await drained.wait()
            waiting -= 1

        async def run(call: _Call, pending: Any) -> None:
            async for pair in pending:
                call.pairs.append(pair)
                del pair
                # Only the first call is ever held up, and only for a moment: a later one might hold a lock that
                # the first needs. And a call that may yet be skipped must keep all its pairs.
                if call is calls[0] and call.pairs.is_large and not on_error:
                    await wait_for_consumer(has_pairs=True)

        async def lane() -> None:
            nonlocal lanes_left
            try:
                for index, args in numbered:
                    calls.append(call := _Call(index, Spool(spooler)))
                    try:
                        if type(pending := function(*args)) is AsyncGeneratorType:
                            await run(call, pending)
                        else:
                            call.pairs.extend(checked(await pending))
                    except BaseException as error:
                        if self._is_closing:
                            raise
                        call.error = error
                        _forget_cancellation()
                    call.is_done = True
                    self.calls_ended += 1
                    cursor.ended += 1  # type: ignore[operator]
                    if call is calls[0] and (waiting or call.error):
                        loop.stop()
                    if call.error and not on_error:
                        return
                    while calls and (len(calls) >= most_calls or spooler.is_full):
                        await wait_for_consumer(has_pairs=calls[0].is_done)
            finally:
                lanes_left -= 1
                if not lanes_left and not self._is_closing:
                    loop.stop()

        lanes = [loop.create_task(note.following(lane()) if note else lane()) for _ in range(self._concurrency)]
        while lanes_left:
            loop.run_forever()
            while calls and (calls[0].is_done or not on_error):
                call = calls[0]
                cursor.blamed = call.index
                if isinstance(call.error, Exception) and on_error and not isinstance(call.error, UsageError):
                    on_error(call.error)
                elif error := call.error:
                    for each in calls:
                        each.error = None  # its traceback leads back to `calls`
                    raise error
                else:
                    yield call.pairs
                call.pairs.release()
                if not call.is_done:
                    call.pairs = Spool(spooler)
                    break
                calls.popleft()
            drained.set()
            drained.clear()
        for finished in lanes:
            finished.result()
        cursor.blamed = None


def _forget_cancellation() -> None:
    """Clear the cancellation that a failed TaskGroup can leave on its task, which would upset the next call."""
    task = asyncio.current_task()
    while task and task.uncancel():
        pass
