"""Start a fresh interpreter that is fit to be a worker.

The host calls this before it has loaded NumPy and Arrow, so the module imports nothing heavy.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Sequence

# One thread each, since there is a worker for every core.
THREAD_LIMITS = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS", "ARROW_IO_THREADS"), "1"
)
# With one allocator, Arrow and NumPy reuse each other's freed memory, which lowers the peak by a quarter. Keeping
# that memory, in huge pages, is much quicker than having the kernel map and clear it again.
_ALLOCATOR = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # a process that forks should have only one thread
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
# Workers share one seed, so that a partitioner which calls hash() sends a key to one place.
HASH_SEED = seed if (seed := os.environ.get("PYTHONHASHSEED", "")).isdigit() else str(int.from_bytes(os.urandom(4)))


def standard_library_first(search_path: list[str]) -> list[str]:
    """Reorder a module search path, so that a file such as the user's `signal.py` cannot hide what a worker needs."""
    return sorted(dict.fromkeys(search_path), key=_is_standard, reverse=True)


@functools.lru_cache(maxsize=256)
def _is_standard(folder: str) -> bool:
    standard = os.path.realpath(os.path.dirname(os.__file__))
    return os.path.isabs(folder) and os.path.realpath(folder) in (standard, os.path.join(standard, "lib-dynload"))


_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# A worker finds its libraries where the host did. It needs no `__main__` of the host's.
_SEARCH_PATH = standard_library_first([*map(os.path.abspath, sys.path), _PACKAGE_PARENT])


def launch(
    module: str, arguments: Sequence[int], descriptors: Sequence[int], hash_seed: str, output: int
) -> subprocess.Popen[bytes]:
    """Call `main(*arguments, *descriptors)` of a module in a new process group, which prints to `output`."""
    # What is imported here lasts as long as the process, so collecting garbage meanwhile would be wasted.
    boot = f"import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; from {module} import main; "
    # Popen and not asyncio's subprocess, which under uvloop forks the host's whole heap.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"{boot}main(*{[*arguments, *descriptors]})", *_SEARCH_PATH],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        start_new_session=True,
        env=THREAD_LIMITS | _ALLOCATOR | dict(os.environ) | {"PYTHONHASHSEED": hash_seed},
    )
