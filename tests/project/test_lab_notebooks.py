"""The example notebooks, each run from top to bottom in a real kernel."""

import tempfile

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from support.helpers import ENV, ROOT

SHOWN = {
    "combiners": ["<svg", "All gave the same output", "is not safe: the key", "left the answer unchanged"],
    "stragglers": ["killed by speculation", "the input itself is costly", "twice the longest"],
}


@pytest.mark.parametrize("name", SHOWN)
def test_notebook(name, tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebooks" / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "notebooks are stored without outputs"

    with tempfile.TemporaryDirectory() as sockets:  # the path of a Unix socket has to be short
        manager = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client = NotebookClient(notebook, manager, timeout=90, resources={"metadata": {"path": tmp_path}})
        client.execute(env=ENV | {"IPYTHONDIR": str(tmp_path)}, cleanup_kc=True)

    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert [text for text in SHOWN[name] if text not in shown] == []
