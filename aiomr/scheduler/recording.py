"""Turn a `Speculation` into plain data for a History, and back again for a replay."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from aiomr.errors import UsageError
from aiomr.scheduler import policies
from aiomr.scheduler.speculation import Speculation

_BUILT_IN: dict[str, Any] = {name: getattr(policies, name) for name in ("Default", "Never", "Hadoop", "Late", "Spark")}


def recorded(speculation: Speculation) -> dict[str, Any]:
    """Return the fields of a Speculation. A user's own policy is code, so it is only marked as "custom"."""
    record, policy = _fields(speculation), speculation.policy
    if type(policy) in _BUILT_IN.values():
        record["policy"] = {"name": type(policy).__name__, **_fields(policy)}
    elif policy is not None:
        record["policy"] = {"name": "custom"}
    return record


def restored(record: dict[str, Any]) -> Speculation:
    """Return the Speculation that was `recorded`."""
    options = dict(record)
    if policy := dict(options.pop("policy", None) or {}):
        if (name := policy.pop("name")) not in _BUILT_IN:
            raise UsageError("that job ran under a policy of your own, which a history cannot hold; pass speculation=")
        options["policy"] = _BUILT_IN[name](**policy)
    return Speculation(**options)


def _fields(instance: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(instance)}
