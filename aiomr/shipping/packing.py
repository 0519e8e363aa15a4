"""The pickler that copies the user's functions, classes and modules, along with the values that they use."""

from __future__ import annotations

import enum
import functools
import io
import marshal
import pickle
import typing
import weakref
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from aiomr.shipping import rebuilding, shipment, values
from aiomr.shipping.broadcasts import Broadcast
from aiomr.shipping.generators import is_generator_type
from aiomr.shipping.library_globals import is_sentinel, library_global
from aiomr.shipping.needs import Call, Needs
from aiomr.shipping.ownership import (
    is_definition,
    is_library_definition,
    is_own_module,
    is_own_namespace,
    is_written_in_python,
)
from aiomr.shipping.references import slots_of

_IN_THE_BODY = ("__slots__", "__orig_bases__")  # these attributes must be there when a class is made


def is_own(definition: Any) -> bool:
    """Whether a function, class or module has to be copied, because a worker cannot import it from a library."""
    if isinstance(definition, ModuleType):
        return is_own_namespace(vars(definition))
    if isinstance(definition, FunctionType) and definition.__module__ != definition.__globals__.get("__name__"):
        # The user's wrapper can take both the name and the place of a library's function.
        return is_own_module(definition.__globals__.get("__name__")) or not is_library_definition(definition)
    return not is_library_definition(definition)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one shipment.

    `is_copied` says whether a definition is copied or only referred to. `replacements` maps the id of each object
    that cannot be pickled to a function, which takes this pickler and returns a reduction to use in its place.
    """

    def __init__(self, is_copied: Callable[[Any], bool], replacements: Mapping[int, Callable[[Any], Any]]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.needs = Needs(is_copied)
        self.generators: list[Any] = []
        self._is_copied, self._replacements = is_copied, replacements
        self._plain: set[type] = {Call}  # types whose instances pickle in the ordinary way

    def pack(self, code: object) -> bytes:
        # Pickling `code` fills the list of generators, so that is complete when the pickler reaches it.
        pickle.Pickler.dump(self, (code, self.generators))
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._replacements:
            return self._replacements[id(obj)](self)
        if (kind := type(obj)) in self._plain:
            return NotImplemented
        if is_definition(obj):
            return self.definition(obj) if self._is_copied(obj) else self.reference(obj)
        if reduce := _REDUCERS.get(kind):
            return reduce(obj)
        return self._instance(obj, kind)

    def reference(self, obj: Any) -> Any:
        """Reduce a definition that is not copied."""
        return super().reducer_override(obj)

    def definition(self, obj: Any) -> Any:
        """Reduce a definition to an empty one, followed by the calls that fill it in."""
        empty: tuple[Any, Any]
        if isinstance(obj, ModuleType):
            empty = rebuilding.last, (self.needs.module_for(vars(obj)),)
        elif isinstance(obj, type):
            body = {name: vars(obj)[name] for name in _IN_THE_BODY if name in vars(obj)}
            body |= {"__module__": obj.__module__, "__qualname__": obj.__qualname__}
            empty = shipment.class_for, (values.token_of(obj), type(obj), obj.__name__, obj.__bases__, body)
        else:
            empty = (
                rebuilding.new_function,
                (marshal.dumps(obj.__code__), self.needs.module_for(obj.__globals__), obj.__closure__),
            )
        # The calls may refer back to this definition, so they are worked out only once the pickler has memoised it.
        return *empty, _Later(functools.partial(self.needs.calls_for, obj)), None, None, rebuilding.ignore

    def broadcast(self, broadcast: Broadcast[Any]) -> Any:
        """Reduce a broadcast to its handle, followed by the user's definitions that its value refers to."""
        broadcast.pickle_if_small()
        return *broadcast.__reduce__(), broadcast.needs, None, None, rebuilding.ignore

    def _instance(self, obj: Any, kind: Any) -> Any:
        if kind is Broadcast:
            return self.broadcast(obj)
        if issubclass(kind, enum.Enum):
            return _member(obj) if self._is_copied(kind) else NotImplemented
        if is_generator_type(kind) or is_sentinel(obj):
            if found := library_global(obj):
                return getattr, found
            if is_generator_type(kind):
                self.generators.append(obj)
        if kind in self.dispatch_table:
            self._plain.add(kind)
        elif kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
            reduction = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            # A string names a global, which the worker's partial copy of the user's module may lack.
            is_own_name = isinstance(reduction, str) and is_own_module(getattr(obj, "__module__", None))
            return _plain_copy(obj) if is_own_name else reduction
        elif _would_trip_pickle(kind):
            return _plain_copy(obj)
        return NotImplemented


