"""A real Dask scheduler and workers, as processes that listen on 127.0.0.1 alone."""

import asyncio
import glob
import subprocess
import sys
from pathlib import Path

import distributed
import distributed.comm.inproc

ROOT = Path(__file__).parents[2]


def stay_on_loopback():
    """Every Dask server would otherwise point a socket at a public address, to learn its own."""
    for module in (distributed.comm.inproc, distributed.comm.utils):
        module.get_ip = lambda *_: "127.0.0.1"


class Cluster:
    def __init__(self, folder, nodes):
        stay_on_loopback()
        self.folder = Path(folder)
        self.processes = {}  # by address
        self._started = []
        self.address = self._address_of(self._start())
        self.add(nodes)

    def add(self, nodes=1, *tweak):
        starting = [self._start(self.address, self.folder / f"node-{len(self._started)}", *tweak) for _ in range(nodes)]
        return [self._address_of(process) for process in starting]

    def _start(self, *arguments):
        # Only the package is on their path, so the user's own modules have to be sent.
        boot = f"import runpy, sys; sys.path[:0] = [{str(ROOT)!r}]; runpy.run_path({__file__!r}, run_name='__main__')"
        command = [sys.executable, "-I", "-c", boot, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=self.folder))
        return self._started[-1]

    def _address_of(self, process):
        address = process.stdout.readline().strip()
        assert address.startswith("tcp://127.0.0.1:")
        self.processes[address] = process
        return address

    def scratch_files(self):
        # Python 3.11's Path.glob raises if a node removes a folder during the search.
        return glob.glob("node-*/**/aiomr-scratch-*", root_dir=self.folder, recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with process:
                process.kill()


async def serve(scheduler=None, folder=None, tweak=""):
    import logging

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    stay_on_loopback()
    exec(tweak)
    local = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if scheduler:
        server = distributed.Worker(scheduler, nthreads=1, local_directory=folder, memory_limit=0, **local)
    else:
        server = distributed.Scheduler(**local)
    async with server:
        print(server.address, flush=True)
        await server.finished()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
