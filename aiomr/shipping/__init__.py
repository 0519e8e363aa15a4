"""Carries the user's code and values from the host to the workers.

The same rule holds for scripts, notebooks and modules. The user's own code travels by value, as it is in the host's
memory, together with the values that it uses. Installed libraries are imported by the worker. A module-level object
that cannot be copied, such as a connection, is made again in the worker by running its module's source.

A *definition* is a function, a class or a module. In the host, `shipper` makes a shipment: `packing` pickles it,
`needs` works out what each definition uses, and `obstacles` finds what cannot be pickled. In a worker, `shipment` loads
it with the help of `rebuilding` and `modules`. Keys, values and records are pickled by `values`.
For a checkpoint, `fingerprint` sums up all that a shipment would carry.
"""

from aiomr.shipping.values import ValuePickler, record, recording

__all__ = ["ValuePickler", "record", "recording"]
