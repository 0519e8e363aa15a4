"""Back ends start workers, talk to them and kill them. They decide nothing."""

from __future__ import annotations

from aiomr.backends.base import Backend, Listener
from aiomr.backends.inline import InlineBackend
from aiomr.backends.local import LocalBackend
from aiomr.settings import PoolSettings


def backend_for(settings: PoolSettings, listener: Listener) -> Backend:
    if settings.backend == "local":
        return LocalBackend(settings, listener)
    if settings.backend == "inline":
        return InlineBackend(settings, listener)
    from aiomr.backends.dask import DaskBackend  # only here, so that Dask stays optional

    return DaskBackend(settings, listener)
