"""The user's own modules in a worker, where they last for one attempt.

Most are *partial*: they hold only the names that came from the host. A module's source is run only to make an object
that could not be copied, or because the job asks for a module or a name that was not shipped.
"""

from __future__ import annotations

import builtins
import importlib
import marshal
import os
import pickle
import sys
import time
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import chain
from types import ModuleType
from typing import Any

import cloudpickle

from aiomr.errors import UsageError
from aiomr.shipping.ownership import is_own_path
from aiomr.shipping.sources import ModuleSource

Namespace = dict[str, Any]


class Modules:
    """Keeps the user's modules in `sys.modules`. It is also the import finder for them."""

    def __init__(self) -> None:
        self.current: dict[str, ModuleType] = {}
        self.has_run: set[str] = set()  # those of the current modules whose source has been run
        self.on_run: Callable[[Namespace], None] = lambda _: None
        self._sources: dict[str, ModuleSource] = {}
        self._hidden: dict[str, ModuleType] = {}  # the worker's own modules that have the same name as the user's
        self._submitted = 0.0
        self._search_path: tuple[str, ...] = ()
        # What `run` was last asked for, and the globals that this made.
        self._remembered: tuple[object, dict[ModuleType, Namespace]] = None, {}

    def reset(self, submitted: float) -> None:
        """Forget what the last attempt loaded. `submitted` is the time of day at which the next job was submitted."""
        for name in cloudpickle.list_registry_pickle_by_value() & self.current.keys():
            cloudpickle.unregister_pickle_by_value(self.current[name])
        for name in self.current:
            sys.modules.pop(name, None)
        sys.modules.update(self._hidden)
        self.current, self.has_run, self._sources, self._hidden = {}, set(), {}, {}
        self._submitted, self._search_path = submitted, tuple(os.path.join(os.path.abspath(p), "") for p in sys.path)

    def add_sources(self, sources: Mapping[str, ModuleSource]) -> None:
        self._sources = {**sources, **self._sources}
        for name in sources.keys() - self.current.keys():
            self._make_room(name)

    def _make_room(self, name: str) -> None:
        if name in sys.modules:
            self._hidden[name] = sys.modules.pop(name)

    def _install(self, module: ModuleType) -> None:
        self._make_room(name := module.__name__)
        sys.modules[name] = self.current[name] = module

    def partial(self, attributes: Namespace, names: Collection[str] | None) -> ModuleType:
        """Return the module that has these attributes, making an empty one if need be.

        `names` are all of its globals in the host. Asking for one that was not shipped runs the module's source.
        `names` is None if the source may not be run.
        """
        name = attributes["__name__"]
        if name not in self.current:
            self._install(module := ModuleType(name))
            # With no file in its spec, `multiprocessing` does not run the script again in the processes it starts.
            spec = _spec(name, None if names is None else attributes["__file__"], attributes.get("__path__"))
            vars(module).update(attributes, __spec__=spec, __loader__=spec.loader, __builtins__=vars(builtins))
            if names is None:
                cloudpickle.register_pickle_by_value(module)  # a later job could not import its functions
            else:
                vars(module)["__getattr__"] = partial(self._missing, module, names)
            package, _, own_name = name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).setdefault(own_name, module)
        return self.current[name]

    def _missing(self, module: ModuleType, names: Collection[str], name: str) -> Any:
        if name not in names or name.startswith("__") or module.__name__ in self.has_run:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        self._complete(module)
        return getattr(module, name)

    def _complete(self, module: ModuleType) -> Namespace:
        """Run a partial module's source, and return the globals that this made. The module keeps the shipped ones."""
        shipped = dict(vars(module))
        self.execute(module)
        made = dict(vars(module))
        vars(module).update(shipped)
        return made

    def run(self, names: Sequence[str]) -> dict[str, Namespace]:
        """Import modules from their source, and return the globals that each one made."""
        if self.current:  # this is a later shipment of the job, such as one with the classes of its records
            modules = {name: importlib.import_module(name) for name in names}
            return {
                name: vars(each) if name in self.has_run else self._complete(each) for name, each in modules.items()
            }
        # The modules are reused while their sources stay the same, so that each task does not open a new connection.
        if self._remembered[0] != (request := (list(names), self._sources)):
            for name in names:
                importlib.import_module(name)
            self._remembered = request, {module: dict(vars(module)) for module in self.current.values()}
        else:
            for module, namespace in self._remembered[1].items():
                vars(module).clear()
                vars(module).update(namespace)
                self._install(module)
            self.has_run.update(self.current)
        return {module.__name__: namespace for module, namespace in self._remembered[1].items()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if source := self._sources.get(name):
            return _spec(name, source.file, source.folders, self)
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        found = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if found and isinstance(found.loader, SourceFileLoader) and is_own_path(name, found.loader.path):
            return _spec(name, found.origin, found.submodule_search_locations, self)
        return found

    def execute(self, module: ModuleType) -> None:
        """Run a module's source, and then give it the host's small values."""
        name, namespace, is_partial = module.__name__, vars(module), module.__name__ in self.current
        self.current[name] = module
        self.has_run.add(name)
        if not (file := namespace.get("__file__")):
            return
        source = self._sources.get(name)
        code = marshal.loads(source.code) if source else compile(self._read(file), file, "exec", dont_inherit=True)
        with self._undoing_registrations() if source and source.version else nullcontext():
            exec(code, namespace, _KeepingClasses(namespace) if is_partial else None)
        if source and source.values:
            for key, value in pickle.loads(source.values).items():
                if not _is_same(namespace.get(key), value):  # keep an equal value, which other objects may share
                    namespace[key] = value
        self.on_run(namespace)

    @contextmanager
    def _undoing_registrations(self) -> Iterator[None]:
        """Undo what running a module adds to the shipped lists, dicts and sets of other modules.

        The host has run that module already, so they hold its entries, and would otherwise get them twice.
        """
        shipped = (vars(module).values() for name, module in self.current.items() if name not in self.has_run)
        saved = [(each, each.copy()) for each in chain.from_iterable(shipped) if type(each) in (list, dict, set)]
        yield
        for container, contents in saved:
            if len(container) != len(contents):
                container.clear()
                (container.extend if type(container) is list else container.update)(contents)

    def _read(self, file: str) -> bytes:
        """Read the source of a module that was not shipped, because the host could not foresee its import."""
        with open(file, "rb") as opened:
            text, saved = opened.read(), os.fstat(opened.fileno()).st_mtime
        if self._submitted < saved <= time.time() and file.startswith(self._search_path):
            raise UsageError(f"{file} was saved while the job ran, so its tasks could differ. Run the job again")
        return text


def _is_same(one: object, other: object) -> bool:
    try:
        return pickle.dumps(one) == pickle.dumps(other)
    except Exception:
        return False


class _KeepingClasses(UserDict[str, Any]):
    """A module's globals while its source runs. A class that was shipped is not replaced by a second one."""

    def __init__(self, namespace: Namespace) -> None:
        self.data = namespace
        self._kept = {name for name, value in namespace.items() if isinstance(value, type)}

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._kept:
            self.data[name] = value


class _Loader(SourceFileLoader):
    """An ordinary loader, as `importlib.resources` and `inspect` expect, except that `modules` runs the code."""

    def __init__(self, name: str, file: str, modules: Modules) -> None:
        super().__init__(name, file)
        self._modules = modules

    def exec_module(self, module: ModuleType) -> None:
        self._modules.execute(module)


def _spec(name: str, file: str | None, folders: Any, modules: Modules | None = None) -> ModuleSpec:
    loader = _Loader(name, file or "", modules) if modules else SourceFileLoader(name, file) if file else None
    spec = ModuleSpec(name, loader, origin=file)
    spec.has_location, spec.submodule_search_locations = bool(file), None if folders is None else list(folders)
    return spec
