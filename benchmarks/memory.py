"""Peak memory, as the kernel counts it."""

from pathlib import Path


def peak_rss(pid="self"):
    """In MB. 0 for a process that has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((round(int(line.split()[1]) * 1024 / 1e6) for line in lines if line.startswith("VmHWM")), 0)
