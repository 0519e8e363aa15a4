"""Run async user code several calls at a time, and give their pairs in the order of the calls.

The event loop runs only while the consumer wants more, so the rest of the worker stays plain blocking code.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import uvloop

from aiomr.errors import UsageError
from aiomr.shuffle.collect import snapshot
from aiomr.worker.walk import Walk

_HELD_PAIRS = 1024  # that one call may hold before it waits for them to be taken
_CALLS_AHEAD = 32  # times the concurrency: how far the others may run ahead of one slow call


@dataclass(slots=True)
class _Call:
    index: int
    pairs: list[Any] = field(default_factory=list)
    error: BaseException | None = None
    is_done: bool = False


class Awaiter:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    def one(self, pending: Any) -> Any:
        """The result of a coroutine, or the items of an async generator."""

        async def drain() -> list[Any]:
            return [snapshot(pair) async for pair in pending]

        return self._loop.run_until_complete(drain() if inspect.isasyncgen(pending) else pending)

    def in_order(
        self,
        function: Callable[..., Any],
        arguments: Iterator[tuple[Any, ...]],
        walk: Walk,
        checked: Callable[[Any], Iterable[Any]],
        on_error: Callable[[Exception], None] | None,
    ) -> Iterator[list[Any]]:
        loop, calls, drained = self._loop, deque[_Call](), asyncio.Event()
        numbered = enumerate(arguments, walk.started)
        most_calls = _CALLS_AHEAD * self._concurrency
        # A call that may yet be skipped must keep all its pairs.
        most_pairs = _HELD_PAIRS if on_error is None else float("inf")
        lanes_left, waiting = self._concurrency, 0

        async def wait_for_consumer() -> None:
            nonlocal waiting
            waiting += 1
            if calls[0].is_done or len(calls[0].pairs) >= most_pairs:
                loop.stop()
            await drained.wait()
            waiting -= 1

        async def lane() -> None:
            nonlocal lanes_left
            try:
                for index, args in numbered:
                    calls.append(call := _Call(index))
                    try:
                        pending = function(*args)
                        if inspect.isasyncgen(pending):
                            async for pair in pending:
                                call.pairs.append(snapshot(pair))
                                while len(call.pairs) >= most_pairs:
                                    await wait_for_consumer()
                        else:
                            call.pairs = [snapshot(pair) for pair in checked(await pending)]
                    except BaseException as error:
                        if task.cancelling() if (task := asyncio.current_task()) else False:
                            raise
                        call.error = error
                    call.is_done = True
                    if call is calls[0] and (waiting or call.error):
                        loop.stop()
                    if call.error and not on_error:
                        return
                    while len(calls) >= most_calls:
                        await wait_for_consumer()
            finally:
                lanes_left -= 1
                if not lanes_left and not is_closing:
                    loop.stop()

        is_closing = False
        lanes = [loop.create_task(lane()) for _ in range(self._concurrency)]
        try:
            while lanes_left:
                loop.run_forever()
                while calls:
                    call = calls[0]
                    walk.blamed = call.index
                    if isinstance(call.error, Exception) and on_error and not isinstance(call.error, UsageError):
                        on_error(call.error)
                    elif call.error:
                        raise call.error
                    elif call.pairs and (call.is_done or not on_error):
                        pairs, call.pairs = call.pairs, []
                        yield pairs
                    if not call.is_done:
                        break
                    calls.popleft()
                drained.set()
                drained.clear()
            for finished in lanes:
                finished.result()
            walk.blamed = None
        finally:
            is_closing = True
