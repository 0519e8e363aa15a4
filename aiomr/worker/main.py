"""A worker process. Its main thread runs user code; a second one listens, and reports progress."""

from __future__ import annotations

import gc
import os
import select
import sys
import threading
import time

import pyarrow as pa

from aiomr import system
from aiomr.scheduler.events import WorkerReady
from aiomr.shipping import values
from aiomr.worker import protocol
from aiomr.worker.runner import Runner

_REPORT_SECONDS = 0.05


def main(worker: int, requests: int, replies: int, lifeline: int) -> None:
    system.die_with(lifeline)
    for descriptor in (requests, replies, lifeline):
        os.set_inheritable(descriptor, False)
    values.is_host = False
    pa.set_cpu_count(1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # The collector need not look at the libraries again, but users' cycles must still be freed.
    gc.freeze()
    gc.set_threshold(2000)
    gc.enable()

    pipe, lock, own_id = os.fdopen(replies, "wb"), threading.RLock(), os.getpid()

    def send(reply: protocol.Reply) -> None:
        if os.getpid() == own_id:  # a process that user code has forked must keep out of the conversation
            try:
                with lock:
                    pipe.write(protocol.frame(reply))
                    pipe.flush()
            except BrokenPipeError:  # the pool closed while this worker was starting
                os._exit(1)

    runner = Runner(send, own_process=True)
    threading.Thread(target=_listen, args=(requests, runner), daemon=True).start()
    send(WorkerReady(worker))
    runner.serve()


def _listen(requests: int, runner: Runner) -> None:
    unframer, due = protocol.Unframer(), 0.0
    poller = select.poll()
    poller.register(requests, select.POLLIN)
    try:
        while True:
            if not poller.poll(max(due - time.monotonic(), 0) * 1000 if runner.attempt else None):
                runner.report()
            elif data := os.read(requests, 1 << 16):
                for request in unframer.feed(data):
                    runner.receive(request)
            else:
                break
            due = time.monotonic() + _REPORT_SECONDS
    finally:
        os._exit(1)  # with nobody to hear it, the work is of no use
