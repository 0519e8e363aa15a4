"""The release, for the package and for the nodes of a cluster to compare."""

__version__ = "0.2.0"