class _Later:
    """A list of calls that is made only when the pickler reaches it."""

    def __init__(self, make: Callable[[], list[Call]]) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilding.ignore, tuple(self._make())


def _would_trip_pickle(kind: Any) -> bool:
    """Whether pickle would call a `__new__` or a `__getattr__` that does not expect an instance with no attributes."""
    hooks = ("__setstate__", "__getnewargs__", "__getnewargs_ex__")
    return (
        (hasattr(kind, "__getattr__") or (isinstance(kind.__new__, FunctionType) and not slots_of(kind)))
        and kind.__getstate__ is object.__getstate__
        and not any(getattr(kind, hook, None) for hook in hooks)
        and all(map(is_written_in_python, kind.__mro__[:-1]))
    )


def _plain_copy(obj: Any) -> Any:
    """Copy an instance's attributes without running any of its code."""
    kind = type(obj)
    if not all(map(is_written_in_python, kind.__mro__[:-1])) or slots_of(kind) or not kind.__dictoffset__:
        raise pickle.PicklingError(f"a pickled {kind.__name__} could not be loaded")
    return rebuilding.with_attributes(object.__new__, (kind,), vars(obj))


def _member(member: Any) -> Any:
    """Reduce an Enum's member. Pickle would look it up by value, in a class that is still empty at that point."""
    plain_type, arguments = member._member_type_, ()
    if hasattr(plain_type, "__getnewargs__"):
        arguments = plain_type.__getnewargs__(member)
    elif plain_type.__new__ is not object.__new__:
        arguments = plain_type.__reduce__(member)[1]
    made = type(member), member._name_, member._value_, plain_type, arguments
    return rebuilding.with_attributes(rebuilding.member, made, vars(member))


def _cached_function(cached: Any) -> Any:
    if is_library_definition(cached):
        return NotImplemented
    attributes = {
        name: value for name, value in vars(cached).items() if name not in ("cache_parameters", "__annotate__")
    }
    return rebuilding.with_attributes(rebuilding.cached, (cached.__wrapped__, cached.cache_parameters()), attributes)


def _type_variable(variable: Any) -> Any:
    if not is_own_module(variable.__module__) and variable.__module__ != "typing":
        return NotImplemented
    return type(variable), (variable.__name__, *getattr(variable, "__constraints__", ()))


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    CellType: lambda _: (rebuilding.new_cell, ()),  # functions that share a variable go on sharing it
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    values.CACHED_FUNCTION: _cached_function,
    functools.cached_property: lambda it: (functools.cached_property, (it.func,), {"attrname": it.attrname}),
    weakref.ref: lambda ref: (weakref.ref, (ref() or set(),)),
    weakref.WeakKeyDictionary: lambda table: (weakref.WeakKeyDictionary, (dict(table),)),
    weakref.WeakValueDictionary: lambda table: (weakref.WeakValueDictionary, (dict(table),)),
    **dict.fromkeys((typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple), _type_variable),
}


class InlinePickler(CodePickler):
    """Pickles a copy for the inline back end. Whatever it does not copy is shared, through the list `shared`."""

    def __init__(self, is_copied: Callable[[Any], bool], replacements: Mapping[int, Callable[[Any], Any]]) -> None:
        super().__init__(is_copied, replacements)
        self.shared: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is BuiltinMethodType and isinstance(obj.__self__, list | dict | set):  # such as `seen.append`
            return self.share(obj)
        return super().reducer_override(obj)

    def reference(self, obj: Any) -> Any:
        return self.share(obj) if is_own(obj) else super().reference(obj)

    def broadcast(self, broadcast: Broadcast[Any]) -> Any:
        return self.share(broadcast)

    def share(self, obj: Any) -> Any:
        self.shared.append(obj)
        return shipment.stand_in, (len(self.shared) - 1,)
