"""Tools for experiments: `aiomr.compare`, `aiomr.check_combiner` and `aiomr.simulate`."""

from aiomr.lab.model import Node, Work

__all__ = ["Node", "Work"]
