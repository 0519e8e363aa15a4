"""Works out all that a function, class or module needs in a worker.

The answer is a list of calls, such as "set this global to that value". They are pickled into the shipment, and so run
when a worker loads it.
"""

from __future__ import annotations

import abc
import gc
import importlib
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

from aiomr.shipping import rebuilding, shipment, sources
from aiomr.shipping.bytecode import DottedName, Import, Uses, uses_of
from aiomr.shipping.modules import Namespace
from aiomr.shipping.ownership import (
    can_be_run_again,
    globals_of,
    is_definition,
    is_imported,
    is_named,
    is_own_module,
    is_own_namespace,
)
from aiomr.shipping.references import closure_of
from aiomr.shipping.values import CACHED_FUNCTION

SCALARS = (str, bytes, int, float, bool, NoneType)
# For each type that wraps functions, the attributes that hold them.
_WRAPPED = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    CACHED_FUNCTION: ("__wrapped__",),
}
_MOST_LOOKED_AT = 500  # how many objects inside one value are inspected
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__package__", "__path__", "__doc__")
_NOT_COPIED = {*_MODULE_ATTRIBUTES, "__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__"}
# Code that mentions one of these names can use more than its bytecode shows.
READS_GLOBALS = {"globals", "eval", "exec", "modules"}  # any of its globals
RUNS_A_QUERY = {"query", "sql", "execute"}  # the globals that its strings name, as in pandas and DuckDB
_IMPORTS_BY_NAME = {"import_module", "__import__"}  # any module
_LOADS_PICKLES = {"pickle", "cloudpickle", "dill", "joblib"}  # any module
# A library's function with a name like these is taken to change that library for good.
_ALTERS = re.compile(r"set(?!diff|xor|attr|default$|$)|(un)?register|install|patch|add(_(?!checked)|[A-Z]|audithook)")


class Call:
    """A function call that is made when the pickle that holds it is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Binding(NamedTuple):
    """A global, attribute or variable whose value travels."""

    owner: Any  # a class, a function, or the globals of a module
    name: str
    value: Any


@dataclass
class _Calls:
    """The calls for one definition. Code is loaded before data, as loading an instance may call its class's methods."""

    code: list[Call] = field(default_factory=list)
    data: list[tuple[tuple[int, bool], Call]] = field(default_factory=list)  # each with its sort key
    pending: deque[Any] = field(default_factory=deque)  # definitions whose own needs have yet to be added


