"""Tools for experiments: `aiomr.compare`, `aiomr.check_combiner`, and `aiomr.simulate` with its inputs."""

from aiomr.lab.model import Node, Work
from aiomr.lab.simulation import Workload

__all__ = ["Node", "Work", "Workload"]
