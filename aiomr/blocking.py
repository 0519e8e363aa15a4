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
from contextvars import ContextVar
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

# Runs a function in the thread that is waiting. A database cursor, for one, works in no other.
in_callers_thread: ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]] | None] = ContextVar("caller", default=None)


class LoopThread:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="aiomr-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` and wait for it. If the wait is interrupted, cancel it and wait for it to clean up."""
        errands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        ended, tasks = threading.Event(), list[asyncio.Task[T]]()

        def ask_caller(errand: Callable[[], Any]) -> Awaitable[Any]:
            errands.put((errand, answer := Future[Any]()))
            return asyncio.wrap_future(answer)

        def start() -> None:
            in_callers_thread.set(ask_caller)
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(lambda _: (ended.set(), errands.put(None)))  # type: ignore[func-returns-value]

        self._loop.call_soon_threadsafe(start)
        try:
            while asked := errands.get():
                errand, answer = asked
                if answer.set_running_or_notify_cancel():
                    try:
                        answer.set_result(errand())
                    except Exception as error:
                        answer.set_exception(error)
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            ended.wait()
            raise
        return tasks.pop().result()
