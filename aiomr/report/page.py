"""The job tracker: one page that shows how a job went. It is drawn from a History alone, and has no scripts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from aiomr.errors import OutputError, UsageError, brief
from aiomr.history import History
from aiomr.report import data, stragglers
from aiomr.report.figures import duration, elapsed, meter, panel, tiles
from aiomr.report.markup import Content, Html, escape, fragment, page, table, tag
from aiomr.report.nodes import nodes
from aiomr.report.timeline import timeline


class Report:
    """The job tracker: one HTML page that shows how a job went. It needs no other file, and a notebook shows it inline.

    Args:
        history: The history of a job, a pipeline or a simulation. The job may have failed, or still be running.

    Example:
        try:
            await aiomr.run(job, "logs/")
        except aiomr.TaskFailed as error:
            aiomr.Report(error.history).save("failed.html")
    """

    def __init__(self, history: History) -> None:
        if not isinstance(history, History):
            hint = "an error has none if its job never started" if history is None else f"not {brief(history)}"
            raise UsageError(f"a Report takes result.history, error.history or History.load(path); {hint}")
        self.history = history

    @property
    def html(self) -> str:
        """The whole HTML document, as a string."""
        return str(page(f"{self.history.name} · aiomr", _body(self.history)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page.

        Args:
            path: The file to write. One that exists is replaced.
        """
        try:
            Path(path).write_text(self.html, encoding="utf-8")
        except OSError as error:
            raise OutputError(f"cannot write the report to {path} ({error.strerror})") from error

    def _repr_html_(self) -> str:
        return str(fragment(_body(self.history)))

    def __repr__(self) -> str:
        return f"<Report of {self.history.name!r}: {self.history.state}>"


def _body(history: History) -> Iterator[Content]:
    jobs = [*history.earlier, history]
    names = [*(job.name for job in jobs), *history.later]
    is_between_jobs = history.state == "succeeded" and history.later
    badges = ["running" if is_between_jobs else history.state, *["simulated"] * history.simulated]
    yield tag(
        "header",
        tag("h1", " | ".join(names) or "job"),
        (tag("span", badge, class_=f"badge is-{badge}") for badge in badges),
    )
    if history.simulated:
        yield tag("p", "No job ran: these figures come from a model, in virtual time.", class_="note")
    if history.error:
        yield tag("pre", history.error, class_="error")
    if len(names) > 1:
        yield _pipeline(jobs)
        for number, job in enumerate(jobs, 1):
            yield tag("h2", f"Job {number} of {len(names)}: {job.name}", class_="step"), _job(job)
        yield data.counters(history)
    else:
        yield _job(history, data.counters(history))
    yield data.skipped(history)


def _pipeline(jobs: list[History]) -> Html:
    times = list(map(elapsed, jobs))
    rows: list[tuple[Content, ...]] = [
        (number, job.name, job.state, duration(seconds), meter(seconds, max(times), "map"))
        for number, (job, seconds) in enumerate(zip(jobs, times), 1)
    ]
    rows += [(number, name, "not started", "", "") for number, name in enumerate(jobs[-1].later, len(jobs) + 1)]
    listing = table(("Job", "Name", "State", "Time", ""), rows, ("number", "code", None, "number", "wide"))
    return panel("Pipeline", f"{duration(sum(times))} in all.", listing)


def _job(history: History, counters: Html | None = None) -> Html:
    stats = history.stats
    counts = {"workers": history.workers, "map tasks": stats.map_tasks, "reduce tasks": stats.reduce_tasks}
    counts |= {"backups": stats.backups, "splits": stats.splits}
    counts |= {name: count for name, count in (("slices", stats.slices), ("tasks reused", stats.reused_tasks)) if count}
    counts |= {"retries": stats.retries, "spills": stats.spills}
    figures = {"elapsed": duration(elapsed(history))} | {name: f"{count:,}" for name, count in counts.items()}
    summary = tiles(figures | {"CPU time": duration(stats.cpu_seconds), "wasted": duration(stats.wasted_seconds)})
    if not history.attempts:
        return escape([summary, tag("p", "No task was started.", class_="note")])
    small = (data.partitions(history), data.hot_keys(history), data.flows(stats), counters, data.phases(stats))
    ran = replace(history, attempts=[attempt for attempt in history.attempts if attempt.origin != "reused"])
    wide = (timeline(ran), nodes(ran), stragglers.events(ran), stragglers.progress(ran)) if ran.attempts else ()
    return escape([summary, wide, tag("div", small, class_="columns")])
