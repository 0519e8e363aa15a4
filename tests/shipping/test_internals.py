"""Pins each private or undocumented part of Python and cloudpickle that shipping relies on.

If one of these fails on a new version, the code that its comment names has to change.
"""

import abc
import collections
import enum
import importlib
import io
import logging
import multiprocessing.spawn
import pickle
import sys
import types

import cloudpickle
from support.helpers import run_script

from aiomr.shipping import environment, ownership


def test_an_abc_lists_its_registered_classes():  # needs.Needs._add_class and rebuilding.MADE_WITH_THE_CLASS
    class Shape(abc.ABC):  # noqa: B024
        pass

    Shape.register(int)
    assert [reference() for reference in abc._get_dump(Shape)[0]] == [int]
    assert "_abc_impl" in vars(Shape)


def test_an_enum_keeps_its_members_in_tables():  # packing._member and rebuilding.member
    Access = enum.IntFlag("Access", "READ WRITE")
    both = Access.READ | Access.WRITE
    assert vars(Access)["_member_map_"] == {"READ": Access.READ, "WRITE": Access.WRITE}
    assert vars(Access)["_value2member_map_"][3] is both
    assert both._member_type_ is int


def test_a_module_that_is_being_imported_can_be_told(tmp_path, monkeypatch):  # ownership.can_be_run_again
    source = "from aiomr.shipping import ownership\nDURING = ownership.can_be_run_again(globals())"
    (tmp_path / "half_imported.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = importlib.import_module("half_imported")
        assert not module.DURING
        assert ownership.can_be_run_again(vars(module))
    finally:
        sys.modules.pop("half_imported", None)


def test_a_classs_flags_say_whether_it_is_written_in_python():  # ownership.is_written_in_python
    kinds = [collections.Counter, int, collections.deque, types.SimpleNamespace]
    assert list(map(ownership.is_written_in_python, kinds)) == [True, False, False, False]


def test_loggings_manager_has_every_logger_and_the_disabled_level():  # environment
    assert logging.getLogger("pinned.logger") is environment.loggers()["pinned.logger"]
    before = logging.root.manager.disable
    try:
        logging.disable(7)
        assert logging.root.manager.disable == 7
    finally:
        logging.disable(before)


def test_a_new_process_loads_its_preparation_data_first(tmp_path):  # worker.preparation.WorkerProcessSetup
    assert isinstance(multiprocessing.spawn.get_preparation_data("name"), dict)
    program = """
        import multiprocessing, multiprocessing.spawn, os
        class Loaded:
            def __reduce__(self): return os.write, (1, b"prepared ")
        if __name__ == "__main__":
            original = multiprocessing.spawn.get_preparation_data
            multiprocessing.spawn.get_preparation_data = lambda name: original(name) | {"extra": Loaded()}
            for method in ("spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=os.write, args=(1, b"ran "))
                child.start(), child.join()
    """
    assert run_script(tmp_path, program)[0] == "prepared ran " * 2


def test_cloudpickles_pickler_can_be_extended():  # packing.CodePickler and values.ValuePickler
    pickler = cloudpickle.Pickler(file := io.BytesIO())
    assert pickler.reducer_override(collections.Counter) is NotImplemented  # it can be imported by name
    assert pickler.reducer_override(lambda: None) is not NotImplemented
    assert {types.ModuleType, types.MethodType, property, classmethod} <= pickler.dispatch_table.keys()
    pickle.Pickler.dump(pickler, lambda: 7)
    assert pickle.loads(file.getvalue())() == 7
    assert file.getvalue()[1] == pickle.HIGHEST_PROTOCOL
