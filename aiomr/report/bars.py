"""A live progress bar, on a terminal or in a notebook."""

from __future__ import annotations

import html
import sys

from aiomr.errors import printable
from aiomr.history import Progress


def _caption(progress: Progress) -> str:
    tasks = f"{progress.tasks_done}/{progress.tasks_total} tasks"
    is_open_ended = progress.records and not progress.fraction
    done = f"{progress.records:,} records" if is_open_ended else f"{progress.fraction:4.0%}"
    return f"{done}  {progress.phase}  {tasks}  {progress.seconds:.1f} s"


class TerminalBar:
    def __init__(self, name: str) -> None:
        from rich import console, progress  # slow to import, and most runs show no bar

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[caption]}"),
            console=console.Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
            transient=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(printable(name), total=1, caption="")

    def __call__(self, progress: Progress) -> None:
        self._bar.start()
        self._bar.update(self._task, completed=progress.fraction, caption=_caption(progress))

    def close(self) -> None:
        self._bar.stop()


class NotebookBar:
    """One output that is rewritten in place. It needs no widgets, so it works in every front end."""

    def __init__(self, name: str) -> None:
        self._name = printable(name)
        self._handle = sys.modules["IPython.display"].DisplayHandle()
        self._show = self._handle.display
        self._latest: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        self._latest = progress
        self._draw(progress.fraction, _caption(progress))

    def close(self) -> None:
        if self._latest and self._latest.phase != "done":  # or it would seem to be running for ever
            self._draw(self._latest.fraction, f"{_caption(self._latest)}  stopped")

    def _draw(self, fraction: float, caption: str) -> None:
        bar = (
            f'<div class="tex2jax_ignore mathjax_ignore">{html.escape(self._name)} '
            f'<progress value="{fraction:.3f}" style="width:16em;margin:0 .5em;vertical-align:middle"></progress> '
            f'<span style="font-family:monospace;white-space:pre">{caption}</span></div>'
        )
        self._show({"text/html": bar, "text/plain": f"{self._name} {caption}"}, raw=True)
        self._show = self._handle.update


def progress_bar(name: str) -> TerminalBar | NotebookBar:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return NotebookBar(name) if hasattr(shell, "kernel") else TerminalBar(name)
