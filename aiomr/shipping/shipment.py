"""A shipment is the user's code and the values that it uses, pickled. This module defines one, and loads it."""

from __future__ import annotations

import builtins
import pickle
import sys
import threading
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from aiomr.errors import UsageError
from aiomr.shipping import rebuilding, values
from aiomr.shipping.generators import GeneratorCopy, is_generator_type
from aiomr.shipping.library_globals import library_global
from aiomr.shipping.modules import Modules, Namespace
from aiomr.shipping.ownership import find_by_name
from aiomr.shipping.references import Reference, follow
from aiomr.shipping.sources import ModuleSource


class Remade(NamedTuple):
    """An object that cannot be copied, and where it is found once its module has been run."""

    module: str
    trail: tuple[Reference, ...]
    kind: str  # the name of its type
    is_lazy: bool  # the job's own code assigns it, so it may still be None when the module has been run


@dataclass
class Shipment:
    pickled: bytes = b""
    sources: dict[str, ModuleSource] = field(default_factory=dict)
    to_run: list[str] = field(default_factory=list)  # modules whose source must be run before `pickled` is loaded
    remade: list[Remade] = field(default_factory=list)
    alters_libraries: bool = False  # its code changes something in a library, which a worker cannot undo
    shared: list[Any] = field(default_factory=list)  # within one process: the objects that are not copied


class Loader:
    """Loads the shipments of one attempt. If two set the same name the first wins, since it was made at `submit`."""

    def __init__(self, modules: Modules | None) -> None:
        self.generators: list[GeneratorCopy] = []
        self._modules = modules  # None within the host, whose modules and classes must stay as they are
        self._held: list[Any] = []  # keeps classes alive, because data names them by tokens, which are weak
        self._filled: set[tuple[int, str]] = set()  # what earlier shipments have set, as (id of the owner, name)
        self._filling: set[tuple[int, str]] = set()  # the same, including the shipment that is being loaded
        self._stand_ins: list[Any] = []
        self._loading = ""  # the name of the value that is being loaded, for the error message
        self._task: str | None = None  # set by `diverge`
        if modules:
            modules.on_run = self._add_generators

    def load(self, shipment: Shipment) -> Any:
        self._stand_ins = shipment.shared
        if self._modules:
            self._modules.add_sources(shipment.sources)
            made = self._modules.run(shipment.to_run) if shipment.to_run else {}
            self._stand_ins = [_find_remade(each, made[each.module]) for each in shipment.remade]
        previous = _loader.set(self)
        try:
            code, generators = pickle.loads(shipment.pickled)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"{self._loading or 'the job'} was pickled, but cannot be loaded in a worker ({error!r}). "
                "Create that object inside the function that uses it, or in a setup() method"
            ) from error
        finally:
            _loader.reset(previous)
        for wanted, found in zip(shipment.remade, self._stand_ins):
            if type(found) is _Absent and wanted.trail[1:] and wanted.trail[-1].kind == "item":
                # Drop the entry from a dict that caches connections, so that the user's code makes a new one.
                cache = follow(vars(sys.modules[wanted.module]), wanted.trail[:-1], None)
                if isinstance(cache, dict):
                    cache.pop(wanted.trail[-1].name, None)
        self._filled |= self._filling
        self._held.append(code)
        self.generators += map(GeneratorCopy, generators)
        return code

    def diverge(self, task: str) -> None:
        """Give each of the user's random generators a stream of this task's own."""
        self._task = task
        for generator in self.generators:
            generator.diverge(task)

    def _add_generators(self, namespace: Namespace) -> None:
        """Take on the random generators of a module whose source has been run, so that they too differ by task."""
        for value in namespace.values():
            if is_generator_type(type(value)) and not library_global(value):
                self.generators.append(GeneratorCopy(value))
                if self._task:
                    self.generators[-1].diverge(self._task)


_loader: ContextVar[Loader] = ContextVar("loader")


def _find_remade(wanted: Remade, namespace: Namespace) -> Any:
    found = follow(namespace, wanted.trail, missing=_Absent)
    if type(found).__qualname__ == wanted.kind or (wanted.is_lazy and found is not _Absent):
        return found
    return _Absent(
        f"{wanted.module}.{'.'.join(str(step.name) for step in wanted.trail)} is a {wanted.kind}, which cannot be sent "
        f"to a worker, and importing {wanted.module} does not make one. Create it inside the function that uses it, "
        "or in a setup() method"
    )


class _Absent:
    """Stands in for an object that could not be shipped. It raises only when used, as the job may never touch it."""

    _problem: str

    def __init__(self, problem: str) -> None:
        object.__setattr__(self, "_problem", problem)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(self._problem)

    __getattr__ = __setattr__ = __call__ = __bool__ = __iter__ = __next__ = __len__ = __getitem__ = _refuse
    __enter__ = __exit__ = __aenter__ = __aexit__ = __contains__ = __setitem__ = _refuse


# A shipment's pickle calls the functions below.


def note_loading(name: str) -> None:
    _loader.get()._loading = name


def stand_in(number: int) -> Any:
    """Return an object that was not pickled: one that its module has made again, or one shared with the host."""
    return _loader.get()._stand_ins[number]


def holder(number: int, cls: type) -> Any:
    """Return the instance that its module has made again, or an empty one if the module made none."""
    return found if type(found := stand_in(number)) is cls else object.__new__(cls)


def new_lock(kind: str) -> Any:
    return {"lock": threading.Lock, "RLock": threading.RLock, "_local": threading.local}[kind]()


def module(attributes: Namespace, names: Collection[str] | None, is_imported: bool) -> ModuleType:
    if is_imported and (modules := _loader.get()._modules):
        return modules.partial(attributes, names)
    vars(made := ModuleType("")).update(attributes, __builtins__=vars(builtins))
    return made


def class_for(token: str, metaclass: type, name: str, bases: tuple[type, ...], body: Namespace) -> type:
    """Return the worker's class for a token.

    That is the one that its module's source made, if the source was run. Otherwise it is the copy from an earlier
    attempt, or a new, empty class.
    """
    modules = _loader.get()._modules
    found = None
    if modules and body["__module__"] in modules.has_run:
        found = find_by_name(sys.modules[body["__module__"]], body["__qualname__"])
    if not isinstance(found, type) or values.token_of(found) not in (None, token):
        found = values.classes.get(token)
        if found is None or found.__bases__ != bases:
            found = rebuilding.new_class(metaclass, name, bases, body)
    values.register(token, found)
    return found


def _is_first(owner: object, name: str) -> bool:
    """Note that this shipment sets a name, and return whether no earlier shipment has."""
    loader = _loader.get()
    loader._filling.add((id(owner), name))
    loader._held.append(owner)
    return (id(owner), name) not in loader._filled


def set_global(owner: ModuleType, name: str, value: object) -> None:
    if _is_first(owner, name):
        vars(owner)[name] = value


def set_attribute(cls: type, name: str, value: object) -> None:
    if _is_first(cls, name):
        type.__setattr__(cls, name, value)
