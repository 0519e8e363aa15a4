"""An event loop in a thread of its own, for callers that block.

It serves scripts and notebooks alike, since it does not matter whether the calling thread has a loop running.
Ctrl-C reaches the caller in the ordinary way, with no signal handler of ours.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from aiomr.errors import PoolClosed, as_exception, is_interruption

T = TypeVar("T")

_CHECK_SECONDS = 0.1


class CallQueue:
    """Runs functions in one particular thread. A database cursor, for example, works only in its own thread."""

    def __init__(self, *, is_served: bool = False) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._is_served = is_served

    def ask(self, call: Callable[[], Any]) -> Awaitable[Any]:
        if not self._is_served:  # a daemon, since the user's iterable may block for ever
            self._is_served = True
            threading.Thread(target=self.serve, name="aiomr-items", daemon=True).start()
        self._queue.put((partial(copy_context().run, call), answer := Future[Any]()))
        return asyncio.wrap_future(answer)

    def serve(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Make the calls until `close`, or until `loop` has closed, which drops its callbacks without a word."""
        while asked := self._next(loop):
            call, answer = asked
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(call())
                except BaseException as error:
                    if is_interruption(error):
                        raise
                    answer.set_exception(as_exception(error, "the job's source"))

    def _next(self, loop: asyncio.AbstractEventLoop | None) -> tuple[Callable[[], Any], Future[Any]] | None:
        while not (loop and loop.is_closed()):
            with suppress(queue.Empty):
                return self._queue.get(timeout=_CHECK_SECONDS if loop else None)
        return None

    def close(self) -> None:
        self._queue.put(None)


# The queue of the thread that is blocked, waiting for the current task.
callers_queue: ContextVar[CallQueue | None] = ContextVar("caller", default=None)


class LoopThread:
    """Runs an event loop from the moment it is made until `stop`."""

    def __init__(self) -> None:
        import uvloop

        self._loop = uvloop.new_event_loop()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, name="aiomr-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._is_stopping:
            with suppress(KeyboardInterrupt, SystemExit):  # from a callback; no signal is handled in this thread
                self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def stop(self) -> None:
        def stop() -> None:
            self._is_stopping = True
            self._loop.stop()

        self._loop.call_soon_threadsafe(stop)
        self._thread.join()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return call_on(self._loop, work)


def call_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], calls: CallQueue | None = None) -> T:
    """Run `work` on another thread's loop, and wait for it. If the wait is interrupted, cancel it and wait again.

    Meanwhile this thread serves `calls`, or a new queue, for whatever `work` starts.
    """
    calls, ended, tasks = calls or CallQueue(is_served=True), threading.Event(), list[asyncio.Future[T]]()

    def start() -> None:
        callers_queue.set(calls)
        tasks.append(asyncio.ensure_future(work))
        tasks[0].add_done_callback(lambda _: ended.set())
        tasks[0].add_done_callback(lambda _: calls.close())

    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(start)
    try:
        calls.serve(loop)
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.wait()
        raise
    if not tasks:
        work.close()
    if not tasks or not tasks[0].done():
        raise PoolClosed("the pool was closed, and its event loop has ended")
    return tasks.pop().result()
