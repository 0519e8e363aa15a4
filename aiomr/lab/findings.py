"""What `compare` found, as a table, a chart, CSV and a DataFrame."""

from __future__ import annotations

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
from aiomr.history import History, Stats
from aiomr.lab import chart
from aiomr.report.figures import compact, duration, panel, plural
from aiomr.report.markup import Content, fragment, page, table, tag
from aiomr.sizes import format_size
from aiomr.storage.files import File

if TYPE_CHECKING:
    import pandas

_count = "{:,.0f}".format
# The heading of each column, and how it is written for people.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("time", duration),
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
    """One combination of settings, and its timed runs."""

    labels: dict[str, str]  # how each setting that varies is shown
    settings: dict[str, Any]
    seconds: list[float] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)

    @property
    def figures(self) -> dict[str, float]:
        """The median of each figure over the timed runs. The jobs of a pipeline are added up."""
        runs = [[job.stats for job in (*history.earlier, history)] for history in self.histories]

        def median(figure: Callable[[Stats], float]) -> float:
            return statistics.median_high(sum(map(figure, jobs)) for jobs in runs)

        return {
            "seconds": statistics.median(self.seconds),
            "min_seconds": min(self.seconds),
            "max_seconds": max(self.seconds),
            "shuffled_records": round(median(lambda stats: stats.shuffle.records_in)),
            "shuffled_bytes": round(median(lambda stats: stats.shuffle.bytes_in)),
            "backups": median(lambda stats: stats.backups),
            "splits": median(lambda stats: stats.splits),
            "retries": median(lambda stats: stats.retries),
            "wasted_seconds": median(lambda stats: stats.wasted_seconds),
            "wasted_cpu_seconds": median(lambda stats: stats.wasted_cpu_seconds),
        }

    def __str__(self) -> str:
        return ", ".join(f"{name}={label}" for name, label in self.labels.items()) or "the settings given"


class Comparison:
    """What `compare` returns. Print it for a table; a notebook shows a chart too.

    Attributes:
        variants: Each combination, with its `settings`, and the `seconds` and `histories` of its timed runs.
        checked: Whether the outputs of the runs were compared.
    """

    def __init__(self, variants: list[Variant], *, checked: bool) -> None:
        self.variants = variants
        self.checked = checked

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each variant, with the settings that vary and then its figures."""
        return [
            {name: _cell(variant.settings[name], label) for name, label in variant.labels.items()} | variant.figures
            for variant in self.variants
        ]

    @property
    def chart(self) -> str:
        """The chart, as SVG text. Its whiskers reach from the fastest run to the slowest."""
        rows = self.rows

        def column(name: str) -> list[float]:
            return [row[name] for row in rows]

        spreads = list(zip(column("min_seconds"), column("max_seconds")))
        panels = [
            chart.Panel("Time", column("seconds"), duration, "#7db4ee", 200, spreads),
            chart.Panel("Shuffled records", column("shuffled_records"), compact, "#52c2ab"),
            chart.Panel("Shuffled bytes", column("shuffled_bytes"), format_size, "#b0c77a"),
            chart.Panel("Backups", column("backups"), _count, "#f7b93e", 30),
            chart.Panel("Wasted time", column("wasted_seconds"), duration, "#f26d6d", 50),
        ]
        return chart.bars([str(variant) for variant in self.variants], panels)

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

    def to_pandas(self) -> pandas.DataFrame:
        """Return `rows` as a DataFrame."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas() needs pandas: pip install pandas") from None
        return pandas.DataFrame(self.rows)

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
        history = self.variants[0].histories[0]
        return " | ".join(job.name for job in (*history.earlier, history))

    @property
    def _note(self) -> str:
        outputs = "All gave the same output" if self.checked else "Their outputs were not compared"
        return f"Medians of {plural(len(self.variants[0].seconds), 'run')} each. {outputs}."

    def _cells(self) -> list[list[str]]:
        rows = [
            [*variant.labels.values(), *(_COLUMNS[name][1](figure) for name, figure in variant.figures.items())]
            for variant in self.variants
        ]
        return [[*self.variants[0].labels, *(heading for heading, _ in _COLUMNS.values())], *rows]

    def _body(self) -> Content:
        headings, *rows = self._cells()
        kinds = [*[None] * len(self.variants[0].labels), *["number"] * len(_COLUMNS)]
        return [
            tag("header", tag("h1", self._title)),
            panel("Comparison", "Whiskers run from the fastest run to the slowest.", tag("div", self.chart)),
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
