"""The template process: it has imported what a worker needs, runs no user code, and forks workers on request.

Each request is one packet on a Unix socket, and is answered with one number:

    fork WORKER    carries the worker's three pipes and the host's standard error; the answer is its process id
    reap PID       is sent once that worker has ended; the answer is its exit status

A worker is reaped only on request, so its id cannot pass to another process while the host may still signal it.
"""

from __future__ import annotations

import gc
import os
import select
import socket
import traceback
from typing import NoReturn

import aiomr.formats.text  # noqa: F401 - most jobs need it, and each worker would import it for itself
from aiomr.worker import main as worker_main


def main(patience: int, descriptor: int) -> None:
    """Serve until the host closes the socket, or has sent no first request for `patience` seconds."""
    gc.freeze()  # a collection in a worker would otherwise copy every page that it shares with this process
    host, poller = socket.socket(fileno=descriptor), select.poll()
    poller.register(host, select.POLLIN)
    if poller.poll(1000 * patience):
        while (packet := socket.recv_fds(host, 64, 4))[0]:
            request, number = packet[0].split()
            answer = _fork(host, int(number), packet[1]) if request == b"fork" else _reap(int(number))
            host.send(b"%d" % answer)
    os._exit(0)


def _fork(host: socket.socket, worker: int, descriptors: list[int]) -> int:
    settled, settling = os.pipe()
    if not (pid := os.fork()):
        os.setsid()
        for descriptor in (host.detach(), settled, settling):
            os.close(descriptor)
        _work(worker, *descriptors)
    for descriptor in (*descriptors, settling):
        os.close(descriptor)
    os.read(settled, 1)  # the host kills a worker by its process group, which must exist first
    os.close(settled)
    return pid


def _work(worker: int, requests: int, replies: int, lifeline: int, output: int) -> NoReturn:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        worker_main.main(worker, requests, replies, lifeline)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
