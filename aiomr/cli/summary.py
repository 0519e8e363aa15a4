"""The closing summary of a job, for standard error."""

from __future__ import annotations

from aiomr.errors import printable
from aiomr.history import History
from aiomr.sizes import format_size

_MOST_SKIPPED = 10


def summarize(history: History) -> str:
    lines = [line for job in (*history.earlier, history) for line in job_lines(job)]
    lines += [f"  counter  {name} = {value:,}" for name, value in history.counters.items()]
    skipped = history.skipped
    for each in skipped[:_MOST_SKIPPED]:
        lines.append(f"  skipped  {', '.join(filter(None, (each.path, each.place)))}: {each.error}")
    if len(skipped) > _MOST_SKIPPED:
        lines.append(f"  skipped  {len(skipped) - _MOST_SKIPPED:,} more")
    return "\n".join(printable(line.replace("\n", " ")) for line in lines)


def job_lines(history: History) -> list[str]:
    """Describe one job of a pipeline: its state, its records and bytes, and its tasks."""
    stats = history.stats
    lines = [f"{history.name}: {history.state} in {stats.seconds:.2f} s (workers: {history.workers})"]
    flows = {"map": stats.map, "combine": stats.combine, "shuffle": stats.shuffle, "reduce": stats.reduce}
    for name, flow in flows.items():
        if flow.records_in or name == "map":
            into = f"{flow.records_in:,} records ({format_size(flow.bytes_in)})"
            lines.append(f"  {name:8} {into} -> {flow.records_out:,} ({format_size(flow.bytes_out)})")
    counts = {"map": stats.map_tasks, "reduce": stats.reduce_tasks}
    counts |= {
        "reused": stats.reused_tasks,
        "retried": stats.retries,
        "backed up": stats.backups,
        "split": stats.splits,
    }
    return [*lines, "  tasks    " + ", ".join(f"{count} {name}" for name, count in counts.items() if count)]
