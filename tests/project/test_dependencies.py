"""A job imports only the libraries that it needs, and pyproject.toml lists exactly those that are imported."""

import ast
import json
import os
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from support.helpers import ROOT, run_script

ALWAYS = {"cloudpickle", "isal", "msgpack", "numpy", "pyarrow"}
# Some builds of Python, such as conda-forge's, lack this call, and the host then polls its workers.
TO_WATCH_WORKERS = set() if hasattr(os, "pidfd_open") else {"psutil"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

WORD_COUNT = """
    import json, os, pathlib, sys
    at_start = set(sys.modules)  # what .pth files have imported
    import asyncio, aiomr

    def imported():
        return sorted({name.partition(".")[0] for name in sys.modules.keys() - at_start})

    pathlib.Path("in.txt").write_text("a b a\\n")
    count = aiomr.Job(lambda line: [(word, 1) for word in line.split()], aiomr.Sum())
    survey = aiomr.Job(lambda _: [(name, 1) for name in imported()])

    async def awaiting():
        async with aiomr.Pool(workers=1) as pool:
            assert await (await pool.run(count, "in.txt")).to_dict() == {"a": 2, "b": 1}
            return await (await pool.run(survey, "in.txt")).to_dict()

    def blocking():
        with aiomr.Pool(workers=1) as pool:
            assert pool.run_sync(count, "in.txt").to_dict() == {"a": 2, "b": 1}
            return pool.run_sync(survey, "in.txt").to_dict()

    in_worker = list(CALL)
    print(json.dumps([imported(), in_worker]))
"""


@pytest.mark.parametrize(("call", "in_host_too"), [("asyncio.run(awaiting())", set()), ("blocking()", {"uvloop"})])
def test_a_word_count_imports_only_what_it_needs(call, in_host_too, tmp_path):
    in_host, in_worker = json.loads(run_script(tmp_path, WORD_COUNT.replace("CALL", call))[0])
    libraries = packages_distributions().keys() - sys.stdlib_module_names - {"aiomr"}
    assert libraries & set(in_host) == ALWAYS | TO_WATCH_WORKERS | in_host_too
    assert libraries & set(in_worker) == ALWAYS


def imported_by(folder):
    """The top-level names of all that is imported in a folder, apart from the standard library and this project."""
    names = set()
    for file in (ROOT / folder).rglob("*.py"):
        if not file.is_relative_to(ROOT / "tests" / "data"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    names.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    names.add(node.module)
    ours = {"aiomr", "benchmarks", "examples", "support"}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - ours - {"backports", "compression"}


def declared(*extras):
    """The import names of the dependencies. zstd is left out here and above, since its name depends on the Python."""
    listed = PROJECT["dependencies"] + [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    return {re.match(r"[\w.-]+", each)[0].replace("-", "_") for each in listed} - {"backports.zstd"}


def test_the_package_imports_each_dependency_and_no_other_library():
    # Only `to_pandas` and `to_polars` import these, and a user who calls one has its library.
    imported = imported_by("aiomr") - {"pandas", "polars"}
    assert imported | {"distributed", "fsspec", "s3fs"} == declared("avro", "dask", "lzo", "s3")


def test_the_test_extra_lists_what_the_tests_and_examples_import():
    imported = imported_by("tests") | imported_by("examples")
    assert imported - {"starlette"} <= declared("avro", "dask", "lzo", "s3", "test")  # FastAPI brings Starlette
