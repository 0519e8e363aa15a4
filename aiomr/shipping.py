"""Pickle code and data so that a class is the same class in every process.

Code travels by value, with `ship`. Data names a class that cannot be imported by a token, with `Freezer`.
Carrying the class inside each value would be slow, and loading such a value in the host would overwrite the
methods of the user's own class with copies.
"""

from __future__ import annotations

import inspect
import io
import marshal
import os
import pickle
import sys
import sysconfig
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType
from typing import Any, TypeGuard

import cloudpickle
import numpy as np

from aiomr.errors import UsageError

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_recorded: ContextVar[set[type] | None] = ContextVar("recorded", default=None)

_TOKEN_LENGTH = 16
_INSTALLED = (sysconfig.get_path("stdlib"), os.path.dirname(__file__) + os.sep)
_ALWAYS_THERE = sys.stdlib_module_names | {"aiomr", "cloudpickle", "numpy", "pyarrow"}

# Only the host hands out tokens: no other process would know one that a worker made up.
is_host = True


def _token_of(cls: type) -> str | None:
    if is_host and cls not in _tokens:
        _register({uuid.uuid4().hex[:_TOKEN_LENGTH]: cls})
    if (recorded := _recorded.get()) is not None:
        recorded.add(cls)
    return _tokens.get(cls)


def _register(table: dict[str, type]) -> None:
    for token, cls in table.items():
        _classes[token] = cls
        _tokens[cls] = token


def _class_of(token: str) -> type:
    return _classes[token]


@contextmanager
def recording() -> Iterator[set[type]]:
    """Gather the classes that get named by a token. Whoever loads the data needs them shipped first."""
    recorded: set[type] = set()
    previous = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(previous)


class Freezer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value after another, each on its own. `pickle.loads` reads them."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._reductions: dict[object, Any] = {}  # of classes, and of functions that can be imported
        super().__init__(self._buffer)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.dtype.kind in "biufc" and obj.size and not obj.dtype.metadata:
            return np.ndarray, (obj.shape, obj.dtype.str, bytearray(obj.tobytes()))  # a third of the cost of NumPy's
        if not isinstance(obj, type | FunctionType):
            return NotImplemented
        if obj not in self._reductions:
            reduction = super().reducer_override(obj)
            if reduction is not NotImplemented:
                if not _needs_token(obj) or not (token := _token_of(obj)):
                    return reduction
                reduction = _class_of, (token,)
            self._reductions[obj] = reduction
        return self._reductions[obj]

    def __call__(self, value: object) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self.memo: dict[int, Any] = {}
        pickle.Pickler.dump(self, value)
        return self._buffer.getvalue()


def _needs_token(obj: object) -> TypeGuard[type]:
    return isinstance(obj, type) and obj.__module__ != "builtins"


def is_local(path: str) -> bool:
    """Whether a module's file, or an entry of `sys.path`, is the user's own and not an installed library's."""
    return "-packages" not in path and not path.startswith(_INSTALLED)


def _prefer_by_value(name: str) -> None:
    """Send a module's code by value if a worker could not import it, or if importing it would run the job again."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is None or name == "__main__" or name.partition(".")[0] in _ALWAYS_THERE:
        return
    if getattr(spec, "_initializing", False) or not _is_importable(name.partition(".")[0]):
        cloudpickle.register_pickle_by_value(module)


def _is_importable(package: str) -> bool:
    loaded = getattr(sys.modules.get(package), "__file__", None)
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, specs), None)
    return found is not None and (not loaded or os.path.realpath(found.origin or loaded) == os.path.realpath(loaded))


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        return super().write(data)  # running Python for each frame lets the event loop's thread have the GIL


class _Shipper(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.table: dict[str, type] = {}
        self._modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if (
            isinstance(obj, type | FunctionType)
            and isinstance(obj.__module__, str)
            and obj.__module__ not in self._modules
        ):
            self._modules.add(obj.__module__)
            _prefer_by_value(obj.__module__)
        by_value = super().reducer_override(obj)
        if by_value is not NotImplemented and _needs_token(obj) and (token := _token_of(obj)):
            self.table[token] = obj
        return by_value


def ship(code: object) -> bytes:
    """Pickle `code` for a worker, followed by the tokens of the classes in it."""
    file = _Sink()
    shipper = _Shipper(file)
    shipper.dump(code)
    shipper.dump(dict(shipper.table))
    file.write("".join(shipper.table).encode() + len(shipper.table).to_bytes(4))
    return file.getvalue()


def classes_in(shipped: bytes) -> set[type]:
    """In the host: the classes that `ship` gave tokens to. Loading them there would spoil the originals."""
    tokens = shipped[-4 - _TOKEN_LENGTH * int.from_bytes(shipped[-4:]) : -4].decode()
    found = (_classes.get(tokens[at : at + _TOKEN_LENGTH]) for at in range(0, len(tokens), _TOKEN_LENGTH))
    return {cls for cls in found if cls is not None}


def unship(data: bytes) -> Any:
    """Load what `ship` made. The caller keeps the result for as long as it reads data that names its classes."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    code = unpickler.load()
    _register(unpickler.load())
    return code


def explain_unshippable(parts: Iterable[tuple[str, object]], error: Exception) -> UsageError:
    """Name the function, and the variable in it, that made `ship` fail."""
    for role, part in parts:
        if not _ships(part):
            trail, culprit = _trace(part, set())
            name = getattr(part, "__qualname__", type(part).__qualname__)
            through = f"it uses {' -> '.join(trail)}, a {type(culprit).__name__}, which" if trail else "it"
            return UsageError(
                f"the {role} {name} cannot be sent to a worker: {through} cannot be pickled ({error}). "
                "Create that object inside the function, or in a setup() method."
            )
    return UsageError(f"the job cannot be sent to a worker: {error}")


def _ships(obj: object) -> bool:
    try:
        ship(obj)
    except Exception:
        return False
    return True


def _trace(obj: object, seen: set[int]) -> tuple[list[str], object]:
    seen.add(id(obj))
    for name, held in _references(obj).items():
        if id(held) not in seen and not _ships(held):
            trail, culprit = _trace(held, seen)
            return [repr(name), *trail], culprit
    return [], obj


def _references(obj: object) -> dict[str, object]:
    if inspect.isfunction(obj):
        names, codes = set[str](), [obj.__code__]
        for code in codes:
            names.update(code.co_names)
            codes += filter(inspect.iscode, code.co_consts)
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or ())
        return {
            **{name: cell.cell_contents for name, cell in cells},
            **{name: parameter.default for name, parameter in inspect.signature(obj).parameters.items()},
            **{name: obj.__globals__[name] for name in sorted(names) if name in obj.__globals__},
        }
    if inspect.ismethod(obj):
        return {"self": obj.__self__, obj.__name__: obj.__func__}
    if isinstance(obj, partial):
        return {"func": obj.func, "args": obj.args, **obj.keywords}
    methods = {name: member for name, member in vars(type(obj)).items() if inspect.isfunction(member)}
    return {**getattr(obj, "__dict__", {}), **methods}
