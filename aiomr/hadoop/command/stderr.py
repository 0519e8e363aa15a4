"""Reads a script's standard error, in which `reporter:` lines set its status and add to counters."""

from __future__ import annotations

import codecs
import logging
import re
import sys
import time
from collections import Counter

from aiomr.errors import printable
from aiomr.task_context import context, increment

_LONGEST_LINE = 1 << 16
_TAIL_CHARACTERS = 2000
_TAIL_LINES = 20
_STATUS_SECONDS = 1.0
_COUNTER = re.compile(r"([^,]*,[^,]*),([-+]?[0-9]{1,19})")
_MAYBE_UNPRINTABLE = re.compile(r"[^\t\n -~]+")


class StderrReader:
    """Acts on the `reporter:` lines, and copies the rest to the worker's standard error.

    It keeps the last lines for an error message. With `counts=False`, it ignores counters.
    """

    def __init__(self, prefix: str, *, counts: bool = True) -> None:
        self.status = ""
        self._report = re.compile(rf"^{re.escape(prefix)}(counter|status):(.*)\n", re.MULTILINE)
        self._counts = counts
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._partial = self._tail = self._logged = ""
        self._logged_at = -_STATUS_SECONDS

    @property
    def last_lines(self) -> list[str]:
        return self._tail.expandtabs().splitlines()[-_TAIL_LINES:]

    def feed(self, data: bytes) -> None:
        text = self._partial + self._decode(data).replace("\r\n", "\n").replace("\r", "\n")
        cut = text.rfind("\n") + 1
        self._partial = text[cut:]
        self._act_on(text[:cut])
        if len(self._partial) > _LONGEST_LINE:
            # One character is kept, so that what follows is not taken for the start of a line.
            self._pass_on(self._partial[:-1])
            self._partial = self._partial[-1]

    def finish(self) -> None:
        if rest := self._partial + self._decode(b"", True):
            self._act_on(rest + "\n")
        self._log_status()

    def _act_on(self, lines: str) -> None:
        reports = self._report.findall(lines)
        self._pass_on(self._report.sub("", lines) if reports else lines)
        for (kind, text), times in Counter(reports).items():  # scripts often count each record with the same line
            if kind == "counter" and self._counts and (counter := _COUNTER.fullmatch(text.strip())):
                increment(counter[1], int(counter[2]) * times)
        self.status = next((text.strip() for kind, text in reversed(reports) if kind == "status"), self.status)
        if time.monotonic() - self._logged_at >= _STATUS_SECONDS:
            self._log_status()

    def _log_status(self) -> None:
        if self.status != self._logged:
            self._logged, self._logged_at = self.status, time.monotonic()
            logging.getLogger(__package__).info("%s: %s", context().task, printable(self.status))

    def _pass_on(self, text: str) -> None:
        if text:
            self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
            sys.stderr.write(_MAYBE_UNPRINTABLE.sub(lambda found: printable(found[0]), text))
            sys.stderr.flush()
