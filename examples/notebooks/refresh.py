"""Run the notebooks in this folder and store their outputs: `make notebooks`."""

import asyncio
import os
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient


async def executed(path, env=os.environ):
    """Run a notebook in a new kernel and an empty folder. Return it with its outputs, and with no timestamps."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        resources = {"metadata": {"path": folder}}
        client = NotebookClient(notebook, manager, timeout=90, record_timing=False, resources=resources)
        await client.async_execute(env={**env, "IPYTHONDIR": folder}, cleanup_kc=True)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(asyncio.run(executed(path)), path)
        print("refreshed", path.name)
