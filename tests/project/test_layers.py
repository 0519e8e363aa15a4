"""Imports point down the table of layers in docs/architecture.md, and no modules import each other in a cycle."""

import ast
import graphlib
import re

from support.helpers import ROOT

MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "aiomr").rglob("*.py")
}
_TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
LAYERS = [re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1]) for row in _TABLE.splitlines() if row.startswith("| `")]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
# The scheduler knows nothing of data and the shuffle nothing of tasks, though their depths alone would not say so.
NEVER = {("scheduler", "storage"), ("scheduler", "shipping"), ("shuffle", "scheduler"), ("shuffle", "task_context")}


def imports_of(module):
    """Imports inside functions, and those for type checkers, count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {module: MODULES.keys() & imports_of(module) for module in MODULES}


def room_of(module):
    return f"{module}.__init__".split(".")[1]


def test_the_table_covers_every_module_once():
    assert sorted(name for layer in LAYERS for name in layer) == sorted(set(map(room_of, MODULES)))


def test_imports_point_down():
    crossings = {(module, other) for module in GRAPH for other in GRAPH[module] if room_of(module) != room_of(other)}
    upward = [
        f"{module} imports {other}"
        for module, other in crossings
        if DEPTH[room_of(other)] <= DEPTH[room_of(module)] or (room_of(module), room_of(other)) in NEVER
    ]
    assert sorted(upward) == []


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == MODULES.keys()


def test_each_folder_says_what_it_is_for():
    folders = [file for file in MODULES.values() if file.name == "__init__.py"]
    assert [file for file in folders if not ast.get_docstring(ast.parse(file.read_text()))] == []