class Needs:
    """Collects what one shipment needs. `is_copied` says whether a definition is copied, or only referred to."""

    def __init__(self, is_copied: Callable[[Any], bool]) -> None:
        self.bindings: list[Binding] = []
        self.classes: set[type] = set()
        self.sources: dict[str, sources.ModuleSource] = {}
        self.to_run: dict[str, None] = {}  # an ordered set of the modules whose source a worker must run
        self.assigned: set[str] = set()  # the names of the globals and attributes that the code assigns
        self.alters_libraries = False
        self._is_copied = is_copied
        self._modules: dict[int, tuple[Namespace, Call]] = {}  # by id; holding the namespace stops the id's reuse
        self._seen: dict[int, object] = {}
        self.sought: set[str] = set()  # the modules that a worker is known to import, its libraries too
        self.imports_by_name = self.reaches_any_module = False
        self._wants_subclasses = False
        self._with_subclasses: set[type] = set()
        self._calls = _Calls()

    def calls_for(self, definition: FunctionType | type | ModuleType) -> list[Call]:
        """Return the calls that fill in a definition and all that it uses, apart from any that were returned before."""
        self._calls = calls = _Calls()
        self._discover(definition)
        while calls.pending:  # a queue, because a long chain of functions would exceed the recursion limit
            found = calls.pending.popleft()
            if isinstance(found, ModuleType):
                self._add_whole(vars(found))
            elif isinstance(found, type):
                self._add_class(found)
            else:
                self._add_function(found)
            if self._wants_subclasses and not calls.pending:
                self._add_subclasses()
        # Among equal ranks, the value that was found last is loaded first: the others are likely to depend on it.
        calls.data.reverse()
        return calls.code + [call for _, call in sorted(calls.data, key=itemgetter(0))]

    def module_for(self, namespace: Namespace) -> Call:
        """Return the call that gives this module in a worker. A module of the user's starts with no globals."""
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = namespace, self._new_module(namespace)
        return self._modules[id(namespace)][1]

    def _new_module(self, namespace: Namespace) -> Call:
        name = str(namespace.get("__name__"))
        if not is_own_namespace(namespace):
            return Call(importlib.import_module, name)
        attributes = {key: namespace[key] for key in _MODULE_ATTRIBUTES if key in namespace}
        if "__path__" in attributes:
            attributes["__path__"] = list(attributes["__path__"])
        names = list(namespace) if can_be_run_again(namespace) else None
        if names:
            self._add_spare_source(name)
        made = Call(shipment.module, attributes, names, is_imported(namespace))
        if is_imported(namespace) and (package := globals_of(name.rpartition(".")[0])):
            return Call(rebuilding.last, self.module_for(package), made)
        return made

    def _discover(self, value: Any) -> bool:
        """Queue any of the user's definitions that the value is or wraps. Return whether it can be loaded as code."""
        if type(value) in _WRAPPED:
            for name in _WRAPPED[type(value)]:
                self._discover(getattr(value, name))
        elif not is_definition(value):
            return type(value) in SCALARS
        elif id(value) not in self._seen and self._is_copied(value):
            self._seen[id(value)] = value
            self._calls.pending.append(value)
        return True

    def _add(self, binding: Binding, setter: Callable[..., Any], *target: Any, is_partial: bool = False) -> None:
        """Add the call `setter(*target, value)`. With `is_partial`, the value is a module that is only partly used."""
        if is_partial:
            self._calls.code.append(Call(setter, *target, self.module_for(vars(binding.value))))
            return
        self.bindings.append(binding)
        call = Call(setter, *target, binding.value)
        if self._discover(binding.value):
            self._calls.code.append(call)
        else:
            call = Call(rebuilding.last, Call(shipment.note_loading, _label(binding)), call)
            self._calls.data.append(((self._rank(binding.value), not binding.name.startswith("__")), call))

    def _rank(self, data: object) -> int:
        """Return a value's place in the order of loading.

        It is 0 if the value holds no instance of the user's classes, 2 if it does, and 1 if it is too large to tell.
        Instances come last, because loading one can run the user's code, which may read other values.
        """
        held, kinds = [data], set[type]()
        for each in held:
            if not is_definition(each):
                kinds.add(type(each))
                held += gc.get_referents(each)[:_MOST_LOOKED_AT]
            if len(held) > _MOST_LOOKED_AT:
                kinds.update(map(type, held))
                break
        return 2 if any(map(self._is_copied, kinds)) else int(len(held) > _MOST_LOOKED_AT)

    # Modules

    def _add_global(self, namespace: Namespace, path: DottedName) -> None:
        name = path[0] if path[0] in namespace else "__getattr__"
        if name in namespace and name not in _NOT_COPIED:
            binding = Binding(namespace, name, namespace[name])
            is_partial = self._add_attributes(binding.value, [path[1:]])
            self._add(binding, shipment.set_global, self.module_for(namespace), name, is_partial=is_partial)

    def _add_attributes(self, value: Any, paths: list[DottedName]) -> bool:
        """If the value is a module that is used only through these attributes, add them.

        Return whether it is the user's module, of which nothing else then has to be copied.
        """
        if not issubclass(type(value), ModuleType) or not all(paths):
            return False
        for path in paths:
            if self._is_copied(value):
                self._add_global(vars(value), path)
            elif issubclass(type(inner := vars(value).get(path[0])), ModuleType):  # a submodule has to be imported too
                self._calls.code.append(Call(rebuilding.ignore, inner))
                self._add_attributes(inner, [path[1:]])
        return self._is_copied(value)

    def _add_whole(self, namespace: Namespace) -> None:
        for name in list(namespace):
            self._add_global(namespace, (name,))

    def _add_name(self, definition: Any) -> None:
        """Keep a definition's name in its module, where pickle and `multiprocessing` look for it."""
        if is_own_module(definition.__module__) and is_named(definition):
            self._add_global(vars(sys.modules[definition.__module__]), (definition.__qualname__.partition(".")[0],))

    def _add_import(self, statement: Import, package: str | None) -> None:
        """Add what an import inside a function needs: the host's module if it has one, and otherwise the source."""
        names = sources.modules_named(statement, package)
        for name in names:
            if name not in sys.modules:
                self.add_source(name)
            elif self._is_copied(module := sys.modules[name]):
                self._calls.code.append(self.module_for(vars(module)))
                if name == names[-1 - len(statement.names)] and statement.names and "*" not in statement.names:
                    for each in statement.names:
                        self._add_global(vars(module), (each,))
                elif not statement.names or name == names[-2]:
                    self._discover(module)

    def add_source(self, name: str) -> None:
        """Send the source of one of the user's modules, and provide for all that it imports."""
        if name in self.sought:
            return
        self.sought.add(name)
        self._add_spare_source(name)
        if (source := self.sources.get(name)) is None:
            return
        package = name if source.folders is not None else name.rpartition(".")[0]
        self.add_source(name.rpartition(".")[0] or name)
        for statement in sorted(sources.uses_of_source(source.code).imports):
            if name not in sys.modules:
                self._add_import(statement, package)
                continue
            for each in sources.modules_named(statement, package):
                self.add_source(each)

    def add_all_sources(self) -> None:
        for name in sources.all_own_modules():
            self._add_spare_source(name)

    def _add_spare_source(self, name: str) -> None:
        """Send a module's source in case the job reaches into it in a way that its bytecode does not show."""
        if name not in self.sources and (source := sources.read_source(name)):
            found = list(globals_of(name).items())
            plain = {key: value for key, value in found if key[:2] != "__" and _is_small_and_plain(value)}
            self.sources[name] = source._replace(values=pickle.dumps(plain))

    def run_in_worker(self, name: str) -> None:
        self.to_run[name] = None
        self.add_source(name)

    # Functions

    def _add_function(self, function: FunctionType) -> None:
        uses = uses_of(function.__code__)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes["__annotations__"] = _annotations(function)
        for name, value in [*filter(itemgetter(1), attributes.items()), *vars(function).items()]:
            self._add(Binding(function, name, value), setattr, function, name)
        variables = {}
        for name, cell, value in closure_of(function):
            variables[name] = value
            is_partial = self._add_attributes(value, [path[1:] for path in uses.variables if path[0] == name])
            self._add(Binding(function, name, value), setattr, cell, "cell_contents", is_partial=is_partial)
        self._add_name(function)
        if is_own_namespace(function.__globals__):  # a wrapper that a library made uses that library's globals
            self._add_uses(uses, function.__globals__, variables)
            self._add_annotated(function, function.__globals__)

    def _add_uses(self, uses: Uses, namespace: Namespace, variables: Namespace) -> None:
        for path in sorted(uses.globals):
            self._add_global(namespace, path)
        for statement in sorted(uses.imports):
            self._add_import(statement, namespace.get("__package__"))
        if uses.names & READS_GLOBALS and can_be_run_again(namespace):
            self._discover(sys.modules[namespace["__name__"]])
        if uses.names & RUNS_A_QUERY and can_be_run_again(namespace):
            for name in sorted(names_in(uses.texts) & namespace.keys()):
                self._add_global(namespace, (name,))
        if uses.names & (_IMPORTS_BY_NAME | _LOADS_PICKLES | {"modules"}):
            self.reaches_any_module = True
            self.add_all_sources()
        if uses.names & _IMPORTS_BY_NAME:
            self.imports_by_name = True
            for text in sorted(uses.texts):
                if re.fullmatch(r"\w[\w.]*", text):
                    self._add_import(Import(text, ()), None)
        self._wants_subclasses |= "__subclasses__" in uses.names
        self.assigned.update(path[-1] for path in uses.assigned)
        self.alters_libraries |= self._alters_a_library(uses, namespace, variables)

    def _alters_a_library(self, uses: Uses, namespace: Namespace, variables: Namespace) -> bool:
        """Whether the code seems to assign to a library's attribute, or to call a function such as `set_option`."""
        for path in uses.globals | uses.variables:
            root = variables.get(path[0], namespace.get(path[0]))
            if path[0] in uses.imported_as or (is_definition(root) and not self._is_copied(root)):
                is_module = path[0] in uses.imported_as or isinstance(root, ModuleType)
                if (
                    (len(path) > 1 and path in uses.assigned)
                    or (bool(_ALTERS.match(path[-1])) and (is_module or len(path) == 1))
                    or (is_module and len(path) == 1 and "setattr" in uses.names)
                ):
                    return True
        return False

    # Classes

    def _add_subclasses(self) -> None:
        """Add each class's subclasses. They are made first, so that `__subclasses__()` has the host's order."""
        for cls in sorted(self.classes - self._with_subclasses, key=_full_name):
            self._with_subclasses.add(cls)
            subclasses: list[type] = type.__subclasses__(cls)
            self._calls.code.insert(0, Call(rebuilding.ignore, *subclasses))
            for subclass in subclasses:
                self._discover(subclass)

    def _add_class(self, cls: type) -> None:
        self.classes.add(cls)
        for other in (type(cls), *cls.__bases__):
            self._discover(other)
        self._calls.code.append(Call(rebuilding.ignore, cls))
        self._add_name(cls)
        attributes = dict(_attributes(cls))
        namespace = globals_of(cls.__module__)
        if rebuilding.has_foreign_metaclass(cls, self._is_copied) and can_be_run_again(namespace) and is_named(cls):
            # Only its class statement can build such a class. Its methods and plain values still come from the host.
            self.run_in_worker(cls.__module__)
            attributes = {
                name: value
                for name, value in attributes.items()
                if _is_method_in(namespace, value) or (name[0] != "_" and _is_small_and_plain(value))
            }
        else:
            self._calls.code.append(Call(rebuilding.prune, cls, list(vars(cls))))
        for name, value in attributes.items():
            self._add(Binding(cls, name, value), shipment.set_attribute, cls, name)
        if isinstance(cls, abc.ABCMeta):
            # Python has no public way to list these. tests/shipping/test_internals.py pins the private one.
            registered = [virtual() for virtual in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
            for each in sorted(filter(None, registered), key=_full_name):
                self._calls.code.append(Call(abc.ABCMeta.register, cls, each))
        if namespace and is_own_namespace(namespace):
            self._add_annotated(cls, namespace)

    def _add_annotated(self, definition: Any, namespace: Namespace) -> None:
        """Add the globals that `typing.get_type_hints` would look up."""
        for name in sorted(names_in(_annotations(definition).values()) & namespace.keys()):
            self._add_global(namespace, (name,))


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_method_in(namespace: Namespace, value: Any) -> bool:
    if type(value) in _WRAPPED:
        return _is_method_in(namespace, getattr(value, _WRAPPED[type(value)][0]))
    return type(value) is FunctionType and value.__globals__ is namespace


def _label(binding: Binding) -> str:
    owner = binding.owner.get("__name__") if isinstance(binding.owner, dict) else binding.owner.__qualname__
    return f"{owner}.{binding.name}"


def _is_small_and_plain(value: object) -> bool:
    """Whether the value is a scalar, a path, or a small built-in container of such values."""
    held: list[Any] = [value]
    for each in held:
        if type(each) in (list, tuple, set, frozenset, dict) and len(each) + len(held) < _MOST_LOOKED_AT:
            held += [*each, *each.values()] if type(each) is dict else each
        elif type(each) not in SCALARS and not isinstance(each, PurePath):
            return False
    return True


def _annotations(definition: Any) -> dict[str, Any]:
    if isinstance(definition, type) and sys.version_info < (3, 14):
        return dict(vars(definition).get("__annotations__", {}))
    try:
        return dict(definition.__annotations__)
    except NameError:  # from Python 3.14 they are evaluated only now
        return {}


def _attributes(cls: type) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(cls).items()):
        if name not in rebuilding.MADE_WITH_THE_CLASS and not rebuilding.is_slot(cls, value):
            yield name, value
    if "__annotate_func__" in vars(cls):
        yield "__annotations__", _annotations(cls)


def names_in(texts: Iterable[Any]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(each for each in texts if isinstance(each, str))))
