"""Carries the user's code and values from the host to the workers.

One rule holds for scripts, notebooks and modules alike. The user's own code travels by value, as it is in the host's
memory, together with the values that it uses. Installed libraries are imported by the worker. A module-level object
that cannot be copied, such as a connection, is made again in the worker by running its module's source.
"""

from aiomr.shipping.values import ValuePickler, record, recording

__all__ = ["ValuePickler", "record", "recording"]
