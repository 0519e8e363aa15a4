"""Sums up code and the values that it uses, in a way that another process repeats if nothing has changed.

A fingerprint is the hash of a pickle that is never loaded. It covers what a shipment would carry, but leaves out what
differs between runs of one program: line numbers, the order of sets, caches, and which equal strings are one object.
It adds what the code takes from outside: libraries' versions, the host's settings and environment variables.

A class may define `__fingerprint__(self)`, to return what counts about an instance in place of all its attributes.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import cloudpickle

from aiomr.shipping import rebuilding, shipper, sources, values
from aiomr.shipping.broadcasts import Broadcast
from aiomr.shipping.bytecode import Import, Uses
from aiomr.shipping.environment import HostEnvironment
from aiomr.shipping.modules import Namespace
from aiomr.shipping.needs import READS_GLOBALS, RUNS_A_QUERY, Binding, Call, Needs, names_in
from aiomr.shipping.obstacles import Obstacle
from aiomr.shipping.ownership import is_definition, is_own_namespace
from aiomr.shipping.packing import CodePickler, is_own
from aiomr.shipping.references import references
from aiomr.shipping.versions import library_versions

_NUMBERS = frozenset({int, float, bool, NoneType})
_LONG = 64  # a string or tuple of this length is hashed only once, however often it is met
_MOST_TEXTS = 1000
_READS_VARIABLES = {"environ", "environb", "getenv", "getenvb", "expandvars"}
_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_HASHES = {"hash", "__hash__"}
_ALWAYS_READ = re.compile(r"TZ|LANG|LANGUAGE|LC_\w+|PYTHONUTF8")
_INCIDENTAL = {"__firstlineno__", "__static_attributes__", "__slotnames__", "_value2member_map_"}  # of a class
_CODE_PARTS = [
    *("co_name", "co_flags", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_code", "co_consts"),
    *("co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
]


class Slow:
    """A fact that takes time to find. `find` is called by `Fingerprint.digest`, and what it returns counts."""

    def __init__(self, find: Callable[[], object]) -> None:
        self.find = find


class Fingerprint:
    """Takes `code` as it is now. `digest` may be slow, so it is called later, in a thread.

    Code that cannot be summed up gets a digest that nothing else has. `is_inline` says that the code will run in the
    host, where it can reach more than a shipment carries.
    """

    def __init__(self, code: object, *, is_inline: bool = False) -> None:
        self._is_inline = is_inline
        self._slow: list[Slow] = []
        self._libraries: set[str] = set()
        try:
            self._quick = self._take(code)
        except Exception:
            self._quick = uuid.uuid4().hex

    def digest(self) -> str:
        try:
            slow = [Fingerprint(each.find(), is_inline=self._is_inline).digest() for each in self._slow]
            facts = self._quick, slow, library_versions(self._libraries)
        except Exception:
            return uuid.uuid4().hex
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def _take(self, code: object) -> str:
        remade: list[Obstacle] = []
        pickler: _Hasher = shipper.pack(_Hasher, is_own, code, (), partial(shipper.replacement, remade))[0]
        needs = pickler.needs
        for each in remade:
            needs.run_in_worker(str(each.module))
        if needs.imports_by_name:  # the name may be in a variable
            for text in sorted(pickler.texts):
                if re.fullmatch(r"\w[\w.]*", text):
                    needs.add_source(text)
        run = sorted(needs.sources if needs.reaches_any_module else needs.sources.keys() & needs.sought)
        if self._is_inline and (remade or needs.names & READS_GLOBALS or not sys.modules.keys() >= set(run)):
            return uuid.uuid4().hex
        for name in run:
            source = needs.sources[name]
            needs.names |= _mentions(sources.uses_of_source(source.code))
            pickler.add((name, source.file, marshal.loads(source.code), source.values and pickle.loads(source.values)))
        pickler.add([(each.module, each.trail) for each in remade])
        pickler.add((sys.version, sys.flags.optimize, self._is_inline, _surroundings(needs.names, pickler.texts)))
        self._slow, self._libraries = pickler.slow, needs.libraries | (needs.sought - needs.sources.keys())
        return pickler.hash.hexdigest()


def digest_of_data(value: object) -> str:
    """Sum up a value alone, with nothing of its surroundings. This is many times quicker than a `Fingerprint`."""
    hasher = _Hasher(is_own, {})
    try:
        hasher.add(value)
    except Exception:
        return uuid.uuid4().hex
    return hasher.hash.hexdigest()


def _mentions(uses: Uses) -> set[str]:
    """Return the globals and attributes that code mentions, but "hash" only if it may be the built-in function."""
    return uses.names if ("hash",) in uses.globals else uses.names - {"hash"}


def _surroundings(names: set[str], texts: set[str]) -> object:
    """Return what code that mentions these names, and holds these strings, can learn from its process."""
    named = texts | names_in(texts) if names & _READS_VARIABLES else set()
    prefixes = tuple(text for text in named if len(text) > 2 and text.endswith("_"))  # as in f"APP_{name}"
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in named or name.startswith(prefixes) or _ALWAYS_READ.fullmatch(name)
    }
    return (
        HostEnvironment.capture().what_shapes_results(),
        sorted(variables.items()),
        list(sys.argv) if names & _READS_ARGUMENTS else None,
        # A partitioner that calls `hash` would send one key to two partitions, if two seeds' tasks were mixed.
        hash("seed") if names & _HASHES else None,
    )


class _StableNeeds(Needs):
    """Finds what a shipment needs, less whatever has no bearing on a result."""

    def __init__(self, is_copied: Callable[[Any], bool]) -> None:
        super().__init__(is_copied)
        self.names: set[str] = set()  # the globals and attributes that the code mentions
        self.libraries: set[str] = {"numpy", "pyarrow"}  # the names of modules; aiomr's own work rests on these two

    def calls_for(self, definition: FunctionType | type | ModuleType) -> list[Call]:
        kept = []
        for call in super().calls_for(definition):
            if call.function is rebuilding.ignore and call.arguments and type(call.arguments[0]) is ModuleType:
                self.libraries.add(call.arguments[0].__name__)  # it is listed only if it happens to be imported
            elif call.function is not rebuilding.prune:
                kept.append(call)
        return kept

    def _new_module(self, namespace: Namespace) -> Call:
        super()._new_module(namespace)
        if not is_own_namespace(namespace):
            self.libraries.add(str(namespace.get("__name__")))
        return Call(rebuilding.ignore, namespace.get("__name__"), namespace.get("__file__"))

    def _add(self, binding: Binding, setter: Callable[..., Any], *target: Any, is_partial: bool = False) -> None:
        owner, name, value = binding
        if isinstance(owner, type):
            is_made_up = name == "__doc__" and str(value).startswith(f"{owner.__name__}(")  # a dataclass's holds reprs
            if is_made_up or name in _INCIDENTAL or (name == "__annotations__" and not value):
                return
        super()._add(binding, setter, *target, is_partial=is_partial)

    def _rank(self, data: object) -> int:
        return 0

    def _add_function(self, function: FunctionType) -> None:
        hashes = self.names & _HASHES
        super()._add_function(function)
        if function.__name__ == "__hash__":  # it serves sets and dicts, which work alike with any seed
            self.names -= _HASHES - hashes

    def _add_uses(self, uses: Uses, namespace: Namespace, variables: Namespace) -> None:
        super()._add_uses(uses, namespace, variables)
        self.names |= _mentions(uses)
        if "__doc__" in uses.names:
            self._calls.code.append(Call(rebuilding.ignore, namespace.get("__doc__")))
        if uses.names & RUNS_A_QUERY:  # inline, a query can read a script's globals too
            for name in sorted(names_in(uses.texts) & namespace.keys()):
                if not is_definition(namespace[name]) and _is_data(namespace[name]):
                    self._add_global(namespace, (name,))

    def _add_import(self, statement: Import, package: str | None) -> None:
        super()._add_import(statement, package)
        self.libraries.update(sources.modules_named(statement, package))


def _is_data(value: object) -> bool:
    """Whether a query could take it as a value or a table. A script's other globals may well not be picklable."""
    kind = type(value)
    return kind.__module__.partition(".")[0] in ("builtins", "datetime", "numpy", "pandas", "polars", "pyarrow")


