"""The docs' examples work. A page's `python` blocks are one program, and its `console` blocks run after that."""

import re
import subprocess
import sys

import pytest
from support.helpers import ENV, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_WITH_AWAIT = """
import ast, asyncio, sys
pending = eval(compile(open("page.py").read(), "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if pending:
    asyncio.run(pending)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder):
    env = ENV | {"PATH": f"{folder / '.bin'}:{ENV['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:python|console)")], ids=lambda page: page.name)
def test_examples(page, tmp_path, request):
    if "s3://my-bucket" in page.read_text():
        request.getfixturevalue("object_store").send("PUT", "/my-bucket")
    (tmp_path / ".bin").mkdir()
    (tmp_path / ".bin" / "aiomr").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m aiomr "$@"\n')
    (tmp_path / ".bin" / "aiomr").chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "README.md").symlink_to(ROOT / "README.md")
    if program := "\n".join(blocks(page, "python")):
        (tmp_path / "page.py").write_text(program)
        run([sys.executable, "-c", RUN_WITH_AWAIT], tmp_path)
    commands = re.findall(r"^\$ ((?:.*\\\n)*.*)", "".join(blocks(page, "console")), re.MULTILINE)
    run(["bash", "-e", "-c", "\n".join(commands)], tmp_path)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []
