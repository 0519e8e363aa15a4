"""Imports point down: a module may import its own layer's package, and the layers below."""

import ast

from support.helpers import ROOT

LAYERS = [
    "errors",
    "sizes system shipping scratch history faults task_context surroundings",
    "codecs blocking staging display scheduler report",
    "shuffle",
    "formats",
    "job",
    "settings protocol",
    "worker result failures hadoop preparation",
    "backends",
    "coordinator",
    "execution",
    "running",
    "pool",
    "lab",
    "cli",
    "__init__ __main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
# The scheduler knows nothing of data, though its height alone would not say so.
NEVER = {("scheduler", "codecs"), ("shuffle", "scheduler"), ("shuffle", "task_context"), ("shuffle", "history")}


def imported_modules(tree):
    """Those imported only for type checkers are left out."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imported_modules(node)


def test_imports_point_down():
    upward = []
    for file in (ROOT / "aiomr").rglob("*.py"):
        own = file.relative_to(ROOT / "aiomr").parts[0].removesuffix(".py")
        for module in imported_modules(ast.parse(file.read_text())):
            package, other, *_ = f"{module}.__init__".split(".")
            if package != "aiomr" or other in (own, "__version__") or (own, other) == ("cli", "__init__"):
                continue  # the command line is a user of the package like any other
            if HEIGHT[other] >= HEIGHT[own] or (own, other) in NEVER:
                upward.append(f"{file.relative_to(ROOT)} imports {module}")
    assert upward == []
