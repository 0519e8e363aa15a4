"""Tools for experiments: `aiomr.compare`, `aiomr.check_combiner`, and `aiomr.simulate` with its `Work` and `Node`."""

from aiomr.lab.model import Node, Work

__all__ = ["Node", "Work"]