class _Hasher(CodePickler):
    """Pickles into a hash."""

    needs: _StableNeeds

    def __init__(self, is_copied: Callable[[Any], bool], replacements: Mapping[int, Callable[[Any], Any]]) -> None:
        super().__init__(is_copied, replacements)
        self.hash = hashlib.sha256()
        cloudpickle.Pickler.__init__(self, SimpleNamespace(write=self.hash.update))
        self.fast = True  # pickle's own memo tells equal strings apart, so `persistent_id` keeps one instead
        self.needs = _StableNeeds(is_copied)
        self.slow: list[Slow] = []
        self.texts: set[str] = set()  # the first strings met, and every one that names an environment variable
        self._variables = set(os.environ)
        self._met: dict[int, tuple[object, object]] = {}  # by id: each object, and what stands for it from now on

    def pack(self, code: object) -> bytes:
        self.add(code)
        return b""

    def add(self, value: object) -> None:
        pickle.Pickler.dump(self, value)

    def persistent_id(self, obj: Any) -> Any:
        """Return what to pickle in an object's place, or None for the object itself. Pickle asks this of every one."""
        if (kind := type(obj)) in _NUMBERS:
            return None
        if kind is str and (obj in self._variables or len(self.texts) < _MOST_TEXTS):
            self.texts.add(obj)
        if (kind is str or kind is tuple or kind is bytes) and len(obj) < _LONG:
            return None
        if met := self._met.get(id(obj)):
            return met[1]
        if kind is str or kind is bytes:
            data = obj.encode(errors="surrogatepass") if kind is str else obj
            self._met[id(obj)] = obj, (summary := kind.__name__ + hashlib.sha256(data).hexdigest())
            return summary
        if kind is CodeType:
            return "code", *(getattr(obj, part) for part in _CODE_PARTS)
        if kind is not frozenset or len(obj) >= _LONG:
            self._met[id(obj)] = obj, len(self._met)
        if kind is set or kind is frozenset:
            is_plain = set(map(type, obj)) in ({str}, {bytes}, {int})
            return kind.__name__, sorted(obj, key=None if is_plain else _place_in_set)
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Slow:
            self.slow.append(obj)
            return Slow, ()
        if obj is os.environ or obj is os.getenv:
            self.needs.names.add("environ")
        elif obj is hash:
            self.needs.names.add("hash")
        elif kind is BuiltinFunctionType and obj.__module__:
            self.needs.libraries.add(obj.__module__)
        elif kind not in self._plain and not is_definition(obj) and hasattr(kind, "__fingerprint__"):
            return rebuilding.ignore, (kind, obj.__fingerprint__())
        return super().reducer_override(obj)

    def reference(self, obj: Any) -> Any:
        self.needs.libraries.add(obj.__name__ if isinstance(obj, ModuleType) else str(obj.__module__))
        return super().reference(obj)

    def definition(self, obj: Any) -> Any:
        make, arguments, *rest = super().definition(obj)  # a class's arguments hold its token, which saved data uses
        return make, (obj.__code__, *arguments[1:]) if isinstance(obj, FunctionType) else arguments, *rest

    def broadcast(self, broadcast: Broadcast[Any]) -> Any:
        is_small = broadcast.pickle_if_small()
        return Broadcast, (broadcast.value if is_small else Slow(lambda: broadcast.value),)


def _place_in_set(obj: Any, depth: int = 4) -> str:
    """Return what to sort a set's member by. A tie can only make two fingerprints differ, and never agree."""
    kind = type(obj)
    if is_definition(obj):
        token = values.token_of(obj) if isinstance(obj, type) and is_own(obj) else ""
        return f"{getattr(obj, '__module__', '')} {getattr(obj, '__qualname__', obj.__name__)} {token}"
    if not depth or kind is Broadcast:
        return kind.__name__
    if isinstance(obj, set | frozenset):
        return str(sorted(_place_in_set(each, depth - 1) for each in obj))
    if isinstance(obj, tuple | list | dict) or is_own(kind):
        return kind.__name__ + str([_place_in_set(each, depth - 1) for each in references(obj).values()][:_LONG])
    return repr(obj)
