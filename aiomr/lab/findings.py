"""What `compare` found, as a table, a chart, CSV and a DataFrame."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiomr.columns.collect import to_column
from aiomr.errors import OutputError, UsageError, printable
from aiomr.formats.csv.format import csv
from aiomr.history import History
from aiomr.lab import chart
from aiomr.lab.intervals import mean_interval
from aiomr.report.figures import compact, duration, panel, plural
from aiomr.report.markup import Content, fragment, page, table, tag
from aiomr.sizes import format_size
from aiomr.storage.files import File

if TYPE_CHECKING:
    import pandas

_count = "{:,.0f}".format
_TOTALS = ("backups", "splits", "retries", "wasted_seconds", "wasted_cpu_seconds")  # as `Stats` names them
# The heading of each column, and how it is written for people.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("time", duration),
    "mean_seconds": ("mean", duration),
    "ci_low_seconds": ("CI low", duration),
    "ci_high_seconds": ("CI high", duration),
    "min_seconds": ("fastest", duration),
    "max_seconds": ("slowest", duration),
    "shuffled_records": ("shuffled records", _count),
    "shuffled_bytes": ("shuffled bytes", format_size),
    "backups": ("backups", _count),
    "splits": ("splits", _count),
    "retries": ("retries", _count),
    "wasted_seconds": ("wasted time", duration),
    "wasted_cpu_seconds": ("wasted CPU", duration),
}


@dataclass(eq=False)
class Variant:
    """One combination of job, input and settings, and its timed runs."""

    labels: dict[str, str]  # how each thing that varies is shown
    job: Any
    source: Any
    settings: dict[str, Any]
    seconds: list[float] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)  # the seed and the figures of each

    @property
    def question(self) -> object:
        """What decides the output. Variants that ask the same question must give the same answer."""
        return id(self.job), id(self.source), self.settings.get("limit")

    @property
    def cells(self) -> dict[str, Any]:
        """The things that vary, as the first cells of a row."""
        return {name: _cell(self.settings.get(name), label) for name, label in self.labels.items()}

    def record(self, seed: int | None, seconds: float, history: History) -> None:
        """Add a timed run. The jobs of a pipeline are added up."""
        jobs = [job.stats for job in (*history.earlier, history)]
        run = {"repeat": len(self.runs), "seed": seed, "seconds": seconds}
        run["shuffled_records"] = round(sum(stats.shuffle.records_in for stats in jobs))
        run["shuffled_bytes"] = round(sum(stats.shuffle.bytes_in for stats in jobs))
        self.runs.append(run | {name: sum(getattr(stats, name) for stats in jobs) for name in _TOTALS})
        self.seconds.append(seconds)
        self.histories.append(history)

    def figures(self, confidence: float) -> dict[str, float]:
        """Return the centre and spread of the time, and the median of each other figure."""
        low, high = mean_interval(self.seconds, confidence)
        return {
            "seconds": statistics.median(self.seconds),
            "mean_seconds": statistics.fmean(self.seconds),
            "ci_low_seconds": low,
            "ci_high_seconds": high,
            "min_seconds": min(self.seconds),
            "max_seconds": max(self.seconds),
        } | {
            name: statistics.median_high(run[name] for run in self.runs)
            for name in ("shuffled_records", "shuffled_bytes", *_TOTALS)
        }

    def __str__(self) -> str:
        return ", ".join(f"{name}={label}" for name, label in self.labels.items()) or "the settings given"


class Comparison:
    """What `compare` returns. Print it for a table; a notebook shows a chart too.

    Attributes:
        variants: Each combination, with its `settings`, and the `seconds` and `histories` of its timed runs.
        checked: Whether the outputs of the runs were compared.
        confidence: The level of the confidence intervals.
    """

    def __init__(self, variants: list[Variant], *, checked: bool, confidence: float) -> None:
        self.variants = variants
        self.checked = checked
        self.confidence = confidence

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each variant, with the settings that vary and then its figures.

        The times are `seconds` (the median), `mean_seconds`, `ci_low_seconds`, `ci_high_seconds`, `min_seconds` and
        `max_seconds`. The interval is NaN for a single run. Then come the medians of `shuffled_records`,
        `shuffled_bytes`, `backups`, `splits`, `retries`, `wasted_seconds` and `wasted_cpu_seconds`.
        """
        return [variant.cells | variant.figures(self.confidence) for variant in self.variants]

    @property
    def runs(self) -> list[dict[str, Any]]:
        """A dict for each timed run, with the settings that vary, its `repeat` and `seed`, and then its figures."""
        return [variant.cells | run for variant in self.variants for run in variant.runs]

    @property
    def chart(self) -> str:
        """The chart, as SVG text. Figures that are zero in every row are left out."""
        rows = self.rows

        def column(name: str) -> list[float]:
            return [row[name] for row in rows]

        title, spreads = "Simulated time" if self._is_simulated else "Time", []
        if (count := len(self.variants[0].runs)) > 1:
            title += f": mean of {count} runs, with its {self._level} confidence interval"
            spreads = list(zip(column("ci_low_seconds"), column("ci_high_seconds")))
        time = chart.Panel(title, "seconds", column("mean_seconds"), duration, "#7db4ee", spreads)
        others = [
            chart.Panel("Shuffled records: median", "records", column("shuffled_records"), compact, "#52c2ab"),
            chart.Panel("Shuffled bytes: median", "bytes", column("shuffled_bytes"), format_size, "#b0c77a"),
            chart.Panel("Backups: median", "attempts", column("backups"), _count, "#f7b93e"),
            chart.Panel("Splits: median", "attempts", column("splits"), _count, "#c09cf5"),
            chart.Panel("Wasted time: median", "seconds", column("wasted_seconds"), duration, "#f26d6d"),
        ]
        return chart.bars(list(map(str, self.variants)), [time, *(each for each in others if any(each.values))])

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` as CSV.

        Args:
            path: The file to write. One that exists is replaced.
        """
        rows = self.rows
        cells = [tuple(row.values()) for row in rows]
        pairs = to_column(row[0] for row in cells), to_column(row[1:] for row in cells)
        with _writing(path):
            csv(columns=list(rows[0])).write(File(os.fspath(path)), iter([pairs]))

    def to_pandas(self, *, runs: bool = False) -> pandas.DataFrame:
        """Return `rows` as a DataFrame.

        Args:
            runs: Whether to give a row for every timed run, in place of one for each variant.
        """
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas() needs pandas: pip install pandas") from None
        return pandas.DataFrame(self.runs if runs else self.rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a web page, the chart or the table.

        Args:
            path: The file to write. Its name must end in .html, .svg or .csv, which chooses among the three.
        """
        if (kind := kind_of(path)) == ".csv":
            self.to_csv(path)
            return
        with _writing(path):
            Path(path).write_text(self.chart if kind == ".svg" else page(self._title, self._body()), "utf-8")

    def __repr__(self) -> str:
        cells = [[printable(cell).replace("\n", " ") for cell in row] for row in self._cells()]
        widths, named = [max(map(len, column)) for column in zip(*cells)], len(self.variants[0].labels)
        aligns = [*"<" * named, *">" * len(_COLUMNS)]
        lines = [
            "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths)) for row in cells
        ]
        return "\n".join([*lines, self._note])

    def _repr_html_(self) -> str:
        return str(fragment(self._body()))

    @property
    def _title(self) -> str:
        if "job" in self.variants[0].labels:
            return ", ".join(dict.fromkeys(variant.labels["job"] for variant in self.variants))
        history = self.variants[0].histories[0]
        return " | ".join(job.name for job in (*history.earlier, history))

    @property
    def _is_simulated(self) -> bool:
        return self.variants[0].histories[0].simulated

    @property
    def _level(self) -> str:
        return f"{self.confidence * 100:g}%"

    @property
    def _note(self) -> str:
        if self._is_simulated:
            outputs = "All were simulated"
        elif not self.checked:
            outputs = "Their outputs were not compared"
        elif len({variant.question for variant in self.variants}) > 1:
            outputs = "Runs of the same job on the same input gave the same output"
        else:
            outputs = "All gave the same output"
        runs = plural(len(self.variants[0].seconds), "run")
        return f"Medians of {runs} each; CI is the {self._level} confidence interval of the mean time. {outputs}."

    def _cells(self) -> list[list[str]]:
        rows = [
            [
                *variant.labels.values(),
                *("-" if math.isnan(row[name]) else write(row[name]) for name, (_, write) in _COLUMNS.items()),
            ]
            for variant, row in zip(self.variants, self.rows)
        ]
        return [[*self.variants[0].labels, *(heading for heading, _ in _COLUMNS.values())], *rows]

    def _body(self) -> Content:
        headings, *rows = self._cells()
        kinds = [*[None] * len(self.variants[0].labels), *["number"] * len(_COLUMNS)]
        return [
            tag("header", tag("h1", self._title)),
            panel(
                "Comparison", "The number at the right of each row is the length of its bar.", tag("div", self.chart)
            ),
            panel("Figures", self._note, table(headings, rows, kinds)),
        ]


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write the comparison to {path} ({error.strerror})") from error


def kind_of(path: str | os.PathLike[str]) -> str:
    """Return a path's suffix, or raise UsageError if a comparison cannot be saved under it."""
    if (suffix := Path(path).suffix.lower()) not in (".html", ".htm", ".svg", ".csv"):
        raise UsageError(f"a comparison is saved as .html, .svg or .csv, so {path} will not do")
    return suffix


def _cell(value: Any, label: str) -> Any:
    """Return the label, or for a number or bool the value itself, so that a DataFrame can sort and filter by it."""
    return value if isinstance(value, int | float) and label == str(value) else label
