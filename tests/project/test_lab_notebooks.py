"""The example notebooks are stored with their outputs, and run from top to bottom in a real kernel."""

import asyncio
import re

import nbformat
import pytest
from support.helpers import ENV, ROOT

from examples.notebooks.refresh import executed

FOLDER = ROOT / "examples" / "notebooks"
SHOWN = {
    "combiners": ["Shuffled bytes", "gain in records", "is not safe: the key", "left the answer unchanged"],
    "stragglers": ["of input left while a worker was idle", "replayed", "confidence interval", "slow worker"],
}


def not_shown(name, notebook):
    shown = str([cell.get("outputs") for cell in notebook.cells])
    return [text for text in SHOWN[name] if text not in shown]


@pytest.mark.parametrize("name", SHOWN)
def test_notebook_is_stored_with_clean_outputs(name):
    text = (FOLDER / f"{name}.ipynb").read_text("utf-8")
    notebook = nbformat.reads(text, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]

    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    assert not_shown(name, notebook) == []
    assert {output.output_type for cell in cells for output in cell.outputs} == {"execute_result"}
    assert not any(cell.metadata for cell in cells)
    assert str(ROOT) not in text and not re.search("/tmp/|/home/|/Users/", text)
    assert len(text) < 150_000


async def test_notebooks_run():
    # One of them mostly sleeps, so together they take little longer than it does alone.
    notebooks = await asyncio.gather(*(executed(FOLDER / f"{name}.ipynb", ENV) for name in SHOWN))

    assert list(map(not_shown, SHOWN, notebooks)) == [[], []]
