"""Workers on the nodes of a Dask cluster.

Dask supplies the nodes, says which are alive, and carries the messages. Each Dask worker hosts a `NodeAgent`, which
owns ordinary worker subprocesses and a scratch folder. The scheduler and the shuffle are the same as on one machine.
"""

from aiomr.backends.dask.cluster import DaskBackend

__all__ = ["DaskBackend"]
