"""Find a CSV file's delimiter and header among its first rows. If in doubt, tell the user what to pass."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

from aiomr.errors import InputError, brief
from aiomr.formats.csv import escapes
from aiomr.formats.tables.rows import first_duplicate

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 40
_FIGURE = re.compile(r"[-+(]?[$€£]?\s?[.,]?\d[\d.,:/'\s+\-eETZ]*[%$€£)]?")  # a number, an amount, a date or a time
MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?"}
_YEAR = re.compile(r"(19|20)\d\d")
_DECLARATION = re.compile(r'"?sep=(.)"?[\r\n]+', re.IGNORECASE)  # Excel's way to name the delimiter


@dataclass(frozen=True)
class Layout:
    """How one file is laid out, as found from its first rows."""

    delimiter: str
    is_spaced: bool  # as in "a, b, c", where the spaces are no part of the fields
    names: list[str]
    padding: int  # the number of unnamed columns after the last named one, such as a spreadsheet leaves
    lines: int  # the number of lines before the data


class _Row(NamedTuple):
    cells: list[str]
    first_line: int  # counted from 1
    last_line: int
    number: int  # the number of rows before it, empty ones included
    extent: int  # the number of cells, up to the last that holds anything


@dataclass(frozen=True)
class Dialect:
    """What the user has said about a file."""

    delimiter: str | None
    quoting: bool
    header: bool
    skip_rows: int | None
    escape: str | None = None  # "" says that there is none, and None that the user has not said

    def layout(self, lines: Iterable[str], names: list[str]) -> Layout | None:
        """Return the layout of a file, or None if it has no rows. `lines` is iterated over many times.

        `names` are columns that the user expects in the header. In a file with no header, they name them all.
        """
        declared = None if self.skip_rows else _DECLARATION.fullmatch(next(iter(lines), ""))
        choices = self.delimiter or (declared[1] if declared else DELIMITERS)
        skipped = self.skip_rows or bool(declared)
        samples = {choices[0]: (first := self._sample(lines, choices[0], skipped))}
        seen = "".join(islice(lines, first[-1].last_line)) if first else choices
        samples |= {other: self._sample(lines, other, skipped) for other in choices[1:] if other in seen}
        delimiter = self._choose(samples)
        if not (rows := samples[delimiter]):
            self._check_empty(lines, choices, skipped)
            return None
        if not self.header:
            names = names or [f"column{number + 1}" for number in range(len(rows[0].cells))]
            return Layout(delimiter, False, names, 0, rows[0].first_line - 1)
        header = rows[titles := self._count_titles(rows)]
        line = next(islice(lines, header.first_line - 1, None))
        is_spaced = len(header.cells) > 1 and line.count(f"{delimiter} ") == line.count(delimiter)
        # With a delimiter that is usual or was named, a file of one column would have put its values in quotes.
        is_sure = (delimiter in ",\t" or len(choices) == 1) and not is_spaced
        is_expected = bool(names) and set(names) <= set(map(str.strip, header.cells))
        if titles and not is_expected and not _is_clearly_header(rows, titles, is_sure):
            raise InputError(
                f"line {rows[0].first_line} could be a title or the header. If it is the header, pass skip_rows=0. "
                f"If the header is on line {header.first_line}, pass skip_rows={header.number}"
                f" and delimiter={delimiter!r}"
            )
        return _layout_under(header, delimiter, is_spaced)

    def for_parser(self, data: bytes, delimiter: str) -> bytes:
        """Prepare whole lines of UTF-8 for a parser that is given `escape`."""
        return escapes.doubled(data, self.escape or "", None if self.quoting else delimiter)

    def _check_empty(self, lines: Iterable[str], delimiters: str, skipped: int) -> None:
        """Raise if a file in which no row was found does hold some."""
        is_filled = [bool(line.strip(delimiters + ' "\r\n')) for line in lines]
        if any(is_filled[skipped:]):
            raise InputError(
                "its first row has no end. Is a quote left open? If quotes are just text, pass quoting=False"
            )
        if self.skip_rows and any(is_filled) and (self.header or len(is_filled) < skipped):
            raise InputError(f"skip_rows={skipped} passes over the whole file. Count only the rows above the header")

    def _sample(self, lines: Iterable[str], delimiter: str, skipped: int) -> list[_Row]:
        """Parse the first rows that are not empty, with one candidate for the delimiter."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE
        if escape := self.escape or None:
            lines = (self.for_parser(line.encode(errors="replace"), delimiter).decode() for line in lines)
        reader = csv.reader(
            lines, delimiter=delimiter, quoting=quoting, escapechar=escape, skipinitialspace=delimiter != " "
        )
        rows, before = [], 0
        with suppress(csv.Error):  # a huge field ends the sample
            for number, cells in enumerate(reader):
                extent = len(cells)
                while extent and not cells[extent - 1].strip():
                    extent -= 1
                if extent and number >= skipped:
                    rows.append(_Row(cells, before + 1, reader.line_num, number, extent))
                    if len(rows) == SAMPLE_ROWS:
                        break
                before = reader.line_num
        return rows

    def _choose(self, samples: dict[str, list[_Row]]) -> str:
        """Return the delimiter that cuts the most rows into the same number of cells."""
        scores = {}
        for delimiter, rows in samples.items():
            width, count = _usual_width(rows)
            if width > 1 and (len(rows[0].cells) > 1 or self._count_titles(rows)):
                strays = sum("".join(row.cells).count('"') for row in rows)
                scores[delimiter] = count / len(rows), -strays, width
        if not scores:
            return next(iter(samples))
        best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
        if len(best) > 1:
            raise InputError(f"its delimiter could be {' or '.join(map(repr, best))}. Name it with delimiter=")
        return best[0]

    def _count_titles(self, rows: list[_Row]) -> int:
        """Count the first rows that may be titles: rows with one cell filled, # comments, short rows above a gap."""
        width, _ = _usual_width(rows)
        if self.skip_rows is not None or not self.header or width < 2:
            return 0
        extent = max(row.extent for row in rows if len(row.cells) == width)
        count = 0
        for at, (row, below) in enumerate(pairwise(rows)):
            fits = len(row.cells) == width
            is_lone = sum(bool(cell.strip()) for cell in row.cells) == 1 and (row.extent == 1 or extent > 2)
            if extent < 2 or (fits and row.extent == extent and not is_lone):
                break
            is_comment = row.cells[0].startswith("#") and not fits
            is_apart = below.first_line > row.last_line + 1 and below.extent == extent != row.extent
            if is_apart or (count == at and (is_lone or is_comment)):
                count = at + 1
        table = rows[count:]
        if count and (len(table[0].cells) != width or 2 * sum(len(row.cells) == width for row in table) <= len(table)):
            return 0
        return count


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """Return the commonest number of cells above 1, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, len(rows))


def _is_clearly_header(rows: list[_Row], at: int, is_delimiter_sure: bool) -> bool:
    """Whether the row at an index is the header, so that those above it are titles.

    Shape alone cannot tell: a single column of values such as `red|blue` has the shape of a title above a table. So
    the row must hold names, and two of three signs must agree: it stands above a column of figures, the rows above
    it are marked as titles, and the delimiter is beyond doubt. Above figures, the wording of a title is a sign too.
    """
    titles, header, below = rows[:at], rows[at], rows[at + 1 :]
    if len(titles[0].cells) == len(header.cells) == titles[0].extent and header.number == titles[0].number + 1:
        return False  # as in ",,total", the header that pandas writes above an index of two unnamed levels
    names, heads_figures = list(map(str.strip, header.cells)), False
    years = set(filter(_YEAR.fullmatch, names[1:]))  # a table may have a column for each of several years
    for column, name in enumerate(names):
        cells = [row.cells[column].strip() for row in below if column < len(row.cells)]
        values = [cell for cell in cells if cell.lower() not in MISSING]
        if _FIGURE.fullmatch(name) and (name not in years or len(years) < 2 or any(map(_YEAR.fullmatch, values))):
            return False
        heads_figures |= name.lower() not in MISSING and bool(values) and all(map(_FIGURE.fullmatch, values))
    gaps = [lower.number - upper.number for upper, lower in pairwise(rows)]
    is_apart = max(gaps[:at]) > min(gaps[at:], default=1) and all(row.extent == 1 for row in titles)
    is_comment = all(row.cells[0].startswith("#") for row in titles)
    is_marked, is_table = is_apart or is_comment, is_delimiter_sure or len(titles[0].cells) > 1
    if heads_figures:
        return is_marked or is_table or _is_worded_as_title(titles[0].cells[0])
    return is_marked and is_table


def _is_worded_as_title(text: str) -> bool:
    """Whether the text is unlike a column's name: a phrase with a year or punctuation in it, or a long one."""
    words = text.split()
    return not text[:1].islower() and (
        len(words) > 4 or (len(words) > 1 and bool(_YEAR.search(text) or re.search("[:,] ", text)))
    )


def _layout_under(header: _Row, delimiter: str, is_spaced: bool) -> Layout:
    names = [cell.strip() or f"column{at + 1}" for at, cell in enumerate(header.cells[: header.extent])]
    if "\0" in "".join(header.cells):
        raise InputError(
            "its header holds NUL bytes. If the file is in UTF-16, pass encoding='utf-16-le' or 'utf-16-be'"
        )
    if (twice := first_duplicate(names)) is not None:
        raise InputError(
            f"the header on line {header.first_line} has the column {brief(twice)} twice. Rename one, "
            "or name them all with header=False, skip_rows=1, columns=[...]"
        )
    return Layout(delimiter, is_spaced, names, len(header.cells) - len(names), header.last_line)
