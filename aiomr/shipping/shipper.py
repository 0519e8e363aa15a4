"""Packs a job's code in the host, and decides what becomes of each object that cannot be pickled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from aiomr.errors import UsageError
from aiomr.shipping import rebuilding, shipment, values
from aiomr.shipping.broadcasts import Broadcast
from aiomr.shipping.obstacles import LOCKS, Obstacle, find_obstacles
from aiomr.shipping.packing import CodePickler, InlinePickler, is_own
from aiomr.shipping.shipment import Remade, Shipment

Parts = Iterable[tuple[str, object]]  # the job's mapper, reducer and so on, each after its role, for error messages


@dataclass
class Packed:
    """A shipment, with the classes and broadcasts in it, which the host must keep for as long as data names them."""

    shipment: Shipment
    classes: set[type]
    broadcasts: list[Broadcast[Any]]


def ship(code: object, parts: Parts = (), *, is_remote: bool = False) -> Packed:
    """Pack `code` for worker processes. With `is_remote`, they cannot read the user's modules from disk."""
    obstacles: list[Obstacle] = []  # those that a worker makes again, in the order in which the pickler meets them
    with values.recording() as recorded:
        pickler, pickled = pack(CodePickler, is_own, code, parts, partial(replacement, obstacles))
    needs, remade = pickler.needs, []
    for each in obstacles:
        assert each.module
        needs.run_in_worker(each.module)
        remade.append(Remade(each.module, each.trail, type(each.obj).__qualname__, each.names[-1] in needs.assigned))
    if is_remote:
        needs.add_all_sources()
    packed = Shipment(pickled, needs.sources, list(needs.to_run), remade, needs.alters_libraries)
    return Packed(packed, needs.classes, [each for each in recorded if isinstance(each, Broadcast)])


def ship_within_host(code: object, *, shares_globals: bool) -> Packed:
    """Pack `code` for a thread of this process. It shares the host's classes, and whatever cannot be pickled."""

    def is_copied(definition: object) -> bool:
        return not shares_globals and isinstance(definition, FunctionType | ModuleType) and is_own(definition)

    pickler, pickled = pack(InlinePickler, is_copied, code, (), lambda obstacle, pickler: pickler.share(obstacle.obj))
    return Packed(Shipment(pickled, shared=pickler.shared), set(), [])


def pack(
    make: Any, is_copied: Callable[[Any], bool], code: object, parts: Parts, replace: Callable[[Obstacle, Any], Any]
) -> tuple[Any, bytes]:
    """Pickle `code`. If that fails, find the obstacles and try again, with the reduction that `replace` gives each."""
    try:
        return (pickler := make(is_copied, {})), pickler.pack(code)
    except UsageError:
        raise
    except Exception:
        roots = [(f"the {role} {getattr(part, '__qualname__', type(part).__qualname__)}", part) for role, part in parts]
        # An object may be found in several ways, and the last wins. Prefer a way by which it can be made again.
        found = [*find_obstacles([*roots, ("the job", code)], is_copied)][::-1]
        found.sort(key=lambda each: (each.module is not None, each.is_in_decorator))
    try:
        return (pickler := make(is_copied, {id(each.obj): partial(replace, each) for each in found})), pickler.pack(
            code
        )
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the job cannot be sent to a worker: {error}") from error


def replacement(remade: list[Obstacle], obstacle: Obstacle, _: CodePickler) -> Any:
    """Return a reduction for an object that cannot be pickled, or raise a UsageError that names the object."""
    kind = type(obstacle.obj)
    # A module's lock, or a decorator's, guards one process's copy. Any other may be meant to guard all the tasks.
    if kind in LOCKS and (obstacle.module or obstacle.is_in_decorator):
        return shipment.new_lock, (kind.__name__,)
    if obstacle.module:
        remade.append(obstacle)
        if obstacle.is_holder:  # the module's own instance takes on the host's attributes
            return rebuilding.with_attributes(shipment.holder, (len(remade) - 1, kind), vars(obstacle.obj))
        return shipment.stand_in, (len(remade) - 1,)
    through = f"it uses {' -> '.join(map(repr, obstacle.names))}, a {kind.__name__}, which" if obstacle.names else "it"
    raise UsageError(
        f"{obstacle.root} cannot be sent to a worker: {through} cannot be pickled ({obstacle.error}). "
        "Create that object inside the function, or in a setup() method."
    )
