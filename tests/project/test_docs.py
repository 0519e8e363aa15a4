"""The docs' examples run as they are printed, and print what the docs show.

A `python` block that imports aiomr begins a new script, and any other continues the script before it. An `output` block
shows all that the `python` block before it prints. In a `console` block, the lines after each `$ command` show what
that prints. In both, "..." stands for any text. A page's examples run in order, in one folder.
"""

import doctest
import re
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from support.helpers import ENV, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_A_NOTEBOOK = "The examples on this page are for a notebook"
RUN_WITH_AWAIT = """
import ast, asyncio, sys
pending = eval(compile(open(sys.argv[1]).read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if pending:
    asyncio.run(pending)
"""
END_OF_STEP = "\x1e"


@dataclass
class Script:
    language: str
    steps: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # for each step


def scripts_of(page):
    scripts = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "python":
            earlier = next((each for each in scripts[-1:] if each.language == "python"), None)
            if re.search(r"^(import aiomr|from aiomr import)\b", text, re.MULTILINE) or not earlier:
                scripts.append(Script("python"))
            scripts[-1].steps.append(f"{text}\nprint(end={END_OF_STEP!r}, flush=True)\n")
            scripts[-1].shown.append("")
        elif language == "output":
            scripts[-1].shown[-1] = text
        elif language == "console":
            scripts.append(script := Script("console"))
            for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                script.steps.append(f"{command}\nprintf {END_OF_STEP}\n")
                script.shown.append(shown)
    return scripts


@pytest.mark.parametrize("page", list(filter(scripts_of, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path, request):
    if "s3://my-bucket" in page.read_text():
        request.getfixturevalue("object_store").send("PUT", "/my-bucket")
    (programs := tmp_path / ".bin").mkdir()
    (programs / "aiomr").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m aiomr "$@"\n')
    (programs / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    for program in programs.iterdir():
        program.chmod(0o755)
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    python = [sys.executable, *(["-c", RUN_WITH_AWAIT] if FOR_A_NOTEBOOK in page.read_text() else [])]
    environment = ENV | {"PATH": f"{programs}:{ENV['PATH']}"}

    for number, script in enumerate(scripts_of(page)):
        (file := tmp_path / f"example_{number}.{'py' if script.language == 'python' else 'sh'}").write_text(
            "".join(script.steps)
        )
        command = [*(python if script.language == "python" else ["bash", "-e"]), file.name]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, (
            f"{script.steps[done.stdout.count(END_OF_STEP) - len(script.steps)]}\n{done.stderr}"
        )
        for step, shown, printed in zip(script.steps, script.shown, done.stdout.split(END_OF_STEP)):
            is_same = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
            assert is_same, f"{step}\nThe page shows:\n{shown}\nBut it prints:\n{printed}"


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(*link)] == []
