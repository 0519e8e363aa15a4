"""Workers on the nodes of a Dask cluster."""

from __future__ import annotations

from aiomr.backends.base import Backend


class DaskBackend(Backend):
    pass
